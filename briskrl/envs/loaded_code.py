"""Which code a process runs, so that a worker on another machine can be held to the trainer's."""

import hashlib
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from briskrl.checkout import HOME, MODULES
from briskrl.definitions import is_installed

Code = dict[str, str]  # by name, a version or a digest
_PACKAGES = ("numpy", "gymnasium", "cloudpickle", "llvmlite")
_NOT_THE_USERS = ("briskrl", "__main__", "__mp_main__", "sitecustomize", "usercustomize")


def _digest(*files: Path) -> str:
    """It ignores the line endings, which a checkout may have changed."""
    content = b"".join(file.read_bytes().replace(b"\r\n", b"\n") for file in files)
    return f"the source {hashlib.sha256(content).hexdigest()[:8]}"


@cache
def installation() -> Code:
    """Describe what every worker runs. A wheel and a checkout of the same code agree."""
    package = Path(__file__).parent.parent
    files = [each for each in package.glob("*/**/*.py") if each.parent.name != "conf"]
    files += [each for each in package.glob("*.py") if each.stem not in MODULES]
    ours = {"briskrl": _digest(*sorted(files), *(HOME / f"{name}.py" for name in MODULES))}
    python = {"Python": platform.python_version().rpartition(".")[0]}
    return python | ours | {name: importlib.metadata.version(name) for name in _PACKAGES}


def loaded_code() -> Code:
    """Describe the user's modules that this process has imported, and its packages."""
    found = {name: _describe(name) for name in list(sys.modules)}
    return {name: text for name, text in found.items() if text}


def _describe(name: str) -> str | None:
    top, module = name.partition(".")[0], sys.modules.get(name)
    if top in _NOT_THE_USERS or top in sys.stdlib_module_names:
        return None
    with suppress(Exception):  # finding a module may run its parents
        spec = module.__spec__ if module else importlib.util.find_spec(name)
        file = spec.origin if spec else None
        if file and file.endswith(".py") and not is_installed(file):
            return _digest(Path(file))
        if name == top and isinstance(
            version := getattr(module, "__dict__", {}).get("__version__"), str
        ):
            return version
    return None


def differences(theirs: Mapping[str, str]) -> list[str]:
    """Compare what a worker has said of itself with this process."""
    own = {name: installation().get(name) or _describe(name) for name in theirs}
    return [
        f"{name} ({theirs[name]} there, {own[name]} here)"
        for name in theirs
        if own[name] and own[name] != theirs[name]
    ]
