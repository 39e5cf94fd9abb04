"""Choose how a factory's environments are stepped."""

import math
import os
import pickle
import sys
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle

from briskrl.cores import host_memory, sharers, usable_cores
from briskrl.envs.adapters import adapt
from briskrl.envs.contract import BuildFailure, Envs
from briskrl.envs.crew import WorkerConfig
from briskrl.envs.hosts import Cluster
from briskrl.envs.make import EnvFactory, is_batched
from briskrl.envs.pace import Pace
from briskrl.envs.pool import Pool
from briskrl.envs.probing import probe
from briskrl.envs.restarts import Restarts, Supervision
from briskrl.envs.variants import build_env
from briskrl.errors import UserError
from briskrl.seeding import GlobalGenerators, derive_seed, separate_randomness
from briskrl.spaces.layout import Encoding

# The least work that makes a further process worth its overhead.
_HANDOVER_SECONDS = 150e-6  # per process and step, in lockstep
_ROLLOUT_SECONDS = 1e-3  # per process and rollout, with worker-side inference
_WORKER_SIDE_SECONDS = 20.0  # per process and run, with that too: each takes 100 MB for its kernels
_START_SECONDS = 2.0  # in the whole run, to start any worker at all
# Of half of the job's share of the memory, what training's workers and evaluation's may take.
_TRAINING_MEMORY, _EVALUATION_MEMORY = 0.8, 0.2


@dataclass(frozen=True)
class Vectorization:
    """The settings that decide who steps the environments."""

    num_envs: int
    num_workers: int | str = 0
    vec_env: str = "builtin"
    env_timeout: float | None = None
    worker_restarts: int = 0
    restart_wait: float = 0.0
    env_threads: bool | int = 0
    cluster: Cluster | None = None
    pin_workers: bool = False
    num_frames: int | None = None
    sampler: str = "lockstep"
    worker_side_steps: int = 0  # how many steps a worker is expected to play by itself
    acting_seconds: float = 0.0  # how long a worker is expected to take to choose each action
    memory_share: float = _TRAINING_MEMORY

    @property
    def threads(self) -> int:
        return self.num_envs if self.env_threads is True else int(self.env_threads)

    def for_evaluation(
        self, eval_episodes: int, eval_seeds: list[int] | None, eval_num_envs: int | str = "auto"
    ) -> "Vectorization":
        """Fewer environments, for a small share of the frames."""
        episodes = len(eval_seeds) if eval_seeds else eval_episodes
        copies = self.num_envs if isinstance(eval_num_envs, str) else max(1, eval_num_envs)
        frames = self.num_frames and self.num_frames // 10
        return replace(
            self,
            num_envs=min(copies, episodes),
            num_frames=frames,
            memory_share=_EVALUATION_MEMORY,
            sampler="lockstep",
            worker_side_steps=0,
            acting_seconds=0.0,
        )


def vectorize(factory: EnvFactory, seed: int, encoding: Encoding, how: Vectorization) -> Envs:
    """Build the environments. A factory that returns a vector environment is called once."""
    if how.vec_env != "builtin":
        return adapt(_sb3_vec_env(factory, seed, how), encoding, seed)
    pool = partial(Pool, factory, how.num_envs, seed, encoding)
    rules = Supervision(how.env_timeout, how.worker_restarts, how.restart_wait, bool(how.cluster))
    usual = WorkerConfig(pinned=how.pin_workers, threads=how.threads)
    # One environment is built first, to see what kind it is. It is the pool's first only where no
    # worker could be used; else it is thrown away, so that the choice leaves no trace on the run.
    needs_workers = rules.recovers or how.env_timeout is not None or how.sampler == "async"
    could_share = how.num_envs > 1 and os.name == "posix"
    if how.num_workers == 0 or (
        how.num_workers == "auto" and not could_share and not needs_workers
    ):
        first = build_env(factory, 0, seed)
        return adapt(first, encoding, seed) if is_batched(first) else pool(usual, first)
    if os.name != "posix":
        raise UserError("Workers need Linux or macOS. Set num_workers=0, or vec_env=subproc.")
    if how.num_workers != "auto" or needs_workers:
        config = replace(usual, parent_steps=False, rules=rules, cluster=how.cluster)
        return _all_in_workers(factory, seed, encoding, how, config)
    with separate_randomness(derive_seed(seed, "probe")):
        first = build_env(factory, 0, seed)
        if is_batched(first):
            return adapt(first, encoding, seed)
        workers = _workers_that_pay(factory, first, seed, encoding, how)
    try:
        return pool(replace(usual, workers=workers, may_act=workers < max(2, usable_cores())))
    except BuildFailure as failure:
        if failure.envs == [0]:
            failure.cause += "\nOne was built before. If there can be only one, set num_envs=1."
        raise


def _all_in_workers(
    factory: EnvFactory, seed: int, encoding: Encoding, how: Vectorization, config: WorkerConfig
) -> Pool:
    """Whatever must be known of the environment is tried on one that is then thrown away."""
    rules, restarts = config.rules, Restarts(config.rules.restarts)
    if isinstance(how.num_workers, int):
        workers, may_add = how.num_workers, False
    else:
        workers = how.cluster.count_threads() if how.cluster else usable_cores()
        may_add = not how.cluster and how.num_envs > workers
    if rules.recovers or may_add:
        with closing(
            Pool(factory, 1, seed, encoding, replace(config, workers=1), None, restarts)
        ) as trial:
            if may_add and (more := _processes_for_waiting(trial.pace(), how)) > workers:
                workers, config = more, replace(config, may_act=False)
            if rules.recovers and not trial.identity.is_stock:
                rules = replace(rules, is_deterministic=probe(trial, None).repeats)
    config = replace(config, workers=min(workers, how.num_envs), rules=rules)
    return Pool(factory, how.num_envs, seed, encoding, config, restarts=restarts)


def _workers_that_pay(
    factory: EnvFactory, env: object, seed: int, encoding: Encoding, how: Vectorization
) -> int:
    """Time a few steps of `env`, close it, and return how many workers would speed the run up."""
    generators = GlobalGenerators()
    before = _generator_states(generators)
    with closing(Pool(factory, 1, seed, encoding, WorkerConfig(), env)) as pool:
        pace = pool.pace()
    if _generator_states(generators) != before:
        return 0  # it draws from a global generator, so workers would change the result
    seconds = how.acting_seconds + pace.seconds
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
    processes = min(int(max(work / _HANDOVER_SECONDS, worker_side)), usable_cores(), how.num_envs)
    if pace.waits and how.num_envs > processes * max(1, how.threads):
        # Only a worker can show what a worker takes.
        one = WorkerConfig(workers=1, parent_steps=False)
        with suppress(UserError), closing(Pool(factory, 1, seed, encoding, one)) as pool:
            processes = max(processes, _processes_for_waiting(pool.pace(), how))
    return max(0, processes - 1)


def _processes_for_waiting(pace: Pace, how: Vectorization) -> int:
    """Return how many it takes to keep the cores busy, as far as that pays and fits in memory."""
    if not pace.waits:
        return 0
    cores, threads = usable_cores(), max(1, how.threads)
    whole_run = pace.seconds * (how.num_frames or math.inf) / threads
    most = min(
        math.ceil(how.num_envs / threads),
        cores * pace.seconds / (pace.busy_seconds + _HANDOVER_SECONDS / 3) / threads,
        math.sqrt(whole_run * cores / pace.start_seconds),  # beyond, starting one costs more
        how.memory_share * host_memory() / 2 / sharers() / pace.memory,
    )
    # A step lasts as long as the largest share takes.
    return math.ceil(how.num_envs / math.ceil(how.num_envs / max(1, int(most))))


def _generator_states(generators: GlobalGenerators) -> bytes:
    state = generators.state_dict()
    torch_state = state["torch"].numpy() if "torch" in state else None
    return pickle.dumps((state["python"], state["numpy"], torch_state))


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
