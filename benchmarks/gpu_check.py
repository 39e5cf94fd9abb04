"""Do all that needs a real GPU, and write one report: `make gpu-check`.

It goes on past any failure, keeps to its minutes, and uses no network.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import accelerator
from benchmarks.workloads import ROOT
from briskrl import devices

_REPEATING = "bit_for_bit or either_direction"
_TESTS = {
    "Determinism and resume": ("test_training.py", _REPEATING),
    "Whole runs against the CPU's": ("test_training.py", f"not ({_REPEATING})"),
    "Simulators": ("test_simulators.py", ""),
    "CUDA graphs and torch.compile": ("test_graphs.py", ""),
}
_SHARE_FOR_TESTS = 0.4  # of the time
_LONGEST_OUTPUT = 20_000


def describe_machine(device: str) -> str:
    git = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True)
    facts = {
        "commit": git.stdout.decode().strip() or "unknown",
        "system": f"{platform.platform()}, {os.cpu_count()} cores",
        "Python": platform.python_version(),
        **{name: version(name) for name in ("torch", "numpy", "gymnasium", "stable-baselines3")},
        "device": device,
    }
    if device == "cuda":
        facts["cards"] = ", ".join(
            map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
        )
        facts["CUDA, cuDNN"] = f"{torch.version.cuda}, {torch.backends.cudnn.version()}"
    return "\n".join(f"- {name}: {value}" for name, value in facts.items())


def run_tests(only: str, seconds: float, part: tuple[str, str]) -> tuple[str, str]:
    """Return the verdict, and pytest's output."""
    file, keywords = part
    keywords = " and ".join(f"({each})" for each in (keywords, only) if each)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "pytest", f"tests/devices/{file}", "-m", "cuda"]
        command += ["-k", keywords, "-q", "--tb=short", "-rfEs", f"--basetemp={folder}"]
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        try:
            status = subprocess.run(command, cwd=ROOT, timeout=seconds, **streams).returncode
            verdict = {0: "passed", 5: "none chosen"}.get(status, "FAILED")
        except subprocess.TimeoutExpired:
            verdict = "FAILED to end in time"
        output.seek(0)
        return verdict, output.read()[-_LONGEST_OUTPUT:]


def _quoted(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def check(device: str, report: Path, minutes: float, only: str, workloads: list[str]) -> bool:
    """Return whether all went well. The report is whole after each part."""
    deadline, is_well = time.monotonic() + 60 * minutes, True
    report.write_text(f"# briskrl on a GPU\n\n{describe_machine(device)}\n")

    def add(text: str) -> None:
        print(text, flush=True)
        with report.open("a") as file:
            print(text, file=file)

    with ThreadPoolExecutor(len(_TESTS)) as pool:
        run = partial(run_tests, only, 60 * minutes * _SHARE_FOR_TESTS)
        for title, (verdict, output) in zip(_TESTS, pool.map(run, _TESTS.values()), strict=True):
            is_well &= not verdict.startswith("FAILED")
            add(f"\n## {title}: {verdict}\n\n{_quoted(output)}")

    add(f"\n## Speed\n\n{accelerator.HEADER}")
    failures: dict[str, str] = {}
    trial = accelerator.Trial(
        device, 0 if device == "simulated" else 2, deadline=deadline, timeout=60
    )
    for name in workloads:
        for row in accelerator.WORKLOADS[name](trial, failures):
            add(row)
    for name, text in failures.items():
        add(f"\n### {name}: FAILED\n\n{_quoted(text)}")
    return is_well and not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--dry-run", action="store_true", help="on the simulated accelerator")
    parser.add_argument("--tests", default="", help="only these, as for pytest's -k")
    names = list(accelerator.WORKLOADS)
    parser.add_argument("--workloads", nargs="*", choices=names, default=names)
    options = parser.parse_args()
    real = devices.accelerator()
    if bool(real) == options.dry_run:
        parser.error("--dry-run is for a machine with no GPU" if real else "PyTorch finds no GPU")
    device = real.type if real else "simulated"
    is_well = check(device, options.report, options.minutes, options.tests, options.workloads)
    print(f"\n{'All went well' if is_well else 'Something failed'}. See {options.report}.")
    sys.exit(not is_well)


if __name__ == "__main__":
    main()
