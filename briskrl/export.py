"""Write a policy as ONNX: from raw observations to the greedy action that the environment takes."""

import json
import logging
import sys
import traceback
import warnings
from collections.abc import Sequence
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
from briskrl.errors import UserError, notify
from briskrl.extras import require
from briskrl.networks.memory import Memory
from briskrl.policy import Policy
from briskrl.spaces import tree
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import PREVIOUS_ACTION
from briskrl.spaces.parts import Part
from briskrl.spaces.text import tokenize
from briskrl.storage.files import write_atomically, writing
from briskrl.storage.weights import cpu_copy

_SAMPLES = 16


def _name(prefix: str, path: tree.Path) -> str:
    return tree.dotted((prefix, *path))


class _NoMemory(nn.Module):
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
        agent.add_module("critic_memory", _NoMemory(memory.size))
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


class _Greedy(nn.Module):
    """What `Policy.predict` does, in tensors alone."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.agent = agent = _without_critics_memory(cpu_copy(policy.agent))
        self._acting, self.state_size = Acting(agent), policy.state_size
        self.front = policy.front
        self.layout: Layout = agent.layout
        self.parts = [part for part in self.layout.observations.parts if not part.critic_only]
        self.inputs = [_name("observation", part.path) for part in self.parts]
        self.outputs = [_name("action", path) for path, _ in tree.leaves(self.layout.action_space)]
        if self.layout.masked:
            self.inputs.append("action_mask")
        if self.state_size:
            self.inputs += ["state", "episode_start"]
            self.outputs.append("next_state")

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, count = dict(zip(self.inputs, tensors, strict=True)), tensors[0].shape[0]
        fields = self._fields(given, count)
        if self.front and "vector" in fields:
            fields["vector"] = self.front(fields["vector"])
        state = given.get("state", torch.zeros(count, 0))
        starts = given.get("episode_start", torch.zeros(count, dtype=torch.bool))
        size, state = self.agent.state_size, state.masked_fill(starts[:, None], 0)  # a NaN too
        if observes_action := self.state_size > size:
            state, fields[PREVIOUS_ACTION] = state[:, :size], state[:, size:]
        with _AnyBatchSize(tensors):
            policy, state = self._acting.policy(fields, state, starts)
            rows = policy.mode().float()  # a further call, at which the last line is judged
        if observes_action:
            memory = [state] if size else []
            state = torch.cat([*memory, rows, torch.ones(count, 1)], dim=1)
        return (*self._actions(rows), state) if self.state_size else tuple(self._actions(rows))

    def _fields(self, given: dict[str, Tensor], count: int) -> dict[str, Tensor]:
        layout, pieces = self.layout.observations, dict[str, list[Tensor]]()
        for part in layout.parts:
            value = given.get(_name("observation", part.path))
            if value is None:  # only the critic reads it
                blank = torch.from_numpy(layout.allocate(1)[part.field][:, part.columns])
                value = blank.expand(count, *blank.shape[1:])
            elif part.field == "vector":
                value = value.reshape(count, -1).float()
            elif part.field == "text":
                value = value.int()
            elif part.field == "index":
                digits = layout.digits[part.path]
                lowest, entries, places, sizes, positions = (
                    torch.tensor(getattr(digits, name))
                    for name in ("lowest", "entries", "places", "sizes", "positions")
                )
                value = (
                    positions + (value.reshape(count, -1) - lowest)[:, entries] // places % sizes
                ).int()
            pieces.setdefault(part.field, []).append(value)
        mask = {"mask": given["action_mask"]} if self.layout.masked else {}
        return {field: torch.cat(each, dim=1) for field, each in pieces.items()} | mask

    def _actions(self, rows: Tensor) -> list[Tensor]:
        actions = []
        for space, columns in self.layout.actions.leaf_columns():
            if isinstance(space, spaces.Box):
                low, high = (
                    torch.tensor(each).flatten().float() for each in (space.low, space.high)
                )
                action = rows[:, columns].clamp(low, high)
                action = action if space.low.dtype.kind == "f" else action.round().long()
            else:
                lowest = torch.tensor(np.ravel(getattr(space, "start", 0))).long()
                action = rows[:, columns].long() + lowest
            actions.append(action.reshape(-1, *(space.shape or ())))
        return actions

    def texts(self, part: Part, count: int) -> list[str]:
        most = min(3, self.layout.observations.text_length)
        words = range(part.columns.start, part.columns.start + most)
        return [" ".join(f"w{row}_{word}" for word in words) for row in range(count)]

    def sample(self, count: int) -> dict[str, np.ndarray]:
        """Draw inputs, in the types that the model takes."""
        generator, samples = np.random.default_rng(count), list[np.ndarray]()
        for part in self.parts:
            if part.field == "text":
                length = self.layout.observations.text_length
                samples.append(np.array([tokenize(x, length) for x in self.texts(part, count)]))
                continue
            part.space.seed(count)
            stored_as = self.layout.observations.fields[part.field][1]
            dtype = np.dtype("int64") if part.field == "index" else stored_as
            samples.append(np.array([part.space.sample() for _ in range(count)], dtype))
        if self.layout.masked:
            samples.append(generator.random((count, self.layout.actions.logits)) < 0.5)
            samples[-1][:, np.cumsum(self.layout.actions.categories) - 1] = True
        if self.state_size:
            state = generator.uniform(-1, 1, (count, self.agent.state_size))
            if previous := self.layout.observations.previous_action:
                rows = previous.draw_at_random(generator, count, None)
                state = np.column_stack([state, rows, np.ones(count)])
            samples.append(state.astype(np.float32))
            samples.append(generator.random(count) < 0.3)
        return dict(zip(self.inputs, samples, strict=True))


def export_onnx(policy: Policy, path: Path, wrappers: Sequence[str] = ()) -> None:
    """Write the model, once onnxruntime has shown that it acts as the policy does.

    Args:
        wrappers: those that it was trained under, innermost first. They stay outside it.
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "onnx", "mode=export")
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    if path.exists() and b"wrappers" not in path.read_bytes():
        raise UserError(f"{path} is not an export of briskrl's, and is kept. Move it away.")
    greedy = _Greedy(policy).eval()
    example = tuple(map(torch.from_numpy, greedy.sample(3).values()))
    batch = torch.export.Dim("batch")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program: Any = torch.onnx.export(
                greedy,
                example,
                input_names=greedy.inputs,
                output_names=greedy.outputs,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(f"PyTorch cannot export this agent: {error.__cause__}") from None
    ClearMetadataAndDocStringPass()(program.model)  # each node notes its source file's path
    program.model.metadata_props["wrappers"] = json.dumps(list(wrappers))
    model = program.model_proto.SerializeToString()
    _check(model, greedy, policy)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, model)
    notify(f"wrote {path}: {', '.join(greedy.inputs)} -> {', '.join(greedy.outputs)}.")
    if wrappers:
        notify(
            f"the policy was trained under {', '.join(wrappers)}, and these are not inside the"
            " model. Apply them to its observations and actions yourself."
        )


def _check(model: bytes, greedy: _Greedy, policy: Policy) -> None:
    import onnxruntime

    inputs = greedy.sample(_SAMPLES)
    found = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(
        None, inputs
    )
    space = policy.observation_space
    texts = {part.path: greedy.texts(part, _SAMPLES) for part in greedy.layout.observations.texts}
    parts = (
        texts.get(path, inputs.get(_name("observation", path))) for path, _ in tree.leaves(space)
    )
    memory = inputs.get("state"), inputs.get("episode_start")
    action, state = policy.predict(
        tree.assemble(space, parts), *memory, True, inputs.get("action_mask")
    )
    expected = [tree.pick(action, path) for path, _ in tree.leaves(policy.action_space)]
    if state is not None and isinstance(getattr(greedy.agent, "critic_memory", None), _NoMemory):
        state[:, greedy.agent.state_size // 2 : greedy.agent.state_size] = 0
    expected.append(state)
    for name, ours, theirs in zip(greedy.outputs, expected, found, strict=False):
        # Rounding may tip a near tie between two choices, so one sample may differ.
        differs = ~np.isclose(theirs, ours, 1e-3, 1e-4).reshape(_SAMPLES, -1).all(axis=1)
        if differs.sum() > 1:
            raise UserError(
                f"In onnxruntime, {name} differs from the policy's. Nothing was written."
            )
