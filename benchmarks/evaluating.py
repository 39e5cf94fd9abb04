"""A frame of evaluation, in frames of collection: `python -m benchmarks.evaluating`.

Both are timed by the same run, at the default sizes, in one process and on one thread.
"""

import contextlib
import io
import tempfile

import briskrl

CASES = {
    "CartPole-v1": {},
    "Pendulum-v1": {},
    "Hopper-v5": {},
    "HalfCheetah-v5": {},
    "Pendulum-v1, GRU": {"recurrent": "gru", "ppo_epoch": 1},
}


class CountFrames(briskrl.Callback):
    def __init__(self) -> None:
        self.frames = 0

    def on_evaluation(self, run, metrics: dict[str, float]) -> None:
        self.frames += metrics["eval/length"] * metrics["eval/episodes"]


def main() -> None:
    print("| environment | collection, µs | evaluation, µs | ratio |\n|---|--:|--:|--:|")
    for title, settings in CASES.items():
        counter, said = CountFrames(), io.StringIO()
        quiet = {"use_wandb": False, "html_report": False, "num_workers": 0, "num_threads": 1}
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stdout(said),
            contextlib.redirect_stderr(said),
        ):
            own = {"env": title.partition(",")[0], "eval_interval": 10_000, "log_dir": folder}
            summary = briskrl.train(**own, **quiet, **settings, callbacks=[counter])
        collection = 1e6 * summary["time/collect"] / summary["frames"]
        evaluation = 1e6 * summary["time/evaluate"] / counter.frames
        print(f"| {title} | {collection:.1f} | {evaluation:.1f} | {evaluation / collection:.2f} |")


if __name__ == "__main__":
    main()
