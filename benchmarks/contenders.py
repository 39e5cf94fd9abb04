"""Time one trainer on one workload. `speed.py` runs each in a process of its own.

A callback times briskrl, so it pays for the guards that any callback turns on. SB3 is spared the
user's further loss. Rejax also clips its values, and clips its gradient by entry and not by norm.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks import off_policy
from benchmarks.workloads import WORKLOADS, Workload


class Stopwatch:
    """Measures whole updates, in turns. After each it prints the rate, and waits for a line."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.unmeasured = 0  # updates at the start of each turn
        self._laps: list[tuple[float, int]] = []

    def lap(self, frames: int) -> bool:
        """Note the end of an update, and return whether there are no more turns."""
        self._laps.append((time.perf_counter(), frames))
        laps = self._laps[self.unmeasured :]
        (start, first), (end, last) = (laps or self._laps)[0], self._laps[-1]
        if len(laps) < 2 or end - start < self.seconds:
            return False
        is_over = not self.report((last - first) / (end - start))
        self._laps = [(time.perf_counter(), frames)]
        return is_over

    def report(self, fps: float) -> bool:
        """The first report is of a warm-up, and only says that the contender is ready."""
        print(f"\nrate {fps}", flush=True)
        return bool(sys.stdin.readline())


def briskrl(workload: Workload, watch: Stopwatch, **settings: Any) -> None:
    from briskrl import Callback

    class Timing(Callback):
        def on_update(self, run: Any) -> None:
            if watch.lap(run.frames):
                run.stop()

    if settings.get("sampler") == "async":
        watch.unmeasured = 4  # its workers have filled their queues during the others' turns
    train = off_policy.train_briskrl if workload.is_off_policy else train_briskrl
    train(workload, Timing(), **settings)


def train_briskrl(workload: Workload, callback: object, **settings: Any) -> None:
    from benchmarks import users
    from briskrl import Trainer
    from examples.tensor_envs import CartPoles

    network = {
        "mlp": {"hidden_size": workload.width, "activation": workload.activation},
        "lstm": {"recurrent": "lstm"},
        "cnn": {"hidden_size": []},
        **{name: {"encoder": each, "hidden_size": []} for name, each in users.ENCODERS.items()},
    }
    defaults = {"num_workers": 0, "device": "cpu", "num_frames": None, **network[workload.network]}
    defaults |= {"log_std_init": 0, "schedule": {"learning_rate": "constant"}}  # as in SB3
    with tempfile.TemporaryDirectory() as folder:
        (users.PenalisedTrainer if workload.has_own_loss else Trainer).train(
            env=CartPoles if workload.is_tensors else workload.make,
            num_envs=workload.num_envs,
            rollout_steps=workload.steps,
            minibatch_size=workload.minibatch,
            ppo_epoch=workload.epochs,
            algorithm=workload.algorithm,
            normalize_obs=workload.normalized,
            normalize_reward=workload.normalized,
            eval_interval=None,
            html_report=False,
            callbacks=[callback],
            log_dir=folder,
            wandb={"mode": "offline"},
            **defaults | settings,
        )


def peer(workload: Workload, watch: Stopwatch, name: str, threads: int, vec_env: str) -> None:
    import torch
    from stable_baselines3 import A2C, PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

    from benchmarks.users import ENCODERS

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 64)
            self.layers = ENCODERS[workload.network](space)

        def forward(self, observations: torch.Tensor) -> torch.Tensor:
            return self.layers(observations)

    class Timing(BaseCallback):
        is_enough = False

        def _on_rollout_start(self) -> None:
            if self.num_timesteps:
                self.is_enough = watch.lap(self.num_timesteps)

        def _on_step(self) -> bool:
            return not self.is_enough

    torch.set_num_threads(threads)
    if workload.is_off_policy:
        off_policy.train_peer(workload, name, Timing())
        return
    envs = (DummyVecEnv if vec_env == "dummy" else SubprocVecEnv)(
        [workload.make] * workload.num_envs
    )
    envs = VecNormalize(envs) if workload.normalized else envs
    algorithm, policy, options = PPO, "CnnPolicy" if workload.network == "cnn" else "MlpPolicy", {}
    if name == "sbx":
        from sbx import PPO as algorithm
    if workload.network == "lstm":
        from sb3_contrib import RecurrentPPO as algorithm

        policy, options = "MlpLstmPolicy", {"lstm_hidden_size": 64}
    sizes = {
        "n_steps": workload.steps,
        "batch_size": workload.minibatch,
        "n_epochs": workload.epochs,
    }
    if workload.width != 64:
        options = {"net_arch": [workload.width] * 2}
    if workload.activation == "relu":
        options["activation_fn"] = torch.nn.ReLU
    if workload.network in ENCODERS:
        options = {"features_extractor_class": Extractor, "net_arch": []}
    if workload.algorithm == "a2c":
        algorithm, sizes = A2C, {"n_steps": workload.steps}
    model = algorithm(policy, envs, policy_kwargs=options, device="cpu", seed=0, **sizes)
    model.learn(10**9, callback=Timing())
    envs.close()


def rltools(workload: Workload, watch: Stopwatch) -> None:
    """It compiles C++ for a minute or two at first, and fails in a process that has torch."""
    if workload.is_off_policy:
        off_policy.train_rltools(workload, watch.lap)
        return
    from rltools import PPO

    module = PPO(
        workload.make,
        enable_evaluation=False,
        interface_name="briskrl_benchmark",
        N_ENVIRONMENTS=workload.num_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=workload.steps,
        BATCH_SIZE=workload.minibatch,
        N_EPOCHS=workload.epochs,
        OPTIMIZER_ALPHA=3e-4,
        STEP_LIMIT=10**5,
    )
    state, frames = module.State(0), 0
    while not watch.lap(frames):
        state.step()
        frames += workload.num_envs * workload.steps


def rejax(workload: Workload, watch: Stopwatch) -> None:
    """One compiled program trains for 65,536 frames in gymnax's CartPole, with no evaluation."""
    import jax
    from rejax import PPO

    size = workload.num_envs * workload.steps
    algorithm = PPO.create(
        env=workload.env,
        num_envs=workload.num_envs,
        num_steps=workload.steps,
        num_minibatches=size // workload.minibatch,
        num_epochs=workload.epochs,
        max_grad_norm=0.5,
        ent_coef=0.0,
        agent_kwargs={"activation": workload.activation},
    )
    iterations = 2**16 // size
    train = jax.jit(
        lambda state: jax.lax.fori_loop(
            0, iterations, lambda _, each: algorithm.train_iteration(each), state
        )
    )
    state = algorithm.init_state(jax.random.PRNGKey(0))
    for _ in range(2):  # the second compiles it for the types that the first returns
        state = jax.block_until_ready(train(state))
    frames = 0
    while not watch.lap(frames):
        state = jax.block_until_ready(train(state))
        frames += iterations * size


def _bare_steps_per_second(workload: Workload, seconds: float) -> float:
    env = workload.make()
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(200)]
    steps, spent = 0, 0.0
    while spent < seconds:  # resets aside: how often they come depends on the policy
        started = time.perf_counter()
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            steps += 1
            if terminated or truncated:
                spent += time.perf_counter() - started
                env.reset()
                started = time.perf_counter()
        spent += time.perf_counter() - started
    return steps / spent


def bare(workload: Workload, watch: Stopwatch, processes: int) -> None:
    """Frames per second of environments alone, in so many processes at once."""
    with multiprocessing.Pool(processes) as pool:
        jobs = [(workload, watch.seconds)] * processes
        while watch.report(sum(pool.starmap(_bare_steps_per_second, jobs))):
            pass


def floor(workload: Workload, watch: Stopwatch) -> None:
    while watch.report(_floor(workload, watch)):
        pass


def _floor(workload: Workload, watch: Stopwatch) -> float:
    """The bare environment plus the networks' arithmetic at one core's SGEMM rate."""
    from threadpoolctl import threadpool_limits

    square, times = np.random.default_rng(0).random((512, 512), np.float32), []
    with threadpool_limits(1):
        for _ in range(30):
            started = time.perf_counter()
            square @ square
            times.append(time.perf_counter() - started)
    multiply_adds_per_second = 512**3 / float(np.median(times))
    env = workload.make()
    inputs, outputs = env.observation_space.shape[0], getattr(env.action_space, "n", None)
    weights = 2 * (inputs * 64 + 64 * 64) + 64 * ((outputs or env.action_space.shape[0]) + 1)
    passes = 1 + 3 * workload.epochs  # to collect; then in each epoch, one forward and two back
    arithmetic = passes * weights / multiply_adds_per_second
    if workload.is_off_policy:
        work = off_policy.multiply_adds(workload, inputs, env.action_space.shape[0])
        arithmetic = work / multiply_adds_per_second
    return 1 / (1 / _bare_steps_per_second(workload, watch.seconds / 2) + arithmetic)


if __name__ == "__main__":
    function, workload_name, duration, keywords = json.loads(sys.argv[1])
    contenders = briskrl, peer, rltools, rejax, bare, floor
    contender: Any = {each.__name__: each for each in contenders}[function]
    if cores := WORKLOADS[workload_name].cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    contender(WORKLOADS[workload_name], Stopwatch(duration), **keywords)
