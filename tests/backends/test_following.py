"""A recording never freezes what the user expects to change: whole runs equal backend=torch's."""

import copy
import dataclasses
import itertools
import math
import os
import random
import time
import types

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.nn import functional

from briskrl import Callback, Trainer
from briskrl.agents import Agent
from briskrl.backends.tape import lowering, recorded
from briskrl.ppo import PPO
from tests.helpers import Crash, KillAt, checkpoint_of, have_same_weights

WEIGHT = 0.0
TABLE = {"weight": 0.0}
RUN = {"env": "Pendulum-v1", "num_envs": 16, "rollout_steps": 8, "max_episode_steps": 6}
RUN |= {"num_frames": 512, "learning_rate": 3e-3}


@pytest.fixture
def recordings(monkeypatch):
    found, record = [], recorded.record
    monkeypatch.setattr(recorded, "record", lambda *given: found.append(1) or record(*given))
    return found


@pytest.fixture
def compare(fit, capsys, recordings):
    """Run a scenario on each backend, and return what the fused run said."""

    def run_both(scenario, **settings):
        runs = []
        for backend in ("torch", "auto"):
            capsys.readouterr()
            trainer, more = scenario()
            runs.append(fit(trainer, backend=backend, **RUN | more | settings))
        expected, found = (checkpoint_of(run["dir"])["agent"] for run in runs)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4)
        losses = [{k: v for k, v in run.items() if k.startswith("loss/")} for run in runs]
        assert losses[1] == pytest.approx(losses[0], rel=5e-3, abs=1e-4)
        return capsys.readouterr().err

    return run_both


def with_term(term):
    """Return a trainer whose loss has a further term, from the values."""

    class Extended(PPO):
        def loss(self, agent, batch, settings):
            loss, statistics = super().loss(agent, batch, settings)
            extra = term(
                agent(batch.observations, batch.state, batch.starts).values.square().mean()
            )
            return loss + extra, statistics | {"extra": extra, "clip": settings.clip_param}

    class Extending(Trainer):
        @classmethod
        def build_ppo(cls):
            return Extended(**vars(super().build_ppo()))

    return Extending


def each_update(change):
    class Changing(Callback):
        def on_update(self, run):
            change(run, run.frames // 128)

    return {"callbacks": [Changing()]}


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: float = 0.0


def _holders():
    """Return ways to keep a number by name, each as what reads it and what writes it."""
    plain, slotted, listed = types.SimpleNamespace(weight=0.0), Slotted(), [0.0]
    array, tensor, enclosed = np.zeros(1), torch.zeros(()), 0.0
    kind = type("Holder", (), {"weight": 0.0, "twice": property(lambda self: 2 * self.weight)})
    instance, module, name = kind(), nn.Module(), "weight"
    module.register_buffer("weight", torch.zeros(()))

    config = OmegaConf.create({"inner": {"weight": 0.0}})

    def enclose(value):
        nonlocal enclosed
        enclosed = value

    def setter(owner):
        return lambda value: setattr(owner, "weight", value)

    return {
        "global": (lambda: WEIGHT, lambda value: globals().update(WEIGHT=value)),
        "dict": (lambda: TABLE["weight"], lambda value: TABLE.update(weight=value)),
        "attribute": (lambda: plain.weight, setter(plain)),
        "computed name": (lambda: getattr(plain, name[:3] + name[3:]), setter(plain)),
        "slot": (lambda: slotted.weight, setter(slotted)),
        "class": (lambda: instance.twice, setter(kind)),
        "instance over class": (
            lambda: instance.weight,
            lambda value: value and setter(instance)(value),
        ),
        "omegaconf": (
            lambda: config.inner.weight,
            lambda value: setattr(config.inner, "weight", value),
        ),
        "closure": (lambda: enclosed, enclose),
        "list": (lambda: listed[-1], listed.append),
        "array": (lambda: float(array[0]), array.fill),
        "tensor": (lambda: tensor, tensor.fill_),
        "replaced buffer": (
            lambda: module.weight,
            lambda value: setter(module)(torch.tensor(value)),
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", _holders())
def test_a_number_takes_effect_at_the_next_update_wherever_it_is_kept(compare, name):
    def scenario():
        read, write = _holders()[name]
        write(0.0)
        return with_term(lambda x: read() * x), each_update(lambda _, n: write(n / 2))

    said = compare(scenario)
    assert "backend fused" in said and "now runs in PyTorch" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "is_an_input"),
    [
        (lambda w, x: (1 - w / 9) ** 2 * x + w / (x + 1), True),
        (lambda w, x: x.clamp(max=w / 50) + (w - x).abs(), True),
        (lambda w, x: max(0.1, min(w, 99)) * x if w < 3 else -x, False),
        (lambda w, x: math.exp(-w) * x, False),
        (lambda w, x: float(np.sqrt(w)) * x, False),
        (lambda w, x: (x + 1) ** w * isinstance(w, int), False),
        (lambda w, x: sum(x for _ in range(w)) + 0 * x, False),
        (lambda w, x: torch.tensor(w) * x + torch.full((1,), w).sum() * x, False),
    ],
)
def test_a_changing_number_may_be_used_in_any_way(compare, recordings, use, is_an_input):
    def scenario():
        holder = types.SimpleNamespace(weight=0)
        return with_term(lambda x: use(holder.weight, x)), each_update(
            lambda _, n: setattr(holder, "weight", n)
        )

    assert "now runs in PyTorch" not in compare(scenario)
    assert not is_an_input or len(recordings) <= 5


def test_schedules_need_one_further_recording(compare, recordings):
    schedule = dict.fromkeys(["learning_rate", "clip_param", "entropy_coef"], "linear")
    compare(lambda: (Trainer, {}), schedule=schedule, entropy_coef=0.1, clip_value=True)
    assert len(recordings) == 4  # acting, values, and learning twice


def _replace_weights(run):
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    for parameter in run.agent.parameters():
        parameter.data = 0.9 * parameter.data


def _add_layer(run):
    run.agent.critic.append(nn.Linear(1, 1))
    run.optimizer.add_param_group({"params": run.agent.critic[-1].parameters()})


CHANGES = {
    "a frozen layer": lambda run: run.agent.actor[0].requires_grad_(False),
    "a forward hook": lambda run: run.agent.actor[0].register_forward_hook(lambda *x: x[2] / 2),
    "a backward hook": lambda run: run.agent.critic[2].register_full_backward_hook(
        lambda _, x, y: (-x[0],)
    ),
    "a tensor's hook": lambda run: run.agent.log_std.register_hook(lambda slope: -slope),
    "an activation": lambda run: run.agent.actor.__setitem__(1, nn.ReLU()),
    "a method": lambda run: setattr(run.agent.critic[1], "forward", torch.sin),
    "a setting": lambda run: setattr(run.learner.ppo.settings, "normalize_advantage", False),
    "a further layer": _add_layer,
    "the weights' memory": _replace_weights,
    "a buffer": lambda run: setattr(run.agent.obs_normalizer, "clip", torch.tensor([0.5])),
    "the optimiser's betas": lambda run: run.optimizer.param_groups[0].update(betas=(0.0, 0.5)),
    "the optimiser's state": lambda run: run.optimizer.state.clear(),
    "an optimiser's hook": lambda run: run.optimizer.register_step_post_hook(
        lambda *_: run.agent.log_std.data.mul_(0.5) is None or None
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_agent_or_the_optimiser_is_followed(compare, name):
    said = compare(lambda: (Trainer, each_update(lambda run, n: n == 2 and CHANGES[name](run))))
    assert "backend fused" in said and "now runs in PyTorch" not in said


def test_a_layer_that_is_thawed_has_its_own_count_of_steps(compare):
    compare(
        lambda: (Trainer, each_update(lambda run, n: run.agent.actor[0].requires_grad_(n != 1)))
    )


def _terms_for_pytorch():
    state, log, counter = types.SimpleNamespace(calls=0, mean=0.0), [], itertools.count()
    generator = np.random.default_rng(0)

    def counting(x):
        state.calls += 1
        return state.calls * x / 9

    def averaging(x):
        state.mean = 0.9 * state.mean + x.detach()
        return state.mean * x

    return {
        "branches on it": lambda x: x if x > 0.01 else -x,
        "reads a tensor's value ": lambda x: x.item() * x,
        "reads a tensor's values": lambda x: float(x.detach().numpy()) * x,
        "a shape that depends on values": lambda x: x[None][x[None] > 0].sum(),
        "a list of tensors": lambda x: torch.tensor([x.detach()]).sum() * x,
        "changes Python state, calls": counting,
        "carries 'mean'": averaging,
        "changes a Python list": lambda x: log.append(1) or len(log) * x / 9,
        "uses a count, counter": lambda x: next(counter) * x / 9,
        "uses a Generator, generator": lambda x: generator.random() * x,
        "random numbers outside torch": lambda x: (random.random() < 0.5) * x,
        "calls time": lambda x: (time.time() > 0) * x,
        "calls print": lambda x: print(end="") or x,
    }


@pytest.mark.slow
@pytest.mark.parametrize("reason", _terms_for_pytorch())
def test_a_loss_that_no_tape_can_follow_runs_in_pytorch_with_no_trace_of_the_attempt(
    compare, reason
):
    said = compare(lambda: (with_term(_terms_for_pytorch()[reason]), {}))
    assert "backend torch" in said and reason in said


def test_a_loss_may_leave_the_tape_and_come_back(compare):
    def scenario():
        state = types.SimpleNamespace(branches=False)
        trainer = with_term(lambda x: -x if state.branches and x > 0 else x)
        return trainer, each_update(lambda _, n: setattr(state, "branches", n == 2))

    assert "learning now runs in PyTorch, since test_following.py:" in compare(scenario)


def test_a_wrong_kernel_is_never_used(compare, monkeypatch):
    monkeypatch.setitem(lowering.POINTWISE, "tanh_backward", lambda slope, y: slope)
    assert "did not give PyTorch's results" in compare(lambda: (Trainer, {}))


class Noisy(nn.Module):
    """Has random numbers, running statistics, a buffer that it writes, and kept features."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.utils.spectral_norm(nn.Linear(3, 16, bias=False)),
            nn.BatchNorm1d(16),
            nn.Dropout(0.2),
        )
        self.register_buffer("level", torch.zeros(16))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        self.features = self.layers(x).tanh()
        if self.training:
            self.count += 1
            self.level.lerp_(self.features.detach().mean(0), 1 / self.count)
        return self.features - self.level

    def auxiliary_loss(self):
        return self.features.square().mean()


def test_dropout_batch_norm_and_buffers_stay_right(compare):
    said = compare(lambda: (Trainer, {"encoder": Noisy}))
    assert "backend fused" in said and "PyTorch does bernoulli_" in said


def test_an_agent_with_a_distribution_of_its_own(compare):
    class Squashed:
        def __init__(self, mean, log_std):
            self.normal = torch.distributions.Normal(mean, log_std.exp())

        def sample(self, noise):
            return 2 * (self.normal.mean + self.normal.stddev * noise / 2).tanh()

        def log_prob(self, actions):
            return (self.normal.log_prob((actions / 2).atanh()) - (4 - actions**2).log()).sum(1)

        def entropy(self):
            return self.normal.entropy().sum(1)

    class Mine(Agent):
        def forward(self, observations, state, starts):
            output = super().forward(observations, state, starts)
            return output._replace(policy=Squashed(output.policy.mean, self.log_std))

    class Building(Trainer):
        @classmethod
        def build_agent(cls, envs):
            return Mine(envs.layout)

    said = compare(lambda: (Building, {}))
    assert "backend fused" in said and "PyTorch" not in said


@pytest.mark.slow
def test_a_continued_run_has_the_same_bits(fit):
    """In the run that never stops, the scheduled numbers are inputs of the tape all along."""
    schedule = dict.fromkeys(["clip_param", "entropy_coef"], "linear")
    settings = RUN | {
        "encoder": Noisy,
        "schedule": schedule,
        "entropy_coef": 0.3,
        "save_interval": 128,
    }
    with pytest.raises(Crash):
        fit(log_dir="a", callbacks=[KillAt(384)], **settings)
    fit(log_dir="a", callbacks=[], **settings)
    assert have_same_weights("a", fit(**settings)["dir"])


def test_a_change_reaches_asynchronous_workers(fit, capsys):
    seen = []

    def change(run, n):
        seen.append(run.rollouts.actions.mean().item())
        if n in (2, 12):  # the second cannot be on the tape
            shift = (
                (lambda *x: x[2] + 50) if n == 2 else (lambda *x: x[2] - 100 * bool(os.getpid()))
            )
            run.agent.actor.register_forward_hook(shift)

    fit(
        env="Pendulum-v1",
        sampler="async",
        num_workers=2,
        num_frames=128 * 22,
        learning_rate=0,
        **each_update(change),
    )
    assert [round(seen[n] / 50) for n in (1, 11, 21)] == [0, 1, -1]
    assert "acts in dynamic batches" in capsys.readouterr().err


def test_an_update_of_the_users_own_may_change_things_between_minibatches(compare):
    class Phasic(PPO):
        weight = 1.0

        def loss(self, agent, batch, settings):
            loss, statistics = super().loss(agent, batch, settings)
            return self.weight * loss, statistics

        def update(self, rollouts, backend):
            rollouts.compute_targets(rollouts.rewards / 9, 0.9, 0.9, (1, 1))
            for number, minibatch in enumerate(rollouts.minibatches(32, self.generator)):
                self.weight = number - 1.5
                self.agent.critic.requires_grad_(number < 3)
                self.agent.train(number > 0)
                self.agent.zero_grad()
                rollouts.returns = rollouts.returns / 2
                backend.gradients(minibatch, self.settings)
                self.agent.log_std.grad = None if number else -self.agent.log_std.grad
                backend.apply()
            return backend.statistics()

    class Building(Trainer):
        @classmethod
        def build_ppo(cls):
            return Phasic(**vars(super().build_ppo()))

    assert "PyTorch" not in compare(lambda: (Building, {}), num_frames=256)


@pytest.mark.parametrize("settings", [{}, {"optimizer_kwargs": {"amsgrad": True}}])
def test_weights_may_lie_in_memory_in_another_order(compare, settings):
    def encoder():
        layer = nn.Linear(3, 8)
        layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)
        return layer

    assert "backend fused" in compare(lambda: (Trainer, {"encoder": encoder}), **settings)


def test_an_optimiser_that_replaces_weights_needs_no_further_recording(compare, recordings):
    class Replacing(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad = 2 * parameter.grad
                parameter.data = parameter.data - 0.01 * parameter.grad

    assert "Replacing steps in PyTorch" in compare(lambda: (Trainer, {"optimizer": Replacing}))
    assert len(recordings) == 3


@pytest.mark.slow
def test_a_rollouts_field_may_be_replaced_by_an_equal_one(fit, backend):
    class Replacing(Callback):
        def __init__(self, name):
            self.name = name

        def on_rollout(self, run, rollouts):
            setattr(rollouts, self.name, copy.deepcopy(getattr(rollouts, self.name)))

    untouched = fit(backend=backend, **RUN)["dir"]
    for name in ("log_probs", "values", "actions", "starts", "rewards", "observations"):
        run = fit(backend=backend, callbacks=[Replacing(name)], **RUN)
        assert have_same_weights(untouched, run["dir"]), name


def test_gradients_may_be_cleared_between_minibatches(fit, backend):
    class Clearing(Callback):
        def on_start(self, run):
            run.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())

    norms = [
        fit(backend=backend, callbacks=each, **RUN)["loss/grad_norm"] for each in ([], [Clearing()])
    ]
    assert norms[1] == pytest.approx(norms[0], rel=1e-3)


def test_a_check_does_not_depend_on_whether_its_caller_wants_gradients(fit):
    settings = {"reward_model": "rnd", "backend": "fused", "num_frames": 1536}
    runs = [fit(**settings, callbacks=each)["dir"] for each in ([], [Callback()])]
    assert have_same_weights(*runs)


@pytest.mark.parametrize(
    ("owner", "name"), [(functional, "linear"), (nn.Tanh, "forward"), (torch.Tensor, "square")]
)
def test_a_patch_of_torch_itself_is_followed_by_a_stock_agent(fit, monkeypatch, owner, name):
    original = getattr(owner, name)

    class Patch(Callback):
        def on_update(self, run):
            if run.frames == 2048:
                patches.setattr(owner, name, lambda *given: 2 * original(*given))

    settings = {"num_envs": 2, "rollout_steps": 512, "num_frames": 4096, "minibatch_size": 512}
    losses = []
    for backend in ("fused", "torch"):
        with monkeypatch.context() as patches:
            losses.append(fit(backend=backend, callbacks=[Patch()], **settings)["loss/value"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert fit(**settings)["loss/value"] != pytest.approx(losses[0], rel=1e-3)
