"""Act, and compute values, on the tape. What it declines is done in PyTorch."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent, noise_layout_of
from briskrl.backends.contract import FinalObservations
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.modes import Modes
from briskrl.backends.tape.portable import PortableTape
from briskrl.backends.tape.recording import Tensors
from briskrl.backends.tape.taped import History, Taped
from briskrl.backends.torch_actor import TorchActor, can_defer_critic
from briskrl.interfaces import acting_arrays
from briskrl.rollouts import RolloutStorage, numpy_if_cpu

_ROWS_AT_ONCE = 128  # when going over a rollout: the layers then stay in the cache
_LIMITS = {"actions": float(np.finfo(np.float32).max), "log_probs": math.inf}
_FIELD = "observations/"


def _observations(inputs: Tensors) -> dict[str, Tensor]:
    return {name.removeprefix(_FIELD): x for name, x in inputs.items() if name.startswith(_FIELD)}


@torch.no_grad()
def _act(agent: Agent, defers_critic: bool, inputs: Tensors) -> Tensors:
    options = {"with_values": False} if defers_critic else {}
    policy, values, state = agent(
        _observations(inputs), inputs["states"], inputs["starts"], **options
    )
    actions = policy.sample(inputs["noise"])
    results = {"actions": actions, "log_probs": policy.log_prob(actions)}
    return results if defers_critic else results | {"values": values, "next_states": state}


@torch.no_grad()
def _act_alone(agent: Agent, inputs: Tensors) -> Tensors:
    policy, _, state = agent(_observations(inputs), inputs["states"], inputs["starts"], False)
    results = {"actions": policy.sample(inputs["noise"])}
    return results | {"next_states": state} if agent.state_size else results


@torch.no_grad()
def _appraise(agent: Agent, inputs: Tensors) -> Tensors:
    policy, values, state = agent(_observations(inputs), inputs["states"], inputs["starts"])
    if "actions" not in inputs:
        return {"values": values}
    return {"values": values, "log_probs": policy.log_prob(inputs["actions"]), "next_states": state}


def _arrays_of(rollouts: RolloutStorage, noise: np.ndarray) -> dict[str, np.ndarray]:
    named = {
        name: getattr(rollouts, name).numpy()
        for name in ("states", "starts", "actions", "log_probs", "values")
    }
    fields = {name: field.numpy() for name, field in rollouts.observations.items()}
    return acting_arrays(fields, noise=noise, **named)


class TapeActor:
    """See `Actor`. It acts for all environments at once.

    Args:
        rollouts: still empty.
        only_acts: whether it stores neither probabilities nor values, and between two calls of
            `expect_changes` follows only the contents of tensors.
    """

    def __init__(
        self, agent: Agent, rollouts: RolloutStorage, helpers: Helpers, only_acts: bool = False
    ) -> None:
        for name, example in rollouts.layout.example().items():
            rollouts.observations[name][0] = torch.from_numpy(example)
        self._only_acts, self._may_have_changed = only_acts, True
        self._agent, self._rollouts, self._helpers = agent, rollouts, helpers
        self.defers_critic = can_defer_critic(agent)
        self._modes, self._history = Modes(agent), History("acting")
        self._in_pytorch = TorchActor(agent, rollouts)
        self._noise = self._noise_for(rollouts)
        self._actions = list(rollouts.actions.numpy())
        self._modes.set(False)
        self.tape = self._record(_arrays_of(rollouts, self._noise))
        self._copies: dict[int, Taped] = {}
        self._splits: dict[int, bool] = {}
        self._player, self.version = self.tape.player, 0

    def _noise_for(self, rollouts: RolloutStorage) -> np.ndarray:
        width = noise_layout_of(self._agent).width
        return np.zeros((rollouts.steps, rollouts.num_envs, width), np.float32)

    def _record(self, arrays: Mapping[str, np.ndarray]) -> Taped:
        inputs = {
            name: x
            for name, x in arrays.items()
            if name.startswith(_FIELD) or name in ("states", "starts", "noise")
        }
        step = partial(_act, self._agent, self.defers_critic)
        return Taped(
            partial(_act_alone, self._agent) if self._only_acts else step,
            self._agent,
            inputs,
            lambda name, _: arrays[name],
            self._history,
            limits=_LIMITS,
            hoists=True,
        )

    def expect_changes(self) -> None:
        self._may_have_changed = True

    def follow_changes(self) -> None:
        if not self._may_have_changed and self._player:
            self._player.refresh(0)
            return
        self._may_have_changed = not self._only_acts
        self._modes.set(False)
        self.tape.prepare()
        is_same = all(copy.recording.numbers.follow() for copy in self._copies.values())
        if self.tape.player is not self._player or not is_same:
            self._player, self._copies, self._splits = self.tape.player, {}, {}
            self.version += 1

    def begin(self, noise: np.ndarray) -> None:
        self._noise[:] = noise
        self._has_begun_in_pytorch = False
        self.follow_changes()

    def act(self, step: int, envs: slice | None = None) -> np.ndarray | None:
        if not self.tape.play(step):
            return self._actions[step]
        if not self._has_begun_in_pytorch:
            self._in_pytorch.begin(self._noise)
            self._has_begun_in_pytorch = True
        actions = self._in_pytorch.act(step, envs)
        return None if self._rollouts.log_probs[step].isnan().any() else actions

    def _invent(self, num_envs: int) -> dict[str, np.ndarray]:
        """Return arrays with one step of inputs, the same for the last environments at any size."""
        rollouts, generator = self._rollouts, np.random.default_rng(0)
        storage = RolloutStorage.resized(rollouts, rollouts.steps, num_envs)
        arrays = _arrays_of(storage, self._noise_for(storage))
        for name, example in rollouts.layout.example().items():
            arrays[_FIELD + name][0] = example
        for array in arrays.values():
            if array.dtype in (np.float32, np.uint8):
                drawn = generator.random((rollouts.num_envs, *array.shape[2:]))[-num_envs:]
                array[0] = drawn if array.dtype == np.float32 else drawn.round()
        return arrays

    @property
    def is_portable(self) -> bool:
        return self.tape.player is not None and self.tape.is_plain_data

    def portable(self, num_envs: int) -> PortableTape | None:
        if not self.is_portable:
            return None
        if num_envs not in self._copies:
            copy = self._copies[num_envs] = self._record(self._invent(num_envs))
            copy.prepare()
            with suppress(Exception):  # the agent may refuse invented observations
                copy.play(0)
        copy = self._copies[num_envs]
        is_fit = copy.player and copy.is_plain_data and copy.is_verified
        return PortableTape(copy.player.program) if copy.player and is_fit else None

    def can_split(self, num_envs: int) -> bool:
        if num_envs not in self._splits:
            self._splits[num_envs] = self._gives_the_same_bits(num_envs)
        return self._splits[num_envs]

    def _gives_the_same_bits(self, num_envs: int) -> bool:
        """Try the last environments alone. The weights are shaken, so that no zero hides a link."""
        found = []
        for count in (self._rollouts.num_envs, num_envs):
            copy, arrays = self.portable(count), self._invent(count)
            if copy is None:
                return False
            weights = copy.weights()
            act = copy.acting_on(arrays)
            copy.load(_shaken(weights))
            if act(0) is None:
                return False
            found.append([arrays[name][0, -num_envs:].tobytes() for name in self.tape.results])
        return found[0] == found[1]


def _shaken(weights: np.ndarray) -> np.ndarray:
    """Give small values to the words that are 0, if all of them are floats."""
    if len(weights) % 4:
        return weights
    floats, generator = weights.view(np.float32), np.random.default_rng(0)
    small = generator.random(len(floats), np.float32) / 8
    return np.where(floats == 0, small, floats).view(np.uint8)


class _Pass:
    """A forward pass on a fixed number of rows, which are copied in."""

    def __init__(
        self, agent: Agent, example: Mapping[str, np.ndarray], history: History, helpers: Helpers
    ) -> None:
        self.inputs = {name: np.array(array)[None] for name, array in example.items()}
        self._step = partial(_appraise, agent)
        self.tape = Taped(
            self._step,
            agent,
            self.inputs,
            lambda _, shape: np.zeros((1, *shape), np.float32),
            history,
            helpers=helpers,
        )

    def play(self) -> Mapping[str, np.ndarray]:
        """Return the results for `inputs`, each with a first axis of size 1."""
        if not self.tape.play(0):
            return self.tape.results
        tensors = {name: torch.from_numpy(array[0]) for name, array in self.inputs.items()}
        return {name: result.numpy()[None] for name, result in self._step(tensors).items()}


class TapeCritic:
    """See `Critic`."""

    def __init__(
        self, agent: Agent, rollouts: RolloutStorage, helpers: Helpers, defers: bool
    ) -> None:
        self._agent, self._rollouts, self._helpers, self._defers = agent, rollouts, helpers, defers
        self._modes, self._history = Modes(agent), History("the critic")
        arrays = _arrays_of(rollouts, np.zeros((0, 0)))
        self._rows = {
            k: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for k, x in arrays.items()
        }
        self._final_values = rollouts.final_values.numpy().reshape(-1)
        self._inputs = [name for name in arrays if name.startswith(_FIELD)] + [
            "states",
            "starts",
        ]
        self._passes: dict[tuple[int, bool], _Pass] = {}
        self._has_recomputed = False

    def _pass_for(self, inputs: Mapping[str, np.ndarray]) -> _Pass:
        key = len(inputs["starts"]), "actions" in inputs
        if key in self._passes:
            self._passes[key].tape.prepare()
        else:
            self._passes[key] = _Pass(self._agent, inputs, self._history, self._helpers)
        return self._passes[key]

    def _go_over(self, first: int, end: int, names: list[str]) -> None:
        """Store the results for these steps. Without memory, several are taken at a time."""
        count, rows = self._rollouts.num_envs, self._rows
        most = 1 if rows["states"].size else max(1, _ROWS_AT_ONCE // count)
        length = math.ceil((end - first) / math.ceil((end - first) / most))
        forward = self._pass_for({name: rows[name][: length * count] for name in names})
        copied = [(forward.inputs[name], rows[name]) for name in names if rows[name].size]
        for step in range(first, end, length):
            start = min(step, end - length) * count  # the last piece may overlap
            piece = slice(start, start + length * count)
            for target, source in copied:
                target[0] = source[piece]
            for name, result in forward.play().items():
                rows[name][piece] = result[0]

    def recompute(self) -> None:
        self._modes.set(False)
        self._go_over(0, self._rollouts.steps, [*self._inputs, "actions"])
        self._has_recomputed = True

    def compute_values(self, finals: FinalObservations, rows: np.ndarray) -> None:
        rollouts, count = self._rollouts, self._rollouts.num_envs
        is_complete, self._has_recomputed = self._has_recomputed or not self._defers, False
        self._go_over(rollouts.steps if is_complete else 0, rollouts.steps + 1, self._inputs)
        if not len(rows):
            return
        inputs = {_FIELD + name: numpy_if_cpu(field) for name, field in finals.items()}
        # The state after the episode's last step. Its reset is applied only by `starts`.
        inputs |= {"states": self._rows["next_states"][rows], "starts": np.zeros(len(rows), bool)}
        forward = self._pass_for({name: self._rows[name][:count] for name in self._inputs})
        for first in range(0, len(rows), count):
            piece = first + np.arange(count) % min(count, len(rows) - first)  # repeated to fill it
            for name, array in inputs.items():
                forward.inputs[name][0] = array[piece]
            self._final_values[rows[piece]] = forward.play()["values"][0]
