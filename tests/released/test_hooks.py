"""Each hook, overridden with all that it may name, and the subclasses that hooks may return."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from briskrl import Callback, Trainer, UserError, load_policy
from briskrl.agents import Agent
from briskrl.ppo import PPO, explained_variance
from briskrl.rollouts import RolloutStorage
from tests import tasks
from tests.helpers import Watch, checkpoint_of, have_same_weights, rows, summary_of, timeless_rows
from tests.released.tasks import Cues

CPU = torch.device("cpu")


def learning_with(subclass):
    class Mine(Trainer):
        @classmethod
        def build_ppo(cls):
            return subclass(**vars(super().build_ppo()))

    return Mine


def storing_in(subclass):
    class Mine(Trainer):
        @classmethod
        def build_rollouts(cls, envs, device, agent, optimizer, rollout_steps):
            assert optimizer.param_groups[0]["params"][0] is next(agent.parameters())
            return subclass(rollout_steps, envs.num_envs, envs.layout, agent.state_size, device)

    return Mine


def test_make_env(fit):
    made = []

    class Mine(Trainer):
        @classmethod
        def make_env(cls, rank, seed, evaluating, curriculum_setting, render_mode):
            made.append((evaluating, curriculum_setting, rank, seed, render_mode))
            return tasks.Level(curriculum_setting, able=0, length=10 if evaluating else 2 + rank)

    watch = Watch()
    curriculum = {"kind": "staged", "tasks": [3, 5]}
    run = fit(Mine, curriculum=curriculum, eval_interval=512, callbacks=[watch])
    assert {(e.length, e.return_) for e in watch.episodes} == {(n, 3 * n) for n in (2, 3, 4, 5)}
    assert run["eval/return"] == 50
    seeds = {rank: seed for *purpose, rank, seed, _ in made if purpose == [False, 3]}
    assert sorted(seeds) == [0, 1, 2, 3] and len(set(seeds.values())) == 4
    assert {each[-1] for each in made} == {None}


@pytest.mark.slow
def test_make_env_is_given_the_render_mode_for_a_video(fit, monkeypatch):
    class Mine(Trainer):
        @staticmethod
        def make_env(render_mode):
            return tasks.Film(render_mode) if render_mode == "rgb_array" else Unfilmed()

    class Unfilmed(tasks.Film):
        def render(self):
            raise AssertionError("it was built without a render_mode")

    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    run = fit(Mine, num_frames=128, eval_interval=128, render_eval=True)
    assert list(run["dir"].glob("videos/*.mp4"))


def test_make_vec_envs_can_change_its_parents(fit):
    made = []

    class Mine(Trainer):
        @classmethod
        def make_vec_envs(cls, evaluating, curriculum_setting):
            made.append((evaluating, curriculum_setting))
            return super().make_vec_envs(num_envs=1 if evaluating else 2)

    watch = Watch()
    curriculum = {"kind": "staged", "tasks": [3, 5], "window": 1000}
    fit(Mine, env=tasks.Level, curriculum=curriculum, eval_interval=512, callbacks=[watch])
    assert made == [(False, 3), (True, 5)]
    assert len(watch.updates) == 512 // (2 * 32)


def test_make_vec_envs_can_return_gymnasiums(fit):
    class Mine(Trainer):
        @classmethod
        def make_vec_envs(cls, evaluating, curriculum_setting, num_envs):
            assert curriculum_setting is None
            return gym.vector.SyncVectorEnv([lambda: tasks.Task(7 if evaluating else 3)] * num_envs)

    run = fit(Mine, eval_interval=512)
    assert (run["train/return"], run["eval/return"]) == (3, 7)


def test_build_agent_can_return_a_subclass_with_names_of_its_own(fit):
    class Tilted(Agent):
        def __init__(self, layout, inputs):
            super().__init__(layout, actor_widths=[4], critic_widths=[4])
            self.policy = nn.Linear(inputs, inputs)

        def forward(self, observations, state, starts):
            tilted = {**observations, "vector": self.policy(observations["vector"])}
            output = super().forward(tilted, state, starts)
            return output._replace(values=output.values + 100)

    class Mine(Trainer):
        @classmethod
        def build_agent(cls, envs, device):
            assert device == CPU
            return Tilted(envs.layout, envs.observation_space.shape[0])

    class Before(Watch):
        def on_start(self, run):
            self.weight = run.agent.policy.weight.detach().clone()

        def on_rollout(self, run, rollouts):
            self.least = rollouts.values.min()

    before = Before()
    run = fit(Mine, env=Cues, eval_interval=512, callbacks=[before])
    assert run["eval/episodes"] == 10
    assert before.least > 90
    assert not torch.equal(checkpoint_of(run["dir"])["agent"]["policy.weight"], before.weight)
    policy = Mine.load_policy(run["dir"])
    assert policy.value([0, 0, 0]) > 90 and policy.predict([0, 0, 0])[0] in (0, 1)
    assert fit(Mine, env=Cues, callbacks=[], log_dir=run["dir"], num_frames=640)["frames"] == 640
    with pytest.raises(UserError, match="Tilted"):
        load_policy(run["dir"])


def test_build_optimizer(fit):
    class Mine(Trainer):
        @classmethod
        def build_optimizer(cls, envs, device, agent, learning_rate):
            assert device == CPU
            return torch.optim.SGD(agent.critic.parameters(), lr=learning_rate * envs.num_envs)

    moved = Moved()
    run = fit(Mine, learning_rate=0.01, callbacks=[moved], schedule={"learning_rate": "constant"})
    assert run["schedule/learning_rate"] == 0.04
    assert {name.partition(".")[0] for name in moved.names} == {"critic"}


class Moved(Callback):
    """Finds the names of the parameters that training changes."""

    def on_start(self, run):
        self.before = {name: each.detach().clone() for name, each in run.agent.named_parameters()}

    def on_end(self, run):
        after = dict(run.agent.named_parameters())
        self.names = {name for name in after if not torch.equal(after[name], self.before[name])}


def test_build_rollouts_can_change_the_targets_and_the_minibatches(fit, backend):
    sizes = []

    class Indifferent(RolloutStorage):
        def compute_targets(self, rewards, gamma, gae_lambda, limits):
            super().compute_targets(rewards, gamma, gae_lambda, limits)
            self.advantages.zero_()

        def minibatches(self, size, generator):
            for minibatch in super().minibatches(size / 2, generator):
                sizes.append(len(minibatch.rows))
                yield minibatch

    moved = Moved()
    fit(storing_in(Indifferent), backend=backend, minibatch_size=64, callbacks=[moved])
    assert sizes == [32] * 32
    assert {name.partition(".")[0] for name in moved.names} == {"critic"}


def test_build_rollouts_can_change_a_batch(fit):
    class Far(RolloutStorage):
        def batch(self, rows, sequences, real):
            batch = super().batch(rows, sequences, real)
            return batch._replace(returns=batch.values + 100)

    run = fit(storing_in(Far))
    assert run["backend"] == "fused"
    assert run["loss/value"] == pytest.approx(100**2, rel=0.01)


def test_build_ppo_can_change_the_loss(fit):
    class Decaying(PPO):
        def loss(self, agent, batch, settings):
            _, statistics = super().loss(agent, batch, settings)
            size = agent.actor[0].weight.square().sum()
            return size, statistics | {"size": size}

    class Mine(Trainer):
        @classmethod
        def build_ppo(cls, envs, device, agent, optimizer):
            assert (envs.num_envs, device, type(optimizer)) == (4, CPU, torch.optim.Adam)
            ppo = Decaying(**vars(super().build_ppo(gamma=0.5)))
            assert ppo.agent is agent and ppo.gamma == 0.5
            return ppo

    moved = Moved()
    run = fit(Mine, log_interval=128, callbacks=[moved])
    sizes = [row["loss/size"] for row in rows(run["dir"])]
    assert len(sizes) == 4 and sizes == sorted(set(sizes), reverse=True)
    assert moved.names == {"actor.0.weight"}


def test_an_update_can_call_its_parents(fit, backend):
    class Noting(PPO):
        def update(self, rollouts, backend):
            return super().update(rollouts, backend) | {"rewards": rollouts.rewards.sum().item()}

    run = fit(learning_with(Noting), backend=backend)
    assert run["loss/rewards"] == 128
    assert have_same_weights(run["dir"], fit(backend=backend)["dir"])


class OwnLoop(PPO):
    def update(self, rollouts, backend):
        rewards, steps = rollouts.rewards, 0
        if normalizer := self.agent.reward_normalizer:
            normalizer.merge(rollouts.real(rollouts.discounted_rewards(self.gamma)), self.group)
            rewards = normalizer.forward(rewards)
        rollouts.compute_targets(rewards, self.gamma, self.gae_lambda, self.vtrace_limits)
        for _ in range(self.ppo_epoch):
            minibatches = rollouts.minibatches(self.minibatch_size, self.generator)
            for minibatch in self.group.align(minibatches, rollouts.advantages):
                approx_kl = backend.gradients(minibatch, self.settings)
                assert 0 <= self.group.mean(approx_kl) + 1e-6 < 1
                self.group.all_reduce(backend.gradient)
                self.edit(backend.gradient)
                backend.apply()
                steps += 1
        statistics = backend.statistics()
        if normalizer := self.agent.obs_normalizer:
            normalizer.merge(rollouts.real(rollouts.observations["vector"]), self.group)
        return statistics | explained_variance(rollouts) | {"steps": steps}

    def edit(self, gradient):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [False, "gru"])
def test_an_update_with_its_own_loop_equals_the_built_in(fit, backend, recurrent):
    settings = {"backend": backend, "recurrent": recurrent, "minibatch_size": 32}
    ours, theirs = fit(learning_with(OwnLoop), **settings)["dir"], fit(**settings)["dir"]
    assert have_same_weights(ours, theirs)
    assert timeless_rows(ours) == [row | {"loss/steps": 8} for row in timeless_rows(theirs)]


def test_an_update_can_edit_the_gradient_before_it_is_applied(fit, backend):
    class Still(OwnLoop):
        def edit(self, gradient):
            assert gradient.ndim == 1 and gradient.any()
            gradient.zero_()

    moved = Moved()
    fit(learning_with(Still), backend=backend, callbacks=[moved])
    assert moved.names == set()


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [False, "gru"])
def test_an_update_can_recompute_the_values_between_epochs(fit, backend, recurrent):
    shifts = []

    class Recomputing(PPO):
        def update(self, rollouts, backend):
            for _ in range(self.ppo_epoch):
                rollouts.compute_targets(
                    rollouts.rewards, self.gamma, self.gae_lambda, self.vtrace_limits
                )
                for minibatch in rollouts.minibatches(self.minibatch_size, self.generator):
                    backend.gradients(minibatch, self.settings)
                    backend.apply()
                before = rollouts.values.clone()
                backend.critic.recompute()
                backend.critic.compute_values({}, np.zeros(0, np.int64))
                shifts.append((rollouts.values - before).abs().max())
                self.check(rollouts)
            return backend.statistics()

        @torch.no_grad()
        def check(self, rollouts):
            observations = {"vector": rollouts.observations["vector"].flatten(0, 1)}
            policy, values, _ = self.agent(
                observations, rollouts.states[0], rollouts.starts.flatten()
            )
            actions = torch.cat([rollouts.actions, rollouts.actions[:1]]).flatten(0, 1)
            log_probs = policy.log_prob(actions)[: rollouts.size]
            close = {"rtol": 1e-4, "atol": 1e-4}
            torch.testing.assert_close(rollouts.values.flatten(), values, **close)
            torch.testing.assert_close(rollouts.log_probs.flatten(), log_probs, **close)

    settings = {"backend": backend, "recurrent": recurrent, "learning_rate": 3e-3}
    fit(learning_with(Recomputing), num_frames=256, **settings)
    assert len(shifts) == 4 and min(shifts) > 0.01


def test_a_ppos_own_state_is_saved_with_the_run(fit, backend):
    class Counting(PPO):
        updates = 0

        def update(self, rollouts, backend):
            self.updates += 1
            self.ppo_epoch = self.updates
            return super().update(rollouts, backend)

        def state_dict(self):
            return super().state_dict() | {"updates": self.updates}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.updates = state["updates"]

    trainer = learning_with(Counting)
    folder = fit(trainer, backend=backend, num_frames=256)["dir"]
    fit(trainer, backend=backend, log_dir=folder)
    assert checkpoint_of(folder)["ppo"]["updates"] == 4
    assert have_same_weights(folder, fit(trainer, backend=backend)["dir"])


def test_build_infos_aggregator(fit):
    class Longest:
        def __init__(self, scale):
            self.scale, self.lengths = scale, []

        def update(self, episodes):
            self.lengths += [episode.length for episode in episodes]

        def pop(self, prefix):
            lengths, self.lengths = self.lengths, []
            return {f"{prefix}longest": self.scale * max(lengths)} if lengths else {}

    class Mine(Trainer):
        @classmethod
        def build_infos_aggregator(cls, log_dir):
            return Longest(scale=int(log_dir.name))

    own = {"env": tasks.Task, "eval_env_kwargs": {"length": 7}, "eval_interval": 512}
    run = fit(Mine, log_dir=Path("10"), **own)
    assert (run["train/longest"], run["eval/longest"]) == (50, 70)


def test_initialize_curriculum(fit):
    starts = []

    class Mine(Trainer):
        @classmethod
        def initialize_curriculum(cls, log_dir, curriculum_state):
            starts.append((log_dir, dict(curriculum_state)))
            curriculum_state.setdefault("level", 1)
            while True:
                train_envs, train_infos = yield curriculum_state["level"]
                assert train_envs.get_attr("length") == [4] * 4
                curriculum_state["level"] += len(train_infos.episodes) // 32

    watch = Watch()
    folder = fit(Mine, env=tasks.Level, num_frames=256, callbacks=[watch])["dir"]
    run = fit(Mine, env=tasks.Level, log_dir=folder, callbacks=[watch])
    assert starts == [(folder, {}), (folder, {"level": 3})]
    assert run["curriculum/level"] == 5
    assert {(e.task, e.return_) for e in watch.episodes} == {(n, 4 * n) for n in (1, 2, 3, 4)}


class FirstSeed:
    """A buffer that replays the first episode that it is told of."""

    needs_scores = False

    def __init__(self, probability):
        self.kept, self.probability, self.share = [], 0.0, probability

    def entries(self):
        return self.kept

    def add(self, entry):
        self.kept, self.probability = self.kept or [entry], self.share

    def draw(self, generator):
        return generator.choice(self.kept)

    def update(self, episodes):
        for episode in episodes:
            self.add((episode.seed, 0))

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.add(state["kept"][0])


def test_build_failure_buffer(fit):
    folders = []

    class Mine(Trainer):
        @classmethod
        def build_failure_buffer(cls, log_dir, share=0.5):
            folders.append(log_dir)
            return FirstSeed(share) if share else None

    first, later = Watch(), Watch()
    folder = fit(Mine, env=Cues, num_frames=256, callbacks=[first])["dir"]
    run = fit(Mine, env=Cues, log_dir=folder, callbacks=[later])
    seed = first.episodes[0].seed
    assert folders == [folder, folder]
    assert {episode.seed for episode in later.episodes if episode.replayed} == {seed}
    assert (run["failure_buffer/size"], run["failure_buffer/replay_probability"]) == (1, 0.5)
    assert json.loads((folder / "failure_buffer.jsonl").read_text())["seed"] == seed
    assert "failure_buffer/size" not in fit(Mine, env=Cues, share=0, failure_buffer={"size": 5})


def test_dump_failure_buffer(fit):
    class Mine(Trainer):
        @classmethod
        def dump_failure_buffer(cls, log_dir, failure_buffer, usual_file=False):
            seeds = [seed for seed, _ in failure_buffer.entries()]
            (log_dir / "seeds.json").write_text(json.dumps(seeds))
            if usual_file:
                super().dump_failure_buffer()

    settings = {"env": Cues, "failure_buffer": {"size": 5}}
    folder = fit(Mine, **settings)["dir"]
    seeds = json.loads((folder / "seeds.json").read_text())
    assert len(seeds) == 5 and not (folder / "failure_buffer.jsonl").exists()
    lines = (fit(Mine, usual_file=True, **settings)["dir"] / "failure_buffer.jsonl").read_text()
    assert [json.loads(line)["seed"] for line in lines.splitlines()] == seeds


def test_evaluate(fit):
    class Mine(Trainer):
        @classmethod
        def evaluate(cls, run):
            run.eval_envs.set_attr("length", 9)
            return super().evaluate(eval_episodes=3) | {"eval/distance": abs(run.frames - 256)}

    run = fit(Mine, env=tasks.Task, eval_interval=128, best_metric="-eval/distance")
    assert (run["eval/episodes"], run["eval/return"], run["best"]) == (3, 9, 0)
    assert torch.load(run["dir"] / "best.pt", weights_only=True)["frames"] == 256


def test_report(fit):
    class Mine(Trainer):
        @classmethod
        def report(cls, run, frames, metrics):
            if frames != 256:
                own = {"twice": 2 * metrics["train/return"], "rank": run.rank, "at": run.frames}
                super().report(run, frames, own)

    run = fit(Mine, env=tasks.Task, log_interval=128)
    assert rows(run["dir"]) == [
        {"frames": frames, "twice": 10, "rank": 0, "at": frames} for frames in (128, 384, 512)
    ]


def test_save_checkpoint(fit):
    class Mine(Trainer):
        @classmethod
        def save_checkpoint(cls, run, path):
            super().save_checkpoint()
            super().save_checkpoint(run, run.log_dir / f"{path.stem}_at_{run.frames}.pt")

    folder = fit(Mine, env=tasks.Task, save_interval=256, eval_interval=512)["dir"]
    copies = {path.stem for path in folder.glob("*_at_*")}
    assert copies == {"best_at_0", "best_at_512", "checkpoint_at_256", "checkpoint_at_512"}
    values = [load_policy(folder / f"checkpoint_at_{n}.pt").value([0]) for n in (256, 512)]
    assert values[0] != values[1] == load_policy(folder).value([0])


@pytest.mark.slow
def test_load_checkpoint(fit, backend):
    loads = []

    class Mine(Trainer):
        @classmethod
        def load_checkpoint(cls, run, path):
            super().load_checkpoint(run, path)
            loads.append((path, run.frames))
            with torch.no_grad():
                run.agent.actor[-1].bias[:] = torch.tensor([-50.0, 50.0])

    settings = {"env": tasks.Sleepy, "env_kwargs": {"seconds": 0}, "backend": backend}
    first = fit(Mine, num_frames=896, **settings)  # it ends as its episodes do
    folder, file = first["dir"], first["dir"] / "checkpoint.pt"
    assert not loads and first["train/return"] < 5
    assert fit(Mine, load_path=folder, **settings)["train/return"] == 7
    assert fit(Mine, mode="eval", load_path=folder, **settings)["eval/return"] == 7
    assert fit(Mine, log_dir=folder, num_frames=1024, **settings)["train/return"] == 7
    assert loads == [(file, 0), (file, 0), (file, 896)]


def test_args_to_methods_gives_the_keys_that_structure_config_routes(fit):
    class Halving(Trainer):
        @classmethod
        def structure_config(cls, config):
            routes = super().structure_config(config)
            if "learning_rate" in routes["build_optimizer"]:
                routes["build_optimizer"]["learning_rate"] = config["learning_rate"] / 2
            return routes

    class Withholding(Halving):
        @classmethod
        def args_to_methods(cls):
            table = super().args_to_methods()
            table["build_optimizer"].remove("learning_rate")
            return table

    rate = {"learning_rate": 0.01, "schedule": {"learning_rate": "constant"}}
    assert fit(Halving, **rate)["schedule/learning_rate"] == 0.005
    assert fit(Withholding, **rate)["schedule/learning_rate"] == 0.01


def test_structure_config_can_give_two_hooks_different_values_of_one_key(fit):
    class Mine(Trainer):
        @classmethod
        def structure_config(cls, config):
            routes = super().structure_config()
            routes["make_env"]["size"] = config["size"] + 1
            return routes

        @classmethod
        def make_env(cls, size=1):
            return tasks.Task(size)

        @classmethod
        def build_agent(cls, size=1):
            return super().build_agent(hidden_size=size)

    run = fit(Mine, size=6)
    assert run["train/length"] == 7
    assert checkpoint_of(run["dir"])["agent"]["actor.0.weight"].shape == (6, 1)


def test_run(fit):
    class Mine(Trainer):
        @classmethod
        def run(cls, log_dir, bonus=0):
            assert not log_dir.exists()
            summary = super().run()
            assert summary == summary_of(log_dir)
            return summary | {"score": summary["train/return"] + bonus}

    run = fit(Mine, env=tasks.Task, bonus=2)
    assert (run["score"], run["frames"], run["status"]) == (7, 512, "finished")


@pytest.mark.parametrize("given", [{}, {"learner": "x"}, {"rollouts": 7}, {"scheduler": "y"}])
def test_own_options_may_be_named_after_parts_of_a_run(fit, given):
    seen = {}

    class Mine(Trainer):
        @classmethod
        def build_optimizer(cls, learner="mine", rollouts=3, scheduler=None):
            seen["build_optimizer"] = learner, rollouts, scheduler
            return super().build_optimizer()

        @classmethod
        def build_rollouts(cls, learner="mine", rollouts=3, scheduler=None):
            seen["build_rollouts"] = learner, rollouts, scheduler
            return super().build_rollouts()

        @classmethod
        def build_ppo(cls, learner="mine", rollouts=3, scheduler=None):
            seen["build_ppo"] = learner, rollouts, scheduler
            return super().build_ppo()

        @classmethod
        def report(cls, learner="mine", rollouts=3, scheduler=None):
            seen["report"] = learner, rollouts, scheduler
            super().report()

    fit(Mine, num_frames=128, **given)
    options = {"learner": "mine", "rollouts": 3, "scheduler": None} | given
    assert list(seen.values()) == [tuple(options.values())] * 4


@pytest.mark.parametrize("chosen", ["auto", "torch"])
def test_a_layer_that_is_frozen_in_on_start_stays_as_it_is(fit, chosen):
    class Freezing(Moved):
        def on_start(self, run):
            super().on_start(run)
            run.agent.actor[0].requires_grad_(False)

    moved = Freezing()
    fit(backend=chosen, callbacks=[moved])
    assert moved.before.keys() - moved.names == {"actor.0.weight", "actor.0.bias"}
