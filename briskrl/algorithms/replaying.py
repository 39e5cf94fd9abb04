"""What the off-policy `Algorithm`s share: their keys, their checks, and building a learner."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, cast

from briskrl.agents import Agent
from briskrl.algorithm import BUILT_IN, DISCOUNTS, Algorithm
from briskrl.algorithms.networks import NetworkOptions, OffPolicyAgent
from briskrl.algorithms.off_policy import OffPolicyLearner, OffPolicyParts
from briskrl.config import DEFAULT_MINIBATCH_SIZE, Config, Schedules
from briskrl.errors import UserError, warn
from briskrl.learner import Learner
from briskrl.memory import require_minibatch_room
from briskrl.policies import Parts
from briskrl.replay.buffer import ReplayBuffer
from briskrl.replay.settings import ReplaySettings
from briskrl.spaces.layout import Layout


class OffPolicyAlgorithm(Algorithm):
    """Its agent and its learner both get its section, as `settings`."""

    shared_keys = Algorithm.shared_keys | {"replay_buffer", "dataset.replay"}
    search_space: ClassVar[Mapping[str, str]] = {**Algorithm.search_space, "gamma": DISCOUNTS}
    longest_log_interval, longest_eval_interval = 2000, 10_000

    def check(self, config: Config) -> None:
        replay = self.read(ReplaySettings)
        if config.exploration == "gsde":
            raise UserError("exploration=gsde is for on-policy algorithms. Use white or colored.")
        if self.read(Schedules).learning_rate == "adaptive":
            raise UserError("Off-policy, there is no KL divergence for an adaptive rate to follow.")
        if replay.hindsight and replay.n_step > 1:
            raise UserError(
                "replay_buffer.hindsight needs replay_buffer.n_step=1: the later actions were"
                " taken for another goal."
            )
        if replay.hindsight and config.frame_stack > 1:
            raise UserError("replay_buffer.hindsight needs frame_stack=1, or goals would stack.")

    @classmethod
    def derived_settings(cls, flat: Mapping[str, Any], given: frozenset[str]) -> dict[str, object]:
        is_derived = flat["replay_buffer_hindsight"] and "replay_buffer_n_step" not in given
        return {"replay_buffer_n_step": 1} if is_derived else {}

    def agent(self, layout: Layout, network: Mapping[str, Any]) -> Agent:
        if isinstance(self.agent_class, type):
            self._require_own_agent(self.agent_class)
        return self.agent_class(layout, NetworkOptions.of(network), self.settings)

    def _require_own_agent(self, found: type) -> None:
        if not issubclass(found, OffPolicyAgent):
            wanted = type(self).agent_class
            raise UserError(
                f"algorithm={self.config.algorithm} needs a {wanted.__module__}.{wanted.__name__},"
                f" and build_agent gives a {found.__name__}. Subclass that one, or give your"
                " network as `encoder`."
            )

    def learner(self, parts: Parts) -> Learner:
        self._require_own_agent(type(parts.agent))
        classes = self.learner_class, type(self).learner_class
        kind, usual = (getattr(each, "checkpoint_key", None) for each in classes)
        if kind in BUILT_IN and kind != usual:
            raise UserError(
                f"learner_class is a learner for algorithm={kind}, and this is {usual}."
            )
        replay, size = (
            self.read(ReplaySettings),
            self.config.minibatch_size or DEFAULT_MINIBATCH_SIZE,
        )
        warn_if_never_learning(replay, self.config)
        require_minibatch_room(
            size * sum(self.sequences() or [1]), parts.agent, parts.rollouts.device
        )
        buffer = parts.call("build_replay_buffer")
        if not isinstance(buffer, ReplayBuffer):
            raise UserError(
                "build_replay_buffer must return a briskrl.replay.buffer.ReplayBuffer, not a"
                f" {type(buffer).__name__}."
            )
        own = OffPolicyParts(
            cast(OffPolicyAgent, parts.agent),
            parts.optimizer,
            parts.rollouts,
            buffer,
            parts.engine,
            parts.group,
            parts.generator,
            minibatch_size=size,
            start=replay.start,
            updates_per_frame=replay.updates_per_frame,
        )
        return self.learner_class(own, self.settings)

    def trial(self, num_envs: int, affordable_frames: int) -> tuple[dict[str, object], int]:
        """Two rounds if they are cheap, and in any case enough for two gradient steps."""
        replay, rounds = self.read(ReplaySettings), 2 * OffPolicyLearner.frames_per_round
        burn_in, length = self.sequences() or (0, 0)
        steps = replay.n_step + self.config.frame_stack + burn_in + 2 * length
        rate = replay.updates_per_frame
        frames = max(steps * num_envs + 2 / rate, min(rounds, rounds / rate, 2 * affordable_frames))
        changes = {"replay_buffer_start": 0, "minibatch_size": self.config.minibatch_size}
        return dict(changes), math.ceil(frames)


class ActorCriticAlgorithm(OffPolicyAlgorithm):
    shared_keys = OffPolicyAlgorithm.shared_keys | {"exploration", "noise_beta", "critic_only_keys"}
    shared_keys |= {"critic_hidden_size", "critic_learning_rate", "multi_agent.central_critic"}


def warn_if_never_learning(replay: ReplaySettings, config: Config) -> None:
    if replay.start >= (config.num_frames or math.inf):
        warn(
            f"nothing will be learnt: replay_buffer.start={replay.start} is not below"
            f" num_frames={config.num_frames}."
        )
