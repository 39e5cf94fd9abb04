"""What `Policy.predict` does, in tensors alone: from raw observations to the greedy action."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from briskrl.acting import Acting
from briskrl.agents import Agent
from briskrl.definitions import as_function, names_in
from briskrl.errors import UserError
from briskrl.export.ports import (
    ACTION_MASK,
    EPISODE_START,
    STATE,
    inputs_of,
    name_of_links,
    name_of_mask,
    name_of_part,
    outputs_of,
)
from briskrl.networks.distributions import Distribution
from briskrl.networks.memory import Memory
from briskrl.policy import Policy
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import PREVIOUS_ACTION
from briskrl.spaces.parts import Columns, Part
from briskrl.spaces.sets import Sets
from briskrl.spaces.text import TOKENS
from briskrl.storage.weights import cpu_copy

Tensors = dict[str, Tensor]
_LARGEST = torch.finfo(torch.float32).max


class NoMemory(nn.Module):
    """Stands in for the critic's memory. Its half of the state keeps its place, and is zero."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, inputs: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(state[:, : self.size]), torch.zeros_like(state)


def _without_critics_memory(agent: Agent) -> Agent:
    """The other layers of the critic are never reached, and so are not exported."""
    forward = as_function(type(agent).forward)
    may_act_on_it = forward is not Agent.forward and (
        forward is None or "critic_memory" in names_in(forward.__code__)
    )
    if isinstance(memory := getattr(agent, "critic_memory", None), Memory) and not may_act_on_it:
        agent.add_module("critic_memory", NoMemory(memory.size))
    return agent


class _AnyBatchSize(TorchFunctionMode):
    """Refuses code that turns the batch size into a number. The exporter would build that in."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._sizes, self._line = [each.shape[0] for each in inputs], ""

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> object:
        from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

        if any(map(has_static_value, self._sizes)):  # the line of the call before has done it
            raise UserError(
                f"{self._line} holds for only one batch size. Write x.shape[0] for len(x), and do"
                " not loop over the batch."
            )
        self._line = next(
            f"{Path(frame.f_code.co_filename).name}:{number}"
            for frame, number in traceback.walk_stack(sys._getframe(1))
            if not frame.f_globals.get("__name__", "").startswith("torch.")
        )
        return function(*args, **(kwargs or {}))


def scores_of(policy: Distribution) -> list[Tensor]:
    """Return what each greedy choice is the largest of, where the distribution shows that."""
    return [policy.q_values] if hasattr(policy, "q_values") else getattr(policy, "heads", [])


def _by_row(flags: Tensor) -> Tensor:
    """Return (batch,): whether any is set."""
    return flags.reshape(flags.shape[0], -1).float().amax(dim=1) > 0


class _Faults:
    """Replaces the values that are not valid by 0, and notes their rows."""

    def __init__(self) -> None:
        self.rows: list[Tensor] = []

    def unless(self, is_valid: Tensor, values: Tensor, present: Tensor | None = None) -> Tensor:
        """`present` is a set's mask. Its padding may hold anything."""
        if present is None:
            self.rows.append(_by_row(~is_valid))
            return torch.where(is_valid, values, 0)
        self.rows.append(_by_row(~is_valid & present[:, :, None]))
        return torch.where(is_valid & present[:, :, None], values, 0)

    def finite(self, values: Tensor, present: Tensor | None = None) -> Tensor:
        return self.unless(values.abs() <= _LARGEST, values, present)

    def below(self, limit: Tensor | int, values: Tensor, present: Tensor | None = None) -> Tensor:
        return self.unless((values >= 0) & (values < limit), values, present)


class Greedy(nn.Module):
    """A row that is not valid gets a neutral action, and keeps its state.

    Args:
        layout: the policy's own, perhaps with other capacities.
        is_dynamic: whether it must take any batch size.
    """

    def __init__(self, policy: Policy, layout: Layout, is_dynamic: bool) -> None:
        super().__init__()
        self.agent = agent = _without_critics_memory(cpu_copy(policy.agent))
        self._acting, self.state_size = Acting(agent), policy.state_size
        self.front, self.layout, self.is_dynamic = policy.front, layout, is_dynamic
        self.inputs = inputs_of(layout, self.state_size)
        self.outputs = outputs_of(layout, self.state_size)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        guard = _AnyBatchSize(tensors) if self.is_dynamic else nullcontext()
        return self.compute(tensors, guard)[0]

    def compute(
        self, tensors: Sequence[Tensor], guard: AbstractContextManager[object]
    ) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Return the outputs, and the scores of the choices. The agent runs within `guard`."""
        given = {port.name: each for port, each in zip(self.inputs, tensors, strict=True)}
        count, faults = tensors[0].shape[0], _Faults()
        fields = self._fields(given, count, faults)
        starts = given.get(EPISODE_START, torch.zeros(count, dtype=torch.bool))
        state = before = torch.zeros(count, 0)
        if self.state_size:
            state = before = faults.finite(given[STATE].masked_fill(starts[:, None], 0))
        size = self.agent.state_size
        if observes_action := self.state_size > size:
            state, fields[PREVIOUS_ACTION] = state[:, :size], state[:, size:]
        with guard:
            policy, state = self._acting.policy(fields, state, starts)
            rows = policy.mode().float()  # a further call, at which the last line is judged
        if observes_action:
            state = torch.cat([*([state] if size else []), rows, torch.ones(count, 1)], dim=1)

        scores = scores_of(policy)
        for each in (*scores, rows, *([state] if self.state_size else [])):
            faults.finite(each)  # a huge observation may overflow inside
        valid = ~reduce(torch.logical_or, faults.rows)
        actions = self._actions(torch.where(valid[:, None], rows, self._neutral(fields, count)))
        states = [torch.where(valid[:, None], state, before)] if self.state_size else []
        return (*actions, *states, valid), scores

    def _fields(self, given: Tensors, count: int, faults: _Faults) -> Tensors:
        layout, pieces = self.layout.observations, dict[str, list[Tensor]]()
        for part in layout.parts:
            if part.critic_only:
                blank = torch.from_numpy(layout.allocate(1)[part.field][:, part.columns])
                value = blank.expand(count, *blank.shape[1:])
            else:
                value = _read(layout, part, given[name_of_part(part)], faults)
            pieces.setdefault(part.field, []).append(value)
        fields = {field: torch.cat(each, dim=1) for field, each in pieces.items()}
        if self.front and "vector" in fields:
            fields["vector"] = self.front(fields["vector"])
        for structure in layout.structures:
            fields |= _read_sets(structure, given, count, faults)
        if self.layout.has_mask:
            fields["mask"] = self._mask(given.get(ACTION_MASK), fields, faults)
        return fields

    def _mask(self, legal: Tensor | None, fields: Tensors, faults: _Faults) -> Tensor:
        if choosing := self.layout.choosing:
            present = fields[choosing.elements.mask]
            legal = present if legal is None else legal & present
            is_first = torch.arange(present.shape[1])[None] == 0
            legal = legal | (is_first & ~_by_row(present)[:, None])
        assert legal is not None
        faults.rows += [~_by_row(head) for head in self._heads(legal)]
        return legal

    def _heads(self, mask: Tensor) -> Sequence[Tensor]:
        categories = self.layout.actions.categories
        return mask.split(list(categories), dim=1) if len(categories) > 1 else [mask]

    def _neutral(self, fields: Tensors, count: int) -> Tensor:
        """Return rows of the first legal choices, and of the middle of the bounds."""
        actions = self.layout.actions
        firsts = [torch.zeros(count, 1)] * len(actions.categories)
        if "mask" in fields:
            heads = self._heads(fields["mask"])
            firsts = [head.float().argmax(dim=1, keepdim=True).float() for head in heads]
        middles = [torch.tensor(actions.centre).float().expand(count, -1)]
        return torch.cat(firsts + middles if actions.continuous else firsts, dim=1)

    def _actions(self, rows: Tensor) -> list[Tensor]:
        actions = []
        for space, columns in self.layout.actions.leaf_columns():
            if isinstance(space, spaces.Box):
                low, high = (
                    torch.tensor(each).flatten().float().clamp(-_LARGEST, _LARGEST)
                    for each in (space.low, space.high)
                )
                action = rows[:, columns].clamp(low, high)
                action = action if space.low.dtype.kind == "f" else action.round().long()
            else:
                lowest = torch.tensor(np.ravel(getattr(space, "start", 0))).long()
                action = rows[:, columns].long() + lowest
            actions.append(action.reshape(-1, *(space.shape or ())))
        return actions


def _read(
    layout: Columns, part: Part, value: Tensor, faults: _Faults, present: Tensor | None = None
) -> Tensor:
    """Return a part's columns of its field."""
    if part.field == "text":
        return faults.below(TOKENS, value).int()
    if part.field not in ("vector", "index"):
        return faults.finite(value) if value.is_floating_point() else value
    batch = value.shape[: 1 if present is None else 2]
    flat = value.reshape(*batch, int(np.prod(part.space.shape or ())))
    if part.field == "vector":
        return faults.finite(flat, present)
    digits = layout.digits[part.path]
    lowest, counts, entries, places, sizes, positions = (
        torch.tensor(getattr(digits, name))
        for name in ("lowest", "counts", "entries", "places", "sizes", "positions")
    )
    numbers = faults.below(counts, flat - lowest, present)
    if len(entries) > len(counts):  # some are written as several digits
        numbers = (
            torch.div(numbers.index_select(-1, entries), places, rounding_mode="trunc") % sizes
        )
    return (positions + numbers).int()


def _read_sets(structure: Sets, given: Tensors, count: int, faults: _Faults) -> Tensors:
    fields = {}
    for each in structure.sets:
        if structure.critic_only:
            for name, ((_, *shape), dtype) in each.fields.items():
                fields[name] = torch.zeros(count, 1, *shape, dtype=getattr(torch, dtype.name))
            continue
        fields[each.mask] = present = given[name_of_mask(each)]
        for field, name in (("vector", each.vector), ("index", each.index)):
            parts = [part for part in each.parts if part.field == field]
            if pieces := [_read(each, x, given[name_of_part(x)], faults, present) for x in parts]:
                fields[name] = torch.cat(pieces, dim=2)
        if each.is_edges:
            nodes = fields[structure.elements.mask]
            links = faults.below(nodes.shape[1], given[name_of_links(structure)], present)
            ends = nodes.float().gather(1, links.flatten(1)).reshape(links.shape)
            fields[each.links] = faults.unless(ends > 0, links, present)
    return fields
