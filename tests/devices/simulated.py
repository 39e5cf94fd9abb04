"""An accelerator for machines that have none. Its values are real, and the CPU computes them.

Its tensors are ordinary ones on PyTorch's spare device type, so `.numpy()` raises. Each operation
relabels them as the CPU's, by way of DLPack, and the results back. It refuses mixed devices as
CUDA does, counts transfers and synchronisations, and has the part of `torch.cuda` that we use.
"""

import ctypes
import threading
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from unittest import mock

import torch
from torch.nn.functional import linear
from torch.utils import backend_registration

from briskrl import devices
from briskrl.backends.tape import observer

NAME = "simulated"
_CPU, _SPARE = 1, 12  # DLPack's device types
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
aten = torch.ops.aten
_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}
_ONLY_LAYOUT = {"set_", "is_set_to", "record_stream"}


class Accelerator:
    """What `torch.get_device_module` returns.

    Attributes:
        counts: of "to device", "to host", "synchronisations", "operations", "captures" and
            "replays".
    """

    def __init__(self):
        self.is_on, self.has_float64 = False, True
        self.counts = Counter()
        self.memory = 2**32
        self.generator = torch.Generator()
        self._graph = self._thread = None
        self._sync_mode = "default"

    @property
    def capturing(self):
        return self._graph if self._thread is threading.current_thread() else None

    def is_available(self):
        return self.is_on

    is_initialized = is_available

    def device_count(self):
        return int(self.is_on)

    def current_device(self):
        return 0

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=0):
        return self.generator.get_state()

    def set_rng_state(self, state, device=0):
        self.generator.set_state(state)

    def mem_get_info(self, device=0):
        return self.memory, self.memory

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def synchronize(self, device=0):
        self.wait()

    def set_sync_debug_mode(self, mode):
        self._sync_mode = mode

    def wait(self):
        self.counts["synchronisations"] += 1
        if self.capturing is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        if self._sync_mode == "error":
            raise RuntimeError("called a synchronizing operation")
        if self._sync_mode == "warn":
            warnings.warn("called a synchronizing operation", stacklevel=2)

    # Streams and graphs

    class Stream:
        def __init__(self, device=None):
            pass

        def wait_stream(self, other):
            pass

    current_stream = Stream

    def stream(self, stream):
        return nullcontext()

    def device(self, device):
        return nullcontext()

    class CUDAGraph:
        """As on a card, a replay runs no Python of the step's, and uses the captured memory."""

        def __init__(self):
            self.calls = []

        def replay(self):
            accelerator.counts["replays"] += 1
            with torch.no_grad():
                for op, args, kwargs, results in self.calls:
                    for kept, new in zip(
                        results, _tensors(_compute(op, args, kwargs)), strict=True
                    ):
                        if kept.data_ptr() != new.data_ptr():
                            kept.copy_(new)

    @contextmanager
    def graph(self, graph, stream=None, capture_error_mode="global"):
        """As on a card, what is captured does not happen."""
        self.counts["captures"] += 1
        self._graph, self._thread, self.overwritten = graph, threading.current_thread(), []
        state = self.generator.get_state()
        try:
            yield
        finally:
            self._graph = None
            self.generator.set_state(state)
            for tensor, contents in reversed(self.overwritten):
                tensor.copy_(contents)


accelerator = Accelerator()


def _relabel(tensor, device_type):
    capsule = torch._C._to_dlpack(tensor)
    ctypes.c_int.from_address(_address_of(capsule, b"dltensor") + 8).value = device_type
    return torch._C._from_dlpack(capsule)


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(value, function):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(each, function) for each in value])
    return function(value) if isinstance(value, torch.Tensor) else value


@cache
def _written(op):
    return [
        (position, each.name)
        for position, each in enumerate(op._schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]


def _compute(op, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or kwargs.get("generator"):
        return op(*args, **kwargs)
    hosts = torch.get_rng_state()
    torch.set_rng_state(accelerator.generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        accelerator.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _count(name, args, kwargs, on_host, goes_to_host):
    """Count what would cross or wait on a card, and refuse what would be refused there."""
    counts = accelerator.counts
    counts["operations"] += 1
    if name in _COPIES and (on_host or goes_to_host):
        goes_to_host = goes_to_host or (name == "copy_" and args[0].is_cpu)
        if goes_to_host or args[-1 if name == "_to_copy" else 1].ndim or name == "_to_copy":
            counts["to host" if goes_to_host else "to device"] += 1
            if goes_to_host or not (kwargs.get("non_blocking") or args[2:] == (True,)):
                accelerator.wait()
    elif name in _INDEXING and not args[0].is_cpu:
        if any(each.is_cpu or each.dtype == torch.bool for each in _tensors(args[1])):
            accelerator.wait()
        if any(each.is_cpu and each.ndim for each in _tensors(args[2:])):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    elif on_host and (name.startswith("clamp") or any(each.ndim for each in on_host)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    elif name in _WAITING:
        counts["to host"] += 1
        accelerator.wait()


def _kernel(op, name, *args, **kwargs):
    given, on_host = {}, []

    def to_cpu(tensor):
        if tensor.is_cpu:
            on_host.append(tensor)
            view = tensor
        else:
            view = _relabel(tensor, _CPU)
        given[id(view)] = tensor
        return view

    target = kwargs.get("device")
    goes_to_host = target is not None and target.type != NAME
    views = _mapped(args, to_cpu)
    named = {key: _mapped(each, to_cpu) for key, each in kwargs.items()}
    if target is not None and not goes_to_host:
        named["device"] = torch.device("cpu")
    if is_unsized := "out" in named and not _tensors(named["out"])[0].numel():
        named["out"] = torch.empty(0, dtype=kwargs["out"].dtype)
    if name == "_to_copy":
        named["non_blocking"] = False
    _count(name, args, kwargs, on_host, goes_to_host and target.type == "cpu")
    graph = accelerator.capturing
    for position, key in _written(op) if graph is not None else ():
        changed = _tensors(views[position] if position < len(views) else named.get(key))
        accelerator.overwritten += [(each, each.clone()) for each in changed if each.numel()]
    if op._overloadname == "Tensor" and isinstance(args[-1], int | float):
        op = op.overloadpacket  # a number that was wrapped as a tensor has come unwrapped
    result = _compute(op, views, named)
    if graph is not None:
        graph.calls.append((op, views, named, _tensors(result)))

    def back(tensor):
        if id(tensor) in given:
            return given[id(tensor)]
        if tensor.dtype == torch.float64 and not (accelerator.has_float64 or goes_to_host):
            raise TypeError("Cannot convert a tensor to float64 on this device")
        return tensor if goes_to_host else _relabel(tensor, _SPARE)

    return kwargs["out"].set_(back(result)) if is_unsized else _mapped(result, back)


def _resize(tensor, size, memory_format=None):
    return tensor if list(tensor.shape) == size else tensor.set_(tensor.new_empty(size))


# For any device but the CPU, PyTorch's cells call fused kernels that the CPU lacks.


def _lstm_cell(inputs, state, input_weights, weights, input_biases=None, biases=None):
    gates = linear(state[0], weights, biases) + linear(inputs, input_weights, input_biases)
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    cell = keep_old.sigmoid() * state[1] + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru_cell(inputs, state, input_weights, weights, input_biases=None, biases=None):
    fresh = linear(inputs, input_weights, input_biases).chunk(3, 1)
    old = linear(state, weights, biases).chunk(3, 1)
    reset, keep = (old[0] + fresh[0]).sigmoid(), (old[1] + fresh[1]).sigmoid()
    new = (fresh[2] + old[2] * reset).tanh()
    return (state - new) * keep + new


def _in_bfloat16(op, *args):
    with torch.autocast(NAME, enabled=False):
        return op(*_mapped(args, torch.Tensor.bfloat16))


@cache
def _register():
    backend_registration._setup_privateuseone_for_python_backend(NAME, accelerator)
    # From now on `torch.manual_seed` is called, which formats the stack for each absent kind.
    for kind in (torch.cuda, torch.xpu, torch.mtia):
        if not kind.is_available():
            kind.manual_seed_all = lambda seed: None
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, short = full_name.partition("::")
        name, _, overload = short.partition(".")
        is_own = space == "aten" and has_kernel(full_name, "CPU")
        if not (is_own or name in (*_COPIES, "convolution", "convolution_backward", "clone")):
            continue
        if (
            space != "aten"
            or name == "resize_"
            or has_kernel(full_name, "CompositeImplicitAutograd")
        ):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        if op.is_view or name in _ONLY_LAYOUT:
            library.impl(op, partial(op.redispatch, _CPU_KEY), "PrivateUse1")
        else:
            library.impl(op, partial(_kernel, op, name), "PrivateUse1")
    library.impl(aten.resize_.default, _resize, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("lstm_cell", _lstm_cell, key)
        library.impl("gru_cell", _gru_cell, key)
        # So that `module.to` keeps its parameters, as it does with CUDA.
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in (aten.linear.default, aten.conv2d.default):
        library.impl(op, partial(_in_bfloat16, op), "AutocastPrivateUse1")
    return library, everything


def _cloned(storage, clone=torch.UntypedStorage.clone):
    if storage.device.type != NAME:
        return clone(storage)
    whole = torch.empty(0, dtype=torch.uint8, device=NAME).set_(storage)
    return whole.clone().untyped_storage()


@contextmanager
def switched_on(has_float64=True):
    """Yield the accelerator. PyTorch cannot forget it, so afterwards it is merely unavailable."""
    _register()
    accelerator.counts.clear()
    with ExitStack() as stack:
        for patch in (
            mock.patch.multiple(accelerator, is_on=True, has_float64=has_float64),
            # A device that is written in Python has no allocator, no generators and no threads.
            mock.patch.object(torch.UntypedStorage, "clone", _cloned),
            mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
            mock.patch.object(devices, "new_generator", lambda device: torch.Generator()),
            torch.autograd.set_multithreading_enabled(False),
            # A card's kernels are no Python that a recording would have to watch.
            mock.patch.object(observer, "_UNRELATED", (*observer._UNRELATED, __name__)),
        ):
            stack.enter_context(patch)
        yield accelerator
