"""The state that the user's code keeps in a run's parts, and what a checkpoint cannot hold."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from briskrl.app.critic_warmup import CriticWarmup
from briskrl.app.evaluation import EvaluationSuites
from briskrl.definitions import is_built_in
from briskrl.envs.contract import Envs
from briskrl.interfaces import Sampler
from briskrl.learner import Learner
from briskrl.sampling.asynchronous.sampler import AsyncSampler
from briskrl.state import State
from briskrl.storage.attributes import Attributes
from briskrl.storage.optimizer_state import OptimizerState


class UserState:
    """What must be put back after the callbacks' `on_start`, which may create or reset it.

    It is the checkpoint's `frozen` entry, and completes the loading of the others.
    """

    def __init__(
        self,
        attributes: Attributes,
        optimizers: list[OptimizerState],
        agents: Mapping[str, nn.Module],
        warmup: CriticWarmup,
    ) -> None:
        self.attributes, self._optimizers = attributes, optimizers
        self._agents, self._warmup = nn.ModuleList(agents.values()), warmup
        self._toggled: dict[str, bool] = {}
        self._learning = self._learning_now()
        self._shapes = self._shapes_now()

    def _learning_now(self) -> dict[str, bool]:
        waiting = set(self._warmup.frozen)
        return {
            name: x.requires_grad or x in waiting for name, x in self._agents.named_parameters()
        }

    def _shapes_now(self) -> dict[str, torch.Size]:
        return {name: each.shape for name, each in self._agents.named_parameters()}

    def start(self) -> None:
        self._learning, self._shapes = self._learning_now(), self._shapes_now()
        for name, parameter in self._agents.named_parameters():
            parameter.requires_grad_(self._toggled.get(name, parameter.requires_grad))
        restored = self.attributes.start()
        # A scheduler's constructor sets the rates to those of its first step.
        has_scheduler = any(isinstance(x, torch.optim.lr_scheduler.LRScheduler) for x in restored)
        for optimizer in self._optimizers:
            optimizer.finish_loading(again=has_scheduler)

    def state_dict(self) -> State:
        """Return whether each parameter learns, of those that were frozen or thawed in training."""
        now = self._learning_now().items()
        return {
            name: x for name, x in now if name in self._toggled or x != self._learning.get(name)
        }

    def load_state_dict(self, state: State) -> None:
        self._toggled = state

    def unsaved(self) -> Iterator[str]:
        yield from (f"any change in {name}" for name in self.attributes.unsaved)
        if self._shapes_now() != self._shapes:
            yield "everything, unless on_start gives the agent the layers that it has now"


def attributes_of(
    agents: Mapping[str, nn.Module],
    learners: Mapping[str, Learner],
    helpers: Mapping[str, object],
    device: torch.device,
) -> Attributes:
    """Return the attributes of each policy's parts, and of those helpers that are the user's."""
    parts: dict[str, object] = {}
    for name, learner in learners.items():
        ppo = getattr(learner, "ppo", None)
        loss = getattr(ppo, "loss_function", None)
        own = {"agent": agents[name], "learner": learner, "ppo": ppo}
        own |= {"loss settings": getattr(ppo, "settings", None)}
        own |= {"loss": None if is_built_in(loss) else loss}
        parts |= {f"{role} {name}".strip(): each for role, each in own.items() if each is not None}
    for role, each in helpers.items():
        if each is not None and (role == "reward_model" or not is_built_in(each)):
            parts[role] = each
    optimizers = [each.optimizer for each in learners.values()]
    return Attributes(parts, optimizers, device, whole=["reward_model"])


def unsaved_in_envs(
    envs: Envs, suites: EvaluationSuites | None, seeded: bool, sampler: Sampler
) -> Iterator[str]:
    """Name what a resume would lose of the environments. `seeded` is as the scheduler's."""
    if not seeded:
        if not getattr(sampler, "saves_episodes", False):
            yield "the episodes in progress, which are not seeded one by one"
    elif suites and not (suites.behaviour.repeats or suites.behaviour.has_whole_state):
        yield (
            "the episodes in progress, and whatever the environment keeps between episodes,"
            " unless state_dict and load_state_dict hold all of that"
        )
    elif suites and suites.behaviour.draws_globally:
        yield "the episodes in progress, since the environment draws from a global generator"
    if isinstance(sampler, AsyncSampler):
        yield "the order of events, with sampler=async"
    yield from envs.unsaved()
    if suites:
        yield from suites.envs.unsaved()
