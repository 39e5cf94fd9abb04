"""Processes that meet once a rollout collect what lockstep does, and fail as it does."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from briskrl import Callback, Trainer, UserError
from briskrl.app import signals
from briskrl.envs import vectorize
from briskrl.sampling import worker_side
from tests import tasks
from tests.helpers import Crash, KillAt, checkpoint_of, have_same_weights, timeless_rows


@pytest.fixture(autouse=True)
def worker_side_rollouts(monkeypatch):
    """Act in the workers from the first step, and list the rollouts that did."""
    monkeypatch.setattr(worker_side, "_SECONDS_IN_LOCKSTEP", 0)
    found, read = [], worker_side.WorkerSideSampler._join
    monkeypatch.setattr(
        worker_side.WorkerSideSampler, "_join", lambda *a: found.append(a[1]) or read(*a)
    )
    return found


@pytest.fixture
def one_worker(monkeypatch):
    monkeypatch.setattr(vectorize, "_workers_that_pay", lambda *_: 1)
    monkeypatch.setattr(vectorize, "usable_cores", lambda: 2)


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = torch.nn.Linear(1, 20), torch.nn.LayerNorm(20)

    def forward(self, x):
        tokens = self.norm(self.embed(x.unsqueeze(-1)))
        return ((tokens @ tokens.mT).softmax(-1) @ tokens).mean(1)


class Centring(torch.nn.Module):
    """Each environment's features depend on the others', though not at the start."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x - self.gain * x.mean(0)


STAGES = {"kind": "staged", "tasks": [1, 2, 3], "window": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"env": "Hopper-v5", "max_episode_steps": 20, "stagger_steps": 40}, 4),
        ({"env": "CartPole-v1", "num_workers": 2, "seed_episodes": False}, 4),
        ({"env": tasks.Masked, "env_kwargs": {"choices": 30}, "shared_layers": 1}, 4),
        ({"env": tasks.Level, "curriculum": STAGES | {"rehearsal": 0}}, 4),
        ({"env": tasks.Level, "curriculum": STAGES, "stagger_steps": 9}, 4),  # with rehearsal
        ({"env": tasks.Lottery, "failure_buffer": {"size": 9, "target": 0.1}}, 4),
        (
            {
                "env": tasks.Lottery,
                "failure_buffer": {"size": 9, "priority": "plr"},
                "num_workers": 3,
            },
            4,
        ),
        ({"hidden_size": 200}, 4),
        # The whole batch and a share of it list their weights in different orders.
        ({"env": "CartPole-v1", "hidden_size": 64, "num_envs": 20, "num_frames": 2560}, 4),
        ({"recurrent": "lstm", "max_episode_steps": 9, "rollout_steps": 8, "num_frames": 160}, 4),
        ({"env": "CartPole-v1", "encoder": Attending}, 4),
        ({"env": "CartPole-v1", "encoder": Centring}, 0),
    ],
)
def test_the_run_is_the_same_bit_for_bit(fit, one_worker, worker_side_rollouts, settings, expected):
    settings = {"num_envs": 5, "num_frames": 640, "log_interval": 1, **settings}
    alone, shared = fit(**settings | {"num_workers": 0}), fit(**{"num_workers": "auto"} | settings)
    assert len(worker_side_rollouts) == expected
    assert have_same_weights(alone["dir"], shared["dir"])
    assert timeless_rows(alone["dir"]) == timeless_rows(shared["dir"])


def test_tasks_that_are_mixed_later_are_drawn_as_in_lockstep(fit, worker_side_rollouts):
    class Mixing(Trainer):
        @classmethod
        def initialize_curriculum(cls):
            for weight in (0, 0, 1, 0, 1):
                yield [(1, 1), (2, weight)]

    runs = [
        fit(Mixing, env=tasks.Level, num_frames=768, log_interval=1, num_workers=n) for n in (0, 2)
    ]
    assert len(worker_side_rollouts) == 6
    assert timeless_rows(runs[0]["dir"]) == timeless_rows(runs[1]["dir"])


def test_a_callbacks_changes_reach_the_workers_and_so_do_its_threads_questions(fit):
    class Meddle(Callback):
        def on_start(self, run):
            self.pool, self.asked = ThreadPoolExecutor(1), []

        def on_update(self, run):
            run.agent.obs_normalizer.clip.mul_(0.3)
            run.agent.log_std.data = run.agent.log_std - 0.1
            if run.frames == 256:
                run.agent.actor.register_forward_hook(lambda *given: 2 * given[2])
            self.asked += [self.pool.submit(run.envs.get_attr, "g") for _ in range(50)]

        def on_end(self, run):
            assert all(each.result() == [10] * 4 for each in self.asked)

    runs = [fit(env="Pendulum-v1", num_workers=n, callbacks=[Meddle()])["dir"] for n in (0, 1)]
    assert have_same_weights(*runs)


@pytest.mark.parametrize("failing", [0, 1], ids=["here", "in the worker"])
def test_an_error_does_not_wait_for_the_other_share(fit, one_worker, failing):
    class Env(tasks.Sleepy):
        def __init__(self, rank):
            super().__init__(0.01)
            self.rank, self.total = rank, 0

        def pay(self, action):
            self.total += 1
            assert self.rank != failing or self.total < 3, "on fire"
            return super().pay(action)

    class Totals(Callback):
        def on_end(self, run):
            self.found = run.envs.get_attr("total")

    settings, totals = {"num_envs": 2, "rollout_steps": 2000, "normalize_obs": False}, Totals()
    with pytest.raises(UserError, match=rf"(?s)Environment {failing} .* frame {4 + failing}.*fire"):
        fit(env=Env, num_workers="auto", callbacks=[totals], **settings)
    assert totals.found[failing] == 3 and totals.found[1 - failing] < 2000


def test_a_continued_run_is_the_same_and_its_worker_needs_no_torch(fit, one_worker):
    class Seasons(tasks.Seasons, tasks.Whereabouts):
        pass

    class Processes(Callback):
        def on_update(self, run):
            self.has_torch = [each[1] for each in run.envs.env_method("process")]

    settings, processes = {"env": Seasons, "save_interval": 256}, Processes()
    with pytest.raises(Crash):
        fit(log_dir="a", num_workers="auto", callbacks=[processes, KillAt(384)], **settings)
    fit(log_dir="a", num_workers="auto", callbacks=[], **settings)
    assert have_same_weights("a", fit(**settings)["dir"])
    assert processes.has_torch == [True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "num_envs"), [("raise", 2), ("raise", 4), ("nan observation", 2), ("nan reward", 2)]
)
def test_a_fault_is_named_as_in_lockstep(fit, one_worker, worker_side_rollouts, fault, num_envs):
    """Of 2 environments the faulty one is the worker's, and of 4 this process's."""
    settings = {"env": tasks.Faulty, "env_kwargs": {"fault": fault}, "num_envs": num_envs}
    messages = set()
    for num_workers in (0, "auto"):
        with pytest.raises(UserError, match=r"Environment 1 \(seed \d+, frame \d+\)") as caught:
            fit(num_workers=num_workers, normalize_obs=False, **settings)
        messages.add(str(caught.value))
    assert len(messages) == 1 and len(worker_side_rollouts) == 4


def test_a_workers_death_names_its_frame(fit):
    settings = {"env": tasks.Faulty, "env_kwargs": {"fault": "crash"}, "normalize_obs": False}
    with pytest.raises(UserError, match=r"0 to 3 \(frame 396\): .* killed by SIGKILL"):
        fit(num_workers=1, log_dir="a", save_interval=128, **settings)
    assert checkpoint_of("a")["frames"] == 384


def test_a_signal_within_a_long_rollout_lets_a_worker_close_its_environments(fit, monkeypatch):
    class Long(tasks.Sleepy):
        def pay(self, action):
            if not Path("signalled").exists():
                Path("signalled").touch()
                os.kill(os.getppid(), signal.SIGTERM)
            return super().pay(action)

        def close(self):
            Path("closed").touch()

    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0.05)
    settings = {"env_kwargs": {"seconds": 0.01}, "rollout_steps": 1000, "normalize_obs": False}
    with pytest.raises(KeyboardInterrupt):
        fit(env=Long, num_workers=1, **settings)
    assert Path("closed").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "this process and 1 worker;"),
        ({"num_frames": 10**6}, "this process;"),
        ({"rollout_steps": 8}, "this process;"),
        ({"recurrent": "gru"}, "this process and 1 worker;"),
        ({"backend": "torch"}, "this process;"),
    ],
)
def test_auto_shares_quick_environments_only_if_workers_can_act_for_long(
    fit, monkeypatch, capsys, settings, expected
):
    class Stop(Callback):
        def on_start(self, run):
            run.stop()

    monkeypatch.setattr(vectorize.Pool, "pace", lambda _: vectorize.Pace(15e-6, 15e-6))
    monkeypatch.setattr(vectorize, "usable_cores", lambda: 2)
    settings = {"num_frames": 10**7, "rollout_steps": 128, **settings}
    fit(num_workers="auto", callbacks=[Stop()], **settings)
    assert f"in {expected}" in capsys.readouterr().err
