"""SB3 and rsl_rl on the workloads of `accelerator.py`, with the settings that briskrl is given.

In the batched workload, SB3's critic does not see the puck's mass.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import gymnasium as gym
import numpy as np
import torch

from examples.batched_env import Pucks

Lap = Callable[[int], bool]  # takes the frames so far, and tells whether to stop


@dataclass(frozen=True)
class Shape:
    """A workload of PPO's; or with no epochs, of SAC's."""

    env: str
    num_envs: int
    steps: int
    minibatch: int
    epochs: int
    widths: tuple[int, ...]
    update_rate: float = 1.0  # SAC's gradient steps per frame

    def tiny(self) -> "Shape":
        sizes = {"num_envs": min(self.num_envs, 2), "steps": min(self.steps, 2), "minibatch": 4}
        return replace(self, epochs=min(self.epochs, 1), update_rate=0.01, **sizes)


class Stopwatch:
    """Times whole updates, after the first two."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._laps, self.rate = seconds, list[tuple[float, int]](), 0.0

    def lap(self, frames: int) -> bool:
        self._laps.append((time.perf_counter(), frames))
        if len(self._laps) < 3:
            return False
        (start, first), (end, last) = self._laps[1], self._laps[-1]
        self.rate = (last - first) / (end - start)
        return end - start >= self._seconds


class Frames(gym.Env):
    """Atari's shapes, at no cost."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._frames, self._steps = self.np_random.integers(256, size=(4, 84, 84), dtype="uint8"), 0
        return self._frames, {}

    def step(self, action: np.int64) -> tuple:
        self._steps += 1
        return self._frames, float(action == 0), self._steps == 200, False, {}


def sb3(shape: Shape, device: str, lap: Lap) -> None:
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    class Timing(BaseCallback):
        is_enough = False

        def _on_rollout_start(self) -> None:
            if self.num_timesteps and (shape.epochs or self.num_timesteps % 200 == 0):
                self.is_enough = lap(self.num_timesteps)

        def _on_step(self) -> bool:
            return not self.is_enough

    network: dict[str, object] = {"net_arch": list(shape.widths)}
    options = {"batch_size": shape.minibatch, "device": device, "policy_kwargs": network}
    if shape.env == "pucks":
        envs = VecNormalize(_pucks_for_sb3(shape.num_envs, device), norm_reward=False)
        network["activation_fn"] = torch.nn.ELU
        options |= {"ent_coef": 0.01, "clip_range_vf": 0.2}
    else:
        make = Frames if shape.env == "frames" else partial(gym.make, shape.env)
        envs = DummyVecEnv([make] * shape.num_envs)
    policy = "CnnPolicy" if shape.env == "frames" else "MlpPolicy"
    if shape.epochs:
        model = PPO(policy, envs, n_steps=shape.steps, n_epochs=shape.epochs, **options)
    else:
        model = SAC(policy, envs, train_freq=round(1 / shape.update_rate), **options)
    model.learn(10**12, callback=Timing())


def _pucks_for_sb3(num_envs: int, device: str) -> object:
    """As Isaac Lab's wrapper for SB3 does, it copies each step to the host."""
    from stable_baselines3.common.vec_env import VecEnv

    pucks = Pucks(num_envs, device)

    class OnHost(VecEnv):
        def reset(self) -> np.ndarray:
            return pucks.reset(0)[0]["policy"].cpu().numpy()

        def step_async(self, actions: np.ndarray) -> None:
            self._actions = torch.as_tensor(actions, device=device)

        def step_wait(self) -> tuple:
            seen, *outcome, info = pucks.step(self._actions)
            tensors = seen["policy"], info["final_obs"]["policy"], *outcome
            seen, finals, rewards, terminated, truncated = (x.cpu().numpy() for x in tensors)
            infos: list[dict] = [{} for _ in range(num_envs)]
            for env in np.flatnonzero(terminated | truncated):
                infos[env]["terminal_observation"] = finals[env]
                infos[env]["TimeLimit.truncated"] = not terminated[env]
            return seen, rewards, terminated | truncated, infos

        def get_attr(self, *_: object) -> list[None]:
            return [None] * num_envs

        set_attr = env_method = env_is_wrapped = close = get_attr

    return OnHost(num_envs, pucks.single_observation_space["policy"], pucks.single_action_space)


def rsl_rl(shape: Shape, device: str, lap: Lap) -> None:
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class Enough(Exception):
        pass

    class ForRslRl(Pucks):
        num_actions, cfg = 2, None

        def get_observations(self) -> TensorDict:
            return TensorDict(self.observe(), [self.num_envs])

        def step(self, actions: torch.Tensor) -> tuple:
            _, rewards, terminated, truncated, _ = super().step(actions.clamp(-1, 1))
            extras = {"time_outs": truncated & ~terminated}
            return self.get_observations(), rewards, terminated | truncated, extras

    def note(_: object, iteration: int, *__: object) -> None:
        if lap((iteration + 1) * shape.steps * shape.num_envs):
            raise Enough

    network = {"class_name": "MLPModel", "hidden_dims": list(shape.widths), "activation": "elu"}
    network["obs_normalization"] = True
    algorithm = {"class_name": "PPO", "num_learning_epochs": shape.epochs, "schedule": "fixed"}
    algorithm |= {"num_mini_batches": shape.steps * shape.num_envs // shape.minibatch}
    algorithm |= {"learning_rate": 3e-4, "value_loss_coef": 0.5, "max_grad_norm": 0.5}
    settings = {
        "num_steps_per_env": shape.steps,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
        "algorithm": algorithm,
    }
    env = ForRslRl(shape.num_envs, device)
    env.reset(0)
    runner = OnPolicyRunner(env, settings, device=device)
    runner.iteration_callbacks.append(note)
    try:
        runner.learn(10**9)
    except Enough:
        return
