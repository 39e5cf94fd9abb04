"""An agent's forward pass outside training: for evaluation, and for a loaded policy."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from briskrl.acting import Acting
from briskrl.agents import Agent, noise_layout_of
from briskrl.backends.checks import Checks, History
from briskrl.backends.engine import BackendOptions, Engine
from briskrl.backends.inference import greedy, sampling
from briskrl.definitions import is_library
from briskrl.interfaces import Actor
from briskrl.rollouts import RolloutStorage

if TYPE_CHECKING:
    from briskrl.backends.tape.taped import Taped

Arrays = dict[str, np.ndarray]
Function = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class StockTape:
    """Plays a tape on arrays that the caller fills. It reads the weights as they are at each call.

    A network with code of the user's is left to PyTorch. Anything may run between two calls, and a
    check that found a change too late could not take back the actions that were returned.

    Args:
        inputs: each is a whole batch.
    """

    def __init__(self, agent: Agent, forward: Function, inputs: Arrays) -> None:
        rows = {name: each[None] for name, each in inputs.items()}
        self._tape = _record(agent, forward, rows) if _may_be_recorded(agent) else None

    def __call__(self) -> Arrays | None:
        """Return the results, which the next call overwrites; or None, if PyTorch must do it."""
        if (tape := self._tape) is None:
            return None
        if not (tape.recording.guards.hold() and tape.recording.has_same_numbers()):
            tape.prepare()
        if tape.recording.has_users_code:
            self._tape = None
            return None
        tape.history.count(1)
        return None if tape.play(0) else {name: each[0] for name, each in tape.results.items()}


def _may_be_recorded(agent: Agent) -> bool:
    is_stock = all(is_library(type(each)) for each in agent.modules())
    return is_stock and Engine(agent, None, BackendOptions()).uses_tape


def _record(agent: Agent, forward: Function, rows: Arrays, **options: Any) -> "Taped":
    from briskrl.backends.tape.recording import Step  # only now is LLVM loaded
    from briskrl.backends.tape.taped import Taped

    return Taped(Step(torch.no_grad()(forward), agent), rows, History("the policy"), **options)


class TapeDecisions:
    """`Acting.act` on the tape. Keep it from one evaluation to the next, as it keeps its tapes."""

    def __init__(self, agent: Agent) -> None:
        self._acting = Acting(agent)
        self._tapes: dict[tuple[int, bool], tuple[Arrays, StockTape]] = {}

    def __call__(
        self, observations: Arrays, state: np.ndarray, starts: np.ndarray, noise: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        given = observations | {"states": state, "starts": starts}
        if noise is not None:
            given["noise"] = noise
        if (key := (len(starts), noise is None)) not in self._tapes:
            inputs = {name: each.copy() for name, each in given.items()}
            forward = partial(greedy if noise is None else sampling, self._acting)
            self._tapes[key] = inputs, StockTape(self._acting.agent, forward, inputs)
        inputs, tape = self._tapes[key]
        for name, each in given.items():
            inputs[name][:] = each
        if results := tape():
            return results["actions"].copy(), results["next_states"].copy()
        return self._acting.act(observations, state, starts, noise)


@runtime_checkable
class TapedActor(Actor, Protocol):
    """An actor beside whose tape a simulator's can be played."""

    tape: "Taped"
    checks: Checks

    @property
    def only_plays(self) -> bool:
        """Whether in this rollout `act` does nothing else, for a step that the tape accepts."""


class StockActor:
    """A `TapedActor` for evaluation.

    Attributes:
        noise: for each step of the next rollout, unless it is deterministic. The caller fills it.
    """

    tape: "Taped"
    only_plays = True

    def __init__(self, agent: Agent, rollouts: RolloutStorage, deterministic: bool) -> None:
        self._acting, self._rollouts, self.checks = Acting(agent), rollouts, Checks()
        width = noise_layout_of(agent).width
        self.noise = np.zeros((rollouts.steps, rollouts.num_envs, width), np.float32)
        self._fields = {name: each.numpy() for name, each in rollouts.observations.items()}
        for name, example in rollouts.layout.example().items():
            self._fields[name][0] = example
        self._states, self._starts = rollouts.states.numpy(), rollouts.starts.numpy()
        self._actions, self._is_deterministic = rollouts.actions.numpy(), deterministic
        self._is_usable = _may_be_recorded(agent)
        if self._is_usable:
            rows = self._fields | {"states": self._states, "starts": self._starts}
            rows |= {} if deterministic else {"noise": self.noise}
            forward = partial(greedy if deterministic else sampling, self._acting)
            results = {"actions": self._actions, "next_states": self._states[1:]}
            self.tape = _record(agent, forward, rows, results=results, hoists=True)

    def begin_pass(self) -> bool:
        """Return whether it can be used."""
        if self._is_usable:
            self.tape.prepare()
            self._is_usable = not (self.tape.obstacle or self.tape.recording.has_users_code)
            self.checks.frames += 10**9  # so that the simulator is due for a check
        return self._is_usable

    def begin(self, noise: np.ndarray) -> None:
        self.tape.history.count(self._rollouts.steps)

    def act(self, step: int, envs: slice | None = None) -> np.ndarray | None:
        if self.tape.play(step):
            seen = {name: each[step] for name, each in self._fields.items()}
            given = self._states[step], self._starts[step]
            noise = None if self._is_deterministic else self.noise[step]
            self._actions[step], self._states[step + 1] = self._acting.act(seen, *given, noise)
        actions: np.ndarray = self._actions[step]
        return actions
