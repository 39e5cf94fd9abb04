"""Rewards that are not one number: objectives, and the agents of tuples and dicts."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from briskrl import UserError, load_policy, train
from tests.helpers import Crash, CrashAt, have_same_weights

SIGNAL = spaces.Discrete(2)


class Objectives(gymnasium.Env):
    """Each of three steps earns 1 of the first objective, or 2 of the second."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, kind="array"):
        self.kind = kind

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        parts = [1 - int(action), 2 * int(action)]
        kinds = {"array": np.array(parts, "f4"), "list": parts, "number": 1.0}
        kinds["dict"] = {"b": parts[1], "a": parts[0]}
        return 0, kinds[self.kind], self.steps == 3, False, {}


class Echoes(gymnasium.Env):
    """Two agents, who each earn 1 for repeating their own signal. The first may leave early."""

    def __init__(self, named=False, shared=False, leaves=False, masked=False):
        self.named, self.shared, self.leaves, self.masked = named, shared, leaves, masked
        both = spaces.Dict(red=SIGNAL, blue=SIGNAL) if named else spaces.Tuple([SIGNAL] * 2)
        self.observation_space = self.action_space = both

    def joined(self, values):
        return dict(zip(("red", "blue"), values, strict=True)) if self.named else tuple(values)

    def observe(self):
        self.signals = self.np_random.integers(2, size=2)
        masks = self.joined(np.eye(2, dtype=bool)[self.signals])
        return self.joined(self.signals), {"action_mask": masks} if self.masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        rewards = np.equal([action["red"], action["blue"]] if self.named else action, self.signals)
        rewards[0] &= not (self.leaves and self.steps > 2)
        ended = self.steps == 4
        terminated = self.joined([self.steps >= 2, ended]) if self.leaves else ended
        observation, info = self.observe()
        reward = rewards.mean() if self.shared else self.joined(rewards * 1.0)
        return observation, reward, terminated, False, info


@pytest.mark.parametrize(
    ("kind", "weights", "expected"),
    [
        ("array", [1, 0.1], {"return": 3, "sum/reward_0": 3, "sum/reward_1": 0}),
        ("list", [1, 1], {"return": 6, "sum/reward_0": 0, "sum/reward_1": 6}),
        ("dict", {"a": -1, "b": -1}, {"return": -3, "sum/reward_a": 3, "sum/reward_b": 0}),
    ],
)
def test_the_weights_decide_what_is_learnt_and_each_objective_is_logged(
    fit, kind, weights, expected
):
    settings = {"env_kwargs": {"kind": kind}, "eval_interval": 10**6, "learning_rate": 1e-2}
    run = fit(env=Objectives, reward_weights=weights, **settings)
    assert {key: run[f"eval/{key}"] for key in expected} == expected
    assert all(f"train/{key}" in run for key in expected)
    played = train(mode="eval", load_path=run["dir"], use_wandb=False)
    assert played["eval/return"] == expected["return"]


def test_a_monitor_of_the_vector_is_weighted_too(fit):
    wrappers = [gymnasium.wrappers.RecordEpisodeStatistics]
    run = fit(env=Objectives, wrappers=wrappers, reward_weights=[2, 1])
    assert run["train/return"] == 6


def test_a_dataset_of_unknown_weights_fills_no_replay_buffer():
    settings = {"env": Objectives, "reward_weights": [1, 1], "dataset": {"path": "a.npz"}}
    with pytest.raises(UserError, match="its weights are not known"):
        train(algorithm="dqn", use_wandb=False, **settings)


class ListedInfos(gymnasium.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)[0], [{}, {}]

    def step(self, action):
        return *self.env.step(action)[:4], [{"success": True}, {"success": False}]


class ListedSuccess(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"success": [True, False]}


@pytest.mark.parametrize("wrapper", [ListedInfos, ListedSuccess])
def test_each_agent_has_its_own_success(fit, wrapper):
    run = fit(env=Echoes, wrappers=[wrapper], multi_agent={"from_spaces": True})
    assert run["train/success"] == 0.5


def test_an_objective_can_be_limited(fit):
    run = fit(env=Objectives, reward_weights=[0, 1], constraints={"reward_1": 0.5})
    assert run["multiplier/reward_1"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"env": Objectives, "reward_weights": [1, 0.4]},
        {"env": Echoes, "multi_agent": {"from_spaces": True, "central_critic": True}},
    ],
)
def test_workers_and_a_resume_change_no_bit(fit, tmp_path, torch_in_workers, settings):
    whole, cut = fit(**settings)["dir"], tmp_path / "cut"
    with pytest.raises(Crash):
        fit(**settings, num_workers=2, log_dir=cut, callbacks=[CrashAt(256)])
    assert have_same_weights(whole, fit(**settings, log_dir=cut, callbacks=[])["dir"])


@pytest.mark.parametrize(
    ("env_kwargs", "expected"),
    [
        ({}, 4),
        ({"named": True, "shared": True}, 4),
        ({"leaves": True}, 3),
        ({"named": True, "leaves": True}, 3),
    ],
)
def test_each_agent_learns_from_its_own_entries(fit, env_kwargs, expected):
    settings = {"eval_interval": 10**6, "learning_rate": 1e-2, "num_frames": 1024, "gamma": 0.5}
    run = fit(env=Echoes, env_kwargs=env_kwargs, multi_agent={"from_spaces": True}, **settings)
    assert run["eval/return"] == expected
    agent = "red" if env_kwargs.get("named") else "agent_0"
    policy = load_policy(run["dir"])
    assert [policy.predict(signal, agent=agent)[0] for signal in (0, 1)] == [0, 1]


@pytest.mark.parametrize("named", [False, True])
def test_each_agent_gets_its_own_mask(fit, named):
    env_kwargs = {"masked": True, "named": named}
    run = fit(env=Echoes, env_kwargs=env_kwargs, multi_agent={"from_spaces": True})
    assert run["train/return"] == 4


class OldGame:
    observation_space = [spaces.Discrete(2)] * 3
    action_space = [spaces.Discrete(2)] * 3

    def reset(self):
        self.steps = 0
        return [0, 0, 0]

    def step(self, actions):
        self.steps += 1
        return [0, 0, 0], [1.0, 2.0, 3.0], [self.steps == 5] * 3, {"n": [{}] * 3}


def test_an_old_game_with_lists_of_spaces_and_flags_is_read(fit):
    assert fit(env=OldGame, multi_agent={"from_spaces": True})["train/return"] == pytest.approx(10)


BOTH = "reward_weights.*multi_agent.from_spaces"
FROM_SPACES = {"multi_agent": {"from_spaces": True}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, BOTH),
        ({"env_kwargs": {"kind": "dict"}}, BOTH),
        ({"env": Echoes}, BOTH),
        ({"env": OldGame}, BOTH),
        ({"reward_weights": [1, 1, 1]}, "for 3 reward_weights"),
        ({"reward_weights": []}, "is empty"),
        ({"reward_weights": [1, 1], "env_kwargs": {"kind": "number"}}, "for 2 reward_weights"),
        ({"reward_weights": [1, 1], "env_kwargs": {"kind": "dict"}}, "a mapping with its keys"),
        ({"reward_weights": {"a": 1}, "env_kwargs": {"kind": "dict"}}, "has the keys b, a"),
        ({"reward_weights": [1, 1], "env": Echoes, **FROM_SPACES}, "this is a game"),
        (FROM_SPACES, "two Tuple or Dict spaces"),
        (
            {"reward_weights": [1, 1], "env": lambda: gymnasium.vector.SyncVectorEnv([Objectives])},
            "needs single environments",
        ),
    ],
)
def test_a_refusal_names_the_remedy(fit, settings, message):
    with pytest.raises(UserError, match=message):
        fit(**{"env": Objectives} | settings)
