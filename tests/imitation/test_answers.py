"""GAIL and RND on tiny tasks with known answers."""

import numpy as np
import pytest

from briskrl import UserError
from tests.imitation.tasks import Chain, Everything, Ledge, TimedWalk, Walk, demonstrate

BRISK = {"num_envs": 8, "ppo_epoch": 4, "learning_rate": 3e-3, "hidden_size": 16}
BRISK |= {"eval_interval": 10**6, "eval_episodes": 20, "log_interval": 1000}
QUICK_GAIL = {"learning_rate": 3e-3, "updates_per_frame": 0.03, "hidden_size": [32, 32]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "absorbing", "shortest", "longest"),
    [(0, True, 1, 1.5), (0, False, 20, 30), (1, True, 20, 30)],
    ids=["failing quickly", "the same without absorbing states", "surviving"],
)
def test_demonstrations_teach_how_episodes_end(fit, action, absorbing, shortest, longest):
    """The observations are noise and the actions unseen, so the endings are the only sign."""
    dataset = demonstrate("a.npz", Ledge(), lambda _: action, 1000 if action == 0 else 30)
    gail = {"inputs": "pairs", "absorbing": absorbing}
    run = fit(env=Ledge, reward_model="gail", dataset=dataset, gail=gail, num_frames=6000, **BRISK)
    assert shortest <= run["train/length"] <= longest


def test_an_off_policy_learner_fails_quickly_too(learn):
    dataset = demonstrate("a.npz", Ledge(), lambda _: 0, 200)
    own = {"reward_model": "gail", "dataset": dataset, "gail": {"inputs": "pairs"}, "gamma": 0.9}
    run = learn("dqn", env=Ledge, num_frames=1600, learning_rate=0.01, log_interval=400, **own)
    assert run["train/length"] < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("inputs", ["action", "pairs"])
def test_gail_imitates_steps(fit, inputs):
    left_out = ["rewards"] + ["actions"] * (inputs == "pairs")
    dataset = demonstrate("a.npz", Walk(), lambda seen: seen[-1]["side"], leave_out=left_out)
    gail = QUICK_GAIL | {"inputs": inputs}
    run = fit(env=Walk, reward_model="gail", dataset=dataset, gail=gail, num_frames=6000, **BRISK)
    assert run["eval/success"] == 1 and run["train/return"] == 0


def test_two_outcomes_with_their_conditions_are_enough(fit):
    np.savez("a.npz", place=[[-3], [3]], side=[0, 1])
    own = {"env": TimedWalk, "reward_model": "gail", "dataset": {"path": "a.npz"}, **BRISK}
    gail = QUICK_GAIL | {"inputs": "final", "keys": ["place", "side"]}
    assert fit(gail=gail, num_frames=5000, **own)["eval/success"] == 1
    for changes, message in [
        ({"keys": []}, r"lacks the observation\[steps\]"),
        ({"keys": ["plaice"]}, "Did you mean place"),
        ({"inputs": "action"}, "gail.inputs=final"),
    ]:
        with pytest.raises(UserError, match=message):
            fit(gail=gail | changes, **own)


@pytest.mark.slow
def test_rnd_finds_a_reward_that_ppo_alone_does_not(fit):
    own = {"env": Chain, "num_frames": 20_000, "entropy_coef": 0.01, **BRISK}
    assert fit(**own)["eval/return"] == 0
    assert fit(reward_model="rnd", rnd={"updates_per_frame": 0.03}, **own)["eval/return"] == 1


@pytest.mark.slow
def test_both_take_every_kind_of_space(fit):
    own = {"env": Everything, "rollout_steps": 4, "num_frames": 32, "minibatch_size": 16}
    small, dataset = {"minibatch_size": 4, "updates_per_frame": 0.1}, {"path": "a.npz"}
    curious = fit(**own, reward_model="rnd", rnd=small)
    fit(mode="record", load_path=curious["dir"], env=Everything, dataset=dataset, eval_episodes=2)
    imitating = fit(**own, reward_model="gail", gail=small, dataset=dataset)
    for run in (curious, imitating):
        assert run["reward_model/grad_norm"] > 0 and run["reward_model/reward"] != 0
