"""The step loop of every sampler. Workers run it too, so it must not import torch."""

from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Protocol

import numpy as np

from briskrl.envs.contract import Buffers, Ending, Envs
from briskrl.envs.shard import Shard
from briskrl.episodes import EpisodeSpec
from briskrl.errors import UserError
from briskrl.interfaces import Act
from briskrl.sampling.unroll import EpisodeEnd, Unroll

Observe = Callable[[int], None]  # stores the environments' present observations as a step's
StepEnvs = Callable[[np.ndarray], list[Ending]]
Cuts = Mapping[int, int]  # by environment, the step after which its first episode is truncated


class ActionsNotFinite(UserError):
    def __str__(self) -> str:
        return "The policy's output is not finite. Try a lower learning_rate."


class Scheduling(Protocol):
    """What a collector needs of an `EpisodeScheduler`."""

    playing: list[EpisodeSpec]

    def advance(self, env: int, buffers: Buffers) -> None: ...


class Collector:
    """Plays some environments, and records what happens in an unroll.

    Args:
        buffers: those of all environments.
        observe: for storage that is not the unroll's own arrays.
        step_envs: what to call in place of `envs.step`.

    Attributes:
        step: how many steps of the unroll are complete.
        env_seconds: the time that they spent waiting for the environments.
    """

    def __init__(
        self,
        envs: Envs | Shard,
        buffers: Buffers,
        scheduler: Scheduling,
        unroll: Unroll,
        observe: Observe | None = None,
        step_envs: StepEnvs | None = None,
    ) -> None:
        self._envs, self._buffers, self.scheduler, self.unroll = envs, buffers, scheduler, unroll
        own = buffers.rows(unroll.envs)
        # What is copied after each step: all but the observations, if `observe` stores those.
        self._copies = [(_rows(unroll.rewards), own.rewards.data.cast("B"))]
        self._copies += [(_rows(unroll.extras[k]), x.data.cast("B")) for k, x in own.extras.items()]
        self._first: list[tuple[memoryview, memoryview]] = []
        self._observe, self._step_envs = observe, step_envs
        self._flags = unroll.starts[1:], unroll.terminated, unroll.truncated
        if observe is None:
            for name, now in own.observations.items():
                (first, *later), source = _rows(unroll.observations[name]), now.data.cast("B")
                self._first.append((first, source))
                self._copies.append((later, source))
        self.step, self.env_seconds = 0, 0.0

    def play(self, act: Act, cuts: Cuts) -> Iterator[None]:
        """Fill the unroll. It pauses before each step of the environments, with the actions chosen.

        The caller may then do something else: step other environments, or answer a command.
        """
        unroll = self.unroll
        unroll.starts[0] = unroll.starts[-1]
        for flags in self._flags:
            flags.fill(False)
        unroll.endings.clear()
        self.step, self.env_seconds = 0, 0.0
        to_cut: dict[int, list[int]] = {}
        for env, step in cuts.items():
            if env in unroll.envs:
                to_cut.setdefault(step, []).append(env)

        # This loop's overhead is paid on every step, so what it needs is looked up once.
        step_envs, observe, copies = self._step_envs or self._envs.step, self._observe, self._copies
        for first, source in self._first:
            first[:] = source
        if observe:
            observe(0)
        for step in range(unroll.steps):
            actions = act(step)
            if actions is None:
                raise ActionsNotFinite
            yield
            started = perf_counter()
            endings = step_envs(actions)
            self.env_seconds += perf_counter() - started
            for ending in endings:
                self._end(step, ending)
            if step in to_cut:
                self._cut(step, to_cut[step])
            for stored, now in copies:
                stored[step][:] = now
            if observe:
                observe(step + 1)
            self.step = step + 1

    def _end(self, step: int, ending: Ending, is_cut: bool = False) -> None:
        unroll, env = self.unroll, ending.env
        column = env - unroll.envs.start
        (unroll.terminated if ending.terminated else unroll.truncated)[step, column] = True
        unroll.starts[step + 1, column] = True
        spec, final = self.scheduler.playing[env], self._buffers.copy_final(env)
        unroll.endings.append(
            EpisodeEnd(
                step,
                env,
                spec,
                ending.info,
                final,
                is_truncated=not ending.terminated,
                is_void=ending.void,
                is_cut=is_cut,
                score=ending.score,
                game_goes_on=ending.game_goes_on,
            )
        )
        self.scheduler.advance(env, self._buffers)

    def _cut(self, step: int, envs: list[int]) -> None:
        """Truncate these environments' episodes, unless they have ended by themselves."""
        for env in envs:
            if self.unroll.starts[1 : step + 2, env - self.unroll.envs.start].any():
                continue
            self._buffers.keep_as_final(env)
            self._envs.reset([env])
            self._end(step, Ending(env, terminated=False, info={}), is_cut=True)


def cuts_after(unroll: Unroll, cuts: Cuts) -> Cuts:
    """Return the cuts that remain after an unroll, counted from the start of the next."""
    if not cuts:
        return cuts
    ended = {ending.env for ending in unroll.endings}
    return {env: step - unroll.steps for env, step in cuts.items() if env not in ended}


def _rows(array: np.ndarray) -> list[memoryview]:
    """Copying a few bytes between memoryviews takes a quarter of the time that NumPy does."""
    return [row.data.cast("B") for row in array]
