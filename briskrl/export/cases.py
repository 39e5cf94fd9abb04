"""Inputs for an exported policy, with what `Policy.predict` gives for them."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from briskrl.export.model import Greedy, NoMemory
from briskrl.export.ports import (
    ACTION_MASK,
    EPISODE_START,
    NEXT_STATE,
    STATE,
    VALID,
    name_of_links,
    name_of_mask,
    name_of_part,
)
from briskrl.networks.normalizers import ObservationNormalizer, normalizers_of
from briskrl.policy import Policy
from briskrl.spaces import tree
from briskrl.spaces.parts import Part
from briskrl.spaces.sets import SetLayout, Sets
from briskrl.spaces.text import tokenize

Arrays = dict[str, np.ndarray]  # by the names of ports
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 1e-4
_DRAWN = 32
_LEAST_LEAD = 1e-5  # of the best choice's score. Rounding may tip a nearer tie


class Case(NamedTuple):
    inputs: Arrays
    outputs: Arrays


def stacked(cases: list[Arrays]) -> Arrays:
    return {name: np.stack([each[name] for each in cases]) for name in cases[0]}


def draw_cases(greedy: Greedy, policy: Policy, count: int) -> list[Case]:
    """Return those whose choices are clearest, at most so many."""
    generator = np.random.default_rng(0)
    cases = [_Drawing(greedy, generator).case(policy) for _ in range(_DRAWN)]
    clear = [each for each in cases if _lead(greedy, each) > _LEAST_LEAD]
    return (clear or cases)[:count]


@torch.no_grad()
def _lead(greedy: Greedy, case: Case) -> float:
    tensors = [torch.from_numpy(each[None]) for each in case.inputs.values()]
    _, scores = greedy.compute(tensors, nullcontext())
    leads = [float(-head.topk(2).values.diff()) for head in scores if head.shape[1] > 1]
    return min(leads, default=np.inf)


def broken_case(greedy: Greedy, case: Case) -> Arrays | None:
    """Return its inputs with a NaN among them, if the model takes any floats."""
    for port in greedy.inputs:
        if port.dtype == "float32" and port.name != STATE:
            inputs = {name: each.copy() for name, each in case.inputs.items()}
            inputs[port.name].flat[0] = np.nan
            if port.counts:
                inputs[name_of_mask(port.counts)][0] = True
            return inputs
    return None


class _Drawing:
    """One observation, both as the environment would give it and as the model takes it."""

    def __init__(self, greedy: Greedy, generator: np.random.Generator) -> None:
        self._greedy, self._generator, self._layout = greedy, generator, greedy.layout
        self._normalizers = normalizers_of(greedy.agent)
        self._inputs = {each.name: np.zeros(each.shape, each.dtype) for each in greedy.inputs}

    def case(self, policy: Policy) -> Case:
        inputs, space = self._inputs, self._layout.observation_space
        drawn = dict(self._parts())
        observation = tree.assemble(space, (drawn.get(path) for path, _ in tree.leaves(space)))
        if ACTION_MASK in inputs:
            self._draw_mask()
        before, starts = self._draw_memory() if STATE in inputs else (None, None)
        action, state = policy.predict(observation, before, starts, True, inputs.get(ACTION_MASK))
        paths = (path for path, _ in tree.leaves(policy.action_space))
        outputs = {
            port.name: np.asarray(tree.pick(action, path), port.dtype)
            for port, path in zip(self._greedy.outputs, paths, strict=False)
        }
        if state is not None:
            agent = self._greedy.agent
            if isinstance(getattr(agent, "critic_memory", None), NoMemory):
                state[:, agent.state_size // 2 : agent.state_size] = 0
            outputs[NEXT_STATE] = state[0]
        return Case(inputs, outputs | {VALID: np.array(True)})

    def _parts(self) -> Iterator[tuple[tree.Path, Any]]:
        observations = self._layout.observations
        for part in (part for part in observations.parts if not part.critic_only):
            if part.field == "text":
                words = self._generator.integers(1000, size=min(3, observations.text_length))
                value: Any = " ".join(f"w{each}" for each in words)
                self._inputs[name_of_part(part)][...] = tokenize(value, observations.text_length)
            else:
                value = self._numbers(part, self._normalizers.get("vector"), 1)[0]
                self._inputs[name_of_part(part)][...] = value
            yield part.path, value
        for structure in (each for each in observations.structures if not each.critic_only):
            yield structure.path, self._structure(structure)

    def _numbers(self, part: Part, normalizer: ObservationNormalizer | None, count: int) -> Any:
        """Draw values of the space, of the size that training met where that is known."""
        space = part.space
        if part.field != "vector" or not isinstance(space, spaces.Box):
            space.seed(int(self._generator.integers(2**31)))
            return np.array([space.sample() for _ in range(count)], space.dtype)
        values = self._generator.standard_normal((count, part.columns.stop - part.columns.start))
        if normalizer:
            scale, shift = (x[part.columns].numpy() for x in (normalizer.scale, normalizer.shift))
            values = values / scale + shift
        values = values.reshape(count, *space.shape).clip(space.low, space.high)
        return (values if space.low.dtype.kind == "f" else values.round()).astype(np.float32)

    def _structure(self, structure: Sets) -> object:
        elements, count = self._elements(structure.elements)
        if structure.edges is None:
            if getattr(structure.space, "stack", False):
                return elements
            inner = structure.elements.element
            assert inner is not None
            columns = [tree.pick(elements, part.path) for part in structure.elements.parts]
            return [tree.assemble(inner, iter(row)) for row in zip(*columns, strict=True)]
        edges, links = self._elements(structure.edges)
        ends = self._generator.integers(count, size=(links, 2))
        self._inputs[name_of_links(structure)][:links] = ends
        return spaces.GraphInstance(elements, edges, ends)

    def _elements(self, layout: SetLayout) -> tuple[Any, int]:
        count, columns = int(self._generator.integers(1, layout.capacity + 1)), []
        self._inputs[name_of_mask(layout)][:count] = True
        for part in layout.parts:
            columns.append(self._numbers(part, self._normalizers.get(layout.vector), count))
            self._inputs[name_of_part(part)][:count] = columns[-1]
        if layout.element is None:
            return None, count
        return tree.assemble(layout.element, iter(columns)), count

    def _draw_mask(self) -> None:
        mask, actions = self._inputs[ACTION_MASK], self._layout.actions
        mask[:] = self._generator.random(len(mask)) < 0.5
        mask[np.cumsum((0, *actions.categories[:-1]))] = True
        if choosing := self._layout.choosing:
            mask &= self._inputs[name_of_mask(choosing.elements)]

    def _draw_memory(self) -> tuple[np.ndarray, np.ndarray]:
        state = self._generator.uniform(-1, 1, self._greedy.agent.state_size)
        if previous := self._layout.observations.previous_action:
            state = np.hstack([state, previous.draw_at_random(self._generator, 1, None)[0], 1])
        self._inputs[STATE][:] = state
        self._inputs[EPISODE_START][...] = self._generator.random() < 0.3
        return self._inputs[STATE][None].copy(), self._inputs[EPISODE_START][None]
