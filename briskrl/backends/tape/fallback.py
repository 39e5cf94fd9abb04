"""Have PyTorch do an operation that has no rule, in the middle of a tape."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from briskrl.backends.tape.operations import Call
from briskrl.backends.tape.program import Play


class Fallback(NamedTuple):
    """Such an operation and the user's line that calls it, for the start-up message."""

    name: str
    line: str | None


def bind_call(
    call: Call, layouts: Sequence[tuple], dtypes: Sequence[str], memory: list[np.ndarray]
) -> Play:
    """Return a function that runs the call on the tape's memory. Each list has results first."""
    tensors = []
    for (offset, shape, strides), name, array in zip(layouts, dtypes, memory, strict=True):
        dtype = getattr(torch, name)
        if not all(shape):
            tensors.append(torch.zeros(shape, dtype=dtype))
            continue
        whole = torch.frombuffer(array if array.flags.writeable else array.copy(), dtype=dtype)
        tensors.append(whole.as_strided(shape, strides, offset))
    refs = call.argument_refs()
    result_count = len(tensors) - len(refs)
    results, given = tensors[:result_count], dict(zip(refs, tensors[result_count:], strict=True))

    def play(_: int) -> int:
        now = {ref: each.to(ref.dtype) for ref, each in given.items()}
        for ref in call.written:  # with its own strides, on which random numbers may depend
            now[ref] = torch.empty_strided(ref.shape, ref.strides, dtype=ref.dtype).copy_(now[ref])
        try:
            returned = call.run(now.__getitem__)
        except Exception:  # PyTorch does the step, so that the user's code may catch it
            return 1
        values = [value for ref, value in zip(call.results, returned, strict=True) if ref]
        for target, value in zip(results, values + [now[ref] for ref in call.written], strict=True):
            target.copy_(value)
        return 0

    return play
