"""Relabelled steps are as the environment would have played them, or the run is refused."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from briskrl import Callback, UserError, train
from tests.helpers import have_same_weights

RUN = {"algorithm": "dqn", "num_frames": 600, "hidden_size": 8, "minibatch_size": 8}
RUN |= {"replay_buffer": {"hindsight": 4, "start": 400}, "eval_interval": None, "num_workers": 0}
RUN |= {"use_wandb": False, "html_report": False, "num_threads": 1, "backend": "torch"}


class Rail(gym.Env):
    """Five cells. To reach the goal ends the episode, and to hit a wall costs a toll."""

    observation_space = spaces.Dict(
        {key: spaces.Box(0, 4, (1,)) for key in ("achieved_goal", "desired_goal")}
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.cell, self.goal), self.steps = self.np_random.choice(5, 2, replace=False), 0
        return self.view(), {}

    def view(self):
        return {"achieved_goal": np.float32([self.cell]), "desired_goal": np.float32([self.goal])}

    def step(self, action):
        wanted, self.steps = self.cell + 2 * action - 1, self.steps + 1
        self.cell = np.clip(wanted, 0, 4)
        info = {"wall": np.float32([1, 2])} if wanted != self.cell else {}
        info["is_success"] = self.cell == self.goal
        seen = self.view()
        reward = self.pay(seen["achieved_goal"][None], seen["desired_goal"][None], [info]).item()
        return seen, reward, self.is_over(), self.steps == 9, info

    def is_over(self):
        return self.cell == self.goal

    def compute_reward(self, achieved, desired, infos):
        tolls = [each["wall"].sum() if "wall" in each else 0 for each in infos]
        return (achieved == desired)[:, 0] - np.array(tolls, float)

    def pay(self, *given):
        return self.compute_reward(*given)


class Continuing(Rail):
    def is_over(self):
        return False


class OneAtATime(Rail):
    """As Gymnasium-Robotics' mazes."""

    def compute_terminated(self, achieved, desired, infos):
        return bool(np.linalg.norm(achieved - desired) < 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "more"),
    [(Rail, {}), (Rail, {"num_envs": 2, "num_workers": 1}), (Continuing, {}), (OneAtATime, {})],
)
def test_relabelled_steps_keep_their_tolls_and_end_as_played_ones_do(env, more, tmp_path):
    class Drawing(Callback):
        def on_end(self, run):
            buffer = run.learner.replay_buffer
            drawn = buffer.draw(2000, np.random.default_rng(0))
            ring, rows = buffer.ring, drawn["rows"]
            cells, actions = ring.get("vector", rows)[:, 0], ring.get("actions", rows)[:, 0]
            wanted = cells + 2 * actions - 1
            arrives = wanted.clip(0, 4) == drawn["goals"][:, 0]
            assert np.array_equal(drawn["rewards"], arrives - 3.0 * (wanted != wanted.clip(0, 4)))
            assert np.array_equal(drawn["ends"], arrives & (env is not Continuing))
            self.has_looked = True

    train(**RUN | more, env=env, callbacks=[drawing := Drawing()], log_dir=tmp_path)
    assert drawing.has_looked


class HiddenToll(Rail):
    count = 0

    def pay(self, *given):
        self.count += 1
        return super().pay(*given) - (self.count == 700)


class Dense(Rail):
    def compute_reward(self, achieved, desired, infos):
        return -np.abs(achieved - desired)[:, 0]

    def is_over(self):
        return abs(self.cell - self.goal) <= 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.goal = 3, 0
        return self.view(), {}


class BySuccess(Rail):
    def compute_reward(self, achieved, desired, infos):
        return np.array([float(each.get("is_success", 0)) for each in infos])


class ByOwnGoal(Continuing):
    def compute_reward(self, achieved, desired, infos):
        return (achieved[:, 0] == [each["goal"] for each in infos]).astype(float)

    def pay(self, achieved, desired, infos):
        infos[0]["goal"] = self.goal
        return super().pay(achieved, desired, infos)


class FalseRule(Continuing):
    def compute_terminated(self, achieved, desired, infos):
        return (achieved == desired)[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (HiddenToll, "was paid .* and compute_reward gives"),
        (lambda: gym.wrappers.TransformReward(Rail(), lambda x: 2 * x), "any wrapper's change"),
        (Dense, "Give the environment a compute_terminated"),
        (BySuccess, "holds only for the step's own goal"),
        (ByOwnGoal, "would change no reward"),
        (FalseRule, "true for a step that did not terminate"),
    ],
)
def test_what_would_be_wrong_is_refused(env, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(**RUN | {"num_frames": 1100}, env=env, log_dir=tmp_path)


def test_it_resumes_bit_for_bit(tmp_path):
    for name, frames in (("whole", 800), ("parts", 600), ("parts", 800)):
        train(**RUN | {"num_frames": frames}, env=Rail, log_dir=tmp_path / name)
    assert have_same_weights(tmp_path / "whole", tmp_path / "parts")
