"""HalfCheetah under a speed limit, beside plain PPO with the same settings.

    python -m benchmarks.constraints 1 2 3 4 5

The folder's policy plays 100 new episodes. The two runs of a seed are made in turn.

The settings were tuned on seeds from 101.
"""

import contextlib
import io
import sys
import tempfile

from briskrl import train

QUIET = {"use_wandb": False, "html_report": False}


def learn(seed, **changes):
    """Return the frames a second, and the return and the cost on new episodes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        summary = train(experiment="speed_limit", seed=seed, log_dir=folder, **QUIET, **changes)
        played = train(
            mode="eval", load_path=folder, log_dir=folder, seed=1000, eval_episodes=100, **QUIET
        )
    return summary["time/fps"], played["eval/return"], played["eval/sum/cost"]


def main(seeds):
    print("| seed | return | cost | plain PPO's return | its cost | frames/s, as a share of its |")
    for seed in seeds:
        fps, total, cost = learn(seed)
        plain = learn(seed, constraints=None, step_infos=["cost"])
        cells = f"{total:,.0f} | {cost:.1f} | {plain[1]:,.0f} | {plain[2]:.0f}"
        print(f"| {seed} | {cells} | {fps / plain[0]:.0%} ({fps:,.0f}) |", flush=True)


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [1, 2, 3, 4, 5])
