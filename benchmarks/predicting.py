"""`predict` on one observation, as a ratio to SB3's: `python -m benchmarks.predicting`.

Both have the same network, and take turns on one thread.
"""

import contextlib
import io
import tempfile
import time
from functools import partial
from statistics import median

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from sb3_contrib import RecurrentPPO

import briskrl

# By title: the environment, SB3's algorithm and policy, and our settings for the same network.
CASES = {
    "PPO, CartPole": ("CartPole-v1", sb3.PPO, "MlpPolicy", {}),
    "PPO, Humanoid": ("Humanoid-v5", sb3.PPO, "MlpPolicy", {}),
    "DQN, CartPole": ("CartPole-v1", sb3.DQN, "MlpPolicy", {"experiment": "sb3_dqn"}),
    "SAC, HalfCheetah": ("HalfCheetah-v5", sb3.SAC, "MlpPolicy", {"experiment": "sb3_sac"}),
    "PPO with an LSTM of 256, CartPole": (
        "CartPole-v1",
        RecurrentPPO,
        "MlpLstmPolicy",
        {"recurrent": "lstm", "recurrent_size": 256},
    ),
}


def seconds_per_call(predict, observation, calls: int = 500) -> float:
    state, started = None, time.perf_counter()
    for _ in range(calls):
        _, state = predict(observation, state)
    return (time.perf_counter() - started) / calls


def our_policy(env: str, settings: dict):
    quiet = {"use_wandb": False, "html_report": False, "eval_interval": None}
    said = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(said),
    ):
        briskrl.train(env=env, num_frames=1, log_dir=folder, **quiet, **settings)
        return briskrl.load_policy(folder)


def main() -> None:
    torch.set_num_threads(1)
    print("| policy | SB3, µs | briskrl, µs | ratio |\n|---|--:|--:|--:|")
    for title, (env, algorithm, kind, settings) in CASES.items():
        theirs = partial(algorithm(kind, env, device="cpu").predict, deterministic=True)
        contenders = theirs, our_policy(env, settings).predict
        observation, _ = gym.make(env).reset(seed=0)
        rounds = [[seconds_per_call(each, observation) for each in contenders] for _ in range(12)][
            1:
        ]
        slow, fast = (1e6 * median(each) for each in zip(*rounds, strict=True))
        print(f"| {title} | {slow:.0f} | {fast:.1f} | {median(a / b for a, b in rounds):.1f} |")


if __name__ == "__main__":
    main()
