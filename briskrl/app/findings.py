"""What `mode=check` concludes from an environment's spaces and from some random steps."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from briskrl.app.routing import Config
from briskrl.envs.contract import UNSEEDED, Envs
from briskrl.sampling.checks import require_finite
from briskrl.spaces.layout import Layout
from briskrl.spaces.parts import Fields
from briskrl.spaces.tree import dotted

_SECONDS, _MOST_STEPS, _FEWEST_STEPS = 2.0, 5000, 8


class Finding(NamedTuple):
    level: Literal["ok", "note", "warning", "error"]  # with an error, training fails
    topic: str
    text: str


@dataclass
class Sample:
    """Some random steps. `lows` and `highs` are those of each entry of each field."""

    lows: Fields
    highs: Fields
    rewards: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # of each step, for one environment
    lengths: list[int] = field(default_factory=list)  # of the episodes that ended

    @classmethod
    def play(cls, envs: Envs, spread: np.ndarray | float) -> "Sample":
        buffers, layout, count = envs.buffers, envs.layout, envs.num_envs
        generator, fields = np.random.default_rng(0), buffers.observations
        buffers.seeds[:] = generator.integers(2**30, size=count)
        envs.reset()
        sample = cls(
            {name: array.min(axis=0) for name, array in fields.items()},
            {name: array.max(axis=0) for name, array in fields.items()},
        )
        lengths, deadline = np.zeros(count, int), time.monotonic() + _SECONDS
        for step in range(_MOST_STEPS):
            require_finite(layout.observations, fields)
            for name, array in fields.items():
                np.minimum(sample.lows[name], array.min(axis=0), out=sample.lows[name])
                np.maximum(sample.highs[name], array.max(axis=0), out=sample.highs[name])
            if step >= _FEWEST_STEPS and time.monotonic() > deadline:
                break
            buffers.seeds[:] = UNSEEDED if envs.seeding_is_costly else generator.integers(2**30)
            actions = layout.actions.draw_at_random(generator, count, fields.get("mask"), spread)
            started = time.perf_counter()
            endings = envs.step(actions)
            sample.seconds.append((time.perf_counter() - started) / count)
            require_finite(layout.observations, {"reward": buffers.rewards})
            sample.rewards += buffers.rewards.tolist()
            lengths += 1
            for ending in endings:
                if not ending.void:
                    sample.lengths.append(int(lengths[ending.env]))
                lengths[ending.env] = 0
        return sample

    @property
    def step_seconds(self) -> float:
        """The mean, resets included, without a first step that may compile something."""
        return fmean(self.seconds[1:]) if self.lengths else median(self.seconds)


def about_observations(layout: Layout, sample: Sample, config: Config) -> Iterator[Finding]:
    observations, found = layout.observations, []
    for part in observations.parts:
        if not isinstance(part.space, spaces.Box):
            continue
        low, high = (each[part.field][part.columns].ravel() for each in (sample.lows, sample.highs))
        with np.errstate(over="ignore"):
            least, most = (
                each.ravel().astype(np.float32) for each in (part.space.low, part.space.high)
            )
        outside = np.flatnonzero((low < least) | (high > most))
        if len(outside):
            entry = outside[0]
            found.append(
                f"entry {entry} of the {part.name} ran from {low[entry]:.4g} to {high[entry]:.4g},"
                f" outside its space's {least[entry]:.4g} to {most[entry]:.4g}. It is used as it"
                " is. Mend the space if the values are right."
            )
    yield from (Finding("warning", "observations", text) for text in found)
    if not found:
        yield Finding("ok", "observations", "within their space.")
    if observations.ignored:
        text = f"{', '.join(map(dotted, observations.ignored))} is left out."
        yield Finding("note", "observations", text)
    if all(np.array_equal(sample.lows[name], sample.highs[name]) for name in sample.lows):
        yield Finding(
            "note", "observations", "they never changed, so the policy has nothing to go by."
        )
    elif "vector" in sample.lows and not config["normalize_obs"]:
        size = float(np.maximum(-sample.lows["vector"], sample.highs["vector"]).max())
        if size and not 1e-2 <= size <= 1e2:
            text = f"observations reach {size:.3g}, which is far from 1. Set normalize_obs=true."
            yield Finding("warning", "scale", text)


def about_rewards(sample: Sample, config: Config) -> Iterator[Finding]:
    low, high = min(sample.rewards), max(sample.rewards)
    size = max(-low, high)
    if not size:
        text = (
            f"all 0 in {len(sample.rewards):,} random steps. Shaping or a curriculum may be needed."
        )
        yield Finding("note", "rewards", text)
    elif not config["normalize_reward"] and not 1e-2 <= size <= 1e2:
        text = f"rewards reach {size:.3g}, and the critic needs about 1. Set normalize_reward=true."
        yield Finding("warning", "scale", text)
    else:
        yield Finding("ok", "rewards", f"from {low:.4g} to {high:.4g}.")


def about_actions(layout: Layout, config: Config) -> Iterator[Finding]:
    actions = layout.actions
    if not actions.continuous:
        yield Finding("ok", "actions", f"{actions.space}{', with masks' if layout.masked else ''}.")
        return
    reach = actions.reach[np.isfinite(actions.reach) & (actions.reach > 0)]
    is_scaled = (
        actions.is_scaled(config["scale_actions"]) or config["action_distribution"] != "gaussian"
    )
    bounds = f"bounds from {actions.bounds[0].min():.4g} to {actions.bounds[1].max():.4g}"
    if problem := actions.about_precision():
        yield Finding("warning", "actions", problem)
    elif actions.only_clips and not is_scaled:
        yield Finding("ok", "actions", f"{bounds}, which for this simulator are only a clip.")
    elif not np.isfinite(actions.reach).all():
        text = f"{bounds}. Where one is missing, actions start near 0 ± 1. Give the real bounds."
        yield Finding("warning", "actions", text)
    elif not is_scaled and ((reach > 10) | (reach < 0.1)).any():
        text = f"{bounds}, and the policy explores by about 1. Set scale_actions=true."
        yield Finding("warning", "actions", text)
    elif (reach >= 1e4).any():
        text = f"{bounds}, and the policy explores all of that. If they are not real, narrow them."
        yield Finding("note", "actions", text)
    elif is_scaled:
        yield Finding("ok", "actions", f"{bounds}, which the policy spans.")
    else:
        yield Finding("ok", "actions", f"{bounds}.")


def about_episodes(sample: Sample) -> Finding:
    if sample.lengths:
        text = (
            f"{len(sample.lengths):,} ended, after {fmean(sample.lengths):,.0f} steps on average."
        )
        return Finding("ok", "episodes", text)
    return Finding(
        "warning",
        "episodes",
        f"none ended in {len(sample.seconds):,} random steps. If none can, no return is reported:"
        " set max_episode_steps.",
    )
