"""Write a rollout's steps into the ring's slots. `ring.py` shows how they lie."""

import operator
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from briskrl.errors import UserError
from briskrl.replay.ring import EXTRA, Ring, on_host
from briskrl.rollouts import Array, RolloutStorage, numpy_if_cpu
from briskrl.spaces.extras import Extras


class _Source:
    """A rollout's arrays on the ring's device: its own memory, if that is there too."""

    def __init__(self, rollouts: RolloutStorage, device: torch.device) -> None:
        self.rollouts, self._device = rollouts, device
        self.is_shared = rollouts.device.type == device.type == "cpu"
        self.extras = dict(rollouts.extras)
        self.read()

    def has(self, extras: Extras) -> bool:
        """Whether it reads these very tensors."""
        return [(k, id(x)) for k, x in extras.items()] == [
            (k, id(x)) for k, x in self.extras.items()
        ]

    def _moved(self, tensor: Tensor) -> Array:
        return numpy_if_cpu(tensor.to(self._device))

    def read(self) -> None:
        rollouts = self.rollouts
        self.observations = {k: self._moved(each) for k, each in rollouts.observations.items()}
        self.starts = self._moved(rollouts.starts)
        self.terminated = self._moved(rollouts.terminated)
        self.by_step = {
            "actions": self._moved(rollouts.actions),
            "rewards": self._moved(rollouts.rewards),
            **{EXTRA + name: self._moved(each) for name, each in self.extras.items()},
        }
        if rollouts.states.numel():
            self.by_step["states"] = self._moved(rollouts.states[:-1])
        # The first column alone, for `RingWriter._append`.
        self.of_steps = [(name, values[:, 0]) for name, values in self.by_step.items()]
        self.of_next_slots = [(name, field[1:, 0]) for name, field in self.observations.items()]
        self.of_next_slots += [("is_terminal", self.terminated[:, 0])]
        self.of_next_slots += [("starts", np.zeros(rollouts.steps, bool))]

    def next_observations(self) -> dict[str, Array]:
        """Return what each action led to: for an episode's last, its true final observation."""
        after = {name: field[1:] for name, field in self.observations.items()}
        ended = np.nonzero(on_host(self.starts[1:]))
        if len(ended[0]):
            for name, lasts in self.rollouts.last_observations(*ended).items():
                field = after[name]
                after[name] = field.clone() if isinstance(field, Tensor) else field.copy()
                after[name][ended] = self._moved(lasts) if isinstance(lasts, Tensor) else lasts
        return after


class RingWriter:
    def __init__(self, ring: Ring) -> None:
        self._ring, shape = ring, ring.shape
        self._fields, self._stacked, self._history = ring.slots.fields, shape.stacked, shape.history
        self._is_single = shape.num_envs == 1 and not (shape.stride or shape.stacked)
        self._source: _Source | None = None

    def add(self, rollouts: RolloutStorage) -> None:
        ring, source, extras = self._ring, self._source, rollouts.extras
        has_changed = source and (extras or source.extras) and not source.has(extras)
        if source is None or source.rollouts is not rollouts or has_changed:
            source = self._source = _Source(rollouts, ring.device)
            ring.hold_extras({name: on_host(each[0]) for name, each in extras.items()})
        elif extras and len(ring.slots.extras) < len(extras):
            ring.offer_extras()
        if not source.is_shared:
            source.read()
        if self._is_single and source.is_shared and self._append(source):
            return
        firsts = ring.heads.copy()
        after = source.next_observations()
        # One `_write` must not wrap around onto its own slots, nor have an environment twice.
        most = max(1, ring.shape.length // (2 + self._history) - 1)
        for columns in _groups_of_distinct(rollouts.env_ids):
            for first in range(0, rollouts.steps, most):
                steps = slice(first, min(first + most, rollouts.steps))
                self._write(source, after, steps, columns)
        ring.mark_drawable(np.maximum(firsts, ring.oldest - 1))

    def _append(self, source: _Source) -> bool:
        """Do with slices what `_write` would, for one environment. Return False if it cannot.

        This runs on every frame, and `_write` takes twenty times as long.
        """
        ring, rollouts = self._ring, source.rollouts
        arrays, head = ring.arrays, ring.heads.item()
        # The flags are read as bytes, which are quicker to search and index than small arrays.
        starts, row, count = source.starts.tobytes(), head % ring.shape.length, rollouts.steps
        is_irregular = rollouts.is_lagged or 1 in rollouts.void.tobytes()
        if is_irregular or row + 2 * count >= ring.shape.length:
            return False
        terminated = source.terminated.tobytes()
        if 1 in terminated and any(map(operator.gt, terminated, starts[1:])):
            return False  # a callback has marked a termination within an episode

        first_row, step, is_step = row, 0, arrays["is_step"]
        while step < count:  # for each episode
            if starts[step] or ring.is_cut.item():
                row += 1
                for name, field in source.observations.items():
                    arrays[name][row] = field[step, 0]
                arrays["is_terminal"][row], arrays["starts"][row] = False, True
            end = starts.find(1, step + 1) if 1 in starts[step + 1 :] else count
            last = row + end - step
            for name, values in source.of_steps:
                arrays[name][row:last] = values[step:end]
            for name, values in source.of_next_slots:
                arrays[name][row + 1 : last + 1] = values[step:end]
            ring.is_drawable[row:last] = is_step[row:last] = True
            ring.is_drawable[last] = is_step[last] = False
            ring.is_cut[0] = terminated[end - 1]
            if starts[end]:
                for name, final in rollouts.last_observations(end - 1, 0).items():
                    arrays[name][last] = final
            step, row = end, last
        ring.heads[0] = head + row - first_row
        ring.filled = max(ring.filled, row + 1)
        return True

    def _write(
        self, source: _Source, after: Mapping[str, Array], steps: slice, columns: np.ndarray
    ) -> None:
        ring, rollouts, history = self._ring, source.rollouts, self._history
        envs, void = rollouts.env_ids[columns], rollouts.void[steps, columns]
        terminated = on_host(source.terminated[steps, columns])
        # A step opens an episode, or a stretch of one, unless it starts from the last one's result.
        cuts = np.vstack([ring.is_cut[envs], void | terminated])
        opens = on_host(source.starts[steps, columns]) | cuts[:-1]
        if rollouts.is_lagged and not steps.start:  # an unroll may have been dropped
            opens[0] |= self._differs_from_head(source, envs, columns)
        # A step takes a slot for its result. One that opens an episode also takes a slot for its
        # own observation, and for each earlier frame of that.
        slots_taken = np.where(opens, 2 + history, 1)
        slots_taken[void] = 0
        ends = ring.heads[envs] + slots_taken.cumsum(axis=0)
        ring.heads[envs], ring.is_cut[envs] = ends[-1], cuts[-1]

        step, column = np.nonzero(~void)
        positions, owners, opens = ends[step, column] - 1, envs[column], opens[step, column]
        rows, next_rows = ring.rows(positions, owners), ring.rows(positions + 1, owners)
        where = step + steps.start, columns[column]
        self._put_observations(next_rows, {name: after[name][where] for name in self._fields})
        ring.put("is_terminal", next_rows, terminated[step, column])
        if opens.any():
            firsts = where[0][opens], where[1][opens]
            self._open(source, firsts, positions[opens], owners[opens])
        ring.put("is_step", rows, True)
        for name, values in source.by_step.items():
            ring.put(name, rows, values[where])
        for name in self._stacked:
            if (source.observations[name][where][:, 1:] != after[name][where][:, :-1]).any():
                raise UserError(
                    f"The replay buffer stores each of frame_stack={ring.shape.frame_stack} frames"
                    " once, but an observation does not repeat the frames of the one before. Put"
                    " whatever changes them in `wrappers`, or have build_replay_buffer return"
                    " super().build_replay_buffer(frame_stack=1)."
                )

    def _open(
        self,
        source: _Source,
        where: tuple[np.ndarray, np.ndarray],
        positions: np.ndarray,
        envs: np.ndarray,
    ) -> None:
        ring = self._ring
        firsts = {name: source.observations[name][where] for name in self._fields}
        for age in range(self._history + 1):
            rows = ring.rows(positions - age, envs)
            self._put_observations(rows, firsts, age)
            ring.put("is_terminal", rows, False)
        ring.put("starts", ring.rows(positions, envs), True)

    def _put_observations(
        self, rows: np.ndarray, fields: Mapping[str, Array], age: int = 0
    ) -> None:
        ring = self._ring
        for name, field in fields.items():
            ring.put(name, rows, field[:, -1 - age] if name in self._stacked else field)
        ring.put("is_step", rows, False)
        ring.put("starts", rows, False)

    def _differs_from_head(
        self, source: _Source, envs: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        ring = self._ring
        rows = torch.as_tensor(ring.rows(ring.heads[envs], envs), device=ring.device)
        differs = np.zeros(len(envs), bool)
        for name, held in ring.slots.read_observations(rows).items():
            unequal = numpy_if_cpu(held) != source.observations[name][0, columns]
            differs |= on_host(unequal).reshape(len(envs), -1).any(axis=1)
        return differs


def _groups_of_distinct(env_ids: np.ndarray) -> list[np.ndarray]:
    """Split a rollout's columns, in order, so that no group has two of one environment."""
    groups: list[list[int]] = []
    counts: dict[int, int] = {}
    for column, env in enumerate(env_ids.tolist()):
        turn = counts[env] = counts.get(env, -1) + 1
        if turn == len(groups):
            groups.append([])
        groups[turn].append(column)
    return list(map(np.array, groups))
