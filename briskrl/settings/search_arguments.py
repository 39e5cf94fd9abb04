"""What is particular to the command line of a search."""

import re
import sys
from pathlib import Path

from briskrl.errors import UserError
from briskrl.fingerprints import digest
from briskrl.settings.typed_secrets import printable

SEARCH = "sweep=optuna"
_HOW_FAR = r"\+*hydra([./]launcher|\.sweeper\.(n_trials|n_jobs|confirm_seeds|prune)=)"
_QUOTED = r"'[^']*'|\"[^\"]*\""


def search_name(typed: list[str]) -> str:
    """Name a folder after the command, so that the same command continues the search."""
    words = sorted(printable(each) for each in typed if not re.match(_HOW_FAR, each))
    return f"search-{digest(Path(sys.argv[0]).stem, words)[:8]}"


def as_searched(argument: str) -> str:
    """Let `hydra.sweeper.params` take ranges as they are typed. Hydra would sweep over itself."""
    found = re.fullmatch(r"(\+*|~)hydra\.sweeper\.params(?:\.([^=]+))?(?:=(.*))?", argument)
    if argument.startswith(("n_trials=", "confirm_seeds=")):
        raise UserError(f"Write hydra.sweeper.{argument}.")
    if not found:
        return argument
    prefix, key, value = found.groups("")
    if prefix == "~":
        return f"++hydra.sweeper.params.{key}=null" if key else argument
    if not key:
        return f"++hydra.sweeper.params={value}"
    return f"{key}={value[1:-1] if re.fullmatch(_QUOTED, value) else value}"
