"""Forward and backward passes of a multilayer perceptron whose weights lie in one flat array.

A row of `layers` is (where the weight starts, where the bias starts, inputs, outputs). `hidden`
is a flat array that holds each hidden layer's outputs for the batch, one layer after another.
"""

import numpy as np

from briskrl.backends.fused.activations import ONE, ZERO, activate, times_slope
from briskrl.backends.fused.jit import kernel

# OpenBLAS multiplies small matrices without first repacking them, up to twice as fast, but only
# under this many multiply-adds and only if the second is not transposed. Narrow layers are
# therefore multiplied a tile of rows at a time, by a transposed copy of the weights.
_SMALL_PRODUCT = 1_000_000
_FEWEST_ROWS = 32  # in a tile, and for the copy to pay


@kernel
def matrix(flat: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    return flat[start : start + rows * columns].reshape(rows, columns)


@kernel
def encode(
    vector: np.ndarray,
    index: np.ndarray,
    rows: np.ndarray,
    shift: np.ndarray,
    scale: np.ndarray,
    clip: np.float32,
    index_size: int,
    features: np.ndarray,
) -> None:
    """Gather rows of observations as features: the normalised vector, then the one-hot row."""
    vector_size = len(shift)
    for sample in range(len(rows)):
        row = rows[sample]
        for i in range(vector_size):
            value = (vector[row, i] - shift[i]) * scale[i]
            value = clip if value > clip else value
            features[sample, i] = -clip if value < -clip else value
        for i in range(vector_size, features.shape[1]):
            features[sample, i] = ZERO
        for i in range(index_size):
            features[sample, vector_size + index[row, i]] = ONE


@kernel
def tile_rows(batch: int, weights: int) -> int:
    """Return how many rows to multiply at once by a matrix with this many weights."""
    tile = _SMALL_PRODUCT // weights // _FEWEST_ROWS * _FEWEST_ROWS
    return min(tile, 4 * _FEWEST_ROWS) if tile else batch


@kernel
def times_transposed(x: np.ndarray, weight: np.ndarray, y: np.ndarray) -> None:
    """y = x W'."""
    if len(x) < _FEWEST_ROWS or weight.size * _FEWEST_ROWS > _SMALL_PRODUCT:
        np.dot(x, weight.T, y)
        return
    transposed = np.empty((weight.shape[1], weight.shape[0]), np.float32)
    for i in range(weight.shape[1]):
        for j in range(weight.shape[0]):
            transposed[i, j] = weight[j, i]
    times(x, transposed, y)


@kernel
def times(x: np.ndarray, weight: np.ndarray, y: np.ndarray) -> None:
    """y = x W."""
    tile = tile_rows(len(x), weight.size)
    for first in range(0, len(x), tile):
        np.dot(x[first : first + tile], weight, y[first : first + tile])


@kernel
def transposed_times(dy: np.ndarray, x: np.ndarray, d_weight: np.ndarray) -> None:
    """dW = dy' x."""
    tile = tile_rows(len(x), d_weight.size)
    np.dot(dy[:tile].T, x[:tile], d_weight)
    for first in range(tile, len(x), tile):
        part = np.dot(dy[first : first + tile].T, x[first : first + tile])
        for i in range(part.shape[0]):
            for j in range(part.shape[1]):
                d_weight[i, j] += part[i, j]


@kernel
def add_bias(outputs: np.ndarray, bias: np.ndarray) -> None:
    for sample in range(outputs.shape[0]):
        for i in range(outputs.shape[1]):
            outputs[sample, i] += bias[i]


@kernel
def sum_rows(values: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] = ZERO
    for sample in range(values.shape[0]):
        for i in range(values.shape[1]):
            total[i] += values[sample, i]


@kernel
def forward(
    weights: np.ndarray,
    layers: np.ndarray,
    activation: int,
    features: np.ndarray,
    hidden: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """y = f(x W' + b) for each layer, with no f on the last."""
    batch, x, used = len(features), features, 0
    for number in range(len(layers)):
        weight, bias, inputs, width = layers[number]
        is_last = number == len(layers) - 1
        y = outputs if is_last else matrix(hidden, used, batch, width)
        times_transposed(x, matrix(weights, weight, width, inputs), y)
        add_bias(y, weights[bias : bias + width])
        if not is_last:
            activate(hidden[used : used + batch * width], activation)
        x, used = y, used + batch * width


@kernel
def backward(
    weights: np.ndarray,
    layers: np.ndarray,
    activation: int,
    features: np.ndarray,
    hidden: np.ndarray,
    d_outputs: np.ndarray,
    scratch: np.ndarray,
    gradient: np.ndarray,
    d_features: np.ndarray,
) -> None:
    """dW = dy' x, db = the sum of dy, dx = (dy W) f'(x), from the last layer to the first.

    `scratch` is (2, batch * the widest layer). `d_features` is filled unless it is empty.
    """
    batch, dy, used = len(features), d_outputs, 0
    for number in range(1, len(layers)):
        used += batch * layers[number, 2]
    for number in range(len(layers) - 1, -1, -1):
        weight, bias, inputs, width = layers[number]
        used -= batch * inputs
        x = matrix(hidden, used, batch, inputs) if number else features
        transposed_times(dy, x, matrix(gradient, weight, width, inputs))
        sum_rows(dy, gradient[bias : bias + width])
        if number or len(d_features):
            spare = scratch[number % 2]
            dx = matrix(spare, 0, batch, inputs) if number else d_features
            times(dy, matrix(weights, weight, width, inputs), dx)
            if number:
                times_slope(spare[: batch * inputs], hidden[used:], activation)
            dy = dx
