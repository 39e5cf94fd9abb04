"""A few inputs with a policy's outputs. They show whether other code gives the same policy."""

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent, noise_layout_of
from briskrl.networks.normalizers import normalizers_of
from briskrl.seeding import separate_randomness
from briskrl.spaces.observations import PREVIOUS_ACTION
from briskrl.state import State
from briskrl.storage.weights import cpu_copy

_ROWS = 4
_TOLERANCE = 1e-4  # far above the rounding of another machine
_DENSITY_TOLERANCE = 1e-2  # a small deviation magnifies that of the mean


def make_probes(agent: Agent, weights: State) -> State | None:
    """Probe a copy, which has these weights. Return None if the agent refuses invented inputs."""
    try:
        copied = cpu_copy(agent)
        copied.load_state_dict(weights)
        inputs = _random_inputs(copied)
        outputs = _outputs(copied, inputs)
        inputs["actions"] = outputs["sampled actions"]
        return {"inputs": inputs, "outputs": _outputs(copied, inputs)}
    except Exception:  # the user's code may raise anything, and the run must still be saved
        return None


def find_difference(agent: Agent, probes: State) -> str | None:
    """Say how the agent's outputs differ from the saved ones, if they do."""
    try:
        outputs = _outputs(cpu_copy(agent), probes["inputs"])
    except Exception as error:
        return f"it fails on the saved inputs ({type(error).__name__}: {error})"
    actions = agent.layout.actions
    for name, saved in probes["outputs"].items():
        found, tolerance = outputs[name], _TOLERANCE
        if name.endswith("actions"):  # rounding may tip a choice; its probability is compared
            found, saved = (each[:, len(actions.categories) :] for each in (found, saved))
        if name == "log probabilities" and actions.continuous:
            tolerance = _DENSITY_TOLERANCE
        if found.shape != saved.shape:
            return f"its {name} have another shape"
        scale = 1 + saved.nan_to_num(0, 0, 0).abs().max().item() if saved.numel() else 1
        if not torch.allclose(found, saved, 0, tolerance * scale, equal_nan=True):
            return f"its {name} differ by up to {(found - saved).abs().max():.2g}"
    return None


def _random_inputs(agent: Agent) -> State:
    layout, generator = agent.layout.observations, np.random.default_rng(0)
    fields = layout.allocate(_ROWS)
    normalizers = normalizers_of(agent)
    for name in layout.vectors:
        fields[name][:] = generator.standard_normal(fields[name].shape)
        if normalizer := normalizers.get(name):
            fields[name] = fields[name] / normalizer.scale.numpy() + normalizer.shift.numpy()
    for structure in layout.structures:
        structure.draw(fields, generator)
    for part in layout.parts:
        columns = fields[part.field][:, part.columns]
        if part.field == "index":
            columns[:] = layout.draw_index(part, generator, (_ROWS,))
        elif part.field == "text":
            columns[:] = generator.integers(1, 2**16, columns.shape)
        else:
            if part.field != "vector":
                columns[:] = generator.random(columns.shape) * (255 if columns.itemsize == 1 else 1)
            low, high = getattr(part.space, "low", 0), getattr(part.space, "high", 1)
            flat = columns.reshape(_ROWS, -1).clip(np.ravel(low), np.ravel(high))
            is_whole = np.dtype(part.space.dtype).kind != "f"
            columns[:] = (np.rint(flat) if is_whole else flat).reshape(columns.shape)
    for name in fields.keys() & {"mask", PREVIOUS_ACTION}:
        fields[name][:] = 1
    return {
        "observations": {name: torch.from_numpy(field) for name, field in fields.items()},
        "state": torch.from_numpy(generator.random((_ROWS, agent.state_size), np.float32)) - 0.5,
        "noise": torch.from_numpy(noise_layout_of(agent).draw(generator, _ROWS)),
    }


@torch.no_grad()
def _outputs(agent: Agent, inputs: State) -> dict[str, Tensor]:
    observations = {name: field.clone() for name, field in inputs["observations"].items()}
    with separate_randomness(0):
        starts = torch.zeros(len(inputs["state"]), dtype=torch.bool)
        policy, values, state = agent(observations, inputs["state"].clone(), starts)
        outputs = {
            "greedy actions": policy.mode(),
            "sampled actions": policy.sample(inputs["noise"]),
        }
        if "actions" in inputs:
            outputs["log probabilities"] = policy.log_prob(inputs["actions"])
    outputs |= {"values": values, "recurrent states": state}
    return {name: each.float() for name, each in outputs.items()}
