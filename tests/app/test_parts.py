"""The application's small parts, each built alone."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from briskrl import Learner, UserError
from briskrl.agents import Agent
from briskrl.app.checkpointing import Checkpointer
from briskrl.app.compatibility import Capability, Need, needs_of, refuse_incompatible
from briskrl.app.critic_warmup import CriticWarmup
from briskrl.app.job import Job, Process
from briskrl.app.metrics import Metrics, Reports, mean_over_ranks
from briskrl.app.progress import Progress
from briskrl.app.routing import Router
from briskrl.app.schedules import Schedules
from briskrl.app.schema import Schema
from briskrl.app.signals import Signals
from briskrl.app.snapshots import Snapshots
from briskrl.backends.checks import Checks
from briskrl.distributed import ProcessGroup
from briskrl.episodes import Episode
from briskrl.policies import Policies
from briskrl.reporting.aggregators import InfosAggregator
from briskrl.spaces.layout import Layout
from briskrl.storage.checkpoints import read_checkpoint
from briskrl.storage.folder import CHECKPOINT, RunFolder
from tests import tasks

validate = Schema(object).validate


def alone(agent):
    policies = Policies(envs=None)
    policies.agents[""] = agent
    return policies


@pytest.fixture
def agent():
    return Agent(Layout(tasks.Task.observation_space, tasks.Task.action_space))


@pytest.fixture
def job(tmp_path):
    progress, process = (
        Progress(1000, "score", None),
        Process(ProcessGroup(), Signals(), ExitStack()),
    )
    with closing(RunFolder(tmp_path / "run", keep_checkpoints=2)) as folder:
        yield Job(
            Router(Schema(object), validate({})),
            {},
            folder,
            folder.path,
            process,
            progress,
            Reports(progress, {}),
            {},
            Checks(),
        )


def test_intervals_are_due_once_for_each_multiple_passed():
    progress, due = Progress(1000, "score", None), []
    while not progress.finished:
        progress.begin_round()
        progress.frames += 128
        due += [progress.frames] if progress.is_due(300) else []
    assert (due, progress.frames) == ([384, 640, 1024], 1024)


@pytest.mark.parametrize(("metric", "sign"), [("score", 1), ("-score", -1)])
def test_the_best_value_is_tracked_and_the_target_stops_the_run(metric, sign):
    progress = Progress(None, metric, stop_at=sign * 5)
    found = [progress.track_best({"score": sign * each}) for each in (2, 1, 2, np.nan, 4)]
    assert found == [True, False, True, False, True] and not progress.finished
    assert not progress.track_best({"other": 9})
    assert progress.track_best({"score": sign * 5}) and progress.finished


def test_replays_are_reported_apart_and_a_report_starts_anew():
    metrics = Metrics(InfosAggregator())
    metrics.add_episodes(
        [Episode(0, 1, 5, None, {"x": 2}), Episode(0, 9, 5, None, {"x": 4}, replayed=True)]
    )
    metrics.current = {"level": 3}
    expected = {"train/return": 1, "train/info/x": 2, "replay/return": 9, "level": 3}
    assert expected.items() <= metrics.pop(frames=0).items()
    assert metrics.pop(frames=0) == {"level": 3}


def test_a_mean_over_ranks_counts_those_that_have_the_key():
    assert mean_over_ranks([{"a": 1, "b": 5}, {"a": 3}]) == {"a": 2, "b": 5}


def test_a_schedule_keeps_the_proportions_of_the_rates(agent):
    class Still(Learner):
        def update(self, rollouts):
            return {}

    groups = [{"params": agent.actor.parameters()}, {"params": agent.critic.parameters(), "lr": 4}]
    learner = Still(agent, torch.optim.SGD(groups, lr=1), rollouts=None)
    schedules = Schedules(
        learner, CriticWarmup([], 0), 100, "linear", "constant", "constant", schedule_kl_target=0.01
    )
    assert schedules.before_round(frames=25) == {"schedule/learning_rate": 0.75}
    assert [group["lr"] for group in learner.optimizer.param_groups] == [0.75, 3]


def test_only_a_need_that_meets_a_shortfall_is_refused():
    needs = needs_of(validate({"sampler": "async", "stagger_steps": 9}), False, None, ranks=1)
    assert Need("stagger_steps", Capability.STAGGERING) in needs
    refuse_incompatible(needs, {Capability.TWO_HALVES: "is odd."})
    with pytest.raises(UserError, match=r"^sampler=async has no workers\.$"):
        refuse_incompatible(needs, {Capability.WORKERS: "has no workers."})
    assert needs_of(validate({}), False, None, ranks=1) == []


class Chunks:
    """As a replay buffer would be: full chunks that never change, and one that is being filled."""

    def __init__(self):
        self.full, self.open = np.arange(1000.0), np.zeros(3)
        self.full.flags.writeable = False

    def state_dict(self):
        return {"full": self.full, "open": self.open, "view": np.broadcast_to(self.open, (2, 3))}


def test_a_roll_back_saves_the_snapshot_which_copies_only_what_can_change(job, agent):
    chunks = Chunks()
    checkpointer = Checkpointer(job, alone(agent), {"chunks": chunks})
    job.progress.begin_round()
    job.progress.frames += 128
    Snapshots(job, checkpointer).take()
    job.progress.begin_round()
    job.progress.frames += 128
    chunks.open += 1
    checkpointer.roll_back(checkpointer.snapshot)
    assert job.progress.frames == 128
    held = checkpointer.state_dict()["chunks"]["full"]["data"].numpy()
    assert np.shares_memory(held, chunks.full)
    checkpointer.save(job.folder.path / CHECKPOINT)
    saved = read_checkpoint(job.folder.path / CHECKPOINT)["chunks"]
    assert np.array_equal(saved["full"], chunks.full)
    assert not saved["open"].any() and not saved["view"].any()


@pytest.mark.parametrize("drift", [0, 1])
def test_ranks_whose_agents_have_drifted_apart_are_named_once(job, agent, capsys, drift):
    class Pair(ProcessGroup):
        size = 2

        def gather(self, value):
            name = "obs_normalizer.mean"
            return [value, value | {name: value[name] + drift} if name in value else value]

    job = replace(job, process=replace(job.process, group=Pair()))
    checkpointer = Checkpointer(job, alone(agent), {})
    for _ in range(2):
        checkpointer.save(job.folder.path / CHECKPOINT)
    assert capsys.readouterr().err.count("differ in the agent's obs_normalizer.mean") == drift


def test_a_costly_snapshot_is_taken_less_often(job, agent, monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def state_dict(self):
            self.now += 1
            return {}

    clock = Clock()
    monkeypatch.setattr("briskrl.app.snapshots.time", clock)
    snapshots = Snapshots(job, Checkpointer(job, alone(agent), {"slow": clock}))
    snapshots.take()
    clock.now = 94
    assert not snapshots.is_due
    clock.now = 101
    assert snapshots.is_due
