"""Say in plain words what a run's metrics suggest has gone wrong."""

import math
from collections.abc import Iterator
from statistics import fmean

from briskrl.spaces.actions import ActionLayout
from briskrl.storage.folder import Row, Summary

Rows = list[Row]


def _recent(rows: Rows, key: str) -> float | None:
    """Return the mean over the last quarter of the reports that have the key."""
    values = [row[key] for row in rows if key in row]
    return fmean(values[len(values) * 3 // 4 :]) if values else None


def _collapse_threshold(actions: ActionLayout) -> float:
    """Return the entropy below which a policy counts as collapsed.

    For discrete actions it is 2% of the largest possible. For a continuous one it is that of a
    Gaussian whose deviation is 2% of half the action's range, and at most 0.02.
    """
    choices = sum(map(math.log, actions.categories))
    reaches = [min(reach, 1) or 1 for reach in actions.reach.tolist()]
    spread = 0.02 * math.sqrt(2 * math.pi * math.e)
    return 0.02 * choices + sum(math.log(spread * reach) for reach in reaches)


def _about_ending_at_once(rows: Rows) -> str | None:
    """Where each step costs and a failure does not, the best policy fails as soon as it can."""
    lengths = [row["train/length"] for row in rows if "train/length" in row]
    now, total = _recent(rows, "train/length"), _recent(rows, "train/return")
    if now is None or total is None or total > 0 or _recent(rows, "train/success"):
        return None
    if not (now <= min(20, max(lengths) / 4) or (now < 10 and now < 0.9 * lengths[0])):
        return None
    return (
        f"Episodes have shrunk from {max(lengths):.3g} steps to {now:.3g}, with a return of"
        f" {total:.3g}: it pays to end them at once. If such an end is a failure, give it a"
        " penalty, or pay for each step that avoids it."
    )


def warnings_of(rows: Rows, summary: Summary, actions: ActionLayout) -> Iterator[str]:
    if broken := summary.get("broken_limits"):
        yield (
            f"The policy does not meet its limits: {broken}. Train for longer. If training's"
            " episodes do meet them, the policy may need its random actions:"
            " set eval_deterministic=false, and sample when you use it."
        )
    entropy = _recent(rows, "loss/entropy")
    if entropy is not None and entropy < _collapse_threshold(actions):
        yield (
            f"The entropy has collapsed to {entropy:.3g}: the policy no longer explores. If its"
            " return is not yet good, raise entropy_coef or lower learning_rate."
        )
    divergence = _recent(rows, "loss/approx_kl")
    if divergence is not None and divergence > 0.05:
        yield (
            f"The KL divergence is too large, at {divergence:.3g} an update. Lower learning_rate or"
            " ppo_epoch, or set target_kl."
        )
    explained = _recent(rows, "loss/explained_variance")
    if explained is not None and explained < 0.05:
        yield (
            f"The critic explains nothing: {explained:.3g} of the returns' variance. That is"
            " harmless once every episode earns the same. If it stays so in a longer run, the"
            " observation may lack what the reward depends on: try frame_stack or recurrent."
        )
    if (clipped := _recent(rows, "loss/clipped") or 0) > 0.25:
        yield f"{clipped:.0%} of the targets lie outside the critic's range. Widen dqn.value_range."
    if early := _about_ending_at_once(rows):
        yield early
    if summary["frames"] and not any("train/return" in row for row in rows):
        yield "No episode ever ended in training. If none can, set max_episode_steps."
    if unfinished := summary.get("eval/unfinished"):
        yield f"{unfinished} episodes of the last pass were cut at eval_steps, before their end."
    share = summary.get("time/env", 0) / summary.get("time/seconds", math.inf)
    if share > 0.8:
        yield (
            f"The environment is the bottleneck, with {share:.0%} of the time. More cores and"
            " num_workers would help, or sampler=async if its steps vary in length."
        )
