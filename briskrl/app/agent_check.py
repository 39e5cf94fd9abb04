"""Try an agent of the user's own on a few inputs, before a wrong shape can broadcast in silence."""

import inspect

import numpy as np
import torch

from briskrl.agents import Agent, noise_layout_of
from briskrl.app.routing import Router
from briskrl.errors import UserError, notify
from briskrl.seeding import separate_randomness
from briskrl.storage.weights import cpu_copy


def check_agent(agent: Agent) -> None:
    """Raise if an output has the wrong shape, and name options that its distribution ignores."""
    if type(agent) is Agent:
        return
    if agent.layout.choosing and not _picks_elements(agent):
        raise UserError(
            "choose_from needs an agent that scores each element, as PPO's does through its"
            f" chooser. {type(agent).__name__} has an output for each position."
        )
    name, kind = type(agent).__name__, getattr(agent, "policy_kind", None)
    chosen = kind.chosen() if kind else []
    try:
        copied = cpu_copy(agent)
        shapes = _shapes(copied)
    except Exception as error:  # it may refuse invented inputs. The run shows any real fault
        if chosen and type(agent).build_distribution is not Agent.build_distribution:
            raise UserError(
                f"{chosen[0]} changes the actor's outputs or log_std, and"
                f" {name}.build_distribution fails with it: {error}"
            ) from error
        return
    for output, (found, wanted) in shapes.items():
        if found != wanted:
            problem = f"{name}: for {wanted[0]} rows, {output} is {found}, and not {wanted}."
            if output != "entropy()":
                raise UserError(problem)
            notify(f"{problem} Its mean is used.")
    if kind and kind.exploration == "colored" and not noise_layout_of(agent).beta:
        notify(f"exploration=colored has no effect, since {name} sets its own noise_layout.")
    is_scaled = kind and (kind.action_distribution == "squashed" or agent.action_scale is not None)
    if is_scaled and _has_own_distribution(copied):
        notify(f"{name} builds its own distribution, which is neither squashed nor scaled for it.")


def _picks_elements(agent: Agent) -> bool:
    """Whether it acts on a set with more room than it was built for."""
    larger = agent.layout.with_capacities({k: x + 1 for k, x in agent.layout.capacities.items()})
    if isinstance(agent, Agent) and type(agent).build_distribution is not Agent.build_distribution:
        return False
    fields = {name: torch.from_numpy(field[None]) for name, field in larger.example().items()}
    try:
        with torch.no_grad(), separate_randomness(0):
            state, starts = torch.zeros(1, agent.state_size), torch.ones(1, dtype=torch.bool)
            policy = cpu_copy(agent)(fields, state, starts)[0]
            policy.log_prob(torch.tensor([[larger.actions.logits - 1.0]]))
    except (RuntimeError, IndexError, AttributeError):
        return False
    return True


def _has_own_distribution(copied: Agent) -> bool:
    del copied.policy_kind  # which the built-in `build_distribution` needs
    try:
        _shapes(copied)
    except AttributeError:
        return False
    return True


def dropped_options(agent: Agent, router: Router) -> set[str]:
    """Return the keys that a subclass's constructor neither names nor hands on to `Agent`'s."""
    if type(agent) is Agent or not isinstance(agent, Agent):
        return set()
    constructors = [base.__init__ for base in type(agent).__mro__ if issubclass(base, Agent)]
    own = [each for each in constructors if each is not Agent.__init__]
    named = {name for each in own for name in inspect.signature(each).parameters}
    received = getattr(agent, "received_options", {})
    config = {**router.config, **router.passed}
    differing = {key for key in received if (received[key] or None) != (config[key] or None)}
    return differing - named


@torch.no_grad()
def _shapes(agent: Agent) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    width = agent.layout.actions.width
    rows = width + 2  # so that no axis passes for another
    observations = {
        name: torch.from_numpy(np.stack([field] * rows))
        for name, field in agent.layout.example().items()
    }
    noise = torch.from_numpy(noise_layout_of(agent).draw(np.random.default_rng(0), rows))
    with separate_randomness(0):
        starts = torch.ones(rows, dtype=torch.bool)
        policy, values, _ = agent(observations, torch.zeros(rows, agent.state_size), starts)
        actions = policy.sample(noise)
        found: dict[str, tuple[torch.Tensor, tuple[int, ...]]] = {
            "sample(noise)": (actions, (rows, width)),
            "mode()": (policy.mode(), (rows, width)),
        }
        if actions.shape == (rows, width):
            found["log_prob(actions)"] = policy.log_prob(actions), (rows,)
        found |= {"entropy()": (policy.entropy(), (rows,)), "values": (values, (rows,))}
    return {name: (tuple(tensor.shape), wanted) for name, (tensor, wanted) in found.items()}
