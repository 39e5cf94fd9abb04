import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from briskrl import UserError, load_policy, train
from tests import tasks
from tests.helpers import ROOT


def exported(folder):
    path = train(mode="export", load_path=folder)["path"]
    assert path == str(folder / "policy.onnx")
    return onnxruntime.InferenceSession(path), load_policy(folder)


@pytest.mark.slow
def test_normalisation_and_clipping_are_inside(fit):
    bounds = spaces.Box(-0.002, 0.001, (2,))
    env_kwargs = {"observation_space": spaces.Box(990, 1010, (3,)), "action_space": bounds}
    run = fit(env=lambda: tasks.Strict(**env_kwargs), log_std_init=-5, scale_actions=False)
    session, policy = exported(run["dir"])
    observations = np.random.default_rng(0).uniform(900, 1100, (40, 3)).astype(np.float32)
    (actions,) = session.run(["action"], {"observation": observations})
    np.testing.assert_allclose(actions, policy.predict(observations)[0], atol=1e-6)
    assert (actions.min(), actions.max()) == (bounds.low[0], bounds.high[0])


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_an_episode_with_masks_and_memory_plays_the_same(fit, recurrent):
    run = fit(
        env=tasks.Masked,
        env_kwargs={"by": "key", "choices": 30},
        recurrent=recurrent,
        rollout_steps=8,
    )
    session, policy = exported(run["dir"])
    env, state = tasks.Masked("key", 30), None
    ours = np.ones((1, policy.agent.state_size), np.float32)
    observation, _ = env.reset(seed=0)
    for step in range(5):
        action, state = policy.predict(observation, state, step == 0)
        inputs = {"observation.x": observation["x"], "action_mask": observation["action_mask"] > 0}
        inputs = {name: each[None] for name, each in inputs.items()}
        found, ours, _ = session.run(None, inputs | {"state": ours, "episode_start": [step == 0]})
        assert found == [action]
        actors, critics = np.hsplit(ours, 2)
        np.testing.assert_allclose(actors, np.hsplit(state, 2)[0], atol=1e-5)
        assert not critics.any()
        observation, *_ = env.step(found[0])
    content = (run["dir"] / "policy.onnx").read_bytes()
    assert b"actor_memory" in content and b"critic" not in content
    assert str(ROOT).encode() not in content and b".py" not in content


@pytest.mark.slow
def test_nested_spaces_get_an_input_and_an_output_for_each_part(fit):
    observations = spaces.Dict(
        camera=spaces.Box(0, 255, (7, 7, 3), np.uint8),
        cell=spaces.Discrete(9000, start=-2),
        secret=spaces.Box(-1, 1, (2,)),
    )
    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([3, 4], start=[5, -1])])
    run = fit(env=lambda: tasks.Strict(observations, actions), critic_only_keys=["secret"])
    session, policy = exported(run["dir"])
    sample = observations.sample()
    inputs = {f"observation.{key}": np.array([sample[key]]) for key in ("camera", "cell")}
    found = session.run(["action.0", "action.1"], inputs)
    for ours, theirs in zip(policy.predict(sample)[0], found, strict=True):
        np.testing.assert_allclose(theirs[0], ours, atol=1e-5)


def test_a_file_that_is_no_export_is_kept(fit):
    path = fit()["dir"] / "policy.onnx"
    path.write_text("mine")
    with pytest.raises(UserError, match="is not an export"):
        train(mode="export", load_path=path.parent)
    assert path.read_text() == "mine"


class ByShape(torch.nn.Module):
    def forward(self, x):
        return x.reshape(x.shape[0], -1)


class ByLength(torch.nn.Module):
    def forward(self, x):
        count = len(x)
        return x.reshape(count, -1)


class ByRow(torch.nn.Module):
    def forward(self, x):
        rows = [row.tanh() for row in x]
        return torch.stack(rows)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", [ByLength, ByRow])
def test_code_that_fixes_the_batch_size_is_refused_with_its_line(fit, encoder):
    folder = fit(encoder=f"{__name__}:{encoder.__name__}")["dir"]
    line = encoder.forward.__code__.co_firstlineno + 1
    with pytest.raises(UserError, match=rf"test_export.py:{line} holds for only one batch size"):
        train(mode="export", load_path=folder)
    assert not (folder / "policy.onnx").exists()


@pytest.mark.slow
def test_the_batch_size_may_be_read_from_a_shape(fit):
    session, policy = exported(fit(encoder=f"{__name__}:ByShape")["dir"])
    policy.observation_space.seed(0)
    observations = np.array([policy.observation_space.sample() for _ in range(5)])
    (actions,) = session.run(["action"], {"observation": observations})
    np.testing.assert_array_equal(actions, policy.predict(observations)[0])
