"""Self-contained HTML pages. All that they are given is shown as text."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

SECTIONS = {
    "Returns": ("train/return", "eval/return", "train/length", "train/success", "eval/success"),
    "Losses": (
        *("loss/policy", "loss/value", "loss/entropy", "loss/approx_kl", "loss/clip_fraction"),
        *("loss/explained_variance", "schedule/learning_rate"),
    ),
    "Off-policy": (
        *("loss/critic", "loss/actor", "loss/q_value", "loss/td_error", "loss/temperature"),
        *("schedule/epsilon", "replay_buffer/size"),
    ),
    "Speed": ("time/fps", "time/collect", "time/update", "async/lag"),
    "Curriculum": ("curriculum/level", "failure_buffer/size", "replay/success"),
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem;
  color: #1f2328; background: #fff; overflow-wrap: anywhere }
h2 { margin-top: 2rem } img { max-width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { text-align: left; padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid #d8dee4;
  min-width: 4rem }
li { background: #fff8c5; margin: .4rem 0; padding: .4rem .8rem; list-style: none;
  white-space: pre-wrap } ul { padding: 0 }
"""


def picture(content: bytes, description: str, kind: str = "png") -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img alt="{escape(printable(description))}" src="{source}">'


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey, and XML does not allow."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def element(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def notes(lines: Iterable[str]) -> str:
    return f"<ul>{''.join(element('li', line) for line in lines)}</ul>"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[element("th", cell) for cell in header]]
    lines += [[element("td", cell) for cell in row] for row in rows]
    return (
        f"<div><table>{''.join('<tr>' + ''.join(line) + '</tr>' for line in lines)}</table></div>"
    )


def page(title: str, *parts: str) -> bytes:
    """Join parts that this module has made."""
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"{element('title', title)}<style>{_STYLE}</style>"
    body = "\n".join([element("h1", title), *parts])
    return f'<!doctype html>\n<html lang="en">{head}\n{body}\n</html>\n'.encode(errors="replace")
