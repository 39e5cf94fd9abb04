"""SAC's preset: categorical critics, on rewards that are scaled to fit their support."""

import gymnasium
import numpy as np
import pytest
import torch

from briskrl import RewardModel, Trainer, UserError, load_policy, train
from briskrl.algorithms.sac import SAC
from tests.algorithms.tasks import Endless
from tests.helpers import checkpoint_of
from tests.tasks import Task, vector

FAST = {"learning_rate": 1e-2, "schedule": {"learning_rate": "linear"}}


class Lottery(Task):
    """One step, which pays `prize` once in `period` episodes, and first after that many."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, prize, period, terminates=True):
        self.terminates = terminates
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


def test_the_most_cautious_critic_is_the_one_with_the_lowest_value(learn):
    critics = load_policy(learn("sac", sac={"critics": 3}, num_frames=1)["dir"]).agent.critic
    inputs = torch.randn(50, critics.members[0][0].in_features, generator=torch.manual_seed(0))
    given = {"vector": inputs[:, :-1]}, inputs[:, -1:]
    wanted, members = torch.stack(critics(*given)).min(dim=0)
    values, outputs = critics.most_cautious(*given)
    assert len(members.unique()) > 1 and torch.equal(values, wanted)
    assert torch.equal(outputs, torch.stack(critics.outputs(*given))[members, torch.arange(50)])


def test_the_actor_waits_for_its_delay(learn):
    summary = learn("sac", sac={"policy_delay": 3})
    state = checkpoint_of(summary["dir"])["optimizer"]["state"]
    assert state["critic.members.0.0.weight"]["step"] == summary["replay_buffer/updates"]
    assert state["actor.layers.0.weight"]["step"] == summary["replay_buffer/updates"] // 3


@pytest.mark.parametrize(
    "settings",
    [{"normalize_reward": False}, {"sac": {"learn_temperature": False}}, {"reward_model": "rnd"}],
)
def test_on_raw_rewards_the_critics_are_plain(learn, settings):
    folder = learn("sac", **settings, num_frames=100)["dir"]
    stored = checkpoint_of(folder)["settings"]
    assert (stored["sac_atoms"], stored["normalize_reward"]) == (None, False)
    assert train(log_dir=folder, num_frames=120)["frames"] == 120


class Bonus(RewardModel):
    def forward(self, experience):
        return torch.full_like(experience.actions[:, 0], 30)


class WithBonus(Trainer):
    @classmethod
    def build_reward_model(cls):
        return Bonus()


class Fining(SAC):
    def critic_loss(self, agent, batch, settings):
        return super().critic_loss(agent, batch._replace(returns=batch.returns - 30), settings)


class WithFine(Trainer):
    @classmethod
    def build_learner(cls):
        return super().build_learner(learner_class=Fining)


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "value"), [(WithBonus, 300), (WithFine, -300)])
def test_a_users_rewards_count_in_full_far_beyond_the_support(learn, trainer, value):
    own = {"env": Lottery, "env_kwargs": {"prize": 0, "period": 1, "terminates": False}}
    own |= {"gamma": 0.9, "sac": {"tau": 0.2, "temperature": 1e-6}}
    summary = learn("sac", trainer, num_frames=1500, **FAST, **own)
    assert checkpoint_of(summary["dir"])["settings"]["sac_atoms"] == 101
    assert load_policy(summary["dir"]).value(np.zeros(1)) == pytest.approx(value, rel=0.03)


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


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_a_fine_tune_finds_the_unit_of_its_own_rewards(learn, algorithm):
    own = {"env": pendulum, "normalize_reward": True, "num_frames": 200}
    source = learn(algorithm, env_kwargs={"unit": 1e6}, **own)["dir"]
    tuned = learn(algorithm, env_kwargs={"unit": 1}, load_path=source, **own)["dir"]
    assert 1 < load_policy(tuned).agent.reward_normalizer.unit < 1000


def test_an_earlier_runs_critics_stay_whatever_the_default_would_be(learn):
    source = learn("sac", normalize_reward=False, sac={"atoms": 11}, num_frames=100)["dir"]
    assert len(load_policy(source).agent.critic.support) == 11
    assert train(log_dir=source, num_frames=120)["frames"] == 120
    tuned = learn("sac", load_path=source, reward_model="rnd", num_frames=100)["dir"]
    assert checkpoint_of(tuned)["settings"]["sac_atoms"] == 11
    with pytest.raises(UserError, match="has another normalize_reward"):
        learn("sac", load_path=source, normalize_reward=True)


def test_the_rate_decays_slowly_unless_it_is_sb3s_sac(learn):
    assert learn("sac")["schedule/learning_rate"] == pytest.approx(1e-3 / (1 + 1 / 250))
    assert learn("sac", experiment="sb3_sac")["schedule/learning_rate"] == 3e-4
