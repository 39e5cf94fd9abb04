"""A trained agent, with the interface of an SB3 policy."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from briskrl.acting import Acting
from briskrl.agents import Agent, noise_layout_of
from briskrl.as_in_sb3 import AsInSb3
from briskrl.backends.inference import Forward, fields_in, greedy, policy_of, sampling
from briskrl.backends.stock_tape import Arrays, StockTape
from briskrl.errors import UserError, notify
from briskrl.sampling.checks import few_numbers_in
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import MASK_KEY, PREVIOUS_ACTION
from briskrl.spaces.sets import MOST_ELEMENTS, Elements, is_one_value, read_sets
from briskrl.spaces.tree import pick
from briskrl.spaces.values import as_array


def _values(acting: Acting, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    agent = acting.agent
    values = agent(fields_in(agent, inputs), inputs["states"], inputs["starts"]).values
    return {"values": values * agent.reward_normalizer.unit if agent.reward_normalizer else values}


def _by_row(observations: Sequence[Any], masks: Any) -> list[tuple[Any, Any]]:
    if masks is not None and len(masks) != len(observations):
        raise UserError(f"There are {len(masks)} action masks, for a batch of {len(observations)}.")
    return [(each, None if masks is None else masks[row]) for row, each in enumerate(observations)]


class _Call:
    """The arrays of one kind of call. Those for one observation are used again, with their tape."""

    def __init__(self, agent: Agent, layout: Layout, count: int, has_mask: bool) -> None:
        self.count, self.layout = count, layout
        self.fields = fields = layout.observations.allocate(count)
        fields.pop("mask", None)
        if has_mask:
            fields["mask"] = np.ones((count, layout.actions.logits), bool)
        self.inputs = fields | {
            "states": np.zeros((count, agent.state_size), np.float32),
            "starts": np.zeros(count, bool),
            "noise": np.zeros((count, noise_layout_of(agent).width), np.float32),
        }
        self.write_one = layout.observations.writer(fields) if count == 1 else None
        self.numbers = few_numbers_in([each for each in self.inputs.values() if each.size])
        self.decode = layout.actions.decoder() if count == 1 else layout.actions.decode
        self.tape: StockTape | None = None

    def require_finite(self) -> None:
        if self.numbers and math.isfinite(sum(map(sum, self.numbers))):
            return
        for name, array in self.inputs.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                what = "state" if name in ("states", PREVIOUS_ACTION) else "observation"
                raise UserError(f"The {what} holds a value that is not finite in float32.")


class Policy:
    """Takes raw observations, one or a batch, as the environment gives them.

    `state` is what the last `predict` returned: None at first, and always None with neither memory
    nor `observe_previous_action`. Where `episode_start` is true the state is cleared.

    Where the space has a Sequence or a Graph, those may be of any size, and a batch is a list.

    Args:
        front: for a model of SB3's.
    """

    def __init__(self, agent: Agent, front: AsInSb3 | None = None) -> None:
        self.agent, self.front = agent.eval(), front
        self._layout = agent.layout
        self.observation_space = self._layout.observation_space
        self.action_space = self._layout.action_space
        self._generator, self._has_warned = np.random.default_rng(), False

    @property
    def agent(self) -> Agent:
        return self._acting.agent

    @agent.setter
    def agent(self, agent: Agent) -> None:
        self._acting, self._lock = Acting(agent), threading.Lock()
        self._calls: dict[tuple[Forward, bool, Layout], _Call] = {}
        self._larger: dict[tuple[int, ...], Layout] = {}  # by their capacities

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own tapes, which hold addresses."""
        own = ("_acting", "_lock", "_calls", "_larger")
        return {key: x for key, x in vars(self).items() if key not in own} | {"agent": self.agent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def predict(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = True,
        action_masks: ArrayLike | None = None,
    ) -> tuple[Any, np.ndarray | None]:
        """Return an action that the space contains, or a batch of them, and the next state."""
        forward = greedy if deterministic else sampling
        with self._lock:
            call, is_batch = self._read(forward, observation, state, episode_start, action_masks)
            if not deterministic:
                call.inputs["noise"][:] = noise_layout_of(self.agent).draw(
                    self._generator, call.count
                )
            results = self._compute(forward, call)
            rows = results["actions"]
            actions = call.layout.actions.decode_batch(rows) if is_batch else call.decode(rows)[0]
            pieces = [results["next_states"]] if call.inputs["states"].size else []
            if PREVIOUS_ACTION in call.fields:
                pieces += [rows, np.ones((len(rows), 1), np.float32)]
            return actions, np.concatenate(pieces, axis=1) if pieces else None

    @property
    def state_size(self) -> int:
        """The memory's, and then the previous action's."""
        previous = self._layout.observations.previous_action
        return self.agent.state_size + (previous.width + 1 if previous else 0)

    @torch.no_grad()
    def distribution(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
    ) -> Distribution | tuple[Distribution, ...]:
        """Return a Categorical, or one of all continuous values; for several heads, a tuple."""
        call, is_batch = self._read(None, observation, state, episode_start, action_masks)
        policy, _ = policy_of(self._acting, self._tensors(call))
        return policy.as_torch(slice(None) if is_batch else 0)

    def value(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
    ) -> float | np.ndarray:
        """Return the expected discounted return, in the environment's own reward units.

        Of an off-policy agent, it is the Q-value of the greedy legal action.
        """
        with self._lock:
            call, is_batch = self._read(_values, observation, state, episode_start, action_masks)
            values = self._compute(_values, call)["values"]
            return values.copy() if is_batch else float(values[0])

    def _compute(self, forward: Forward, call: _Call) -> Arrays:
        if call.count == 1:
            call.tape = call.tape or StockTape(
                self.agent, partial(forward, self._acting), call.inputs
            )
            if results := call.tape():
                return results
        with torch.no_grad():
            return {
                k: x.cpu().numpy() for k, x in forward(self._acting, self._tensors(call)).items()
            }

    def _tensors(self, call: _Call) -> dict[str, Tensor]:
        device = next(self.agent.parameters()).device
        return {name: torch.as_tensor(each, device=device) for name, each in call.inputs.items()}

    def _read(
        self,
        forward: Forward | None,
        observation: Any,
        state: np.ndarray | None,
        episode_start: ArrayLike | None,
        masks: ArrayLike | None,
    ) -> tuple[_Call, bool]:
        """Return the filled arrays, new ones without a `forward`, and whether it is a batch."""
        acting = forward is not _values or getattr(self.agent, "values_follow_masks", False)
        if self.front:
            with suppress(LookupError, TypeError, ValueError):  # writing it names what is wrong
                observation = self.front.with_channels_first(observation)
        layout, batch = self._layout, self.batch_shape(observation)
        count = batch[0] if batch else 1
        if structures := layout.observations.structures:
            needed = [each for each in structures if not (acting and each.critic_only)]
            sets = [read_sets(needed, each) for each in (observation if batch else [observation])]
            layout = self._with_room_for(sets)
        is_given = masks is not None or (acting and layout.mask_in_observation)
        has_mask = is_given or layout.choosing is not None
        if forward is None or count != 1:
            call = _Call(self.agent, layout, count, has_mask)
        elif (found := self._calls.get((forward, has_mask, layout))) is not None:
            call = found
        else:
            call = self._calls[forward, has_mask, layout] = _Call(self.agent, layout, 1, has_mask)

        fields = call.fields
        if structures:
            rows = _by_row(observation, masks) if batch else [(observation, masks)]
            for row, (each, mask) in enumerate(rows):
                layout.observations.write(fields, row, each, acting, sets[row])
                mask = each[MASK_KEY] if is_given and mask is None else mask
                if layout.choosing:
                    fields["mask"][row] = layout.choosing.mask_for(fields, row, mask)
                elif is_given:
                    fields["mask"][row] = layout.read_mask(mask)
        else:
            self._write_arrays(call, observation, batch, acting)
            if is_given:
                mask = observation[MASK_KEY] if masks is None else masks
                fields["mask"][:] = layout.read_mask(mask, *batch)
        if acting and layout.masked and not (is_given or self._has_warned):
            self._has_warned = True
            notify(
                "this policy was trained with masks, and may act illegally without action_masks=."
            )
        call.inputs["starts"][:] = False if episode_start is None else as_array(episode_start)
        if call.inputs["states"].size or PREVIOUS_ACTION in fields:
            self._write_state(call, state)
        call.require_finite()
        return call, bool(batch)

    def _write_arrays(
        self, call: _Call, observation: Any, batch: tuple[int, ...], acting: bool
    ) -> None:
        layout, fields = call.layout.observations, call.fields
        if call.write_one and not (batch or layout.parts[0].path):
            call.write_one(0, observation)
        else:
            layout.write(fields, slice(None) if batch else 0, observation, acting)
        if self.front and "vector" in fields:
            fields["vector"][:] = self.front(torch.from_numpy(fields["vector"])).numpy()

    def _with_room_for(self, sets: Sequence[Elements]) -> Layout:
        """Return the agent's layout, or one whose capacities have been doubled until these fit."""
        own = self._layout.capacities
        capacities = dict(own)
        for each in sets:
            for name, (_, count) in each.items():
                while capacities[name] < min(count, MOST_ELEMENTS):
                    capacities[name] *= 2
        if capacities == own:
            return self._layout
        if (key := tuple(capacities.values())) not in self._larger:
            self._larger[key] = self._layout.with_capacities(capacities)
        return self._larger[key]

    def _write_state(self, call: _Call, state: np.ndarray | None) -> None:
        shape, memory = (call.count, self.state_size), self.agent.state_size
        state = np.zeros(shape) if state is None else as_array(state)
        if state.shape != shape:
            raise UserError(f"state has shape {state.shape}, but this batch needs {shape}.")
        state = np.where(call.inputs["starts"][:, None], 0, state)
        call.inputs["states"][:] = state[:, :memory]
        if PREVIOUS_ACTION in call.fields:
            call.fields[PREVIOUS_ACTION][:] = state[:, memory:]

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        if self._layout.observations.structures:
            is_list = isinstance(observation, list | tuple | np.ndarray) and len(observation)
            space = self.observation_space
            if is_list and not is_one_value(space, observation):
                return (len(observation),) if is_one_value(space, observation[0]) else ()
            return ()
        part = self._layout.observations.parts[0]
        if type(observation) is np.ndarray and observation.shape == self.observation_space.shape:
            return ()
        try:
            shape = as_array(pick(observation, part.path)).shape
        except (KeyError, IndexError, TypeError, ValueError):
            return ()  # writing it names what is wrong
        return shape[:1] if len(shape) == len(part.space.shape or ()) + 1 else ()
