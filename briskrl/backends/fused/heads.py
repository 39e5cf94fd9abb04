"""The action distribution, as `networks/distributions.py` defines it, with its derivatives.

`outputs` is (batch, logits + means). `rows` says which row of the storage each sample is. `masks`
has no columns where there are no masks.
"""

import math

import numpy as np
from numpy import float32

from briskrl.backends.fused.activations import HALF, ONE, ZERO
from briskrl.backends.fused.jit import kernel

_HALF_LOG_2_PI = float32(0.5 * math.log(2 * math.pi))
_ILLEGAL = float32(-1e30)


@kernel
def log_softmax(
    outputs: np.ndarray,
    categories: np.ndarray,
    masks: np.ndarray,
    rows: np.ndarray,
    probs: np.ndarray,
) -> None:
    """Turn each head's logits into log probabilities in place, and fill `probs`."""
    for sample in range(len(rows)):
        for i in range(masks.shape[1]):
            if not masks[rows[sample], i]:
                outputs[sample, i] = _ILLEGAL
        first = 0
        for count in categories:
            head = range(first, first + count)
            largest, total = outputs[sample, first], ZERO
            for i in head:
                largest = max(largest, outputs[sample, i])
            for i in head:
                outputs[sample, i] -= largest
                probs[sample, i] = np.exp(outputs[sample, i])
                total += probs[sample, i]
            log_total = np.log(total)
            for i in head:
                outputs[sample, i] -= log_total
                probs[sample, i] /= total
            first += count


@kernel
def sample_actions(
    outputs: np.ndarray,
    categories: np.ndarray,
    log_std: np.ndarray,
    masks: np.ndarray,
    rows: np.ndarray,
    noise: np.ndarray,
    probs: np.ndarray,
    actions: np.ndarray,
) -> bool:
    """Draw by the inverse CDF and by mean + std * noise. Return whether all was finite."""
    log_softmax(outputs, categories, masks, rows, probs)
    heads, check = len(categories), ZERO
    for sample in range(len(rows)):
        row, first = rows[sample], 0
        for head in range(heads):
            left, choice = noise[row, head], 0
            for i in range(categories[head]):
                if probs[sample, first + i] > 0:  # so that rounding cannot pick an illegal one
                    choice = i
                    left -= probs[sample, first + i]
                    if left < 0:
                        break
            actions[row, head] = choice
            check += probs[sample, first]
            first += categories[head]
        for i in range(len(log_std)):
            value = outputs[sample, first + i] + np.exp(log_std[i]) * noise[row, heads + i]
            actions[row, heads + i] = value
            check += value
    return math.isfinite(check)


@kernel
def log_probabilities(
    outputs: np.ndarray,
    categories: np.ndarray,
    log_std: np.ndarray,
    rows: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    """Fill each sample's log probability of its action, after `log_softmax`."""
    heads, first = len(categories), 0
    for sample in range(len(rows)):
        log_probs[sample] = ZERO
    for head in range(heads):
        for sample in range(len(rows)):
            log_probs[sample] += outputs[sample, first + int(actions[rows[sample], head])]
        first += categories[head]
    for i in range(len(log_std)):
        inverse_std, constant = np.exp(-log_std[i]), log_std[i] + _HALF_LOG_2_PI
        for sample in range(len(rows)):
            score = (actions[rows[sample], heads + i] - outputs[sample, first + i]) * inverse_std
            log_probs[sample] -= HALF * score * score + constant


@kernel
def backward_heads(
    outputs: np.ndarray,
    probs: np.ndarray,
    categories: np.ndarray,
    log_std: np.ndarray,
    rows: np.ndarray,
    actions: np.ndarray,
    d_log_probs: np.ndarray,
    d_entropy: float32,
    d_log_std: np.ndarray,
) -> float:
    """Overwrite `outputs` with the loss's gradient, and return the sum of the entropies.

    A logit: d log p(a) = [i = a] - p_i, and d H = -p_i (log p_i + H).
    A Gaussian, with z = (a - mean) / std: d log p = z / std by the mean, and z^2 - 1 by log std;
    d H = 1 by log std.
    """
    heads, first, total = len(categories), 0, 0.0
    for head in range(heads):
        logits = range(first, first + categories[head])
        for sample in range(len(rows)):
            entropy = ZERO
            for i in logits:
                entropy -= probs[sample, i] * outputs[sample, i]
            for i in logits:
                by_entropy = d_entropy * (outputs[sample, i] + entropy)
                outputs[sample, i] = -probs[sample, i] * (d_log_probs[sample] + by_entropy)
            outputs[sample, first + int(actions[rows[sample], head])] += d_log_probs[sample]
            total += float(entropy)
        first += categories[head]
    for i in range(len(log_std)):
        inverse_std, d_sum = np.exp(-log_std[i]), 0.0
        for sample in range(len(rows)):
            score = (actions[rows[sample], heads + i] - outputs[sample, first + i]) * inverse_std
            outputs[sample, first + i] = d_log_probs[sample] * score * inverse_std
            d_sum += d_log_probs[sample] * (score * score - ONE) + d_entropy
        d_log_std[i] = d_sum
        total += len(rows) * (log_std[i] + HALF + _HALF_LOG_2_PI)
    return total
