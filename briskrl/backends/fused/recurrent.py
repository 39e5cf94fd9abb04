"""GRU and LSTM cells over sequences, and back through time, as `torch.nn` documents them.

Arrays are (steps, sequences, ...). Only the product with the recurrent weights must be made step by
step; the inputs' share of the gates is made before, and the weights' gradients after, in one each.
"""

from typing import Any

import numpy as np

from briskrl.backends.fused.activations import ONE, ZERO, sigmoid, tanh
from briskrl.backends.fused.flat import FlatParameters
from briskrl.backends.fused.jit import kernel
from briskrl.backends.fused.linear import affine, by_inputs, by_weights, transpose
from briskrl.backends.fused.pointers import aligned

Layer = tuple[np.ndarray, np.ndarray, np.ndarray]  # the weight, its transposed copy, the bias


@kernel
def carry(source: np.ndarray, starts: np.ndarray, target: np.ndarray) -> None:
    """Copy a state, with zeros where an episode starts."""
    for sequence in range(target.shape[0]):
        for i in range(target.shape[1]):
            target[sequence, i] = ZERO if starts[sequence] else source[sequence, i]


@kernel
def lstm_forward(
    gates: np.ndarray,
    recurrent: Layer,
    starts: np.ndarray,
    h: np.ndarray,
    c: np.ndarray,
    h_in: np.ndarray,
    c_in: np.ndarray,
    from_h: np.ndarray,
) -> None:
    """i, f, o = sigmoid(.), g = tanh(.); c' = f c + i g; h' = o tanh(c').

    `h` and `c` hold the first state, and gain one per step. `gates` ends as (i, f, g, o).
    """
    size = h.shape[2]
    for t in range(len(gates)):
        carry(h[t], starts[t], h_in[t])
        carry(c[t], starts[t], c_in[t])
        affine(h_in[t], recurrent[0], recurrent[1], recurrent[2], from_h[0])
        for s in range(gates.shape[1]):
            row, added = gates[t, s], from_h[0, s]
            for j in range(4 * size):
                row[j] += added[j]
            i, f, g, o = row[:size], row[size : 2 * size], row[2 * size : 3 * size], row[3 * size :]
            for j in range(2 * size):
                row[j] = sigmoid(row[j])
            for j in range(size):
                g[j] = tanh(g[j])
            for j in range(size):
                o[j] = sigmoid(o[j])
            before, after, output = c_in[t, s], c[t + 1, s], h[t + 1, s]
            for j in range(size):
                after[j] = f[j] * before[j] + i[j] * g[j]
            for j in range(size):
                output[j] = o[j] * tanh(after[j])


@kernel
def lstm_backward(
    gates: np.ndarray,
    weight: np.ndarray,
    starts: np.ndarray,
    c: np.ndarray,
    c_in: np.ndarray,
    d_outputs: np.ndarray,
) -> None:
    """Overwrite `gates` with the gradient by their inputs."""
    size = c.shape[2]
    d_h, d_c = np.zeros_like(c[0]), np.zeros_like(c[0])
    squashed = np.empty(size, np.float32)
    for t in range(len(gates) - 1, -1, -1):
        for s in range(gates.shape[1]):
            row, by_h, by_c, before, after = gates[t, s], d_h[s], d_c[s], c_in[t, s], c[t + 1, s]
            i, f, g, o = row[:size], row[size : 2 * size], row[2 * size : 3 * size], row[3 * size :]
            for j in range(size):
                squashed[j] = tanh(after[j])
            for j in range(size):
                by_h[j] += d_outputs[t, s, j]
            for j in range(size):
                by_c[j] += by_h[j] * o[j] * (ONE - squashed[j] * squashed[j])
                o[j] = by_h[j] * squashed[j] * o[j] * (ONE - o[j])
            for j in range(size):
                by_i, by_g = by_c[j] * g[j], by_c[j] * i[j]
                i[j], g[j] = by_i * i[j] * (ONE - i[j]), by_g * (ONE - g[j] * g[j])
            for j in range(size):
                by_c[j], f[j] = by_c[j] * f[j], by_c[j] * before[j] * f[j] * (ONE - f[j])
        by_inputs(gates[t], weight, d_h)
        carry(d_h, starts[t], d_h)
        carry(d_c, starts[t], d_c)


@kernel
def gru_forward(
    gates: np.ndarray,
    recurrent: Layer,
    starts: np.ndarray,
    h: np.ndarray,
    h_in: np.ndarray,
    from_h: np.ndarray,
) -> None:
    """r, z = sigmoid(.); n = tanh(from x + r * from h); h' = (1 - z) n + z h.

    `h` holds the first state, and gains one per step. `gates` ends as (r, z, n).
    """
    size = h.shape[2]
    for t in range(len(gates)):
        carry(h[t], starts[t], h_in[t])
        affine(h_in[t], recurrent[0], recurrent[1], recurrent[2], from_h[t])
        for s in range(gates.shape[1]):
            row, added, before, output = gates[t, s], from_h[t, s], h_in[t, s], h[t + 1, s]
            r, z, n, gated = row[:size], row[size : 2 * size], row[2 * size :], added[2 * size :]
            for j in range(2 * size):
                row[j] = sigmoid(row[j] + added[j])
            for j in range(size):
                n[j] = tanh(n[j] + r[j] * gated[j])
            for j in range(size):
                output[j] = n[j] + z[j] * (before[j] - n[j])


@kernel
def gru_backward(
    gates: np.ndarray,
    weight: np.ndarray,
    starts: np.ndarray,
    h_in: np.ndarray,
    from_h: np.ndarray,
    d_outputs: np.ndarray,
) -> None:
    """Overwrite `gates` with the gradient by the inputs' share, and `from_h` by the state's."""
    size = h_in.shape[2]
    d_h, through_gates = np.zeros_like(h_in[0]), np.zeros_like(h_in[0])
    for t in range(len(gates) - 1, -1, -1):
        for s in range(gates.shape[1]):
            row, added, by_h, before = gates[t, s], from_h[t, s], d_h[s], h_in[t, s]
            r, z, n, gated = row[:size], row[size : 2 * size], row[2 * size :], added[2 * size :]
            for j in range(size):
                by_h[j] += d_outputs[t, s, j]
            for j in range(size):
                by_n, by_z = by_h[j] * (ONE - z[j]), by_h[j] * (before[j] - n[j])
                by_h[j] *= z[j]
                n[j], z[j] = by_n * (ONE - n[j] * n[j]), by_z * z[j] * (ONE - z[j])
            for j in range(size):
                r[j], gated[j] = n[j] * gated[j] * r[j] * (ONE - r[j]), n[j] * r[j]
            for j in range(2 * size):
                added[j] = row[j]
        by_inputs(from_h[t], weight, through_gates)
        for s in range(gates.shape[1]):
            for j in range(size):
                d_h[s, j] = ZERO if starts[t, s] else d_h[s, j] + through_gates[s, j]


class FusedMemory:
    """Runs a `Memory` on sequences of one shape, and keeps what the backward pass needs."""

    def __init__(self, cell: object, flat: FlatParameters, steps: int, sequences: int) -> None:
        parameters = [
            getattr(cell, name) for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
        ]
        weights = [flat.part(flat.weights, parameter) for parameter in parameters]
        self._from_inputs, self._recurrent = (
            (
                weights[n],
                flat.part(flat.transposed, parameters[n]).reshape(weights[n].T.shape),
                bias,
            )
            for n, bias in ((0, weights[1]), (2, weights[3]))
        )
        self._gradients = [flat.part(flat.gradient, parameter) for parameter in parameters]
        gate_size, size = weights[2].shape
        self._is_lstm = gate_size == 4 * size
        self._gates = aligned(steps, sequences, gate_size)
        self._from_h = aligned(1 if self._is_lstm else steps, sequences, gate_size)
        parts = 2 if self._is_lstm else 1  # h, and c
        self._states = aligned(parts, steps + 1, sequences, size)
        self._carried = aligned(parts, steps, sequences, size)
        self.outputs = self._states[0, 1:].reshape(-1, size)
        self.last_state = list(self._states[:, -1])

    def refresh(self) -> None:
        for weight, transposed, _ in (self._from_inputs, self._recurrent):
            transpose(weight, transposed)

    def forward(self, features: np.ndarray, state: np.ndarray, starts: np.ndarray) -> None:
        """Fill `outputs`. The arguments are as `Memory.forward`'s."""
        parts, _, sequences, size = self._states.shape
        self._features, self._starts = features, starts.reshape(-1, sequences)
        self._states[:, 0] = state.reshape(sequences, parts, size).swapaxes(0, 1)
        affine(features, *self._from_inputs, self._gates.reshape(len(features), -1))
        run: Any = lstm_forward if self._is_lstm else gru_forward
        run(self._gates, self._recurrent, self._starts, *self._states, *self._carried, self._from_h)

    def backward(self, d_outputs: np.ndarray) -> None:
        count, weight, h_in = len(d_outputs), self._recurrent[0], self._carried[0]
        d_outputs = d_outputs.reshape(h_in.shape)
        if self._is_lstm:
            lstm_backward(
                self._gates, weight, self._starts, self._states[1], self._carried[1], d_outputs
            )
        else:
            gru_backward(self._gates, weight, self._starts, h_in, self._from_h, d_outputs)
        d_from_h = self._gates if self._is_lstm else self._from_h
        d_weight, d_bias, d_recurrent, d_recurrent_bias = self._gradients
        by_weights(self._gates.reshape(count, -1), self._features, d_weight, d_bias, False)
        h_in, d_from_h = h_in.reshape(count, -1), d_from_h.reshape(count, -1)
        by_weights(d_from_h, h_in, d_recurrent, d_recurrent_bias, False)
