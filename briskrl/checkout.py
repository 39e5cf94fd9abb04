"""In a checkout, find `briskrl.trainer` and its siblings where they lie: beside the package.

A wheel has them inside the package, and needs none of this.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

from briskrl.bare_names import MODULES, NAMES, is_checkout, is_of_checkout

_PACKAGE = Path(__file__).resolve().parent
IS_CHECKOUT = is_checkout(str(_PACKAGE.parent))
HOME = _PACKAGE.parent if IS_CHECKOUT else _PACKAGE  # the folder of trainer.py and conf/


class CheckoutFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        if package != "briskrl" or last not in NAMES:
            return None
        file = HOME / f"{last}.py" if last in MODULES else HOME / last / "__init__.py"
        return spec_from_file_location(name, file)


def install() -> None:
    sys.meta_path.insert(0, CheckoutFinder())
    # If `import ppo` is what has led here, that import is to return the canonical module too.
    for name in MODULES:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec and is_of_checkout(spec):
            sys.modules[name] = importlib.import_module(f"briskrl.{name}")
