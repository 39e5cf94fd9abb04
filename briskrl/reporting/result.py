"""Say which policy a run's folder stands for."""

import math

from briskrl.storage.folder import BEST, CHECKPOINT, Summary

_TOLERANCE = 0.1  # of the best value's size


def sign_of(best_metric: str) -> int:
    """Return -1 if lower is better."""
    return -1 if best_metric.startswith("-") else 1


def has_fallen(summary: Summary, best_metric: str) -> bool:
    """Whether the last value of `best_metric` is over 10% worse than the best."""
    name, sign = best_metric.lstrip("-"), sign_of(best_metric)
    last, best = summary.get(name, math.nan), summary.get("best", math.nan)
    return bool(sign * (best - last) > _TOLERANCE * abs(best))


def describe_result(summary: Summary, best_metric: str) -> str:
    return f"{_describe_policy(summary, best_metric)} {describe_limits(summary)}".rstrip()


def describe_limits(summary: Summary) -> str:
    if "broken_limits" in summary:
        return f"It does not meet its limits: {summary['broken_limits']}."
    if not summary.get("meets_limits"):
        return ""
    costs = [
        f"{k.split('/', 2)[2]} {x:.4g}" for k, x in summary.items() if k.startswith("policy/sum/")
    ]
    text = f"It meets its limits{', with ' if costs else ''}{', '.join(costs)}."
    if summary.get("policy/frames") == 0:
        text += " No trained policy did better within them. If one would have to mix its actions,"
        text += " set eval_deterministic=false."
    return text


def _describe_policy(summary: Summary, best_metric: str) -> str:
    name = best_metric.lstrip("-")
    if "policy" not in summary:
        text = "The folder stands for its latest checkpoint"
        if has_fallen(summary, best_metric):
            text += f". {BEST} had the best {name}, {summary['best']:.6g}"
        return f"{text}."
    is_last, file = summary["policy"] == CHECKPOINT, summary["policy"]
    which = "its last policy" if is_last else f"{file}, from {summary['policy/frames']:,} frames"
    text = f"The folder stands for {which}: {name} {summary['policy/score']:.6g}"
    if summary["policy/episodes"]:
        text += f" on {summary['policy/episodes']} fresh episodes"
    if "policy/other_score" in summary:
        other = "the best earlier one" if is_last else "the last policy"
        text += f", against {summary['policy/other_score']:.6g} for {other}"
    return f"{text}."
