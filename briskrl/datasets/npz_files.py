"""A dataset as plain arrays in one .npz file. docs/imitation.md gives the names."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from briskrl.datasets.contract import Episodes, Misfit, Nested
from briskrl.errors import UserError, notify
from briskrl.spaces.layout import Layout
from briskrl.spaces.tree import Path as KeyPath
from briskrl.spaces.tree import Space, assemble, dotted, leaves, pick
from briskrl.storage.files import write_atomically, writing

# Each array, with the names under which other tools save it. Each may be singular too.
_NAMES = {
    "observations": ("obs",),
    "next_observations": ("next_obs",),
    "actions": ("acts",),
    "rewards": ("rews",),
    "terminations": ("terminals", "terminated", "dones"),
    "truncations": ("timeouts", "truncated"),
    "episode_starts": (),
    "action_masks": (),
}
_ENDS = ("terminations", "truncations", "episode_starts")


def _key(name: str, path: KeyPath) -> str:
    return f"{name}/{dotted(path)}" if path else name


class NpzReader:
    """See `Reader`. The file has no spaces, so it is read by the environment's."""

    def __init__(self, path: Path, layout: Layout) -> None:
        if not path.exists():
            raise UserError(f"there is nothing at {path}.")
        self._path, self._shapes = path, {}
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
            for member in members:
                with archive.open(member) as file:
                    self._shapes[member.filename.removesuffix(".npy")] = _header(file)
        self.observation_space, self._actions = layout.observation_space, layout.action_space
        has_actions = any(self._find("actions", path) for path, _ in leaves(self._actions))
        self.action_space = self._actions if has_actions else None
        self.slots = 2 * max((shape[0] for shape, _ in self._shapes.values() if shape), default=0)
        self.scratch_bytes = 2 * sum(each.file_size for each in members)
        self._unread = dict.fromkeys(self._shapes)

    def describe(self) -> str:
        listed = (f"{name} {shape} of {dtype}" for name, (shape, dtype) in self._shapes.items())
        return f"the arrays {', '.join(listed)}"

    def _find(self, name: str, path: KeyPath = ()) -> str | None:
        names = name, *_NAMES[name]
        keys = [_key(each, path) for each in (*names, *(x.removesuffix("s") for x in names))]
        if path and name == "observations":
            keys.append(dotted(path))
        return next((key for key in keys if key in self._shapes), None)

    def _load(self, name: str, path: KeyPath = ()) -> np.ndarray | None:
        if (key := self._find(name, path)) is None:
            return None
        self._unread.pop(key, None)
        shape, dtype = self._shapes[key]
        if dtype.hasobject:
            raise UserError(
                f"{key} holds Python objects, and loading them could run code. Save numbers: the"
                " episodes end to end, and each key of a Dict as observations/KEY."
            )
        if not shape:
            raise UserError(f"{key} is one value, and must have a row for each step.")
        with np.load(self._path, allow_pickle=False) as file:
            return np.asarray(file[key])

    def _load_leaves(self, name: str, space: Space) -> dict[KeyPath, np.ndarray]:
        found = {path: self._load(name, path) for path, _ in leaves(space)}
        return {path: array for path, array in found.items() if array is not None}

    def read(self) -> Iterator[Episodes]:
        space = self.observation_space
        observations = self._load_leaves("observations", space)
        successors = self._load_leaves("next_observations", space)
        actions = self._load_leaves("actions", self._actions)
        rewards, masks = self._load("rewards"), self._load("action_masks")
        flags = {name: x for name in _ENDS if (x := self._load(name)) is not None}
        if not observations:
            raise UserError("it has no observations.")
        if self._unread:
            notify(f"of {self._path.name}, these are not read: {', '.join(self._unread)}.")
        if self._find("terminations") in ("dones", "done") and "truncations" not in flags:
            notify("dones is read as terminations. If some are time limits, add truncations.")

        _check_row_shapes(space, observations)
        rows = _common_length(observations.values(), "observations")
        of_steps = [*actions.values(), *successors.values(), *flags.values()]
        if rewards is not None:
            of_steps.append(rewards)
        if not of_steps:  # each row is an example outcome: an episode of no steps
            yield Episodes(
                _nested(space, observations),
                actions=None,
                rewards=None,
                lengths=np.zeros(rows, np.int64),
                terminated=np.zeros(rows, bool),
            )
            return
        steps = _common_length(of_steps, "actions, rewards, next observations and ends")
        terminated, ends = _read_ends(flags, steps)
        if successors:
            if rows != steps or successors.keys() != observations.keys():
                raise UserError("next_observations and observations differ in their rows or keys.")
            for path, after in successors.items():
                ends[:-1] |= (after[:-1] != observations[path][1:]).any(tuple(range(1, after.ndim)))
        lasts = np.flatnonzero(ends)
        lengths, has_finals = np.diff(lasts, prepend=-1), True

        def with_finals(array: np.ndarray, after: np.ndarray) -> np.ndarray:
            widened = array.astype(np.result_type(array, after), copy=False)
            return np.insert(widened, lasts + 1, after[lasts], 0)

        if rows == steps and not (actions or successors or rewards is not None):
            lengths -= 1  # the rows are observations alone, and the last of each episode is marked
        elif rows == steps:
            has_finals = bool(successors)
            afters = successors or observations
            observations = {k: with_finals(x, afters[k]) for k, x in observations.items()}
        elif rows != steps + len(lasts):
            raise UserError(
                f"it has {steps:,} steps in {len(lasts):,} episodes, and so needs {steps:,} or"
                f" {steps + len(lasts):,} observations, not {rows:,}."
            )
        if masks is not None and len(masks) == lengths.sum():
            masks = with_finals(masks, np.ones_like(masks))
        if not (flags or successors):
            notify(f"{self._path.name} marks no episode's end, so it is read as one episode.")
        yield Episodes(
            _nested(space, observations),
            _nested(self._actions, actions) if actions else None,
            rewards,
            lengths,
            terminated[lasts],
            masks,
            has_finals,
        )


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    formats = np.lib.format
    is_first_version = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def _check_row_shapes(space: Space, observations: Mapping[KeyPath, np.ndarray]) -> None:
    for path, leaf in leaves(space):
        array = observations.get(path)
        if array is not None and _squeezed(array.shape[1:]) != _squeezed(leaf.shape):
            raise Misfit(
                f"{_key('observations', path)} must have a row of shape {leaf.shape or ()} for"
                " each step, with the episodes end to end."
            )


def _squeezed(shape: tuple[int, ...] | None) -> list[int]:
    return [size for size in shape or () if size != 1]


def _nested(space: Space, arrays: Mapping[KeyPath, np.ndarray]) -> Nested:
    return assemble(space, (arrays.get(path) for path, _ in leaves(space)))


def _common_length(arrays: Iterable[np.ndarray], names: str) -> int:
    lengths = set(map(len, arrays))
    if lengths == {0}:
        raise UserError("it is empty.")
    if len(lengths) > 1:
        raise UserError(f"its {names} must have one number of rows, and have {sorted(lengths)}.")
    return lengths.pop()


def _read_ends(flags: Mapping[str, np.ndarray], steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which steps terminate an episode, and which end one in any way."""
    marked = {name: np.zeros(steps, bool) for name in _ENDS}
    for name, array in flags.items():
        if array.size != steps or not np.isin(array, (0, 1)).all():
            raise UserError(f"its {name} must be true or false for each step.")
        marked[name] = array.reshape(steps).astype(bool)
    ends = marked["terminations"] | marked["truncations"] | np.roll(marked["episode_starts"], -1)
    ends[-1] = True
    return marked["terminations"], ends


class NpzWriter:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(
        self, observations: Space, actions: Space, episodes: Iterable[Episodes], description: str
    ) -> None:
        pieces: dict[str, list[np.ndarray]] = {}
        for each in episodes:
            terminations, truncations = each.terminations_and_truncations()
            arrays = {
                **{
                    _key("observations", k): pick(each.observations, k)
                    for k, _ in leaves(observations)
                },
                **{_key("actions", k): pick(each.actions, k) for k, _ in leaves(actions)},
                "rewards": each.rewards,
                "terminations": terminations,
                "truncations": truncations,
                "action_masks": each.masks,
            }
            for name, array in arrays.items():
                if array is not None:
                    pieces.setdefault(name, []).append(np.asarray(array))
        content = io.BytesIO()
        joined: dict[str, Nested] = {name: np.concatenate(each) for name, each in pieces.items()}
        np.savez_compressed(content, **joined)
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, content.getvalue())
