"""The section `replay_buffer`."""

from dataclasses import dataclass

from briskrl.settings.options import option


# fmt: off
@dataclass
class ReplaySettings:
    """The replay buffer."""

    section = "replay_buffer"
    size: int = option(1_000_000, "The capacity in frames, summed over all environments. Each episode's final observation also takes one entry.", least=1)
    start: int = option(1000, "How many frames to collect with random actions before learning starts. For SAC the default is 1,000 for each action dimension, up to 5,000.", least=0)
    updates_per_frame: float = option(1.0, "The update-to-data ratio: gradient steps per frame. They are taken after each rollout.", above=0, most=100_000)
    n_step: int = option(1, "The n of n-step returns: how many rewards a target sums before it bootstraps.", least=1, most=1000)
    priority: float = option(0.0, "Prioritised replay's alpha: sample transitions in proportion to their last TD error to this power. 0 samples uniformly.", least=0, most=4)
    importance: float = option(0.6, "Prioritised replay's beta: the exponent of the importance weights. 1 fully corrects the sampling bias.", least=0, most=1, needs=lambda run: run.replay_buffer_priority)
    hindsight: bool | int = option(0, "Hindsight experience replay (HER), for goal environments: relabelled transitions per original one. The new goal is one that the episode went on to achieve. true means 4.", least=0)
    check_goals: bool = option(True, "For hindsight: keep the infos that compute_reward reads, hold the environment's functions to every played step, and learn from those whether reaching a goal terminates. false gives empty infos, and checks nothing.", needs=lambda run: run.replay_buffer_hindsight)
# fmt: on
