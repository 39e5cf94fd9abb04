"""Build the wheel with the top-level modules and conf/ inside the package.

In site-packages, a module named `config` or `agents` would collide with a user's own.
"""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildInsidePackage(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        top = Path(self.build_lib)
        package = top / "briskrl"
        for name in self.py_modules:
            (top / f"{name}.py").replace(package / f"{name}.py")
            (package / f"{name}.pyi").unlink(missing_ok=True)
        shutil.rmtree(package / "conf", ignore_errors=True)  # of an earlier build
        (top / "conf").replace(package / "conf")
        shutil.copy(package / "bare_names.py", top / "_briskrl_bare_names.py")
        (top / "briskrl.pth").write_text(
            "import _briskrl_bare_names; _briskrl_bare_names.install()\n"
        )


setup(cmdclass={"build_py": BuildInsidePackage})
