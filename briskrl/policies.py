"""A run's policies, and the parts of each. One agent is a game of one: see `GamePolicies`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from briskrl.agents import Agent, noise_layout_of
from briskrl.backends.engine import BackendOptions, Engine
from briskrl.datasets.source import DatasetSource
from briskrl.distributed import ProcessGroup
from briskrl.envs.adapters.gymnasium_vector import VectorEnvs
from briskrl.envs.contract import Envs
from briskrl.envs.pool import Pool
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.imports import named_by
from briskrl.interfaces import Sampler
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.alternating import AlternatingSampler
from briskrl.sampling.asynchronous.sampler import ActorSettings, AsyncSampler
from briskrl.sampling.evaluation import EvaluationSampler
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.sampling.on_device import DeviceSampler
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.warm_up import warm_up
from briskrl.sampling.worker_side import WorkerSideSampler
from briskrl.seeding import derive_seed
from briskrl.state import State
from briskrl.storage.weights import describe_agent


@dataclass(frozen=True)
class Parts:
    """What one policy's learner is built from.

    Attributes:
        group: the ranks under torchrun. With one process, its methods change nothing.
        generator: for drawing minibatches.
    """

    envs: Envs
    agent: Agent
    optimizer: torch.optim.Optimizer
    rollouts: RolloutStorage
    group: ProcessGroup
    generator: np.random.Generator
    options: BackendOptions
    policies: "Policies"
    dataset: DatasetSource
    _call_hook: Callable[..., Any]

    def call(self, hook: str) -> Any:
        """Call one of the trainer's hooks, such as `build_ppo`, on these parts."""
        own = {"envs": self.envs, "agent": self.agent, "optimizer": self.optimizer}
        return self._call_hook(hook, **own, device=self.rollouts.device)

    @cached_property
    def engine(self) -> Engine:
        """What makes an actor and gradient steps: on the tape, as CUDA graphs or in PyTorch."""
        return Engine(self.agent, self.optimizer, self.options)


class Evaluation(Protocol):
    def play(self, seeds: Sequence[int], task: int = 0) -> list[Episode]: ...


class Policies:
    """The agents and their rollouts. The one of a single agent is named "".

    Attributes:
        helpers: objects of the user's that take part, by a name for the checkpoint.
        episode_columns: what episodes.csv lists beside the usual.
        take_turns: whether they play a turn-based game.
    """

    episode_columns: tuple[str, ...] = ()
    take_turns = False

    def __init__(self, envs: Envs) -> None:
        self.envs = envs
        self.agents: dict[str, Agent] = {}
        self.rollouts: dict[str, RolloutStorage] = {}
        self.helpers: dict[str, object] = {}

    def views(self) -> dict[str, Envs]:
        """Return what the hooks get as `envs`, for each policy."""
        return {"": self.envs}

    def add_rollouts(self, name: str, rollouts: RolloutStorage) -> None:
        self.rollouts[name] = rollouts

    def warm_up(self, scheduler: EpisodeScheduler) -> None:
        """Give each observation normaliser its first statistics."""
        warm_up(self.agents[""], self.envs, scheduler)

    def sampler(
        self, parts: Parts, scheduler: EpisodeScheduler, config: Mapping[str, Any]
    ) -> Sampler:
        envs, rollouts, noise = parts.envs, parts.rollouts, noise_layout_of(parts.agent)
        criterion = SuccessCriterion(config["success_return"])
        common = rollouts, scheduler, criterion, config["stagger_steps"]
        if isinstance(envs, VectorEnvs) and envs.device:
            seed = derive_seed(scheduler.run_seed, scheduler.rank, "actions")
            return DeviceSampler(envs, rollouts, seed, criterion, config["stagger_steps"], noise)
        if isinstance(envs, Pool):
            if config["sampler"] == "async":
                actors = ActorSettings(**named_by(ActorSettings, config))
                return AsyncSampler(envs, *common, parts.agent, actors)
            if config["sampler"] == "alternating":
                return AlternatingSampler(envs, *common, noise)
            # Sending the weights to the workers costs more than a few steps win back.
            if envs.allows_worker_side_inference and rollouts.steps > 4:
                return WorkerSideSampler(envs, *common, noise)
        return LockstepSampler(envs, *common, noise)

    # Evaluation

    def prepare_evaluation(self, envs: Envs) -> None:
        pass

    def evaluation(self, sampler: EvaluationSampler) -> Evaluation:
        """Return what plays a pass, given what would play it for one agent."""
        return sampler

    def metrics(self, played: Mapping[str, list[Episode]]) -> dict[str, float]:
        """Return any further metrics of a pass, whose episodes are given by their prefix."""
        return {}

    def are_ranked_by(self, metric: str) -> bool:
        """Whether an earlier policy with a higher score may be the better one."""
        return True

    def describe(self) -> Iterator[str]:
        """Yield lines for the start of a run."""
        yield from ()

    # Checkpoints

    def state_dict(self) -> State:
        return {"opponents": {}, **describe_agent(next(iter(self.agents.values())))}

    def states_in(self, checkpoint: State) -> dict[str, State]:
        """Return the checkpoint for each policy, as if that were its only agent."""
        return {"": checkpoint}


def saved_policies(checkpoint: State) -> dict[str, State]:
    """As `Policies.states_in`, for the policies that the checkpoint itself has."""
    names = checkpoint["game"]["policies"] if "game" in checkpoint else [""]
    return {name: checkpoint | checkpoint.get("policies", {}).get(name, {}) for name in names}
