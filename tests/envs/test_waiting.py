"""Environments whose steps wait: more workers than cores, or threads."""

import pytest

from briskrl import Callback, UserError
from briskrl.envs import vectorize
from briskrl.envs.pace import Pace
from briskrl.envs.threads import Threads
from tests import tasks
from tests.envs.flaky import Waiting, Wide
from tests.helpers import Watch, have_same_weights, timeless_rows


class Stop(Callback):
    def on_start(self, run):
        self.shares = run.envs.shares
        run.stop()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"worker_restarts": 1}, {"env_threads": 2}])
def test_auto_starts_more_processes_than_cores(fit, monkeypatch, settings):
    monkeypatch.setattr(vectorize, "usable_cores", lambda: 1)
    own = {"num_workers": "auto", "num_envs": 6, "num_frames": 10**6, "normalize_obs": False}
    fit(env=Waiting, env_kwargs={"seconds": 0.005}, callbacks=[stop := Stop()], **own, **settings)
    assert len(stop.shares) == 6 // settings.get("env_threads", 1)


@pytest.mark.parametrize(
    ("pace", "frames", "gigabytes", "expected"),
    [
        (Pace(5e-3, 5e-5, 0.3, 2**26), 10**7, 64, 64),
        (Pace(5e-3, 5e-5, 0.3, 2**26), 10**7, 2, 11),  # 0.4 of the memory holds 12
        (Pace(5e-3, 5e-5, 0.3, 2**26), 1000, 64, 5),  # a short run
        (Pace(5e-3, 1e-3, 0.3, 2**26), 10**7, 64, 8),  # the cores are then busy
        (Pace(5e-3, 4e-3, 0.3, 2**26), 10**7, 64, 0),  # it computes
    ],
)
def test_how_many(monkeypatch, pace, frames, gigabytes, expected):
    monkeypatch.setattr(vectorize, "usable_cores", lambda: 2)
    monkeypatch.setattr(vectorize, "host_memory", lambda: gigabytes * 2**30)
    how = vectorize.Vectorization(64, num_frames=frames)
    assert vectorize._processes_for_waiting(pace, how) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Waiting, "env_kwargs": {"seconds": 0}, "observe_previous_action": True},
        {"env": Wide, "step_infos": ["cost"], "encoder": "mlp", "hidden_size": 4},
    ],
)
def test_threads_give_the_same_bits_also_across_a_resume(fit, settings, num_workers):
    settings = settings | {
        "num_envs": 5,
        "eval_interval": 320,
        "eval_episodes": 3,
        "num_frames": 640,
    }
    threaded = {"env_threads": 3, "num_workers": num_workers, "log_dir": "a"}
    fit(**settings | threaded | {"num_frames": 320})
    first, second = fit(**settings, **threaded), fit(**settings, log_interval=1)
    assert have_same_weights(first["dir"], second["dir"])
    assert timeless_rows(first["dir"]) == timeless_rows(second["dir"])


def test_each_environment_stays_on_its_thread(fit):
    class Asks(Watch):
        def on_update(self, run):
            self.threads = run.envs.get_attr("threads")

    fit(env=Waiting, env_kwargs={"seconds": 0}, env_threads=True, callbacks=[asks := Asks()])
    assert [len(each) for each in asks.threads] == [1] * 4 and len(set().union(*asks.threads)) == 4


def test_an_error_on_a_thread_is_that_environments(fit):
    with pytest.raises(UserError, match=r"(?s)Environment 1 \(seed.*on fire"):
        fit(env=tasks.Faulty, env_kwargs={"fault": "raise"}, env_threads=2)


def test_threads_keep_the_order_and_raise_the_first_error():
    threads = Threads(3)
    assert threads.map(lambda row: row * row, [4, 0, 7, 1]) == [16, 0, 49, 1]
    with pytest.raises(KeyError, match="2"):
        threads.map({0: 0, 1: 1}.__getitem__, range(9))
    assert threads.map(str, []) == [] and threads.map(str, [5]) == ["5"]
    threads.close()
