"""Products with a one-hot matrix, such as a Discrete observation, as look-ups.

For finite weights they give the bits of the whole product, whose other terms are all 0.
"""

from briskrl.backends.tape.writer import Lookup, Operand, View

_LEAST_CLASSES = 64


def note_one_hot(result: View, before: View, dim: int, indices: View, value: Operand) -> None:
    """Take a `scatter` that may have made one."""
    zero = result.writer.number(0).buffer
    if (
        (before.buffer is zero and isinstance(value, int | float) and value == 1)
        and (result.ndim == 2 and dim % 2 == 1 and result.shape[1] >= _LEAST_CLASSES)
        and indices.shape == (result.shape[0], 1)
    ):
        result.writer.one_hots[result, result.buffer.version] = indices


def _indices_of(matrices: View) -> View | None:
    matrix = matrices.select(0, 0)
    return matrix.writer.one_hots.get((matrix, matrix.buffer.version))


def product_by_look_up(a: View, b: View, start: Operand) -> View | None:
    """Return start + a b, if either is one-hot. They are batches of one matrix."""
    writer = a.writer
    if a.shape[0] != 1:
        return None
    if indices := _indices_of(a):
        table = b.select(0, 0).dense()
        rows = table.strided((a.shape[1], b.shape[2]), (0, 1))
        return start + writer.take(rows, Lookup(indices, b.shape[1], b.shape[2]))
    if indices := _indices_of(b):  # as in the gradient of a layer's weights
        totals = writer.new((b.shape[2], a.shape[1]))
        writer.assign(
            totals, writer.number(start).expand((1, a.shape[1], b.shape[2])).select(0, 0).swap()
        )
        rows = totals.strided((b.shape[1], a.shape[1]), (0, 1))
        writer.put(rows, Lookup(indices, b.shape[2], a.shape[1]), a.select(0, 0).swap(), adds=True)
        return totals.swap()
    return None
