"""The checkpoint file: tensors and plain data, with a version and a digest.

It is a `torch.save` zip, whose comment is `sha256:` and the hash of all bytes before it. A file
without that is verified by the zip's own checksums. NumPy arrays, deques, sets, Counters,
OrderedDicts and defaultdicts are dicts with the key `__numpy__`, `__deque__`, `__set__`,
`__counter__`, `__ordered__` or `__default__`. migrations.py converts older formats. Format 2 has:

    format, frames, stopped, best   the version, and the run's progress
    settings, summary               the flat config, in OmegaConf's syntax; the last metrics
    pending                         what a resume must still do after the last update
    older                           the digests of the numbered checkpoints that the run wrote
    agent                           weights and normalisers, by name
    agent_class, layout, signature  to rebuild the agent, and to hold it to an environment
    provenance, probes              what made the run; test inputs with their outputs
    optimizer                       its state by parameter name, and its groups
    attributes, frozen              the user's state, by path; parameters frozen or thawed
    generators, sampler, schedules, curriculum, callbacks, evaluation
                                    each part's state. An environment on the tape is `simulator`
    ppo, dqn, r2d1, sac, td3, alphazero, learner or learners
                                    the learner's state, with any target networks
    game, policies, opponents       each policy's agents; the further policies' keys from `agent`
                                    to `probes`; the saved runs that are opponents
    replay_buffer                   its chunks' names, positions, newest observations and priorities
    ranks                           these keys for each further rank. best.pt has none, nor chunks
    episodes, replays, infos, means, timer, step_infos
                                    the metrics since the last report; the keys that infos have had
"""

import hashlib
import io
import os
import pickle
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from briskrl.credentials import Secret
from briskrl.errors import UserError, notify_once
from briskrl.migrations import FORMAT, migrate_checkpoint
from briskrl.state import State
from briskrl.storage.files import write_atomically

# torch.save writes a zip, and torch.load checks none of it. The zip's comment holds a digest.
_MARK = b"sha256:"
_COMMENT_SIZE = len(_MARK) + 64
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict, deque, Counter)}


class Checkpoint(NamedTuple):
    """A file and its contents. This module's docstring lists the keys."""

    path: Path
    state: State


class DamagedCheckpoint(UserError):
    """The file's contents do not match its checksum."""


def pack(value: object, where: str = "state") -> Any:
    """Copy a state as what `torch.load(weights_only=True)` accepts. `unpack` inverts it.

    An array that owns its memory and is read-only cannot change, so it is shared and not copied.
    That is how a part offers large state: in chunks, each made read-only once it is full.
    """
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Secret):
        return str(value)
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"__numpy__": value.dtype.str, "shape": shape, "data": _bytes_of(value)}
    if isinstance(value, Mapping):
        return _pack_mapping(value, where)
    if isinstance(value, list | tuple | deque | set):
        if type(value) not in (list, tuple, deque, set, torch.Size):
            _say_changed(value, where, "tuple" if isinstance(value, tuple) else "list or set")
        simple = all(type(item) in (int, float, str) for item in value)
        items = list(value) if simple else [pack(item, f"{where}[...]") for item in value]
        if isinstance(value, deque):
            return {"__deque__": items, "maxlen": value.maxlen}
        if isinstance(value, set):
            return {"__set__": items}
        return tuple(items) if isinstance(value, tuple) else items
    raise UserError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use numbers,"
        " strings, arrays and tensors, in lists, tuples, sets, deques and dicts."
    )


def _pack_mapping(value: Mapping[object, object], where: str) -> dict[object, object]:
    packed = {_key(key, where): pack(item, f"{where}[{key!r}]") for key, item in value.items()}
    if type(value) is Counter:
        return {"__counter__": packed}
    if type(value) is OrderedDict and not hasattr(value, "_metadata"):  # that is a module's state
        return {"__ordered__": packed}
    if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
        return {"__default__": packed, "factory": getattr(value.default_factory, "__name__", "")}
    if type(value) not in (dict, OrderedDict):
        _say_changed(value, where, "dict")
    return packed


def _say_changed(value: object, where: str, kind: str) -> None:
    notify_once(f"a resume would give {where}, a {type(value).__name__}, back as a plain {kind}.")


def _bytes_of(array: np.ndarray | np.generic) -> torch.Tensor:
    flags = array.flags
    if not (isinstance(array, np.ndarray) and flags.owndata and not flags.writeable):
        return torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    with warnings.catch_warnings(action="ignore"):  # that the tensor must not be written to
        return torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _key(key: object, where: str) -> object:
    if isinstance(key, tuple):
        return tuple(_key(item, where) for item in key)
    return key.item() if isinstance(key, np.generic) else pack(key, f"a key of {where}")


def unpack(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(unpack(item) for item in value)
    if not isinstance(value, dict):
        return value
    if "__numpy__" in value:
        array = np.frombuffer(value["data"].numpy().tobytes(), value["__numpy__"])
        return array[0] if value["shape"] is None else array.reshape(value["shape"]).copy()
    if "__deque__" in value:
        return deque(unpack(value["__deque__"]), value["maxlen"])
    if "__counter__" in value:
        return Counter(unpack(value["__counter__"]))
    if "__ordered__" in value:
        return OrderedDict(unpack(value["__ordered__"]))
    if "__default__" in value:
        return defaultdict(_FACTORIES[value["factory"]], unpack(value["__default__"]))
    if "__set__" in value:
        return set(unpack(value["__set__"]))
    return {key: unpack(item) for key, item in value.items()}


def write_checkpoint(path: Path, packed: State) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **packed}, buffer)
    # A zip's last two bytes give the length of the comment that follows them.
    body = buffer.getvalue()[:-2] + _COMMENT_SIZE.to_bytes(2, "little")
    write_atomically(path, body + _MARK + hashlib.sha256(body).hexdigest().encode())


def read_checkpoint(path: Path) -> State:
    """Verify and load a checkpoint. No code in it can run."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if not _is_intact(content):
        raise DamagedCheckpoint(f"{path} is damaged, or is not a checkpoint.")
    try:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        state = None
    if not isinstance(state, dict) or type(state.get("format")) is not int:
        raise UserError(f"{path} is not a briskrl checkpoint.")
    if state["format"] > FORMAT:
        raise UserError(
            f"{path} has format {state['format']}, from a newer briskrl. This one reads up to"
            f" format {FORMAT}: upgrade it."
        )
    return migrate_checkpoint(unpack(state))


def digest_of(path: Path) -> str | None:
    """Return the digest that a checkpoint carries, without reading the rest."""
    try:
        with path.open("rb") as file:
            file.seek(-_COMMENT_SIZE, os.SEEK_END)
            comment = file.read()
    except OSError:
        return None
    return comment[len(_MARK) :].decode(errors="replace") if comment.startswith(_MARK) else None


def _is_intact(content: bytes) -> bool:
    body, comment = content[:-_COMMENT_SIZE], content[-_COMMENT_SIZE:]
    if comment.startswith(_MARK):
        return comment[len(_MARK) :] == hashlib.sha256(body).hexdigest().encode()
    try:  # a file that a user has saved again has no digest, but still has the zip's checksums
        return zipfile.ZipFile(io.BytesIO(content)).testzip() is None
    except Exception:
        return False
