"""Save and load an agent, by the names of the parameters."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from briskrl.agents import Agent
from briskrl.definitions import is_built_in
from briskrl.errors import Mismatch
from briskrl.networks.bounded import ActionScale
from briskrl.spaces.layout import Layout
from briskrl.state import State


def describe_agent(agent: Agent) -> State:
    return {
        "agent": agent.state_dict(),
        "agent_class": type(agent).__name__,  # only ever compared, never imported
        "layout": agent.layout.state_dict(),
        "signature": agent.layout.signature(),
    }


class _DetachingCopies(TorchFunctionMode):
    """A module may keep an activation, which cannot be copied while it is a part of a graph."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_agent(agent: Agent) -> Agent:
    layouts = agent.layout, agent.layout.observations, agent.layout.actions
    with _DetachingCopies():
        return copy.deepcopy(agent, {id(each): each for each in layouts})


def cpu_copy(agent: Agent) -> Agent:
    """Return a copy on the CPU and in evaluation mode, to try on test inputs."""
    return copy_agent(agent).cpu().eval()


def way_to_load(state: State) -> str:
    """Return a sentence that names the trainer through which a checkpoint should be loaded."""
    maker = state["provenance"]["trainer"]
    if maker == "Trainer" and not state["provenance"]["hooks"]:
        return "The plain Trainer made it."
    ways = "its cli(), train(), main() or load_policy()"
    if maker:
        return f"Load it through {maker}, the Trainer subclass that made it: {ways}."
    return f"If a Trainer subclass made it, load it through that: {ways}."


def follow_action_scale(agent: Agent, weights: State, state: State) -> None:
    """Let a Gaussian keep the scale that its weights mean, though the bounds have changed."""
    if not hasattr(agent, "spans_bounds") or hasattr(agent, "action_bounds"):
        return
    if "action_scale.reach" in weights and agent.action_scale is None:
        size = agent.layout.actions.continuous
        device = next(agent.parameters()).device
        agent.action_scale = ActionScale(np.zeros(size), np.ones(size)).to(device)
    elif "action_scale.reach" not in weights and agent.action_scale is not None:
        size = Layout.from_state_dict(state["layout"]).actions.continuous
        weights["action_scale.centre"] = torch.zeros(size)
        weights["action_scale.reach"] = torch.ones(size)


def load_common_weights(agent: Agent, weights: State) -> None:
    """Load those that have the same name and shape here."""
    shapes = {name: getattr(each, "shape", None) for name, each in agent.state_dict().items()}
    common = {k: x for k, x in weights.items() if shapes.get(k, ...) == getattr(x, "shape", None)}
    agent.load_state_dict(common, strict=False)


def load_agent(agent: Agent, state: State) -> None:
    if agent.layout.signature() != state["signature"]:
        raise Mismatch(
            f"The checkpoint is for {state['signature']}, but this environment has"
            f" {agent.layout.signature()}. To take the weights that fit, add load_partial=true."
        )
    if state["agent_class"] != type(agent).__name__:
        way = way_to_load(state)
        if "build_agent" not in state["provenance"]["hooks"] and is_built_in(agent):
            algorithm = state["settings"].get("algorithm", "ppo")
            way = (
                f"It was trained with algorithm={algorithm}, so give that, or leave algorithm out."
            )
        raise Mismatch(
            f"The checkpoint holds a {state['agent_class']}, but this trainer builds a"
            f" {type(agent).__name__}. {way}"
        )
    theirs = copy.copy(state["agent"])
    follow_action_scale(agent, theirs, state)
    if "obs_normalizer.count" in theirs and (normalizer := agent.obs_normalizer) is not None:
        for name in ("count", "clip"):  # each may have an entry for each input
            own = getattr(normalizer, name)
            setattr(normalizer, name, theirs.get(f"obs_normalizer.{name}", own).to(own, copy=True))
    ours = agent.state_dict()
    for name in {**ours, **theirs}:
        shapes = [getattr(each.get(name), "shape", None) for each in (theirs, ours)]
        if shapes[0] != shapes[1]:
            saved, built = ("absent" if shape is None else list(shape) for shape in shapes)
            raise Mismatch(
                f"The checkpoint's network is not this one: {name} is {saved} there and {built}"
                " here. Leave the network's settings out, and they come from the checkpoint; or"
                f" add load_partial=true. {way_to_load(state)}"
            )
    agent.load_state_dict(theirs)
