"""Whole runs on an accelerator give what they give on the CPU."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

from briskrl import Callback, UserError, devices, load_policy, train
from briskrl.app.resources import choose_device
from briskrl.distributed import TorchrunGroup, gpu_of_rank
from tests import tasks
from tests.algorithms.costly import Offers
from tests.devices import simulated
from tests.games.tasks import ParallelLedger, TurnLedger
from tests.helpers import Crash, KillAt, Watch, checkpoint_of, have_same_weights
from tests.sets.tasks import Queue

EVERYTHING = spaces.Dict(
    a=spaces.Box(0, 255, (5, 5, 3), np.uint8), b=spaces.Box(-1, 1, (3,)), c=spaces.Discrete(4)
)
MIXED = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))])
TINY = {"rollout_steps": 8, "num_frames": 64, "minibatch_size": 16, "hidden_size": 8}
EVALUATED = {"eval_interval": 10**6, "eval_episodes": 2, "eval_steps": 6, "eval_num_envs": 2}
SHORT = {"num_frames": 40, "replay_buffer": {"start": 32, "updates_per_frame": 0.5}, **EVALUATED}


def everything():
    return tasks.Strict(EVERYTHING, MIXED)


def assert_close_weights(first, second):
    """A card's arithmetic is not the CPU's, and Adam makes much of a small gradient's error."""
    weights = [checkpoint_of(each["dir"])["agent"] for each in (first, second)]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=2e-4, check_dtype=False)


def assert_close(first, second):
    assert_close_weights(first, second)
    for key in first.keys() | second.keys():
        if key.startswith(("train/", "eval/", "loss/", "reward_model/")):
            assert first[key] == pytest.approx(second[key], rel=2e-2, abs=2e-3), key


def on_both(start, device, **settings):
    watch = Watch()
    there = start(**settings, device=device, callbacks=[watch])
    assert watch.run.rollouts.actions.device.type == device
    assert_close(there, start(**settings, backend="torch"))
    return there


ON_POLICY = {
    "images and masks": {"env": everything, "observe_previous_action": True},
    "gru": {"env": tasks.Masked, "env_kwargs": {"choices": 5}, "recurrent": "gru"},
    "lstm": {"env": tasks.Errand, "recurrent": "lstm", "recurrent_size": 4},
    "a2c": {"algorithm": "a2c", "env": tasks.Aim, "exploration": "gsde"},
    "squashed": {"env": tasks.Aim, "action_distribution": "squashed", "target_kl": 1},
    "sets": {"env": Queue, "choose_from": "jobs", "entity_size": 4, "graph_layers": 1},
    "constraints": {"env": Offers, "constraints": {"cost": 1}, "max_episode_steps": 5},
    "beta": {"env": tasks.Aim, "action_distribution": "beta"},
    "level replay": {"env": tasks.Three, "failure_buffer": {"size": 4, "priority": "plr"}},
    "alternating": {"sampler": "alternating", "num_workers": 2, "stagger_steps": 6},
    "rnd": {"reward_model": "rnd", "rnd": {"updates_per_frame": 0.05, "minibatch_size": 8}},
    "self-play": {
        "env": TurnLedger,
        "self_play": {"pool_size": 2, "interval": 32, "kl_coef": 0.1},
        "minibatch_size": 8,
    },
    "a team": {"env": ParallelLedger, "multi_agent": {"central_critic": True}},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_POLICY)
def test_on_policy(fit, device, name):
    on_both(fit, device, **TINY | EVALUATED | ON_POLICY[name])


OFF_POLICY = {
    "dqn": {"dqn": {"atoms": 5, "value_range": [0, 9]}, "replay_buffer": {"priority": 0.5}},
    "r2d1": {},
    "sac": {"normalize_obs": True, "normalize_reward": True, "replay_buffer": {"n_step": 2}},
    "td3": {"num_envs": 2},
    "ddpg": {"reward_model": "rnd"},
}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_off_policy(learn, device, algorithm):
    own = OFF_POLICY[algorithm]
    buffer = SHORT["replay_buffer"] | own.get("replay_buffer", {})
    run = on_both(learn, device, **SHORT | own | {"algorithm": algorithm, "replay_buffer": buffer})
    assert run["replay_buffer/updates"] > 0


def test_hindsight(learn, device):
    buffer = SHORT["replay_buffer"] | {"hindsight": 2}
    settings = SHORT | {"env": "examples.bit_flipping:BitFlipping", "replay_buffer": buffer}
    on_both(learn, device, algorithm="dqn", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_replay_buffer_that_is_too_large_stays_on_the_host(learn, accelerator, cuda_graphs):
    watch, settings = Watch(), SHORT | {"normalize_reward": True}
    settings["replay_buffer"] = SHORT["replay_buffer"] | {"size": 100_000}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerator, "memory", 2**20)
        there = learn(
            "sac", device=simulated.NAME, cuda_graphs=cuda_graphs, callbacks=[watch], **settings
        )
    assert watch.run.learner.replay_buffer.ring.device == devices.CPU
    assert_close(there, learn("sac", backend="torch", **settings))


def test_alphazero(tmp_path, device):
    def play(**settings):
        folder = tmp_path / settings.setdefault("device", "cpu")
        settings |= {"use_wandb": False, "html_report": False, "num_workers": 0, "num_envs": 2}
        return train(algorithm="alphazero", log_dir=folder, **settings) | {"dir": folder}

    settings = {"env": "openspiel:tic_tac_toe", "search": {"simulations": 3}, "minibatch_size": 4}
    settings |= {"replay_buffer": {"start": 8, "size": 100}, "rollout_steps": 12, "hidden_size": 8}
    assert on_both(play, device, **settings, **EVALUATED, num_frames=48)["replay_buffer/updates"]


def test_cloning_and_gail(fit, clone, balancing, device):
    on_both(clone, device, dataset=balancing, num_frames=256)
    gail = {"minibatch_size": 8, "updates_per_frame": 0.05}
    on_both(fit, device, dataset=balancing, reward_model="gail", gail=gail, **TINY)


@pytest.mark.slow
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_the_asynchronous_sampler_learns(fit, device, cuda_graphs):
    settings = {"algorithm": "impala", "sampler": "async", "num_workers": 1, "ppo_epoch": 1}
    settings |= {"optimizer": "adam", "optimizer_kwargs": {}, "learning_rate": 0.02}
    settings |= {"rollout_steps": 8, "num_frames": 640, "eval_interval": 320, "hidden_size": 8}
    assert (
        fit(env=tasks.NameIt, device=device, cuda_graphs=cuda_graphs, **settings)["eval/return"]
        == 1
    )


@pytest.mark.slow
def test_a_module_that_is_already_there_trains_evaluates_and_exports(fit, device):
    def encoder(where):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh()).to(where)

    module = encoder(device)
    before = module[0].weight.detach().cpu()
    there = fit(encoder=module, device=device, **TINY)
    assert_close(there, fit(encoder=encoder("cpu"), backend="torch", **TINY))
    assert not torch.equal(module[0].weight.detach().cpu(), before)

    saved = {"load_path": there["dir"], "encoder": module, "device": device}
    assert train(mode="eval", use_wandb=False, eval_episodes=2, **saved)["eval/episodes"] == 2
    observations = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
    policy = load_policy(there["dir"], device=device, encoder=module)
    chosen, values = policy.predict(observations)[0], policy.value(observations)
    session = onnxruntime.InferenceSession(train(mode="export", **saved)["path"])
    assert session.run(["action"], {"observation": observations})[0].tolist() == chosen.tolist()
    on_cpu = load_policy(there["dir"], device="cpu", encoder=encoder("cpu"))
    assert on_cpu.value(observations) == pytest.approx(values, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_run_continues_in_either_direction(fit, learn, device, algorithm):
    def start(**more):
        if algorithm == "ppo":
            settings = TINY | {"recurrent": "gru", "recurrent_size": 4}
            return fit(backend="torch", **settings | more)
        return learn("sac", backend="torch", **SHORT | {"num_frames": 44} | more)

    whole, half = start(), 32 if algorithm == "ppo" else 38
    for first, second in (("cpu", device), (device, "cpu")):
        start(log_dir=first, device=first, num_frames=half)
        assert_close_weights(whole, start(log_dir=first, device=second))


@pytest.mark.slow
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_run_repeats_and_resumes_bit_for_bit(fit, device, cuda_graphs):
    def encoder():
        return nn.Sequential(nn.Linear(4, 6), nn.Dropout())

    settings = TINY | {"num_frames": 128, "save_interval": 64, "encoder": encoder}
    settings |= {"device": device, "cuda_deterministic": True, "cuda_graphs": cuda_graphs}
    settings["schedule"] = {"learning_rate": "linear", "clip_param": "linear"}
    with pytest.raises(Crash):
        fit(log_dir="cut", callbacks=[KillAt(96)], **settings)
    assert have_same_weights(
        fit(log_dir="cut", callbacks=[], **settings)["dir"], fit(**settings)["dir"]
    )


def test_a_device_without_float64_as_apples_is(fit, learn, accelerator):
    with simulated.switched_on(has_float64=False):
        on_both(fit, simulated.NAME, reward_model="rnd", **TINY)
        on_both(learn, simulated.NAME, algorithm="sac", **SHORT, normalize_reward=True)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_bf16_learns(fit, device, cuda_graphs):
    settings = TINY | {"num_frames": 256, "learning_rate": 0.02, "eval_interval": 10**6}
    run = fit(env=tasks.NameIt, bf16=True, device=device, cuda_graphs=cuda_graphs, **settings)
    assert run["eval/return"] == 1


def test_bf16_learns_on_the_cpu(fit):
    settings = TINY | {"num_frames": 256, "learning_rate": 0.02, "eval_interval": 10**6}
    assert fit(env=tasks.NameIt, bf16=True, **settings)["eval/return"] == 1


def test_the_host_waits_once_for_each_action_and_never_for_a_minibatch(fit, device, waits):
    class Count(Callback):
        def on_update(self, run):
            backend, rollouts = run.learner.backend, run.rollouts
            with waits() as self.acting:
                backend.actor.begin(
                    rollouts.layout.actions.noise.draw(np.random.default_rng(), 8, 4)
                )
                for step in range(8):
                    backend.actor.act(step)
            with waits() as self.learning:
                for minibatch in rollouts.minibatches(16, np.random.default_rng(0)):
                    backend.gradients(minibatch, run.ppo.settings)
                    backend.apply()

    count = Count()
    fit(device=device, env=everything, recurrent="lstm", callbacks=[count], **TINY)
    assert (len(count.acting), len(count.learning)) == (8, 0)


def test_alternating_halves_collect_what_lockstep_does(fit):
    settings = {"num_envs": 5, "stagger_steps": 10, "recurrent": "gru", "backend": "torch"}
    settings |= {"rollout_steps": 16, "num_frames": 240, "recurrent_size": 4}
    watches = [Watch(), Watch()]
    together = fit(callbacks=watches[:1], **settings)
    in_turn = fit(callbacks=watches[1:], sampler="alternating", num_workers=2, **settings)
    played = [[(each.seed, each.length) for each in watch.episodes] for watch in watches]
    assert played[0] == played[1] != []
    states = [checkpoint_of(run["dir"])["agent"] for run in (together, in_turn)]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)
    with pytest.raises(UserError, match="an even num_workers"):
        fit(sampler="alternating")


def test_the_simulated_device_refuses_what_a_card_does(accelerator):
    there = torch.ones(2, device=simulated.NAME)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    assert (there * torch.tensor(2.0)).tolist() == [2, 2] and there.sum().item() == 2
    assert accelerator.counts["to host"] == accelerator.counts["synchronisations"] == 2


def test_a_rank_gets_a_gpu_of_its_own_or_none(monkeypatch):
    monkeypatch.setattr(devices, "accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(devices, "count_accelerators", lambda: 2)
    monkeypatch.setattr(devices, "why_unusable", lambda device: None)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert [gpu_of_rank(each) for each in ("auto", "cuda", "cpu")] == [1, 1, None]
    assert choose_device("auto", np.inf).type == "cuda"
    with pytest.raises(UserError, match="device=cuda:0 would put several"):
        gpu_of_rank("cuda:0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert gpu_of_rank("auto") is None and choose_device("auto", np.inf).type == "cpu"
    with pytest.raises(UserError, match="at most 2 ranks"):
        gpu_of_rank("cuda")


def test_mps_is_taken_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(devices, "accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(devices, "count_accelerators", lambda: 1)
    monkeypatch.setattr(devices, "why_unusable", lambda device: None)
    devices.check_device("mps")
    assert [choose_device(each, np.inf).type for each in ("auto", "mps")] == ["cpu", "mps"]
    with pytest.raises(UserError, match="finds 0"):
        devices.check_device("cuda")


def test_an_error_of_nccl_is_not_taken_for_a_lost_rank(monkeypatch):
    def fail(tensor):
        raise torch.distributed.DistBackendError("NCCL error: Duplicate GPU detected")

    replaced = {"get_rank": lambda: 0, "get_world_size": lambda: 2, "all_reduce": fail}
    for name, function in replaced.items():
        monkeypatch.setattr(torch.distributed, name, function)
    with pytest.raises(UserError, match="Duplicate GPU detected"):
        TorchrunGroup().all_reduce(torch.zeros(1))
