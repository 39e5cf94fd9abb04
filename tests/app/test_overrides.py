"""What the user asks for takes effect, or is refused: it is never dropped in silence."""

import gymnasium as gym
import pytest

from briskrl import Callback, UserError, train
from briskrl.storage.checkpoints import read_checkpoint
from tests import tasks
from tests.app.test_resume import RHYTHM, assert_same_run, crash_and_continue
from tests.helpers import Crash, KillAt, Watch, checkpoint_of, summary_of

LEVELS = {"kind": "staged", "tasks": [{"env_kwargs": {"level": n}} for n in (1, 2)]}


def test_a_suites_setting_does_not_leak_into_the_default_task(fit):
    run = fit(env=tasks.Level, eval_interval=256, eval_suites={"hard": {"setting": 3}})
    assert (run["eval/return"], run["eval/hard/return"]) == (0, 12)


@pytest.mark.parametrize("settings", [{"curriculum": LEVELS}, {"eval_env_kwargs": {"level": 2}}])
def test_explicit_arguments_win_over_those_of_a_loaded_run(fit, settings):
    again = {"mode": "eval", "load_path": fit(env=tasks.Level, **settings)["dir"]}
    assert fit(**again)["eval/return"] == 8
    assert fit(**again, env_kwargs={"level": 5})["eval/return"] == 20


def test_tasks_over_a_run_without_a_curriculum_need_a_kind(fit):
    folder = fit(env=tasks.Level)["dir"]
    for earlier in ({"load_path": folder}, {"config_file": folder / "config.yaml"}):
        with pytest.raises(UserError, match="add curriculum=staged"):
            fit(**earlier, curriculum={"tasks": [1, 2]})


def test_a_finished_run_without_its_checkpoint_is_not_overwritten(fit):
    folder = fit()["dir"]
    (folder / "checkpoint.pt").unlink()
    with pytest.raises(UserError, match="whose checkpoints are gone"):
        fit(log_dir=folder)


def test_a_run_killed_before_its_first_checkpoint_is_not_overwritten_by_another(fit):
    folder = fit()["dir"]
    for name in ("checkpoint.pt", "summary.json"):
        (folder / name).unlink()
    with pytest.raises(UserError, match=r"gamma: 0\.99 in the run"):
        fit(log_dir=folder, gamma=0.9)
    assert fit(log_dir=folder)["status"] == "finished"


@pytest.mark.slow
def test_what_a_callback_has_set_comes_back(fit, tmp_path, num_workers):
    class Raise(Callback):
        def on_update(self, run):
            if run.frames == 128:
                run.envs.set_attr("level", 3)

    settings = {"env": tasks.Level, "num_workers": num_workers, **RHYTHM}
    run = crash_and_continue(fit, tmp_path / "a", (640,), lambda: [Raise()], **settings)
    assert run["train/return"] == 12


class Counted(gym.Wrapper):
    resets = 0

    def reset(self, **options):
        self.resets += 1
        observation, info = self.env.reset(**options)
        return observation + self.resets, info

    def state_dict(self):
        return self.resets

    def load_state_dict(self, state):
        self.resets = state


def test_an_environment_and_its_wrapper_both_get_their_state_back(fit, tmp_path):
    settings = {"env": tasks.Seasons, "wrappers": [Counted], **RHYTHM, "eval_interval": None}
    crash_and_continue(fit, tmp_path / "a", **settings)
    assert_same_run(tmp_path / "a", fit(**settings)["dir"])


def test_a_best_checkpoint_newer_than_the_resumed_one_is_not_replaced_by_a_worse(fit, tmp_path):
    class Score(Callback):
        def __init__(self, scores):
            self.scores = scores

        def on_update(self, run):
            run.log("score", self.scores.get(run.frames, 0))

    settings = {"log_dir": tmp_path / "a", "best_metric": "score", "log_interval": 128}
    with pytest.raises(Crash):
        fit(save_interval=256, callbacks=[Score({384: 9}), KillAt(512)], **settings)
    fit(callbacks=[Score({512: 5})], **settings)
    assert read_checkpoint(tmp_path / "a/best.pt")["best"] == 9


def test_an_unfinished_episode_is_no_success(fit):
    run = fit(env=tasks.Task, success_return=1, eval_steps=3, eval_interval=512)
    assert (run["eval/unfinished"], run["eval/success"]) == (10, 0)


def test_a_best_metric_that_never_comes_is_named(fit, capsys):
    with pytest.raises(UserError, match="Did you mean eval/return"):
        fit(best_metric="eval/retrun", eval_interval=512)
    fit(best_metric="train/retrun")
    assert "never reported, so there is no best.pt. Did you mean" in capsys.readouterr().err


def test_given_seeds_are_refused_where_they_would_be_ignored(fit):
    with pytest.raises(UserError, match="eval_seeds needs single environments"):
        fit(vec_env="dummy", eval_seeds=[1], eval_interval=512)


def test_an_object_that_a_file_cannot_hold_is_not_passed_as_text(fit):
    folder = fit(env=tasks.Strict, env_kwargs={"action_space": gym.spaces.Discrete(3)})["dir"]
    with pytest.raises(UserError, match=r"env_kwargs holds <.*Discrete object>"):
        train(config_file=folder / "config.yaml")


def test_a_file_says_where_it_hides_a_preset_and_cannot_name_another(fit, tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("env: CartPole-v1\nminibatch_size: 32")
    fit(config_file="a.yaml", experiment="lunar_lander")
    assert "wins over the chosen preset in env, minibatch_size" in capsys.readouterr().err
    (tmp_path / "b.yaml").write_text("config_file: a.yaml")
    with pytest.raises(UserError, match="config_file of its own"):
        fit(config_file="b.yaml")


def test_an_exempted_learning_rate_takes_effect(fit):
    folder, watch = fit()["dir"], Watch()
    changed = {"learning_rate": 0.5, "resume_ignore": ["learning_rate"]}
    fit(log_dir=folder, num_frames=640, callbacks=[watch], **changed)
    assert checkpoint_of(folder)["optimizer"]["groups"][0]["lr"] == 0.5 * (1 / (1 + 4 / 250))


def test_one_object_cannot_be_several_environments(fit):
    env = tasks.Task()
    with pytest.raises(UserError, match="must build a new one"):
        fit(env=lambda: env)
    assert fit(env=lambda: env, num_envs=1)["train/return"] == 5


def test_an_algorithm_wins_over_an_experiments_settings_for_ppo(tmp_path):
    quiet = {"use_wandb": False, "html_report": False, "eval_interval": None, "log_dir": "a"}
    train(algorithm="a2c", experiment="acrobot", num_frames=80, **quiet)
    state = checkpoint_of("a")
    assert state["settings"]["env"] == "Acrobot-v1"
    assert state["optimizer"]["state"]["actor.0.weight"]["step"] == 2


def test_a_kl_target_is_refused_where_the_divergence_is_always_zero(fit):
    with pytest.raises(UserError, match="when an update is one step"):
        fit(algorithm="a2c", ppo_epoch=1, schedule={"learning_rate": "adaptive"})


def test_a_run_that_is_being_extended_does_not_read_as_finished(fit):
    class Look(Callback):
        def on_update(self, run):
            self.status = summary_of(run.log_dir)["status"]

    look = Look()
    fit(log_dir=fit()["dir"], num_frames=640, callbacks=[look])
    assert look.status == "interrupted"
