"""Do gSDE and text observations pay? `python -m benchmarks.options [STUDY ...]`.

The settings were tuned on seeds from 101.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.one_core import ONE_CORE
from briskrl import train

SEEDS = (1, 2, 3, 4, 5)
EPISODES = 100


def ours(metric: str, seed: int, **settings: object) -> float:
    passes = {"eval_interval": 10**9, "eval_episodes": EPISODES}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        return float(train(**settings, **ONE_CORE, **passes, seed=seed, log_dir=folder)[metric])


def sb3_with_gsde(seed: int) -> float:
    """The RL Zoo's entry for MountainCarContinuous-v0."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    envs = VecNormalize(make_vec_env("MountainCarContinuous-v0", seed=seed), gamma=0.9999)
    model = PPO(
        "MlpPolicy",
        envs,
        learning_rate=7.77e-5,
        n_steps=8,
        batch_size=8,
        gamma=0.9999,
        gae_lambda=0.9,
        clip_range=0.1,
        ent_coef=0.00429,
        vf_coef=0.19,
        max_grad_norm=5,
        use_sde=True,
        policy_kwargs={"log_std_init": -3.29, "ortho_init": False},
        seed=seed,
        device="cpu",
    ).learn(20_000)
    envs.training = False
    returns, _ = evaluate_policy(model, envs, EPISODES, return_episode_rewards=True)
    return fmean(returns)


car = partial(ours, "eval/return", config_file=Path(__file__).with_name("zoo_mountain_car.yaml"))
errand = partial(ours, "eval/success", experiment="fetch")
STUDIES: dict[str, dict[str, Callable[[int], float]]] = {
    "gsde": {
        "the preset": partial(ours, "eval/return", experiment="mountain_car_continuous"),
        "gSDE": car,
        "white noise": partial(car, exploration="white"),
        "SB3 with gSDE": sb3_with_gsde,
    },
    "missions": {"with the mission": errand, "without": partial(errand, text_length=0)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=", ".join(STUDIES))
    for study in parser.parse_args().studies:
        for arm, learn in STUDIES[study].items():
            results = list(map(learn, SEEDS))
            by_seed = ", ".join(f"{each:.2f}" for each in results)
            print(f"| {arm} | {fmean(results):.2f} ({by_seed}) |", flush=True)


if __name__ == "__main__":
    main()
