from collections import Counter

import numpy as np
import pytest

from briskrl import Trainer, UserError
from tests import tasks
from tests.app.test_resume import RHYTHM, assert_same_run, crash_and_continue
from tests.helpers import Watch, rows

FORMS = {
    "setting": lambda level: {"setting": level},
    "options": lambda level: {"options": {"level": level}},
    "env_kwargs": lambda level: {"env_kwargs": {"level": level}},
    "env": lambda level: {"env": "tests.tasks:Level", "env_kwargs": {"level": level}},
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_level_really_advances_in_every_worker(fit, form, num_workers):
    watch, listed = Watch(), [FORMS[form](level) for level in (1, 2, 3)]
    curriculum = {"kind": "staged", "tasks": listed, "window": 40, "rehearsal": 0}
    settings = {
        "num_frames": 1024,
        "log_interval": 128,
        "eval_interval": 10**6,
        "rollout_steps": 31,
    }
    run = fit(
        env=tasks.wrapped,
        curriculum=curriculum,
        num_workers=num_workers,
        callbacks=[watch],
        **settings,
    )
    assert all(each.return_ == 4 * (listed.index(each.task) + 1) for each in watch.episodes)
    returns = [each.return_ for each in watch.episodes]
    assert returns == sorted(returns)
    # 60 episodes end in two rollouts, and the 4 that had begun by then keep their level.
    assert returns.count(4) == 64
    assert returns[-8:] == [12] * 8
    assert (run["curriculum/level"], run["curriculum/success/2"]) == (2, 1)
    assert {row["eval/return"] for row in rows(run["dir"]) if "eval/return" in row} == {12}


def test_a_stage_that_is_not_solved_holds_and_earlier_ones_are_rehearsed(fit):
    watch = Watch()
    curriculum = {"kind": "staged", "tasks": [1, 2, 3, 4], "window": 10, "rehearsal": 0.3}
    run = fit(
        env=tasks.Level,
        env_kwargs={"able": 2},
        curriculum=curriculum,
        num_frames=8192,
        callbacks=[watch],
    )
    counts = Counter(each.task for each in watch.episodes[-1500:])
    assert [counts[task] / 1500 for task in (1, 2, 3, 4)] == pytest.approx(
        [0.15, 0.15, 0.7, 0], abs=0.04
    )
    assert (run["curriculum/level"], run["curriculum/success/2"]) == (2, 0)


@pytest.mark.slow
def test_adaptive_prefers_what_is_sometimes_solved(fit):
    watch, listed = Watch(), [{"env_kwargs": {"hard": share}} for share in (0, 0.5, 1)]
    curriculum = {"kind": "adaptive", "tasks": listed, "floor": 0.3}
    fit(env=tasks.Lottery, curriculum=curriculum, num_frames=8192, callbacks=[watch])
    shares = [np.mean([each.task == task for each in watch.episodes[-2000:]]) for task in listed]
    assert shares == pytest.approx([0.125, 0.75, 0.125], abs=0.04)


class Counting(Trainer):
    """Raises the level at every second rollout, and at level 3 mixes in level 1."""

    @classmethod
    def initialize_curriculum(cls, curriculum_state, log_dir, every=2):
        assert log_dir.is_dir()
        state = curriculum_state
        state.setdefault("rollouts", 0)
        task = min(3, 1 + state["rollouts"] // every)
        while True:
            envs, infos = yield [(3, 0.5), (1, 0.5)] if task == 3 else task
            assert len(envs.get_attr("level")) == 4
            assert all(
                each["return"] == 4 * each.task and not each.replayed for each in infos.episodes
            )
            state["rollouts"] += 1
            task = None if state["rollouts"] % every else min(3, 1 + state["rollouts"] // every)


def test_a_subclasss_generator_drives_the_tasks(fit, num_workers):
    watch = Watch()
    fit(Counting, env=tasks.wrapped, num_frames=1024, num_workers=num_workers, callbacks=[watch])
    played = [each.task for each in watch.episodes]
    assert played[:132] == [1] * 68 + [2] * 64
    assert set(played[132:]) == {1, 3}


def test_a_generator_may_end_and_make_env_may_take_the_setting(fit):
    class Mine(Trainer):
        @classmethod
        def initialize_curriculum(cls):
            yield {"size": 2}
            yield {"size": 8}

        @classmethod
        def make_env(cls, curriculum_setting):
            return tasks.Task(curriculum_setting["size"])

    watch = Watch()
    assert fit(Mine, callbacks=[watch], eval_interval=10**6)["eval/length"] == 8
    assert (watch.episodes[0].length, watch.episodes[-1].length) == (2, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"trainer": Counting, "env": tasks.wrapped},
        {
            "env": "CartPole-v1",
            "success_return": 15,
            "failure_buffer": {"size": 20, "target": 0.3},
            "curriculum": {
                "kind": "staged",
                "window": 8,
                "threshold": 0.5,
                "tasks": [{"options": {"low": -x, "high": x}} for x in (0.01, 0.05, 0.1)],
            },
        },
        {
            "env": "tests.tasks:Lottery",
            "num_workers": 2,
            "failure_buffer": {"size": 20, "priority": "plr"},
            "curriculum": {
                "kind": "adaptive",
                "tasks": [
                    {"env": "tests.tasks:Lottery", "env_kwargs": {"hard": x}} for x in (0.1, 0.6)
                ],
            },
        },
        {"env": "CartPole-v1", "failure_buffer": {"size": 20, "priority": "plr"}},
    ],
    ids=["generator", "staged with failures", "adaptive with plr", "plr across rollouts"],
)
def test_curricula_and_buffers_resume_bit_for_bit(fit, tmp_path, settings):
    crash_and_continue(fit, tmp_path / "a", **settings, **RHYTHM)
    assert_same_run(tmp_path / "a", fit(**settings, **RHYTHM)["dir"])


def test_minigrid_tasks_that_differ_only_in_their_mission_train(fit):
    listed = [{"env": "MiniGrid-Unlock-v0"}, {"env": "MiniGrid-UnlockPickup-v0"}]
    watch = Watch()
    settings = {"success_return": 0.01, "max_episode_steps": 10, "encoder": "mlp", "num_workers": 2}
    fit(curriculum={"kind": "adaptive", "tasks": listed}, callbacks=[watch], **settings)
    assert {each.task["env"] for each in watch.episodes} == {task["env"] for task in listed}


@pytest.mark.parametrize(
    ("listed", "more", "message"),
    [
        (
            [{"env": "CartPole-v1"}, {"env": "Acrobot-v1"}],
            {},
            r"Acrobot-v1.*differs from the first",
        ),
        ([{"env": "CartPole-v1"}, {"env": "Cartpol-v1"}], {}, "Did you mean CartPole-v1"),
        ([1, 2], {}, "there is no set_curriculum method"),
        ([{"enf": "CartPole-v1"}], {}, "Did you mean env"),
        ([1, {"setting": 1}], {}, "twice"),
        ([], {}, "needs a list of curriculum.tasks"),
        ([1, 2], {"env": tasks.Level, "vec_env": "dummy"}, "needs single environments"),
    ],
)
def test_tasks_that_cannot_work_are_refused_at_the_start(fit, listed, more, message):
    watch = Watch()
    with pytest.raises(UserError, match=message):
        fit(curriculum={"kind": "staged", "tasks": listed}, callbacks=[watch], **more)
    assert not watch.updates


def test_success_must_be_known(fit):
    settings = {"env": tasks.Task, "curriculum": "staged", "curriculum.window": 5}
    settings["curriculum.tasks"] = [{"env_kwargs": {"length": n}} for n in (5, 4, 3)]
    with pytest.raises(UserError, match="set success_return"):
        fit(**settings)
    assert fit(success_return=5, **settings)["curriculum/level"] == 1


def test_suites_are_logged_with_intervals_and_handed_down(fit):
    suites = {"easy": {"env_kwargs": {"hard": 0}}, "even": {"env_kwargs": {"hard": 0.5}}}
    run = fit(env="tests.tasks:Lottery", eval_suites=suites, eval_interval=10**6, eval_episodes=100)
    assert [run[f"eval/easy/success{end}"] for end in ("_low", "", "_high")] == pytest.approx(
        [0.963, 1, 1], abs=1e-3
    )
    rate = run["eval/even/success"]
    reach = 1.984 * 2 * np.sqrt(rate * (1 - rate) / 99)
    assert 0.35 < rate < 0.65
    assert run["eval/even/return_high"] == pytest.approx(2 * rate + reach, rel=1e-4)
    again = fit(mode="eval", load_path=run["dir"], eval_episodes=100)
    assert again["eval/even/success"] == rate
