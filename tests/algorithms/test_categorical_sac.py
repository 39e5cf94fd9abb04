"""SAC's preset: categorical critics, on rewards that are scaled to fit their support."""

import gymnasium
import numpy as np
import pytest
import torch

from briskrl import RewardModel, Trainer, UserError, load_policy, train
from briskrl.networks.categorical import expected, most_cautious
from tests.algorithms.tasks import Endless
from tests.helpers import checkpoint_of
from tests.tasks import Task, vector

FAST = {"learning_rate": 1e-2, "schedule": {"learning_rate": "linear"}}


class Lottery(Task):
    """One step, which pays `prize` once in `period` episodes, and first after that many."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    terminates = True

    def __init__(self, prize, period):
        self.prize, self.period, self.length, self.count = prize, period, 1, 0

    def observe(self):
        return vector(0)

    def pay(self, action):
        self.count += 1
        return self.prize * (self.count % self.period == 0)


def pendulum(unit):
    env = gymnasium.make("Pendulum-v1")
    return gymnasium.wrappers.TransformReward(env, lambda reward: unit * reward)


def test_the_rewards_units_change_no_bit(learn):
    def weights(unit):
        own = {"env": pendulum, "env_kwargs": {"unit": unit}, "replay_buffer": {"start": 200}}
        agent = checkpoint_of(learn("sac", **own)["dir"])["agent"]
        return torch.cat([x.flatten() for name, x in agent.items() if name.startswith("actor")])

    assert torch.equal(weights(1), weights(2.0**-20))
    assert torch.equal(weights(1), weights(2.0**20))


@pytest.mark.slow
def test_a_value_far_beyond_any_episodes_return_is_not_clipped(learn):
    own = {"env_kwargs": {"continuous": True}, "sac": {"tau": 0.2, "temperature": 1e-6}}
    summary = learn("sac", env=Endless, gamma=0.95, num_frames=1500, **FAST, **own)
    assert checkpoint_of(summary["dir"])["settings"]["sac_atoms"] == 101
    assert load_policy(summary["dir"]).value(np.zeros(1)) == pytest.approx(20, rel=0.05)


@pytest.mark.slow
def test_a_rare_prize_counts_in_full(learn):
    own = {"env_kwargs": {"prize": 1e4, "period": 50}, "sac": {"temperature": 1e-6}}
    sizes = {"num_frames": 2000, "minibatch_size": 256, "replay_buffer": {"size": 4000}}
    summary = learn("sac", env=Lottery, **FAST, **own, **sizes)
    assert load_policy(summary["dir"]).value(np.zeros(1)) == pytest.approx(200, rel=0.2)


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_the_first_reward_may_be_drawn_before_the_statistics_have_it(learn, algorithm):
    own = {"env_kwargs": {"prize": 1, "period": 250}, "normalize_reward": True}
    own["normalize_obs"] = False  # its random steps would count towards the period
    summary = learn(algorithm, env=Lottery, **own, minibatch_size=128, num_frames=600)
    assert abs(load_policy(summary["dir"]).value(np.zeros(1))) < 0.2


def test_the_most_cautious_distribution_is_the_one_with_the_lowest_mean():
    logits, support = torch.randn(3, 50, 7, generator=torch.manual_seed(0)), torch.arange(7.0)
    lowest = expected(logits, support).argmin(dim=0)
    wanted = logits[lowest, torch.arange(50)].softmax(dim=1)
    assert torch.allclose(most_cautious(list(logits), support), wanted)


def test_the_actor_waits_for_its_delay(learn):
    summary = learn("sac", sac={"policy_delay": 3})
    state = checkpoint_of(summary["dir"])["optimizer"]["state"]
    assert state["critic.members.0.0.weight"]["step"] == summary["replay_buffer/updates"]
    assert state["actor.layers.0.weight"]["step"] == summary["replay_buffer/updates"] // 3


@pytest.mark.parametrize(
    "settings",
    [{"normalize_reward": False}, {"sac": {"learn_temperature": False}}, {"reward_model": "rnd"}],
)
def test_where_the_values_range_is_not_known_the_critics_are_plain(learn, settings):
    folder = learn("sac", **settings, num_frames=100)["dir"]
    stored = checkpoint_of(folder)["settings"]
    assert (stored["sac_atoms"], stored["normalize_reward"]) == (None, False)
    assert train(log_dir=folder, num_frames=120)["frames"] == 120
    with pytest.raises(UserError, match="range of the values"):
        learn("sac", **settings | {"sac": settings.get("sac", {}) | {"atoms": 11}})


def test_a_hooks_reward_model_is_refused_with_the_way_out(learn):
    class Bonus(RewardModel):
        def forward(self, experience):
            return torch.ones_like(experience.actions[:, 0])

    class Bonuses(Trainer):
        @classmethod
        def build_reward_model(cls):
            return Bonus()

    with pytest.raises(UserError, match="normalize_reward=false"):
        learn("sac", Bonuses)
    assert learn("sac", Bonuses, normalize_reward=False)["status"] == "finished"


@pytest.mark.slow
def test_the_defaults_swing_the_pendulum_up_in_5000_frames():
    quiet = {"use_wandb": False, "num_threads": 1, "eval_episodes": 30}
    assert train(algorithm="sac", env="Pendulum-v1", num_frames=5000, **quiet)["eval/return"] > -220


@pytest.mark.parametrize(("actions", "start"), [(1, 1000), (3, 3000), (17, 5000)])
def test_more_actions_get_more_random_frames(actions, start):
    class Wide(Endless):
        action_space = gymnasium.spaces.Box(-1, 1, (actions,))

    class Eager(Trainer):
        defaults = {"replay_buffer": {"start": 1000}}

    quick = {"algorithm": "sac", "env": Wide, "num_frames": 1, "eval_interval": None}
    for trainer, wanted in ((Trainer, start), (Eager, 1000)):
        folder = trainer.train(**quick, use_wandb=False)["log_dir"]
        assert checkpoint_of(folder)["settings"]["replay_buffer_start"] == wanted
