"""An agent's forward pass outside training: for evaluation, and for a loaded policy."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from briskrl.acting import Acting
from briskrl.agents import Agent
from briskrl.backends.checks import History
from briskrl.backends.engine import BackendOptions, Engine
from briskrl.backends.inference import greedy, sampling
from briskrl.definitions import is_library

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
        is_stock = all(is_library(type(each)) for each in agent.modules())
        uses_tape = is_stock and Engine(agent, None, BackendOptions()).uses_tape
        self._tape = _record(agent, forward, inputs) if uses_tape else None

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


def _record(agent: Agent, forward: Function, inputs: Arrays) -> "Taped":
    from briskrl.backends.tape.recording import Step  # only now is LLVM loaded
    from briskrl.backends.tape.taped import Taped

    rows = {name: each[None] for name, each in inputs.items()}
    return Taped(Step(torch.no_grad()(forward), agent), rows, History("the policy"))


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
