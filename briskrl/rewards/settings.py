"""The keys of learned rewards."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from briskrl.settings.options import option

RewardModelSetting = Literal["gail", "rnd"] | dict[str, Any] | str | Callable[..., object] | None


# fmt: off
@dataclass
class RewardSettings:
    """Learned rewards."""

    needs = staticmethod(lambda run: run.rewards)
    reward_model: RewardModelSetting = option(None, "A learned reward: gail imitates the dataset; rnd adds a novelty bonus; or your own RewardModel, as an import path or a mapping with a _target_.", names_code=True)
    reward_model_weight: float = option(1.0, "The weight of the reward model's output in the training reward.")
    env_reward_weight: float | None = option(None, "The weight of the environment's reward when there is a reward model. null means 0 with gail, and 1 otherwise.")


@dataclass
class GAILSettings:
    """With reward_model=gail."""

    section = "gail"
    needs = staticmethod(lambda run: run.reward_model == "gail")
    inputs: Literal["action", "pairs", "final"] = option("action", "The discriminator's input: action for an observation and its action; pairs for an observation and the next one; final for an episode's final observation, which is rewarded at the end.")
    keys: list[str] = option([], "The keys of a Dict observation that the discriminator sees, including any that it is conditioned on. Empty means all.")
    hidden_size: list[int] = option([64, 64], "The widths of the discriminator's hidden layers.", least=1, most=65_536)
    learning_rate: float = option(3e-4, "The discriminator's learning rate (Adam).", least=0)
    minibatch_size: int = option(128, "Expert samples per gradient step of the discriminator. It gets the same number of policy samples.", least=1, most=1_000_000)
    updates_per_frame: float | None = option(None, "The discriminator's gradient steps per frame. null means 1/128, or 1/8 with an off-policy algorithm.", above=0, most=1000)
    buffer_size: int | None = option(None, "How many recent policy samples the discriminator trains on. null means 20,000, or as many as fit in 32 MB.", least=1, most=100_000_000)
    gradient_penalty: float = option(1.0, "The weight of the penalty on the discriminator's squared gradient, at points between expert and policy samples.", least=0)
    spectral_norm: bool = option(False, "Apply spectral normalisation to the discriminator's layers.")
    absorbing: bool = option(True, "Use absorbing states, so that a termination is rewarded according to how the dataset's episodes end. If false, longer episodes always earn more.", needs=lambda run: run.gail_inputs != "final")


@dataclass
class RNDSettings:
    """With reward_model=rnd."""

    section = "rnd"
    needs = staticmethod(lambda run: run.reward_model == "rnd")
    keys: list[str] = option([], "The keys of a Dict observation that the novelty bonus is computed from. Empty means all.")
    hidden_size: list[int] = option([64, 64], "The widths of the hidden layers of the predictor and the target network.", least=1, most=65_536)
    features: int = option(32, "The output size of the predictor and the target network.", least=1, most=65_536)
    learning_rate: float = option(3e-4, "The predictor's learning rate (Adam).", least=0)
    minibatch_size: int = option(128, "Observations per gradient step of the predictor.", least=1, most=1_000_000)
    updates_per_frame: float = option(0.01, "The predictor's gradient steps per frame.", above=0, most=1000)
    scale: float = option(0.01, "The typical size of the bonus. The default suits a task whose reward for success is about 1.", above=0)
# fmt: on
