"""`worker_restarts`: a run with failures against one without."""

import pytest

from briskrl import UserError
from briskrl.envs.contract import EnvFailure
from briskrl.envs.restarts import Restarts
from briskrl.sampling import evaluation, worker_side
from tests.envs.flaky import Buggy, Flaky, arm
from tests.helpers import Watch, have_same_weights, rows, timeless_rows

pytestmark = pytest.mark.slow
RESTARTING = {"num_workers": 2, "worker_restarts": 1, "restart_wait": 20}


@pytest.fixture
def flaky(tmp_path):
    return {"env": Flaky, "env_kwargs": {"folder": str(tmp_path)}, "hidden_size": 8}


@pytest.fixture(params=[False, True], ids=["lockstep", "worker-side"])
def acting(request, monkeypatch):
    monkeypatch.setattr(worker_side, "_SECONDS_IN_LOCKSTEP", 0 if request.param else 1e9)


def assert_same_run(faulty, clean, restarts=1):
    assert have_same_weights(faulty["dir"], clean["dir"]) and faulty["env/restarts"] == restarts
    ours = [
        {k: x for k, x in row.items() if k != "env/restarts"}
        for row in timeless_rows(faulty["dir"])
    ]
    assert ours == timeless_rows(clean["dir"])


@pytest.mark.parametrize("fault", ["raise", "crash", "hang"])
def test_a_deterministic_environment_is_replayed(fit, flaky, tmp_path, fault, acting, capsys):
    settings = flaky | {"observe_previous_action": True, "stagger_steps": 20, "recurrent": True}
    clean = fit(**settings)
    arm(tmp_path, fault, at=64 + 50, seconds=0.3)
    assert_same_run(
        fit(**settings, **RESTARTING, env_timeout=1.5 if fault == "hang" else None), clean
    )
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "Restarting" in each]
    assert line.startswith("briskrl: Environment") and "0 more restarts" in line


@pytest.mark.parametrize("fault", ["raise", "crash"])
@pytest.mark.parametrize(
    "where",
    [
        {"call": "build", "at": 1},
        {"call": "reset", "at": 1},
        {"call": "reset", "at": 7},
        {"call": "step", "at": 45},  # in the normaliser's warm-up
        {"call": "build", "at": 1, "evaluating": True},
        {"call": "step", "at": 3, "evaluating": True},
    ],
    ids=lambda where: "-".join(map(str, where.values())),
)
def test_it_may_fail_anywhere_and_stay_away_a_while(fit, flaky, tmp_path, fault, where):
    settings = flaky | {"eval_interval": 256, "eval_episodes": 3, "backend": "torch"}
    clean = fit(**settings)
    arm(tmp_path, fault, **where, seconds=0.2)
    assert_same_run(fit(**settings, **RESTARTING), clean)


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "alternating", "num_workers": 2},
        {"env_threads": True},
        {"failure_buffer": {"size": 20}, "success_return": 25},
    ],
    ids=["alternating", "threads", "ordered endings"],
)
@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_other_ways_to_collect(fit, flaky, tmp_path, settings, fault, monkeypatch):
    monkeypatch.setattr(worker_side, "_SECONDS_IN_LOCKSTEP", 0)
    clean = fit(**flaky, **settings)
    arm(tmp_path, fault, at=64 + 90)
    assert_same_run(fit(**flaky, **settings | RESTARTING), clean)


@pytest.mark.parametrize(("fault", "lost"), [("raise", [1]), ("crash", [0, 1])])
def test_any_other_loses_its_episode_and_is_sent_no_old_action(
    fit, flaky, tmp_path, fault, lost, monkeypatch
):
    class Voids(Watch):
        columns = ()

        def on_rollout(self, run, rollouts):
            self.columns = {*self.columns, *rollouts.void.nonzero()[1].tolist()}

    monkeypatch.setattr(worker_side, "_SECONDS_IN_LOCKSTEP", 1e9)
    flaky["env_kwargs"]["repeats"] = False
    arm(tmp_path, fault, at=50)
    run = fit(**flaky, **RESTARTING, normalize_obs=False, callbacks=[voids := Voids()])
    assert run["env/restarts"] == 1 and sorted(voids.columns) == lost
    assert [len((tmp_path / f"steps{rank}").read_text()) for rank in (1, 2)] == [127, 128]
    assert all(each.return_ == each.length > 7 for each in voids.episodes)


@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_an_evaluation_episode_that_is_lost_is_played_again(fit, flaky, tmp_path, fault):
    flaky["env_kwargs"]["repeats"] = False
    arm(tmp_path, fault, at=3, evaluating=True)
    run = fit(
        **flaky, **RESTARTING, eval_interval=512, eval_episodes=4, eval_num_envs=4, num_frames=1
    )
    first = rows(run["dir"])[0]
    assert (run["env/restarts"], first["eval/episodes"], first["eval/unfinished"]) == (1, 4, 0)
    assert first["eval/return"] == first["eval/length"] > 7


@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_an_error_that_a_replay_meets_again_ends_the_run(fit, fault, acting, capsys):
    settings = {"env": Buggy, "env_kwargs": {"fault": fault}, "normalize_obs": False}
    with pytest.raises(
        UserError, match=r"(?s)frame 1[67]\b.*met this error again, at the same step"
    ):
        fit(**settings, num_workers=2, worker_restarts=100, restart_wait=10)
    assert capsys.readouterr().err.count("Restarting") == 1


def test_it_gives_up_after_restart_wait_and_the_run_is_saved(fit, flaky, tmp_path):
    arm(tmp_path, "raise", at=64 + 50, seconds=1000)
    with pytest.raises(UserError, match=r"(?s)it is down.*restart_wait=0.3 seconds"):
        fit(**flaky, **RESTARTING | {"restart_wait": 0.3}, log_dir="a")
    (tmp_path / "down").unlink()
    assert have_same_weights(fit(**flaky, log_dir="a")["dir"], fit(**flaky)["dir"])


def test_it_says_when_the_restarts_are_used_up():
    restarts = Restarts(allowed=1)
    restarts.use(EnvFailure([0], "it raised."))
    with pytest.raises(UserError, match=r"(?s)Environment 1.*worker_restarts=1 is used up"):
        restarts.use(EnvFailure([1], "it raised."))


def test_a_mistake_in_the_arguments_is_not_waited_out(fit):
    with pytest.raises(UserError, match="unexpected keyword argument 'colour'"):
        fit(env=Buggy, env_kwargs={"fault": "", "colour": 1}, **RESTARTING)


def test_a_long_evaluation_is_shown_and_the_first_is_timed(fit, monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "FIRST_LINE_SECONDS", -1)
    run = fit(env="tests.envs.flaky:Waiting", eval_interval=512, eval_episodes=1, num_frames=1)
    assert "evaluating: 0 of 1 episodes" in capsys.readouterr().err
    steps = sum(row.get("eval/length", 0) for row in rows(run["dir"]))
    assert run["time/seconds"] > run["time/evaluate"] > 0.002 * steps
