import os
import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.helpers import ROOT, arguments, summary_of


def test_the_wheel_gives_the_same_command_outside_the_checkout(tmp_path):
    source, prefix = tmp_path / "source", tmp_path / "venv"
    ignored = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "build", "outputs", "runs", "multirun"
    )
    shutil.copytree(
        ROOT,
        source,
        ignore=lambda folder, names: ignored(folder, names) if folder == str(ROOT) else [],
    )
    venv.create(prefix)
    python = prefix / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    # The new environment borrows this one's libraries, but not its link to the checkout.
    (site,) = prefix.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run(
        [*pip, "--no-build-isolation", "--ignore-installed", source], check=True, env=environment
    )
    shutil.rmtree(source)

    command = [
        prefix / "bin/briskrl",
        "algorithm=ppo",
        *arguments(log_dir="a", backend="torch", num_workers=1),
    ]
    subprocess.run(command, check=True, env=environment)
    assert summary_of("a")["status"] == "finished"
    assert (site / "briskrl/conf/experiment/lunar_lander.yaml").exists()
