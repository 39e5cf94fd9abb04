"""Batched simulators, as their libraries build them, train without leaving their device."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl import Callback, Trainer, UserError, load_policy, train
from briskrl.backends.torch_actor import TorchActor
from briskrl.policy import Policy
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.sampling.on_device import DeviceSampler
from briskrl.spaces.layout import Layout
from briskrl.spaces.tensors import TensorLayout
from examples.batched_env import Pucks
from tests.devices import simulators
from tests.devices.simulators import ManiSkillVector, Plain
from tests.devices.test_training import EVERYTHING, MIXED, TINY, assert_close
from tests.helpers import Watch, checkpoint_of, rows


def isaac(device="cpu"):
    return gym.make("TestIsaac-v0", cfg={"num_envs": 6, "device": device})


def maniskill(device="cpu"):
    return gym.make("TestManiSkill-v0", num_envs=6, device=device)


# Each with whether it gives last observations, and what only its critic may see.
SOURCES = {
    "Isaac Lab": (isaac, False, ["critic"]),
    "ManiSkill": (maniskill, True, []),
    "ManiSkill's vector": (lambda device: ManiSkillVector(maniskill(device)), True, []),
    "the same, not resetting": (lambda device: ManiSkillVector(maniskill(device), False), True, []),
    "rsl_rl": (lambda device: simulators.VecEnv(6, device), True, ["critic"]),
    "rsl_rl 2": (lambda device: simulators.VecEnv2(6, device), False, ["critic"]),
    "legged_gym": (lambda device: simulators.LeggedGym(6, device), False, ["critic"]),
    "Playground": (lambda device: simulators.Playground(6, device), False, ["privileged_state"]),
    "next step": (lambda device: simulators.NextStep(6, device), True, []),
}
SIX = TINY | {"num_frames": 96, "minibatch_size": 48, "ppo_epoch": 1, "device": "auto"}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_episodes_are_what_the_simulator_plays(fit, device, name):
    build, gives_finals, hidden = SOURCES[name]

    class Check(Watch):
        def on_rollout(self, run, rollouts):
            assert rollouts.device.type == device and rollouts.num_envs == 6
            counts = rollouts.observations["vector"][:-1, :, 0].cpu()
            terminated, truncated = rollouts.terminated.cpu(), rollouts.truncated.cpu()
            real, is_even = torch.from_numpy(~rollouts.void), torch.arange(6) % 2 == 0
            assert torch.equal(terminated[real], (is_even & (counts == 1))[real])
            assert torch.equal(truncated[real], (counts == 2)[real])
            assert torch.equal(rollouts.starts[:-1].cpu()[real], (counts == 0)[real])
            after = rollouts.next_observations()["vector"][..., 0].cpu()
            is_stand_in = (terminated | truncated) & (not gives_finals)
            assert torch.equal(after[real], (counts + ~is_stand_in)[real])
            last = [3 if gives_finals else 2]
            if hidden:
                last = {part.path[0]: [0] for part in run.envs.layout.observations.parts} | {
                    run.envs.layout.observations.parts[0].path[0]: last
                }
            finals = rollouts.final_values.cpu()[truncated].numpy()
            assert finals == pytest.approx(Policy(run.agent).value(last), abs=1e-4)

    check, settings = Check(), {"normalize_reward": False, "eval_interval": 10**6}
    run = fit(env=lambda: build(device), callbacks=[check], eval_episodes=6, **SIX | settings)
    assert {(each.length, each.return_) for each in check.episodes} == {(2, 2), (3, 3)}
    assert len(check.episodes) == (27 if name == "next step" else 39)
    assert run["eval/return"] == run["eval/length"] == 2.5
    assert list(check.run.envs.layout.encoding.critic_only_keys) == hidden
    if "ManiSkill" in name:
        assert all(each.success == (each.length == 2) for each in check.episodes)
        assert all(each.info["elapsed_steps"] == each.length for each in check.episodes)
    if name == "Isaac Lab":
        assert run["train/info/log/Metrics/height"] == run["eval/info/log/Metrics/height"] == 2.5
        assert run["train/info/log/Episode_Termination/time_out"] == 7


@pytest.mark.parametrize(
    "settings",
    [{}, {"recurrent": "gru", "recurrent_size": 4, "exploration": "gsde"}, {"cuda_graphs": True}],
    ids=["plain", "memory", "graphs"],
)
def test_a_rollout_waits_for_the_device_once(fit, device, waits, settings):
    found = []

    class Counted(DeviceSampler):
        def collect(self, actor):
            with waits() as some:
                episodes = super().collect(actor)
                watch.run.learner.prepare(self.rollouts)
                for minibatch in self.rollouts.minibatches(16, np.random.default_rng(0)):
                    assert minibatch.rows.device.type == device
            found.append(len(some))
            return episodes

    class Counting(Trainer):
        @classmethod
        def build_sampler(cls):
            sampler = super().build_sampler()
            sampler.__class__ = Counted
            return sampler

    watch = Watch()
    fit(Counting, env=lambda: isaac(device), callbacks=[watch], **SIX | settings)
    assert found == [1, 1] and watch.episodes


def test_the_work_of_a_rollout_does_not_grow_with_the_environments(fit, accelerator):
    def counts(num_envs):
        accelerator.counts.clear()
        settings = SIX | {"num_envs": num_envs, "num_frames": 8 * num_envs, "minibatch_size": None}
        fit(env=Pucks, env_kwargs={"device": "simulated"}, num_minibatches=2, **settings)
        return dict(accelerator.counts)

    assert counts(512) == counts(4096)


@pytest.mark.slow
def test_the_example_is_learnt_and_its_actor_needs_no_mass(fit):
    settings = {"num_envs": 256, "num_frames": 250_000, "rollout_steps": 24, "ppo_epoch": 5}
    run = fit(experiment="batched", hidden_size=32, eval_interval=10**6, **settings)
    assert rows(run["dir"])[0]["eval/return"] < 20 < 35 < run["eval/return"]
    pushes, _ = load_policy(run["dir"]).predict({"policy": np.array([0.5, -0.5, 0, 0])})
    assert pushes[0] < 0 < pushes[1]


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_the_example_gives_the_cpus_result(fit, learn, accelerator, algorithm):
    class Seeded(Pucks):
        def reset(self, seed):
            self.generator = torch.Generator().manual_seed(seed)
            return super().reset()

        def draw(self):
            state, mass = torch.rand(self.num_envs, 5, generator=self.generator).split(4, dim=1)
            return state.to(self.device), 1 + mass.to(self.device)

    class SameShuffles(Callback):
        def on_start(self, run):
            run.rollouts.shuffles_on_device = True

    def start(device):
        own = {"env": Seeded, "env_kwargs": {"device": device}, "device": "auto", "num_envs": 4}
        own |= {"backend": "torch", "stagger_steps": 50, "log_dir": device}
        own["callbacks"] = [SameShuffles()]
        if algorithm == "ppo":
            return fit(observe_previous_action=True, **TINY | own)
        buffer = {"start": 32, "updates_per_frame": 0.1}
        return learn("sac", num_frames=96, max_episode_steps=None, replay_buffer=buffer, **own)

    assert_close(start("simulated"), start("cpu"))


class Choices(Plain):
    """It shows its count as a Discrete, and only the action of that number is legal."""

    single_observation_space = spaces.Dict(n=spaces.Discrete(4), action_mask=spaces.MultiBinary(3))
    single_action_space = spaces.Discrete(3)

    def advance(self, actions):
        assert torch.equal(actions, self.counts)
        return super().advance(actions[:, None])

    def seen(self):
        legal = self.counts[:, None] == torch.arange(3, device=self.device)
        return {"n": self.counts.clone(), "action_mask": legal}


def test_it_stores_what_the_loop_on_the_host_does(fit, device):
    class OnTheHost(Trainer):
        @classmethod
        def build_sampler(cls, envs, rollouts, scheduler):
            return LockstepSampler(envs, rollouts, scheduler, super().build_sampler()._criterion)

    class Keep(Watch):
        def on_rollout(self, run, rollouts):
            names = "starts", "actions", "rewards", "terminated", "truncated", "final_values"
            self.kept = {name: getattr(rollouts, name).clone() for name in names}
            self.kept |= {"now": rollouts.observations, "next": rollouts.next_observations()}

    ours, theirs = Keep(), Keep()
    settings = SIX | {"num_frames": 48, "observe_previous_action": True, "success_rule": "any"}
    for trainer, keep in ((Trainer, ours), (OnTheHost, theirs)):
        fit(trainer, env=lambda: Choices(6, device), callbacks=[keep], **settings)
    for each in (ours, theirs):  # after a termination the last observation has no mask
        each.kept["next"]["mask"] |= each.kept["terminated"][..., None]
    torch.testing.assert_close(ours.kept, theirs.kept)
    facts = [[(x.length, x.success, x.info) for x in each.episodes] for each in (ours, theirs)]
    assert facts[0] == facts[1] and all(success for _, success, _ in facts[0])


def test_any_space_is_laid_out_as_on_the_host(device):
    actions = spaces.Dict(
        a=MIXED, b=spaces.Box(-3, 3, (2,), np.int32), c=spaces.Discrete(3, start=5)
    )
    layout = Layout(spaces.Tuple([EVERYTHING, spaces.Discrete(9000, start=-2)]), actions)
    tensors = TensorLayout(layout, torch.device(device), torch.device(device))
    batch = gym.vector.utils.batch_space(layout.observation_space, 7)
    batch.seed(0)
    seen, fields = batch.sample(), layout.observations.allocate(7)
    ours = {name: torch.tensor(field, device=device) for name, field in fields.items()}
    layout.observations.write(fields, slice(None), seen)
    tensors.write(ours, seen)
    np.testing.assert_equal({name: field.cpu().numpy() for name, field in ours.items()}, fields)
    assert not any(tensors.faults.values())

    drawn = layout.actions.draw_at_random(np.random.default_rng(0), 7, None, spread=3.0)
    decoded = tensors.decode(torch.tensor(drawn, device=device))
    expected = torch.utils._pytree.tree_map(torch.tensor, layout.actions.decode_batch(drawn))
    torch.testing.assert_close(decoded, expected, check_device=False)


class Spoilt(Plain):
    def __init__(self, what):
        super().__init__(6)
        self.what, self.steps = what, 0

    def step(self, actions):
        seen, rewards, terminated, truncated, info = super().step(actions)
        self.steps += 1
        if self.steps == 12:
            {"seen": seen, "reward": rewards, "final": info["final_obs"]}[self.what][3] = torch.nan
        return seen, rewards, terminated, truncated, info


class OutOfRange(Choices):
    def seen(self):
        return super().seen() | {"n": 2 * self.counts}


class IgnoresIndices(simulators.ManiSkill):
    def reset(self, seed=None, options=None):
        return super().reset()


class InNumPy(simulators.NeverResets):
    def seen(self):
        return super().seen().numpy()

    def step(self, actions):
        return super().step(torch.tensor(actions))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: simulators.NeverResets(6), "does not reset them"),
        (lambda: InNumPy(6), "does not reset them"),
        (lambda: IgnoresIndices(6), "does not reset those alone"),
        (lambda: gym.wrappers.TimeLimit(maniskill(), 9), "one episode for the whole batch"),
        (lambda: Spoilt("seen"), "Environment 3 .*entry 0 of the observation is nan"),
        (lambda: Spoilt("reward"), "Environment 3 .*the reward is nan"),
        (lambda: Spoilt("final"), "Environment 3 .*observation is nan"),
        (lambda: OutOfRange(6), r"observation\[n\] is outside Discrete"),
    ],
)
def test_a_faulty_simulator_is_refused(fit, env, message):
    with pytest.raises(UserError, match=message):
        fit(env=env, normalize_obs=False, backend="torch", **SIX)


def test_episodes_of_one_step_are_not_taken_for_ended_ones(fit):
    class Bandit(simulators.NeverResets):
        def advance(self, actions):
            return torch.rand(6) < 0.95, torch.zeros(6, dtype=torch.bool)

    assert fit(env=lambda: Bandit(6), backend="torch", **SIX)["train/length"] < 1.3


def test_passes_on_the_one_instance_leave_training_whole_episodes(fit, capsys):
    class Long(Pucks):
        is_alone = True

    settings = {"env": Long, "num_envs": 2048, "rollout_steps": 25, "ppo_epoch": 1}
    settings |= {"minibatch_size": 51_200, "hidden_size": 4, "num_frames": 250_000}
    run = fit(eval_interval=50_000, **settings)
    assert [row["frames"] for row in rows(run["dir"]) if "eval/return" in row] == [0, 256_000]
    assert run["train/length"] > 25 and "a pass waits" in capsys.readouterr().err
    fit(eval_interval=60_000, **settings | {"num_frames": 1})
    assert "before they can end" in capsys.readouterr().err


def test_stagger_steps_spreads_the_ends_and_reports_no_cut_episode(fit):
    class Ends(Watch):
        def on_rollout(self, run, rollouts):
            self.ends = rollouts.truncated.sum(dim=1).tolist()

    watch, settings = Ends(), {"num_envs": 50, "rollout_steps": 60, "minibatch_size": 3000}
    fit(env=Pucks, stagger_steps=50, log_std_init=-3, callbacks=[watch], **settings)
    assert watch.ends == [1] * 60
    assert [each.length for each in watch.episodes] == [50] * 11


@pytest.mark.slow
def test_an_object_is_trained_continued_checked_and_evaluated(fit, capsys):
    env, settings = simulators.VecEnv(6), SIX | {"num_envs": 6, "backend": "torch"}
    fit(env=env, log_dir="run", **settings)
    assert fit(env=env, log_dir="run", **settings | {"num_frames": 144})["frames"] == 144
    assert "starts a fresh one" in capsys.readouterr().err
    assert train(mode="eval", load_path="run", env=env, use_wandb=False)["eval/return"] == 2.5
    assert train(mode="check", env=isaac)["status"] == "finished"


def test_critic_groups_is_recorded_only_where_it_has_an_effect(fit, learn, capsys):
    shown = fit(env=isaac, critic_groups=[], backend="torch", **SIX)
    assert checkpoint_of(shown["dir"])["layout"]["critic_only_keys"] == []
    fit(critic_groups=["x"], cuda_graphs=True, num_frames=1)
    assert "nothing uses critic_groups, cuda_graphs" in capsys.readouterr().err
    with pytest.raises(UserError, match="shared_layers must be 0"):
        fit(env=isaac, shared_layers=1, **SIX)

    class Grouped(simulators.Isaac):
        single_action_space = spaces.Discrete(2)

        def advance(self, actions):
            return super().advance(actions[:, None])

    run = learn("dqn", env=lambda: Grouped({"num_envs": 6, "device": "cpu"}), num_frames=96)
    assert load_policy(run["dir"]).predict({"policy": [1.0]})[0] in (0, 1)


def test_an_actor_of_the_users_own_is_asked(fit, device):
    class Constant(TorchActor):
        def act(self, step, envs=None):
            return self._rollouts.actions[step].fill_(0.25).cpu().numpy()

    class Swap(Callback):
        def on_start(self, run):
            self.rollouts = run.rollouts
            run.learner.actor = Constant(run.agent, run.rollouts)

    swap = Swap()
    fit(env=lambda: Plain(6, device), callbacks=[swap], **SIX)
    assert (swap.rollouts.actions == 0.25).all()


def test_evaluation_samples_the_whole_batch_from_the_start_of_its_episodes(fit):
    class Terrains(simulators.VecEnv):
        def advance(self, actions):
            _, truncated = super().advance(actions)
            return truncated & False, truncated

        def pay(self):
            return (torch.arange(self.num_envs) // 10).float()

    settings = SIX | {"eval_interval": 10**6, "eval_episodes": 4, "num_frames": 1}
    run = fit(env=lambda: Terrains(40), stagger_steps=3, backend="torch", **settings)
    passes = [row["eval/return"] for row in rows(run["dir"]) if "eval/return" in row]
    assert passes == [3 * 1.5] * 2


def test_a_finite_horizon_is_not_bootstrapped(fit):
    def finite():
        env = isaac()
        env.unwrapped.cfg = SimpleNamespace(is_finite_horizon=True)
        return env

    watch = Watch()
    fit(env=finite, callbacks=[watch], backend="torch", **SIX)
    assert 3 in {each.length for each in watch.episodes} and not watch.run.rollouts.truncated.any()


def test_nested_groups_plain_numbers_and_a_network_inside(fit):
    class Nested(simulators.VecEnv):
        def groups(self):
            assert not (self.counts.any() and torch.is_grad_enabled())
            return {"policy": {"joints": self.seen(), "camera": {"depth": self.seen()}}}

    class Endless(Plain):
        def step(self, actions):
            observations, _, terminated, truncated, info = super().step(actions)
            return observations, 2.0, terminated | truncated, False, info

    settings = SIX | {"backend": "torch", "eval_interval": 10**6, "eval_episodes": 6}
    assert fit(env=lambda: Nested(6), **settings)["eval/return"] == 2.5
    assert fit(env=lambda: Endless(6), **settings)["eval/return"] == 5
