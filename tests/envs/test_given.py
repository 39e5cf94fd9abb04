"""What an environment gives reaches the run, or the run says what it cannot take."""

from pathlib import Path

import envpool
import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from briskrl import UserError, load_policy, train
from briskrl.reporting.diagnostics import warnings_of
from briskrl.spaces.actions import ActionLayout
from tests import tasks

BOX, QUIET = spaces.Box(-1, 1, (2,)), {"use_wandb": False}


def test_a_part_that_cannot_be_encoded_must_be_named(fit, capsys):
    space = spaces.Dict(arm=BOX, camera=BOX, others=spaces.OneOf([BOX, BOX]))
    settings = {"env": lambda: tasks.Strict(space, BOX), "num_frames": 1, "backend": "torch"}
    with pytest.raises(UserError, match=r"OneOf.*ignore_keys=\[others\]"):
        fit(**settings)
    with pytest.raises(UserError, match="Did you mean camera"):
        fit(**settings, ignore_keys=["others", "camra"])
    run = fit(**settings, ignore_keys=["others", "camera"])
    assert "left out of the observation: camera, others" in capsys.readouterr().err
    assert load_policy(run["dir"]).predict({"arm": [0, 1]})[0].shape == (2,)
    assert fit(**settings, load_path=run["dir"])["frames"]


def test_a_key_that_the_space_lacks_is_refused(fit):
    def env():
        inner = tasks.Strict(spaces.Dict(arm=BOX, goal=BOX), BOX)
        return gym.wrappers.TransformObservation(inner, lambda x: x, spaces.Dict(arm=BOX))

    with pytest.raises(UserError, match="has goal, which its space lacks"):
        fit(env=env)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"env": tasks.Costly},
        {"env": tasks.Costly, "num_workers": 1},
        {"env": lambda: make_vec_env(tasks.Costly, 4)},
        {"env": lambda: gym.vector.SyncVectorEnv([tasks.Costly] * 4)},
        {"env": lambda: gym.vector.SyncVectorEnv([tasks.Costly] * 4, autoreset_mode="SameStep")},
    ],
)
def test_step_infos_are_summed_over_an_episode(fit, settings):
    run = fit(**settings, step_infos=["cost"], num_frames=1, eval_interval=10**6, backend="torch")
    assert (run["train/sum/cost"], run["eval/sum/cost"], run["train/info/cost"]) == (5, 5, 0)


@pytest.mark.slow
def test_an_episodes_start_clears_a_state_that_is_not_finite(fit):
    run = fit(env="Pendulum-v1", recurrent="gru", observe_previous_action=True, num_frames=1)
    path = train(mode="export", load_path=run["dir"], **QUIET)["path"]
    policy, seen = load_policy(run["dir"]), np.ones((1, 3), np.float32)
    spoilt = np.full((1, policy.state_size), np.nan, np.float32)
    given = {"observation": seen, "state": spoilt, "episode_start": np.array([True])}
    exported, _, _ = onnxruntime.InferenceSession(path).run(None, given)
    for found in (exported, policy.predict(seen, spoilt, [True])[0]):
        np.testing.assert_allclose(found, policy.predict(seen)[0], atol=1e-5)


def test_the_report_names_actions_with_one_bound(fit):
    settings = {"env": lambda: tasks.Strict(BOX, spaces.Box(0, np.inf, (1,))), "html_report": True}
    page = Path(fit(**settings, num_frames=1)["dir"], "report.html").read_text()
    assert "clipped to the one bound" in page


@pytest.mark.parametrize(("lengths", "is_named"), [((60, 9, 3), True), ((500, 120, 85), False)])
def test_the_report_names_a_policy_that_ends_its_episodes_at_once(lengths, is_named):
    rows = [{"train/length": each, "train/return": -each} for each in lengths]
    found = warnings_of(rows, {"frames": 1}, ActionLayout(BOX))
    assert any("end them at once" in each for each in found) == is_named


def test_a_simulator_with_one_client_for_each_rank_passes_its_check():
    worlds = {}

    class Client(tasks.Three):
        def __init__(self, rank):
            super().__init__()
            self.rank = rank

        def reset(self, **options):
            worlds[self.rank] = self
            return super().reset(**options)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward * (worlds[self.rank] is self), *rest

    found = train(mode="check", env=Client, eval_num_envs=0, num_workers=0, **QUIET)["findings"]
    assert "ok instances: a second can be built." in found


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "openspiel:crossword"}, "no tensors for crossword.*Wrap it"),
        (
            {"env": lambda: gym.wrappers.TransformReward(tasks.Three(), lambda x: [x, x])},
            "reward_weights",
        ),
        (
            {"env": lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)},
            "Leave batch_size out",
        ),
    ],
)
def test_a_refusal_has_the_cause_and_the_remedy(fit, settings, message):
    with pytest.raises(UserError, match=message):
        fit(**settings)


def test_a_minibatch_beyond_the_memory_is_refused():
    with pytest.raises(UserError, match="Lower minibatch_size"):
        train(algorithm="dqn", minibatch_size=10**10, **QUIET)
