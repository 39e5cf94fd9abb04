"""Play a fixed list of episodes, on environments of their own."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from briskrl.acting import Acting
from briskrl.agents import Agent, noise_layout_of
from briskrl.envs.contract import IDLE, Ending, EnvFailure, Envs
from briskrl.episodes import SUM, Episode, Info, Score, SuccessCriterion
from briskrl.errors import notify
from briskrl.sampling.checks import few_numbers_in, require_finite
from briskrl.seeding import derive_seed, separate_randomness

FIRST_LINE_SECONDS, _LINE_SECONDS = 5.0, 20.0


class Observer(Protocol):
    """Follows the episodes that are played together, in the environments' buffers."""

    def begin(self, seeds: Sequence[int]) -> None: ...

    def step(self, actions: np.ndarray, endings: Sequence[Ending]) -> None: ...


class PassProgress:
    """Shows that a long pass is getting on."""

    def __init__(self, episodes: int) -> None:
        self._episodes, self._ended = episodes, 0
        self._due_at = time.monotonic() + FIRST_LINE_SECONDS

    def add(self, ended: int) -> None:
        self._ended += ended

    def show(self, ended: int, steps: int) -> None:
        """Take how many have ended of the episodes that play together, and their steps."""
        if time.monotonic() > self._due_at:
            self._due_at = time.monotonic() + _LINE_SECONDS
            notify(
                f"evaluating: {self._ended + ended} of {self._episodes} episodes have ended. Those"
                f" in play are at step {steps:,}."
            )


@dataclass(frozen=True)
class EvaluationSampler:
    """Plays each seed's episode to its end. Keeping the first to finish would favour short ones.

    Attributes:
        copies: how many of the environments play. If None, all.
        act: what takes the place of `Acting.act`.
        shortcut: a quicker way to play episodes together. It may decline, with None.
    """

    agent: Agent
    envs: Envs
    criterion: SuccessCriterion
    max_steps: int
    deterministic: bool
    copies: int | None = None
    observer: Observer | None = None
    act: Callable[..., tuple[np.ndarray, np.ndarray]] | None = None
    shortcut: Callable[["EvaluationSampler", Sequence[int]], list[Episode] | None] | None = None

    def play(self, seeds: Sequence[int], task: int = 0) -> list[Episode]:
        return [episode for turn in self.play_in_turns(seeds, task) for episode in turn]

    def play_in_turns(self, seeds: Sequence[int], task: int) -> Iterator[list[Episode]]:
        copies, progress = self.copies or self.envs.num_envs, PassProgress(len(seeds))
        with separate_randomness(derive_seed("evaluation", *seeds)), torch.no_grad():
            self.agent.eval()
            self.envs.buffers.tasks[:] = task
            self.envs.rewind()
            for first in range(0, len(seeds), copies):
                some = seeds[first : first + copies]
                try:
                    played = self.shortcut(self, some) if self.shortcut else None
                    yield played or self._play_together(some, progress)
                except EnvFailure as failure:
                    seed = some[min(failure.envs[0], len(some) - 1)]
                    failure.where = f" (evaluation, seed {seed})"
                    raise

    def _play_together(self, seeds: Sequence[int], progress: PassProgress) -> list[Episode]:
        envs, layout, act = self.envs, self.envs.layout, self.act or Acting(self.agent).act
        buffers, count = envs.buffers, envs.num_envs
        buffers.seeds[:] = IDLE
        buffers.seeds[: len(seeds)] = seeds
        envs.reset()
        buffers.seeds[:] = IDLE
        if self.observer:
            self.observer.begin(seeds)
        generators = action_generators(seeds)
        needed = noise_layout_of(self.agent)
        noise = None if self.deterministic else np.zeros((count, needed.width), np.float32)
        state, starts = np.zeros((count, self.agent.state_size), np.float32), np.zeros(count, bool)
        returns, sums = np.zeros(count), {key: np.zeros(count) for key in buffers.extras}
        ended: dict[int, Episode] = {}
        rows = list(range(len(seeds)))
        if envs.device and not self.observer:
            rows = scored_rows(len(seeds), count)
        scored = set(rows)
        taken: list[np.ndarray] = []
        lost: list[int] = []  # they have been restarted
        numbers = few_numbers_in(list(buffers.observations.values()))

        def episode_of(env: int, info: Info, finished: bool, score: Score | None) -> Episode:
            total, length = float(returns[env]), len(taken)
            if score is not None:
                total, length = score.or_own(total), score.length
            success = self.criterion(info, total)
            return Episode(
                seed=seeds[env] if envs.seeds_each else None,
                return_=total,
                length=length,
                success=success and finished,
                info=info,
                finished=finished,
                actions=np.array([actions[env] for actions in taken]),
            )

        while len(ended) + len(lost) < len(seeds) and len(taken) < self.max_steps:
            progress.show(len(ended), len(taken))
            if not (numbers and math.isfinite(sum(map(sum, numbers)))):
                require_finite(layout.observations, buffers.observations)
            if noise is not None:
                noise[rows] = [needed.draw(each) for each in generators]
            actions, state = act(buffers.observations, state, starts, noise)
            taken.append(actions)
            endings = envs.step(actions)
            if not math.isfinite(sum(buffers.rewards.tolist())):
                require_finite(layout.observations, {"reward": buffers.rewards[: rows[-1] + 1]})
            if self.observer:
                self.observer.step(actions, endings)
            returns += buffers.rewards
            for key, numbers_of_step in buffers.extras.items():
                sums[key] += numbers_of_step
            starts[:] = False
            for ending in endings:
                env = ending.env
                starts[env] = True
                if env not in scored or env in ended or ending.game_goes_on:
                    continue
                if not ending.void:
                    ended[env] = episode_of(env, ending.info, True, ending.score)
                elif envs.seeds_each:
                    lost.append(env)
        for env in scored - {*ended, *lost}:
            ended[env] = episode_of(env, sums_so_far(sums, env), False, envs.score_so_far(env))
        progress.add(len(ended))
        if lost:
            again = self._play_together([seeds[env] for env in lost], progress)
            ended |= zip(lost, again, strict=True)
        return [ended[env] for env in rows]


def sums_so_far(sums: Mapping[str, np.ndarray], column: int) -> Info:
    """Return the info of an unfinished episode, from each key's sum in each column."""
    return {SUM + key: float(each[column]) for key, each in sums.items() if each[column]}


def action_generators(seeds: Sequence[int]) -> list[np.random.Generator]:
    """One for each episode, so that a seed plays the same whatever is played beside it."""
    return [np.random.default_rng(derive_seed(seed, "actions")) for seed in seeds]


def scored_rows(episodes: int, num_envs: int) -> list[int]:
    """A simulator may hand out its terrains or tasks by index, so its whole batch is sampled."""
    return [(2 * row + 1) * num_envs // (2 * episodes) for row in range(episodes)]
