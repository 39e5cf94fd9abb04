"""The two defaults that depend on the algorithm: the rate's decay, and the first deviation."""

import math

import pytest
import torch
from gymnasium import spaces

from briskrl import Callback, Trainer
from briskrl.app.critic_warmup import CriticWarmup
from briskrl.app.schedules import Schedules
from briskrl.learner import Learner
from tests import tasks
from tests.helpers import Watch, rows

EVERY_UPDATE = {"log_interval": 128, "learning_rate": 1e-3}


def rates(folder):
    return [row["schedule/learning_rate"] for row in rows(folder)]


def test_the_rate_halves_in_250_updates_and_stops_at_a_fifth():
    class Still(Learner):
        def update(self, rollouts):
            return {}

    agent = torch.nn.Linear(1, 1)
    learner = Still(agent, torch.optim.SGD(agent.parameters(), lr=1), rollouts=None)
    schedules = Schedules(
        learner, CriticWarmup([], 0), None, "auto", "constant", "constant", 0.01, auto_decays=True
    )
    seen = [schedules.before_round(frames=7 * n)["schedule/learning_rate"] for n in range(2000)]
    assert [seen[n] for n in (0, 250, 750, 1000, 1999)] == pytest.approx([1, 0.5, 0.25, 0.2, 0.2])


def test_the_decay_goes_on_when_a_run_is_extended(fit):
    folder = fit(num_frames=256, **EVERY_UPDATE)["dir"]
    fit(log_dir=folder, num_frames=512, **EVERY_UPDATE)
    assert rates(folder) == pytest.approx([1e-3 / (1 + n / 250) for n in range(4)])


def test_another_algorithm_keeps_its_rate(fit):
    assert set(rates(fit(algorithm="a2c", **EVERY_UPDATE)["dir"])) == {1e-3}


class SetsTheRate(Callback):
    def on_update(self, run):
        if run.frames == 256:
            run.optimizer.param_groups[0]["lr"] = 5e-4


class Steers(Callback):
    def on_update(self, run):
        if run.frames == 256:
            (run.log_dir / "steer.yaml").write_text("learning_rate: 5e-4")


@pytest.mark.slow
@pytest.mark.parametrize("callback", [SetsTheRate, Steers])
@pytest.mark.parametrize("stop", [256, 384])
def test_a_rate_that_the_user_sets_stays_as_it_is_set(fit, callback, stop):
    folder = fit(num_frames=stop, callbacks=[callback()], **EVERY_UPDATE)["dir"]
    fit(log_dir=folder, num_frames=640, callbacks=[callback()], **EVERY_UPDATE)
    assert rates(folder)[2:] == [5e-4] * 3


def test_steering_to_the_configured_rate_ends_the_decay(fit):
    folder = fit(num_frames=512, callbacks=[Steers()], log_interval=128, learning_rate=5e-4)["dir"]
    assert rates(folder) == pytest.approx([5e-4, 5e-4 / 1.004, 5e-4, 5e-4])


@pytest.mark.parametrize("callbacks", [[], [SetsTheRate()]])
def test_a_chosen_schedule_says_when_it_overwrites_a_rate(fit, capsys, callbacks):
    fit(callbacks=callbacks, schedule={"learning_rate": "linear"}, **EVERY_UPDATE)
    assert capsys.readouterr().err.count("overwrites it") == len(callbacks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actions", "settings", "deviation"),
    [
        (1, {}, 1),
        (2, {}, 2**-0.5),
        (4, {}, 2**-0.5),
        (5, {}, 5**-0.5),
        (20, {}, math.exp(-1)),
        (4, {"log_std_init": 0}, 1),
        (4, {"algorithm": "a2c"}, 1),
    ],
)
def test_the_first_deviation_falls_with_the_number_of_actions(fit, actions, settings, deviation):
    watch = Watch()
    fit(
        env=lambda: tasks.Strict(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (actions,))),
        learning_rate=0,
        num_frames=1,
        callbacks=[watch],
        **settings,
    )
    assert watch.run.agent.log_std.exp().tolist() == pytest.approx([deviation] * actions)


def test_a_hook_gets_the_deviation_as_a_number(fit):
    given = []

    class Own(Trainer):
        @classmethod
        def build_agent(cls, log_std_init):
            given.append(log_std_init)
            return super().build_agent()

    box = spaces.Box(-1, 1, (4,))
    fit(Own, env=lambda: tasks.Strict(box, box), num_frames=1)
    assert given == [pytest.approx(math.log(2**-0.5))]
