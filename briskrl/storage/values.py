"""Compare, move and refill plain values: numbers, arrays, tensors, generators and containers."""

import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
NEW_GENERATORS: dict[str, Callable[[], object]] = {
    "numpy.Generator": np.random.default_rng,
    "numpy.RandomState": np.random.RandomState,
    "random.Random": random.Random,
    "torch.Generator": torch.Generator,
}


def kind_of_generator(value: object) -> str:
    kinds = zip(NEW_GENERATORS, GENERATORS, strict=True)
    return next(name for name, kind in kinds if isinstance(value, kind))


def generator_state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _children(value: object) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.items()
    return value if isinstance(value, list | tuple | set | deque) else ()


def leaves(value: object, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    for child in _children(value):
        yield from leaves(child, kind)


def texts_in(value: object) -> Iterator[str]:
    """Yield the text in a value, without the keys of its dicts."""
    if isinstance(value, str):
        yield value
    for child in value.values() if isinstance(value, dict) else _children(value):
        yield from texts_in(child)


def summarize(value: object) -> object:
    """Return something small that is equal for equal contents."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        value = value.reshape(-1).view(torch.uint8).numpy()  # which would fix the original's size
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if isinstance(value, dict | list | tuple | set | deque):
        return hash(tuple(map(summarize, _children(value))))
    return repr(value)


def is_on(value: object, device: torch.device) -> bool:
    return device.type != "cpu" and any(x.device.type != "cpu" for x in leaves(value, Tensor))


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = moved(item, device)
    elif type(value) in (list, tuple):
        return type(value)(moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def fill(live: Any, saved: Any) -> bool:
    """Load into the object itself, since others may refer to it. Return whether that works."""
    if isinstance(live, Tensor | np.ndarray):
        if getattr(saved, "shape", None) != live.shape or saved.dtype != live.dtype:
            return False
        (live.data if isinstance(live, Tensor) else live)[...] = saved
        return True

    def kept(item: object, new: object) -> object:
        is_held = isinstance(item, Tensor) and item.requires_grad  # by an optimiser
        return item if is_held and fill(item, new) else new

    if isinstance(live, dict) and isinstance(saved, dict):
        entries = {key: kept(live.get(key), new) for key, new in saved.items()}
        live.clear()
        for key, item in entries.items():  # a Counter's `update` would add
            live[key] = item
    elif isinstance(live, list) and isinstance(saved, list):
        live[:] = list(map(kept, live, saved)) if len(live) == len(saved) else saved
    elif isinstance(live, tuple) and isinstance(saved, tuple) and len(live) == len(saved):
        return all(
            fill(*pair) or summarize(pair[0]) == summarize(pair[1])
            for pair in zip(live, saved, strict=True)
        )
    elif isinstance(live, set | deque) and type(saved) is type(live):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)
    else:
        return False
    return True
