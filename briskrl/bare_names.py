"""Let `import ppo` give `briskrl.ppo`, and so on, unless the user has something of that name.

A program may import a bare name before it imports briskrl. So a wheel also has a copy of this file
outside the package, which a `.pth` file installs when Python starts. It must stay quick to import.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType

MODULES = ("trainer", "agents", "ppo", "rollouts", "config")
NAMES = (*MODULES, "conf")


class BareNames:
    """A finder that asks all others first, and the loader of what it falls back to."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in NAMES:
            return None
        if spec := _find_users_own(name):
            return spec
        return ModuleSpec(name, self, origin=_canonical(name).origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"briskrl.{module.__name__}")

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m trainer`."""
        spec = _canonical(name)
        return spec.loader.get_code(spec.name)  # type: ignore[union-attr]


def _find_users_own(name: str) -> ModuleSpec | None:
    folders = [folder for folder in sys.path if not is_checkout(folder)]
    for finder in sys.meta_path:
        if type(finder).__name__ == BareNames.__name__:  # this one, or the wheel's copy
            continue
        spec = finder.find_spec(name, folders if finder is PathFinder else None)
        if spec and not is_of_checkout(spec) and not _is_data_folder(spec):
            return spec
    return None


def is_checkout(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, "briskrl", "trainer.pyi"))


def is_of_checkout(spec: ModuleSpec) -> bool:
    if spec.origin is None:
        return False
    own = spec.origin if spec.name in MODULES else os.path.dirname(spec.origin)
    return is_checkout(os.path.dirname(own))


def _is_data_folder(spec: ModuleSpec) -> bool:
    """Whether it is a folder with no code, such as the one that `log_dir=ppo` makes."""
    if spec.origin is not None or spec.name not in MODULES:
        return False
    for folder in spec.submodule_search_locations or ():
        if any(file.endswith(".py") for _, _, files in os.walk(folder) for file in files):
            return False
    return True


def _canonical(name: str) -> ModuleSpec:
    from importlib.util import find_spec

    spec = find_spec(f"briskrl.{name}")
    assert spec is not None
    return spec


def install() -> None:
    sys.meta_path.insert(0, BareNames())
