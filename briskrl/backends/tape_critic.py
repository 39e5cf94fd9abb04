"""Compute values on the tape. If it declines any of them, PyTorch computes them all."""

import math
from functools import partial

import numpy as np
import torch

from briskrl.agents import Agent
from briskrl.backends.checks import Checks
from briskrl.backends.contract import FinalObservations
from briskrl.backends.modes import Modes
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.recording import Step, Tensors
from briskrl.backends.tape.taped import RowWise
from briskrl.backends.tape_actor import FIELD, TapeActor, arrays_of, observations_in
from briskrl.backends.torch_actor import TorchCritic, can_defer_critic
from briskrl.rollouts import RolloutStorage, numpy_if_cpu

_ROWS_AT_ONCE = 128  # when going over a rollout: the layers then stay in the cache


@torch.no_grad()
def _appraise(agent: Agent, inputs: Tensors) -> Tensors:
    policy, values, state = agent(observations_in(inputs), inputs["states"], inputs["starts"])
    if "actions" not in inputs:
        return {"values": values}
    return {"values": values, "log_probs": policy.log_prob(inputs["actions"]), "next_states": state}


class TapeCritic:
    """See `Critic`."""

    def __init__(
        self,
        agent: Agent,
        rollouts: RolloutStorage,
        actor: TapeActor,
        in_pytorch: TorchCritic,
        helpers: Helpers,
        checks: Checks,
    ) -> None:
        self._agent, self._rollouts, self._helpers, self._checks = agent, rollouts, helpers, checks
        self._actor, self._in_pytorch, self._defers = actor, in_pytorch, can_defer_critic(agent)
        self._modes = Modes(agent, checks)
        arrays = arrays_of(rollouts, np.zeros((0, 0)))
        self._rows = {
            k: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for k, x in arrays.items()
        }
        self._final_values = rollouts.final_values.numpy().reshape(-1)
        self._inputs = [*(name for name in arrays if name.startswith(FIELD)), "states", "starts"]
        self._tapes: dict[tuple[int, bool], RowWise] = {}
        self._latest: RowWise  # final observations go through the one that gave the values
        self._has_recomputed: bool | None = None  # False if PyTorch has

    def _tape_for(self, names: list[str], count: int) -> RowWise:
        """Return one for so many rows, having seen on the rollout's first that it may be used."""
        key, example = (count, "actions" in names), {k: self._rows[k][:count] for k in names}
        if tape := self._tapes.get(key):
            tape.prepare()
        else:
            step = Step(partial(_appraise, self._agent), self._agent)
            inputs = {name: np.array(array)[None] for name, array in example.items()}
            history = self._checks.history("the critic")
            tape = self._tapes[key] = RowWise(step, inputs, history, helpers=self._helpers)
        if tape.is_probe_due and tape.recording.has_users_code:
            tape.load(example)
            tape.probe()
        return tape

    def _go_over(self, first: int, end: int, names: list[str]) -> bool:
        """Store the results for these steps. Without memory, several are taken at a time."""
        count, rows = self._rollouts.num_envs, self._rows
        most = 1 if rows["states"].size else max(1, _ROWS_AT_ONCE // count)
        length = math.ceil((end - first) / math.ceil((end - first) / most))
        tape = self._tape_for(names, length * count)
        self._latest = tape
        copied = [(tape.inputs[name], rows[name]) for name in names if rows[name].size]
        for step in range(first, end, length):
            start = min(step, end - length) * count  # the last piece may overlap
            piece = slice(start, start + length * count)
            for target, source in copied:
                target[0] = source[piece]
            tape.history.count(1)
            if tape.play(0):
                return False
            for name, result in tape.results.items():
                rows[name][piece] = result[0]
        return True

    def recompute(self) -> None:
        self._modes.set(False)
        self._has_recomputed = self._go_over(0, self._rollouts.steps, [*self._inputs, "actions"])
        if not self._has_recomputed:
            self._in_pytorch.recompute()
            self._checks.expect_changes()

    def compute_values(self, finals: FinalObservations, rows: np.ndarray) -> None:
        has_recomputed, self._has_recomputed = self._has_recomputed, None
        steps, is_complete = self._rollouts.steps, has_recomputed or not self._defers
        if (
            has_recomputed is False
            or (self._actor.has_acted_in_pytorch and not is_complete)
            or not self._go_over(steps if is_complete else 0, steps + 1, self._inputs)
            or not self._compute_finals(finals, rows)
        ):
            self._in_pytorch.compute_values(finals, rows)
            self._checks.expect_changes()

    def _compute_finals(self, finals: FinalObservations, rows: np.ndarray) -> bool:
        if not len(rows):
            return True
        inputs = {FIELD + name: numpy_if_cpu(field) for name, field in finals.items()}
        # The state after the episode's last step. Its reset is applied only by `starts`.
        inputs |= {"states": self._rows["next_states"][rows], "starts": np.zeros(len(rows), bool)}
        tape = self._latest
        count = tape.inputs["starts"].shape[1]
        for first in range(0, len(rows), count):
            piece = first + np.arange(count) % min(count, len(rows) - first)  # repeated to fill it
            tape.load({name: array[piece] for name, array in inputs.items()})
            tape.history.count(1)
            if tape.play(0):
                return False
            self._final_values[rows[piece]] = tape.results["values"][0]
        return True
