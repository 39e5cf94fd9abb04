"""Time and memory of the default run as a whole process: `python -m benchmarks.footprint`.

Memory is the peak of the summed resident sets of the process and its children, wandb's included.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.workloads import ROOT


def measure(*words: object) -> tuple[float, float]:
    """Return a command's seconds and megabytes."""
    started, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(
        [sys.executable, *words], env=os.environ | {"WANDB_MODE": "offline"}, **quiet
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"{words} failed.")
    return time.perf_counter() - started, peak / 1e6


def main() -> None:
    print(
        "| run | seconds | MB | saving, % of training | final evaluation |\n|---|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        measure(ROOT / "trainer.py", "num_frames=1", f"log_dir={scratch}/compile")
        for name, frames in (("default", 100_000), ("ten times as long", 1_000_000)):
            folder = Path(scratch, str(frames))
            seconds, megabytes = measure(
                ROOT / "trainer.py", f"num_frames={frames}", f"log_dir={folder}"
            )
            summary = json.loads((folder / "summary.json").read_text())
            saving = 100 * summary["time/save"] / summary["time/seconds"]
            score = summary["eval/return"]
            print(f"| {name} | {seconds:.1f} | {megabytes:.0f} | {saving:.2f} | {score:.0f} |")


if __name__ == "__main__":
    main()
