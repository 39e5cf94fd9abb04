"""A part that has no `state_dict` is saved all the same."""

import copy
import enum
import random
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from briskrl import Callback, Trainer, ppo_loss
from briskrl.ppo import PPOLearner
from tests import tasks
from tests.helpers import checkpoint_of, have_same_weights, timeless_rows


def nudge(run, amount):
    run.agent.actor[0].bias.data.add_(0.01 * float(amount))


class Scheduled(Callback):
    def on_start(self, run):
        warm = lr_scheduler.LinearLR(run.optimizer, 0.1, total_iters=3)
        cosine = lr_scheduler.CosineAnnealingLR(run.optimizer, 8)
        self.scheduler = lr_scheduler.ChainedScheduler([warm, cosine])

    def on_update(self, run):
        self.scheduler.step()


@dataclass
class Mean:
    total: float = 0.0
    recent: deque = field(default_factory=lambda: deque(maxlen=3))


class Data(Callback):
    def __init__(self):
        self.counts, self.seen, self.mean = np.zeros(2), Counter(), Mean()
        self.first = self.second = np.zeros(1)
        self.space, self.visits = SimpleNamespace(steps=0), defaultdict(lambda: 1)

    def on_start(self, run):
        self.updates, self.rate = 0, run.optimizer.param_groups[0]["lr"]

    def on_update(self, run):
        self.updates += 1
        self.counts += 1
        self.seen[run.frames % 3, "key"] += 1
        self.mean.total += 0.5
        self.mean.recent.append(run.frames / 1000)
        self.first, self.second = self.first + 1, self.second + 2
        self.visits[run.frames % 5] += 1
        self.space.steps += sum(self.visits.values())
        self.late = getattr(self, "late", 0) + 1
        run.optimizer.param_groups[0]["lr"] = self.rate / self.updates
        parts = self.counts[0], max(self.seen.values()), self.mean.total, sum(self.mean.recent)
        nudge(run, sum(parts) + self.first[0] + self.second[0] + self.space.steps + self.late)


class Phase(enum.Enum):
    EARLY, LATE = 1, 5


class Compact(Callback):
    __slots__ = ("count", "late", "phase")

    def __init__(self):
        self.count, self.phase = 0, Phase.EARLY

    def on_update(self, run):
        self.count += 1
        self.late = getattr(self, "late", 0) + 1
        if run.frames == 128:
            self.phase = Phase.LATE
        nudge(run, self.count + self.late + self.phase.value)


class Generators(Callback):
    def __init__(self):
        self.all = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
        self.own = torch.Generator().manual_seed(4)

    def on_update(self, run):
        if run.frames == 128:
            self.late = np.random.default_rng(5)
        draws = [each.random() for each in (*self.all, self.late)]
        nudge(run, sum(draws) + torch.rand((), generator=self.own))


class Helper(Callback):
    def on_start(self, run):
        self.network = nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.network.parameters(), 0.1)

    def on_update(self, run):
        self.optimizer.zero_grad()
        self.network(torch.ones(1)).square().backward()
        self.optimizer.step()
        nudge(run, self.network.bias.detach())


class Anchor(Callback):
    teacher = None

    def on_start(self, run):
        self.first = {name: each.detach().clone() for name, each in run.agent.named_parameters()}

    def on_update(self, run):
        if run.frames == 256:
            self.teacher = copy.deepcopy(run.agent.actor)
        nudge(run, self.first["critic.0.weight"].sum())
        if self.teacher:
            nudge(run, self.teacher[0].weight.detach().sum())


class Knobs(Callback):
    def on_update(self, run):
        if run.frames == 256:
            run.learner.set_hyperparameter("entropy_coef", 0.5)
            run.ppo.gamma = 0.5
            run.agent.critic[0].requires_grad_(False)


class NewHead(Callback):
    def on_update(self, run):
        if run.frames == 128:
            run.agent.critic[-1] = nn.Linear(64, 1)
            run.optimizer.add_param_group({"params": run.agent.critic[-1].parameters(), "lr": 0.01})


class NewLayer(Callback):
    def on_start(self, run):
        run.agent.actor[1] = nn.PReLU()
        run.optimizer.add_param_group({"params": run.agent.actor[1].parameters(), "lr": 0.01})


def assert_resumes_exactly(fit, capsys, make):
    """`make` gives the trainer and settings anew, as another process would have them."""

    def run(**settings):
        trainer, own = make()
        return fit(trainer, log_interval=128, **own, **settings)["dir"]

    for frames in (256, 384, 640):
        run(log_dir="a", num_frames=frames)
    said, whole = capsys.readouterr().err, run(num_frames=640)
    assert have_same_weights("a", whole) and timeless_rows("a") == timeless_rows(whole)
    assert "a resume" not in said and "not the one that was saved" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [Scheduled, Data, Compact, Generators, Helper, Anchor, Knobs, NewHead, NewLayer]
)
def test_a_callback_resumes_to_the_same_bits(fit, capsys, backend, kind):
    settings = {"backend": backend}
    assert_resumes_exactly(fit, capsys, lambda: (Trainer, settings | {"callbacks": [kind()]}))


def with_closure():
    mean, state = torch.zeros(()), {"weight": 1.0}
    multiplier = nn.Parameter(torch.zeros(()))

    def loss(agent, batch, settings):
        value, statistics = ppo_loss(agent, batch, settings)
        mean.lerp_(value.detach(), 0.5)
        return value * (state["weight"] + mean + multiplier), statistics

    class Own(Trainer):
        @classmethod
        def build_ppo(cls):
            return super().build_ppo(loss=loss)

    class Anneal(Callback):
        def on_update(self, run):
            state["weight"] *= 0.5
            if run.frames == 128:
                run.optimizer.add_param_group({"params": [multiplier]})

    return Own, {"callbacks": [Anneal()], "backend": "torch"}


def with_learner():
    class Counting(PPOLearner):
        def update(self, rollouts):
            self._seen = [*getattr(self, "_seen", []), rollouts.actions.mean().item()]
            rollouts.rewards += sum(self._seen)
            return super().update(rollouts)

    class Own(Trainer):
        @classmethod
        def build_learner(cls):
            learner = super().build_learner()
            learner.__class__ = Counting
            return learner

    return Own, {}


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 8), 0

    def forward(self, inputs):
        self.calls += self.training
        return self.layer(inputs) * min(1, (1 + self.calls) / 50)


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)

    def forward(self, inputs):
        return self.layer(inputs.repeat(1, 2).view(-1, 2, 2, 2)).flatten(1)


def with_aggregator():
    class Tally:
        total = 0

        def update(self, episodes):
            self.total += len(episodes)

        def pop(self, prefix):
            return {f"{prefix}total": self.total}

    class Own(Trainer):
        @classmethod
        def build_infos_aggregator(cls):
            return Tally()

    return Own, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        with_closure,
        with_learner,
        with_aggregator,
        lambda: (Trainer, {"encoder": Warming, "backend": "torch"}),
        lambda: (Trainer, {"encoder": ChannelsLast, "backend": "torch"}),
        lambda: (Trainer, {"wrappers": ["gymnasium.wrappers.NormalizeReward"]}),
        lambda: (Trainer, {"wrappers": ["gymnasium.wrappers.NormalizeObservation"]}),
    ],
    ids=["loss", "learner", "aggregator", "encoder", "channels_last", "rewards", "observations"],
)
def test_every_other_part_resumes_to_the_same_bits(fit, capsys, make):
    assert_resumes_exactly(fit, capsys, make)


def test_arguments_and_credentials_are_not_saved(fit, monkeypatch):
    monkeypatch.setenv("CHAT_TOKEN", "from-the-environment")

    class Posts(Callback):
        def __init__(self, token):
            self.token, self.table = token, np.ones(10**6)
            self.session = {"token": token, "posts": 0}

        def on_start(self, run):
            self.headers = {"Authorization": f"Bearer {self.token}"}

        def on_update(self, run):
            self.session["posts"] += 1
            self.last = f"/post/{run.frames}?token=from-the-environment"

    folder = fit(callbacks=[Posts("an-argument")])["dir"]
    assert checkpoint_of(folder)["attributes"].keys() >= {("callback Posts.0", "session", "posts")}
    content = (folder / "checkpoint.pt").read_bytes()
    assert b"an-argument" not in content and b"from-the-environment" not in content
    assert len(content) < 10**6


def test_a_clock_that_on_start_reads_belongs_to_its_own_process(fit):
    class Timed(Callback):
        def on_start(self, run):
            self.started, self.first_frame = time.time(), run.frames

    fit(log_dir="a", callbacks=[Timed()])
    before, timed = time.time(), Timed()
    fit(log_dir="a", callbacks=[timed], num_frames=1024)
    assert timed.started >= before and timed.first_frame == 512


def test_what_cannot_be_saved_is_named_once_and_files_are_not(fit, capsys):
    log = []

    class Keeps(Callback):
        def __init__(self):
            self.numbers, self.means = iter(range(99)), []

        def on_start(self, run):
            self.file = Path("log.txt").open("w")  # noqa: SIM115

        def on_update(self, run):
            self.means.append(Mean(next(self.numbers)))
            log.append(run.frames)

        def on_end(self, run):
            self.file.close()

    fit(env=tasks.Task, callbacks=[Keeps()], save_interval=128)
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "would lose" in each]
    assert all(name in line for name in ("Keeps.numbers", "Keeps.means", "Keeps.on_update().log"))
    assert "file" not in line


GAME = {"env": "openspiel:tic_tac_toe", "rollout_steps": 16, "eval_episodes": 2}


@pytest.mark.slow
def test_a_saved_opponent_stays_the_one_that_the_run_began_with(fit):
    opponent = fit(**GAME, num_frames=128)["dir"]
    against = GAME | {"self_play": {"opponent": str(opponent)}, "eval_interval": 256}
    whole = fit(**against, num_frames=768)["dir"]
    fit(**against, log_dir="a", num_frames=256)
    fit(**GAME, log_dir=opponent, num_frames=1024)
    fit(**against, log_dir="a", num_frames=512)
    opponent.rename("elsewhere")
    fit(**against, log_dir="a", num_frames=768)
    assert have_same_weights("a", whole)
    assert timeless_rows("a")[-1]["eval/return"] == timeless_rows(whole)[-1]["eval/return"]


@pytest.mark.slow
def test_an_opponent_that_is_a_function_keeps_its_generator(fit, capsys):
    def make():
        generator = np.random.default_rng(0)

        def play(observation, action_mask):
            return generator.choice(np.flatnonzero(action_mask))

        return Trainer, GAME | {"self_play": {"opponent": play}, "rollout_steps": 32}

    assert_resumes_exactly(fit, capsys, make)
