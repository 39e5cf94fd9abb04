import os
import subprocess
import threading

import psutil
import pytest

from briskrl import Callback, UserError
from briskrl.cores import cgroup_quotas, usable_cores
from briskrl.envs import vectorize, worker
from tests import tasks
from tests.helpers import Watch, arguments, have_same_weights, start_forked, timeless_rows, wait_for

needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="one core")


class Processes(Callback):
    def on_start(self, run):
        self.found = run.envs.env_method("process")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "backend"),
    [("CartPole-v1", "fused"), ("Hopper-v5", "fused"), ("Hopper-v5", "torch"), ("Taxi", "fused")],
)
def test_the_number_of_workers_never_changes_the_result(fit, backend, env, monkeypatch):
    settings = {"env": env, "backend": backend, "num_envs": 5, "eval_interval": 10**6}
    settings |= {"eval_episodes": 3, "eval_steps": 50, "max_episode_steps": 30, "stagger_steps": 30}
    alone = fit(**settings)
    monkeypatch.setattr(vectorize, "_workers_that_pay", lambda *_: 1)
    for num_workers in (3, "auto"):
        shared = fit(num_workers=num_workers, **settings)
        assert have_same_weights(alone["dir"], shared["dir"])
        assert timeless_rows(alone["dir"]) == timeless_rows(shared["dir"])


def test_workers_step_several_environments_each_without_torch(fit, monkeypatch):
    monkeypatch.setattr(worker, "subprocess", subprocess)  # new processes, and not forked ones
    processes = Processes()
    fit(env=tasks.Whereabouts, num_workers=2, pin_workers=True, callbacks=[processes])
    ids, has_torch, cores = zip(*processes.found, strict=True)
    assert ids[0] == ids[1] != ids[2] == ids[3] != os.getpid()
    assert not any(has_torch)
    assert all(len(each) == 1 and each <= os.sched_getaffinity(0) for each in cores)
    assert not any(map(psutil.pid_exists, ids))


@pytest.mark.slow
@needs_two_cores
def test_auto_shares_slow_environments_with_this_process(fit, capsys):
    fit(
        env=lambda: tasks.Sleepy(0.02),
        num_envs=2,
        num_frames=110,
        num_workers="auto",
        normalize_obs=False,
    )
    assert "in this process and 1 worker" in capsys.readouterr().err


@pytest.mark.parametrize("why", ["cheap", "global generator", "cannot be pickled"])
def test_auto_keeps_environments_here(fit, capsys, why):
    lock = threading.Lock() if why == "cannot be pickled" else None

    class Slow(tasks.Sleepy):
        observe = tasks.GlobalNoise.observe if why == "global generator" else tasks.Sleepy.observe

    class Stop(Callback):
        def on_start(self, run):
            run.stop()

    def make():
        assert lock is None or not lock.locked()
        return tasks.Task() if why == "cheap" else Slow(0.002)

    fit(env=make, num_workers="auto", num_frames=10**4, normalize_obs=False, callbacks=[Stop()])
    assert "in this process;" in capsys.readouterr().err


def test_a_factory_that_cannot_reach_a_worker_is_explained(fit):
    lock = threading.Lock()
    with pytest.raises(UserError, match="cannot be sent to a worker"):
        fit(env=lambda: lock and tasks.Task(), num_workers=2)


def test_staggered_episodes_end_at_different_steps(fit, num_workers):
    class Ends(Watch):
        def on_rollout(self, run, rollouts):
            self.ends = rollouts.truncated.nonzero().tolist()

    ends = Ends()
    settings = {"env_kwargs": {"length": 16}, "stagger_steps": 16, "num_frames": 1}
    fit(env=tasks.Task, num_workers=num_workers, callbacks=[ends], **settings)
    assert ends.ends == [[4 * n + 3, (n + 1) % 4] for n in range(8)]
    assert [episode.length for episode in ends.episodes] == [16] * 5


def test_workers_end_with_a_killed_parent_and_leave_no_shared_memory(tmp_path):
    before = set(os.listdir("/dev/shm"))
    settings = arguments(env="tests.tasks:Faulty", num_workers=2, num_frames=None)
    parent = start_forked(*settings, "env_kwargs.fault=hang", "env_kwargs.marker=hung")
    try:
        wait_for((tmp_path / "hung").exists)
        workers = psutil.Process(parent.pid).children()
    finally:
        parent.kill()
        parent.wait()
    assert len(workers) == 2
    wait_for(
        lambda: not any(each.is_running() and each.status() != "zombie" for each in workers), 20
    )
    others = ("sem.", "__KMP")  # multiprocessing's, and those of conda's OpenMP
    assert not [
        each for each in set(os.listdir("/dev/shm")) - before if not each.startswith(others)
    ]


def test_the_affinity_limits_threads_and_workers(fit, capsys):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        fit(hidden_size=512, minibatch_size=128, num_workers="auto", num_frames=1)
    finally:
        os.sched_setaffinity(0, allowed)
    assert "1 thread." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, [2]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, [3]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_are_read_from_both_cgroup_versions(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quotas(tmp_path) == expected
