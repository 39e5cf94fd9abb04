"""Making, joining, picking from and writing into tensors."""

from collections.abc import Sequence

import numpy as np

from briskrl.backends.tape.program import Changes
from briskrl.backends.tape.rules.one_hot import note_one_hot
from briskrl.backends.tape.rules.table import SHAPED, only_if, shaped
from briskrl.backends.tape.writer import (
    LARGEST_INTEGER,
    Lookup,
    Operand,
    View,
    broadcast,
    dense_strides,
)

TAKE_FROM_ANY_TYPE = ("index_select", "index", "gather", "embedding")  # in their first argument
_FILLS = {"zeros": 0, "empty": 0, "empty_strided": 0, "ones": 1}

for _name, _value in _FILLS.items():
    for _form in (_name, f"new_{_name}", f"{_name}_like"):
        SHAPED[_form] = lambda *_, value=_value, **__: value
SHAPED |= {
    "zero": lambda _, x: 0,
    "fill": lambda _, x, value: value,
    "full": lambda _, size, value, **__: value,
    "full_like": lambda _, x, value, **__: value,
    "new_full": lambda _, x, size, value, **__: value,
    "scalar_tensor": lambda _, value, **__: value,
    "clone": lambda _, x, **__: x,
    "to_copy": lambda _, x, **__: x,
    "copy": lambda like, x, value, non_blocking=False: like.writer.number(value).expand(like.shape),
    "stack": lambda like, parts, dim=0: cat(
        like, [each.unsqueeze(dim % like.ndim) for each in parts], dim
    ),
    "tril": lambda like, x, diagonal=0: _triangle(x, diagonal).where(x, 0),
    "triu": lambda like, x, diagonal=0: _triangle(x, diagonal - 1).where(0, x),
}


def filled(like: View, value: Operand, order: Sequence[int] | None = None) -> View:
    """Return a new array, which the caller may go on writing to."""
    result = like.writer.new(like.shape, order)
    like.writer.assign(result, value)
    return result


def _triangle(x: View, diagonal: int) -> View:
    return x.writer.array(np.tri(x.shape[-2], x.shape[-1], diagonal, np.float32), Changes.NEVER)


@shaped
def cat(like: View, parts: Sequence[View], dim: int = 0) -> View:
    parts = [each for each in parts if each.size]
    if len(parts) == 1:
        return parts[0]
    result, start = like.writer.new(like.shape), 0
    for part in parts:
        like.writer.assign(result.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]
    return result


@shaped
def slice_backward(
    like: View, slope: View, _: object, dim: int, start: int, end: int, step: int
) -> View:
    if slope.shape == like.shape:
        return slope
    result, first = filled(like, 0), range(like.shape[dim])[start:end].start
    like.writer.assign(result.narrow(dim, first, slope.shape[dim], step), slope)
    return result


@shaped
def select_backward(like: View, slope: View, _: object, dim: int, index: int) -> View:
    result = filled(like, 0)
    like.writer.assign(result.select(dim, index % like.shape[dim]), slope)
    return result


@shaped
def constant_pad_nd(like: View, x: View, pads: Sequence[int], value: float = 0) -> View:
    result = inner = filled(like, value, x.order)
    for from_end, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        length = x.shape[-from_end] + min(before, 0) + min(after, 0)  # a negative pad crops
        only_if(length > 0)
        inner = inner.narrow(-from_end, max(before, 0), length)
        x = x.narrow(-from_end, max(-before, 0), length)
    like.writer.assign(inner, x)
    return result


@shaped
def flip(_: View, x: View, dims: Sequence[int]) -> View:
    for dim in dims if x.ndim else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x.dense()


@shaped
def repeat(_: View, x: View, repeats: Sequence[int]) -> View:
    x = x.expand((1,) * (len(repeats) - x.ndim) + x.shape)
    sizes = [size for pair in zip(repeats, x.shape, strict=True) for size in pair]
    return x.strided(sizes, [each for stride in x.strides for each in (0, stride)])


def _along(x: View, dim: int, indices: View, shape: Sequence[int]) -> tuple[View, Lookup]:
    """Return where index 0 of an axis lies, for each entry of this shape, and the way on."""
    only_if(x.ndim and x.shape[dim] <= LARGEST_INTEGER)
    strides = [0 if axis == dim % x.ndim else stride for axis, stride in enumerate(x.strides)]
    return x.strided(shape, strides), Lookup(indices, x.shape[dim], x.strides[dim])


def _on_axis(indices: View, dim: int, ndim: int) -> View:
    only_if(ndim)
    return indices.reshape(*(indices.size if axis == dim % ndim else 1 for axis in range(ndim)))


@shaped
def gather(like: View, x: View, dim: int, indices: View) -> View:
    only_if(like.ndim == x.ndim)
    return x.writer.take(*_along(x, dim, indices, like.shape))


@shaped
def index_select(like: View, x: View, dim: int, indices: View) -> View:
    return gather(like, x, dim, _on_axis(indices, dim, x.ndim))


@shaped
def scatter(
    like: View, x: View, dim: int, indices: View, values: Operand, *, adds: bool = False
) -> View:
    only_if(indices.ndim == x.ndim)
    result, source = filled(like, x), x.writer.number(values)
    source = source.strided(indices.shape, source.strides) if source.ndim else source
    x.writer.put(*_along(result, dim, indices, indices.shape), source, adds)
    if not adds:
        note_one_hot(result, x, dim, indices, values)
    return result


@shaped
def scatter_add(like: View, x: View, dim: int, indices: View, values: View) -> View:
    return scatter(like, x, dim, indices, values, adds=True)


@shaped
def index_add(like: View, x: View, dim: int, indices: View, values: View, alpha: float = 1) -> View:
    spread = _on_axis(indices, dim, values.ndim).expand(values.shape)
    return scatter_add(like, x, dim, spread, values * alpha)


@shaped
def embedding(like: View, table: View, indices: View, *_: object) -> View:
    rows = like.strided((indices.size, table.shape[1]), (0, 0))
    return index_select(rows, table, 0, indices)


@shaped
def embedding_dense_backward(
    like: View, slope: View, indices: View, count: int, padding: int, by_frequency: bool
) -> View:
    only_if(not by_frequency)
    result = index_add(like, like, 0, indices, slope.reshape(indices.size, like.shape[1]))
    if padding >= 0:
        like.writer.assign(result.select(0, padding), 0)
    return result


def _advanced(x: View, indices: Sequence[View | None]) -> tuple[View, Lookup]:
    """As `_along`, for x[indices]. The indexed axes must be neighbours, and become one."""
    axes = [axis for axis, each in enumerate(indices) if each]
    given = [each for each in indices if each]
    first, after = axes[0], axes[-1] + 1
    only_if(after - first == len(axes))
    sizes, joint = x.shape[first:after], given[0]
    merged = (*x.shape[:first], int(np.prod(sizes)), *x.shape[after:])
    if len(given) > 1:
        only_if(x.buffer.dtype == "float32" or x.reshaped_in_place(merged))
        x, joint = x.reshape(*merged), x.writer.number(0)
        for index, size, stride in zip(given, sizes, dense_strides(sizes), strict=True):
            x.writer.require(index, -size, size - 1)
            joint = joint + (index < 0).where(index + size, index) * stride
    only_if(merged[first] <= LARGEST_INTEGER)
    inner, later = broadcast([each.shape for each in given]), x.shape[first + 1 :]
    base = x.strided(
        (*x.shape[:first], *inner, *later),
        (*x.strides[:first], *[0] * len(inner), *x.strides[first + 1 :]),
    )
    joint = joint.strided((*joint.shape, *[1] * len(later)), (*joint.strides, *[0] * len(later)))
    return base, Lookup(joint, x.shape[first], x.strides[first], wraps=True)


@shaped
def index(_: View, x: View, indices: Sequence[View | None]) -> View:
    return x.writer.take(*_advanced(x, indices))


@shaped
def index_put(
    like: View,
    x: View,
    indices: Sequence[View | None],
    values: Operand,
    accumulate: bool = False,
    unsafe: bool = False,
) -> View:
    result, source = filled(like, x), x.writer.number(values)
    base, lookup = _advanced(result, indices)
    only_if(source.ndim <= base.ndim)
    x.writer.put(base, lookup, source, accumulate)
    return result


@shaped
def masked_put(
    like: View,
    x: View,
    masks: Sequence[View],
    value: Operand,
    accumulate: bool = False,
    unsafe: bool = False,
) -> View:
    """This is `index_put` for truth values, as in x[mask] = 0."""
    source = x.writer.number(value)
    only_if(len(masks) == 1 and source.size == 1 and not accumulate)
    mask = masks[0].reshape(*masks[0].shape, *[1] * (x.ndim - masks[0].ndim))
    return mask.where(source.reshape(), x)


SHAPED["index_put_impl"] = index_put
