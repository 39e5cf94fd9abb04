"""Each step's `step_infos`, and a method's own tensors, reach rollouts, batches and the buffer."""

from typing import ClassVar

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo import AECEnv, ParallelEnv
from stable_baselines3.common.env_util import make_vec_env

from briskrl import Callback, Trainer, UserError, ppo_loss
from briskrl.algorithms.dqn import DQN
from briskrl.rollouts import RolloutStorage
from briskrl.sampling import worker_side
from briskrl.spaces.layout import Encoding, Layout
from tests.algorithms.conftest import learn  # noqa: F401
from tests.devices import simulators
from tests.devices.conftest import device  # noqa: F401
from tests.helpers import QUICK, Watch, checkpoint_of, have_same_weights, with_loss
from tests.sampling.counting import AT_RESET, CHOICE, COUNT, Counting, cost_from

RAW = {"normalize_obs": False, "step_infos": ["cost"]}
SHORT = RAW | {"rollout_steps": 8, "num_frames": 96, "backend": "torch"}


class Unshared(gym.Wrapper):
    """Vector environments of other libraries keep a step's info across the reset."""

    def __init__(self):
        super().__init__(Counting())

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, dict(info)


class Costs(Watch):
    """Holds each real step's cost to its observation."""

    def __init__(self, key="cost", expected=cost_from):
        super().__init__()
        self.key, self.expected, self.steps = key, expected, 0

    def on_rollout(self, run, rollouts):
        assert rollouts.extras[self.key].shape == rollouts.rewards.shape
        counts = rollouts.real(rollouts.observations["vector"])[:, 0].cpu()
        assert rollouts.real(rollouts.extras[self.key]).cpu().equal(self.expected(counts))
        self.steps += len(counts)


def vector(mode):
    return {"env": lambda: gym.vector.SyncVectorEnv([Unshared] * 4, autoreset_mode=mode)}


SLOW = pytest.mark.slow
IN_WORKERS = {"env": Counting, "num_workers": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"env": Counting, "stagger_steps": 3},
        pytest.param(IN_WORKERS, marks=SLOW),
        pytest.param(IN_WORKERS | {"backend": "fused"}, marks=SLOW),
        pytest.param(IN_WORKERS | {"sampler": "alternating"}, marks=SLOW),
        pytest.param(IN_WORKERS | {"sampler": "async"}, marks=SLOW),
        {"env": lambda: make_vec_env(Unshared, 4)},
        *map(vector, ("NextStep", "SameStep", "Disabled")),
    ],
)
def test_every_sampler_gives_each_steps_own_number(fit, settings, monkeypatch):
    monkeypatch.setattr(worker_side, "_SECONDS_IN_LOCKSTEP", 0)
    fit(**SHORT | settings, callbacks=[costs := Costs()])
    assert costs.steps == 96
    assert {(each.length, each.info["sum/cost"]) for each in costs.episodes} == {(3, 22), (4, 35)}


def test_envpool_gives_its_infos(fit):
    class Elapsed(Callback):
        def on_rollout(self, run, rollouts):
            steps, starts = rollouts.extras["elapsed_step"], rollouts.starts[:-1]
            assert steps[1:].equal(torch.where(starts[1:], 1, steps[:-1] + 1))
            assert steps.max() == 5

    pool = envpool.make_gymnasium("CartPole-v1", num_envs=4, max_episode_steps=5)
    fit(**SHORT | {"step_infos": ["elapsed_step"]}, env=pool, callbacks=[Elapsed()])


class SameStep(simulators.Plain):
    """As Gymnasium lays it out: the ended rows have the reset's info, and masks say what counts."""

    def step(self, actions):
        before = self.counts.clone()
        *result, terminated, truncated, info = super().step(actions)
        ended, cost, is_given = terminated | truncated, 10.0 + before, before != 1
        info |= {"cost": cost.masked_fill(ended, AT_RESET), "_cost": is_given | ended}
        info["final_info"] = {"cost": cost * ended, "_cost": is_given & ended}
        return *result, terminated, truncated, info


class NextStep(simulators.NextStep):
    def step(self, actions):
        cost = cost_from(self.counts).masked_fill(self.ended, AT_RESET)
        return *super().step(actions)[:4], {"cost": cost}


class ResetByIndex(simulators.ManiSkill):
    def reset(self, seed=None, options=None):
        return super().reset(seed, options)[0], {"cost": AT_RESET * self.pay()}

    def step(self, actions):
        cost = cost_from(self.counts)
        return *super().step(actions)[:4], {"cost": cost}


@pytest.mark.parametrize("kind", [SameStep, NextStep, ResetByIndex])
def test_a_simulator_gives_them_on_its_device(fit, device, kind):  # noqa: F811
    def env():
        built = kind(4, device)
        return simulators.ManiSkillTimeLimit(built) if kind is ResetByIndex else built

    evaluation = {"eval_interval": 10**6, "eval_episodes": 4}
    run = fit(**SHORT, **evaluation, env=env, device=device, callbacks=[costs := Costs()])
    assert {(each.length, each.info["sum/cost"]) for each in costs.episodes} == {(2, 10), (3, 22)}
    assert run["eval/sum/cost"] == 16


@pytest.mark.parametrize("settings", [{"env": Counting}, vector("SameStep")])
def test_an_info_that_is_not_one_number_is_refused(fit, settings, monkeypatch):
    monkeypatch.setattr("tests.sampling.counting.cost_from", lambda count: "high")
    with pytest.raises(UserError, match=r"info\['cost'\] is .*not one number"):
        fit(**SHORT | settings)


def test_numpys_flags_count_though_gymnasium_keeps_them_as_objects(fit, monkeypatch):
    costs = Costs(expected=lambda counts: (counts != 1).float())
    monkeypatch.setattr("tests.sampling.counting.cost_from", lambda count: np.bool_(count != 1))
    fit(**SHORT | vector("SameStep"), callbacks=[costs])


class Seats:
    metadata: ClassVar = {"name": "seats"}
    possible_agents: ClassVar = ["a", "b"]

    def observation_space(self, agent):
        return COUNT

    def action_space(self, agent):
        return CHOICE


class Turns(Seats, AECEnv):
    """Each sees the game's count of moves, and an agent's info has the cost of its last move."""

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.count = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {"cost": AT_RESET} for agent in self.agents}

    def observe(self, agent):
        return np.full(1, self.count, np.float32)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.infos[self.agent_selection] = {"cost": cost} if (cost := cost_from(self.count)) else {}
        self.count += 1
        self.terminations = dict.fromkeys(self.agents, self.count == 5)
        self.agent_selection = "ab"[self.count % 2]


class AtOnce(Seats, ParallelEnv):
    """The second agent moves only at even counts, and is charged at every step."""

    def reset(self, seed=None, options=None):
        self.agents, self.count = ["a", "b"], 0
        return self.seen(), {agent: {"cost": AT_RESET} for agent in self.agents}

    def seen(self):
        return {agent: np.full(1, self.count, np.float32) for agent in "ab"[: 2 - self.count % 2]}

    def step(self, actions):
        self.count += 1
        ends, infos = dict.fromkeys("ab", self.count == 4), {"b": {"cost": self.count}}
        self.agents = [] if self.count == 4 else self.agents
        return self.seen(), dict.fromkeys("ab", 0), ends, dict.fromkeys("ab", False), infos


@pytest.mark.parametrize(("limit", "sums"), [(None, {36, 13}), (4, {22, 13})])
def test_a_move_gets_the_info_of_its_agents_next_turn(fit, limit, sums):
    fit(**SHORT, env=Turns, max_episode_steps=limit, callbacks=[costs := Costs()])
    assert costs.steps > 80
    assert {each.info["sum/cost"] for each in costs.episodes} == sums


def test_a_move_gets_all_infos_until_the_next(fit):
    class Second(Callback):
        def on_rollout(self, run, rollouts):
            costs, is_real = rollouts.extras["cost"], torch.from_numpy(~rollouts.void)
            assert not costs[:, ::2].any()
            assert set(costs[:, 1::2][is_real[:, 1::2]].tolist()) == {1 + 2, 3 + 4}

    fit(**SHORT | {"rollout_steps": 7}, env=AtOnce, callbacks=[Second()])


@pytest.mark.slow
@pytest.mark.parametrize("env", [Counting, Turns])
@pytest.mark.parametrize("keys", [(["cost"], []), ([], ["cost"]), (["cost"], ["cost"])])
def test_step_infos_change_nothing_else_even_across_a_resume(fit, env, keys):
    settings = SHORT | {"env": env}
    plain = fit(**settings | {"step_infos": []})
    first = fit(**settings | {"step_infos": keys[0], "num_frames": 32})
    fit(**settings | {"step_infos": keys[1]}, log_dir=first["dir"])
    assert have_same_weights(plain["dir"], first["dir"])
    assert "cost" not in repr(checkpoint_of(first["dir"])["layout"])


def test_a_search_names_why_it_has_none():
    class Reading(Callback):
        def on_rollout(self, run, rollouts):
            rollouts.extras["cost"]

    settings = {"algorithm": "alphazero", "env": "openspiel:tic_tac_toe", "backend": "torch"}
    settings |= {
        key: QUICK[key] for key in ("num_envs", "num_workers", "eval_interval", "use_wandb")
    }
    with pytest.raises(UserError, match="a search keeps only"):
        Trainer.train(**settings, **RAW, search={"simulations": 2}, callbacks=[Reading()])


def test_what_is_assigned_is_copied_into_the_same_memory():
    layout = Layout(COUNT, CHOICE, Encoding(step_infos=["cost"]))
    rollouts, given = RolloutStorage(2, 3, layout, 0, torch.device("cpu")), np.arange(6.0)
    own = rollouts.extras.setdefault("own", given.reshape(2, 3))
    rollouts.extras["own"] = own.flip(0)
    rollouts.extras |= {"own": own + 1}
    rollouts.extras = {"own": 2 * own}
    assert rollouts.extras["own"] is own and own.dtype == torch.float32
    assert given.tolist() == [0, 1, 2, 3, 4, 5]
    batch = rollouts.batch(torch.tensor([5, 0, 1]), 0, torch.tensor([0, 2]))
    assert {name: each.tolist() for name, each in batch.extras.items()} == {
        "cost": [0, 0],
        "own": [6, 10],
    }
    for wrong in (torch.zeros(3, 3), torch.zeros(6), 1.0):
        with pytest.raises(UserError, match=r"extras\['own'\].*\(2, 3, \.\.\.\)"):
            rollouts.extras.update(own=wrong)


class Setting(Callback):
    """Gives each step a pair of numbers that differs from one rollout to the next."""

    def __init__(self, how):
        self.how = how

    def on_start(self, run):
        if self.how == "after the targets":
            run.rollouts.after_targets = lambda rollouts: self.set(run, rollouts)

    def on_rollout(self, run, rollouts):
        if self.how != "after the targets":
            self.set(run, rollouts)

    def set(self, run, rollouts):
        pairs = torch.stack([rollouts.values[:-1], 0 * rollouts.rewards + run.frames], dim=2)
        if self.how == "in place":
            rollouts.extras.setdefault("pairs", torch.zeros_like(pairs)).copy_(pairs)
        else:
            rollouts.extras["pairs"] = pairs


def reading_loss(agent, batch, settings):
    values, frames = batch.extras["pairs"].unbind(1)
    advantages = batch.advantages - 0.1 * batch.extras["cost"] * frames / 100
    loss, statistics = ppo_loss(agent, batch._replace(advantages=advantages), settings)
    error = (values - batch.values).abs().max()
    return loss, statistics | {"frames": frames.mean(), "error": error}


def assert_same_learning(first, second):
    ours, theirs = (checkpoint_of(run["dir"])["agent"] for run in (first, second))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def fit_reading(fit, how, **settings):
    callbacks = [Setting(how), watch := Watch()]
    settings = SHORT | {"env": Counting, "num_frames": 256} | settings
    run = fit(with_loss(reading_loss), **settings, callbacks=callbacks)
    assert [each["loss/frames"] for each in watch.updates] == list(range(32, 257, 32))
    assert not any(each["loss/error"] for each in watch.updates)
    return run


@pytest.mark.slow
@pytest.mark.parametrize("how", ["anew", "in place", "after the targets"])
def test_the_tape_reads_an_extra_that_did_not_exist_at_the_start(fit, how, monkeypatch, capsys):
    plain = fit_reading(fit, how)
    monkeypatch.setattr("briskrl.backends.tape.step.TapeGradientStep._backward_in_pytorch", None)
    fused = fit_reading(fit, how, backend="fused")
    assert fused["backend"] == "fused"
    assert "now runs in PyTorch" not in capsys.readouterr().err
    assert_same_learning(plain, fused)


@SLOW
def test_a_graph_reads_it_too(fit, device, monkeypatch, capsys):  # noqa: F811
    settings = {"device": device, "backend": "auto"}
    plain = fit_reading(fit, "anew", **settings, cuda_graphs=False)
    monkeypatch.setattr("briskrl.backends.torch_step.TorchGradientStep._backward_in_pytorch", None)
    graphed = fit_reading(fit, "anew", **settings, cuda_graphs=True)
    assert "learning as CUDA graphs" in capsys.readouterr().err
    assert_same_learning(plain, graphed)


def test_an_obstacle_behind_a_missing_extra_is_told(fit, capsys):
    def loss(agent, batch, settings):
        scale = 2 if batch.extras["pairs"].sum().item() > 0 else 1
        return scale * ppo_loss(agent, batch, settings)[0], {}

    fit(with_loss(loss), **SHORT | {"backend": "auto"}, env=Counting, callbacks=[Setting("anew")])
    assert "learning now runs in PyTorch" in capsys.readouterr().err


def test_a_misspelt_name_is_refused(fit, backend):
    def loss(agent, batch, settings):
        return ppo_loss(agent, batch._replace(advantages=batch.extras["cots"]), settings)

    with pytest.raises(UserError, match=r"no extras\['cots'\]. Did you mean cost"):
        fit(with_loss(loss), **SHORT | {"backend": backend}, env=Counting)


@SLOW
@pytest.mark.parametrize("settings", [{"env": Counting}, vector("NextStep")])
def test_a_key_that_no_info_has_is_refused(fit, settings):
    with pytest.raises(UserError, match=r"name the info 'costs'.*Did you mean cost\?"):
        fit(**SHORT | settings | {"step_infos": ["cost", "costs"]})


class Doubling(Watch):
    def on_rollout(self, run, rollouts):
        rollouts.extras["doubled"] = 2 * rollouts.observations["vector"][:-1]


def drawn_from(watch):
    buffer = watch.run.learner.replay_buffer
    rows = np.flatnonzero(buffer.ring.is_drawable)
    return buffer.reader({"rows": torch.from_numpy(rows)}, None)


IDLE = RAW | {"env": Counting, "backend": "torch", "num_frames": 200}
SMALL_BUFFER = {"size": 120, "start": 10**6}


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_transition_has_those_of_its_first_step(learn, num_envs):  # noqa: F811
    buffer = SMALL_BUFFER | {"n_step": 3}
    learn("dqn", **IDLE, num_envs=num_envs, replay_buffer=buffer, callbacks=[watch := Doubling()])
    batch = drawn_from(watch)
    assert batch.extras["cost"].equal(cost_from(batch.observations["vector"][:, 0]))
    assert batch.extras["doubled"].equal(2 * batch.observations["vector"])


def test_a_sequence_has_those_after_its_burn_in(learn):  # noqa: F811
    learn("r2d1", **IDLE, num_envs=1, replay_buffer=SMALL_BUFFER, callbacks=[watch := Watch()])
    batch = drawn_from(watch)
    counts = batch.observations["vector"].view(-1, len(batch.state))[2:6]
    assert (batch.counts * batch.extras["cost"]).equal(batch.counts * cost_from(counts))


def charging():
    class Charged(DQN):
        def loss(self, agent, batch, settings):
            charge = 0.01 * batch.extras["cost"] + 0.1 * batch.extras["doubled"][:, 0]
            return super().loss(agent, batch._replace(returns=batch.returns - charge), settings)

    class Own(Trainer):
        @classmethod
        def build_learner(cls):
            return super().build_learner(learner_class=Charged)

    return Own


@pytest.mark.slow
@SLOW
def test_a_loss_on_the_buffers_extras_is_fused_and_resumes_exactly(learn):  # noqa: F811
    def run(**settings):
        settings = IDLE | {"num_frames": 400, "backend": "fused"} | settings
        return learn("dqn", trainer, **settings, callbacks=[Doubling()])

    trainer = charging()
    plain = run(backend="torch")
    whole, first = run(), run(num_frames=200)
    assert run(log_dir=first["dir"])["backend"] == "fused"
    assert have_same_weights(whole["dir"], first["dir"])
    assert_same_learning(plain, whole)


@pytest.mark.slow
@SLOW
def test_a_buffer_on_a_device_has_them_in_a_graph(learn, device):  # noqa: F811
    settings = IDLE | {"backend": "auto", "device": device, "callbacks": [Doubling()]}
    assert_same_learning(
        *(learn("dqn", charging(), **settings, cuda_graphs=x) for x in (False, True))
    )


@SLOW
def test_a_buffer_offers_a_new_key_once_all_its_steps_have_it(learn):  # noqa: F811
    def run(frames, keys):
        settings = IDLE | {"num_frames": frames, "step_infos": keys, "log_dir": "run"}
        learn("dqn", **settings, replay_buffer=SMALL_BUFFER, callbacks=[watch := Watch()])
        return drawn_from(watch)

    run(200, ["cost"])
    assert not run(210, []).extras
    for frames in (230, 250):
        with pytest.raises(UserError, match="holds steps without it"):
            run(frames, ["cost"]).extras["cost"]
    for frames in (320, 330):
        batch = run(frames, ["cost"])
        assert batch.extras["cost"].equal(cost_from(batch.observations["vector"][:, 0]))


def test_a_dataset_in_the_buffer_gives_no_zeros(learn):  # noqa: F811
    counts = np.arange(12, dtype=np.float32)[:, None] % 3
    ends = counts[:, 0] == 2
    steps = {"actions": np.zeros(12, int), "rewards": np.zeros(12), "terminals": ends}
    np.savez("data.npz", observations=counts, next_observations=counts + 1, **steps)
    settings = IDLE | {"num_frames": 20, "dataset": {"path": "data.npz", "check": False}}
    learn("dqn", **settings, replay_buffer=SMALL_BUFFER, callbacks=[watch := Watch()])
    with pytest.raises(UserError, match="a dataset's"):
        drawn_from(watch).extras["cost"]
