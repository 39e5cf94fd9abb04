"""Forward passes that are not a rollout's own: an opponent's, a search's or a reward model's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from briskrl.acting import Acting
from briskrl.agents import Agent, noise_layout_of
from briskrl.backends.engine import BackendOptions, Engine
from briskrl.networks.distributions import Distribution

if TYPE_CHECKING:
    from briskrl.backends.tape.chunked import Chunked, PortableChunked
    from briskrl.backends.tape.taped import RowWise

Arrays = dict[str, np.ndarray]
# It takes an observation's fields, "states", "starts" and "noise".
Forward = Callable[[Acting, Mapping[str, Tensor]], dict[str, Tensor]]


def fields_in(agent: Agent, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A caller may leave out the layout's mask, or give one where that has none."""
    names = *agent.layout.observations.fields, "mask"
    return {name: inputs[name] for name in names if name in inputs}


def policy_of(acting: Acting, inputs: Mapping[str, Tensor]) -> tuple[Distribution, Tensor]:
    return acting.policy(fields_in(acting.agent, inputs), inputs["states"], inputs["starts"])


def sampling(acting: Acting, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    policy, state = policy_of(acting, inputs)
    return {"actions": policy.sample(inputs["noise"]), "next_states": state}


def greedy(acting: Acting, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    policy, state = policy_of(acting, inputs)
    return {"actions": policy.mode(), "next_states": state}


class Batched:
    """A function of a module, for any number of rows. Call `refresh` when it may have changed.

    Args:
        blanks: one row of each input, which stands in for any that a call leaves out.
        most_rows: of one call.
        batch: the rows that the tape takes at a time.
        name: for a message.
    """

    def __init__(
        self,
        engine: Engine,
        forward: Callable[[Mapping[str, Tensor]], dict[str, Tensor]],
        blanks: Arrays,
        most_rows: int,
        batch: int,
        name: str,
    ) -> None:
        self._engine, self._forward, self._name = engine, torch.no_grad()(forward), name
        shape = (-(-most_rows // batch), batch) if engine.uses_tape else (1, most_rows)
        self._inputs = {name: np.tile(x, (*shape, *[1] * x.ndim)) for name, x in blanks.items()}
        self._tape: RowWise | None = None
        self._chunked: Chunked | None = None

    def describe(self) -> str:
        self.refresh()
        return self._tape.where_it_runs() if self._tape else "in PyTorch"

    def refresh(self) -> None:
        self._engine.module.eval()
        if not self._engine.uses_tape:
            return
        from briskrl.backends.tape.chunked import Chunked  # a run in PyTorch need not load LLVM
        from briskrl.backends.tape.recording import Step
        from briskrl.backends.tape.taped import RowWise

        if self._tape is None:
            step = Step(self._forward, self._engine.module)
            history = self._engine.checks.history(self._name)
            self._tape = RowWise(step, self._inputs, history, hoists=True)
        self._tape.prepare()
        self._chunked = Chunked(self._inputs, self._tape.results) if self._tape.player else None

    def __call__(self, given: Mapping[str, np.ndarray]) -> Arrays:
        """The results may be views, which the next call overwrites."""
        if self._tape and self._chunked and (results := self._chunked(self._play, given)):
            return results
        count, device = len(next(iter(given.values()))), self._engine.device
        self._engine.checks.expect_changes()
        blanks = {
            k: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for k, x in self._inputs.items()
        }
        inputs = {name: given.get(name, blank[:count]) for name, blank in blanks.items()}
        found = self._forward({k: torch.as_tensor(x, device=device) for k, x in inputs.items()})
        return {name: result.cpu().numpy() for name, result in found.items()}

    def _play(self, batch: int) -> int:
        assert self._tape is not None
        if self._tape.is_probe_due:
            self._tape.probe()
        self._tape.history.count(1)
        return self._tape.play(batch)  # which changes once the tape has been checked

    @property
    def version(self) -> object:
        """It changes when the copies so far no longer follow the agent."""
        return self._tape.player if self._tape else None

    def portable(self) -> "PortableChunked | None":
        """Return a copy for workers, if the tape is plain data and agrees with PyTorch."""
        tape = self._tape
        if tape is None or tape.player is None or not tape.is_plain_data:
            return None
        from briskrl.backends.tape.chunked import PortableChunked
        from briskrl.backends.tape.portable import PortableTape

        if not tape.is_verified:
            tape.play(0)
        if not (tape.player and tape.is_verified):
            return None
        return PortableChunked(PortableTape(tape.player.program), self._inputs, tape.results)


class Inference(Batched):
    """An agent's forward pass, on an observation's fields, "states", "starts" and "noise"."""

    def __init__(
        self, agent: Agent, options: BackendOptions, forward: Forward, most_rows: int, batch: int
    ) -> None:
        self.agent = agent
        blanks = agent.layout.example() | {
            "states": np.zeros(agent.state_size, np.float32),
            "starts": np.zeros((), bool),
            "noise": np.zeros(noise_layout_of(agent).width, np.float32),
        }
        engine = Engine(agent, None, options)
        super().__init__(
            engine, partial(forward, Acting(agent)), blanks, most_rows, batch, "a player"
        )
