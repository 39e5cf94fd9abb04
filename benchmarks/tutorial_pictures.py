"""Remake the pictures of docs/tutorial.md: `python -m benchmarks.tutorial_pictures FOLDER`.

It runs the tutorial's training, sweep and comparison in FOLDER, and continues if repeated.
"""

import json
import subprocess
import sys
from pathlib import Path

from PIL import Image

from briskrl.reporting import plotting

ROOT = Path(__file__).parent.parent
TRAINING = (
    *("env=examples.custom_env:Maze", "env_kwargs.size=15", "num_frames=50_000"),
    *("log_interval=2000", "eval_interval=10_000", "eval_episodes=50"),
)
SWEEP = ("learning_rate=1e-4,1e-3", "seed=1,2,3,4,5", "num_frames=20_000", "eval_interval=4000")
PANELS = (
    ("train/return", "eval/return"),
    ("train/length",),
    ("loss/entropy",),
    ("loss/approx_kl",),
    ("loss/clip_fraction",),
    ("loss/explained_variance",),
)


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True)


def train(*settings: str) -> None:
    python("trainer.py", *settings, "num_threads=1", "use_wandb=false")


def draw_curves(run: Path) -> Path:
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    with plotting.new_figure(8, 4.2) as figure:
        figure.set_layout_engine("constrained")
        for axis, keys in zip(figure.subplots(2, 3).flat, PANELS, strict=True):
            for key in keys:
                logged = [row for row in rows if key in row]
                frames, values = [row["frames"] for row in logged], [row[key] for row in logged]
                axis.plot(frames, values, marker=".", label=key)
            axis.set(title=", ".join(keys), xlabel="frames")
            plotting.count_axis(axis)
            if len(keys) > 1:
                axis.legend(frameon=False)
        figure.savefig(run / "curves.png", dpi=110)
    return run / "curves.png"


def publish(picture: Path, name: str) -> None:
    """Copy a picture into docs/ with a palette, which makes the file much smaller."""
    with Image.open(picture) as image:
        image.convert("RGB").quantize(256).save(ROOT / "docs" / name, optimize=True)


def main(folder: Path) -> None:
    run, sweep = folder / "maze", folder / "rates"
    train(*TRAINING, f"log_dir={run}")
    publish(draw_curves(run), "tutorial_curves.png")
    train("-m", f"config_file={run / 'config.yaml'}", *SWEEP, f"log_dir={sweep}")
    python("-m", "briskrl.compare", str(sweep))
    publish(sweep / "compare.png", "tutorial_compare.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
