"""Whole steps of acting and learning, in one call each: a call costs as much as its arithmetic."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from briskrl.backends.fused.dense import Encoding, Network, backward, encode, forward, refresh
from briskrl.backends.fused.heads import (
    backward_heads,
    log_probabilities,
    log_softmax,
    sample_actions,
)
from briskrl.backends.fused.jit import kernel
from briskrl.backends.fused.loss import moments, policy_loss, value_loss

Statistics = tuple[float, float, float, float, float]


class Frames(NamedTuple):
    """A rollout's arrays, with one row per frame. A field that is absent has no columns."""

    vector: np.ndarray
    one_hot: np.ndarray  # the `index` field
    masks: np.ndarray
    noise: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    rows: np.ndarray  # (steps + 1, envs): each frame's own number


def flat_fields(fields: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first three of `Frames`, empty where absent, so that one kernel serves all."""
    return (
        fields.get("vector", np.zeros((0, 0), np.float32)),
        fields.get("index", np.zeros((0, 0), np.int32)),
        fields.get("mask", np.zeros((0, 0), bool)),
    )


class Heads(NamedTuple):
    """The action distribution, with room for a batch."""

    categories: np.ndarray
    log_std: np.ndarray
    d_log_std: np.ndarray
    probs: np.ndarray
    log_probs: np.ndarray


@kernel
def draw(frames: Frames, heads: Heads, outputs: np.ndarray, rows: np.ndarray) -> bool:
    """Store the rows' actions and their log probabilities. Return whether all was finite."""
    categories, log_std, _, probs, log_probs = heads
    is_finite = sample_actions(
        outputs, categories, log_std, frames.masks, rows, frames.noise, probs, frames.actions
    )
    log_probabilities(outputs, categories, log_std, rows, frames.actions, log_probs)
    for sample in range(len(rows)):
        frames.log_probs[rows[sample]] = log_probs[sample]
    return is_finite


@kernel
def rescore(frames: Frames, heads: Heads, outputs: np.ndarray, rows: np.ndarray) -> None:
    """Store the log probabilities of the rows' stored actions."""
    categories, log_std, _, probs, log_probs = heads
    log_softmax(outputs, categories, frames.masks, rows, probs)
    log_probabilities(outputs, categories, log_std, rows, frames.actions, log_probs)
    for sample in range(len(rows)):
        frames.log_probs[rows[sample]] = log_probs[sample]


@kernel
def run(frames: Frames, encoding: Encoding, network: Network, rows: np.ndarray) -> None:
    encode(encoding, frames.vector, frames.one_hot, rows)
    forward(network, len(rows))


@kernel
def act(bound: Any, step: int) -> bool:
    """From one step's observations to its actions, for an actor without memory."""
    frames, heads, encoding, actor = bound[0]
    run(frames, encoding, actor, frames.rows[step])
    return draw(frames, heads, actor.outputs, frames.rows[step])


@kernel
def differentiate(
    frames: Frames,
    heads: Heads,
    outputs: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    options: tuple[float, ...],
) -> Statistics:
    """Overwrite the two networks' outputs with the loss's gradient, and return `STATISTICS`.

    The first two options are the advantages' mean and deviation, or NaN for the rows' own.
    """
    categories, log_std, d_log_std, probs, log_probs = heads
    mean, deviation, clip, value_limit, value_coef, entropy_coef = options
    if math.isnan(mean):
        mean, deviation = moments(frames.advantages, rows)
    shift, scale = float32(mean), float32(1 / (deviation + 1e-8))
    log_softmax(outputs, categories, frames.masks, rows, probs)
    log_probabilities(outputs, categories, log_std, rows, frames.actions, log_probs)
    policy, approx_kl, clipped = policy_loss(
        log_probs, rows, frames.log_probs, frames.advantages, shift, scale, clip
    )
    d_entropy = float32(-entropy_coef / len(rows))
    entropies = backward_heads(
        outputs, probs, categories, log_std, rows, frames.actions, log_probs, d_entropy, d_log_std
    )
    value = value_loss(values, rows, frames.values, frames.returns, value_limit, value_coef)
    return policy, value, entropies / len(rows), approx_kl, clipped


@kernel
def learn(bound: Any, rows: np.ndarray, options: tuple[float, ...]) -> Statistics:
    """From a minibatch's rows to the gradient, for an agent without memory."""
    frames, heads, actor_encoding, actor, critic_encoding, critic = bound[0]
    refresh(actor)
    run(frames, actor_encoding, actor, rows)
    refresh(critic)
    run(frames, critic_encoding, critic, rows)
    statistics = differentiate(frames, heads, actor.outputs, critic.outputs, rows, options)
    backward(critic)
    backward(actor)
    return statistics
