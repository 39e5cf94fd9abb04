"""A batched environment on the tape gives PyTorch's results, and resumes bit for bit."""

import ctypes
import dataclasses
import enum
import random
import socket
from itertools import chain
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl import Callback, UserError, train
from briskrl.sampling.device_step import DeviceStep
from briskrl.sampling.evaluation import EvaluationSampler
from examples.batched_env import Pucks
from examples.tensor_envs import CartPoles, Pendulums
from tests.devices import simulators
from tests.devices.test_simulators import Choices
from tests.helpers import Watch, checkpoint_of, rows

ON_THE_TAPE = "the environment is on the tape"
SMALL = {"num_envs": 3, "rollout_steps": 40, "minibatch_size": 120, "ppo_epoch": 1}
SMALL |= {"num_frames": 360, "hidden_size": 8}


class Walk:
    """Each environment walks until it is far from home, or for 7 steps."""

    single_observation_space = spaces.Box(-np.inf, np.inf, (2,))
    single_action_space = spaces.Discrete(2)
    stride = 0.3

    def __init__(self, num_envs):
        self.num_envs, self.generator = num_envs, torch.Generator()

    def draw(self):
        return torch.rand(self.num_envs, 2) - 0.5

    def reset(self, seed=None):
        torch.manual_seed(seed)
        self.generator.manual_seed(seed)
        self.place, self.age = self.draw(), torch.zeros(self.num_envs, dtype=torch.long)
        return self.place, {}

    def move(self, actions):
        self.place = self.place + self.stride * (2 * actions[:, None] - 1)

    def renew(self, done):
        self.place = torch.where(done[:, None], self.draw(), self.place)
        self.age *= ~done

    def step(self, actions):
        self.move(actions)
        self.age += 1
        terminated, truncated = self.place[:, 0].abs() > 1.2, self.age >= 7
        info = {"final_obs": self.place.clone(), "age": self.age.clone(), "success": terminated}
        rewards = self.place.sum(dim=1)
        self.renew(terminated | truncated)
        return self.place, rewards, terminated, truncated, info


def walk(**members):
    return type("Walk", (Walk,), members)


def own_generator(self):
    return torch.rand(self.num_envs, 2, generator=self.generator) - 0.5


def many_draws(self):
    size, own = (self.num_envs, 2), {"generator": self.generator}
    noise = torch.randn(size, **own) + torch.randint(-1, 2, size) + torch.empty(size).exponential_()
    noise += torch.bernoulli(noise.sigmoid()) + torch.normal(noise, 0.5, **own)
    noise += torch.distributions.Normal(noise, noise.abs() + 1).sample()
    return 0.02 * noise + torch.empty(size[::-1]).T.uniform_(-0.2, 0.3)


def uniform_draws(self):
    place = torch.empty(self.num_envs, 2).uniform_(-0.4, 0.1)
    place[:, 1].uniform_()
    return place + 0.1 * torch.rand_like(place)


def unused_draw(self):
    like = torch.rand(self.num_envs, 5)
    return torch.rand(*like.shape).argsort(dim=1)[:, :2] / 9


def if_any(self, done):
    if done.any():
        Walk.renew(self, done)


def by_mask(self, done):
    if done.any().item():
        self.place[done] = 0.5 * self.draw()[done]
        self.age[done] = 0


def by_count(self, done):
    if done.any():
        self.place[done] = torch.rand(int(done.sum()), 2) - 0.5
        self.age[done] = 0


def by_indices(self, done):
    indices = done.nonzero().flatten()
    if len(indices) > 0:
        self.place[indices], self.age[indices] = torch.randn(len(indices), 2) / 9, 0
        self.stride = 0.3 + 0.01 * len(indices)


def as_isaac_lab(self, done):
    indices = done.nonzero(as_tuple=False).squeeze(-1)
    if len(indices) > 0 or len(torch.where(done)[0]):
        self.place[indices], self.age[indices] = 0.1, 0


def noisy_move(self, actions):
    Walk.move(self, actions)
    self.place = self.place + 0.1 * torch.randn_like(self.place)


def sorted_move(self, actions):
    assert (actions >= 0).all()
    Walk.move(self, actions)
    self.place = self.place.sort(dim=1).values


class FinalsAtEndings(Walk):
    def step(self, actions):
        *outcome, info = super().step(actions)
        return *outcome, info if (outcome[2] | outcome[3]).any() else {}


class Pair(NamedTuple):
    place: torch.Tensor
    age: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Frozen:
    pair: Pair


class Nested(Walk):
    """It replaces a dataclass, and a dict that it first makes in a step."""

    place = property(lambda self: self.state.pair.place)
    age = property(lambda self: self.state.pair.age)

    def reset(self, seed=None):
        self.generator.manual_seed(seed)
        self.state = Frozen(Pair(own_generator(self), torch.zeros(self.num_envs).int()))
        return self.place, {}

    def step(self, actions):
        place, age = self.place + 0.1 * actions[:, None], self.age + 1
        done, self.info = age >= 5, {"final_obs": place, "log": {"far": place.mean(), "n": 2}}
        place = torch.where(done[:, None], own_generator(self), place)
        self.state = Frozen(Pair(place, age * ~done))
        return place, place[:, 0], done & False, done, self.info


class Views(Walk):
    """As legged_gym does, it keeps views of one buffer. It has a network, and a finaliser."""

    closed = 0

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.buffer, self.physics = torch.zeros(num_envs, 4), torch.nn.Linear(2, 2)
        self.place, self.speed = self.buffer[:, :2], self.buffer[:, 2:]
        self.age, self.push = torch.zeros(num_envs), self.move

    def reset(self, seed=None):
        torch.manual_seed(seed)
        self.renew(torch.ones(self.num_envs, dtype=torch.bool))
        return self.place, {}

    def move(self, actions):
        self.speed += 0.1 * self.physics(self.place).tanh() + 0.1 * actions[:, None]
        self.place += self.speed

    def renew(self, done):
        self.buffer.copy_(torch.where(done[:, None], self.draw().repeat(1, 2) / 5, self.buffer))
        self.age.masked_fill_(done, 0)

    def __del__(self):
        Views.closed += 1


class Pictures(Walk):
    single_observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (1, 16, 16), np.uint8), cell=spaces.Discrete(8)
    )

    def seen(self):
        shade = (self.age.view(-1, 1, 1, 1) + torch.arange(16)).expand(-1, 1, 16, 16)
        return {"picture": shade.to(torch.uint8), "cell": self.age.clone()}

    def reset(self, seed=None):
        super().reset(seed)
        return self.seen(), {}

    def step(self, actions):
        _, *outcome, _ = super().step(actions)
        return self.seen(), *outcome, {}


RECORDED = {
    "the global generator": Walk,
    "its own generator": walk(draw=own_generator),
    "many kinds of draw": walk(draw=many_draws),
    "uniform draws": walk(draw=uniform_draws),
    "a draw that is not used": walk(draw=unused_draw),
    "finals only at an ending": FinalsAtEndings,
    "if any": walk(renew=if_any),
    "if any, with normals": walk(renew=if_any, draw=many_draws),
    "a reset by mask": walk(renew=by_mask, draw=own_generator),
    "an operation with no rule": walk(move=sorted_move),
    "nested state": Nested,
    "views": Views,
    "pictures": Pictures,
    "masks": Choices,
    "next step": simulators.NextStep,
    "rsl_rl": simulators.VecEnv,
    "groups": Pucks,
    "pendulums": Pendulums,
}
PARTLY = {
    "a reset by count": walk(renew=by_count),
    "a reset by indices": walk(renew=by_indices),
    "as Isaac Lab": walk(renew=as_isaac_lab),
    "noise and a reset": walk(renew=if_any, move=noisy_move),
}


class Keep(Watch):
    def __init__(self):
        super().__init__()
        self.kept = []

    def on_rollout(self, run, rollouts):
        names = "starts", "actions", "rewards", "terminated", "truncated", "final_values"
        kept = {name: getattr(rollouts, name).clone() for name in names}
        kept |= {"next": rollouts.next_observations(), "void": torch.tensor(rollouts.void)}
        self.kept.append(kept | {k: x.clone() for k, x in rollouts.extras.items()})


def assert_same_runs(fit, env, callbacks=list, **settings):
    ours, theirs = Keep(), Keep()
    for keep, backend in ((ours, "fused"), (theirs, "torch")):
        fit(env=env, backend=backend, callbacks=[keep, *callbacks()], **SMALL | settings)
    torch.testing.assert_close(ours.kept, theirs.kept, rtol=1e-3, atol=1e-3)
    assert ours.episodes or env is Pendulums
    for one, other in zip(ours.episodes, theirs.episodes, strict=True):
        assert (one.length, one.success) == (other.length, other.success)
        assert one.return_ == pytest.approx(other.return_, abs=1e-3)
        torch.testing.assert_close(one.info, other.info, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", RECORDED | PARTLY)
def test_it_plays_what_pytorch_does(fit, capsys, name):
    assert_same_runs(fit, (RECORDED | PARTLY)[name], observe_previous_action=name == "masks")
    said = capsys.readouterr().err
    assert ON_THE_TAPE in said and "now runs in PyTorch" not in said
    if name != "masks":  # pytest has rewritten its assert, which could not be recorded failing
        assert ("Some steps run in PyTorch" in said) == (name in PARTLY)


def test_sums_of_infos_and_any_success_are_pytorchs(fit):
    assert_same_runs(fit, walk(renew=if_any), step_infos=["age"], success_rule="any")


@pytest.mark.parametrize("name", ["the global generator", "if any", "a reset by mask"])
def test_only_the_first_step_is_pytorchs(fit, monkeypatch, name):
    steps, step = [], DeviceStep.__call__
    monkeypatch.setattr(DeviceStep, "__call__", lambda own, n: steps.append(n) or step(own, n))
    fit(env=RECORDED[name], **SMALL)
    assert steps == [0]


def test_no_copy_is_finalised(fit):
    env, before = Views(3), Views.closed
    fit(env=env, **SMALL)
    assert Views.closed == before


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDED | PARTLY)
def test_it_resumes_bit_for_bit(fit, capsys, name):
    settings = SMALL | {"env": (RECORDED | PARTLY)[name], "rollout_steps": 13, "minibatch_size": 39}
    if name == "groups":
        settings |= {"recurrent": "gru", "recurrent_size": 4, "stagger_steps": 50}
    whole = fit(**settings | {"num_frames": 195})
    for frames in (39, 117, 195):
        parts = fit(log_dir="parts", **settings | {"num_frames": frames})
    for key in ("agent", "sampler"):
        states = [checkpoint_of(each["dir"])[key] for each in (whole, parts)]
        for state in states:
            state.get("simulator", {}).pop("changes", None)
        np.testing.assert_equal(*map(_plain, states))
    said = capsys.readouterr().err
    assert "fresh" not in said and "would lose" not in said


def _plain(state):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, dict(state))


@pytest.mark.slow
def test_an_off_policy_run_resumes_bit_for_bit(fit):
    settings = {"algorithm": "dqn", "env": CartPoles, "num_envs": 2, "hidden_size": 8}
    settings |= {"replay_buffer": {"start": 50}, "minibatch_size": 8, "rollout_steps": 1}
    quiet = {"use_wandb": False, "html_report": False, "eval_interval": None}
    train(log_dir="whole", num_frames=600, **settings, **quiet)
    for frames in (200, 600):
        train(log_dir="parts", num_frames=frames, **settings, **quiet)
    agents = (checkpoint_of(each)["agent"] for each in ("whole", "parts"))
    torch.testing.assert_close(*agents, rtol=0, atol=0)


def test_constants_stay_out_of_the_checkpoint(fit):
    class Tables(Walk):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.prices = torch.arange(10.0**6)

        def move(self, actions):
            self.place = self.place + self.prices[self.age, None] / 20

    saved = checkpoint_of(fit(env=Tables, **SMALL)["dir"])["sampler"]["simulator"]["changes"]
    assert saved["places"].keys() == {("place",), ("age",)}


SCALE = [1.0]


@pytest.mark.parametrize("what", ["number", "class", "global", "tensor", "state", "method"])
def test_what_a_callback_changes_is_followed(fit, capsys, monkeypatch, what):
    class Scaled(Walk):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.wind, self.gain = torch.zeros(2), 1.0

        def move(self, actions):
            step = self.stride * self.gain * SCALE[0] * (2 * actions[:, None] - 1)
            self.place = self.place + step + self.wind

    class Change(Callback):
        def on_start(self, run):
            Scaled.stride, SCALE[0], self.held = 0.3, 1.0, []
            Scaled.draw = Walk.draw

        def on_update(self, run):
            env, value = run.envs.env, 1 + run.frames / 1000
            assert all(torch.equal(*each) for each in self.held)
            if what == "number":
                env.gain = value
            elif what == "class":
                Scaled.stride = value / 3
            elif what == "global":
                SCALE[0] = value
            elif what == "tensor":
                env.wind = torch.full((2,), value / 9)
            elif what == "state":
                env.age += 1
            else:
                Scaled.draw = own_generator
            self.held.append((env.place, env.place.clone()))

    assert_same_runs(fit, Scaled, lambda: [Change()], num_frames=960)
    assert "PyTorch, since" not in capsys.readouterr().err


class Counts(Walk):
    steps = 0

    def move(self, actions):
        self.steps += 1
        super().move(actions)


class Remote(Walk):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.ends = socket.socketpair()

    def close(self):
        for each in self.ends:
            each.close()


LIBC = ctypes.CDLL(None)


def native_move(self, actions):
    LIBC.abs(1)
    Walk.move(self, actions)


class Closure(Walk):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.now = lambda: self.place

    def move(self, actions):
        self.place = self.now() + 0.2 * actions[:, None]


class SharedWithNumPy(Walk):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.array = np.zeros(num_envs, np.float32)
        self.total = torch.from_numpy(self.array)

    def move(self, actions):
        self.total += actions
        self.place = self.place + torch.tensor(self.array)[:, None] / 50


def in_doubles(self):
    return Walk.draw(self).double()


def in_numpy(self):
    return torch.tensor(np.random.default_rng(0).random((self.num_envs, 2))).float() / 2


def seeding(self):
    torch.manual_seed(3)
    return Walk.draw(self)


def in_python(self):
    return Walk.draw(self) * random.Random(0).random()


def by_weights(self):
    return torch.multinomial(torch.ones(self.num_envs, 3), 2).float() / 5


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (Counts, "its step changes Python state, steps"),
        (Remote, "it holds a socket, ends,"),
        (walk(move=native_move), "test_simulators.py:"),
        (Closure, "through a closure"),
        (SharedWithNumPy, "shares a tensor's memory with an array"),
        (walk(draw=in_doubles), "place as torch.float64"),
        (walk(draw=in_numpy), "draws random numbers outside torch"),
        (walk(draw=seeding), "test_simulators.py:"),
        (walk(draw=in_python), "draws random numbers outside torch"),
        (walk(draw=by_weights), "draws with multinomial"),
        (walk(renew=torch.inference_mode()(Walk.renew)), "place in inference mode"),
    ],
)
def test_one_that_cannot_be_recorded_runs_in_pytorch_and_says_why(fit, capsys, env, reason):
    assert_same_runs(fit, env)
    said = capsys.readouterr().err
    assert "the environment runs in PyTorch, since" in said and reason in said
    assert ON_THE_TAPE not in said and said.count("lose: the episodes in progress") == 2


def test_a_policy_that_draws_keeps_the_order_of_the_draws(fit, capsys):
    class Noisy(torch.nn.Linear):
        def __init__(self, observation_space):
            super().__init__(2, 4)

        def forward(self, x):
            return super().forward(x) + torch.rand(4)

    assert_same_runs(fit, Walk, encoder=Noisy)
    assert "since the policy draws random numbers" in capsys.readouterr().err


def test_a_counter_too_large_for_a_float_stays_exact(fit):
    class Clock(Walk):
        def reset(self, seed=None):
            self.clock = torch.tensor(2**24 - 50)
            return super().reset(seed)

        def move(self, actions):
            self.clock = self.clock + 1
            super().move(actions)

    env = Clock(3)
    fit(env=env, **SMALL)
    assert env.clock == 2**24 + 70


def test_faults_are_reported_as_in_pytorch(fit):
    def asserting(self, actions):
        assert (self.age < 5).all(), "too old"
        self.place = self.place * 0.5

    with pytest.raises(UserError, match="too old"):
        fit(env=walk(move=asserting), normalize_obs=False, **SMALL)

    def dividing(self, actions):
        self.place = self.place / (4 - self.age[:, None]) * 0

    with pytest.raises(UserError, match="is nan"):
        fit(env=walk(move=dividing), normalize_obs=False, **SMALL)


@pytest.mark.parametrize(("ours", "name"), [(CartPoles, "CartPole-v1"), (Pendulums, "Pendulum-v1")])
def test_the_examples_step_as_gymnasiums_do(ours, name):
    batch, single, endings = ours(1), gym.make(name), set()
    batch.reset(seed=0)
    single.reset(seed=0)
    single.action_space.seed(0)
    assert batch.single_action_space == single.action_space
    for step in range(1500):
        single.unwrapped.state = batch.state[0].double().numpy()
        action = single.action_space.sample()
        if name == "CartPole-v1" and step > 300:  # it balances, so as to reach the time limit
            action = np.int64(batch.state[0] @ torch.tensor([0.1, 0.5, 10, 2]) > 0)
        _, *outcome, info = batch.step(torch.tensor(action)[None])
        seen, reward, *flags, _ = single.step(action)
        assert info["final_obs"][0].numpy() == pytest.approx(seen, abs=1e-5)
        assert outcome[0].item() == pytest.approx(reward, abs=1e-4)
        assert [each.item() for each in outcome[1:]] == flags
        if any(flags):
            endings.add(tuple(flags))
            single.reset()
    assert len(endings) == (2 if name == "CartPole-v1" else 1)


@pytest.mark.parametrize(("ours", "name"), [(CartPoles, "CartPole-v1"), (Pendulums, "Pendulum-v1")])
def test_the_examples_start_as_gymnasiums_do(ours, name):
    single = gym.make(name)
    theirs = np.array([single.reset(seed=seed)[0] for seed in range(2000)])
    quantiles = [np.quantile(x, [0, 0.2, 0.8, 1], axis=0) for x in (ours(2000).reset(0)[0], theirs)]
    assert quantiles[0] == pytest.approx(quantiles[1], abs=0.08 * theirs.max().item())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eval_deterministic": False, "recurrent": "gru", "recurrent_size": 4},
        {"env": CartPoles, "eval_steps": 9, "success_return": 5},
        {"env": Pendulums, "eval_steps": 130, "eval_episodes": 2},
        {"env": PARTLY["a reset by count"], "step_infos": ["age"], "eval_episodes": 7},
        {"env": simulators.NextStep},
    ],
)
def test_evaluation_gives_pytorchs_episodes(fit, monkeypatch, settings):
    passes, play = [], EvaluationSampler.play
    monkeypatch.setattr(EvaluationSampler, "play", lambda *x: passes.append(play(*x)) or passes[-1])
    settings = SMALL | {"env": Walk, "eval_interval": 10**6, "eval_episodes": 3} | settings
    fit(backend="torch", **settings)
    theirs, passes[:] = list(passes), []
    monkeypatch.delattr(EvaluationSampler, "_play_together")
    fit(backend="fused", **settings)
    assert len(theirs) >= 2
    for one, other in zip(chain(*passes), chain(*theirs), strict=True):
        assert (one.length, one.success, one.finished) == (
            other.length,
            other.success,
            other.finished,
        )
        facts = [(each.return_, each.info, each.actions) for each in (one, other)]
        torch.testing.assert_close(*facts, rtol=1e-3, atol=1e-3)


class Ages(Walk):
    """Its rewards grow with all the steps that it has ever taken."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.clock = torch.zeros(())

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        self.clock = self.clock + 1
        return seen, self.clock.expand(self.num_envs), *rest


def test_state_that_outlives_a_pass_is_pytorchs_and_is_resumed(fit):
    class Fail(Callback):
        at = None

        def on_rollout(self, run, rollouts):
            if run.frames == Fail.at:
                Fail.at = None
                raise ZeroDivisionError

    def returns(**settings):
        settings |= {"env": Ages, "eval_interval": 120, "eval_episodes": 3, "num_frames": 600}
        folder = fit(callbacks=[Fail()], **SMALL | settings)["dir"]
        return [row["eval/return"] for row in rows(folder) if "eval/return" in row]

    plain, Fail.at = returns(backend="torch"), 480
    with pytest.raises(ZeroDivisionError):
        returns(log_dir="parts")
    assert returns(log_dir="parts") == returns() == plain and len(plain) == 6


@pytest.mark.parametrize(
    "change",
    [
        lambda own: own.log.append(own.place.sum().item()),
        lambda own: own.stages and own.stages.pop(),
        lambda own: own.unlocked.add("a"),
        lambda own: own.terms.pop("shaping", None),
    ],
    ids=["append", "pop", "add", "delete"],
)
def test_a_container_that_changes_in_a_rare_step_is_not_taken_for_saved(fit, capsys, change):
    class Changing(Walk):
        def reset(self, seed=None):
            self.log, self.stages, self.unlocked, self.terms = [], [1], set(), {"shaping": 1}
            return super().reset(seed)

        def renew(self, done):
            if done.any():
                change(self)
                super().renew(done)

    for frames in (120, 240):
        fit(env=Changing, log_dir="run", **SMALL | {"num_frames": frames})
    said = capsys.readouterr().err
    assert "would lose: the episodes in progress" in said and "starts a fresh one" in said


def test_the_check_says_whether_it_is_on_the_tape(fit):
    recorded, counting = (
        str(fit(env=x, mode="check", **SMALL)["findings"]) for x in (Walk, Counts)
    )
    assert f"ok tape: {ON_THE_TAPE}" in recorded and "warning resume" not in recorded
    assert "note tape: the environment runs in PyTorch, since its step changes" in counting


class Windy(Walk):
    def __init__(self, num_envs, wind=0.0):
        super().__init__(num_envs)
        self.strength = wind

    def reset(self, seed=None):
        self.wind = torch.full((2,), self.strength)
        return super().reset(seed)

    def move(self, actions):
        self.place = self.place + self.wind


def test_a_resume_does_not_undo_an_edit_of_the_environment(fit, capsys):
    watch, settings = Watch(), SMALL | {"env": Windy, "log_dir": "run"}
    fit(env_kwargs={"wind": 0.1}, **settings)
    settings |= {"num_frames": 480, "resume_ignore": ["env_kwargs"], "callbacks": [watch]}
    fit(env_kwargs={"wind": 0.2}, **settings)
    assert watch.run.envs.env.wind.tolist() == pytest.approx([0.2, 0.2])
    assert "starts a fresh one" in capsys.readouterr().err


@pytest.mark.parametrize("is_state", [False, True])
def test_any_key_of_a_dict_can_be_checkpointed(fit, capsys, is_state):
    key = enum.Enum("Side", "LEFT").LEFT

    class Keyed(Walk):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.pushes = {key: torch.zeros(2)}

        def move(self, actions):
            if is_state:
                self.pushes[key] += 0.01
            self.place = self.place + self.pushes[key]

    assert fit(env=Keyed, **SMALL)["status"] == "finished"
    said = capsys.readouterr().err
    assert ON_THE_TAPE in said and ("would lose" in said) == is_state
