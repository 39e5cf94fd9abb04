"""The fused back end."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from briskrl.backends.contract import LossSettings, Minibatch, Storage
from briskrl.backends.fused import heads, loss
from briskrl.backends.fused.flat import FlatParameters, aligned
from briskrl.backends.fused.optimizers import FusedOptimizer, norm, optimizer_obstacle
from briskrl.backends.fused.support import agent_obstacle
from briskrl.backends.fused.tower import Tower
from briskrl.errors import UserError
from briskrl.spaces.observations import Fields

_TILE = 256  # rows per pass when evaluating a rollout: the layers then stay in the cache


class FusedBackend:
    """See `Backend`. Its arrays are views of the storage's tensors, with one row per frame."""

    name = "fused"

    def __init__(
        self,
        agent: Any,
        rollouts: Storage,
        optimizer: torch.optim.Optimizer | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._agent, self._torch_optimizer = agent, optimizer
        self._max_grad_norm = max_grad_norm or math.inf
        self._flat = flat = FlatParameters(agent)
        self._optimizer = FusedOptimizer(optimizer, flat) if optimizer else None
        self.gradient = torch.from_numpy(flat.gradient)
        self._categories = np.array(agent.layout.actions.categories, np.int64)
        self._log_std = flat.part(flat.weights, agent.log_std)
        self._workspace = lru_cache(maxsize=8)(partial(_Workspace, agent, flat))
        self._history: list[tuple[float, ...]] = []
        self._norms: list[float] = []

        def rows_of(tensor: torch.Tensor) -> np.ndarray:
            return tensor.flatten(0, 1).numpy()

        fields = {name: rows_of(field) for name, field in rollouts.observations.items()}
        self._vector, self._index = _vector_and_index(fields)
        self._masks = fields.get("mask", np.zeros((0, 0), bool))
        self._states, self._starts = rows_of(rollouts.states), rows_of(rollouts.starts)
        self._actions, self._log_probs = rows_of(rollouts.actions), rows_of(rollouts.log_probs)
        self._values, self._final_values = rows_of(rollouts.values), rows_of(rollouts.final_values)
        self._loss_arguments: Any = (
            *(self._categories, self._log_std, flat.part(flat.gradient, agent.log_std)),
            *(self._masks, self._actions, self._log_probs, self._values),
            *(rows_of(rollouts.advantages), rows_of(rollouts.returns)),
        )
        self._noise = np.zeros_like(self._actions)
        self._step_actions = list(rollouts.actions.numpy())
        self._all_rows = np.arange(len(self._values))
        self._step_rows = list(self._all_rows.reshape(-1, rollouts.num_envs))

        self._recurrent = bool(agent.state_size)
        self._acting = space = _Workspace(agent, flat, rollouts.num_envs, rollouts.num_envs)
        actor = space.actor
        self._act_arguments: Any = (
            *(self._noise, self._actions, self._vector, self._index, self._masks),
            *(*actor.encoding, *actor.network, self._categories, self._log_std),
            *(actor.features, actor.hidden, actor.outputs, space.probs),
        )
        if self._optimizer:
            self._optimizer.warm_up()

    def begin(self, noise: np.ndarray) -> None:
        self._noise[:] = noise.reshape(self._noise.shape)
        self._follow_changes()
        self._acting.refresh()

    def _follow_changes(self) -> None:
        """A callback may have changed the agent or the optimiser. That is never ignored."""
        obstacle = agent_obstacle(self._agent)
        if self._optimizer and self._torch_optimizer:
            obstacle = obstacle or optimizer_obstacle(self._torch_optimizer, self._agent)
        if obstacle:
            raise UserError(f"Since the start of the run, {obstacle}. That needs backend=torch.")
        self._flat.adopt()
        if self._optimizer:
            self._optimizer.adopt()

    def act(self, step: int) -> np.ndarray | None:
        rows = self._step_rows[step]
        if self._recurrent:
            is_finite = self._act_with_memory(rows)
        else:
            is_finite = heads.act(rows, *self._act_arguments)
        return self._step_actions[step] if is_finite else None

    def _act_with_memory(self, rows: np.ndarray) -> bool:
        space, following = self._acting, rows + len(rows)
        outputs = self._forward(space.actor, rows, self._states[rows])
        self._values[rows] = self._forward(space.critic, rows, self._states[rows])[:, 0]
        self._states[following] = space.last_state()
        is_finite = heads.sample_actions(
            outputs,
            self._categories,
            self._log_std,
            self._masks,
            rows,
            self._noise,
            space.probs,
            self._actions,
        )
        self._log_probs[rows] = self._log_probs_of(outputs, rows, space.log_probs)
        return is_finite

    def _forward(
        self, tower: Tower, rows: np.ndarray, states: np.ndarray | None = None
    ) -> np.ndarray:
        tower.encode(self._vector, self._index, rows)
        if states is not None:
            tower.remember(states, self._starts[rows])
        return tower.forward()

    def _log_probs_of(
        self, outputs: np.ndarray, rows: np.ndarray, target: np.ndarray
    ) -> np.ndarray:
        heads.log_probabilities(
            outputs, self._categories, self._log_std, rows, self._actions, target
        )
        return target[: len(rows)]

    def evaluate(self, finals: Fields, rows: np.ndarray) -> None:
        if self._recurrent:
            last = self._step_rows[-1]
            self._values[last] = self._forward(self._acting.critic, last, self._states[last])[:, 0]
        else:
            self._evaluate_rollout()
        vector, index = _vector_and_index(finals)
        for piece in _tiles(np.arange(len(rows))):
            space = self._workspace(_TILE, _TILE)
            space.critic.encode(vector, index, piece)
            if self._recurrent:
                space.refresh()
                states = self._states[np.resize(rows[piece], _TILE) + len(self._step_rows[0])]
                space.critic.remember(states, np.zeros(_TILE, bool))
            self._final_values[rows[piece]] = space.critic.forward()[: len(piece), 0]

    def _evaluate_rollout(self) -> None:
        """Without memory, values and log probabilities can wait for large, cheap batches."""
        space = self._workspace(_TILE, _TILE)
        for rows in _tiles(self._all_rows):
            self._values[rows] = self._forward(space.critic, rows)[: len(rows), 0]
        for rows in _tiles(self._all_rows[: len(self._actions)]):
            outputs = self._forward(space.actor, rows)
            heads.log_softmax(outputs, self._categories, self._masks, rows, space.probs)
            self._log_probs[rows] = self._log_probs_of(outputs, rows, space.log_probs)

    def gradients(self, minibatch: Minibatch, settings: LossSettings) -> float:
        if not self._history:
            self._follow_changes()
        rows, sequences, real = minibatch
        space, states = self._workspace(len(rows), sequences), None
        if sequences:
            space.refresh()
            states = self._states[rows[:sequences]]
        outputs = self._forward(space.actor, rows, states)
        values = self._forward(space.critic, rows, states)
        scored: Any = (
            (outputs, values, rows) if real is None else (outputs[real], values[real], rows[real])
        )
        limit = settings.value_limit
        options = (
            bool(settings.normalize_advantage),
            float(settings.clip_param),
            math.inf if limit is None else float(limit),
            float(settings.value_loss_coef),
            float(settings.entropy_coef),
        )
        arguments: Any = (*scored, space.probs, space.log_probs, *self._loss_arguments, *options)
        statistics = loss.differentiate(*arguments)
        if real is not None:
            outputs[:], values[:] = 0, 0
            outputs[real], values[real] = scored[:2]
        space.actor.backward()
        space.critic.backward()
        self._history.append(statistics)
        return statistics[3]

    def apply(self) -> None:
        assert self._optimizer is not None
        size = norm(self._flat.gradient)
        self._norms.append(size)
        if math.isfinite(size + sum(self._history[-1])):
            self._optimizer.step(min(1.0, self._max_grad_norm / (size + 1e-6)))

    def statistics(self) -> dict[str, float]:
        series = dict(zip(loss.STATISTICS, zip(*self._history, strict=True), strict=False))
        if self._norms:
            series["grad_norm"] = tuple(self._norms)
        self._history, self._norms = [], []
        return {name: sum(values) / len(values) for name, values in series.items()}


class _Workspace:
    """Both networks' arrays for batches of one shape."""

    def __init__(self, agent: Any, flat: FlatParameters, batch: int, sequences: int) -> None:
        self.actor = Tower(agent, "actor", flat, batch, sequences)
        self.critic = Tower(agent, "critic", flat, batch, sequences)
        self.probs = aligned(batch, agent.layout.actions.logits)
        self.log_probs = aligned(batch)
        self._memories = [tower.memory for tower in (self.actor, self.critic) if tower.memory]

    def refresh(self) -> None:
        for memory in self._memories:
            memory.refresh()

    def last_state(self) -> np.ndarray:
        return np.concatenate([memory.last_state() for memory in self._memories], axis=1)


def _tiles(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[first : first + _TILE] for first in range(0, len(rows), _TILE)]


def _vector_and_index(fields: Fields) -> tuple[np.ndarray, np.ndarray]:
    """Return the two fields, with an empty one for any that is absent, so one kernel serves all."""
    return (
        fields.get("vector", np.zeros((0, 0), np.float32)),
        fields.get("index", np.zeros((0, 0), np.int32)),
    )
