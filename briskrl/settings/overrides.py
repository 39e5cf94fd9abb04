"""Rewrite one `key=value` of the command line, so that Hydra reads it as it was meant."""

import ast
import inspect
import os
import re
from collections.abc import Mapping

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from briskrl.errors import UserError
from briskrl.settings.limits import check_nesting
from briskrl.settings.options import Option, is_path, is_text, is_text_list
from briskrl.settings.presets import choices_of

# One item of a list or a sweep, and an item that Hydra may read as a number or a truth value.
_ITEM = re.compile(r"""\s*(['"])(?:\\.|.)*?\1|(?:\\.|\$\{[^}]*\}|[^,\[\]()])+""")
_NOT_TEXT = re.compile(r"[-+.\d][\w.+-]*|true|false|inf|nan", re.IGNORECASE)
# The servers of one run. In a sweep, the next value begins with whatever is not a bare host:port.
_SERVERS = re.compile(r"(?<![^,])dm_env_rpc://[^,]+(,[^,/]+:\d+(?![^,]))*")


def rewrite_override(
    argument: str,
    options: Mapping[str, Option],
    added: Mapping[str, inspect.Parameter],
    is_sweep: bool,
) -> str:
    """Quote the value where it is text, and add `++` where Hydra may not know the key."""
    key, equals, value = argument.partition("=")
    if argument.startswith("~"):
        return argument
    if not equals or not key.lstrip("+"):
        raise UserError(f"{argument!r} is not a setting. Write key=value, or see --help.")
    name = key.lstrip("+")
    if choices_of(name) and not value.startswith("{"):
        return f"{name}={value}"
    option = options.get(name.replace(".", "_"))
    declared = option or added.get(name)
    kind = declared.annotation if declared else object
    check_nesting(value, key)
    value = _from_python(value, kind)
    if is_text(kind) and not is_sweep and value != "null" and value[:1] not in ("'", '"'):
        value = quoted(value)  # or name=1.10 would become 1.1, and a comma a sweep
    elif is_sweep and is_path(kind) and value[:1] not in ("'", '"'):
        value = _keep_paths_whole(value)
    elif not is_sweep and _SERVERS.match(value):
        value = quoted(value)
    elif value[:1] not in ("'", '"', "[", "{"):
        value = _SERVERS.sub(lambda servers: quoted(servers[0]), value)
    try:
        OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        if value[:1] in ("[", "{"):
            raise UserError(
                f"Cannot read {argument}. Check its brackets, and put quotes around the text in it."
            ) from None
        value = ",".join(map(quoted, value.split(","))) if is_sweep else quoted(value)
    else:
        is_function = "(" in value and not value.startswith(("choice(", "["))  # range(1,4)
        if (is_text(kind) or is_text_list(kind)) and not is_function:
            value = _ITEM.sub(_keep_text, value)
    if name.startswith(("hydra.", "hydra/")) or "/" in name:
        return f"{key}={value}"
    # Hydra would answer an unknown key with "try +key", which hides a misspelling. So `++` lets
    # it through, and `Layering` refuses it later.
    is_known = option is not None and option.name == name
    # A mapping brings keys of its own, and a preset's empty section has none. In a sweep, a prefix
    # would keep a key from replacing its namesake in hydra.sweeper.params.
    may_be_new = value.startswith("{") or ("." in name and not is_sweep)
    return f"{name}={value}" if is_known and not may_be_new else f"++{name}={value}"


def _keep_paths_whole(value: str) -> str:
    """In a sweep a comma parts two values, unless it is in the name of a folder, as in a job's."""
    pieces, values = value.split(","), []
    while pieces:
        starts = (",".join(pieces[:count]) for count in range(len(pieces), 1, -1))
        values.append(next((x for x in starts if os.path.exists(os.path.expanduser(x))), pieces[0]))
        del pieces[: values[-1].count(",") + 1]
    return ",".join(map(quoted, values)) if any("," in each for each in values) else value


def _from_python(value: str, kind: object) -> str:
    """A wandb sweep agent writes its values as Python does: None, and {'size': 3}."""
    if value == "None" and not is_text(kind):
        return "null"
    if not re.search(r"^[\[{].*(\{\s*['\"]|\bNone\b)|^\{\s*['\"]", value):
        return value
    try:
        return _in_hydra_syntax(ast.literal_eval(value))
    except (SyntaxError, ValueError):
        return value


def _in_hydra_syntax(value: object) -> str:
    if isinstance(value, dict):
        return (
            "{" + ",".join(f"{key}:{_in_hydra_syntax(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_in_hydra_syntax, value))}]"
    if isinstance(value, str):
        return quoted(value)
    return "null" if value is None else str(value)


def _keep_text(item: re.Match[str]) -> str:
    text = item[0].strip()
    return quoted(text) if _NOT_TEXT.fullmatch(text) else item[0]


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
