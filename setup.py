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
        package = Path(self.build_lib, "briskrl")
        for name in ("trainer", "agents", "ppo", "rollouts", "config"):
            shutil.copy(f"{name}.py", package)
            (package / f"{name}.pyi").unlink(missing_ok=True)
        shutil.rmtree(package / "conf", ignore_errors=True)  # of an earlier build
        shutil.copytree("conf", package / "conf", ignore=shutil.ignore_patterns("__pycache__"))


setup(cmdclass={"build_py": BuildInsidePackage})
