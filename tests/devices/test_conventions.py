"""What a simulator's library means by a success and by a bound; and cards that misbehave."""

import contextlib
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from briskrl import UserError, devices, distributed, load_policy, memory, train
from briskrl.app import resources
from briskrl.backends.graphs import capture
from briskrl.cores import shared_among
from tests import tasks
from tests.devices import simulators
from tests.devices.test_simulators import SIX
from tests.helpers import Watch, checkpoint_of


class Task(simulators.ManiSkill):
    __module__ = "mani_skill.envs.tasks"


def task():
    return simulators.ManiSkillTimeLimit(Task(6))


@pytest.mark.slow
@pytest.mark.parametrize("env", [task, lambda: simulators.ManiSkillVector(task())])
@pytest.mark.parametrize("follows", [True, False])
def test_maniskills_success_is_bootstrapped_and_ranks_the_policies(fit, env, follows):
    class Check(Watch):
        def on_rollout(self, run, rollouts):
            assert rollouts.terminated.any() != follows
            assert rollouts.truncated[:, ::2].any() == follows

    settings = SIX | {"env": env, "eval_interval": 48, "eval_episodes": 6, "callbacks": [Check()]}
    run = fit(**settings, env_conventions=follows, step_infos=["elapsed_steps"])
    assert run["best"] == run["eval/success" if follows else "eval/return"]
    assert run["eval/sum/elapsed_steps"] == (3 + 6) / 2
    assert 3 < run["train/sum/elapsed_steps"] < 6
    run = fit(**settings | {"num_frames": 192}, log_dir=run["dir"])
    assert checkpoint_of(run["dir"])["settings"]["best_metric"].endswith("success") == follows


class Clipped(simulators.VecEnv):
    single_action_space = spaces.Box(-100, 100, (1,))


class Sb3VecEnvWrapper(DummyVecEnv):
    def __init__(self):
        super().__init__(
            [lambda: tasks.Strict(spaces.Box(-1, 1, (1,)), Clipped.single_action_space)]
        )


@pytest.mark.parametrize("env", [lambda: Clipped(6), Sb3VecEnvWrapper])
@pytest.mark.parametrize("follows", [True, False])
def test_isaac_labs_bounds_are_only_a_clip(fit, env, follows, capsys):
    run = fit(env=env, num_frames=1, minibatch_size=8, backend="torch", env_conventions=follows)
    policy = load_policy(run["dir"])
    assert (policy.agent.action_scale is None) == follows
    assert f"actions are {'clipped' if follows else 'scaled from'}" in capsys.readouterr().err


def test_sac_refuses_to_explore_a_clip():
    with pytest.raises(UserError, match="only a clip"):
        train(env=lambda: Clipped(6), algorithm="sac", use_wandb=False)


def test_a_card_without_kernels_is_passed_over_or_refused(accelerator, device, monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nmore")

    monkeypatch.setattr(torch, "ones", fail)
    assert resources.choose_device("auto", np.inf) == devices.CPU
    assert "no kernel image" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"no kernel image.*built for the card"):
        resources.choose_device(device, 0)


def test_parallel_jobs_share_a_cards_memory(accelerator, device, monkeypatch):
    monkeypatch.setattr(devices, "free_and_total_memory", lambda _: (1000, 1000))
    card = torch.device(device)
    assert memory.place_replay_buffer(500, 0, card) == card
    with shared_among(4):
        assert [memory.place_replay_buffer(n, 0, card) for n in (140, 160)] == [
            card,
            devices.CPU,
        ]


def test_a_capture_that_fails_leaves_the_thread_on_its_own_stream(monkeypatch):
    now = ["own"]

    @contextlib.contextmanager
    def stream(chosen):
        before, now[0] = now[0], chosen
        try:
            yield
        finally:
            now[0] = before

    @contextlib.contextmanager
    def graph(*_, stream, **__):
        """As torch's, which ends the capture before it leaves the stream."""
        now[0] = stream
        yield
        raise RuntimeError("operation failed due to a previous error during capture")

    cuda = types.SimpleNamespace(CUDAGraph=object, graph=graph, stream=stream)
    cuda.device, cuda.current_stream = contextlib.nullcontext, lambda _: now[0]
    monkeypatch.setattr(capture, "functions_of", lambda _: cuda)
    monkeypatch.setattr(capture, "_stream_for", lambda _: "capturing")
    with pytest.raises(RuntimeError, match="during capture"):
        capture.Graph(lambda: None, devices.CPU)
    assert now == ["own"]


def test_a_rank_that_fails_on_a_gpu_does_not_wait_for_the_others(monkeypatch, tmp_path):
    calls = {}
    torchs = types.SimpleNamespace(
        rendezvous=lambda _: iter([(None, 0, 2)]),
        PrefixStore=lambda *_: None,
        get_default_backend_for_device=lambda _: "nccl",
        init_process_group=lambda *_, timeout, **__: calls.update(timeout=timeout),
        destroy_process_group=lambda: calls.update(end="waits"),
        get_rank=lambda: 0,
        get_world_size=lambda: 2,
    )
    doubles = {"distributed": torchs, "gpu_of_rank": lambda _: 0, "_agree_on_prefix": lambda *_: ""}
    for name, double in (
        doubles | {"_abort_process_group": lambda: calls.update(end="aborts")}
    ).items():
        monkeypatch.setattr(distributed, name, double)
    monkeypatch.setattr(devices, "accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setenv("WORLD_SIZE", "2"), monkeypatch.setenv("RANK", "0")
    with pytest.raises(ZeroDivisionError), distributed.joining("train", tmp_path, "cuda"):
        raise ZeroDivisionError
    assert calls["end"] == "aborts" and calls["timeout"].total_seconds() > 0


def test_a_single_task_of_maniskills_is_bootstrapped_too(fit):
    class Single(tasks.Three):
        __module__ = "mani_skill.utils.wrappers"

        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            return observation, reward, terminated or truncated, False, info

    class Check(Watch):
        def on_rollout(self, run, rollouts):
            assert rollouts.truncated.any() and not rollouts.terminated.any()

    assert fit(env=lambda: gym.Wrapper(Single()), callbacks=[Check()], num_frames=1)["frames"]
