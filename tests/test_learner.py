"""A learner of the user's own gets all that the loop offers, or is told what it lacks."""

from functools import cached_property

import numpy as np
import pytest
import torch

from briskrl import Learner, Trainer, UserError, load_policy
from briskrl.backends.torch_actor import TorchActor
from briskrl.episodes import SuccessCriterion
from briskrl.sampling.lockstep import LockstepSampler
from examples.reinforce import ReinforceTrainer
from tests import tasks
from tests.app.test_resume import RHYTHM, assert_same_run, crash_and_continue
from tests.helpers import checkpoint_of, rows


def trainer_of(learner_class):
    class Mine(Trainer):
        @classmethod
        def build_learner(cls, agent, optimizer, rollouts):
            return learner_class(agent, optimizer, rollouts)

    return Mine


class Idle(Learner):
    temperature, updates, batch = 2.0, 0, 4

    def update(self, rollouts):
        self.updates += 1
        assert type(self.batch) is int
        return {"updates": self.updates, "temperature": torch.tensor(self.temperature)}

    def hyperparameters(self):
        return super().hyperparameters() | {"temperature": self.temperature, "batch": self.batch}

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


@pytest.mark.slow
def test_it_resumes_bit_for_bit_with_memory_a_curriculum_and_a_schedule(fit, tmp_path):
    settings = {"trainer": ReinforceTrainer, "recurrent": "gru", "env": tasks.Lottery, **RHYTHM}
    stages = [{"env_kwargs": {"hard": share}} for share in (0.1, 0.5)]
    settings |= {"curriculum": {"kind": "staged", "tasks": stages}, "failure_buffer": {"size": 9}}
    settings |= {"schedule": {"learning_rate": "linear"}}
    run = crash_and_continue(fit, tmp_path / "a", (640,), num_workers=2, **settings)
    assert_same_run(tmp_path / "a", fit(**settings)["dir"])
    assert run["curriculum/level"] == 1 and run["schedule/learning_rate"] == 3e-4 / 8
    assert load_policy(run["dir"]).predict([0.5])[0] in (0, 1)


def test_its_state_is_saved_and_its_hyperparameters_can_be_steered(fit):
    folder = fit(trainer_of(Idle), log_interval=128, num_frames=256)["dir"]
    assert "# temperature: 2\n" in (folder / "steer.yaml").read_text()
    (folder / "steer.yaml").write_text("temperature: 0.5\nbatch: 32")
    fit(trainer_of(Idle), log_dir=folder, log_interval=128, num_frames=384)
    found = [(row["loss/updates"], row["loss/temperature"]) for row in rows(folder)]
    assert found == [(1, 2), (2, 2), (3, 0.5)]
    assert rows(folder)[-1]["schedule/batch"] == 32


def test_it_starts_once_with_the_loaded_weights_and_statistics(fit):
    seen = []

    class Copying(Idle):
        def start(self):
            seen.append(
                (self.agent.actor[0].weight.sum().item(), self.agent.obs_normalizer.count.item())
            )

    source = fit()["dir"]
    folder = fit(trainer_of(Copying), load_path=source)["dir"]
    fit(trainer_of(Copying), load_path=source, log_dir=folder, num_frames=640)
    fit(trainer_of(Copying))
    assert seen[0] == (checkpoint_of(source)["agent"]["actor.0.weight"].sum().item(), 256 + 512)
    assert [count for _, count in seen[1:]] == [256]


@pytest.mark.parametrize("settings", [{}, {"sampler": "async", "num_workers": 2}])
def test_it_is_given_the_probabilities_and_the_final_observations(fit, settings):
    class Looking(Learner):
        corrects_lag = True

        def update(self, rollouts):
            truncated = np.flatnonzero(rollouts.truncated)
            assert sorted(rollouts.final_rows) == truncated.tolist()
            return {
                "final": rollouts.final_observations["vector"].mean(),
                "probability": rollouts.log_probs.exp().mean(),
            }

    run = fit(trainer_of(Looking), env=tasks.Counting, **settings)
    assert (run["loss/final"], run["loss/probability"]) == pytest.approx((5, 0.5), abs=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "async", "num_workers": 1}, "sampler=async needs a learner that corrects lag"),
        ({"failure_buffer": {"size": 9, "priority": "plr"}}, "Idle.computes_advantages is false"),
        ({"schedule": {"clip_param": "linear"}}, "schedule.clip_param has nothing to set"),
        (
            {"backend": "fused"},
            "backend=fused is not possible: the learner does not use parts.engine",
        ),
    ],
)
def test_what_it_cannot_serve_is_refused(fit, settings, message):
    with pytest.raises(UserError, match=message):
        fit(trainer_of(Idle), **settings)


def test_its_own_actor_acts_or_the_sampler_is_refused(fit):
    class AlwaysOne(TorchActor):
        def act(self, step, envs=None):
            self._rollouts.actions[step] = 1
            return self._rollouts.actions[step].numpy()

    class Stubborn(Idle):
        corrects_lag = True

        @cached_property
        def actor(self):
            return AlwaysOne(self.agent, self.rollouts)

    settings = {"env": tasks.Sleepy, "env_kwargs": {"seconds": 0}}  # it pays the action
    assert fit(trainer_of(Stubborn), **settings)["train/return"] == 7
    with pytest.raises(UserError, match="would pass over your AlwaysOne"):
        fit(trainer_of(Stubborn), sampler="async", num_workers=1, **settings)


def test_another_learner_does_not_continue_its_run(fit):
    folder = fit(ReinforceTrainer)["dir"]
    with pytest.raises(UserError, match="by ReinforceTrainer: its learner is Reinforce"):
        fit(log_dir=folder, num_frames=1024)
    with pytest.raises(UserError, match="was trained by another learner"):
        fit(log_dir=folder, num_frames=1024, resume_ignore=["code"])
    assert fit(ReinforceTrainer, log_dir=folder, num_frames=1024)["status"] == "finished"


def test_weights_that_it_has_made_nan_are_not_saved(fit, tmp_path):
    class Diverging(Idle):
        def update(self, rollouts):
            if super().update(rollouts)["updates"] == 3:
                self.agent.actor[0].weight.data *= torch.nan
            return {}

    with pytest.raises(UserError, match="made the weights NaN"):
        fit(trainer_of(Diverging), log_dir=tmp_path / "a", save_interval=128)
    assert checkpoint_of(tmp_path / "a")["frames"] == 256


def test_mistakes_in_the_contract_are_named(fit):
    class Silent(Learner):
        def update(self, rollouts):
            pass

    with pytest.raises(UserError, match="update must return a dict of numbers, not None"):
        fit(trainer_of(Silent))
    with pytest.raises(UserError, match=r"build_learner must return a briskrl\.Learner"):
        fit(trainer_of(lambda *_: object()))
    with pytest.raises(UserError, match=r"build_sampler must return a Sampler.* rename it"):
        fit(type("Mine", (Trainer,), {"build_sampler": staticmethod(list)}))


def test_a_sampler_can_be_replaced(fit):
    class Counted(LockstepSampler):
        def collect(self, actor):
            episodes = super().collect(actor)
            self.metrics = {"sampler/episodes": len(episodes)}
            return episodes

    class Mine(Trainer):
        @classmethod
        def build_sampler(cls, envs, rollouts, scheduler):
            return Counted(envs, rollouts, scheduler, SuccessCriterion(None))

    assert fit(Mine, env=tasks.Task, env_kwargs={"length": 8})["sampler/episodes"] == 16
