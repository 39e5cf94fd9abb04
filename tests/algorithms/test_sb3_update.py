"""Off-policy updates equal those of SB3's `train`, on the same weights, batches and noise."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

from briskrl import Trainer
from briskrl.storage.sb3_files import read_sb3
from tests import tasks
from tests.helpers import QUICK, Watch

FRAMES, BATCH, UPDATES, GAMMA, TAU = 48, 16, 5, 0.9, 0.3
OBSERVATIONS = spaces.Box(-2, 2, (3,))
BOUNDED = spaces.Box(np.float32([-1, 2]), np.float32([3, 2.5]))
# Their arguments, and our settings of the same meaning.
CASES = {
    "dqn": (
        {"target_update_interval": 2, "max_grad_norm": 0.6},
        {"dqn": {"double": False, "target_interval": 2, "tau": TAU}, "max_grad_norm": 0.6},
    ),
    "sac": (
        {"ent_coef": "auto_0.5"},
        {"sac": {"tau": TAU, "policy_delay": 1, "atoms": None, "critic_layer_norm": False}},
    ),
    "td3": (
        {"policy_delay": 2, "target_policy_noise": 0.8, "target_noise_clip": 0.9},
        {"td3": {"tau": TAU, "policy_delay": 2, "target_noise": 0.8, "target_noise_clip": 0.9}},
    ),
}
# Adam hides the scale of a gradient, and SGD shows it.
OPTIMIZERS = {
    "adam": (torch.optim.Adam, 0.01, {"eps": 1e-8}),
    "sgd": (torch.optim.SGD, 0.1, {}),
}


class Recorded(tasks.Strict):
    """Its episodes terminate and are truncated in turn. It keeps each step, by its observation."""

    def __init__(self, actions):
        super().__init__(OBSERVATIONS, actions, length=3)
        self.transitions = {}

    def begin(self):
        super().begin()
        self.terminates = not self.terminates

    def observe(self):
        self.shown = super().observe()
        return self.shown

    def pay(self, action):
        return 4 * super().pay(action) - 1  # errors on both sides of the Huber loss's bend

    def step(self, action):
        before, result = self.shown, super().step(action)
        self.transitions[before.tobytes()] = before, np.array(action), *result[:4]
        return result


def fill_buffer(model, transitions):
    """SB3's buffer gets what the environment saw, and nothing that passed through ours."""
    for before, action, after, reward, terminated, truncated in transitions:
        action = model.policy.scale_action(action) if action.ndim else action
        infos = [{"TimeLimit.truncated": truncated}]
        model.replay_buffer.add(before, after, action, reward, terminated or truncated, infos)


def train_sb3(model, places, noise, monkeypatch):
    """Take one gradient step on these places of its buffer, with our standard normals."""
    with monkeypatch.context() as patch:
        buffer = model.replay_buffer
        patch.setattr(buffer, "sample", lambda *_, **__: buffer._get_samples(places))
        if isinstance(model, sb3.SAC):
            draws = iter([noise[:, 1], noise[:, 0]])  # for the actor's loss, then for the target
            patch.setattr(
                torch.distributions.normal, "_standard_normal", lambda *_, **__: next(draws)
            )
        else:
            patch.setattr(torch.Tensor, "normal_", lambda _, mean, std: mean + std * noise)
        model.train(gradient_steps=1, batch_size=BATCH)
    if isinstance(model, sb3.DQN):
        model._on_step()  # which updates its target, here once for each gradient step


def weights_of(model, path):
    """Return its weights and its targets' weights, by our names."""
    model.save(path)
    weights = read_sb3(path, None)["agent"]
    online = copy.deepcopy(model.policy.state_dict())
    targets = {k.replace("_target.", "."): v for k, v in online.items() if "_target." in k}
    model.policy.load_state_dict(online | targets)
    model.save(path)
    model.policy.load_state_dict(online)
    return weights, read_sb3(path, None)["agent"]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("algorithm", CASES)
def test_updates_in_a_row_equal_sb3s(algorithm, optimizer, backend, monkeypatch, tmp_path):
    (arguments, settings), (optimizer_class, rate, kwargs) = CASES[algorithm], OPTIMIZERS[optimizer]
    env, path = Recorded(spaces.Discrete(3) if algorithm == "dqn" else BOUNDED), tmp_path / "a.zip"
    options = {"net_arch": [8, 6], "optimizer_class": optimizer_class, "optimizer_kwargs": kwargs}
    arguments = arguments | {"learning_rate": rate, "gamma": GAMMA, "tau": TAU, "seed": 0}
    model = getattr(sb3, algorithm.upper())(
        "MlpPolicy", env, buffer_size=FRAMES, policy_kwargs=options, device="cpu", **arguments
    )
    model.set_logger(Logger(None, []))
    if algorithm == "sac":  # SB3 gives the temperature to Adam, whatever the policy's optimiser
        model.ent_coef_optimizer = optimizer_class([model.log_ent_coef], rate, **kwargs)
        # It adds 1e-6 to tanh's slope before the logarithm, which moves weights by up to 2e-5.
        model.actor.action_dist.epsilon = 0
    first, _ = weights_of(model, path)

    watch = Watch()
    common = {key: value for key, value in QUICK.items() if key != "ppo_epoch"}
    common |= {"num_envs": 1, "rollout_steps": 4, "num_frames": FRAMES, "minibatch_size": BATCH}
    common |= {"optimizer": optimizer, "optimizer_kwargs": kwargs, "learning_rate": rate}
    common |= {"gamma": GAMMA, "max_grad_norm": None, "schedule": {"learning_rate": "constant"}}
    common |= {"replay_buffer": {"size": 200, "start": 2 * FRAMES, "n_step": 1, "priority": 0}}
    common |= {"critic_learning_rate": None}
    summary = Trainer.train(
        **common | settings, env=env, load_path=path, backend=backend, callbacks=[watch]
    )
    learner = watch.run.learner
    assert (summary["backend"], learner.updates) == (backend, 0)

    ring = learner.replay_buffer.ring
    rows = np.flatnonzero(ring.is_drawable)
    transitions = [env.transitions[each.tobytes()] for each in ring.get("vector", rows)]
    fill_buffer(model, transitions)
    generator, endings = np.random.default_rng(0), set()
    for _ in range(UPDATES):
        places = generator.integers(len(rows), size=BATCH)
        endings |= {transitions[place][-2:] for place in places}
        noise = generator.standard_normal((BATCH, *(learner.noise_shape or ())), np.float32)
        learner.updates += 1
        learner.learn({"rows": rows[places]} | ({"noise": noise} if learner.noise_shape else {}))
        train_sb3(model, places, torch.from_numpy(noise), monkeypatch)
    assert endings == {(False, False), (True, False), (False, True)}

    networks = learner.agent, learner.target
    for network, expected in zip(networks, weights_of(model, path), strict=True):
        for name, weight in network.named_parameters():
            moved = (expected[name] - first[name]).abs().max()
            assert (weight - expected[name]).abs().max() < min(1e-5, 0.01 * moved), name
