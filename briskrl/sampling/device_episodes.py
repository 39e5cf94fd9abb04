"""Find the episodes in a whole rollout of a simulator's, once it is on the host."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from briskrl.envs.scores import score_in
from briskrl.episodes import SUCCESS_KEYS, SUM, Episode, Info, SuccessCriterion
from briskrl.sampling.device_record import Columns, Facts, Path
from briskrl.state import State

_RETURN, _LENGTH = "return", "length"


class DeviceEpisodes:
    """Keeps the sums of the episodes in progress.

    Args:
        keeps_success: whether an episode's success stays true from the first step at which it is.

    Attributes:
        is_cut_short: the episodes that are not reported, since `stagger_steps` has cut them.
    """

    def __init__(self, num_envs: int, criterion: SuccessCriterion, keeps_success: bool) -> None:
        self._num_envs, self._criterion, self._keeps_success = num_envs, criterion, keeps_success
        self.is_cut_short = np.zeros(num_envs, bool)
        self._sums: dict[str, np.ndarray] = {}  # with a key for each info that has been given

    def find(
        self,
        rewards: np.ndarray,
        ended: np.ndarray,
        void: np.ndarray,
        extras: Mapping[str, np.ndarray],
        facts: list[Facts],
        columns_at: Callable[[list[int]], Iterator[Columns]],
    ) -> dict[tuple[int, int], Episode]:
        """Return those that have ended, by their step and environment. Arrays are (steps, envs)."""
        terms: dict[str, np.ndarray | int] = {_RETURN: rewards, _LENGTH: 1}
        given = {key for each in facts for key in each.extras}
        terms |= {SUM + k: x for k, x in extras.items() if k in given or SUM + k in self._sums}
        if self._keeps_success:
            terms |= self._successes(facts, columns_at, len(rewards))
        totals = self._totals(terms, ended)

        is_reported = ended & ~void
        if self.is_cut_short.any():
            is_reported &= ~(self.is_cut_short & (ended.cumsum(axis=0) == 1))
            self.is_cut_short &= ~ended.any(axis=0)
        steps, envs = np.nonzero(is_reported)
        found = dict(zip(terms, totals[:, envs, steps], strict=True))
        returns, lengths = found.pop(_RETURN).tolist(), found.pop(_LENGTH).astype(int).tolist()
        infos: list[Info] = [{} for _ in returns]
        if any(each.on_host or each.sizes for each in facts):
            ending_steps, firsts = np.unique(steps, return_index=True)
            spans = itertools.pairwise([*firsts.tolist(), len(steps)])
            for (first, end), columns in zip(spans, columns_at(ending_steps.tolist()), strict=True):
                _fill(infos[first:end], columns, envs[first:end])
        own: Columns = {(k,): x > 0 if k in SUCCESS_KEYS else x for k, x in found.items()}
        _fill(infos, own, np.arange(len(infos)))
        places = zip(steps.tolist(), envs.tolist(), strict=True)
        return dict(zip(places, map(self._episode, returns, lengths, infos), strict=True))

    def _successes(
        self, facts: list[Facts], columns_at: Callable[[list[int]], Iterator[Columns]], steps: int
    ) -> dict[str, np.ndarray]:
        paths: set[Path] = {path for each in facts for path in (*each.on_host, *each.sizes)}
        keys = [key for key in SUCCESS_KEYS if (key,) in paths or key in self._sums]
        found = {key: np.zeros((steps, self._num_envs)) for key in keys}
        for step, columns in enumerate(columns_at(list(range(steps))) if keys else ()):
            for key, flags in found.items():
                flags[step] = np.nan_to_num(columns.get((key,), 0)) != 0
        return found

    def _totals(self, terms: Mapping[str, np.ndarray | int], ended: np.ndarray) -> np.ndarray:
        """Return each episode's sums at the step that ends it, and keep the sums that go on."""
        steps = len(ended)
        by_env = np.zeros((len(terms), self._num_envs, steps + 1))  # the last is for what goes on
        for own, (name, each) in zip(by_env, terms.items(), strict=True):
            own.T[:steps] = each
            own[:, 0] += self._sums.get(name, 0)
        is_last = np.ones(by_env.shape[1:], bool)
        is_last.T[:steps] = ended
        (lasts,), totals = is_last.ravel().nonzero(), np.empty(by_env.shape)
        firsts = np.concatenate([[0], lasts[:-1] + 1])
        flat = by_env.reshape(len(terms), -1)
        totals.reshape(flat.shape)[:, lasts] = np.add.reduceat(flat, firsts, axis=1)
        self._sums = dict(zip(terms, totals[:, :, steps].copy(), strict=True))
        return totals

    def _episode(self, total: float, length: int, info: Info) -> Episode:
        if "episode" in info and (score := score_in(info)):
            total, length = score.or_own(total), score.length
        success = self._criterion(info, total)
        return Episode(seed=None, return_=total, length=length, success=success, info=info)

    def state_dict(self) -> State:
        return {"sums": self._sums, "is_cut_short": self.is_cut_short}

    def load_state_dict(self, state: State) -> None:
        self._sums, self.is_cut_short = state["sums"], state["is_cut_short"]


def _fill(infos: list[Info], columns: Columns, envs: np.ndarray) -> None:
    """Give each info its environment's entries, nested as they were given."""
    for (*outer, key), values in columns.items():
        chosen = values[envs].tolist() if len(values) > 1 else values.tolist() * len(envs)
        for info, value in zip(infos, chosen, strict=True):
            for name in outer:
                info = info.setdefault(name, {})
            info[key] = value
