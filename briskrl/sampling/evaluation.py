"""Play a fixed list of episodes, on environments of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from briskrl.envs.contract import IDLE, EnvFailure, Envs
from briskrl.imports import named_by
from briskrl.sampling.checks import first_non_finite
from briskrl.sampling.episodes import Episode, SuccessCriterion
from briskrl.seeding import derive_seed, separate_randomness


@dataclass(frozen=True)
class Player:
    """Plays each seed's episode to its end. To keep the first that end would favour short ones."""

    agent: Any
    envs: Envs
    judge: SuccessCriterion
    max_steps: int
    deterministic: bool

    def play(self, seeds: Sequence[int], task: int = 0) -> list[Episode]:
        episodes = []
        with separate_randomness(derive_seed("evaluation", *seeds)), torch.no_grad():
            self.agent.eval()
            self.envs.buffers.tasks[:] = task
            for first in range(0, len(seeds), self.envs.num_envs):
                some = seeds[first : first + self.envs.num_envs]
                try:
                    episodes += _play_round(self, some)
                except EnvFailure as failure:
                    failure.where = (
                        f" (evaluation, seed {some[min(failure.envs[0], len(some) - 1)]})"
                    )
                    raise
        return episodes


def _play_round(player: Player, seeds: Sequence[int]) -> list[Episode]:
    agent, envs, max_steps, deterministic = (
        player.agent,
        player.envs,
        player.max_steps,
        player.deterministic,
    )
    buffers, count, device = envs.buffers, envs.num_envs, next(agent.parameters()).device
    buffers.seeds[:] = [*seeds, *[IDLE] * (count - len(seeds))]
    envs.reset()
    buffers.seeds[:] = IDLE
    # A generator per episode, so that a seed plays the same whatever is played beside it.
    generators = [np.random.default_rng(derive_seed(seed, "actions")) for seed in seeds]
    noise = np.zeros((count, envs.layout.actions.width), np.float32)
    state = torch.zeros(count, agent.state_size, device=device)
    starts = torch.zeros(count, dtype=torch.bool, device=device)
    returns, ended = np.zeros(count), {}
    taken: list[np.ndarray] = []
    lean = named_by(agent.forward, {"with_values": False})

    def record(env: int, length: int, info: dict[str, Any], finished: bool) -> Episode:
        seed = seeds[env] if envs.seeds_each else None
        total, actions = float(returns[env]), np.array([each[env] for each in taken])
        success = player.judge(info, total)
        success = success and finished
        return Episode(seed, total, length, success, info, finished=finished, actions=actions)

    for step in range(1, max_steps + 1):
        _check(envs, buffers.observations)
        observations = {
            name: torch.from_numpy(a).to(device) for name, a in buffers.observations.items()
        }
        policy, _, state = agent(observations, state, starts, **lean)
        if not deterministic:
            noise[: len(seeds)] = [envs.layout.actions.draw_noise(each) for each in generators]
        actions = (
            policy.mode() if deterministic else policy.sample(torch.from_numpy(noise).to(device))
        )
        taken.append(actions.cpu().numpy().copy())
        endings = envs.step(taken[-1])
        _check(envs, {"reward": buffers.rewards})
        returns += buffers.rewards
        for env, _, info, _ in endings:
            if env < len(seeds) and env not in ended:
                ended[env] = record(env, step, info, finished=True)
        if len(ended) == len(seeds):
            break
    return [ended.get(env) or record(env, max_steps, {}, False) for env in range(len(seeds))]


def _check(envs: Envs, arrays: dict[str, np.ndarray]) -> None:
    if not all(np.isfinite(array).all() for array in arrays.values() if array.dtype.kind == "f"):
        batched = {name: array[None] for name, array in arrays.items()}
        if fault := first_non_finite(envs.layout.observations, batched):
            raise fault[1]
