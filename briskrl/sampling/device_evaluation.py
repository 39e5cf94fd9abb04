"""Evaluate on a simulator of CPU tensors as training collects from it, and so on the tape."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from briskrl.agents import noise_layout_of
from briskrl.backends.stock_tape import StockActor
from briskrl.devices import CPU
from briskrl.envs.adapters.gymnasium_vector import VectorEnvs
from briskrl.episodes import Episode, Info
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.evaluation import (
    EvaluationSampler,
    action_generators,
    scored_rows,
    sums_so_far,
)
from briskrl.sampling.on_device import DeviceSampler
from briskrl.state import State

_MOST_STEPS, _MOST_BYTES = 250, 2**24  # of the rollouts in which a pass is played


class SimulatorPasses:
    """Keep it from one evaluation to the next, as it keeps its tapes."""

    def __init__(self, envs: VectorEnvs) -> None:
        self._envs = envs
        self._sampler: DeviceSampler | None = None
        self._actors: dict[bool, StockActor] = {}  # by whether it is deterministic
        self._saved: State | None = None

    def _parts_for(self, how: EvaluationSampler) -> tuple[DeviceSampler, StockActor]:
        envs, agent = self._envs, how.agent
        if self._sampler is None:
            size = sum(each.nbytes for each in envs.buffers.observations.values())
            steps = min(_MOST_STEPS, max(1, _MOST_BYTES // size))
            storage = RolloutStorage(steps, envs.num_envs, envs.layout, agent.state_size, CPU)
            self._sampler = DeviceSampler(envs, storage, 0, how.criterion)
            if self._saved:
                self._sampler.load_state_dict(self._saved)
            self._sampler.take_up()
        if how.deterministic not in self._actors:
            actor = StockActor(agent, self._sampler.rollouts, how.deterministic)
            self._actors[how.deterministic] = actor
        return self._sampler, self._actors[how.deterministic]

    def __call__(self, how: EvaluationSampler, seeds: Sequence[int]) -> list[Episode] | None:
        """Play these episodes together. Return None if the policy is not on the tape."""
        sampler, actor = self._parts_for(how)
        if not actor.begin_pass():
            return None
        sampler.reset(seeds[0], how.criterion)
        storage, rows = sampler.rollouts, scored_rows(len(seeds), self._envs.num_envs)
        generators, needed = action_generators(seeds), noise_layout_of(how.agent)
        starts, waiting = storage.starts.numpy(), set(rows)
        ended: dict[int, tuple[int, Episode]] = {}  # with the steps that each took
        rewards, actions, sums = [], [], {key: np.zeros(len(rows)) for key in storage.extras}

        def is_enough(step: int) -> bool:
            """No further step may be taken, since the simulator may carry it into the next pass."""
            if step and 1 in starts[step].tobytes():
                waiting.difference_update(starts[step].nonzero()[0].tolist())
            return not waiting or before + step == how.max_steps

        for before in range(0, how.max_steps, storage.steps):
            if not how.deterministic:
                for noise in actor.noise:
                    noise[rows] = [needed.draw(each) for each in generators]
            sampler.collect(actor, is_enough)
            rewards.append(storage.rewards.numpy()[:, rows])
            actions.append(storage.actions.numpy()[:, rows])
            for key, each in storage.extras.items():
                sums[key] += each.numpy()[: how.max_steps - before, rows].sum(axis=0)
            for (step, env), episode in sampler.ended_at.items():
                ended.setdefault(env, (before + step + 1, episode))
            waiting -= ended.keys()
            if not waiting:
                break
        returns = np.concatenate(rewards)[: how.max_steps].sum(axis=0, dtype=float).tolist()
        taken, episodes = np.concatenate(actions).swapaxes(0, 1), []
        for column, (env, total, own) in enumerate(zip(rows, returns, taken, strict=True)):
            if env not in ended:
                ended[env] = how.max_steps, _unfinished(how, total, sums_so_far(sums, column))
            steps, episode = ended[env]
            episodes.append(replace(episode, actions=own[:steps]))
        return episodes

    def state_dict(self) -> State | None:
        return self._sampler.state_dict() if self._sampler else self._saved

    def load_state_dict(self, state: State | None) -> None:
        self._saved = state


def _unfinished(how: EvaluationSampler, total: float, info: Info) -> Episode:
    success = None if how.criterion({}, total) is None else False
    length = how.max_steps
    return Episode(
        seed=None, return_=total, length=length, success=success, info=info, finished=False
    )
