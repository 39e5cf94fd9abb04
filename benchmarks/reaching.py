"""Seconds until training reaches a published score, for briskrl and for SB3 with its preset.

Training episodes have sampled actions and the mean lags, so this is harder than the greedy score.
The presets were tuned on briskrl, so the gap to SB3 is not speed alone.
"""

import json
import math
import time
from collections import deque
from pathlib import Path
from statistics import fmean

from briskrl import Callback
from briskrl.settings.presets import read_preset

EPISODES, FILE = 100, "reached.json"


class Target:
    """Notes in the folder when the mean return of the latest episodes first reaches the score."""

    def __init__(self, score: float, folder: Path) -> None:
        self._score, self._path = score, folder / FILE
        self._returns: deque[float] = deque(maxlen=EPISODES)
        self.is_reached = False

    def add(self, episode_return: float, seconds: float) -> None:
        self._returns.append(episode_return)
        if not self.is_reached and len(self._returns) == EPISODES:
            self.is_reached = fmean(self._returns) >= self._score
            if self.is_reached and not self._path.exists():
                self._path.write_text(json.dumps(seconds))

    def give_up(self) -> None:
        if not self._path.exists():
            self._path.write_text("null")


def seconds_to_reach(folder: Path) -> float:
    path = folder / FILE
    return (json.loads(path.read_text()) if path.exists() else None) or math.inf


class Reaching(Callback):
    def __init__(self, target: Target) -> None:
        self._target = target

    def on_episode(self, run, episode) -> None:
        self._target.add(episode.return_, run.timer.seconds)


def learn_with_sb3(folder: Path, task: str, score: float, seed: int) -> None:
    """Train until the score is reached or the budget is spent. The task has no wrappers."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    class Watching(BaseCallback):
        def _on_step(self) -> bool:
            for info in self.locals["infos"]:
                if "episode" in info:
                    target.add(info["episode"]["r"], time.perf_counter() - started)
            return not target.is_reached

    if (folder / FILE).exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    preset, target = read_preset(f"experiment/{task}").settings, Target(score, folder)
    gamma, rate = preset.get("gamma", 0.99), preset["learning_rate"]
    model = PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env(preset["env"], 8, seed), gamma=gamma),
        learning_rate=lambda left: rate * left,
        n_steps=preset["rollout_steps"],
        batch_size=preset.get("minibatch_size", 64),
        n_epochs=preset.get("ppo_epoch", 10),
        gamma=gamma,
        gae_lambda=preset.get("gae_lambda", 0.95),
        ent_coef=preset.get("entropy_coef", 0.0),
        policy_kwargs={"log_std_init": preset.get("log_std_init", 0.0)},
        seed=seed,
        device="cpu",
    )
    started = time.perf_counter()
    model.learn(preset["num_frames"], Watching())
    target.give_up()
