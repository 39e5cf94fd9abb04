"""Read a dataset for an environment, and refuse one that does not fit it."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from gymnasium import spaces

from briskrl.datasets.array_files import open_arrays
from briskrl.datasets.array_reader import ArrayReader
from briskrl.datasets.contract import AS_MARKED, Episodes, Expected, Misfit, Nested, Reader
from briskrl.datasets.dataset import Dataset
from briskrl.datasets.minari_files import MinariReader
from briskrl.errors import UserError, notify_once
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import MASK_KEY, PREVIOUS_ACTION
from briskrl.spaces.parts import Fields, Part
from briskrl.spaces.tree import Space, choices, dotted, is_text, leaves, pick
from briskrl.spaces.values import check_bytes

# What NumPy, HDF5 and Minari raise for a file that is damaged, or of another kind.
_UNREADABLE = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, AssertionError, ImportError),
    *(NotImplementedError, AttributeError, pickle.PickleError, zipfile.BadZipFile, zlib.error),
)
_NO_LIMIT = Expected()
_FEWEST_TO_JUDGE = 50  # values: in a short episode, all may lie beyond their bounds by chance


def is_npz(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".npz"


def load_dataset(
    name: str | Path,
    layout: Layout,
    parts: Sequence[Part] | None = None,
    require_room: Callable[[int], None] = lambda size: None,
    expected: Expected | None = _NO_LIMIT,
) -> Dataset:
    """Read a file of arrays, or a Minari id or folder.

    Args:
        parts: of the observation, if only some are needed. The others are left at 0.
        require_room: it gets the bytes that will be needed, before any are allocated.
        expected: None, to check nothing about its episodes.
    """
    if parts is None:
        layout.refuse_sets("A dataset")
    try:
        file = open_arrays(Path(name).expanduser(), require_room)
        reader: Reader = (
            ArrayReader(file, layout, expected)
            if file
            else MinariReader(name, expected is not None)
        )
        wanted = layout.observations.parts if parts is None else parts
        _check_spaces(reader, layout, wanted)
        observation_bytes = sum(each.nbytes for each in layout.example().values())
        row_bytes = observation_bytes + 4 * (layout.actions.width + 1)  # the action and the reward
        require_room(reader.slots * row_bytes + reader.scratch_bytes)
        dataset = _read(str(name), reader, layout, wanted, needs_masks=parts is None)
        for part in wanted if expected else ():
            _refuse_normalised(dataset, part)
        return dataset
    except Misfit as error:
        raise UserError(
            f"The dataset {name} does not fit the environment: {error}\nIt has {reader.describe()}."
            f"\nThe environment has observations {layout.observation_space} and actions"
            f" {layout.action_space}."
        ) from None
    except UserError as error:
        raise UserError(f"Cannot read the dataset {name}: {error}") from None
    except _UNREADABLE as error:
        raise UserError(f"Cannot read the dataset {name}: {error!r}.") from error


def _form(space: Space) -> object:
    """Return what must be equal in two leaves. Observations' bounds and precision may differ."""
    if is_text(space):
        return "text"
    return space.shape, space.dtype == np.uint8, [each.tolist() for each in choices(space) or ()]


def _check_spaces(reader: Reader, layout: Layout, parts: Sequence[Part]) -> None:
    offered = dict(leaves(reader.observation_space))
    for part in parts:
        if part.path not in offered:
            raise Misfit(f"it lacks the {part.name}.")
        if _form(offered[part.path]) != _form(part.space):
            raise Misfit(f"the {part.name} is of another kind.")
    if reader.action_space is None:
        return
    theirs, ours = dict(leaves(reader.action_space)), dict(leaves(layout.action_space))
    if {k: _form(x) for k, x in theirs.items()} != {k: _form(x) for k, x in ours.items()}:
        raise Misfit("the actions are of another kind.")
    for path, leaf in ours.items():
        if isinstance(leaf, spaces.Box):
            bounds = [getattr(theirs[path], end, np.nan) for end in ("low", "high")]
            if not np.allclose(bounds, [leaf.low, leaf.high]):
                raise Misfit("the actions have other bounds.")


def _refuse_normalised(dataset: Dataset, part: Part) -> None:
    """Raise if each column has mean 0 and deviation 1, although the bounds do not allow that."""
    space, steps = part.space, dataset.steps
    if part.field != "vector" or not isinstance(space, spaces.Box) or len(steps) < _FEWEST_TO_JUDGE:
        return
    rows = steps[np.linspace(0, len(steps) - 1, min(len(steps), 10_000)).astype(int)]
    values = dataset.observations["vector"][rows, part.columns]
    varying = values[:, values.std(axis=0) > 0]
    mean, deviation = varying.mean(axis=0), varying.std(axis=0)
    is_standard = (np.abs(mean) < 0.5) & (deviation > 2 / 3) & (deviation < 1.5)
    is_beyond = (values < space.low.ravel() - 0.1) | (values > space.high.ravel() + 0.1)
    if is_standard.size and is_standard.all() and is_beyond.any(axis=1).mean() > 0.1:
        raise UserError(
            f"its {part.name} seems to be normalised: each column has a mean near 0 and a deviation"
            " near 1, and many values lie beyond the environment's bounds. Record it from"
            f" underneath any VecNormalize or NormalizeObservation. {AS_MARKED}"
        )


def _read(
    name: str, reader: Reader, layout: Layout, parts: Sequence[Part], needs_masks: bool
) -> Dataset:
    fields = layout.observations.allocate(reader.slots)  # untouched zeros take no memory
    actions = np.zeros((reader.slots, layout.actions.width), np.float32)
    rewards = np.zeros(reader.slots, np.float32)
    lengths, terminated, end = [], [], 0
    for episodes in reader.read():
        rows = slice(end, end + int((episodes.lengths + 1).sum()))
        if rows.stop > reader.slots:
            raise UserError("it has more steps than its metadata says.")
        own = {key: field[rows] for key, field in fields.items()}
        steps = np.delete(np.arange(rows.stop - end), np.cumsum(episodes.lengths + 1) - 1)
        _write_observations(own, episodes.observations, layout, parts)
        if "mask" in own:
            own["mask"][:] = True
        if episodes.actions is not None and len(steps):
            taken = actions[end + steps] = _encode(episodes.actions, len(steps), layout)
            if PREVIOUS_ACTION in own:
                own[PREVIOUS_ACTION][steps + 1] = np.column_stack([taken, np.ones(len(steps))])
            if "mask" in own and needs_masks:
                _write_masks(own["mask"], steps, taken, episodes, layout)
        if episodes.rewards is not None:
            if np.size(episodes.rewards) != len(steps) or not np.isfinite(episodes.rewards).all():
                raise UserError("its rewards must be one finite number for each step.")
            rewards[end + steps] = np.ravel(episodes.rewards)
        lengths.append(episodes.lengths)
        terminated.append(episodes.terminated)
        end = rows.stop
    if not end:
        raise UserError("it has no episodes.")
    return Dataset(
        name,
        layout,
        {key: field[:end] for key, field in fields.items()},
        None if episodes.actions is None else actions[:end],
        None if episodes.rewards is None else rewards[:end],
        np.concatenate(lengths),
        np.concatenate(terminated),
        episodes.has_finals,
    )


def _write_observations(
    fields: Fields, observations: Nested, layout: Layout, parts: Sequence[Part]
) -> None:
    for part in parts:
        if (values := pick(observations, part.path)) is None:
            raise Misfit(f"it lacks the {part.name}.")
        try:
            if part.space.dtype == np.uint8 and part.field == "vector":
                check_bytes(np.asarray(values), part.name)
            with np.errstate(over="ignore"):
                layout.observations.write_part(fields, slice(None), part, observations)
        except UserError as error:
            raise Misfit(str(error)) from None
        if not np.isfinite(fields[part.field]).all():
            raise UserError(f"its {part.name} has a value that is not finite in float32.")
        if isinstance(part.space, spaces.Box) and part.space.dtype != np.uint8:
            low, high = float(part.space.low.min()), float(part.space.high.max())
            if np.max(values) > 2 * high - low or np.min(values) < 2 * low - high:
                notify_once(f"the dataset's {part.name} goes far beyond its bounds, {part.space}.")


def _encode(actions: Nested, count: int, layout: Layout) -> np.ndarray:
    """Return their rows. A value beyond its bounds is clipped, as the environment got it."""
    for path, leaf in leaves(layout.action_space):
        name, values = f"action {dotted(path)}".strip(), pick(actions, path)
        if values is None or np.size(values) != count * np.prod(leaf.shape or ()):
            raise Misfit(
                f"it lacks the {name}." if values is None else f"the {name}'s shape differs."
            )
    rows, heads = layout.actions.encode_batch(actions, count), layout.actions.categories
    if not np.isfinite(rows).all():
        raise UserError("an action is not finite.")
    chosen, values = rows[:, : len(heads)], rows[:, len(heads) :]
    if len(wrong := np.argwhere((chosen % 1 != 0) | (chosen < 0) | (chosen >= heads))):
        raise Misfit(f"the action of step {wrong[0, 0]} is none of the choices.")
    clipped = values.clip(*layout.actions.bounds)
    is_beyond = ~np.isclose(values, clipped, atol=1e-6)
    if is_beyond.size > _FEWEST_TO_JUDGE and is_beyond.all():
        raise Misfit(
            f"its actions, from {values.min():g} to {values.max():g}, are all out of bounds."
        )
    if is_beyond.any():
        notify_once("some of the dataset's actions lie beyond the bounds, and are clipped to them.")
    values[:] = clipped
    return rows


def _write_masks(
    field: np.ndarray, steps: np.ndarray, taken: np.ndarray, episodes: Episodes, layout: Layout
) -> None:
    masks = episodes.masks
    if masks is None and layout.mask_in_observation:
        masks = episodes.observations.get(MASK_KEY)
    if masks is None:
        notify_once("the dataset has no action masks, so in its steps every action is legal.")
        return
    if len(masks) != len(field):
        raise UserError(f"it has {len(masks):,} action masks for {len(field):,} observations.")
    # An episode that is over need not have a legal action.
    rows = np.union1d(steps, np.flatnonzero(np.reshape(masks, (len(field), -1)).any(axis=1)))
    field[rows] = layout.read_mask(masks[rows], len(rows))
    heads = layout.actions.categories
    columns = taken[:, : len(heads)].astype(np.int64) + np.cumsum((0, *heads[:-1]))
    if not field[steps[:, None], columns].all():
        raise UserError("one of its actions is illegal by its own mask.")
