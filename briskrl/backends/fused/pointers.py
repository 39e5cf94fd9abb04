"""Make arrays for kernels, and hand them over with no unwrapping or counting of references."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numba
import numpy as np
from numba.core.datamodel.models import PointerModel
from numba.extending import NativeValue, intrinsic, register_model, unbox

from briskrl.backends.fused.jit import kernel

LINE = 16  # floats in a cache line. Arrays that start on one load faster


def aligned(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LINE, np.float32)
    start = -(memory.ctypes.data // 4) % LINE
    return memory[start : start + size].reshape(shape)


class Bound(numba.types.CPointer):
    """A pointer to a kernel's fixed arguments, which Python passes as an integer."""


register_model(Bound)(PointerModel)


@unbox(Bound)
def _from_integer(kind: Bound, number: Any, call: Any) -> Any:
    pointer = call.pyapi.long_as_voidptr(number)
    return NativeValue(call.builder.bitcast(pointer, call.context.get_value_type(kind)))


@intrinsic
def _borrowed(_: Any, arguments: Any) -> Any:
    """Return the nested tuples with arrays that own nothing, so that no view counts references."""

    def strip(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, numba.types.Array):
            array = context.make_array(kind)(context, builder, value)
            array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
            return array._getvalue()
        for position, inner in enumerate(kind if isinstance(kind, numba.types.BaseTuple) else ()):
            item = strip(context, builder, inner, builder.extract_value(value, position))
            value = builder.insert_value(value, item, position)
        return value

    return arguments(arguments), lambda c, b, _, values: strip(c, b, arguments, values[0])


@intrinsic
def address(_: Any, array: Any) -> Any:
    """Return a pointer to an array's first entry, for `numba.carray`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return numba.types.CPointer(array.dtype)(array), generate


@kernel
def _store(bound: Any, arguments: tuple[Any, ...]) -> None:
    bound[0] = _borrowed(arguments)


def bind(function: Any, fixed: tuple[Any, ...], *examples: Any) -> Callable[..., Any]:
    """Give a kernel its fixed arguments once, as `bound[0]`.

    The result checks no types: its arguments must be of those of the `examples`.
    """
    kind, context, store = numba.typeof(fixed), function.targetctx, cast(Any, _store)
    memory = np.zeros(context.get_abi_sizeof(context.get_data_type(kind)), np.uint8)
    store.compile((Bound(kind), kind))(memory.ctypes.data, fixed)
    compiled = function.compile((Bound(kind), *map(numba.typeof, examples)))
    bound = partial(compiled, memory.ctypes.data)
    vars(bound)["owners"] = memory, fixed  # keeps what the pointers lead to alive
    return bound
