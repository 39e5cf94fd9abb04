"""Another algorithm in one file: REINFORCE (Williams 1992), with the mean return as its baseline.

python -m examples.reinforce rollout_steps=256 learning_rate=1e-2 normalize_reward=false
"""

import torch

from briskrl import Agent, Learner, RolloutStorage, Trainer
from briskrl.rollouts import discounted_sum


class Reinforce(Learner):
    """One step on each rollout. It has no critic, so a return ends where its rollout does."""

    def __init__(
        self, agent: Agent, optimizer: torch.optim.Optimizer, rollouts: RolloutStorage, gamma: float
    ) -> None:
        super().__init__(agent, optimizer, rollouts)
        self.gamma = gamma

    def update(self, rollouts: RolloutStorage) -> dict[str, float]:
        goes_on = ~(rollouts.terminated | rollouts.truncated)
        returns = rollouts.real(discounted_sum(rollouts.rewards, self.gamma * goes_on))
        advantages = (returns - returns.mean()) / (returns.std() + 1e-8)

        # All steps as one batch, in order of time, from the recurrent state before the first.
        observations = {
            name: each[:-1].flatten(0, 1) for name, each in rollouts.observations.items()
        }
        policy, _, _ = self.agent(observations, rollouts.states[0], rollouts.starts[:-1].flatten())
        log_probs = policy.log_prob(rollouts.actions.flatten(0, 1)).view_as(rollouts.rewards)
        loss = -(rollouts.real(log_probs) * advantages).mean()

        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.agent.obs_normalizer:
            self.agent.obs_normalizer.merge(rollouts.real(rollouts.observations["vector"]))
        return {"policy": loss.item(), "entropy": policy.entropy().mean().item()}


class ReinforceTrainer(Trainer):
    @classmethod
    def build_learner(cls, agent, optimizer, rollouts, gamma):
        return Reinforce(agent, optimizer, rollouts, gamma)


if __name__ == "__main__":
    ReinforceTrainer.cli()
