"""Ways in which a recorded step could part from its code, each held to backend=torch."""

import logging
import math
import types

import pytest
import torch
from torch import nn

from briskrl import Callback, RewardModel, Trainer, ppo_loss
from briskrl.algorithms.sac import SAC
from briskrl.backends.checks import StaleSteps
from briskrl.backends.tape.recording import Recording
from tests.backends.holders import HOLDERS
from tests.backends.programs import ROUNDING, gap
from tests.backends.test_methods import ON_POLICY, WITH_DQN, WITH_SAC, with_learner
from tests.helpers import checkpoint_of, have_same_weights, with_loss

PPO = ON_POLICY | {"num_frames": 384, "ppo_epoch": 2}
SHORT_ROLLOUTS = PPO | {"rollout_steps": 16, "ppo_epoch": 1, "num_frames": 4800}


def calling(**methods):
    static = {name: staticmethod(each) for name, each in methods.items()}
    return {"callbacks": [type("Calling", (Callback,), static)()]}


def with_term(term):
    def loss(agent, batch, settings):
        total, statistics = ppo_loss(agent, batch, settings)
        return total + term(agent), statistics

    return with_loss(loss)


def size(agent):
    return agent.actor[0].weight.square().sum()


def data_assigned_at_each_step():
    class Clipped(SAC):
        def learn(self, drawn):
            super().learn(drawn)
            for each in self.agent.parameters():
                each.data = each.data.clamp(-10, 10)

    return with_learner(Clipped), WITH_SAC


def data_assigned_once_within_an_iteration():
    def shrink(run):
        if run.frames == 210:
            for each in run.agent.parameters():
                each.data = 0.9 * each.data

    return Trainer, WITH_SAC | calling(on_rollout=shrink)


def data_assigned_to_targets():
    class Polyak(SAC):
        def update_target(self, tau):
            pairs = self.target["critic"].parameters(), self.agent.critic.parameters()
            for target, source in zip(*pairs, strict=True):
                target.data = 0.8 * target.data + 0.2 * source.data

    return with_learner(Polyak), WITH_SAC


def a_target_with_a_new_parameter():
    def renew(run):
        if run.frames == 210:
            layer = run.learner.target["critic"]
            name, old = next(layer.named_parameters())
            owner, _, last = name.rpartition(".")
            setattr(layer.get_submodule(owner), last, nn.Parameter(old * 0, requires_grad=False))

    return Trainer, WITH_SAC | calling(on_rollout=renew) | {"sac": {"tau": 0.2}}


def a_multiplier_that_is_no_parameter():
    log_multiplier = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.Adam([log_multiplier], 0.3)

    def term(agent):
        excess = size(agent).detach() - 1
        return 0.1 * log_multiplier.exp().detach() * size(agent) - log_multiplier * excess

    return with_term(term), PPO | calling(
        on_update=lambda _: (optimizer.step(), optimizer.zero_grad())
    )


def a_batch_with_a_gradient():
    class Model(RewardModel):
        def __init__(self):
            super().__init__()
            self.encode, self.guess = nn.Linear(3, 4), nn.Linear(4, 3)
            self.optimizer = torch.optim.Adam(self.parameters(), 1e-2)

        def forward(self, experience):
            return self.guess(self.encode(experience.observations["vector"])).square().mean(1)

        def loss(self, batch):
            return (self.guess(batch["code"]) - batch["next"]).square().mean(), {}

        def update(self, experience):
            code = self.encode(experience.observations["vector"])
            self.learn({"code": code, "next": experience.next_observations["vector"]})

    return Trainer, PPO | {"reward_model": Model}


def an_anchor_on_a_parameter():
    def note(run):
        for each in run.agent.parameters():
            each.anchor = each.detach().clone()

    def term(agent):
        return 10 * sum((each - each.anchor).square().sum() for each in agent.parameters())

    return with_term(term), PPO | calling(on_start=note, on_update=note)


def an_anchor_under_a_computed_name():
    def note(run):
        for position, each in enumerate(run.agent.parameters()):
            setattr(run.agent, f"mean_{position}", each.detach().clone())

    def term(agent):
        pairs = enumerate(agent.parameters())
        return 10 * sum((x - getattr(agent, f"mean_{n}")).square().sum() for n, x in pairs)

    return with_term(term), PPO | calling(on_start=note, on_update=note)


def a_mask_that_a_hook_reads():
    def start(run):
        weight = run.agent.actor[0].weight
        weight.mask = torch.ones_like(weight)
        weight.register_hook(lambda slope: slope * weight.mask)

    def prune(run):
        weight = run.agent.actor[0].weight
        weight.mask = torch.zeros_like(weight)

    return Trainer, PPO | calling(on_start=start, on_update=prune)


def a_disabled_train():
    def encoder():
        network = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8)).eval().requires_grad_(False)
        network.train = lambda mode=True: network
        return network

    return Trainer, PPO | {"encoder": encoder}


def dropout_in_torchscript():
    def encoder():
        return torch.jit.script(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.3)))

    return Trainer, PPO | {"encoder": encoder}


def dropout_added_later():
    def add(run):
        if run.frames == 128:
            run.agent.trunk.append(nn.Dropout(0.3))

    return Trainer, PPO | calling(on_update=add)


def batch_norm_in_a_callback():
    @torch.no_grad()
    def bonus(run):
        features = run.agent.encoder.module(run.rollouts.observations["vector"].flatten(0, 1))
        run.rollouts.rewards.add_(features.square().mean())

    def encoder():
        return nn.Sequential(nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8))

    return Trainer, WITH_SAC | calling(on_rollout=bonus) | {"encoder": encoder}


def a_branch_within_a_bare_except():
    def term(agent):
        try:
            return size(agent) if agent.log_std.abs().max() > 0.005 else 0.0
        except:  # noqa: E722
            return 0.0

    return with_term(term), PPO


def a_split_by_a_tensor():
    class Split(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            first, *_ = torch.tensor_split(x, 2 + (x.sum() > 0).long().view(1), 1)
            return x - first.mean(1, True)

    return Trainer, PPO | {"encoder": lambda: Split(3, 8)}


def a_penalty_from_the_clipped_gradient():
    weights = {}

    def note(run):
        for each in run.agent.parameters():
            weights[each] = torch.zeros_like(each) if each.grad is None else 100 * each.grad**2

    def term(agent):
        return sum((weights[each] * each.square()).sum() for each in agent.parameters())

    return with_term(term), PPO | calling(on_start=note, on_update=note)


def an_operation_whose_error_is_caught():
    jitter = torch.ones(())

    def term(agent):
        try:
            return torch.linalg.cholesky(jitter * torch.eye(2)).sum() * size(agent)
        except RuntimeError:
            return 0.0

    return with_term(term), PPO | calling(on_update=lambda _: jitter.neg_())


def a_layer_that_grows_in_place():
    def grow(run):
        first, _, second, *_ = run.agent.actor
        grown = [(first.weight, (0, 0, 0, 4)), (first.bias, (0, 4)), (second.weight, (0, 4))]
        for each, padding in grown if run.frames == 128 else ():
            each.data, each.grad = nn.functional.pad(each.data, padding, value=0.01), None
            del run.optimizer.state[each]

    return Trainer, PPO | calling(on_update=grow)


def a_move_that_is_carried_into_the_next_rollout():
    return Trainer, PPO | {"env": "examples.custom_game:Nim"}


PROGRAMS = [
    a_penalty_from_the_clipped_gradient,
    an_operation_whose_error_is_caught,
    a_layer_that_grows_in_place,
    a_move_that_is_carried_into_the_next_rollout,
    data_assigned_at_each_step,
    data_assigned_once_within_an_iteration,
    data_assigned_to_targets,
    a_target_with_a_new_parameter,
    a_multiplier_that_is_no_parameter,
    a_batch_with_a_gradient,
    an_anchor_on_a_parameter,
    an_anchor_under_a_computed_name,
    a_mask_that_a_hook_reads,
    a_disabled_train,
    dropout_in_torchscript,
    dropout_added_later,
    batch_norm_in_a_callback,
    a_branch_within_a_bare_except,
    a_split_by_a_tensor,
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("program", PROGRAMS)
def test_it_agrees(program):
    assert gap(program)[0] < ROUNDING


@pytest.mark.slow
def test_a_step_that_would_be_recorded_each_time_names_its_line():
    class Annealed(SAC):
        def actor_loss(self, agent, batch, settings):
            loss, statistics = super().actor_loss(agent, batch, settings)
            return loss * math.exp(-self.updates / 100), statistics

    distance, said = gap(lambda: (with_learner(Annealed), WITH_SAC))
    line = Annealed.actor_loss.__code__.co_firstlineno + 2
    assert distance < ROUNDING
    assert f"now runs in PyTorch, since test_agreement.py:{line} " in said


def test_everyday_lines_stay_fused_and_keep_their_meaning(tmp_path):
    limit = torch.tensor(math.inf)

    def loss(agent, batch, settings):
        total, statistics = ppo_loss(agent, batch, settings)
        assert (total < limit).all(), "too large"
        logging.getLogger(__name__).debug("loss %s", total)
        return total, statistics | {"percent": 100 * torch.full((), 0.25).item()}

    summary = with_loss(loss).train(**PPO, log_dir=tmp_path / "first")
    assert summary["backend"] == "fused" and summary["loss/percent"] == 25
    lower = calling(on_update=lambda _: limit.fill_(-math.inf))
    with pytest.raises(AssertionError, match="too large"):
        with_loss(loss).train(**PPO | lower, log_dir=tmp_path / "second")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [PPO, WITH_SAC, WITH_DQN, PPO | {"reward_model": "rnd"}])
def test_a_run_with_no_code_of_the_users_is_never_checked(settings, tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(Recording, "repeat", lambda *given: checked.append(given))
    assert Trainer.train(**settings, log_dir=tmp_path)["backend"] == "fused"
    assert not checked


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_a_statistic_that_changes_in_place_is_a_mean_over_the_steps(backend, tmp_path):
    count = torch.zeros(())

    def loss(agent, batch, settings):
        total, statistics = ppo_loss(agent, batch, settings)
        return total, statistics | {"count": count.add_(1)}

    summary = with_loss(loss).train(**PPO | {"num_frames": 1}, backend=backend, log_dir=tmp_path)
    assert summary["loss/count"] == (1 + count.item()) / 2


@pytest.mark.parametrize("settings", [WITH_DQN, WITH_SAC])
def test_a_pass_over_next_observations_moves_no_statistics(settings, tmp_path):
    def encoder(observation_space):
        return nn.Sequential(nn.BatchNorm1d(*observation_space.shape))

    def check(run):
        (layer,) = run.agent.encoder.module
        delay = getattr(run.learner.settings, "policy_delay", 1)
        assert layer.num_batches_tracked == run.learner.updates // delay > 0

    summary = Trainer.train(**settings | calling(on_end=check), encoder=encoder, log_dir=tmp_path)
    assert summary["backend"] == "fused"


@pytest.mark.slow
def test_checks_change_no_bit(tmp_path):
    Trainer.train(**WITH_SAC, log_dir=tmp_path / "plain")
    Trainer.train(**WITH_SAC | calling(on_rollout=lambda _: None), log_dir=tmp_path / "checked")
    assert have_same_weights(tmp_path / "plain", tmp_path / "checked")


def _hidden_change(at):
    read, write = HOLDERS["cached_function"](types.SimpleNamespace())
    follow = lambda run: write(1.0) if run.frames >= at and not read() else None  # noqa: E731
    return with_term(lambda agent: read() * size(agent)), calling(on_start=follow, on_update=follow)


@pytest.mark.slow
def test_steps_that_missed_a_change_stop_the_run_and_are_not_saved(tmp_path):
    trainer, callbacks = _hidden_change(3500)
    with pytest.raises(StaleSteps, match=r"test_agreement.py:\d+ computes.*backend=torch"):
        trainer.train(**SHORT_ROLLOUTS | callbacks, log_dir=tmp_path)
    assert 0 < checkpoint_of(tmp_path)["frames"] < 3500
    trainer, callbacks = _hidden_change(3500)
    summary = trainer.train(**SHORT_ROLLOUTS | callbacks, log_dir=tmp_path, backend="torch")
    assert summary["frames"] == SHORT_ROLLOUTS["num_frames"]


@pytest.mark.slow
@pytest.mark.parametrize("frames", [128, 256, 640])
def test_a_run_leaves_the_tape_at_the_same_step_if_it_is_resumed(frames, tmp_path):
    def train(folder, **more):
        state = types.SimpleNamespace(frames=0)
        follow = lambda run: setattr(state, "frames", run.frames)  # noqa: E731
        trainer = with_term(lambda agent: math.exp(-state.frames / 500) * size(agent))
        settings = PPO | calling(on_start=follow, on_update=follow) | {"num_frames": 896}
        settings |= {"schedule": {"learning_rate": "constant"}, "log_dir": tmp_path / folder}
        trainer.train(**settings | more)

    train("whole")
    train("parts", num_frames=frames)
    train("parts")
    assert have_same_weights(tmp_path / "whole", tmp_path / "parts")
