"""Routing, hooks, callbacks, the clocks and the run's folder."""

import gymnasium as gym
import pytest
import torch
from hydra import compose, initialize_config_dir

import briskrl
import trainer
from briskrl import Callback, Trainer, UserError
from tests import tasks
from tests.helpers import ROOT, Watch, arguments, have_same_weights, rows, summary_of


def test_saves_and_passes_come_at_their_frames(fit):
    saves = []

    class Noting(Trainer):
        @classmethod
        def save_checkpoint(cls, run, path):
            saves.extend([run.frames] if path.name == "checkpoint.pt" else [])
            super().save_checkpoint(run, path)

    run = fit(Noting, num_frames=4096, save_interval=1024, eval_interval=1024)
    assert saves == [1024, 2048, 3072, 4096]
    assert [row["frames"] for row in rows(run["dir"]) if "eval/return" in row] == [0, *saves]


def test_intervals_do_not_drift_and_the_budget_is_rounded_up(fit):
    run = fit(num_frames=1000, log_interval=200)
    assert [row["frames"] for row in rows(run["dir"])] == [256, 512, 640, 896, 1024]


@pytest.mark.slow
def test_the_folder_holds_the_run(fit):
    run = fit(eval_interval=256)
    folder = run.pop("dir")
    visible = {path.name for path in folder.glob("[!.]*")}
    texts = {"config.yaml", "metrics.jsonl", "summary.json", "steer.yaml", "provenance.json"}
    assert visible == {*texts, "result.json", "checkpoint.pt", "best.pt"}
    assert summary_of(folder) == run and run["log_dir"] == str(folder)
    assert (run["frames"], run["backend"], run["status"]) == (512, "fused", "finished")
    assert {"time/fps", "time/seconds", "time/env", "time/update", "schedule/learning_rate"} < set(
        run
    )
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["format"] == 2


def test_one_config_gives_one_result_and_its_file_runs_it_again(fit, tmp_path):
    first = fit(env="Pendulum-v1", seed=3, name=r"\${not a reference}")
    briskrl.train(config_file=first["dir"] / "config.yaml", log_dir=tmp_path / "again")
    assert have_same_weights(first["dir"], tmp_path / "again")
    assert not have_same_weights(first["dir"], fit(env="Pendulum-v1", seed=4)["dir"])


def test_a_new_parameter_is_a_new_option_and_kwargs_receive_the_parents(fit):
    seen = {}

    class Mine(Trainer):
        @classmethod
        def build_agent(cls, hidden_size, widen=1, **kwargs):
            seen.update(kwargs)
            return super().build_agent(hidden_size=hidden_size * widen, **kwargs)

        @staticmethod
        def make_env(rank, evaluating, length):
            return tasks.Task(length + rank)

    watch = Watch()
    fit(Mine, widen=2, length=2, hidden_size=8, callbacks=[watch])
    assert watch.run.agent.actor[0].out_features == 16
    assert {episode.length for episode in watch.episodes} == {2, 3, 4, 5}
    assert {"envs", "activation"} < set(seen)
    assert "gamma" not in seen
    assert {"widen", "hidden_size", "activation"} < set(Mine.args_to_methods()["build_agent"])
    with pytest.raises(UserError, match=r"Unknown key widn\. Did you mean widen"):
        fit(Mine, widn=2, length=2)
    with pytest.raises(UserError, match=r"Mine\.make_env needs length"):
        fit(Mine)
    with pytest.raises(UserError, match="Unknown key widen"):
        fit(widen=2)


@pytest.mark.slow
@pytest.mark.usefixtures("torch_in_workers")
def test_an_overridden_make_env_can_wrap_its_parents_also_in_workers(fit, num_workers):
    class Doubling(Trainer):
        @classmethod
        def make_env(cls, factor=1):
            return gym.wrappers.TransformReward(super().make_env(), lambda reward: factor * reward)

    assert fit(Doubling, env=tasks.Task, factor=2, num_workers=num_workers)["train/return"] == 10


def test_structure_config_decides_what_a_hook_gets(fit):
    class Rerouted(Trainer):
        @classmethod
        def structure_config(cls, config):
            routes = super().structure_config(config)
            routes["build_optimizer"]["learning_rate"] = 0.125
            return routes

    assert fit(Rerouted, num_frames=1)["schedule/learning_rate"] == 0.125


def test_a_hook_that_is_an_instance_method_is_refused(fit):
    class Wrong(Trainer):
        def build_agent(self):
            return None

    with pytest.raises(UserError, match=r"Wrong\.build_agent must be a @classmethod"):
        fit(Wrong)


def test_report_and_the_infos_aggregator_can_be_replaced(fit):
    class Counter:
        count = 0

        def update(self, episodes):
            self.count += len(episodes)

        def pop(self, prefix):
            return {f"{prefix}count": self.count}

    class Mine(Trainer):
        @classmethod
        def build_infos_aggregator(cls, log_dir):
            assert log_dir.is_dir()
            return Counter()

        @classmethod
        def report(cls, frames, metrics):
            super().report(metrics={**metrics, "twice": 2 * frames})

    run = fit(Mine, env=tasks.Task)
    assert (run["twice"], run["train/count"]) == (1024, 100)


def test_callbacks_are_called_in_order_and_can_log_and_stop(fit):
    events = []

    class Mine(Callback):
        def on_start(self, run):
            events.append("start")

        def on_episode(self, run, episode):
            events.extend(["episode"] * (events[-1] != "episode"))

        def on_rollout(self, run):
            events.append("rollout")

        def on_update(self, run, metrics):
            events.append("update")
            run.log("mine", run.frames)
            run.log("never finite", float("nan"))
            if run.frames == 256:
                run.stop()

        def on_evaluation(self, run, metrics):
            events.append(f"evaluation of {metrics['eval/episodes']}")

        def on_end(self, run, summary):
            events.append(summary["status"])

    run = fit(callbacks=[Mine()], eval_interval=10**6, log_interval=10**6)
    loop = ["episode", "rollout", "update"]
    assert events == ["start", "evaluation of 10", *loop, *loop, "evaluation of 10", "stopped"]
    assert (run["frames"], run["mine"], run["backend"]) == (256, 192, "fused")
    assert "never finite" not in run


def test_a_misspelt_callback_method_is_refused(fit):
    class Typo(Callback):
        def on_updates(self, run):
            pass

    with pytest.raises(UserError, match="Did you mean on_update"):
        fit(callbacks=[Typo()])


def test_main_runs_a_composed_config_and_returns_the_metric():
    overrides = arguments(log_dir="a", eval_interval=512)
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        assert Trainer.main(compose("config", overrides)) == summary_of("a")["eval/return"]


@pytest.mark.slow
def test_a_run_leaves_the_callers_generators_and_threads_alone(fit):
    torch.manual_seed(1)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    fit(eval_interval=256, num_threads=threads + 1)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_a_hook_may_ask_for_an_mlp_on_images(fit):
    class Flat(Trainer):
        @classmethod
        def build_agent(cls):
            return super().build_agent(encoder="mlp")

    space = gym.spaces.Box(0, 255, (5, 5, 3), "uint8")
    agent = Flat.load_policy(fit(Flat, env=lambda: tasks.Strict(space))["dir"]).agent
    assert not any(isinstance(each, torch.nn.Conv2d) for each in agent.modules())
    assert agent.actor[0].in_features == 75


def test_minibatches_are_judged_by_the_real_number_of_environments(fit, capsys):
    settings = {"env": lambda: gym.make_vec("CartPole-v1", 64), "num_envs": 8, "num_frames": 1}
    assert fit(minibatch_size=1024, **settings)["frames"] == 2048
    assert "num_envs=8 is not used" in capsys.readouterr().err
    with pytest.raises(UserError, match="more than the 2048 samples"):
        fit(minibatch_size=4096, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["task", "path", "frames", "config", "run", "rollouts"])
def test_a_name_that_another_hook_is_given_is_free_to_be_an_option(fit, name):
    scope = {"tasks": tasks}
    exec(f"def make_env({name}=3): return tasks.Task({name})", scope)
    mine = type("Mine", (Trainer,), {"make_env": staticmethod(scope["make_env"])})
    assert fit(mine)["train/length"] == 3
    run = fit(mine, **{name: 7})
    assert run["train/length"] == fit(mine, mode="eval", load_path=run["dir"])["eval/length"] == 7


@pytest.mark.slow
@pytest.mark.usefixtures("torch_in_workers")
def test_an_override_that_super_reaches_is_filled_in_also_in_workers(fit, num_workers):
    class Sized(Trainer):
        @classmethod
        def make_env(cls, curriculum_setting, extra=0):
            return tasks.Task(curriculum_setting + extra)

        @classmethod
        def initialize_curriculum(cls):
            yield 3

    class Doubled(Sized):
        @classmethod
        def make_env(cls):
            return gym.wrappers.TransformReward(super().make_env(), lambda reward: 2 * reward)

    assert fit(Doubled, extra=1, num_workers=num_workers)["train/return"] == 8


def test_a_checkpoint_is_read_once(fit, monkeypatch):
    source, reads = fit()["dir"], []
    load = torch.load
    monkeypatch.setattr(torch, "load", lambda *a, **k: reads.append(1) or load(*a, **k))
    folder = fit(load_path=source)["dir"]
    assert len(reads) == 1
    fit(load_path=source, log_dir=folder, num_frames=640)
    assert len(reads) == 2


def test_both_imports_give_the_same_objects():
    names = "Callback", "Learner", "Trainer", "load_policy", "train"
    assert all(getattr(briskrl, name) is getattr(trainer, name) for name in names)
