"""In a checkout, find `briskrl.trainer` and its siblings where they lie: beside the package.

A wheel has them inside the package, and needs none of this.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path

from briskrl.bare_names import MODULES, NAMES, BareNames

_PACKAGE = Path(__file__).resolve().parent
IS_CHECKOUT = not (_PACKAGE / "conf").is_dir()
HOME = _PACKAGE.parent if IS_CHECKOUT else _PACKAGE  # the folder of trainer.py and conf/


class CheckoutFinder:
    """For the front of `sys.meta_path`, since the checkout may be on `sys.path` before the user."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        if last not in NAMES:
            return None
        if package == "briskrl":
            return spec_from_file_location(name, _file_of(last))
        if package:
            return None
        return self._find_users_own(name) or BareNames().find_spec(name)

    def _find_users_own(self, name: str) -> ModuleSpec | None:
        folders = [entry for entry in sys.path if Path(entry).resolve() != HOME]
        for finder in sys.meta_path:
            if finder is not self:
                spec = finder.find_spec(name, folders if finder is PathFinder else None)
                if spec and not _is_of_any_checkout(name, spec):
                    return spec
        return None


def _file_of(name: str) -> Path:
    return HOME / f"{name}.py" if name in MODULES else HOME / name / "__init__.py"


def _is_of_any_checkout(name: str, spec: ModuleSpec | None) -> bool:
    """Another checkout may be installed as editable."""
    if spec is None or spec.origin is None:
        return False
    return (Path(spec.origin).parents[0 if name in MODULES else 1] / "briskrl/py.typed").exists()


def install() -> None:
    sys.meta_path.insert(0, CheckoutFinder())
    # If `import ppo` is what has led here, that import is to return the canonical module too.
    for name in MODULES:
        if _is_of_any_checkout(name, getattr(sys.modules.get(name), "__spec__", None)):
            sys.modules[name] = importlib.import_module(f"briskrl.{name}")
