import gymnasium
import numpy as np
import pytest
import torch

from briskrl import Agent, Trainer, UserError, load_policy, train
from briskrl.seeding import training_seed
from tests.helpers import QUICK, Crash, CrashAt, checkpoint_of, have_same_weights, rows, summary_of
from tests.sets import tasks
from tests.sets.tasks import Queue, observations_of

SMALL = {"env": Queue, "entity_size": 8, "graph_layers": 1, "hidden_size": 8}
LEARNING = {"num_envs": 16, "minibatch_size": 128, "ppo_epoch": 4, "learning_rate": 3e-3}
LEARNING |= {"entity_size": 16, "graph_layers": 2, "entropy_coef": 0.01}
FLOOD = {"flood_seed": training_seed(0, 0, 1, 12)}
SAC = {"algorithm": "sac", "rollout_steps": 1, "num_envs": 2}
SAC |= {"minibatch_size": 8, "normalize_obs": True, "env_kwargs": {"actions": "box"}}


@pytest.fixture
def fit(fit, monkeypatch):
    """For any algorithm."""
    monkeypatch.delitem(QUICK, "ppo_epoch")
    return fit


def score(policy, env, episodes=200):
    total = 0
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        masks = env.action_masks() if hasattr(env, "action_masks") else None
        total += env.step(policy.predict(observation, action_masks=masks)[0])[1]
    return total / episodes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "choose_from", "frames"),
    [
        (tasks.Contains, None, 50_000),
        (tasks.SecondLargest, "observation", 8000),
        (tasks.TwoHops, "observation", 8000),
    ],
)
def test_it_finds_the_known_answer_and_plays_larger_instances(fit, env, choose_from, frames):
    run = fit(env=env, choose_from=choose_from, num_frames=frames, seed=1, **LEARNING)
    policy = load_policy(run["dir"])
    assert run["backend"] == "fused" and score(policy, env()) >= 0.95
    if choose_from:
        assert score(policy, env(20, 30), 50) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"choose_from": "jobs", "recurrent": True}, SAC])
def test_the_tape_computes_what_pytorch_does(fit, settings):
    settings = SMALL | settings | {"num_frames": 128 if "recurrent" in settings else 204}
    fused, plain = (fit(backend=each, **settings) for each in ("fused", "torch"))
    ours, theirs = (checkpoint_of(each["dir"])["agent"] for each in (fused, plain))
    assert fused["backend"] == "fused"
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-3)


@pytest.mark.slow
def test_workers_and_a_resume_change_no_bit(fit, tmp_path):
    settings = SMALL | {"choose_from": "jobs"}
    whole = fit(**settings)
    with pytest.raises(Crash):
        fit(**settings, num_workers=2, log_dir=tmp_path / "cut", callbacks=[CrashAt(256)])
    assert have_same_weights(
        whole["dir"], fit(**settings, log_dir=tmp_path / "cut", callbacks=[])["dir"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"choose_from": "jobs"},
        {"num_workers": 2, "worker_restarts": 3},
        {"num_workers": 2, "sampler": "async"},
        SAC,
    ],
)
def test_a_run_makes_room_and_goes_on(fit, capfd, settings):
    env_kwargs = FLOOD | settings.get("env_kwargs", {})
    run = fit(**SMALL | settings | {"env_kwargs": env_kwargs}, num_frames=1024)
    said = capfd.readouterr().err
    assert "jobs has outgrown its room" in said and "continuing" in said
    assert "failed" not in said and ("fresh episode" not in said or "sampler" in settings)
    assert (run["status"], run["frames"]) == ("finished", 1024)
    assert checkpoint_of(run["dir"])["layout"]["capacities"]["jobs"] >= 40
    frames = [row["frames"] for row in rows(run["dir"])]
    assert frames == sorted(set(frames)) and not (run["dir"] / "error.txt").exists()


@pytest.mark.slow
def test_a_given_limit_saves_and_stops_and_a_larger_one_resumes(fit, tmp_path):
    settings = SMALL | {"env_kwargs": FLOOD, "log_dir": tmp_path / "a"}
    with pytest.raises(UserError, match=r"room for 4\. None is cut off: add max_entities=4\d"):
        fit(**settings, max_entities=4, num_frames=1024)
    assert summary_of(tmp_path / "a")["frames"] > 0
    resumed = fit(**settings, max_entities=30, num_frames=1024)
    whole = fit(**settings | {"log_dir": tmp_path / "b"}, max_entities=30, num_frames=1024)
    ours, theirs = (checkpoint_of(each["dir"])["agent"] for each in (resumed, whole))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_evaluation_and_a_curriculum_may_have_larger_instances(fit):
    large = {"env_kwargs": {"fewest": 20, "most": 20}}
    settings = {"env": tasks.Largest, "choose_from": "observation", "entity_size": 8}
    run = fit(**settings, eval_interval=256, eval_suites={"large": large})
    assert "eval/large/return" in run
    assert checkpoint_of(run["dir"])["layout"]["capacities"] == {"observation": 6}
    played = train(mode="eval", load_path=run["dir"], use_wandb=False, **large)
    assert played["eval/episodes"] == 10
    staged = {"kind": "staged", "tasks": [{}, large], "window": 5, "threshold": 0}
    run = fit(**settings, curriculum=staged, success_return=1)
    assert checkpoint_of(run["dir"])["layout"]["capacities"] == {"observation": 40}


def test_predict_takes_a_list_and_sets_of_any_size(fit):
    policy = load_policy(fit(**SMALL, choose_from="jobs", num_frames=128)["dir"])
    observations = observations_of(Queue(), 6)
    observations[2]["jobs"] = [{"size": [n / 50, 0.5], "kind": 1} for n in range(50)]
    singles = [policy.predict(each)[0] for each in observations]
    assert policy.predict(observations)[0].tolist() == singles
    assert all(x < max(1, len(y["jobs"])) for x, y in zip(singles, observations, strict=True))
    np.testing.assert_allclose(policy.value(observations)[2], policy.value(observations[2]), 1e-4)
    assert policy.predict(observations[2], action_masks=np.arange(50) == 47)[0] == 47
    assert (policy.distribution(observations[2]).probs > 0).sum() == 50
    observations[2]["jobs"][3]["size"][0] = np.nan
    with pytest.raises(UserError, match="not finite"):
        policy.predict(observations[2])


class Flattening(torch.nn.Module):
    def forward(self, inputs):
        return inputs["jobs"].values.flatten(1)


class Averaging(torch.nn.Module):
    def forward(self, inputs):
        return inputs["jobs"].values.sum(dim=1) / inputs["jobs"].mask.sum(dim=1, keepdim=True)


def with_colours(env):
    def colour(observation):
        return observation | {"jobs": [each | {"colour": 1} for each in observation["jobs"]]}

    return gymnasium.wrappers.TransformObservation(env, colour, None)


class OwnDistribution(Agent):
    def build_distribution(self, features, mask):
        return super().build_distribution(features, mask)


class WithOwnDistribution(Trainer):
    @classmethod
    def build_agent(cls):
        return super().build_agent(agent_class=OwnDistribution)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"choose_from": "jobs", "algorithm": "dqn"}, "scores each element"),
        ({"choose_from": "jobs", "trainer": WithOwnDistribution}, "scores each element"),
        ({"choose_from": "jobs", "env_kwargs": {"actions": "box"}}, "one Discrete action"),
        ({"choose_from": "jobs", "env": "CartPole-v1"}, "has none"),
        ({"encoder": Flattening}, "any room"),
        ({"encoder": Averaging}, "not finite for an empty set"),
        ({"ignore_keys": ["jobs.kind"]}, "takes jobs only as a whole"),
        ({"wrappers": [with_colours]}, "has jobs.colour, which its space lacks"),
        ({"frame_stack": 2}, "frame_stack cannot stack"),
        ({"reward_model": "rnd"}, "Name the other parts in rnd.keys"),
        ({"max_entities": {"job": 3}}, "The sets are: jobs, net.nodes, net.edges"),
        ({"env": lambda: gymnasium.vector.SyncVectorEnv([Queue])}, "Unlike single environments"),
        ({"algorithm": "bc", "dataset": {"path": "a.npz"}}, "A dataset needs"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(fit, settings, message):
    with pytest.raises(UserError, match=message):
        fit(**SMALL | settings)


@pytest.mark.slow
def test_the_check_makes_room_too():
    flood = {"flood_seed": training_seed(0, 0, 1, 1)}
    settings = SMALL | {"env_kwargs": flood, "choose_from": "jobs", "rollout_steps": 16}
    assert train(mode="check", **settings)["status"] == "finished"


def test_a_set_can_be_added_to_a_trained_policy(fit):
    old = fit(**SMALL, ignore_keys=["jobs"])["dir"]
    settings = {"load_path": old, "load_partial": True, "ignore_keys": [], "learning_rate": 0}
    new = fit(**SMALL, **settings, freeze_normalizer=True, num_frames=128)["dir"]
    observations = observations_of(Queue(), 5)
    before, after = (load_policy(each).value(observations) for each in (old, new))
    np.testing.assert_allclose(before / before[0], after / after[0], 1e-4)
