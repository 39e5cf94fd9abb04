"""A PyTorch function on fixed shapes, as a CUDA graph.

The function is recorded as for a tape, and follows the program by the same rules. What
is captured is the recording's operations, so no code of the user's runs inside a capture.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.checks import History
from briskrl.backends.graphs.capture import Graph, warming_up
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.operations import Ref, refs_in
from briskrl.backends.tape.recorded import Recorded
from briskrl.backends.tape.recording import Recording, Step, Tensors
from briskrl.devices import to_device


class Graphed(Recorded):
    """A step as a CUDA graph.

    Args:
        inputs: whose contents the caller sets before each `play`.
    """

    def __init__(self, step: Step, inputs: Tensors, history: History) -> None:
        self.inputs, self._device = inputs, next(iter(inputs.values())).device
        self._graph: Graph[Tensors] | None = None
        super().__init__(step, history)

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self.inputs[name].copy_(to_device(array, self._device))

    def play(self) -> Tensors | None:
        """Return the results, which the next call overwrites; or None, for PyTorch to do it."""
        return self._graph.replay() if self._graph else None

    def _example(self) -> Tensors:
        return self.inputs

    def _drop(self) -> None:
        self._graph = None

    def _build(self, recording: Recording) -> None:
        constants = {
            number: torch.tensor(list(contents), dtype=torch.uint8, device=self._device)
            for number, contents in recording.operations.constants.items()
        }
        perform = partial(_perform, recording, self.inputs, constants)
        try:
            with warming_up(self._device):
                try:
                    perform()
                finally:
                    recording.operations.undo()
            self._graph = Graph(perform, self._device)
        except RuntimeError as error:
            raise Obstacle(f"raised {str(error).splitlines()[0]!r}", "capturing it") from None


@torch.no_grad()
def _perform(recording: Recording, inputs: Tensors, constants: dict[int, Tensor]) -> Tensors:
    """Issue the recorded operations again. Each storage is freed after its last use."""
    calls = recording.operations.calls
    storages = dict(recording.operations.outside)
    storages |= {ref.storage: inputs[k].untyped_storage() for k, ref in recording.inputs.items()}
    storages |= {number: each.clone().untyped_storage() for number, each in constants.items()}
    last_uses = {
        ref.storage: position
        for position, call in enumerate(calls)
        for ref in (*call.argument_refs(), *refs_in(call.results))
    }
    results = [*recording.outputs.values(), *(ref for _, ref in recording.kept)]
    expiring: list[list[int]] = [[] for _ in calls]
    for number in last_uses.keys() - {ref.storage for ref in results}:
        expiring[last_uses[number]].append(number)

    def tensor_of(ref: Ref) -> Tensor:
        storage = storages[ref.storage]
        blank = torch.empty(0, dtype=ref.dtype, device=storage.device)
        return blank.set_(storage, ref.offset, ref.shape, ref.strides)

    for call, expired in zip(calls, expiring, strict=True):
        for ref, tensor in zip(call.results, call.run(tensor_of), strict=False):
            if ref is not None:
                if _strides(tensor.stride(), ref) != _strides(ref.strides, ref):
                    raise RuntimeError(f"{call.op} laid its result out anew")
                storages[ref.storage] = tensor.untyped_storage()
        for number in expired:
            del storages[number]
    for entry, ref in recording.kept:
        entry.set(tensor_of(ref))
    return {name: tensor_of(ref) for name, ref in recording.outputs.items()}


def _strides(strides: tuple[int, ...], ref: Ref) -> list[int]:
    return [stride for stride, size in zip(strides, ref.shape, strict=True) if size > 1]
