"""The PyTorch back end: any agent, loss, optimiser and device."""

import importlib
import inspect
import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.contract import Loss, LossSettings, Minibatch, Storage
from briskrl.spaces.observations import Fields

_ROWS_AT_ONCE = 512  # bounds the memory of a forward pass


class TorchBackend:
    """See `Backend`. On CUDA, only `act` and `statistics` wait for the device.

    Args:
        bf16: whether forward passes run under autocast.
        compiled: whether the loss goes through `torch.compile`.
        cuda_graphs: whether, on CUDA, the compiled loss and its backward pass replay as graphs.
    """

    name = "torch"
    acts_by_row = False

    def __init__(
        self,
        agent: Any,
        rollouts: Storage,
        loss: Loss,
        optimizer: torch.optim.Optimizer | None = None,
        max_grad_norm: float | None = None,
        bf16: bool = False,
        compiled: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self._agent, self._rollouts, self._optimizer = agent, rollouts, optimizer
        self.threads = torch.get_num_threads()
        if optimizer:  # its first step would import this, for 2 seconds of the run's clock
            importlib.import_module("torch._dynamo")
        self._has_graphs = cuda_graphs and rollouts.device.type == "cuda"
        mode = "reduce-overhead" if self._has_graphs else None
        self._loss: Any = torch.compile(loss, mode=mode) if compiled or self._has_graphs else loss
        self._max_grad_norm = max_grad_norm or math.inf
        self._device = rollouts.device
        self._autocast = (
            torch.autocast(self._device.type, torch.bfloat16) if bf16 else nullcontext()
        )
        trained = (
            [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []
        )
        self._parameters = list(dict.fromkeys([*agent.parameters(), *trained]))
        sizes = [parameter.numel() for parameter in self._parameters]
        self.gradient = torch.zeros(sum(sizes), device=self._device)
        self._gradients = self.gradient.split(sizes)
        self._history: list[dict[str, Tensor]] = []
        self._norms: list[Tensor] = []
        # Where the critic shares no work with the actor, acting runs the actor alone, and the
        # values and log probabilities are computed afterwards in large batches.
        shares_work = rollouts.states.shape[-1] or any(True for _ in agent.encoder.parameters())
        self._is_lean = (
            not shares_work and "with_values" in inspect.signature(agent.forward).parameters
        )
        is_cuda = self._device.type == "cuda"
        self._pinned = torch.zeros(rollouts.actions.shape[1:], pin_memory=True) if is_cuda else None

    def begin(self, noise: np.ndarray) -> None:
        self._noise = self._to_device(noise)
        self._agent.eval()

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)

    def _forward(self, steps: int | slice, envs: slice | None = None, **options: bool) -> Any:
        rollouts = self._rollouts
        tensors = [*rollouts.observations.values(), rollouts.states, rollouts.starts]
        if isinstance(steps, slice):
            *fields, states, starts = (tensor[steps].flatten(0, 1) for tensor in tensors)
        else:
            where = steps if envs is None else (steps, envs)
            *fields, states, starts = (tensor[where] for tensor in tensors)
        with self._autocast:
            return self._agent(
                dict(zip(rollouts.observations, fields, strict=True)), states, starts, **options
            )

    def act(self, step: int, envs: slice | None = None) -> np.ndarray | None:
        rollouts = self._rollouts
        now, after = (step, step + 1) if envs is None else ((step, envs), (step + 1, envs))
        with torch.inference_mode() if self._is_lean else torch.no_grad():
            if self._is_lean:
                policy = self._forward(step, envs, with_values=False).policy
            else:
                policy, rollouts.values[now], rollouts.states[after] = self._forward(step, envs)
            actions = rollouts.actions[now] = policy.sample(self._noise[now])
            if not self._is_lean:
                rollouts.log_probs[now] = policy.log_prob(actions)
            if self._pinned is not None:
                actions = self._pinned[: len(actions)].copy_(actions)
        # NaN logits still give a choice that the space contains. The update finds those.
        result: np.ndarray = actions.numpy()
        return (
            None if rollouts.layout.actions.continuous and not np.isfinite(result).all() else result
        )

    @torch.no_grad()
    def revisit(self) -> None:
        rollouts = self._rollouts
        self._agent.eval()
        for step in range(0 if self._is_lean else rollouts.steps):  # else `evaluate` does it all
            policy, rollouts.values[step], rollouts.states[step + 1] = self._forward(step)
            rollouts.log_probs[step] = policy.log_prob(rollouts.actions[step])

    @torch.no_grad()
    def evaluate(self, finals: Fields, rows: np.ndarray) -> None:
        rollouts = self._rollouts
        stride = max(1, _ROWS_AT_ONCE // rollouts.num_envs)
        for first in range(0, rollouts.steps if self._is_lean else 0, stride):
            steps = slice(first, min(first + stride, rollouts.steps))
            policy, values, _ = self._forward(steps)
            rollouts.values[steps] = values.view(-1, rollouts.num_envs)
            log_probs = policy.log_prob(rollouts.actions[steps].flatten(0, 1))
            rollouts.log_probs[steps] = log_probs.view(-1, rollouts.num_envs)
        rollouts.values[-1] = self._forward(rollouts.steps).values
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            piece = slice(first, first + _ROWS_AT_ONCE)
            chosen = self._to_device(rows[piece])
            observations = {name: self._to_device(field[piece]) for name, field in finals.items()}
            # The state after the episode's last step. Its reset is applied only by `starts`.
            states = rollouts.states[1:].flatten(0, 1)[chosen]
            with self._autocast:
                output = self._agent(
                    observations, states, torch.zeros_like(chosen, dtype=torch.bool)
                )
            rollouts.final_values.view(-1)[chosen] = output.values

    def gradients(self, minibatch: Minibatch, settings: LossSettings) -> Tensor:
        if not self._history:
            self._start_update()
        rows, sequences, real, moments = minibatch
        batch = self._rollouts.batch(
            self._to_device(rows), sequences, None if real is None else self._to_device(real)
        )._replace(moments=moments)
        if self._has_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self._autocast:
            loss, statistics = self._loss(self._agent, batch, settings)
        self.gradient.zero_()
        loss.backward()
        self._last_loss = loss.detach()
        # A graph's next replay overwrites its outputs.
        keep = (lambda value: value.detach().clone()) if self._has_graphs else Tensor.detach
        self._history.append({name: keep(value) for name, value in statistics.items()})
        return self._history[-1]["approx_kl"]

    def _start_update(self) -> None:
        self._agent.train()
        # Views of one tensor, so that zeroing, clipping and averaging are one operation each.
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            view = gradient.as_strided(parameter.shape, parameter.stride())
            parameter.grad = view if parameter.requires_grad else None

    def apply(self) -> None:
        assert self._optimizer is not None
        norm = torch.linalg.vector_norm(self.gradient) + 0 * self._last_loss
        self._norms.append(norm)
        if self._device.type == "cpu":
            if not math.isfinite(size := norm.item()):
                return
            if size + 1e-6 > self._max_grad_norm:
                self.gradient *= self._max_grad_norm / (size + 1e-6)
        else:  # to ask would be to wait for the device: a gradient that is not finite becomes 0
            self.gradient *= (self._max_grad_norm / (norm + 1e-6)).clamp(max=1)
            self.gradient.masked_fill_(~norm.isfinite(), 0)
        self._optimizer.step()

    def statistics(self) -> dict[str, float]:
        series = {
            name: [each[name] for each in self._history] for name in next(iter(self._history), ())
        }
        if self._norms:
            series["grad_norm"] = self._norms
        self._history, self._norms = [], []
        self._agent.eval()
        means = [torch.stack(values).double().mean() for values in series.values()]
        return dict(zip(series, torch.stack(means).tolist() if means else [], strict=True))
