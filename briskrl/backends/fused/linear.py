"""A linear layer's three products. Small weights use `add_product`, and large ones the BLAS."""

import numpy as np

from briskrl.backends.fused.activations import ZERO
from briskrl.backends.fused.jit import kernel
from briskrl.backends.fused.product import add_product

SMALL = 128 * 128  # weights. Beyond it they leave the fastest cache, and repacking them pays
_ROWS = 64  # of a batch at a time, for the same reason


@kernel
def transpose(weight: np.ndarray, transposed: np.ndarray) -> None:
    """Renew the copy that `affine` reads in place of small weights."""
    if weight.size <= SMALL:
        for i in range(weight.shape[1]):
            for j in range(weight.shape[0]):
                transposed[i, j] = weight[j, i]


@kernel
def clear(values: np.ndarray) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            values[i, j] = ZERO


@kernel
def affine(
    x: np.ndarray, weight: np.ndarray, transposed: np.ndarray, bias: np.ndarray, y: np.ndarray
) -> None:
    """y = x W' + b."""
    is_small = weight.size <= SMALL
    if not is_small:
        np.dot(x, weight.T, y)
    for sample in range(y.shape[0]):
        for i in range(y.shape[1]):
            y[sample, i] = bias[i] if is_small else bias[i] + y[sample, i]
    if is_small:
        add_product(x, transposed, y)


@kernel
def by_inputs(dy: np.ndarray, weight: np.ndarray, dx: np.ndarray) -> None:
    """dx = dy W."""
    if weight.size <= SMALL:
        clear(dx)
        add_product(dy, weight, dx)
    else:
        np.dot(dy, weight, dx)


@kernel
def by_weights(
    dy: np.ndarray, x: np.ndarray, d_weight: np.ndarray, d_bias: np.ndarray, adds: bool
) -> None:
    """dW = dy' x, and db = the sum of dy's rows. With `adds`, on top of what they hold."""
    if not adds:
        for i in range(len(d_bias)):
            d_bias[i] = ZERO
    for sample in range(dy.shape[0]):
        for i in range(dy.shape[1]):
            d_bias[i] += dy[sample, i]
    if d_weight.size <= SMALL:
        if not adds:
            clear(d_weight)
        for first in range(0, len(x), _ROWS):
            add_product(dy[first : first + _ROWS].T, x[first : first + _ROWS], d_weight)
    elif adds:
        part = np.dot(dy.T, x)
        for i in range(part.shape[0]):
            for j in range(part.shape[1]):
                d_weight[i, j] += part[i, j]
    else:
        np.dot(dy.T, x, d_weight)
