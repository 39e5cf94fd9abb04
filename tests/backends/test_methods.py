"""Published methods, written as their users usually write them, equal backend=torch's runs."""

import copy
import logging
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from briskrl import Callback, Trainer, ppo_loss
from briskrl.algorithms.dqn import DQN
from briskrl.algorithms.sac import SAC
from briskrl.ppo import PPO
from tests.backends.programs import ROUNDING, gap
from tests.helpers import QUICK, with_loss

COMMON = {k: x for k, x in QUICK.items() if k not in ("rollout_steps", "ppo_epoch")}
COMMON |= {"hidden_size": 16, "activation": "tanh", "learning_rate": 3e-3}
ON_POLICY = COMMON | {"env": "Pendulum-v1", "rollout_steps": 32, "ppo_epoch": 5}
ON_POLICY |= {"minibatch_size": 16, "num_frames": 768}
OFF_POLICY = COMMON | {"minibatch_size": 16, "num_frames": 620}
OFF_POLICY |= {"replay_buffer": {"start": 100, "size": 1000, "updates_per_frame": 0.125}}
WITH_SAC = OFF_POLICY | {"algorithm": "sac", "env": "Pendulum-v1"}
WITH_DQN = OFF_POLICY | {"algorithm": "dqn", "env": "CartPole-v1"}


def with_learner(learner):
    class WithLearner(Trainer):
        @classmethod
        def build_learner(cls):
            return super().build_learner(learner_class=learner)

    return WithLearner


def noisy_net():
    """Fortunato et al. 2018, arXiv:1706.10295."""

    class NoisyLinear(nn.Module):
        def __init__(self, inputs=4, outputs=16):
            super().__init__()
            self.mu = nn.Parameter(torch.empty(outputs, inputs).uniform_(-0.5, 0.5))
            self.sigma = nn.Parameter(torch.full((outputs, inputs), 0.5 / math.sqrt(inputs)))
            self.register_buffer("epsilon", torch.zeros(outputs, inputs))

        def reset_noise(self):
            rows, columns = (torch.randn(size) for size in self.mu.shape)
            rows, columns = (x.sign() * x.abs().sqrt() for x in (rows, columns))
            self.epsilon = torch.outer(rows, columns)

        def forward(self, x):
            return functional.linear(x, self.mu + self.sigma * self.epsilon).tanh()

    class Noisy(DQN):
        def learn(self, drawn):
            for module in (*self.agent.modules(), *self.target.modules()):
                if isinstance(module, NoisyLinear):
                    module.reset_noise()
            super().learn(drawn)

    return with_learner(Noisy), WITH_DQN | {"encoder": NoisyLinear}


def elastic_weight_consolidation():
    """Kirkpatrick et al. 2017, arXiv:1612.00796."""
    anchors, fisher = {}, {}

    class Consolidating(Callback):
        def on_update(self, run):
            if run.frames % 256 == 0:
                for name, parameter in run.agent.named_parameters():
                    anchors[name] = parameter.detach().clone()
                    fisher[name] = run.optimizer.state[parameter]["exp_avg_sq"].clone()

    def loss(agent, batch, settings):
        total, statistics = ppo_loss(agent, batch, settings)
        for name, parameter in agent.named_parameters():
            if name in fisher:
                total = total + 5000 * (fisher[name] * (parameter - anchors[name]) ** 2).sum()
        return total, statistics

    return with_loss(loss), ON_POLICY | {"callbacks": [Consolidating()]}


def shrink_and_perturb():
    """Ash and Adams 2020, arXiv:1910.08475."""

    class Shrinking(SAC):
        def learn(self, drawn):
            super().learn(drawn)
            if self.updates % 20 == 0:
                for parameter in self.agent.critic.parameters():
                    parameter.data = 0.8 * parameter.data + 0.02 * torch.randn_like(parameter)
                self.optimizer.state.clear()

    return with_learner(Shrinking), WITH_SAC


def redq():
    """Chen et al. 2021, arXiv:2101.05982."""

    class REDQ(SAC):
        def critic_loss(self, agent, batch, settings):
            with torch.no_grad():
                actions, log_probs = agent.sample(batch.next_observations, batch.noise[:, 0])
                values = self.target["critic"](batch.next_observations, actions)
                first, second = np.random.choice(len(values), 2, replace=False)
                soft = torch.min(values[first], values[second]) - 0.2 * log_probs
                targets = batch.returns + batch.discounts * soft
            values = agent.critic(batch.observations, agent.to_unit(batch.actions))
            return sum(functional.mse_loss(each, targets) for each in values), {}

    return with_learner(REDQ), WITH_SAC | {"sac": {"critics": 4}}


def self_predictive_representations():
    """Schwarzer et al. 2021, arXiv:2007.05929."""

    class Predictive(nn.Module):
        def __init__(self):
            super().__init__()
            self.online = nn.Sequential(nn.Linear(4, 16), nn.Tanh())
            self.momentum = copy.deepcopy(self.online).requires_grad_(False)
            self.transition = nn.Linear(16 + 2, 16)

        def forward(self, x):
            return self.online(x)

    class SPR(DQN):
        def loss(self, agent, batch, settings):
            loss, statistics = super().loss(agent, batch, settings)
            model = agent.encoder.module
            actions = functional.one_hot(batch.actions.long().squeeze(1), 2).float()
            guess = model.transition(torch.cat([model(batch.observations["vector"]), actions], 1))
            with torch.no_grad():
                target = model.momentum(batch.next_observations["vector"])
            similarity = functional.cosine_similarity(guess, target).mean()
            return loss - 2 * similarity, statistics | {"similarity": similarity.item()}

        def learn(self, drawn):
            super().learn(drawn)
            model = self.agent.encoder.module
            for old, new in zip(
                model.momentum.parameters(), model.online.parameters(), strict=True
            ):
                old.data = 0.9 * old.data + 0.1 * new.data

    return with_learner(SPR), WITH_DQN | {"encoder": Predictive}


def lagrangian():
    """Ray et al. 2019, Benchmarking Safe Exploration in Deep Reinforcement Learning."""
    log_multiplier = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([log_multiplier], 0.3)

    def loss(agent, batch, settings):
        total, statistics = ppo_loss(agent, batch, settings)
        cost = agent(batch.observations, batch.state, batch.starts).policy.mean.square().mean()
        multiplier = log_multiplier.exp()
        total = total + multiplier.detach() * cost - multiplier * (cost.detach() - 0.5)
        assert torch.isfinite(total).all(), f"the loss is {total}"
        logging.debug("the cost is %s", cost)
        return total.sum(), statistics | {"multiplier": multiplier.item()}

    class Dual(Callback):
        def on_update(self, run):
            optimizer.step()
            optimizer.zero_grad()

    return with_loss(loss), ON_POLICY | {"callbacks": [Dual()]}


def recycling_dormant_neurons():
    """Sokar et al. 2023, arXiv:2302.12902."""

    class ReDo(Callback):
        @torch.no_grad()
        def on_rollout(self, run):
            first, activation, second = run.agent.critic[:3]
            seen = []
            handle = activation.register_forward_hook(lambda module, given, x: seen.append(x))
            run.agent.critic(run.rollouts.observations["vector"].flatten(0, 1))
            handle.remove()
            dormant = seen[0].abs().mean(0).argsort()[:2]
            first.weight.data[dormant] = 0.3 * torch.randn(2, first.in_features)
            second.weight.data[:, dormant] = 0
            for name in ("exp_avg", "exp_avg_sq"):
                if name in run.optimizer.state[first.weight]:
                    run.optimizer.state[first.weight][name][dormant] = 0

    return Trainer, ON_POLICY | {"callbacks": [ReDo()]}


def smooth_actions():
    """CAPS: Mysore et al. 2021, arXiv:2012.06644."""

    def loss(agent, batch, settings):
        total, statistics = ppo_loss(agent, batch, settings)
        near = {"vector": torch.normal(batch.observations["vector"], 0.2)}
        means = [
            agent(x, batch.state, batch.starts).policy.mean for x in (batch.observations, near)
        ]
        roughness = functional.mse_loss(*means)
        return total + 50 * roughness, statistics | {"roughness": roughness.item()}

    return with_loss(loss), ON_POLICY


def gradient_penalty():
    """Lipschitz-constrained policies: Chen et al. 2024, arXiv:2410.11825."""

    def loss(agent, batch, settings):
        total, statistics = ppo_loss(agent, batch, settings)
        inputs = batch.observations["vector"].clone().requires_grad_()
        policy = agent({"vector": inputs}, batch.state, batch.starts).policy
        log_prob = policy.log_prob(batch.actions).sum()
        (slopes,) = torch.autograd.grad(log_prob, inputs, create_graph=True)
        return total + 5 * slopes.square().sum(1).mean(), statistics

    return with_loss(loss), ON_POLICY


def sharpness_aware_minimization():
    """Foret et al. 2021, arXiv:2010.01412."""

    class SAM(PPO):
        def update(self, rollouts, backend):
            rollouts.compute_targets(rollouts.rewards / 9, self.gamma, self.gae_lambda, (1, 1))
            for minibatch in rollouts.minibatches(self.minibatch_size, self.generator):
                backend.gradients(minibatch, self.settings)
                scale, before = 0.05 / (backend.gradient.norm() + 1e-12), {}
                for parameter in self.agent.parameters():
                    before[parameter] = parameter.data.clone()
                    parameter.data.add_(parameter.grad * scale)
                backend.gradients(minibatch, self.settings)
                for parameter, weights in before.items():
                    parameter.data = weights
                backend.apply()
            return backend.statistics()

    class WithSAM(Trainer):
        @classmethod
        def build_ppo(cls):
            return SAM(**vars(super().build_ppo()))

    return WithSAM, ON_POLICY


def gradual_pruning():
    """Graesser et al. 2022, arXiv:2206.10369, with torch.nn.utils.prune."""

    class Pruning(Callback):
        def on_update(self, run):
            if run.frames in (256, 512):
                prune.l1_unstructured(run.agent.critic[2], "weight", amount=0.3)

    return Trainer, ON_POLICY | {"callbacks": [Pruning()]}


def munchausen():
    """Vieillard et al. 2020, arXiv:2007.14430."""

    class Munchausen(DQN):
        def loss(self, agent, batch, settings):
            actions, target, tau = batch.actions.long(), self.target["network"], 0.03
            with torch.no_grad():
                now, after = (
                    target(x).squeeze(2) for x in (batch.observations, batch.next_observations)
                )
                bonus = (tau * (now / tau).log_softmax(1)).gather(1, actions).clamp(-1, 0)
                soft = tau * torch.logsumexp(after / tau, 1)
                targets = batch.returns + 0.9 * bonus[:, 0] + batch.discounts * soft
            values = agent.network(batch.observations).squeeze(2).gather(1, actions)[:, 0]
            loss = functional.smooth_l1_loss(values, targets)
            if torch.isnan(loss):
                raise ValueError("the loss is NaN")
            return loss, {"critic": loss.item()}

    return with_learner(Munchausen), WITH_DQN


FUSED = [
    noisy_net,
    elastic_weight_consolidation,
    shrink_and_perturb,
    self_predictive_representations,
    lagrangian,
    recycling_dormant_neurons,
    smooth_actions,
    gradient_penalty,
    sharpness_aware_minimization,
    munchausen,
]


@pytest.mark.slow
@pytest.mark.parametrize("method", FUSED)
def test_a_method_agrees_and_stays_fused(method):
    distance, said = gap(method)
    assert distance < ROUNDING
    assert "backend fused" in said and "in PyTorch" not in said, said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "reason"),
    [(redq, "draws random numbers outside torch"), (gradual_pruning, "the critic now runs in")],
)
def test_a_method_agrees_and_says_what_is_left_to_pytorch(method, reason):
    distance, said = gap(method)
    assert distance < ROUNDING and reason in said
