"""The learners of several policies, as the one learner that the training loop knows."""

from collections.abc import Callable, Mapping
from functools import cached_property
from statistics import fmean

import numpy as np

from briskrl.backends.contract import BackendInfo
from briskrl.errors import UserError
from briskrl.interfaces import Actor
from briskrl.learner import Learner
from briskrl.replay.buffer import ReplayBuffer
from briskrl.rollouts import RolloutStorage
from briskrl.state import State
from briskrl.storage.optimizer_state import OptimizerState


class PolicyActors:
    """Each policy's actor. A game's sampler asks them one by one."""

    def __init__(self, actors: Mapping[str, Actor]) -> None:
        self.actors = actors

    def begin(self, noise: np.ndarray) -> None:
        raise TypeError("Several policies act through `actors`.")

    def act(self, step: int, envs: slice | None = None) -> np.ndarray | None:
        raise TypeError("Several policies act through `actors`.")


class PolicyLearners(Learner):
    """Its `agent`, `optimizer` and `rollouts` are the first policy's.

    A statistic is given for each policy, under its name, and as their mean.
    """

    checkpoint_key = "learners"
    sets_mode = True

    def __init__(self, learners: Mapping[str, Learner]) -> None:
        self.learners = learners
        self._first, *_ = everyone = list(learners.values())
        super().__init__(self._first.agent, self._first.optimizer, self._first.rollouts)
        self.averages_over_ranks = all(each.averages_over_ranks for each in everyone)
        self.frames_per_round, self.engine = self._first.frames_per_round, self._first.engine
        self._configured = {name: each.hyperparameters() for name, each in learners.items()}
        self.other_optimizers = {
            name: OptimizerState(each.optimizer, each.agent.named_parameters)
            for name, each in learners.items()
            if each is not self._first  # the run saves that one
        }

    @cached_property
    def actor(self) -> Actor:
        return PolicyActors({name: each.actor for name, each in self.learners.items()})

    @property
    def backend_info(self) -> BackendInfo:
        infos = [each.backend_info for each in self.learners.values()]
        return next((info for info in infos if info.name != "fused"), infos[0])

    def start(self) -> None:
        for learner in self.learners.values():
            learner.start()

    def prepare(self, rollouts: RolloutStorage) -> None:
        for learner in self.learners.values():
            learner.prepare(learner.rollouts)

    def update(self, rollouts: RolloutStorage) -> dict[str, float]:
        return self._joined(_updated)

    def end_round(self) -> dict[str, float]:
        return self._joined(lambda learner: learner.end_round())

    def present_metrics(self) -> dict[str, float]:
        return self._joined(lambda learner: learner.present_metrics())

    def _joined(self, ask: Callable[[Learner], dict[str, float]]) -> dict[str, float]:
        found = {name: ask(learner) for name, learner in self.learners.items()}
        joined = {f"{name}/{key}": x for name, each in found.items() for key, x in each.items()}
        for key in dict.fromkeys(key for each in found.values() for key in each):
            joined[key] = fmean(float(each[key]) for each in found.values() if key in each)
        return joined

    def hyperparameters(self) -> dict[str, float]:
        return self._first.hyperparameters()

    def set_hyperparameter(self, name: str, value: float) -> None:
        """Where a hook has given a policy a value of its own, that keeps its proportion."""
        first, *_ = (each[name] for each in self._configured.values())
        for policy, learner in self.learners.items():
            own = self._configured[policy].get(name)
            if own is not None:
                share = own / first if first and own != first else 1
                learner.set_hyperparameter(name, value * share)

    def state_dict(self) -> State:
        return {
            "learners": {name: each.state_dict() for name, each in self.learners.items()},
            "optimizers": {name: each.state_dict() for name, each in self.other_optimizers.items()},
        }

    def load_state_dict(self, state: State) -> None:
        for name, optimizer in self.other_optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        for name, learner in self.learners.items():
            learner.load_state_dict(state["learners"][name])


def _updated(learner: Learner) -> dict[str, float]:
    if not learner.sets_mode:
        learner.agent.train()
    return learner.update(learner.rollouts)


def one_learner(learners: Mapping[str, Learner]) -> Learner:
    if len(learners) == 1:
        return next(iter(learners.values()))
    if any(isinstance(each.replay_buffer, ReplayBuffer) for each in learners.values()):
        raise UserError(
            f"A run holds one replay buffer, and this game has the policies {', '.join(learners)}."
            " Use algorithm=ppo, or give every agent the same spaces."
        )
    return PolicyLearners(learners)
