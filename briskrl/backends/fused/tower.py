"""The actor or the critic, bound to the kernels for batches of one shape."""

from typing import Any

import numpy as np
from torch import nn

from briskrl.backends.fused import dense
from briskrl.backends.fused.activations import ELU, IDENTITY, RELU, TANH
from briskrl.backends.fused.flat import FlatParameters, aligned
from briskrl.backends.fused.recurrent import FusedMemory
from briskrl.networks.normalizers import CLIP

ACTIVATION_CODES: dict[type, int] = {nn.Tanh: TANH, nn.ReLU: RELU, nn.ELU: ELU}


class Tower:
    """One network's workspace: its features, hidden layers and outputs for `batch` samples.

    Args:
        role: "actor" or "critic".
        sequences: with memory, how many sequences the batch is.
    """

    def __init__(
        self, agent: Any, role: str, flat: FlatParameters, batch: int, sequences: int
    ) -> None:
        network, memory = getattr(agent, role), getattr(agent, f"{role}_memory")
        vector_size, index_size, one_hot_size = getattr(agent.layout.observations, f"{role}_sizes")
        if normalizer := agent.obs_normalizer:
            shift, scale, clip = normalizer.shift.numpy(), normalizer.scale.numpy(), CLIP
        else:
            shift, scale = np.zeros(vector_size, np.float32), np.ones(vector_size, np.float32)
            clip = np.inf
        self.encoding = shift[:vector_size], scale[:vector_size], np.float32(clip), index_size

        layers = np.array(
            [
                (flat.starts[layer.weight], flat.starts[layer.bias], *layer.weight.shape[::-1])
                for layer in network[::2]
            ]
        )
        activation = ACTIVATION_CODES[type(network[1])] if len(network) > 1 else IDENTITY
        self.network = flat.weights, layers, activation
        self._gradient, self._is_actor = flat.gradient, role == "actor"

        self.features = aligned(batch, vector_size + one_hot_size)
        self.hidden = aligned(batch * layers[1:, 2].sum())
        self.outputs = aligned(batch, layers[-1, 3])
        self._scratch = aligned(2, batch * layers[1:, 2].max(initial=0))
        self.memory = memory and FusedMemory(memory.cell, flat, batch // sequences, sequences)
        self._inputs = self.memory.outputs if self.memory else self.features
        self._d_inputs = aligned(*self._inputs.shape) if self.memory else aligned(0, 0)

    def encode(self, vector: np.ndarray, index: np.ndarray, rows: np.ndarray) -> None:
        dense.encode(vector, index, rows, *self.encoding, self.features)

    def remember(self, states: np.ndarray, starts: np.ndarray) -> None:
        """Run the memory over the features, from this network's half of the agent's states."""
        half = states.shape[1] // 2
        self.memory.forward(
            self.features, states[:, :half] if self._is_actor else states[:, half:], starts
        )

    def forward(self) -> np.ndarray:
        dense.forward(*self.network, self._inputs, self.hidden, self.outputs)
        return self.outputs

    def backward(self) -> None:
        """Fill this network's part of the gradient, once `outputs` holds the gradient by them."""
        dense.backward(
            *self.network,
            self._inputs,
            self.hidden,
            self.outputs,
            self._scratch,
            self._gradient,
            self._d_inputs,
        )
        if self.memory:
            self.memory.backward(self._d_inputs)
