"""Give the observation normaliser a start, so that the first rollout is not on raw values."""

from collections.abc import Callable
from functools import partial

import numpy as np

from briskrl.agents import Agent
from briskrl.envs.contract import UNSEEDED, EnvFailure, Envs
from briskrl.networks.normalizers import merge_observations, normalizers_of
from briskrl.sampling.checks import require_finite
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.seeding import HALF, derive_seed, training_seed
from briskrl.spaces.parts import Fields

FRAMES = 256
_FEWEST_STEPS = 8


def warm_up(agent: Agent, envs: Envs, scheduler: EpisodeScheduler) -> None:
    """An agent with loaded statistics keeps them."""
    counts = [each.count for each in normalizers_of(agent).values()]
    if not counts or any(each.any() for each in counts):
        return
    check = partial(require_finite, envs.layout.observations)
    seen = random_steps(envs, scheduler, getattr(agent, "spans_bounds", False), check)
    merge_observations(agent, seen.__getitem__)


def random_steps(
    envs: Envs,
    scheduler: EpisodeScheduler,
    spans_bounds: bool,
    check: Callable[[Fields], None],
    frames: int = FRAMES,
) -> Fields:
    """Return the fields that are normalised, and their masks, of a few steps that are no frames."""
    spread = envs.layout.actions.units if spans_bounds else 1.0
    buffers, layout, seed, rank = envs.buffers, envs.layout, scheduler.run_seed, scheduler.rank
    generator = np.random.default_rng(derive_seed(seed, rank, "warm-up"))
    buffers.seeds[:] = [training_seed(seed, rank, env, 0) for env in range(envs.num_envs)]
    buffers.tasks[:] = [scheduler.draw_task() for _ in range(envs.num_envs)]
    vectors = layout.observations.vectors
    seen: dict[str, list[np.ndarray]] = {name: [] for name in (*vectors, *vectors.values()) if name}
    try:
        envs.reset()
        buffers.seeds[:] = UNSEEDED
        for _ in range(max(_FEWEST_STEPS, frames // envs.num_envs)):
            if envs.identity.is_game:  # many take a seed of None to mean a new generator
                buffers.seeds[:] = generator.integers(HALF, 2 * HALF, envs.num_envs)
            fields = {name: buffers.observations[name].copy() for name in seen}
            check(fields)
            mask = buffers.observations.get("mask")
            endings = envs.step(
                layout.actions.draw_at_random(generator, envs.num_envs, mask, spread)
            )
            void = [ending.env for ending in endings if ending.void]
            for name, field in fields.items():
                seen[name].append(np.delete(field, void, 0))
    except EnvFailure as failure:
        failure.where = (
            f" (seed {training_seed(seed, rank, failure.envs[0], 0)}, warming up before frame 0)"
        )
        raise
    return {name: np.concatenate(steps) for name, steps in seen.items()}
