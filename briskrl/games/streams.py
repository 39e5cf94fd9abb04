"""Turn the steps of games into a rollout, in which a column is one agent's own moves in order.

A move's reward is all that its agent is paid until it moves again, or the game ends; likewise its
extras. So a move can still be open when a rollout ends, and then it is the first of the next one. A
column with fewer moves than the rollout has steps ends as a time limit would, and is padded with
void steps.
"""

import numpy as np
import torch
from torch import Tensor

from briskrl.interfaces import Actor
from briskrl.rollouts import RolloutStorage, numpy_if_cpu
from briskrl.sampling.collector import ActionsNotFinite
from briskrl.spaces.observations import PREVIOUS_ACTION
from briskrl.spaces.parts import Fields
from briskrl.state import State

_OF_ACTOR = ("actions", "log_probs", "values")
_OF_RESULTS = ("rewards", "terminated", "truncated")
_OF_MOVES = ("states", "starts", *_OF_ACTOR, *_OF_RESULTS)


def put(tensor: Tensor, index: int | slice, array: np.ndarray) -> None:
    numpy_if_cpu(tensor)[index] = array if tensor.is_cpu else torch.from_numpy(array).to(tensor)


def _row(tensor: Tensor, step: int) -> np.ndarray:
    return np.asarray(tensor.numpy()[step] if tensor.is_cpu else tensor[step].cpu())


class MoveStreams:
    """Collects one policy's moves. `columns` are arrays of indices; fields have a row for each.

    While a rollout is played, the storage only serves the actor. `finish` then fills it.
    """

    def __init__(self, rollouts: RolloutStorage) -> None:
        self.rollouts, count = rollouts, rollouts.num_envs
        self._fields = list(rollouts.observations)
        self._tensors = rollouts.observations | {k: getattr(rollouts, k) for k in _OF_MOVES}
        self._moves = {
            name: torch.zeros(rollouts.steps + 1, *tensor.shape[1:], dtype=tensor.dtype).numpy()
            for name, tensor in self._tensors.items()
        }
        self._extras = {key: f"extras/{key}" for key in rollouts.layout.encoding.step_infos}
        self._moves |= {name: self._moves["rewards"].copy() for name in self._extras.values()}
        self._results = (*_OF_RESULTS, *self._extras.values())
        # What a void step holds, so that any network can read it.
        self._blank = {name: array[0, 0].copy() for name, array in self._moves.items()}
        self._blank |= rollouts.layout.example()
        actions = rollouts.layout.actions
        self._blank["actions"][len(actions.categories) :] = actions.centre
        self._counts = np.zeros(count, np.int64)  # of the moves in this rollout
        self._is_open = np.zeros(count, bool)  # its last move may yet be rewarded
        self._is_fresh = np.ones(count, bool)  # its next move is an episode's first
        self._memory = self._moves["states"][0].copy()
        self._previous = np.zeros((count, actions.width + 1), np.float32)
        self._lasts: dict[tuple[int, int], Fields] = {}  # by an episode's last move and its column

    def _with_previous_action(self, fields: Fields, columns: np.ndarray | slice) -> Fields:
        if PREVIOUS_ACTION not in self._moves:
            return fields
        previous = np.where(self._is_fresh[columns, None], 0, self._previous[columns])
        return fields | {PREVIOUS_ACTION: previous}

    def act(self, actor: Actor, step: int, fields: Fields, columns: np.ndarray) -> np.ndarray:
        """Return these columns' actions. The actor takes every column, so `fields` has them all."""
        tensors, moves = self._tensors, self._moves
        inputs = self._with_previous_action(fields, slice(None)) | {"starts": self._is_fresh}
        if self._memory.size:
            inputs["states"] = self._memory
        for name, array in inputs.items():
            put(tensors[name], step, array)
        if actor.act(step) is None:
            raise ActionsNotFinite

        where = self._counts[columns], columns
        for name, array in inputs.items():
            moves[name][where] = array[columns]
        for name in _OF_ACTOR:
            moves[name][where] = _row(tensors[name], step)[columns]
        if self._memory.size:
            self._memory[columns] = _row(tensors["states"], step + 1)[columns]
        self._counts[columns] += 1
        self._is_open[columns], self._is_fresh[columns] = True, False
        actions: np.ndarray = moves["actions"][where]
        if PREVIOUS_ACTION in moves:
            self._previous[columns, :-1], self._previous[columns, -1] = actions, 1
        return actions

    def add(self, amounts: np.ndarray, key: str | None = None) -> None:
        """Add every column's reward, or its extra, to its last move, if it has made one."""
        (columns,) = np.nonzero(self._is_open & (amounts != 0))
        if len(columns):
            totals = self._moves["rewards" if key is None else self._extras[key]]
            totals[self._counts[columns] - 1, columns] += amounts[columns]

    def in_episodes(self, flags: np.ndarray) -> np.ndarray:
        """Return those of the flagged columns whose agents have moved, and not finished."""
        return np.flatnonzero(flags & ~self._is_fresh)

    def end(self, columns: np.ndarray, terminated: np.ndarray, lasts: Fields) -> None:
        """Their episodes are over. Until `close`, a late reward still finds its move."""
        steps, lasts = self._counts[columns] - 1, self._with_previous_action(lasts, columns)
        self._moves["terminated"][steps, columns] = terminated
        self._moves["truncated"][steps, columns] = ~terminated
        self._is_fresh[columns] = True
        for row, place in enumerate(zip(steps.tolist(), columns.tolist(), strict=True)):
            self._lasts[place] = {name: field[row] for name, field in lasts.items()}

    def close(self, flags: np.ndarray) -> None:
        """These columns' games are over."""
        self._is_open[flags] = False

    def abandon(self, columns: np.ndarray) -> None:
        """Their games have been dropped, so what an open move has led to is not known."""
        for column in columns[self._is_open[columns]].tolist():
            step = self._counts[column] = int(self._counts[column]) - 1
            if step and not self._moves["starts"][step, column]:
                self._truncate(step, column)
            for name in self._results:
                self._moves[name][step, column] = 0
            self._lasts.pop((step, column), None)
        self._is_open[columns], self._is_fresh[columns] = False, True

    def _truncate(self, step: int, column: int) -> None:
        """Let the move before this step bootstrap from this step's observation."""
        self._moves["truncated"][step - 1, column] = True
        self._lasts[step - 1, column] = {
            k: self._moves[k][step, column].copy() for k in self._fields
        }

    def finish(self, fields: Fields, is_acting: np.ndarray) -> None:
        """Fill the storage, given what every column sees now, and which are about to act."""
        rollouts, moves, steps = self.rollouts, self._moves, self.rollouts.steps
        self._is_open &= ~is_acting
        lengths, waiting = self._counts - self._is_open, np.flatnonzero(self._is_open)
        carried = {name: array[lengths[waiting], waiting] for name, array in moves.items()}
        carried_lasts = {
            (0, column): self._lasts.pop(place)
            for column in waiting.tolist()
            if (place := (int(lengths[column]), column)) in self._lasts
        }

        # After each column's last whole move comes what that has led to.
        others = np.flatnonzero(~self._is_open)
        after = self._with_previous_action(fields, slice(None)) | {"states": self._memory}
        for name, array in (after | {"starts": self._is_fresh}).items():
            moves[name][lengths[others], others] = array[others]
        for column, length in enumerate(lengths.tolist()):
            if 0 < length < steps and not moves["starts"][length, column]:
                self._truncate(length, column)
                moves["starts"][length, column] = True

        # Pad each column with void steps. `beyond` is how far a step lies past the column's end.
        beyond = np.arange(steps + 1)[:, None] - lengths
        for name, array in moves.items():
            is_of_next = name in self._fields or name in ("states", "starts")
            array[beyond > 0 if is_of_next else beyond >= 0] = self._blank[name]
        for name, tensor in self._tensors.items():
            put(tensor, slice(None), moves[name][: len(tensor)])
        for key, name in self._extras.items():
            rollouts.extras[key] = moves[name][:-1]
        rollouts.void[:] = beyond[:-1] >= 0
        self._store_lasts()
        self._begin_with(waiting, carried, carried_lasts)

    def _store_lasts(self) -> None:
        """Store the last observations of the episodes that have ended."""
        rollouts, places = self.rollouts, sorted(self._lasts)
        lasts = rollouts.layout.observations.stack([self._lasts[place] for place in places])
        rows = np.array([step * rollouts.num_envs + column for step, column in places], np.int64)
        rollouts.store_last_observations(rows, lasts, self._moves["truncated"].ravel()[rows])

    def _begin_with(
        self, columns: np.ndarray, moves: Fields, lasts: dict[tuple[int, int], Fields]
    ) -> None:
        for name in self._results:
            self._moves[name][:] = 0
        for name in moves.keys() & self._moves.keys():  # `step_infos` may change on a resume
            self._moves[name][0, columns] = moves[name]
        self._counts[:], self._lasts = self._is_open, lasts

    def state_dict(self) -> State:
        return {
            "is_open": self._is_open,
            "is_fresh": self._is_fresh,
            "memory": self._memory,
            "previous": self._previous,
            "moves": {name: array[0, self._is_open] for name, array in self._moves.items()},
            "lasts": {column: fields for (_, column), fields in self._lasts.items()},
            "carried": self.rollouts.carried,
        }

    def load_state_dict(self, state: State) -> None:
        self._is_open[:], self._is_fresh[:] = state["is_open"], state["is_fresh"]
        self._memory[:], self._previous[:] = state["memory"], state["previous"]
        self.rollouts.carried.copy_(state["carried"])
        lasts = {(0, column): fields for column, fields in state["lasts"].items()}
        self._begin_with(np.flatnonzero(self._is_open), state["moves"], lasts)
