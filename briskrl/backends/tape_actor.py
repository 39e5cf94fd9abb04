"""Act on the tape. What it declines is done in PyTorch."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent, noise_layout_of
from briskrl.backends.checks import Checks, StaleSteps
from briskrl.backends.modes import Modes, pretending
from briskrl.backends.tape.portable import PortableTape
from briskrl.backends.tape.recording import Step, Tensors
from briskrl.backends.tape.taped import Taped
from briskrl.backends.torch_actor import TorchActor, precision
from briskrl.interfaces import acting_arrays
from briskrl.rollouts import RolloutStorage

_LIMITS = {"actions": float(np.finfo(np.float32).max), "log_probs": math.inf}
FIELD = "observations/"
_CHANGES_IN_ROLLOUTS = "something that it reads changes during a rollout"


def observations_in(inputs: Tensors) -> dict[str, Tensor]:
    return {name.removeprefix(FIELD): x for name, x in inputs.items() if name.startswith(FIELD)}


def is_input(name: str) -> bool:
    return name.startswith(FIELD) or name in ("states", "starts", "noise")


@torch.no_grad()
def act_once(agent: Agent, wanted: Sequence[str], inputs: Tensors, bf16: bool = False) -> Tensors:
    """The step that a tape or a graph records. It returns the actions, and what else is wanted."""
    options = {} if "values" in wanted else {"with_values": False}
    with precision(inputs["noise"].device, bf16):
        policy, values, state = agent(
            observations_in(inputs), inputs["states"], inputs["starts"], **options
        )
    results = {"actions": policy.sample(inputs["noise"]), "values": values, "next_states": state}
    if "log_probs" in wanted:
        results["log_probs"] = policy.log_prob(results["actions"])
    return {name: results[name] for name in ("actions", *wanted)}


def arrays_of(rollouts: RolloutStorage, noise: np.ndarray) -> dict[str, np.ndarray]:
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
        defers_critic: see `TorchActor`.
        only_acts: whether it stores neither probabilities nor values.
    """

    def __init__(
        self,
        agent: Agent,
        rollouts: RolloutStorage,
        checks: Checks,
        defers_critic: bool,
        only_acts: bool,
    ) -> None:
        for name, example in rollouts.layout.example().items():
            rollouts.observations[name][0] = torch.from_numpy(example)
        self._agent, self._rollouts, self.checks = agent, rollouts, checks
        self._wanted = ["log_probs"] if defers_critic else ["log_probs", "values", "next_states"]
        if only_acts:
            self._wanted = ["next_states"] if agent.state_size else []
        self._modes, self._history = Modes(agent, checks), checks.history("acting")
        self._in_pytorch = TorchActor(agent, rollouts, defers_critic=defers_critic)
        self.has_acted_in_pytorch = False  # in this rollout
        self._noise = self._noise_for(rollouts)
        self._actions = list(rollouts.actions.numpy())
        with pretending(agent, is_training=False):
            self.tape = self._record(arrays_of(rollouts, self._noise))
        self._copies: dict[int, Taped] = {}
        self._splits: dict[int, bool] = {}
        self._player, self.version = self.tape.player, 0
        self._seen: int | None = None  # the version of the checks
        self._weights: list[bytes] | None = None  # as the rollout began, if envs may change them
        self._last_look = 0
        checks.after_collecting.append(self._end_rollout)

    def _noise_for(self, rollouts: RolloutStorage) -> np.ndarray:
        width = noise_layout_of(self._agent).width
        return np.zeros((rollouts.steps, rollouts.num_envs, width), np.float32)

    def _record(self, arrays: Mapping[str, np.ndarray]) -> Taped:
        return Taped(
            Step(partial(act_once, self._agent, self._wanted), self._agent),
            {name: array for name, array in arrays.items() if is_input(name)},
            self._history,
            results=arrays,
            limits=_LIMITS,
            hoists=True,
        )

    def follow_changes(self) -> None:
        checks = self.checks
        # Nothing that is built in depends on the mode, and short rollouts would feel the cost.
        if checks.is_on or checks.version != self._seen:
            self._modes.set(False)
        self._history.count(self._rollouts.steps)
        if checks.now() == self._seen and self._player:
            self._player.refresh(0)
            return
        self._seen = checks.version
        self.tape.prepare()
        is_same = all(copy.recording.numbers.follow() for copy in self._copies.values())
        if self.tape.player is not self._player or not is_same:
            self._player, self._copies, self._splits = self.tape.player, {}, {}
            self.version += 1

    def begin(self, noise: np.ndarray) -> None:
        self._noise[:] = noise
        self.has_acted_in_pytorch = False
        self.follow_changes()
        if self.checks.has_own_envs:
            looks = self._rollouts.steps > 1 and self.checks.envs_may_interfere(self._history)
            self._weights = self.tape.weights() if looks and self._player else None
            self._last_look = 0

    def act(self, step: int, envs: slice | None = None) -> np.ndarray | None:
        if self._weights is not None and step:
            self._look(step)
        if not self.tape.play(step):
            return self._actions[step]
        if not self.has_acted_in_pytorch:
            self._in_pytorch.take_noise(self._noise)
            self.has_acted_in_pytorch = True
        self.checks.expect_changes()
        return self._in_pytorch.act(step, envs)

    @property
    def only_plays(self) -> bool:
        return self._weights is None

    def _has_other_numbers(self) -> bool:
        recording = self.tape.recording
        numbers = recording.numbers
        return not recording.guards.settings_hold() or bool(
            numbers.entries and numbers.first_change()
        )

    def _has_other_state(self) -> bool:
        return bool(self.tape.has_changed()) or self.tape.weights() != self._weights

    def _look(self, step: int) -> None:
        """Leave the tape if an environment has changed it. After the first frames, look briefly."""
        self._last_look = step
        if self._has_other_numbers() or (
            self._history.is_new and (self._has_other_state() or self.tape.difference())
        ):
            self._leave_tape()

    def _leave_tape(self) -> None:
        self._history.give_up(_CHANGES_IN_ROLLOUTS)
        self.tape.prepare()
        self._weights = None

    def _end_rollout(self) -> None:
        if self.checks.envs_may_interfere(self._history):
            self.checks.expect_changes()
        if self._weights is None:
            return
        has_looked = self._last_look == self._rollouts.steps - 1
        if self._has_other_numbers():
            was_followed = has_looked
        elif self._has_other_state():
            was_followed = has_looked and self._history.is_new
        else:
            return
        if not was_followed:
            raise StaleSteps("acting", _CHANGES_IN_ROLLOUTS, self.checks.frames)
        self._leave_tape()
        self.has_acted_in_pytorch = True  # which computes some things only after the rollout

    def _invent(self, num_envs: int) -> dict[str, np.ndarray]:
        """Return arrays with one step of inputs, the same for the last environments at any size."""
        rollouts, generator = self._rollouts, np.random.default_rng(0)
        storage = RolloutStorage.resized(rollouts, rollouts.steps, num_envs)
        arrays = arrays_of(storage, self._noise_for(storage))
        for name, example in rollouts.layout.example().items():
            arrays[FIELD + name][0] = example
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
            weights = copy.shaken_weights()
            act = copy.acting_on(arrays)
            copy.load(weights)
            if act(0) is None:
                return False
            found.append([arrays[name][0, -num_envs:].tobytes() for name in self.tape.results])
        return found[0] == found[1]
