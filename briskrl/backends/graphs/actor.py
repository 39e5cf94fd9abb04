"""Act by a CUDA graph."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent, noise_layout_of
from briskrl.backends.checks import Checks
from briskrl.backends.graphs.graphed import Graphed
from briskrl.backends.modes import pretending
from briskrl.backends.tape.recording import Step, Tensors
from briskrl.backends.tape_actor import FIELD, act_once, is_input
from briskrl.backends.torch_actor import TorchActor
from briskrl.rollouts import RolloutStorage


@torch.no_grad()
def _act(agent: Agent, wanted: list[str], stored: Tensors, bf16: bool, inputs: Tensors) -> Tensors:
    """The step's number is a tensor, so that one graph serves them all."""
    step = inputs["step"]
    given = {name: x.index_select(0, step)[0] for name, x in stored.items() if is_input(name)}
    for name, result in act_once(agent, wanted, given, bf16).items():
        if result.numel():
            stored[name].index_copy_(0, step, result[None].float())
    return {}


class GraphedActor(TorchActor):
    """One replay acts for all environments. PyTorch acts for a subset of them."""

    def __init__(
        self,
        agent: Agent,
        rollouts: RolloutStorage,
        bf16: bool,
        defers_critic: bool,
        checks: Checks,
    ) -> None:
        super().__init__(agent, rollouts, bf16, defers_critic)
        for name, example in rollouts.layout.example().items():
            rollouts.observations[name][0] = torch.from_numpy(example)
        width = noise_layout_of(agent).width
        self._fixed_noise = rollouts.rewards.new_zeros(rollouts.steps, rollouts.num_envs, width)
        names = "states", "starts", "actions", "log_probs", "values"
        stored = {name: getattr(rollouts, name) for name in names}
        stored |= {"noise": self._fixed_noise, "next_states": rollouts.states[1:]}
        stored |= {FIELD + name: field for name, field in rollouts.observations.items()}
        self._step = torch.zeros(1, dtype=torch.int64, device=rollouts.device)
        wanted = [] if self._defers_log_probs else ["log_probs"]
        if not defers_critic:
            wanted += ["values", "next_states"]
        act = partial(_act, agent, wanted, stored, bf16)
        with pretending(agent, is_training=False):
            self.graph = Graphed(Step(act, agent), {"step": self._step}, checks.history("acting"))
        self._checks = checks

    def begin(self, noise: np.ndarray | Tensor) -> None:
        super().begin(noise)
        self._fixed_noise.copy_(self._noise)
        self.graph.prepare()
        self.graph.history.count(self._rollouts.steps)

    def store_actions(self, step: int, envs: slice | None = None) -> None:
        self._step.fill_(step)
        if step and self._checks.envs_may_interfere(self.graph.history):
            self._checks.expect_changes()
            self.graph.prepare()
        if envs is not None or self.graph.play() is None:
            super().store_actions(step, envs)
            self._checks.expect_changes()
