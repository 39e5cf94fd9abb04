"""Sums, extremes, softmax and the usual losses."""

import math
from collections.abc import Sequence

from briskrl.backends.tape.rules.pointwise import clamp, isnan, sign, softplus
from briskrl.backends.tape.rules.table import SHAPED, only_if, shaped
from briskrl.backends.tape.writer import Operand, View

Axes = Sequence[int] | int | None
_NONE, _MEAN = 0, 1  # a loss's reduction


def _axes(x: View, dim: Axes) -> Sequence[int]:
    if not x.ndim:
        return []
    return [dim] if isinstance(dim, int) else dim or range(x.ndim)


def _extreme(x: View, dim: Axes, direction: int) -> View:
    return (x * direction).max(_axes(x, dim)) * direction


def _any(truths: View, dim: Axes) -> View:
    return truths if dim == [] else _extreme(truths, dim, 1)  # elsewhere, no axes means all


def _extreme_position(x: View, dim: Axes, direction: int) -> View:
    """The first that is extreme, or the first NaN."""
    is_it = x.apply("equal", _extreme(x, dim, direction)) + isnan(x)
    positions = x.writer.positions(x.shape, [axis % x.ndim for axis in _axes(x, dim)])
    return 0 - is_it.where(-positions, -math.inf).max(_axes(x, dim))


def _max_or_min(x: View, dim: Axes, direction: int) -> tuple[View, View]:
    return _extreme(x, dim, direction), _extreme_position(x, dim, direction)


SHAPED |= {
    "sum": lambda _, x, dim=None, keepdim=False, dtype=None: x.sum(_axes(x, dim)),
    "mean": lambda _, x, dim=None, keepdim=False, dtype=None: x.mean(_axes(x, dim)),
    "cumsum": lambda _, x, dim, dtype=None: x.writer.cumsum(x, dim) if x.ndim else x,
    "any": lambda _, x, dim=None, keepdim=False: _any(x.apply("unequal", 0), dim),
    "all": lambda _, x, dim=None, keepdim=False: 1 - _any(x.apply("equal", 0), dim),
    "is_all_true": lambda _, x: _extreme(x, None, -1),
    "is_any_true": lambda _, x: _extreme(x, None, 1),
    "amax": lambda _, x, dim=None, keepdim=False: _extreme(x, dim, 1),
    "amin": lambda _, x, dim=None, keepdim=False: _extreme(x, dim, -1),
    "max": lambda _, x, dim=None, keepdim=False: _max_or_min(x, dim, 1),
    "min": lambda _, x, dim=None, keepdim=False: _max_or_min(x, dim, -1),
    "argmax": lambda _, x, dim=None, keepdim=False: _extreme_position(x, dim, 1),
    "argmin": lambda _, x, dim=None, keepdim=False: _extreme_position(x, dim, -1),
    "dot": lambda _, a, b: a.sum([0], b),
    "vdot": lambda _, a, b: a.sum([0], b),
    "mv": lambda _, a, b: a.sum([1], b),
    "std": lambda *given, **named: var(*given, **named).apply("sqrt"),
}


@shaped
def var(
    _: View, x: View, dim: Axes = None, correction: float | None = None, keepdim: bool = False
) -> View:
    axes = _axes(x, dim)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    centred = x - x.mean(axes)
    return centred.sum(axes, centred) / max(freedom, 0)


@shaped
def linalg_vector_norm(
    _: View, x: View, ord: float = 2, dim: Axes = None, keepdim: bool = False
) -> View:
    only_if(ord in (1, 2))
    return x.sum(_axes(x, dim), x).apply("sqrt") if ord == 2 else x.apply("abs").sum(_axes(x, dim))


@shaped
def logsumexp(_: View, x: View, dim: Axes, keepdim: bool = False) -> View:
    most = x.max(_axes(x, dim))
    most = most.apply("abs").apply("equal", math.inf).where(0, most)
    return (x - most).apply("exp").sum(_axes(x, dim)).apply("log") + most


@shaped
def _softmax(_: View, x: View, dim: int, half_to_float: object = False) -> View:
    weights = (x - x.max([dim])).apply("exp")
    return weights / weights.sum([dim])


@shaped
def _safe_softmax(like: View, x: View, dim: int) -> View:
    return x.max([dim]).apply("equal", -math.inf).where(0, _softmax(like, x, dim))


@shaped
def _log_softmax(_: View, x: View, dim: int, half_to_float: bool) -> View:
    shifted = x - x.max([dim])
    return shifted - shifted.apply("exp").sum([dim]).apply("log")


@shaped
def _softmax_backward_data(_: View, slope: View, y: View, dim: int, dtype: object) -> View:
    return y * (slope - slope.sum([dim], y))


@shaped
def _log_softmax_backward_data(_: View, slope: View, y: View, dim: int, dtype: object) -> View:
    return slope - y.apply("exp") * slope.sum([dim])


def _reduced(losses: View, reduction: int) -> View:
    if reduction == _NONE:
        return losses
    return (losses.mean if reduction == _MEAN else losses.sum)(range(losses.ndim))


def _spread(slope: View, slopes: View, reduction: int) -> View:
    return slopes * (slope / slopes.size if reduction == _MEAN else slope)


def _huber(errors: View, delta: float) -> View:
    size = errors.apply("abs")
    return (size < delta).where(0.5 * size * size, delta * (size - 0.5 * delta))


@shaped
def smooth_l1_loss(_: View, x: View, y: View, reduction: int = _MEAN, beta: float = 1) -> View:
    only_if(beta)
    return _reduced(_huber(x - y, beta) / beta, reduction)


@shaped
def smooth_l1_loss_backward(
    _: View, slope: View, x: View, y: View, reduction: int, beta: float
) -> View:
    return _spread(slope, clamp((x - y) / beta, -1, 1) if beta else sign(x - y), reduction)


@shaped
def binary_cross_entropy_with_logits(
    _: View,
    x: View,
    y: View,
    weight: View | None = None,
    pos_weight: View | None = None,
    reduction: int = _MEAN,
) -> Operand:
    only_if(weight is None and pos_weight is None)
    return _reduced((1 - y) * x + softplus(-x), reduction)


SHAPED |= {
    "mse_loss": lambda _, x, y, reduction=_MEAN: _reduced((x - y) * (x - y), reduction),
    "mse_loss_backward": lambda _, slope, x, y, reduction: _spread(slope, 2 * (x - y), reduction),
    "huber_loss": lambda _, x, y, reduction=_MEAN, delta=1: _reduced(
        _huber(x - y, delta), reduction
    ),
    "huber_loss_backward": lambda _, slope, x, y, reduction, delta: _spread(
        slope, clamp(x - y, -delta, delta), reduction
    ),
}


def _at_labels(x: View, labels: View, weight: View | None, ignored: int) -> tuple[View, View]:
    """Return a one-hot row for each label that is not ignored, and how many those are."""
    only_if(weight is None and x.ndim == 2)
    counts = labels.apply("unequal", ignored)
    x.writer.require(counts * labels, 0, x.shape[1] - 1)
    chosen = x.writer.positions(x.shape, [1]).apply("equal", labels.unsqueeze(1))
    return chosen * counts.unsqueeze(1), counts.sum([0])


@shaped
def nll_loss_forward(
    _: View, x: View, labels: View, weight: View | None, reduction: int, ignored: int
) -> tuple[Operand, Operand]:
    chosen, count = _at_labels(x, labels, weight, ignored)
    losses = -chosen.where(x, 0).sum([1])
    if reduction == _NONE:
        return losses, 0
    return losses.sum([0]) / (count if reduction == _MEAN else 1), count


@shaped
def nll_loss_backward(
    _: View,
    slope: View,
    x: View,
    labels: View,
    weight: View | None,
    reduction: int,
    ignored: int,
    count: View,
) -> View:
    chosen, _ = _at_labels(x, labels, weight, ignored)
    each = (
        slope.unsqueeze(1) if reduction == _NONE else slope / (count if reduction == _MEAN else 1)
    )
    return chosen.where(-each, 0)
