"""An agent and a storage, as the kernels see them."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial

import numpy as np
import torch

from briskrl.agents import Agent
from briskrl.backends.fused import steps
from briskrl.backends.fused.flat import FlatParameters
from briskrl.backends.fused.helper_thread import Board
from briskrl.backends.fused.pointers import aligned, bind
from briskrl.backends.fused.tower import Tower
from briskrl.rollouts import RolloutStorage

_NO_OPTIONS = steps.Options(*[0.0] * 6)


class FusedNetworks:
    """What the fused actor, critic and gradient step share.

    Its arrays are views of the storage's tensors, with one row per frame.

    Attributes:
        workspace: returns the workspace for a number of rows and of sequences.
        stepwise: the workspace for one step of all environments.
    """

    def __init__(self, agent: Agent, rollouts: RolloutStorage) -> None:
        def rows_of(tensor: torch.Tensor) -> np.ndarray:
            return tensor.flatten(0, 1).numpy()

        self.flat, self.is_recurrent = FlatParameters(agent), bool(agent.state_size)
        fields = {name: rows_of(field) for name, field in rollouts.observations.items()}
        self.frames = steps.Frames(
            *steps.flat_fields(fields),
            noise=np.zeros_like(rows_of(rollouts.actions)),
            actions=rows_of(rollouts.actions),
            log_probs=rows_of(rollouts.log_probs),
            values=rows_of(rollouts.values),
            advantages=rows_of(rollouts.advantages),
            returns=rows_of(rollouts.returns),
            rows=np.arange(rollouts.values.numel()).reshape(rollouts.values.shape),
        )
        self.states, self.starts = rows_of(rollouts.states), rows_of(rollouts.starts)
        self.final_values = rows_of(rollouts.final_values)
        self.workspace = lru_cache(maxsize=8)(partial(Workspace, agent, self.flat, self.frames))
        count = rollouts.num_envs
        self.stepwise = Workspace(agent, self.flat, self.frames, count, count)

    def forward(self, tower: Tower, rows: np.ndarray, sequences: int) -> np.ndarray:
        states, starts = self.states[rows[:sequences]], self.starts[rows]
        return tower.forward(self.frames.vector, self.frames.one_hot, rows, states, starts)

    def step_with_memory(self, rows: np.ndarray) -> np.ndarray:
        """Store one step's values and the states after it, and return the actor's outputs."""
        space = self.stepwise
        self.frames.values[rows] = self.forward(space.critic, rows, len(rows))[:, 0]
        outputs = self.forward(space.actor, rows, len(rows))
        self.states[rows + len(rows)] = space.last_state()
        return outputs


class Workspace:
    """Both networks' arrays for batches of one shape."""

    def __init__(
        self, agent: Agent, flat: FlatParameters, frames: steps.Frames, batch: int, sequences: int
    ) -> None:
        self.actor = Tower(agent, "actor", flat, batch, sequences)
        self.critic = Tower(agent, "critic", flat, batch, sequences)
        self.heads = steps.Heads(
            np.array(agent.layout.actions.categories, np.int64),
            flat.part(flat.weights, agent.log_std),
            flat.part(flat.gradient, agent.log_std),
            probs=aligned(batch, agent.layout.actions.logits),
            log_probs=aligned(batch),
        )
        self.acting = frames, self.heads, self.actor.encoding, self.actor.network
        self.board = Board.for_batch(batch)
        self._fixed = *self.acting, self.critic.encoding, self.critic.network, self.board

    @cached_property
    def learn(self) -> Callable[[np.ndarray, steps.Options], steps.Statistics]:
        return bind(steps.learn, self._fixed, np.arange(1), _NO_OPTIONS)

    @cached_property
    def serve(self) -> Callable[[], object]:
        return partial(self.learn, np.arange(0), _NO_OPTIONS)

    @cached_property
    def compute_values(self) -> Callable[[], None]:
        return bind(steps.compute_values, self._fixed)

    @cached_property
    def _renew(self) -> Callable[[], None]:
        return bind(steps.renew, self._fixed)

    def refresh(self) -> None:
        """Renew the transposed weights, which all workspaces share."""
        self._renew()
        for memory in filter(None, (self.actor.memory, self.critic.memory)):
            memory.refresh()

    def last_state(self) -> np.ndarray:
        assert self.actor.memory and self.critic.memory
        return np.concatenate([*self.actor.memory.last_state, *self.critic.memory.last_state], 1)
