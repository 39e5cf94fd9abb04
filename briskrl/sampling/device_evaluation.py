"""Evaluate on a simulator of CPU tensors as training collects from it, and so on the tape."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from briskrl.agents import noise_layout_of
from briskrl.backends.stock_tape import StockActor
from briskrl.envs.adapters.gymnasium_vector import VectorEnvs
from briskrl.episodes import Episode
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.evaluation import EvaluationSampler, action_generators, scored_rows
from briskrl.sampling.on_device import DeviceSampler

# Steps are played in rollouts of up to this many steps and bytes, so a pass may play some too many.
_MOST_STEPS, _MOST_BYTES = 50, 2**24


class SimulatorPasses:
    """Keep it from one evaluation to the next, as it keeps its tapes."""

    def __init__(self, envs: VectorEnvs) -> None:
        self._envs = envs
        self._parts: dict[bool, tuple[DeviceSampler, StockActor]] = {}

    def _parts_for(self, how: EvaluationSampler) -> tuple[DeviceSampler, StockActor]:
        if how.deterministic not in self._parts:
            envs, device = self._envs, self._envs.device
            assert device is not None
            size = sum(each.nbytes for each in envs.buffers.observations.values())
            steps = min(_MOST_STEPS, max(1, _MOST_BYTES // size))
            storage = RolloutStorage(
                steps, envs.num_envs, envs.layout, how.agent.state_size, device
            )
            sampler = DeviceSampler(
                envs, storage, 0, how.criterion, noise=noise_layout_of(how.agent)
            )
            self._parts[how.deterministic] = (
                sampler,
                StockActor(how.agent, storage, how.deterministic),
            )
        return self._parts[how.deterministic]

    def __call__(self, how: EvaluationSampler, seeds: Sequence[int]) -> list[Episode] | None:
        """Play these episodes together. Return None if the policy is not on the tape."""
        sampler, actor = self._parts_for(how)
        if not actor.begin_pass():
            return None
        sampler.reset(seeds[0], how.criterion)
        storage, rows = sampler.rollouts, scored_rows(len(seeds), self._envs.num_envs)
        generators, needed = action_generators(seeds), noise_layout_of(how.agent)
        ended, waiting = (
            dict[int, tuple[int, Episode]](),
            set(rows),
        )  # with the steps that each took
        rewards, actions = [], []
        for before in range(0, how.max_steps, storage.steps):
            for noise in () if how.deterministic else actor.noise:
                noise[rows] = [needed.draw(each) for each in generators]
            sampler.collect(actor)
            rewards.append(storage.rewards.numpy()[:, rows])
            actions.append(storage.actions.numpy()[:, rows])
            for (step, env), episode in sampler.ended_at.items():
                if env in waiting and before + step < how.max_steps:
                    waiting.remove(env)
                    ended[env] = before + step + 1, episode
            if not waiting:
                break
        returns = np.concatenate(rewards)[: how.max_steps].sum(axis=0, dtype=float).tolist()
        episodes = []
        for env, total, own in zip(
            rows, returns, np.concatenate(actions).swapaxes(0, 1), strict=True
        ):
            steps, episode = ended.get(env) or (how.max_steps, _unfinished(how, total))
            episodes.append(replace(episode, actions=own[:steps]))
        return episodes


def _unfinished(how: EvaluationSampler, total: float) -> Episode:
    success = None if how.criterion({}, total) is None else False
    length = how.max_steps
    return Episode(
        seed=None, return_=total, length=length, success=success, info={}, finished=False
    )
