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
from briskrl.backends.fused.helper_thread import await_job, await_result, claim, deliver, offer
from briskrl.backends.fused.jit import kernel
from briskrl.backends.fused.loss import moments, policy_loss, value_loss

Statistics = tuple[float, float, float, float, float]


class Options(NamedTuple):
    """The loss's settings for one minibatch. Each must be a float."""

    mean: float  # of the advantages; NaN for the rows' own, and then their own deviation too
    deviation: float
    clip: float
    entropy_coef: float
    value_limit: float
    value_coef: float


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
def renew(bound: Any) -> None:
    """Renew both networks' transposed weights."""
    _, _, _, actor, _, critic, _ = bound[0]
    refresh(actor)
    refresh(critic)


@kernel
def compute_values(bound: Any) -> None:
    """Store every frame's value, for a critic without memory."""
    frames, _, _, _, encoding, critic, _ = bound[0]
    everything, tile = frames.rows.reshape(-1), len(critic.outputs)
    for first in range(0, len(everything), tile):
        rows = everything[first : first + tile]
        run(frames, encoding, critic, rows)
        for sample in range(len(rows)):
            frames.values[rows[sample]] = critic.outputs[sample, 0]


@kernel
def differentiate_policy(
    frames: Frames, heads: Heads, outputs: np.ndarray, rows: np.ndarray, options: Options
) -> tuple[float, float, float, float]:
    """Overwrite the actor's outputs with the loss's gradient.

    Return the policy's loss, the entropy, the KL divergence and the clipped share.
    """
    categories, log_std, d_log_std, probs, log_probs = heads
    mean, deviation = options.mean, options.deviation
    if math.isnan(mean):
        mean, deviation = moments(frames.advantages, rows)
    shift, scale = float32(mean), float32(1 / (deviation + 1e-8))
    log_softmax(outputs, categories, frames.masks, rows, probs)
    log_probabilities(outputs, categories, log_std, rows, frames.actions, log_probs)
    policy, approx_kl, clipped = policy_loss(
        log_probs, rows, frames.log_probs, frames.advantages, shift, scale, options.clip
    )
    d_entropy = float32(-options.entropy_coef / len(rows))
    entropies = backward_heads(
        outputs, probs, categories, log_std, rows, frames.actions, log_probs, d_entropy, d_log_std
    )
    return policy, entropies / len(rows), approx_kl, clipped


@kernel
def differentiate(
    frames: Frames,
    heads: Heads,
    outputs: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    options: Options,
) -> Statistics:
    """Overwrite the two networks' outputs with the loss's gradient, and return `STATISTICS`."""
    policy, entropy, approx_kl, clipped = differentiate_policy(
        frames, heads, outputs, rows, options
    )
    limit, coefficient = options.value_limit, options.value_coef
    value = value_loss(values, rows, frames.values, frames.returns, limit, coefficient)
    return policy, value, entropy, approx_kl, clipped


@kernel
def criticise(bound: Any) -> None:
    """Do the job on the board: from its rows to the critic's gradient and the value loss."""
    frames, _, _, _, encoding, critic, board = bound[0]
    rows, limit, coefficient = board.rows, board.value_limit[0], board.value_coef[0]
    refresh(critic)
    run(frames, encoding, critic, rows)
    loss = value_loss(critic.outputs, rows, frames.values, frames.returns, limit, coefficient)
    backward(critic)
    deliver(board, loss)


@kernel
def learn(bound: Any, rows: np.ndarray, options: Options) -> Statistics:
    """From a minibatch's rows to the gradient, for an agent without memory.

    The helper calls it with no rows. In a kernel of its own, its copy of `criticise` could be
    optimised differently, and round differently.
    """
    frames, heads, encoding, actor, _, _, board = bound[0]
    if not len(rows):
        while await_job(board):
            criticise(bound)
        return 0.0, 0.0, 0.0, 0.0, 0.0
    offer(board, rows, options.value_limit, options.value_coef)
    if actor.shared and claim(board):  # the actor adds to the shared layers' gradient
        criticise(bound)
    refresh(actor)
    run(frames, encoding, actor, rows)
    policy, entropy, approx_kl, clipped = differentiate_policy(
        frames, heads, actor.outputs, rows, options
    )
    backward(actor)
    if claim(board):
        criticise(bound)
    return policy, await_result(board), entropy, approx_kl, clipped
