"""Device placement, checked without a GPU on the meta device, and with one by the `cuda` tests."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl import Callback, UserError, load_policy
from briskrl.agents import Agent
from briskrl.app.resources import choose_device
from briskrl.backends.contract import LossSettings
from briskrl.backends.pytorch import torch_backend
from briskrl.distributed import TorchrunGroup, gpu_of_rank
from briskrl.ppo import ppo_loss
from briskrl.rollouts import RolloutStorage
from briskrl.sampling import lockstep
from briskrl.sampling.staging import DeviceStaging, Staging
from briskrl.spaces.layout import Layout
from tests import tasks
from tests.envs.test_sources import OnTensors
from tests.helpers import Crash, CrashAt, Watch, checkpoint_of, have_same_weights

EVERYTHING = spaces.Dict(
    a=spaces.Box(0, 255, (5, 5, 3), np.uint8), b=spaces.Box(-1, 1, (3,)), c=spaces.Discrete(4)
)
MIXED = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))])


@pytest.mark.parametrize("recurrent", [None, "gru", "lstm"])
def test_an_update_stays_on_the_device_and_never_reads_from_it(recurrent):
    """A meta tensor has no values to read, and refuses to be mixed with one on the CPU."""
    device, layout = torch.device("meta"), Layout(EVERYTHING, MIXED, offers_masks=True)
    agent = Agent(layout, recurrent=recurrent).to(device)
    rollouts = RolloutStorage(4, 2, layout, agent.state_size, device)
    rollouts.void[1, 1] = True
    backend = torch_backend(
        agent, rollouts, ppo_loss, torch.optim.SGD(agent.parameters(), 0.1), 0.5
    )
    generator = np.random.default_rng(0)
    backend.actor.begin(layout.actions.draw_noise(generator, 4, 2))
    backend.critic.compute_values(layout.observations.allocate(2), np.array([1, 6]))
    agent.reward_normalizer.merge(rollouts.real(rollouts.discounted_rewards(0.9)))
    rollouts.compute_targets(agent.reward_normalizer(rollouts.rewards), 0.9, 0.9, (1, 1))
    for minibatch in rollouts.minibatches(4, generator):
        assert backend.gradients(minibatch, LossSettings(0.2, True, 0.1, 0.5, True)).is_meta
        backend.apply()
    agent.obs_normalizer.merge(rollouts.real(rollouts.observations["vector"]))
    assert all(parameter.grad.is_meta for parameter in agent.parameters())


def test_the_packed_copy_to_a_device_stores_what_the_cpu_path_does(fit, monkeypatch):
    settings = {"env": lambda: tasks.Strict(EVERYTHING, MIXED), "recurrent": "gru", "num_envs": 3}
    direct = fit(**settings)
    monkeypatch.setattr(lockstep, "staging_for", DeviceStaging)
    assert have_same_weights(direct["dir"], fit(**settings)["dir"])


@pytest.mark.parametrize("staging", [Staging, DeviceStaging])
def test_alternating_halves_collect_what_lockstep_does(fit, monkeypatch, staging):
    monkeypatch.setattr(lockstep, "staging_for", staging)
    settings = {"num_envs": 5, "stagger_steps": 10, "recurrent": "gru", "backend": "torch"}
    watches = [Watch(), Watch()]
    together = fit(callbacks=watches[:1], **settings)
    in_turn = fit(callbacks=watches[1:], sampler="alternating", num_workers=2, **settings)
    played = [[(each.seed, each.length) for each in watch.episodes] for watch in watches]
    assert played[0] == played[1]
    states = [checkpoint_of(run["dir"])["agent"] for run in (together, in_turn)]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)
    with pytest.raises(UserError, match="an even num_workers"):
        fit(sampler="alternating")


def test_a_rank_gets_a_gpu_of_its_own_or_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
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


def test_an_error_of_nccl_is_not_taken_for_a_lost_rank(monkeypatch):
    def fail(tensor):
        raise torch.distributed.DistBackendError("NCCL error: Duplicate GPU detected")

    replaced = {"get_rank": lambda: 0, "get_world_size": lambda: 2, "all_reduce": fail}
    for name, function in replaced.items():
        monkeypatch.setattr(torch.distributed, name, function)
    with pytest.raises(UserError, match="Duplicate GPU detected"):
        TorchrunGroup().all_reduce(torch.zeros(1))


def test_bf16_learns(fit):
    settings = {"num_frames": 2048, "learning_rate": 3e-3, "eval_interval": 10**6}
    assert fit(env=tasks.NameIt, bf16=True, **settings)["eval/return"] == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"bf16": True},
        {"compile": True},
        {"cuda_graphs": True},
        {"sampler": "alternating", "num_workers": 2},
        {"recurrent": "lstm"},
    ],
)
def test_cuda_learns_and_its_policy_loads_on_the_cpu(fit, extra):
    watch = Watch()
    settings = {"num_frames": 4096, "learning_rate": 3e-3, "callbacks": [watch], **extra}
    run = fit(env=tasks.NameIt, device="cuda", **settings)
    assert watch.run.rollouts.advantages.is_cuda
    assert load_policy(run["dir"], device="cpu").predict([[999], [1001]])[0].tolist() == [0, 1]


@pytest.mark.cuda
def test_cuda_deterministic_resumes_bit_for_bit(fit, tmp_path):
    settings = {"env": lambda: tasks.Strict(EVERYTHING, MIXED), "save_interval": 128}
    settings |= {"device": "cuda", "cuda_deterministic": True}
    with pytest.raises(Crash):
        fit(log_dir=tmp_path / "a", callbacks=[CrashAt(384)], **settings)
    assert have_same_weights(fit(log_dir=tmp_path / "a", **settings)["dir"], fit(**settings)["dir"])


@pytest.mark.cuda
def test_minibatch_steps_never_wait_for_the_gpu(fit):
    class Strictly(Callback):
        steps = 0

        def on_update(self, run):
            torch.cuda.set_sync_debug_mode("error")
            try:
                for minibatch in run.rollouts.minibatches(32, np.random.default_rng(0)):
                    run.learner.backend.gradients(minibatch, run.ppo.settings)
                    run.learner.backend.apply()
                    self.steps += 1
            finally:
                torch.cuda.set_sync_debug_mode("default")

    strictly = Strictly()
    fit(device="cuda", num_frames=1, callbacks=[strictly])
    assert strictly.steps == 4


@pytest.mark.cuda
def test_an_environment_on_the_gpu_trains(fit):
    assert fit(env=OnTensors, env_kwargs={"device": "cuda"}, device="cuda")["train/length"] == 3
