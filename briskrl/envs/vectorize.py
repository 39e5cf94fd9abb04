"""Choose how a factory's environments are stepped."""

import math
import os
import pickle
import sys
import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from briskrl.cores import usable_cores
from briskrl.envs.adapters import adapt
from briskrl.envs.contract import UNSEEDED, BuildFailure, Envs
from briskrl.envs.make import EnvFactory, is_batched
from briskrl.envs.pool import Pool, WorkerConfig
from briskrl.envs.shard import build_env
from briskrl.errors import UserError
from briskrl.seeding import GlobalGenerators, derive_seed, separate_randomness
from briskrl.spaces.layout import Encoding

_PROBE_STEPS, _PROBE_SECONDS = 30, 0.25
# The least work that makes a further process worth its overhead.
_HANDOVER_SECONDS = 150e-6  # per process and step, in lockstep
_ROLLOUT_SECONDS = 1e-3  # per process and rollout, with worker-side inference
_WORKER_SIDE_SECONDS = 20.0  # per process and run, with that too: each takes 100 MB for its kernels
_START_SECONDS = 2.0  # in the whole run, to start any worker at all


@dataclass(frozen=True)
class Vectorization:
    """The settings that decide who steps the environments."""

    num_envs: int
    num_workers: int | str = 0
    vec_env: str = "builtin"
    env_timeout: float | None = None
    worker_restarts: int = 0
    pin_workers: bool = False
    num_frames: int | None = None
    sampler: str = "lockstep"
    worker_side_steps: int = 0  # how many steps a worker is expected to play by itself
    acting_seconds: float = 0.0  # how long a worker is expected to take to choose each action

    def for_evaluation(
        self, eval_episodes: int, eval_seeds: list[int] | None, eval_num_envs: int | str = "auto"
    ) -> "Vectorization":
        """Fewer environments, for a small share of the frames, and no episode is ever dropped."""
        episodes = len(eval_seeds) if eval_seeds else eval_episodes
        copies = self.num_envs if isinstance(eval_num_envs, str) else max(1, eval_num_envs)
        frames = self.num_frames and self.num_frames // 10
        return replace(
            self,
            num_envs=min(copies, episodes),
            num_frames=frames,
            worker_restarts=0,
            sampler="lockstep",
            worker_side_steps=0,
            acting_seconds=0.0,
        )


def vectorize(factory: EnvFactory, seed: int, encoding: Encoding, how: Vectorization) -> Envs:
    """Build the environments. A factory that returns a vector environment is called once."""
    if how.vec_env != "builtin":
        return adapt(_sb3_vec_env(factory, seed, how), encoding, seed)
    pool = partial(Pool, factory, how.num_envs, seed, encoding)
    # One environment is built first, to see what kind it is. It is the pool's first only where no
    # worker could be used; else it is thrown away, so that the choice leaves no trace on the run.
    needs_workers = how.env_timeout is not None or how.worker_restarts > 0 or how.sampler == "async"
    could_share = min(how.num_envs, usable_cores()) > 1 and os.name == "posix"
    if how.num_workers == 0 or (
        how.num_workers == "auto" and not could_share and not needs_workers
    ):
        first = build_env(factory, 0, seed)
        return adapt(first, encoding, seed) if is_batched(first) else pool(WorkerConfig(), first)
    if os.name != "posix":
        raise UserError("Workers need Linux or macOS. Set num_workers=0, or vec_env=subproc.")
    if how.num_workers == "auto" and not needs_workers:
        with separate_randomness(derive_seed(seed, "probe")):
            first = build_env(factory, 0, seed)
            if is_batched(first):
                return adapt(first, encoding, seed)
            workers = _workers_that_pay(factory, first, seed, encoding, how)
        try:
            return pool(WorkerConfig(workers, parent_steps=True, pinned=how.pin_workers))
        except BuildFailure as failure:
            if failure.envs == [0]:
                failure.cause += "\nOne was built before. If there can be only one, set num_envs=1."
            raise
    workers = usable_cores() if isinstance(how.num_workers, str) else how.num_workers
    workers = min(workers, how.num_envs)
    return pool(
        WorkerConfig(
            workers,
            parent_steps=False,
            timeout=how.env_timeout,
            restarts=how.worker_restarts,
            pinned=how.pin_workers,
        )
    )


def _workers_that_pay(
    factory: EnvFactory, env: object, seed: int, encoding: Encoding, how: Vectorization
) -> int:
    """Time a few steps of `env`, close it, and return how many workers would speed the run up."""
    generators = GlobalGenerators()
    before = _generator_states(generators)
    with closing(Pool(factory, 1, seed, encoding, WorkerConfig(), env)) as pool:
        seconds = how.acting_seconds + _seconds_per_step(pool)
    if _generator_states(generators) != before:
        return 0  # it draws from a global generator, so workers would change the result
    whole_run = seconds * (how.num_frames or math.inf)
    if whole_run < _START_SECONDS:
        return 0
    try:
        cloudpickle.dumps(factory)
    except Exception:
        return 0
    work = seconds * how.num_envs
    worker_side = min(
        work * how.worker_side_steps / _ROLLOUT_SECONDS, whole_run / _WORKER_SIDE_SECONDS
    )
    shares = max(work / _HANDOVER_SECONDS, worker_side)
    return max(0, min(int(shares), usable_cores(), how.num_envs) - 1)


def _generator_states(generators: GlobalGenerators) -> bytes:
    state = generators.state_dict()
    torch_state = state["torch"].numpy() if "torch" in state else None
    return pickle.dumps((state["python"], state["numpy"], torch_state))


def _seconds_per_step(pool: Pool) -> float:
    layout, buffers = pool.layout, pool.buffers
    buffers.seeds[:] = UNSEEDED
    pool.reset()
    generator, times = np.random.default_rng(0), [0.0]
    while len(times) <= _PROBE_STEPS and sum(times) < _PROBE_SECONDS:
        actions = layout.actions.draw_at_random(generator, 1, buffers.observations.get("mask"))
        started = time.perf_counter()
        pool.step(actions)
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:]))


def _sb3_vec_env(factory: EnvFactory, seed: int, how: Vectorization) -> object:
    from stable_baselines3.common import vec_env  # slow to import, and seldom needed

    builders: list[Any] = [
        partial(build_env, factory, index, seed) for index in range(how.num_envs)
    ]
    if how.vec_env == "dummy":
        try:
            return vec_env.DummyVecEnv(builders)
        except (TypeError, AssertionError) as error:
            raise UserError(
                f"SB3's DummyVecEnv cannot hold these spaces ({error}). Leave vec_env out."
            ) from error
    # "fork" runs no script again, but only on Linux is it safe beside system libraries' threads.
    return vec_env.SubprocVecEnv(builders, "fork" if sys.platform == "linux" else None)
