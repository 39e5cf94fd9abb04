"""Plot return against wall time beside SB3, at its defaults: `python -m benchmarks.race FILE`."""

import sys
import tempfile
import time

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from briskrl import Callback, train
from briskrl.reporting import plotting

ENV, FRAMES, SEEDS, WINDOW = "CartPole-v1", 30_720, (1, 2, 3), 20


def ours(seed: int) -> list[tuple[float, float]]:
    episodes = []

    class Note(Callback):
        def on_episode(self, run, episode):
            episodes.append((run.timer.seconds, episode.return_))

    like_sb3 = {"num_envs": 1, "rollout_steps": 2048, "normalize_obs": False}
    like_sb3 |= {"normalize_reward": False, "eval_interval": None, "use_wandb": False}
    like_sb3 |= {"schedule": {"learning_rate": "constant"}}
    with tempfile.TemporaryDirectory() as folder:
        train(env=ENV, num_frames=FRAMES, seed=seed, callbacks=[Note()], log_dir=folder, **like_sb3)
    return episodes


def theirs(seed: int) -> list[tuple[float, float]]:
    episodes = []

    class Note(BaseCallback):
        def _on_step(self) -> bool:
            if episode := self.locals["infos"][0].get("episode"):
                episodes.append((time.perf_counter() - started, episode["r"]))
            return True

    model = PPO("MlpPolicy", ENV, seed=seed, device="cpu")
    started = time.perf_counter()
    model.learn(FRAMES, Note())
    return episodes


def main(path: str) -> None:
    torch.set_num_threads(1)  # SB3's fastest setting here
    with plotting.new_figure(7, 2.8) as figure:
        figure.set_layout_engine("constrained")
        axis = figure.add_subplot(
            xlabel="seconds of training", ylabel=f"return, last {WINDOW} episodes"
        )
        axis.set_title(f"{ENV}: {FRAMES:,} frames at SB3's default settings, {len(SEEDS)} seeds")
        for seed in SEEDS:
            for colour, (name, learn) in enumerate(
                {"briskrl": ours, "Stable-Baselines3": theirs}.items()
            ):
                seconds, returns = np.transpose(learn(seed))
                smooth = np.convolve(returns, np.ones(WINDOW) / WINDOW, "valid")
                label = name if seed == SEEDS[0] else None
                axis.plot(seconds[WINDOW - 1 :], smooth, color=f"C{colour}", label=label)
                print(f"{name}, seed {seed}: {smooth[-1]:.0f} after {seconds[-1]:.1f} s")
        axis.legend(frameon=False, loc="lower right")
        figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
