"""Lay any action space out as one row of floats: categorical choices, then continuous values."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy._core.umath import clip  # type: ignore[attr-defined]

from briskrl.errors import UserError
from briskrl.spaces.noise import Noise
from briskrl.spaces.tree import Space, assemble, choices, dotted, leaves, pick

Decoder = Callable[[np.ndarray], np.ndarray]


class ActionLayout:
    """Where each part of an action lies in a stored row, and how the environment receives it.

    Args:
        only_clips: whether the bounds are a mere safety limit, and say nothing of the units.

    Attributes:
        categories: the number of choices of each categorical head.
        continuous: the number of continuous values.
        bounds: (2, continuous), the low ones and the high ones.
        centre, reach: the middle of each value's bounds, and half their distance; 0 and infinity
            where a bound is missing.
        units: the reach where there is one, and else 1.
        is_whole: which values are rounded, as their Box is one of integers.
        noise: a uniform for each categorical head, and a normal for each value.
    """

    def __init__(self, space: Space, only_clips: bool = False) -> None:
        self.space, self.only_clips = space, only_clips
        parts = list(leaves(space))
        for path, leaf in parts:
            if not isinstance(leaf, spaces.Box) and _choices(leaf) is None:
                where = f" at {dotted(path)}" if path else ""
                raise UserError(
                    f"The action space has a {type(leaf).__name__}{where}. An action can be made of"
                    " Box, Discrete, MultiDiscrete and MultiBinary, in any Tuple or Dict."
                )
        counts = [found[0] for _, leaf in parts if (found := _choices(leaf))]
        boxes = [leaf for _, leaf in parts if isinstance(leaf, spaces.Box)]
        self.categories = tuple(int(count) for part in counts for count in part)
        ends = [np.stack([box.low.ravel(), box.high.ravel()]) for box in boxes]
        self.bounds = np.concatenate([np.zeros((2, 0)), *ends], axis=1)
        self.centre, self.reach = _span(*self.bounds)
        self.units = np.where(np.isfinite(self.reach) & (self.reach > 0), self.reach, 1)
        whole = [np.full(box.low.size, box.low.dtype.kind != "f") for box in boxes]
        self.is_whole = np.concatenate([np.zeros(0, bool), *whole])
        self.continuous = len(self.centre)
        self.logits = sum(self.categories)
        self.width = len(self.categories) + self.continuous
        self.noise = Noise(uniforms=len(self.categories), normals=self.continuous)
        self._decoders = [_decoder(leaf, columns) for leaf, columns in self.leaf_columns()]
        self._nested = isinstance(space, spaces.Dict | spaces.Tuple)

    def leaf_columns(self) -> Iterator[tuple[Space, slice]]:
        """Yield each leaf of the space, with the columns that it fills in a row."""
        head, value = 0, len(self.categories)
        for _, leaf in leaves(self.space):
            size = math.prod(leaf.shape or ())
            if isinstance(leaf, spaces.Box):
                yield leaf, slice(value, value + size)
                value += size
            else:
                yield leaf, slice(head, head + size)
                head += size

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.space, self.only_clips)

    def is_scaled(self, scale_actions: bool | str) -> bool:
        """Read the setting. Near [-1, 1], settings tuned in other libraries keep their meaning."""
        if scale_actions != "auto":
            return bool(scale_actions)
        if self.only_clips:
            return False
        is_odd = (self.units < 0.25) | (self.units > 4)
        return bool(is_odd.any() or (self.centre != self.centre.clip(*self.bounds)).any())

    def about_precision(self) -> str | None:
        """Return a warning if float32 has few values between the bounds of some action."""
        with np.errstate(all="ignore"):
            low, high = self.bounds
            steps = (high - low) / np.spacing(np.abs(self.bounds).max(axis=0).astype(np.float32))
        too_close = np.flatnonzero((steps < 100) & (low < high))
        if not len(too_close):
            return None
        first = too_close[0]
        return (
            f"the action's bounds {low[first]:.12g} and {high[first]:.12g} are too close for"
            " float32. Centre them in the environment."
        )

    def about_one_bound(self) -> str | None:
        """Return a warning if the first actions of a Gaussian around 0 pile up at a bound."""
        low, high = self.bounds
        found = np.flatnonzero(np.isinf(self.reach) & ((low > -1) | (high < 1)))
        if not len(found):
            return None
        return (
            f"action {found[0]} runs from {low[found[0]]:g} to {high[found[0]]:g}. The policy"
            " starts at about 0 ± 1, so many of its actions are clipped to the one bound. Give the"
            " real range."
        )

    def decode_batch(self, rows: np.ndarray) -> Any:
        """Return new arrays, nested as the space is, each with one entry per row."""
        return assemble(self.space, (decode(rows) for decode in self._decoders))

    def decode(self, rows: np.ndarray) -> Sequence[Any] | np.ndarray:
        """Return, for each row, an action that the space contains and that nothing else holds."""
        if not self._nested and self.space.shape:
            return self._decoders[0](rows)
        parts = [decode(rows) for decode in self._decoders]
        # A Box of shape () contains 0-d arrays and a Discrete contains scalars.
        boxes = [isinstance(leaf, spaces.Box) for _, leaf in leaves(self.space)]
        return [
            assemble(
                self.space,
                (
                    part[row, ...] if box else part[row]
                    for part, box in zip(parts, boxes, strict=True)
                ),
            )
            for row in range(len(rows))
        ]

    def encode(self, action: Any) -> np.ndarray:
        """Return the row that `decode` turns into this action."""
        return np.asarray(self.encode_batch(action, 1)[0])

    def encode_batch(self, actions: Any, count: int) -> np.ndarray:
        """Invert `decode_batch`."""
        heads, values = [np.zeros((count, 0))], [np.zeros((count, 0))]
        for path, leaf in leaves(self.space):
            entries = np.reshape(pick(actions, path), (count, -1))
            if found := _choices(leaf):
                heads.append(entries - found[1])
            else:
                values.append(entries)
        return np.hstack(heads + values).astype(np.float32)

    def decoder(self) -> Callable[[np.ndarray], Sequence[Any] | np.ndarray]:
        """Return the quickest function that equals `decode`."""
        space = self.space
        if isinstance(space, spaces.Discrete) and space.n <= 10_000:
            values = list(np.arange(space.n, dtype=space.dtype) + space.start)
            return lambda rows: [values[int(choice)] for (choice,) in rows.tolist()]
        if isinstance(space, spaces.Box) and len(space.shape) == 1 and space.dtype == np.float32:
            low, high = space.low[None], space.high[None]
            return lambda rows: clip(rows, low, high)  # np.clip's own Python takes far longer
        return self._decoders[0] if space.shape else self.decode

    def labels(self) -> tuple[list[str], list[str]]:
        """Name each logit, and each continuous value."""
        logits, values = list[str](), list[str]()
        for path, leaf in leaves(self.space):
            if isinstance(leaf, spaces.Box):
                values += [f"{path} {entry}" for entry in range(leaf.low.size)]
            elif found := _choices(leaf):
                for head, (count, lowest) in enumerate(zip(*found, strict=True)):
                    logits += [f"{path} {head}={lowest + n}" for n in range(count)]
        return logits, values

    def draw_at_random(
        self,
        generator: np.random.Generator,
        count: int,
        mask: np.ndarray | None,
        spread: np.ndarray | float = 1.0,
    ) -> np.ndarray:
        """Draw rows as an untrained policy would: any legal choice, and normal values."""
        scores = 1 + generator.random((count, self.logits))
        heads = np.split(scores if mask is None else scores * mask, np.cumsum(self.categories), 1)
        values = self.centre + spread * generator.standard_normal((count, self.continuous))
        return np.column_stack([*(head.argmax(1) for head in heads[:-1]), values]).astype("float32")


def _choices(space: Space) -> tuple[np.ndarray, np.ndarray] | None:
    if isinstance(space, spaces.MultiBinary):
        size = int(np.prod(space.shape))
        return np.full(size, 2), np.zeros(size, np.int64)
    return choices(space)


def _span(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bounded = (np.abs(low) < 1e9) & (np.abs(high) < 1e9)  # larger ones stand for "no bound"
    low, high = np.where(bounded, low, 0), np.where(bounded, high, 0)
    return (low + high) / 2, np.where(bounded, (high - low) / 2, np.inf)


def _decoder(leaf: Space, columns: slice) -> Decoder:
    if isinstance(leaf, spaces.Box):
        return _box_decoder(leaf, columns)
    return _choice_decoder(leaf, columns)


def _choice_decoder(space: Space, columns: slice) -> Decoder:
    found = _choices(space)
    assert found is not None
    lowest, shape = found[1], (-1, *(space.shape or ()))
    return lambda rows: (rows[:, columns].astype(int) + lowest).astype(space.dtype).reshape(shape)


def _box_decoder(box: spaces.Box, columns: slice) -> Decoder:
    low, high = box.low.reshape(1, -1), box.high.reshape(1, -1)
    shape, dtype = (-1, *box.shape), box.low.dtype

    def decode(rows: np.ndarray) -> np.ndarray:
        values = rows[:, columns].astype(np.float64)
        if dtype.kind != "f":
            values = np.rint(values)
        # Clip again after the cast: a float cannot hold every 64-bit bound exactly.
        return values.clip(low, high).astype(dtype).clip(low, high).reshape(shape)

    return decode
