"""The fused back end."""

import math
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch

from briskrl.backends.contract import LossSettings, Minibatch, Storage
from briskrl.backends.fused import steps
from briskrl.backends.fused.flat import FlatParameters
from briskrl.backends.fused.helper_thread import Board, HelperThread
from briskrl.backends.fused.linear import SMALL
from briskrl.backends.fused.loss import STATISTICS
from briskrl.backends.fused.optimizers import FusedOptimizer, norm
from briskrl.backends.fused.pointers import aligned, bind
from briskrl.backends.fused.portable import PortableActor
from briskrl.backends.fused.support import Watchdog
from briskrl.backends.fused.tower import Tower
from briskrl.spaces.observations import Fields

_TILE = 64  # rows per pass when evaluating a rollout: the layers then stay in the cache
_NO_OPTIONS = steps.Options(*[0.0] * 6)


class FusedBackend:
    """See `Backend`. Its arrays are views of the storage's tensors, with one row per frame.

    Args:
        wants_helper: whether a second thread is to take the critic's share of an update.
    """

    name = "fused"

    def __init__(
        self,
        agent: Any,
        rollouts: Storage,
        optimizer: torch.optim.Optimizer | None = None,
        max_grad_norm: float | None = None,
        wants_helper: bool = False,
    ) -> None:
        self._max_grad_norm = max_grad_norm or math.inf
        self._flat = flat = FlatParameters(agent)
        self._optimizer = FusedOptimizer(optimizer, flat) if optimizer else None
        self._watchdog = Watchdog(agent, optimizer)
        self.gradient = torch.from_numpy(flat.gradient)
        self._history: list[tuple[float, ...]] = []
        self._norms: list[float] = []

        def rows_of(tensor: torch.Tensor) -> np.ndarray:
            return tensor.flatten(0, 1).numpy()

        fields = {name: rows_of(field) for name, field in rollouts.observations.items()}
        self._frames = frames = steps.Frames(
            *steps.flat_fields(fields),
            noise=np.zeros_like(rows_of(rollouts.actions)),
            rows=np.arange(rollouts.values.numel()).reshape(rollouts.values.shape),
            **{
                name: rows_of(getattr(rollouts, name))
                for name in ("actions", "log_probs", "values", "advantages", "returns")
            },
        )
        self._states, self._starts = rows_of(rollouts.states), rows_of(rollouts.starts)
        self._final_values = rows_of(rollouts.final_values)
        self._step_actions = list(rollouts.actions.numpy())
        self.workspace = lru_cache(maxsize=8)(partial(Workspace, agent, flat, frames))
        self._acting = space = Workspace(agent, flat, frames, rollouts.num_envs, rollouts.num_envs)
        self._recurrent = bool(agent.state_size)
        self._act = self._act_with_memory if self._recurrent else bind(steps.act, space.acting, 0)
        layers = space.actor.network.layers
        self.acts_by_row = not self._recurrent and (layers[:, 2] * layers[:, 3]).max() <= SMALL
        is_separable = not (self._recurrent or agent.trunk)
        self._helper = HelperThread() if wants_helper and is_separable else None
        self.threads = 2 if self._helper else torch.get_num_threads()
        if self._optimizer:
            self._optimizer.warm_up()

    def begin(self, noise: np.ndarray) -> None:
        self._frames.noise[:] = noise.reshape(self._frames.noise.shape)
        self._flat.adopt()
        self._acting.refresh()

    def _follow_changes(self) -> None:
        """A callback may have changed the agent or the optimiser. That is never ignored."""
        self._watchdog.check()
        self._flat.adopt()
        if self._optimizer:
            self._optimizer.adopt()

    def act(self, step: int) -> np.ndarray | None:
        return self._step_actions[step] if self._act(step) else None

    def portable_actor(self, batch: int) -> PortableActor:
        space = self.workspace(batch, batch)
        return PortableActor(space.heads, space.actor.encoding, space.actor.network)

    def _act_with_memory(self, step: int) -> bool:
        rows = self._frames.rows[step]
        return steps.draw(self._frames, self._acting.heads, self._remember(rows), rows)

    def _remember(self, rows: np.ndarray) -> np.ndarray:
        """Store one step's values and the states after it, and return the actor's outputs."""
        space = self._acting
        self._frames.values[rows] = self._forward(space.critic, rows, len(rows))[:, 0]
        outputs = self._forward(space.actor, rows, len(rows))
        self._states[rows + len(rows)] = space.last_state()
        return outputs

    def _forward(self, tower: Tower, rows: np.ndarray, sequences: int) -> np.ndarray:
        memory = self._states[rows[:sequences]], self._starts[rows]
        return tower.forward(self._frames.vector, self._frames.one_hot, rows, *memory)

    def revisit(self) -> None:
        self._flat.adopt()
        frames = self._frames
        space = self._acting if self._recurrent else self.workspace(_TILE, _TILE)
        space.refresh()
        for rows in frames.rows[:-1] if self._recurrent else _tiles(frames.rows[:-1].ravel()):
            is_stepwise = self._recurrent
            outputs = self._remember(rows) if is_stepwise else self._forward(space.actor, rows, 0)
            steps.rescore(frames, space.heads, outputs, rows)

    def evaluate(self, finals: Fields, rows: np.ndarray) -> None:
        frames, space = self._frames, self.workspace(_TILE, _TILE)
        if self._recurrent:
            last = frames.rows[-1]
            frames.values[last] = self._forward(self._acting.critic, last, len(last))[:, 0]
        else:  # without memory, values can wait for large, cheap batches
            space.compute_values()
        for piece in _tiles(np.arange(len(rows))):
            # The state after the episode's last step. Its reset is applied only by `starts`.
            states = self._states[np.resize(rows[piece], _TILE) + frames.rows.shape[1]]
            values = space.critic.forward(
                *steps.flat_fields(finals)[:2], piece, states, np.zeros(_TILE, bool)
            )
            self._final_values[rows[piece]] = values[:, 0]

    def gradients(self, minibatch: Minibatch, settings: LossSettings) -> float:
        if not self._history:
            self._follow_changes()
        rows, sequences, real, moments = minibatch
        if not settings.normalize_advantage or len(rows if real is None else real) == 1:
            moments = 0.0, 1.0
        limit = settings.value_limit
        mean, deviation = moments or (math.nan, math.nan)
        options = steps.Options(
            mean,
            deviation,
            float(settings.clip_param),
            float(settings.entropy_coef),
            math.inf if limit is None else float(limit),
            float(settings.value_loss_coef),
        )
        space = self.workspace(len(rows), sequences)
        if sequences:
            statistics = self._learn_with_memory(space, minibatch, options)
        else:
            if self._helper:
                self._helper.attend(space.board, space.serve)
            statistics = space.learn(np.ascontiguousarray(rows, np.int64), options)
        self._history.append(statistics)
        return statistics[3]

    def _learn_with_memory(
        self, space: "Workspace", minibatch: Minibatch, options: steps.Options
    ) -> steps.Statistics:
        rows, sequences, real, _ = minibatch
        space.refresh()
        outputs = self._forward(space.actor, rows, sequences)
        values = self._forward(space.critic, rows, sequences)
        counted = slice(None) if real is None else real
        scored = outputs[counted], values[counted]
        statistics = steps.differentiate(self._frames, space.heads, *scored, rows[counted], options)
        if real is not None:
            outputs[:], values[:] = 0, 0
            outputs[real], values[real] = scored
        space.critic.backward()
        space.actor.backward()
        return statistics

    def apply(self) -> None:
        assert self._optimizer is not None
        size = norm(self._flat.gradient)
        self._norms.append(size)
        if math.isfinite(size + sum(self._history[-1])):
            self._optimizer.step(min(1.0, self._max_grad_norm / (size + 1e-6)))

    def statistics(self) -> dict[str, float]:
        if self._helper:
            self._helper.rest()
        series = dict(zip(STATISTICS, zip(*self._history, strict=True), strict=False))
        if self._norms:
            series["grad_norm"] = tuple(self._norms)
        self._history, self._norms = [], []
        return {name: sum(values) / len(values) for name, values in series.items()}


class Workspace:
    """Both networks' arrays for batches of one shape."""

    def __init__(
        self, agent: Any, flat: FlatParameters, frames: steps.Frames, batch: int, sequences: int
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
    def learn(self) -> Any:
        return bind(steps.learn, self._fixed, np.arange(1), _NO_OPTIONS)

    @cached_property
    def serve(self) -> Any:
        return partial(self.learn, np.arange(0), _NO_OPTIONS)

    @cached_property
    def compute_values(self) -> Any:
        return bind(steps.compute_values, self._fixed)

    @cached_property
    def _renew(self) -> Any:
        return bind(steps.renew, self._fixed)

    def refresh(self) -> None:
        """Renew the transposed weights, which all workspaces share."""
        self._renew()
        for memory in filter(None, (self.actor.memory, self.critic.memory)):
            memory.refresh()

    def last_state(self) -> np.ndarray:
        return np.concatenate([*self.actor.memory.last_state, *self.critic.memory.last_state], 1)


def _tiles(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[first : first + _TILE] for first in range(0, len(rows), _TILE)]
