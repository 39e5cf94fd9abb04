"""`cluster=`, with real Dask workers on loopback."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from distributed import Client, LocalCluster, Security

from briskrl import Callback, UserError, train
from briskrl.cluster import connection
from briskrl.envs import loaded_code
from briskrl.settings import resume_command
from tests.envs.flaky import Flaky, Waiting, Wide, arm
from tests.forks import PYTHONPATH
from tests.helpers import checkpoint_of, have_same_weights, summary_of, timeless_rows, wait_for

pytestmark = pytest.mark.slow
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


class Cluster:
    """A scheduler here, and workers that a test can kill, freeze and add."""

    def __init__(self):
        self.local = LocalCluster(n_workers=0, silence_logs=50, **LOOPBACK)
        self.address, self.workers = self.local.scheduler_address, []

    def add(self, folder=None):
        name = f"host{len(self.workers)}"
        words = ["-m", "distributed.cli.dask_worker", self.address, "--no-nanny", "--no-dashboard"]
        words += ["--nthreads=1", "--host=127.0.0.1", f"--name={name}"]
        path = os.pathsep.join(filter(None, [folder, PYTHONPATH]))
        self.workers.append(
            subprocess.Popen(
                [sys.executable, "-P", *words],
                env=os.environ | {"PYTHONPATH": path},
                stderr=subprocess.DEVNULL,
                cwd="/",
            )
        )
        wait_for(lambda: name in self.local.scheduler.aliases)

    def close(self):
        for each in self.workers:
            each.kill()
            each.wait()
        self.local.close()


@pytest.fixture
def own_cluster():
    yield (cluster := Cluster())
    cluster.close()


@pytest.fixture(scope="module")
def address():
    cluster = Cluster()
    cluster.add()
    cluster.add()
    yield cluster.address
    cluster.close()


def without_restarts(folder):
    return [{k: x for k, x in row.items() if k != "env/restarts"} for row in timeless_rows(folder)]


CURRICULUM = {"kind": "adaptive", "tasks": [{"env_kwargs": {"sutton_barto_reward": True}}, {}]}
SAME_BITS = {
    "worker-side": {
        "recurrent": True,
        "stagger_steps": 20,
        "eval_interval": 256,
        "eval_episodes": 2,
    },
    "central": {
        "env": Wide,
        "step_infos": ["cost"],
        "encoder": "mlp",
        "backend": "torch",
        "num_frames": 128,
    },
    "curriculum": {"curriculum": CURRICULUM, "success_return": 20, "num_frames": 256},
    "game": {"env": "openspiel:tic_tac_toe", "num_frames": 128, "normalize_obs": False},
}


@pytest.mark.parametrize("settings", SAME_BITS.values(), ids=SAME_BITS)
def test_a_run_has_the_bits_of_one_machine(fit, address, settings):
    there, here = fit(**settings, cluster=address, num_workers="auto"), fit(**settings)
    assert have_same_weights(there["dir"], here["dir"])
    assert without_restarts(there["dir"]) == timeless_rows(here["dir"])


def test_the_command_that_continues_a_run_names_its_cluster(tmp_path):
    resume_command.mark_saved(error := ValueError(), tmp_path)
    with pytest.raises(ValueError), resume_command.continuable(["cluster=tls://a:1", "seed=3"]):
        raise error
    assert error.__notes__[0].endswith(f"log_dir={tmp_path} cluster=tls://a:1")


def test_an_off_policy_checkpoint_moves_between_the_two(address):
    settings = {"algorithm": "dqn", "num_envs": 2, "replay_buffer": {"start": 50}, "hidden_size": 8}
    settings |= {"eval_interval": None, "use_wandb": False, "html_report": False, "num_threads": 1}
    for frames, cluster in ((200, None), (400, address), (600, None)):
        train(**settings, num_frames=frames, cluster=cluster, log_dir="moved")
    train(**settings, num_frames=600, log_dir="here")
    assert have_same_weights("moved", "here")


@pytest.mark.parametrize("inference", ["workers", "central"])
def test_the_asynchronous_sampler_learns_there(fit, address, inference):
    settings = {"sampler": "async", "actors": {"inference": inference}, "learning_rate": 1e-2}
    own = {"env": "tests.tasks:NameIt", "num_frames": 2048, "num_workers": 2, "rollout_steps": 16}
    assert fit(**settings, **own, cluster=address)["train/return"] > 0.9


def test_an_environment_that_fails_there_is_restarted_as_here(fit, address, tmp_path):
    settings = {"env": Flaky, "env_kwargs": {"folder": str(tmp_path)}, "normalize_obs": False}
    clean = fit(**settings)
    arm(tmp_path, "crash")
    run = fit(**settings, cluster=address, num_workers=2, worker_restarts=1)
    assert run["env/restarts"] == 1 and have_same_weights(run["dir"], clean["dir"])
    arm(tmp_path, "hang")
    with pytest.raises(UserError, match="hangs"):
        fit(**settings, cluster=address, num_workers=2, env_timeout=3)


def test_workers_may_be_killed_frozen_and_added_and_no_bit_changes(
    fit, own_cluster, capsys, monkeypatch
):
    monkeypatch.setattr("briskrl.app.snapshots._ADVANCE_SECONDS", 60)  # however busy the machine
    cluster, hosts = own_cluster, []
    cluster.add()
    cluster.add()

    def add_once_saved():
        wait_for(Path("a/checkpoint.pt").exists)
        hosts.append(checkpoint_of("a")["frames"])
        cluster.add()

    class Upsets(Callback):
        def on_update(self, run):
            hosts.append({each.process.name.split()[3] for each in run.envs.workers})
            if run.frames == 128:
                cluster.workers[0].kill()
            elif run.frames == 256:
                cluster.workers[1].send_signal(signal.SIGSTOP)
                threading.Thread(target=add_once_saved).start()
            elif run.frames == 384:
                cluster.workers[1].send_signal(signal.SIGCONT)
                wait_for(lambda: len(run.envs.crew._hosts._cluster.usable()) == 2)

    settings = {"env": Waiting, "normalize_obs": False}
    own = {"cluster": cluster.address, "num_workers": "auto", "env_timeout": 3, "log_dir": "a"}
    run = fit(**settings, **own, callbacks=[Upsets()])
    assert have_same_weights("a", fit(**settings)["dir"]) and run["env/restarts"] >= 3
    assert hosts == [{"host0", "host1"}, {"host1"}, 256, {"host2"}, {"host1", "host2"}]
    said = capsys.readouterr().err
    assert "has not answered for 3 seconds" in said and "Waiting for one" in said


def test_a_worker_with_other_code_is_refused_by_name(fit, own_cluster, monkeypatch):
    for place, length in (("here", 5), ("there", 6)):
        Path(place).mkdir()
        source = f"import gymnasium\ndef make(): return gymnasium.make('CartPole-v1', {length})\n"
        Path(place, "edited_env.py").write_text(source)
    monkeypatch.syspath_prepend("here")
    own_cluster.add(os.path.abspath("there"))
    settings = {"env": "edited_env:make", "cluster": own_cluster.address, "num_workers": 1}
    with pytest.raises(UserError, match=r"worker host0 .* is refused: it has another edited_env"):
        fit(**settings)
    ours = loaded_code.installation() | {"numpy": "1.0"}
    monkeypatch.setattr(loaded_code, "installation", lambda: ours)
    with pytest.raises(UserError, match=r"host0 .* another numpy \(.* there, 1.0 here"):
        fit(**settings)


def test_a_cluster_that_we_start_has_tls_and_no_torch_and_leaves_no_key(fit):
    class Looks(Callback):
        def on_start(self, run):
            ((parent, has_torch),) = run.envs.env_method("whereabouts", indices=0)
            libraries = [each.path for each in psutil.Process(parent).memory_maps()]
            assert not has_torch and not any("libtorch" in each for each in libraries)
            assert os.getpgid(parent) != os.getpgid(0)  # or Ctrl-C would end the worker
            address = run.envs.crew._hosts._cluster.client.scheduler.address
            assert address.startswith("tls://127.0.0.1:")
            with pytest.raises(OSError):
                Client(address, security=Security.temporary(), timeout=1)

    cluster = {"_target_": "distributed.LocalCluster", "n_workers": 1}
    run = fit(env=Waiting, cluster=cluster, num_workers="auto", num_frames=1, callbacks=[Looks()])
    assert summary_of(run["dir"])["status"] == "finished"
    for file in run["dir"].iterdir():
        assert b"-----BEGIN" not in file.read_bytes() and b"LocalCluster" not in file.read_bytes()


def test_a_client_or_a_schedulers_file_serves_too(fit, address):
    settings = {"num_workers": 1, "num_frames": 1, "normalize_obs": False}
    with Client(address, set_as_default=False) as client:
        client.write_scheduler_file("scheduler.json")
        assert fit(cluster=client, **settings)["frames"] == 128 and client.status == "running"
    assert fit(cluster="scheduler.json", **settings)["frames"] == 128


@pytest.mark.parametrize(
    ("cluster", "cause"),
    [
        ("tcp://scheduler.invalid:8786", "needs TLS"),
        ("192.0.2.1:8786", "needs TLS"),
        ({"_target_": "distributed.LocalCluster", "security": False}, "always uses TLS"),
        ({"_target_": "distributed.LocalCluster", "protocol": "tcp://"}, "always uses TLS"),
        ({"_target_": "distributed.LocalCluster", "processes": False}, "needs processes"),
        ("scheduler.json", "neither a file nor an address"),
    ],
)
def test_what_is_not_safe_is_refused_before_any_connection(fit, monkeypatch, cluster, cause):
    def never(*_, **__):
        raise AssertionError("it would have connected")

    monkeypatch.setattr(Client, "__init__", never)
    monkeypatch.setattr(connection, "instantiate", never)
    with pytest.raises(UserError, match=cause):
        fit(cluster=cluster, num_workers="auto")
