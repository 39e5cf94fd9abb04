"""`--help`: the keys that apply to the chosen algorithm, by topic, and with its defaults."""

import textwrap
from collections.abc import Iterator

from briskrl.app.draft import Draft
from briskrl.errors import UserError, did_you_mean
from briskrl.settings.composition import from_keywords
from briskrl.settings.options import Option
from briskrl.settings.presets import CONF, choices_of
from briskrl.settings.resume_command import program
from briskrl.settings.stored_form import plain

_WIDTH = 100
_USAGE = """\
Train an agent, by PPO unless algorithm says otherwise.

  {0} [key=value ...]
  {0} -m key=a,b,c       one run for each value
  {0} --help WORD        explain the keys with this word in their name or topic, or "all"
  {0} --cfg job          print the config; --hydra-help lists Hydra's other flags
"""


def help_text(owner: type, arguments: list[str]) -> str:
    """Take `algorithm` and `experiment` from the arguments, and any word without a value."""
    pairs = (each.lstrip("+").partition("=") for each in arguments)
    chosen = {
        key: x.split(",")[0] for key, _, x in pairs if x and key in ("algorithm", "experiment")
    }
    composition = from_keywords(chosen)
    draft = Draft(owner, composition)
    method = draft.method()
    schema, settings = method.schema, draft.settings_of(method)
    values = settings.defaults | settings.chosen

    options = [each for key, each in schema.options.items() if schema.applies(key)]
    for name, added in schema.added.items():
        if name == added.name:  # and it is not only for a migrated run
            default = "(required)" if added.default is added.empty else added.default
            options.append(Option(name, object, default, "Added by this trainer's hooks."))
    entries = {each.name: _entry(each.name, values.get(each.key, each.default)) for each in options}
    words = [each.lower() for each in arguments if "=" not in each]
    lines = (
        [] if words else [_USAGE.format(program()), *_groups(), f"\nFor algorithm={method.name}:"]
    )
    if words and words != ["all"]:
        options = [x for x in options if any(w in f"{x.name} {x.topic}".lower() for w in words)]
        if not options:
            hint = did_you_mean(words[0], entries)
            raise UserError(f"algorithm={method.name} has no key or topic {words[0]}.{hint}")
    for topic in dict.fromkeys(each.topic for each in options):
        listed = [each for each in options if each.topic == topic]
        lines.append(f"\n{topic.removesuffix('.')}")
        if not words:
            lines += _wrapped("  ".join(entries[each.name] for each in listed), 2)
        for each in listed if words else ():
            lines += [f"  {entries[each.name]}", *_wrapped(each.help, 6)]
    return "\n".join(lines)


def _groups() -> Iterator[str]:
    yield "Presets:"
    for folder in sorted(CONF.iterdir()):
        if choices := choices_of(folder.name):
            first, *rest = _wrapped(f"{folder.name}={', '.join(choices)}", 4)
            yield from (first[2:], *rest)


def _entry(name: str, value: object) -> str:
    shown = str(plain(value)).replace("'", "").replace(", ", ",")
    return f"{name}={({'None': 'null', 'True': 'true', 'False': 'false'}).get(shown, shown)}"


def _wrapped(text: str, depth: int) -> list[str]:
    indent = {"initial_indent": " " * depth, "subsequent_indent": " " * depth}
    return textwrap.wrap(text, _WIDTH, break_on_hyphens=False, **indent)  # type: ignore[arg-type]
