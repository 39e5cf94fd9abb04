"""PPO as an `Algorithm`. A2C and IMPALA are presets of its keys. The update is in ppo.py."""

import re
from collections.abc import Callable, Mapping
from typing import ClassVar

from torch import Tensor

from briskrl.agents import Agent, initial_log_std
from briskrl.algorithm import DISCOUNTS, Algorithm
from briskrl.algorithms.anchored_ppo import AnchoredPPOLearner
from briskrl.algorithms.constrained import ConstrainedPPOLearner, Constraining
from briskrl.backends.contract import LossSettings
from briskrl.config import Config
from briskrl.errors import UserError
from briskrl.games.settings import SelfPlaySettings
from briskrl.learner import Learner
from briskrl.policies import Parts, Policies
from briskrl.ppo import PPOLearner, ppo_loss
from briskrl.rollouts import Batch
from briskrl.spaces.layout import Layout

AGENT_KEYS = frozenset({"shared_layers", "recurrent", "recurrent_size", "critic_hidden_size"})
AGENT_KEYS |= {"critic_only_keys", "action_distribution", "scale_actions", "state_dependent_std"}
AGENT_KEYS |= {"log_std_init", "reset_std", "exploration", "gsde_interval", "noise_beta"}
_UPDATE_KEYS = {"ppo_epoch", "num_minibatches", "clip_param", "clip_value", "entropy_coef"}
_UPDATE_KEYS |= {"value_loss_coef", "normalize_advantage", "advantage_noise", "gae_lambda"}
_UPDATE_KEYS |= {"target_kl", "vtrace_rho", "vtrace_c", "critic_warmup_frames"}
_UPDATE_KEYS |= {"critic_learning_rate", "schedule.entropy_coef", "schedule.clip_param"}
_UPDATE_KEYS |= {"schedule.kl_target", "schedule.actor_ramp", "multi_agent.central_critic"}
_UPDATE_KEYS |= {"self_play.kl_coef", "self_play.kl_interval", "constraints"}


class PPOAlgorithm(Algorithm):
    shared_keys = Algorithm.shared_keys | AGENT_KEYS | _UPDATE_KEYS
    learner_class: Callable[..., Learner] = PPOLearner
    decays_learning_rate = has_usual_agent = True
    search_space: ClassVar[Mapping[str, str]] = {
        **Algorithm.search_space,
        "gamma": DISCOUNTS,
        "gae_lambda": "interval(0.8, 1.0)",
        "entropy_coef": "choice(0.0, 0.001, 0.003, 0.01, 0.03)",
    }

    def loss(
        self, agent: Agent, batch: Batch, settings: LossSettings
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return ppo_loss(agent, batch, settings)

    def check(self, config: Config) -> None:
        if config.constraints and config.sampler == "async":
            raise UserError("constraints need sampler=lockstep or alternating, and this is async.")

    def callbacks(self) -> list[object]:
        return [Constraining()] if self.config.constraints else []

    def limits(self) -> dict[str, float]:
        named = (self.config.constraints or {}).items()
        return {re.sub("^-?", r"\g<0>sum/", key): limit for key, limit in named}

    def defaults_for(self, policies: Policies) -> dict[str, object]:
        """Under tanh, self-play settles on its moves before it has learnt to read a board.

        ReLU is no default elsewhere: on MountainCar and Acrobot, some seeds never find the goal.
        """
        return {"activation": "relu"} if policies.take_turns else {}

    def log_std_init(self, layout: Layout) -> float:
        return initial_log_std(layout.actions.continuous)

    def learner(self, parts: Parts) -> Learner:
        self.minibatch_size(parts)  # which refuses one that does not fit
        ppo, self_play = parts.call("build_ppo"), self.read(SelfPlaySettings)
        if type(self).loss is not PPOAlgorithm.loss:
            if ppo.loss_function:
                raise UserError(f"{type(self).__name__} and build_ppo both give a loss. Keep one.")
            ppo.loss_function = self.loss
        limits = self.config.constraints
        if not (self_play.kl_coef or limits):
            return self.learner_class(parts, ppo)
        if self.learner_class is not PPOLearner:
            key = "constraints" if limits else "self_play.kl_coef"
            raise UserError(f"{key} has a learner of its own, in place of yours.")
        if limits:
            return ConstrainedPPOLearner(parts, ppo, self.config)
        return AnchoredPPOLearner(parts, ppo, self_play)


class A2CAlgorithm(PPOAlgorithm):
    decays_learning_rate, log_std_init = False, Algorithm.log_std_init


class IMPALAAlgorithm(A2CAlgorithm):
    pass
