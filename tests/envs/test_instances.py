"""Simulators that allow one instance, forbid a reset, or do not repeat themselves."""

import pytest
from stable_baselines3.common.monitor import Monitor

from briskrl import Trainer, UserError
from tests import tasks
from tests.envs import quirks
from tests.helpers import QUICK, Watch, have_same_weights, rows, run_forked


def test_evaluation_takes_each_day_once_where_a_seed_does_not_decide(fit, num_workers, capsys):
    run = fit(env=quirks.Days, num_workers=num_workers, eval_interval=256, log_interval=256)
    assert [row["eval/return"] for row in rows(run["dir"])] == [4.5] * 3
    said = capsys.readouterr().err
    assert "in turn on one copy" in said and "would lose: the episodes in progress" in said
    assert fit(mode="eval", load_path=run["dir"])["eval/return"] == 4.5


def test_eval_num_envs_sets_the_copies(fit):
    watch = Watch()
    fit(env=tasks.Task, eval_interval=512, eval_num_envs=3, callbacks=[watch])
    assert watch.run.eval_envs.num_envs == 3
    fit(env=tasks.Task, eval_interval=512, eval_num_envs=0, callbacks=[watch])
    assert watch.run.eval_envs is watch.run.envs


@pytest.mark.slow
@pytest.mark.parametrize("env", [quirks.OnlyOne, quirks.OneWorld])
def test_one_simulator_trains_and_is_evaluated_with_whole_episodes(fit, env):
    watch = Watch()
    run = fit(env=env, num_envs=1, eval_interval=128, eval_episodes=2, callbacks=[watch])
    assert {episode.length for episode in watch.episodes} == {50} and run["eval/return"] == 50
    assert fit(mode="eval", load_path=run["dir"], num_envs=8)["eval/return"] == 50


def test_the_default_number_of_environments_yields_and_a_given_one_is_refused(fit, tmp_path):
    settings = {key: value for key, value in QUICK.items() if key != "num_envs"}
    assert Trainer.train(env=quirks.OnlyOne, log_dir=tmp_path, **settings)["train/return"] == 50
    with pytest.raises(UserError, match=r"(?s)licence is in use.*num_envs=1"):
        fit(env=quirks.OnlyOne)


def test_several_environments_in_one_world_are_named(fit, capsys):
    fit(env=quirks.OneWorld, eval_interval=512, eval_episodes=2)
    assert "as if all drove one world" in capsys.readouterr().err


def test_a_global_generator_is_not_taken_for_a_shared_world(fit, capsys):
    fit(env=tasks.GlobalNoise, eval_interval=512)
    said = capsys.readouterr().err
    assert "one world" not in said and "draws from a global generator" in said


def test_an_environment_that_forbids_early_resets_trains(fit):
    run = fit(env=lambda: Monitor(tasks.Task(7), allow_early_resets=False), eval_interval=256)
    assert run["train/return"] == run["eval/return"] == 7


@pytest.mark.slow
def test_fresh_instances_make_a_resume_exact(fit, num_workers):
    settings = {"env": quirks.Residue, "num_workers": num_workers}
    for is_fresh in (False, True):
        whole = fit(**settings, fresh_instances=is_fresh)["dir"]
        halves = fit(**settings, fresh_instances=is_fresh, num_frames=256)["dir"]
        fit(**settings, log_dir=halves)
        assert have_same_weights(whole, halves) == is_fresh


@pytest.mark.slow
def test_bipedal_walker_resumes_bit_for_bit(fit, capsys):
    settings = {"env": "BipedalWalker-v3", "max_episode_steps": 70, "num_envs": 8}
    whole, halves = fit(**settings, num_frames=2560)["dir"], fit(**settings, num_frames=1536)["dir"]
    fit(**settings, num_frames=2560, log_dir=halves)
    assert have_same_weights(whole, halves) and "fresh" not in capsys.readouterr().err


def findings(fit, **settings):
    return "\n".join(fit(mode="check", **settings)["findings"])


@pytest.mark.slow
def test_check_finds_nothing_wrong_with_cartpole_and_leaves_no_folder(tmp_path):
    done = run_forked("mode=check")
    assert done.returncode == 0 and "It trains, with 0 warnings." in done.stdout
    assert "exact" in done.stdout and "frames a second" in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        ({"env": quirks.Days}, "warning resume: not exact: a seed and actions do not repeat"),
        ({"env": tasks.GlobalNoise}, "warning resume: not exact: it draws from a global"),
        ({"env": quirks.OnlyOne, "num_envs": 1}, "warning instances: a second cannot be built"),
        ({"env": lambda: tasks.Task(10**9)}, "warning episodes: none ended"),
        ({"env": lambda: quirks.Target(0, 1e3), "scale_actions": False}, "Set scale_actions=true"),
        ({"env": lambda: quirks.Cue(high=1e6), "normalize_obs": False}, "Set normalize_obs=true"),
        ({"env": lambda: quirks.Cue(1e9, 1e9 + 1)}, "warning values: entry 0"),
        ({"wrappers": ["gymnasium.wrappers.NormalizeObservation"]}, "warning wrappers"),
        ({"env": quirks.HalfOld}, "note Gymnasium"),
    ],
)
def test_check_names_a_fault_with_its_remedy(fit, settings, finding):
    assert finding in findings(fit, **settings)


def test_check_names_a_value_outside_its_space(fit):
    class Narrow(quirks.Spelt):
        observation_space = tasks.spaces.Box(0, 1, (1,))

    assert "ran from 0 to 2, outside its space's 0 to 1" in findings(fit, env=Narrow)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": lambda: quirks.Spelt(reward=lambda _: float("nan"))}, "not finite"),
        ({"env": quirks.OneWorld}, "one world"),
        ({"failure_buffer": {"size": 5}}, "success_return"),
    ],
)
def test_check_fails_where_training_would(fit, settings, cause):
    with pytest.raises(UserError, match=f"Training would fail.*{cause}"):
        findings(fit, **settings)
