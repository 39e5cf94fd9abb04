"""Forward and backward passes of a multilayer perceptron whose weights lie in one flat array."""

from typing import NamedTuple

import numpy as np
from numba import carray

from briskrl.backends.fused.activations import ONE, ZERO, activate, times_slope
from briskrl.backends.fused.jit import kernel
from briskrl.backends.fused.linear import affine, by_inputs, by_weights, transpose
from briskrl.backends.fused.pointers import address


class Encoding(NamedTuple):
    """How observations become one network's features."""

    shift: np.ndarray
    scale: np.ndarray
    clip: np.ndarray  # one number
    index_size: int
    features: np.ndarray


class Network(NamedTuple):
    """One network, with room for a batch."""

    weights: np.ndarray
    transposed: np.ndarray  # laid out as `weights` is. See `refresh`
    gradient: np.ndarray
    layers: np.ndarray  # a row each: where the weight starts, where the bias does, inputs, outputs
    activation: int
    shared: int  # how many of the first layers add their gradient to the other network's
    inputs: np.ndarray
    hidden: np.ndarray  # flat: each hidden layer's outputs for the batch, one layer after another
    outputs: np.ndarray
    scratch: np.ndarray  # (2, batch * the widest layer)
    d_inputs: np.ndarray  # empty, unless a memory comes before the layers


@kernel
def matrix(flat: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    """Return a view that does not keep `flat` alive. `reshape` would call out to C each time."""
    return carray(address(flat[start:]), (rows, columns))


@kernel
def encode(encoding: Encoding, vector: np.ndarray, index: np.ndarray, rows: np.ndarray) -> None:
    """Gather rows of observations as features: the normalised vector, then the one-hot row."""
    shift, scale, limit, index_size, features = encoding
    vector_size, clip = len(shift), limit[0]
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
def refresh(network: Network) -> None:
    """Call this before `forward` whenever the weights may have changed."""
    for number in range(len(network.layers)):
        start, _, inputs, width = network.layers[number]
        weight = matrix(network.weights, start, width, inputs)
        transpose(weight, matrix(network.transposed, start, inputs, width))


@kernel
def forward(network: Network, batch: int) -> None:
    """y = f(x W' + b) for each layer, with no f on the last."""
    weights, layers, hidden = network.weights, network.layers, network.hidden
    x, used = network.inputs[:batch], 0
    for number in range(len(layers)):
        start, bias, inputs, width = layers[number]
        is_last = number == len(layers) - 1
        y = network.outputs[:batch] if is_last else matrix(hidden, used, batch, width)
        weight = matrix(weights, start, width, inputs)
        transposed = matrix(network.transposed, start, inputs, width)
        affine(x, weight, transposed, weights[bias : bias + width], y)
        if not is_last:
            activate(hidden[used : used + batch * width], network.activation)
        x, used = y, used + batch * width


@kernel
def backward(network: Network) -> None:
    """dW = dy' x, db = the sum of dy, dx = (dy W) f'(x), once `outputs` holds the last dy."""
    layers, hidden, gradient = network.layers, network.hidden, network.gradient
    batch, dy, used = len(network.inputs), network.outputs, 0
    for number in range(1, len(layers)):
        used += batch * layers[number, 2]
    for number in range(len(layers) - 1, -1, -1):
        start, bias, inputs, width = layers[number]
        used -= batch * inputs
        x = matrix(hidden, used, batch, inputs) if number else network.inputs
        d_weight, d_bias = matrix(gradient, start, width, inputs), gradient[bias : bias + width]
        by_weights(dy, x, d_weight, d_bias, number < network.shared)
        if number or len(network.d_inputs):
            spare = network.scratch[number % 2]
            dx = matrix(spare, 0, batch, inputs) if number else network.d_inputs
            by_inputs(dy, matrix(network.weights, start, width, inputs), dx)
            if number:
                times_slope(spare[: batch * inputs], hidden[used:], network.activation)
            dy = dx
