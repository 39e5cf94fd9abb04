"""In a checkout, find `briskrl.trainer` and its siblings where they lie: beside the package.

A wheel has them inside the package, and needs none of this.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

MODULES = ("trainer", "agents", "ppo", "rollouts", "config")
_PACKAGE = Path(__file__).resolve().parent
IS_CHECKOUT = (_PACKAGE / "trainer.pyi").exists()
HOME = _PACKAGE.parent if IS_CHECKOUT else _PACKAGE  # the folder of trainer.py and conf/


class CheckoutFinder:
    """Also lets `import ppo` give `briskrl.ppo`, where it would run that same file again."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "briskrl.conf":
            return spec_from_file_location(name, HOME / "conf/__init__.py")
        if name.startswith("briskrl.") and (last := name.removeprefix("briskrl.")) in MODULES:
            return spec_from_file_location(name, HOME / f"{last}.py")
        if name not in (*MODULES, "conf") or not _is_ours(PathFinder.find_spec(name)):
            return None
        # `python path/to/trainer.py` puts the checkout first, where it would hide a user's module.
        elsewhere = [folder for folder in sys.path if Path(folder).resolve() != HOME]
        return PathFinder.find_spec(name, elsewhere) or ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"briskrl.{module.__name__}")


def _is_ours(spec: ModuleSpec | None) -> bool:
    return bool(
        spec and spec.origin and Path(spec.origin).resolve().parent in (HOME, HOME / "conf")
    )


def install() -> None:
    finder = CheckoutFinder()
    sys.meta_path.insert(0, finder)
    for name in MODULES:  # `import ppo` may be what has led here
        if _is_ours(getattr(sys.modules.get(name), "__spec__", None)):
            finder.exec_module(sys.modules[name])
