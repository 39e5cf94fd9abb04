"""Let `import ppo` give `briskrl.ppo`, and so on, unless the user has something of that name.

A program may import a bare name before it imports briskrl. So a wheel also has a copy of this file
outside the package, which a `.pth` file installs when Python starts. It must stay quick to import.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

MODULES = ("trainer", "agents", "ppo", "rollouts", "config")
NAMES = (*MODULES, "conf")


class BareNames:
    """A finder for the end of `sys.meta_path`, and the loader of what it finds."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in NAMES:
            return None
        return ModuleSpec(name, self, origin=_canonical(name).origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"briskrl.{module.__name__}")

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m trainer`."""
        spec = _canonical(name)
        return spec.loader.get_code(spec.name)  # type: ignore[union-attr]


def _canonical(name: str) -> ModuleSpec:
    from importlib.util import find_spec

    spec = find_spec(f"briskrl.{name}")
    assert spec is not None
    return spec


def install() -> None:
    sys.meta_path.append(BareNames())
