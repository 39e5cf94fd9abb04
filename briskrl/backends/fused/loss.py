"""The derivatives of `ppo.ppo_loss`, by the log probabilities and by the values."""

import math

import numpy as np
from numpy import float32

from briskrl.backends.fused.activations import ONE, TWO, ZERO
from briskrl.backends.fused.jit import kernel

STATISTICS = ("policy", "value", "entropy", "approx_kl", "clip_fraction")


@kernel
def moments(values: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
    """Return the mean and the sample standard deviation of the rows."""
    mean = squares = 0.0
    for row in rows:
        mean += values[row]
    mean /= len(rows)
    for row in rows:
        squares += (values[row] - mean) ** 2
    return mean, math.sqrt(squares / (len(rows) - 1))


@kernel
def policy_loss(
    log_probs: np.ndarray,
    rows: np.ndarray,
    old_log_probs: np.ndarray,
    advantages: np.ndarray,
    shift: float32,
    scale: float32,
    clip: float,
) -> tuple[float, float, float]:
    """Overwrite `log_probs` with the gradient. Return the loss, the KL and the clipped share.

    L = -mean(min(r A, clip(r) A)) with r = exp(log p - old log p), so dL = -r A / n wherever the
    unclipped term is the smaller, and 0 elsewhere.
    """
    count = len(rows)
    low, high, share = float32(1 - clip), float32(1 + clip), float32(1 / count)
    loss = divergence = clipped = 0.0
    for sample in range(count):
        advantage = (advantages[rows[sample]] - shift) * scale
        log_ratio = log_probs[sample] - old_log_probs[rows[sample]]
        ratio = np.exp(log_ratio)
        gain, clipped_gain = ratio * advantage, min(max(ratio, low), high) * advantage
        is_clipped = clipped_gain < gain
        log_probs[sample] = ZERO if is_clipped else -gain * share
        loss -= clipped_gain if is_clipped else gain
        divergence += ratio - ONE - log_ratio
        clipped += (ratio < low) | (ratio > high)
    return loss / count, divergence / count, clipped / count


@kernel
def value_loss(
    values: np.ndarray,
    rows: np.ndarray,
    old_values: np.ndarray,
    returns: np.ndarray,
    limit: float,
    coefficient: float,
) -> float:
    """Overwrite `values` (batch, 1) with the gradient, and return the loss.

    L = mean(max((v - R)^2, (clip(v) - R)^2)), so dL = 2 (v - R) / n wherever the unclipped term is
    the larger, and 0 elsewhere.
    """
    loss, weight, reach = 0.0, float32(coefficient / len(rows)), float32(limit)
    for sample in range(len(rows)):
        value, old, target = values[sample, 0], old_values[rows[sample]], returns[rows[sample]]
        error, clipped_error = value - target, min(max(value, old - reach), old + reach) - target
        is_clipped = abs(clipped_error) > abs(error)
        values[sample, 0] = ZERO if is_clipped else TWO * error * weight
        loss += clipped_error * clipped_error if is_clipped else error * error
    return loss / len(rows)
