"""A user's program, written against release 0.1.0. Only its imports have been upgraded.

python program.py log_dir=runs/a num_frames=1024 bonus=0.5
"""

import json

import gymnasium as gym
import torch
from torch import nn

from briskrl import Callback, Trainer
from briskrl.agents import Agent
from briskrl.ppo import PPO, ppo_loss
from briskrl.rollouts import RolloutStorage
from tests.released.tasks import Cues


class GatedAgent(Agent):
    """Learns how much of its critic's output to use."""

    def __init__(self, layout, width):
        super().__init__(layout, actor_widths=[width], critic_widths=[width])
        self.gate = nn.Parameter(torch.ones(()))

    def forward(self, observations, state, starts):
        output = super().forward(observations, state, starts)
        return output._replace(values=self.gate * output.values)


class ClippedStorage(RolloutStorage):
    def compute_targets(self, rewards, gamma, gae_lambda, limits):
        super().compute_targets(rewards, gamma, gae_lambda, limits)
        self.advantages.clamp_(-1, 1)


class FadingPenalty(PPO):
    """Holds the gate near 1, and less so with each update."""

    penalty = 1.0

    def loss(self, agent, batch, settings):
        loss, statistics = ppo_loss(agent, batch, settings)
        return loss + self.penalty * (agent.gate - 1) ** 2, statistics | {"gate": 1 * agent.gate}

    def update(self, rollouts, backend):
        self.penalty /= 2
        return super().update(rollouts, backend) | {"penalty": self.penalty}

    def state_dict(self):
        return super().state_dict() | {"penalty": self.penalty}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.penalty = state["penalty"]


class Tally(Callback):
    """Counts the episodes of the whole run."""

    def __init__(self):
        self.episodes = 0

    def on_episode(self, run, episode):
        self.episodes += 1

    def on_update(self, run):
        run.log("tally", self.episodes)

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class MyTrainer(Trainer):
    @classmethod
    def make_env(cls, evaluating, curriculum_setting, bonus=0.0):
        env = Cues(level=curriculum_setting)
        return env if evaluating else gym.wrappers.TransformReward(env, lambda paid: paid + bonus)

    @classmethod
    def build_agent(cls, envs, width=4):
        return GatedAgent(envs.layout, width)

    @classmethod
    def build_optimizer(cls, agent, learning_rate):
        return torch.optim.SGD(agent.parameters(), lr=learning_rate, momentum=0.5)

    @classmethod
    def build_rollouts(cls, envs, agent, device, rollout_steps):
        return ClippedStorage(rollout_steps, envs.num_envs, envs.layout, agent.state_size, device)

    @classmethod
    def build_ppo(cls):
        return FadingPenalty(**vars(super().build_ppo()))

    @classmethod
    def initialize_curriculum(cls, curriculum_state, wins_per_level=30):
        curriculum_state.setdefault("wins", 0)
        while True:
            curriculum_state["level"] = 1 + curriculum_state["wins"] // wins_per_level
            _, train_infos = yield curriculum_state["level"]
            curriculum_state["wins"] += sum(episode.success for episode in train_infos.episodes)

    @classmethod
    def build_failure_buffer(cls):
        return super().build_failure_buffer(failure_buffer_size=4, failure_buffer_target=0.5)

    @classmethod
    def dump_failure_buffer(cls, log_dir, failure_buffer):
        seeds = [seed for seed, _ in failure_buffer.entries()]
        (log_dir / "hard_seeds.json").write_text(json.dumps(seeds))

    @classmethod
    def evaluate(cls, run):
        metrics = super().evaluate()
        return metrics | {"eval/accuracy": metrics["eval/return"] / metrics["eval/length"]}

    @classmethod
    def report(cls, frames, metrics):
        super().report(metrics=metrics | {"kiloframes": frames / 1000})

    @classmethod
    def save_checkpoint(cls, run, path):
        super().save_checkpoint(run, path)
        path.with_suffix(".txt").write_text(f"saved at {run.frames}")

    @classmethod
    def load_checkpoint(cls, run, path):
        super().load_checkpoint(run, path)
        print(f"loaded what was {path.with_suffix('.txt').read_text()}")

    @classmethod
    def run(cls, mode):
        summary = super().run()
        print(f"{mode} {summary['status']}")
        return summary


if __name__ == "__main__":
    MyTrainer.cli()
