"""The base class of every algorithm: its keys, its defaults and its parts. See examples/pqn.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, make_dataclass
from functools import partial
from typing import Any, ClassVar, Self

import torch

from briskrl.agents import Agent
from briskrl.config import Config, check_minibatches
from briskrl.envs.contract import Envs
from briskrl.envs.games.search import SearchSettings
from briskrl.errors import UserError
from briskrl.interfaces import Sampler
from briskrl.learner import Learner
from briskrl.memory import require_room
from briskrl.policies import Parts, Policies
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.settings.options import Option, Section, options_of, read_section
from briskrl.spaces.layout import Layout

# The defaults of each are in conf/algorithm, where Hydra can show them.
BUILT_IN = {
    "ppo": "briskrl.algorithms.on_policy:PPOAlgorithm",
    "a2c": "briskrl.algorithms.on_policy:A2CAlgorithm",
    "impala": "briskrl.algorithms.on_policy:IMPALAAlgorithm",
    "dqn": "briskrl.algorithms.dqn:DQNAlgorithm",
    "r2d1": "briskrl.algorithms.r2d1:R2D1Algorithm",
    "sac": "briskrl.algorithms.sac:SACAlgorithm",
    "td3": "briskrl.algorithms.td3:TD3Algorithm",
    "ddpg": "briskrl.algorithms.td3:DDPGAlgorithm",
    "alphazero": "briskrl.algorithms.alphazero:AlphaZeroAlgorithm",
    "bc": "briskrl.algorithms.bc:BCAlgorithm",
}
# Groups of shared keys. A section's name stands for all its keys.
EPISODE_KEYS = frozenset({"curriculum", "failure_buffer", "stagger_steps", "sampler", "actors"})
INPUT_KEYS = frozenset(
    {"normalize_reward", "reward_clip", "observe_previous_action", "use_action_masks"}
)
REWARD_KEYS = frozenset(
    {"gamma", "reward_model", "reward_model_weight", "env_reward_weight", "gail", "rnd"}
)
GAME_KEYS = frozenset({"multi_agent.policies"}) | {
    f"self_play.{key}" for key in ("pool_size", "interval", "sampling", "opponent", "share")
}
DISCOUNTS = "choice(0.9, 0.95, 0.98, 0.99, 0.995, 0.999)"  # for a `search_space`


class Algorithm(ABC):
    """Builds its own agent, rollout storage, sampler and learner. Only `learner` has no default.

    Attributes:
        Settings: its section of the config, a dataclass of `option`s. The section's name is that
            dataclass's `section`, or else this class's name in lower case.
        shared_keys: which it takes of the common keys that some built-in algorithm does not.
        defaults: its values for any keys. A subclass's are laid over its parent's.
        search_space: what `sweep=optuna` searches if the user names no key, in Hydra's syntax.
        config, settings: the run's values of the keys that are in no section, and of its own.
    """

    Settings: type = make_dataclass("Settings", [])
    shared_keys: ClassVar[frozenset[str]] = EPISODE_KEYS | INPUT_KEYS | REWARD_KEYS | GAME_KEYS
    defaults: ClassVar[Mapping[str, object]] = {}
    search_space: ClassVar[Mapping[str, str]] = {"learning_rate": "tag(log, interval(3e-5, 3e-3))"}
    # An override of a hook may put a subclass in the place of these two.
    agent_class: Callable[..., Agent] = Agent
    learner_class: Callable[..., Learner]
    rollouts_class: Callable[..., RolloutStorage] = RolloutStorage

    def __init_subclass__(cls) -> None:
        parent = super(cls, cls).Settings  # type: ignore[misc]
        if fields(parent) and not issubclass(cls.Settings, parent):
            raise UserError(f"{cls.__name__}.Settings must subclass its parent's Settings.")
        if "__dataclass_fields__" not in vars(cls.Settings):  # or its keys would be missed
            dataclass(cls.Settings)

    def __init__(self, flat: Mapping[str, Any]) -> None:
        self.flat = flat
        self.config = self.read(Config)
        self.settings: Any = read_section(self.Settings, flat, self._section())

    @classmethod
    def _section(cls) -> str:
        return next(each for each in cls.__mro__ if "Settings" in vars(each)).__name__.lower()

    @classmethod
    def options(cls) -> list[Option]:
        return list(options_of(cls.Settings, cls._section()).values())

    def read(self, section: type[Section]) -> Section:
        return read_section(section, self.flat)

    def using(self, **changes: object) -> Self:
        """Return a copy with other values of keys, or another `agent_class` or `learner_class`."""
        copied = type(self)({**self.flat, **changes})
        vars(copied).update({k: x for k, x in changes.items() if x and k not in self.flat})
        return copied

    # What an algorithm defines

    def check(self, config: Config) -> None:  # noqa: B027 (optional)
        """Raise `UserError` for settings that it cannot serve. Nothing has been built yet."""

    def callbacks(self) -> list[object]:
        """Return those that are a part of the method. They come before the user's."""
        return []

    def limits(self) -> dict[str, float]:
        """Return the most that metrics may be for a policy to count, as in {"sum/cost": 25}."""
        return {}

    def agent(self, layout: Layout, network: Mapping[str, Any]) -> Agent:
        """`network` has the keyword arguments of `Agent`."""
        return self.agent_class(layout, **network)

    def rollouts(
        self, steps: int, envs: Envs, agent: Agent, device: torch.device
    ) -> RolloutStorage:
        storage = partial(self.rollouts_class, steps, envs.num_envs, envs.layout, agent.state_size)
        require_room(storage(torch.device("meta")), device)
        return storage(device)

    def sampler(self, parts: Parts, scheduler: EpisodeScheduler) -> Sampler:
        return parts.policies.sampler(parts, scheduler, self.flat)

    @abstractmethod
    def learner(self, parts: Parts) -> Learner: ...

    def minibatch_size(self, parts: Parts) -> int:
        """Return what `minibatch_size` or `num_minibatches` comes to, for these parts."""
        return check_minibatches(parts.envs.moves_per_step, self.flat)

    # What few algorithms change

    decays_learning_rate = False  # with `schedule.learning_rate=auto`
    longest_log_interval, longest_eval_interval = 10_000, 50_000  # that `auto` stands for
    has_usual_agent = False  # so that a `load_path` of this built-in one does not choose it too

    @classmethod
    def derived_settings(cls, flat: Mapping[str, Any], given: frozenset[str]) -> dict[str, object]:
        """Return the values that follow from other keys. They are stored with the run.

        Args:
            given: the keys that the user has set, or an earlier run hands down.
        """
        return {}

    @classmethod
    def defaults_after(cls, later: type["Algorithm"], flat: Mapping[str, Any]) -> dict[str, object]:
        """Return the defaults of a run that is given this algorithm's policy as `load_path`."""
        return {}

    def defaults_for(self, policies: Policies) -> dict[str, object]:
        """Return the defaults that depend on the environment, once that is built."""
        return {}

    def log_std_init(self, layout: Layout) -> float:
        """Return what `auto` stands for."""
        return 0.0

    def sequences(self) -> tuple[int, int] | None:
        """Return the burn-in and the length of what it replays, if those are sequences."""
        return None

    def search(self) -> SearchSettings | None:
        """Return how it searches a game's tree for each move, if it does."""
        return None

    def trial(self, num_envs: int, affordable_frames: int) -> tuple[dict[str, object], int]:
        """For `mode=check`, return the settings and the fewest frames with which it soon learns."""
        return {}, 0
