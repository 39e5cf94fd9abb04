"""The actor or the critic, bound to the kernels for batches of one shape."""

import numpy as np
from torch import nn

from briskrl.agents import Agent
from briskrl.backends.fused import dense
from briskrl.backends.fused.activations import ELU, IDENTITY, RELU, TANH
from briskrl.backends.fused.flat import FlatParameters
from briskrl.backends.fused.pointers import aligned
from briskrl.backends.fused.recurrent import FusedMemory

ACTIVATION_CODES: dict[type, int] = {nn.Tanh: TANH, nn.ReLU: RELU, nn.ELU: ELU}


class Tower:
    """One network's workspace: its features, hidden layers and outputs for `batch` samples.

    Args:
        role: "actor" or "critic". Each runs the shared layers for itself.
        sequences: with memory, how many sequences the batch is.
    """

    def __init__(
        self, agent: Agent, role: str, flat: FlatParameters, batch: int, sequences: int
    ) -> None:
        self._is_actor, memory = role == "actor", getattr(agent, f"{role}_memory")
        vector_size, index_size, one_hot_size = getattr(agent.layout.observations, f"{role}_sizes")
        if normalizer := agent.obs_normalizer:
            shift, scale, clip = (
                getattr(normalizer, n).numpy() for n in ("shift", "scale", "clip")
            )
        else:
            shift, scale = np.zeros(vector_size, np.float32), np.ones(vector_size, np.float32)
            clip = np.full(1, np.inf, np.float32)
        features = aligned(batch, vector_size + one_hot_size)
        self.encoding = dense.Encoding(
            shift[:vector_size], scale[:vector_size], clip, index_size, features
        )

        modules = [*agent.trunk, *getattr(agent, role)]
        layers = np.array(
            [
                (flat.starts[layer.weight], flat.starts[layer.bias], *layer.weight.shape[::-1])
                for layer in modules[::2]
            ]
        )
        self.memory: FusedMemory | None = None
        if memory:
            self.memory = FusedMemory(memory.cell, flat, batch // sequences, sequences)
        inputs = self.memory.outputs if self.memory else features
        self.outputs = aligned(batch, layers[-1, 3])
        self.network = dense.Network(
            *(flat.weights, flat.transposed, flat.gradient, layers),
            activation=ACTIVATION_CODES[type(modules[1])] if len(modules) > 1 else IDENTITY,
            shared=len(agent.trunk) // 2 if self._is_actor else 0,  # the critic goes first
            inputs=inputs,
            hidden=aligned(batch * layers[1:, 2].sum()),
            outputs=self.outputs,
            scratch=aligned(2, batch * layers[1:, 2].max(initial=0)),
            d_inputs=aligned(*inputs.shape) if self.memory else aligned(0, 0),
        )

    def forward(
        self,
        vector: np.ndarray,
        index: np.ndarray,
        rows: np.ndarray,
        states: np.ndarray,
        starts: np.ndarray,
    ) -> np.ndarray:
        """Return the rows' outputs. A memory starts from its own half of the agent's states."""
        dense.encode(self.encoding, vector, index, rows)
        if self.memory:
            half = states.shape[1] // 2
            own = states[:, :half] if self._is_actor else states[:, half:]
            self.memory.forward(self.encoding.features, own, starts)
        dense.forward(self.network, len(rows))
        return self.outputs[: len(rows)]

    def backward(self) -> None:
        """Fill this network's part of the gradient, once `outputs` holds the gradient by them."""
        dense.backward(self.network)
        if self.memory:
            self.memory.backward(self.network.d_inputs)
