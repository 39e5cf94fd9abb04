"""Tiny tasks whose right values are known, through the real trainer."""

import numpy as np
import pytest
from gymnasium import spaces

from briskrl import Callback, load_policy, train
from briskrl.policy import Policy
from tests import tasks
from tests.helpers import Watch, run_forked, summary_of

CRITIC = {"num_frames": 12_800, "ppo_epoch": 4, "learning_rate": 1e-2, "hidden_size": 16}
CRITIC |= {"schedule": {"learning_rate": "linear"}, "normalize_reward": False}


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "num_workers"), [("fused", 0), ("torch", 2)])
def test_a_time_limit_is_bootstrapped(fit, backend, num_workers):
    run = fit(env=tasks.Task, gamma=0.9, backend=backend, num_workers=num_workers, **CRITIC)
    assert load_policy(run["dir"]).value([0.0]) == pytest.approx(10, abs=0.2)
    assert run["train/return"] == 5


@pytest.mark.slow
def test_the_bootstrap_is_from_the_true_final_observation(fit, pairing):
    run = fit(env=tasks.TwoStates, gamma=0.5, **pairing, **CRITIC | {"num_frames": 5120})
    assert load_policy(run["dir"]).value([[0.0], [1.0]]) == pytest.approx([0.5, 1], abs=0.02)


@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_the_bootstrap_uses_the_state_from_before_the_reset(fit, backend, recurrent):
    class Check(Callback):
        def on_rollout(self, run, rollouts):
            policy, state = Policy(run.agent), None
            for shown in range(5):
                _, state = policy.predict([shown], state)
            self.expected, self.found = policy.value([5], state), rollouts.final_values[4, 0].item()
            self.forgetful = policy.value([5])

    check = Check()
    settings = {"recurrent": recurrent, "normalize_reward": False, "num_frames": 1}
    settings["rollout_steps"] = 8
    fit(env=tasks.Counting, backend=backend, callbacks=[check], **settings)
    assert check.found == pytest.approx(check.expected, abs=1e-5)
    assert abs(check.found - check.forgetful) > 1e-3


@pytest.mark.slow
def test_values_are_in_the_environments_units_with_normalised_rewards(fit, backend):
    run = fit(env=tasks.Task, gamma=0.9, backend=backend, **CRITIC | {"normalize_reward": True})
    assert load_policy(run["dir"]).value([0.0]) == pytest.approx(10, abs=0.3)
    assert run["train/return"] == 5


@pytest.mark.slow
def test_the_normaliser_goes_with_the_policy_to_a_new_process(fit, backend, tmp_path):
    run = fit(env="tests.tasks:NameIt", backend=backend, num_frames=2048, learning_rate=3e-3)
    done = run_forked("mode=eval", f"load_path={run['dir']}", "eval_episodes=20", "log_dir=out")
    assert done.returncode == 0, done.stderr
    assert summary_of("out")["eval/return"] == 1
    assert len((tmp_path / "out/episodes.csv").read_text().splitlines()) == 21


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_memory_is_cleared_and_replayed_exactly(fit, backend, recurrent):
    class FirstSteps(Watch):
        values = ()

        def on_rollout(self, run, rollouts):
            self.values = (*self.values, *rollouts.values[rollouts.starts].tolist())

    watch = FirstSteps()
    frozen = {"learning_rate": 0, "normalize_obs": False, "minibatch_size": 12}
    fit(env=tasks.Counting, recurrent=recurrent, backend=backend, callbacks=[watch], **frozen)
    assert len(watch.values) > 50
    assert np.ptp(watch.values) < 1e-6
    assert max(update["loss/approx_kl"] for update in watch.updates) < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recurrent", "least", "most"), [(False, 0, 0.7), ("gru", 1, 1), ("lstm", 1, 1)]
)
def test_only_memory_solves_a_memory_task(fit, recurrent, least, most):
    settings = {"num_frames": 16_000, "ppo_epoch": 4, "learning_rate": 3e-3, "num_envs": 8}
    run = fit(
        env=tasks.Remember, recurrent=recurrent, eval_interval=10**6, eval_episodes=64, **settings
    )
    assert least <= run["eval/return"] <= most


@pytest.mark.slow
@pytest.mark.parametrize(
    "space", [spaces.Discrete(3, start=-1), spaces.Box(-0.1, 0.3, (2,), np.float64)], ids=str
)
def test_every_action_is_in_the_space_and_stays_as_it_was_given(fit, backend, num_workers, space):
    class Kept(Callback):
        def on_end(self, run):
            self.kept = [pair for env in run.envs.get_attr("kept") for pair in env]
            self.drawn = run.rollouts.actions

    end = Kept()
    settings = {"backend": backend, "num_workers": num_workers, "eval_interval": 256}
    fit(env=lambda: tasks.Strict(action_space=space), callbacks=[end], **settings)
    assert len(end.kept) > 512
    assert all(repr(action) == as_given for action, as_given in end.kept)
    if isinstance(space, spaces.Box):
        assert end.drawn.abs().max() > 0.35  # stored as drawn
    else:
        assert {int(action) for action, _ in end.kept} == {-1, 0, 1}


def test_odd_infos_neither_crash_nor_leak(fit, num_workers):
    watch = Watch()
    run = fit(env=tasks.OddInfos, num_workers=num_workers, callbacks=[watch], eval_interval=512)
    assert {episode["return"] for episode in watch.episodes} == {0, 5}
    assert all(("sometimes" in each.info) == (each.return_ == 5) for each in watch.episodes)
    infos = {key: value for key, value in run.items() if key.startswith("train/info/")}
    assert infos == {"train/info/steps": 5, "train/info/sometimes": 7, "train/info/nested/x": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "num_frames", "least"), [("CartPole-v1", 100_000, 475), ("Pendulum-v1", 200_000, -300)]
)
def test_the_defaults_learn(tmp_path, env, num_frames, least):
    summary = train(env=env, num_frames=num_frames, use_wandb=False, log_dir=tmp_path)
    assert summary["eval/return"] >= least
    assert summary["backend"] == "fused"
