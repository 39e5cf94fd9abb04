"""Time `compare` and the list of runs on a thousand runs: `python -m benchmarks.comparing`.

Each is a copy of one default run, with another task, method and seed, and with scaled returns.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from briskrl import train
from briskrl.storage.folder import read_rows

SHAPES = [(1, 10, 100), (10, 10, 10), (25, 4, 10), (50, 4, 5)]  # tasks, methods, seeds


def copy_run(source: Path, folder: Path, tasks: int, methods: int, seeds: int) -> None:
    settings = yaml.safe_load((source / "config.yaml").read_text())
    rows, generator = read_rows(source / "metrics.jsonl"), random.Random(0)
    for number in range(tasks * methods * seeds):
        task, method, seed = number // (methods * seeds), number // seeds % methods, number % seeds
        shutil.copytree(source, copy := folder / str(number), ignore=shutil.ignore_patterns("*.pt"))
        own = {"env": f"Task{task}-v0", "gamma": 1 - (method + 1) / 100, "seed": seed}
        (copy / "config.yaml").write_text(yaml.safe_dump(settings | own))
        scale = (task + 1) * generator.gauss(1 - method / 20, 0.2)
        scaled = ({k: x * scale if "return" in k else x for k, x in row.items()} for row in rows)
        (copy / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in scaled))


def seconds(*words: object) -> str:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, words)], check=True, capture_output=True)
    return f"{time.perf_counter() - started:.1f}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(log_dir=(source := Path(scratch, "run")), use_wandb=False, html_report=False)
        print("| tasks x methods x seeds | `compare`, s | with pdf, svg and tex | `briskrl.runs` |")
        print("|---|--:|--:|--:|")
        for shape in SHAPES:
            copy_run(source, folder := Path(scratch, name := "x".join(map(str, shape))), *shape)
            cells = [seconds("briskrl.compare", folder, *x) for x in ([], ["--format=pdf,svg,tex"])]
            print(
                f"| {name} | {' | '.join(cells)} | {seconds('briskrl.runs', folder)} |", flush=True
            )


if __name__ == "__main__":
    main()
