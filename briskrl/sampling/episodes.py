"""The one record of the episodes in progress, whichever sampler plays them."""

from collections.abc import Sequence

import numpy as np

from briskrl.episodes import Episode, SuccessCriterion
from briskrl.sampling.unroll import EpisodeEnd, Unroll
from briskrl.state import State

Pieces = list[np.ndarray]  # an episode's actions: one (steps, width) from each unroll
_FEW_FRAMES = 7  # NumPy sums up to 7 numbers in order, so Python's sum gives the same bits


class EpisodeTracker:
    """Adds up unrolls into episodes.

    A game of several agents is one environment, with one row of all its agents' actions.

    Args:
        keeps_actions: whether episodes may have to be played again.

    Attributes:
        clocks: each game's steps in the whole run.
        lengths: its steps in the episode in progress.
    """

    LONGEST = 100_000  # steps of one episode whose actions are kept

    def __init__(self, num_games: int, criterion: SuccessCriterion, keeps_actions: bool) -> None:
        self._criterion, self._keeps_actions = criterion, keeps_actions
        self.clocks = np.zeros(num_games, np.int64)
        self.lengths = np.zeros(num_games, np.int64)
        self._returns = np.zeros(num_games)
        self._actions: list[Pieces] = [[] for _ in range(num_games)]
        self._finished: dict[Episode, tuple[Pieces, int]] = {}  # with the number of steps

    def begin(self, games: Sequence[int]) -> None:
        """Drop these games' episodes in progress."""
        for game in games:
            self.lengths[game], self._returns[game], self._actions[game] = 0, 0, []

    def record(self, unroll: Unroll) -> dict[tuple[int, int], Episode]:
        """Take the next steps of some games, and mark those that are void in the unroll.

        Return the episodes to report, by the step and the column at which each ended.
        """
        if unroll.rewards.size <= _FEW_FRAMES and len(unroll.envs) == 1:
            return self._record_few(unroll)
        games, steps = slice(unroll.envs.start, unroll.envs.stop), unroll.steps
        actions = None
        if self._keeps_actions:
            actions = unroll.actions.reshape(steps, len(unroll.envs), -1).copy()
        # The step of the unroll at which each game's episode began. Earlier ones are negative.
        firsts = -self.lengths[games]
        unroll.void[:] = False
        episodes = {}
        for ending in unroll.endings:
            index = ending.env - unroll.envs.start
            first = firsts.item(index)
            span = slice(max(0, first), ending.step + 1)
            if ending.is_void:
                unroll.void[span, index] = True
            elif not (ending.is_cut or ending.game_goes_on):
                total = self._returns[ending.env] + unroll.rewards[span, index].sum()
                episode = self._episode(ending, float(total), span.stop - first)
                episodes[ending.step, index] = episode
                if actions is not None:
                    pieces = [*self._actions[ending.env], actions[span, index]]
                    self._finished[episode] = pieces, span.stop - first
            self._returns[ending.env], self._actions[ending.env] = 0, []
            firsts[index] = span.stop

        is_going = np.arange(steps)[:, None] >= firsts
        self._returns[games] += unroll.rewards.sum(axis=0, where=is_going)
        self.lengths[games] = steps - firsts
        self.clocks[games] += steps
        if actions is not None:
            for index, (game, first) in enumerate(zip(unroll.envs, firsts.tolist(), strict=True)):
                if steps - first <= self.LONGEST:
                    self._actions[game].append(actions[max(0, first) :, index])
                else:
                    self._actions[game] = []
        return episodes

    def _record_few(self, unroll: Unroll) -> dict[tuple[int, int], Episode]:
        """As `record`, for a few steps of one environment, where NumPy's calls would cost most."""
        game, rewards = unroll.envs.start, unroll.rewards.ravel().tolist()
        length, total = self.lengths.item(game), self._returns.item(game)
        pieces = self._actions[game]
        actions, first, episodes = unroll.actions[:, 0].copy(), 0, {}
        unroll.void.fill(False)
        for ending in unroll.endings:
            end = ending.step + 1
            length, total = length + end - first, total + sum(rewards[first:end])
            if ending.is_void:
                unroll.void[first:end] = True
            elif not (ending.is_cut or ending.game_goes_on):
                episode = episodes[ending.step, 0] = self._episode(ending, total, length)
                if self._keeps_actions:
                    self._finished[episode] = [*pieces, actions[first:end]], length
            length, total, pieces, first = 0, 0.0, [], end

        self.lengths[game] = length = length + len(rewards) - first
        self._returns[game] = total + sum(rewards[first:])
        self.clocks[game] = self.clocks.item(game) + len(rewards)
        if self._keeps_actions:
            pieces.append(actions[first:] if first else actions)
        self._actions[game] = pieces if length <= self.LONGEST else []
        return episodes

    def _episode(self, ending: EpisodeEnd, total: float, length: int) -> Episode:
        if ending.score is not None:
            total, length = ending.score.or_own(total), ending.score.length
        return Episode(
            seed=ending.spec.seed,
            return_=total,
            length=length,
            success=self._criterion(ending.info, total),
            info=ending.info,
            task_number=ending.spec.task,
            replayed=ending.spec.replayed,
        )

    def forget_finished(self) -> None:
        """Free the actions of the episodes that `record` has returned."""
        self._finished.clear()

    def actions_of(self, episode: Episode) -> np.ndarray | None:
        """Return a finished episode's actions, or None if they are not all kept."""
        return _whole(*self._finished[episode]) if episode in self._finished else None

    def actions_so_far(self) -> list[np.ndarray | None]:
        """Return those of each episode in progress, or None where they are not all kept."""
        for pieces in self._actions:
            if len(pieces) > 1:  # so that no piece is joined twice
                pieces[:] = [np.concatenate(pieces)]
        return list(map(_whole, self._actions, self.lengths.tolist()))

    def state_dict(self) -> State:
        clock = int(self.clocks.max())
        return {
            "has_seen_success": self._criterion.has_seen_key,
            "clock": clock,
            "clocks": self.clocks,
            "began": clock - self.lengths,
            "returns": self._returns,
            "actions": _padded(self.actions_so_far()),
        }

    def load_state_dict(self, state: State) -> None:
        self._criterion.has_seen_key = state["has_seen_success"]
        self.clocks[:] = state["clocks"]
        self.lengths[:] = state["clock"] - state["began"]
        self._returns[:] = state["returns"]
        padded = state["actions"]
        for game, length in enumerate(self.lengths.tolist()):
            is_kept = padded is not None and 0 < length <= len(padded)
            self._actions[game] = [padded[-length:, game]] if is_kept else []


def _whole(pieces: Pieces, length: int) -> np.ndarray | None:
    if sum(map(len, pieces)) != length:
        return None
    return np.concatenate(pieces) if pieces else np.zeros((0, 0), np.float32)


def _padded(actions: list[np.ndarray | None]) -> np.ndarray | None:
    """Join the games' actions as (steps, games, width), so that they end together."""
    kept = {game: each for game, each in enumerate(actions) if each is not None and len(each)}
    if not kept:
        return None
    longest = max(kept.values(), key=len)
    padded = np.zeros((len(longest), len(actions), longest.shape[1]), np.float32)
    for game, each in kept.items():
        padded[-len(each) :, game] = each
    return padded
