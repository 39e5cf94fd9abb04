"""Starting from another run's agent."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl import Callback, UserError, load_policy
from tests import tasks
from tests.helpers import checkpoint_of, have_same_weights


def agent_of(run):
    return checkpoint_of(run["dir"])["agent"]


def test_a_frozen_normaliser_keeps_what_was_loaded(fit):
    first = fit()
    for is_frozen in (False, True):
        tuned = agent_of(fit(load_path=first["dir"], freeze_normalizer=is_frozen, seed=1))
        for name in ("obs_normalizer.shift", "obs_normalizer.scale"):
            assert torch.equal(tuned[name], agent_of(first)[name]) == is_frozen
        assert not torch.equal(tuned["actor.0.weight"], agent_of(first)["actor.0.weight"])
    assert agent_of(fit(freeze_normalizer=True))["obs_normalizer.count"] == 256  # the warm-up


@pytest.mark.slow
@pytest.mark.parametrize("state_dependent_std", [False, True])
def test_the_deviation_is_kept_unless_it_is_set_or_reset(state_dependent_std, fit, capsys):
    settings = {"env": tasks.Aim, "state_dependent_std": state_dependent_std}
    folder = fit(**settings, log_std_init=-1, learning_rate=0.03)["dir"]

    def log_std(**given):
        tuned = fit(load_path=folder, env=tasks.Aim, learning_rate=0, **given)
        return np.log(tuned["train/action_std"])

    assert abs(log_std() + 1) > 0.02
    assert log_std(reset_std=True) == pytest.approx(-1)
    capsys.readouterr()
    assert log_std(log_std_init=-3) == pytest.approx(-3)
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "unlike the run" in each]
    assert line.endswith(": log_std_init=-3.0 (was -1.0), learning_rate=0.0 (was 0.03).")


def box(size):
    return spaces.Box(-1, 1, (size,))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"hidden_size": []},
        {"recurrent": "lstm", "recurrent_size": 4},
        {"shared_layers": 1, "action_distribution": "squashed", "state_dependent_std": True},
    ],
)
def test_after_inputs_and_actions_are_added_the_policy_starts_as_it_was(settings, fit, capsys):
    fit = partial(fit, rollout_steps=8, num_frames=64)
    old = spaces.Dict(b=box(2), d=spaces.Discrete(3))
    new = spaces.Dict(a=box(1), b=box(3), c=spaces.Discrete(2), d=spaces.Discrete(4))
    old_actions = spaces.Dict(move=box(2), tool=spaces.Discrete(2))
    new_actions = spaces.Dict(grip=box(1), move=box(2), tool=spaces.Discrete(3))
    first = fit(env=lambda: tasks.Strict(old, old_actions), learning_rate=0.01, **settings)["dir"]
    tuning = {"load_path": first, "learning_rate": 0}
    tuning["env"] = lambda: tasks.Strict(deepcopy(new), new_actions)  # each draws from its own
    with pytest.raises(UserError, match="add load_partial=true"):
        fit(**tuning)
    tuning |= {"load_partial": True, "freeze_normalizer": True, "observe_previous_action": True}
    tuned = fit(**tuning)["dir"]
    said = capsys.readouterr().err
    assert "loaded in part: log_std (1 new), obs_normalizer" in said and "not loaded" not in said

    seen = {"b": np.float32([0.3, -0.6]), "d": 2}
    now = {"a": np.float32([0.9]), "b": np.float32([0.3, -0.6, 0.5]), "c": 1, "d": 2}
    before, after = load_policy(first), load_policy(tuned)
    np.testing.assert_allclose(after.predict(now)[0]["move"], before.predict(seen)[0]["move"], 1e-5)
    odds = [
        policy.distribution(x)[0].logits.diff()[0] for policy, x in ((before, seen), (after, now))
    ]
    torch.testing.assert_close(*odds)
    assert after.agent.obs_normalizer.scale[0] != 1  # a new input gets statistics, though frozen
    fit(**tuning, log_dir=tuned, num_frames=128)
    assert have_same_weights(tuned, fit(**tuning, num_frames=128)["dir"])


def test_what_does_not_fit_is_listed(fit, capsys):
    first = fit()
    tuned = fit(load_path=first["dir"], load_partial=True, hidden_size=[64, 8], learning_rate=0)
    assert "not loaded: actor.2.weight, actor.2.bias, actor.4.weight," in capsys.readouterr().err
    assert torch.equal(agent_of(tuned)["actor.0.weight"], agent_of(first)["actor.0.weight"])


def test_what_on_start_leaves_is_what_is_first_evaluated(fit):
    class Cloning(Callback):
        def on_start(self, run):
            run.envs.set_attr("shift", 50)
            self.left = self.values(run)

        def on_evaluation(self, run):
            if not run.frames:
                assert torch.equal(self.values(run), self.left)
                run.log("shift", run.agent.obs_normalizer.shift[0])

        def values(self, run):
            return run.agent({"vector": torch.ones(1, 4)}, torch.zeros(1, 0), None).values

    class Shifted(gym.ObservationWrapper):
        shift = 0

        def observation(self, observation):
            return observation + self.shift

    run = fit(wrappers=[Shifted], callbacks=[Cloning()], eval_interval=10**6, eval_episodes=1)
    assert run["shift"] == pytest.approx(50, abs=1)


def test_tuples_come_back_as_tuples(fit):
    reshape = {"_target_": "gymnasium.wrappers.ReshapeObservation", "shape": [2, 2]}
    for shape in ([2, 2], (2, 2)):
        folder = fit(wrappers=[reshape | {"shape": shape}], num_frames=1)["dir"]
        assert fit(mode="eval", load_path=folder, eval_episodes=1)["eval/return"] > 0
    kwargs = {"sizes": [(1, (2, 3)), [4]]}
    folder = fit(env="tests.tasks:wants_tuples", env_kwargs=kwargs, num_frames=1)["dir"]
    assert fit(mode="eval", load_path=folder, eval_episodes=1)["eval/return"] > 0


def test_the_rewards_unit_is_found_anew(fit):
    def scaled(unit):
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: unit * r)

    def weights(unit):
        tuned = fit(env=scaled, env_kwargs={"unit": unit}, load_path=source)["dir"]
        return checkpoint_of(tuned)["agent"]["actor.0.weight"]

    source = fit(env=scaled, env_kwargs={"unit": 1})["dir"]
    assert torch.equal(weights(1), weights(2.0**-20))
