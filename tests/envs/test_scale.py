"""The defaults learn whatever the units, and the boundary loses nothing in silence."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl import UserError, load_policy
from briskrl.envs.viewer import as_picture
from briskrl.networks import normalizers
from briskrl.networks.normalizers import ObservationNormalizer
from tests import tasks
from tests.envs import quirks
from tests.helpers import Watch, have_same_weights

DEFAULTS = {"num_envs": 8, "rollout_steps": 128, "ppo_epoch": 10, "eval_interval": 10**6}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_two_large_rare_rewards_stay_distinct(fit, seed):
    run = fit(env=quirks.LatePay, num_frames=100_000, eval_episodes=1, seed=seed, **DEFAULTS)
    assert run["eval/return"] == 10


def test_reward_clip_limits_what_is_learnt_from():
    rewards = torch.tensor([0.0] * 999 + [10.0])
    for clip, largest in ((None, 31.64), (10, 10)):
        normalizer = normalizers.RewardNormalizer(clip=clip, epsilon=0)
        normalizer.merge(rewards)
        assert normalizer(rewards).max() == pytest.approx(largest, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("low", "high"), [(-2000, 2000), (0, 1e-3), (500, 520)])
def test_the_best_action_is_found_whatever_the_bounds(fit, low, high):
    run = fit(env=lambda: quirks.Target(low, high), num_frames=30_000, **DEFAULTS)
    assert -run["eval/return"] < 0.02 * (high - low)
    policy = load_policy(run["dir"])
    action = policy.predict(tasks.vector(0))[0]
    assert policy.distribution(tasks.vector(0)).mean.item() == pytest.approx(action.item())


def test_a_scaled_policy_keeps_its_actions_when_the_bounds_change(fit):
    for first, second in (((-1, 1), (-9, 9)), ((-9, 9), (-1, 1))):
        run = fit(env=lambda first=first: quirks.Target(*first))
        tuned = fit(env=lambda s=second: quirks.Target(*s), load_path=run["dir"], learning_rate=0)
        before, after = (load_policy(x["dir"]).predict(tasks.vector(0))[0] for x in (run, tuned))
        assert before == after != 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "units", [{"high": 1e-9}, {"high": 1e12}, {"prize": 1e-9}, {"low": 1, "high": 1.00001}]
)
def test_a_cue_is_learnt_whatever_the_units(fit, units):
    run = fit(env=lambda: quirks.Cue(**units), num_frames=5000, **DEFAULTS)
    assert run["eval/return"] == pytest.approx(units.get("prize", 1))


def test_outlying_observations_stay_distinct_and_bounded():
    normalizer = ObservationNormalizer(1, clip=None, epsilon=0)
    normalizer.merge(torch.tensor([[-1.0], [1.0]]))
    found = normalizer(torch.tensor([[3], [10], [20], [40], [3e38], [-3e38]])).ravel().tolist()
    assert found[:2] == [3, 10] and 11 < found[2] < found[3] < found[4] == -found[5] < 34


def test_a_large_rollouts_moments_are_taken_in_pieces(monkeypatch):
    samples = torch.randn(1000, 3, generator=torch.Generator().manual_seed(0)) + 5
    monkeypatch.setattr(normalizers, "_ENTRIES_AT_ONCE", 100)
    normalizer = ObservationNormalizer(3)
    normalizer.merge(samples)
    torch.testing.assert_close(normalizer.variance, samples.double().var(dim=0, correction=0))


def test_changes_that_float32_cannot_hold_are_named_in_the_report_too(fit, num_workers, capfd):
    env = lambda: quirks.Cue(low=1e9, high=1e9 + 1)  # noqa: E731
    run = fit(env=env, num_workers=num_workers, html_report=True)
    assert "is near 1e+09 and varies by 1, which float32 cannot hold" in capfd.readouterr().err
    assert "float32 cannot hold" in (run["dir"] / "report.html").read_text()


SPELLINGS = {
    "flags in lists": {"flag": lambda x: [x], "truncated": lambda x: [x]},
    "flags in arrays": {"flag": lambda x: np.array([x]), "truncated": lambda x: None},
    "tensors": {"flag": torch.tensor, "reward": lambda x: torch.tensor([x], requires_grad=True)},
    "a gradient": {"observation": lambda x: torch.tensor(x, requires_grad=True)},
    "objects": {"observation": lambda x: x.astype(object)},
    "a list of tensors": {"observation": lambda x: list(torch.tensor(x, requires_grad=True))},
    "no info": {"info": lambda x: None},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_values_are_read_as_they_were_meant(fit, name):
    plain = fit(env=quirks.Spelt, eval_interval=512)
    run = fit(env=lambda: quirks.Spelt(**SPELLINGS[name]), eval_interval=512)
    assert run["eval/length"] == 3 and have_same_weights(plain["dir"], run["dir"])
    spell = SPELLINGS[name].get("observation", lambda x: x)
    policy = load_policy(run["dir"])
    assert policy.value(spell(tasks.vector(1))) == policy.value(tasks.vector(1))


def test_a_tensor_in_an_info_counts(fit):
    info = {"is_success": torch.tensor(True), "cost": torch.tensor([2.0])}
    run = fit(env=lambda: quirks.Spelt(info=lambda _: info))
    assert (run["train/success"], run["train/info/cost"]) == (1, 2)


@pytest.mark.parametrize(
    ("spelling", "space", "message"),
    [
        ({"flag": str}, None, "terminated is 'False', not true or false"),
        ({"flag": lambda x: {"__all__": x}}, None, "not true or false"),
        ({"observation": lambda x: x[0] / 2}, spaces.Discrete(5), "only whole numbers"),
        ({"observation": lambda x: np.full((8, 8, 3), 0.5)}, "image", "float64 from 0.5 to 0.5"),
        ({"observation": lambda x: np.full((8, 8, 3), 300)}, "image", "int64 from 300 to 300"),
    ],
)
def test_what_cannot_be_read_is_refused(fit, spelling, space, message):
    def make():
        env = quirks.Spelt(**spelling)
        image = spaces.Box(0, 255, (8, 8, 3), np.uint8)
        env.observation_space = image if isinstance(space, str) else space or env.observation_space
        return env

    with pytest.raises(UserError, match=message):
        fit(env=make)


def test_predict_refuses_a_nan_and_warns_once_of_a_missing_mask(fit, capsys):
    def masked():
        return quirks.Spelt(info=lambda _: {"action_mask": [1, 0]})

    policy = load_policy(fit(env=masked)["dir"])
    with pytest.raises(UserError, match="not finite"):
        policy.predict(tasks.vector(np.nan), action_masks=[1, 0])
    for _ in range(2):
        policy.predict(tasks.vector(0))
    assert capsys.readouterr().err.count("trained with masks") == 1


@pytest.mark.slow
@pytest.mark.parametrize("env", [quirks.OldStyle, quirks.HalfOld])
def test_a_gymnasium_env_with_the_old_interface_trains_and_repeats(fit, env, num_workers):
    limit = {"max_episode_steps": 9} if env is quirks.OldStyle else {}
    run = fit(env=env, num_workers=num_workers, eval_interval=512, **limit)
    assert 3 < run["train/length"] < 5 and have_same_weights(run["dir"], fit(env=env)["dir"])


@pytest.mark.slow
@pytest.mark.parametrize("vec_env", ["builtin", "dummy"])
@pytest.mark.parametrize(("rule", "rate"), [("last", 0), ("any", 1)])
def test_success_rule(fit, rule, rate, vec_env):
    run = fit(env=quirks.Midway, success_rule=rule, eval_interval=512, vec_env=vec_env)
    assert run["train/success"] == run["eval/success"] == rate


def test_a_pass_with_no_success_key_is_no_success(fit):
    class Fading(tasks.Task):
        succeeds = True

        def info(self):
            return {"success": True} if self.succeeds else {}

    class Fade(Watch):
        def on_evaluation(self, run):
            run.eval_envs.set_attr("succeeds", False)

    run = fit(env=Fading, callbacks=[Fade()], eval_interval=512)
    assert run["eval/success"] == 0 and "eval/info/success" not in run


@pytest.mark.parametrize(
    "frame",
    [
        np.full((10, 10, 3), 0.5),
        np.full((10, 9), 128),
        np.full((3, 10, 10), 127.5),
        torch.full((1, 1, 4), 0.5),
    ],
)
def test_any_frame_becomes_a_picture_that_can_be_seen(frame):
    picture = as_picture(frame)
    assert picture.dtype == np.uint8 and (picture == 128).all()
    assert len(picture) >= 128 and picture.shape[1] % 2 == len(picture) % 2 == 0


def test_odd_successes_and_flags_are_not_taken_for_true(fit):
    def succeeding(value):
        return lambda: quirks.Spelt(info=lambda _: {"success": value})

    assert fit(env=succeeding(np.nan))["train/success"] == 0
    with pytest.raises(UserError, match="success is 'False'"):
        fit(env=succeeding("False"))
    with pytest.raises(UserError, match="truncated is nan"):
        fit(env=lambda: quirks.Spelt(truncated=lambda _: np.nan))


@pytest.mark.parametrize("vec_env", ["builtin", "dummy"])
def test_a_mask_that_reset_lacks_is_named(fit, vec_env, capsys):
    class Late(tasks.Task):
        def info(self):
            return {"action_mask": np.array([1, 0])} if self.steps else {}

    fit(env=Late, vec_env=vec_env)
    assert "reset's has none" in capsys.readouterr().err


def test_bounds_that_float32_cannot_tell_apart_are_named(fit, capsys):
    fit(env=lambda: quirks.Target(1e8, 1e8 + 16))
    assert "too close for float32" in capsys.readouterr().err
