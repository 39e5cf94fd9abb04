"""Matrix products and normalisation."""

import math
from collections.abc import Sequence

from briskrl.backends.tape.rules.one_hot import product_by_look_up
from briskrl.backends.tape.rules.table import SHAPED, only_if, shaped
from briskrl.backends.tape.writer import Operand, View


@shaped
def baddbmm(_: View, start: Operand, a: View, b: View, beta: float = 1, alpha: float = 1) -> View:
    only_if(beta)
    a, start = a * alpha, start * beta
    return product_by_look_up(a, b, start) or a.writer.matmul(a, b, start)


SHAPED |= {
    "bmm": lambda like, a, b: baddbmm(like, 0, a, b),
    "mm": lambda like, a, b: baddbmm(like, 0, a.unsqueeze(0), b.unsqueeze(0)),
    "addmm": lambda like, start, a, b, **factors: baddbmm(
        like, start, a.unsqueeze(0), b.unsqueeze(0), **factors
    ),
}


def _moments(x: View, axes: Sequence[int]) -> tuple[View, View]:
    mean = x.mean(axes)
    return mean, (x - mean).mean(axes, x - mean)


def _inverse_deviation(variance: View, epsilon: float) -> View:
    return 1 / (variance + epsilon).apply("sqrt")


def _affine(x: View, weight: View | None, bias: View | None) -> View:
    if weight and bias:
        return x.apply("multiply_add", weight, bias)
    return x * weight if weight else x + bias if bias else x


def _through_moments(slope: View, normal: View, axes: Sequence[int]) -> View:
    """Take from a slope what the mean and the deviation absorb."""
    return normal.apply("multiply_add", -slope.mean(axes, normal), slope - slope.mean(axes))


@shaped
def native_layer_norm(
    _: View, x: View, shape: Sequence[int], weight: View | None, bias: View | None, epsilon: float
) -> tuple[View, ...]:
    mean, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    scale = _inverse_deviation(variance, epsilon)
    return _affine((x - mean) * scale, weight, bias), mean, scale


@shaped
def native_layer_norm_backward(
    _: View,
    slope: View,
    x: View,
    shape: Sequence[int],
    mean: View,
    scale: View,
    weight: View | None,
    *rest: object,
) -> tuple[View, ...]:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    normal = (x - mean) * scale
    by_input = scale * _through_moments(_affine(slope, weight, None), normal, inner)
    return by_input, (slope * normal).sum(outer), slope.sum(outer)


def _by_channel(x: View, *views: View | None) -> list[View | None]:
    return [each and each.reshape(1, x.shape[1], *[1] * (x.ndim - 2)) for each in views]


@shaped
def native_batch_norm(_: View, x: View, *given: View | float | None) -> list[Operand]:
    """While training, the new running statistics follow its three results."""
    *tensors, is_training, momentum, epsilon = given
    weight, bias, old_mean, old_variance = _by_channel(x, *tensors)  # type: ignore[arg-type]
    assert isinstance(momentum, float | int) and isinstance(epsilon, float)
    axes = [0, *range(2, x.ndim)]
    mean, variance = _moments(x, axes) if is_training else (old_mean, old_variance)
    assert mean and variance
    scale = _inverse_deviation(variance, epsilon)
    results: list[Operand] = [_affine((x - mean) * scale, weight, bias), mean, scale]
    if is_training and old_mean and old_variance:
        count = math.prod(x.shape[axis] for axis in axes)
        results.append(momentum * mean + (1 - momentum) * old_mean)
        results.append(momentum * count / (count - 1) * variance + (1 - momentum) * old_variance)
    return results


@shaped
def native_batch_norm_backward(
    _: View, slope: View, x: View, *given: View | float | None
) -> tuple[View, ...]:
    *tensors, is_training, epsilon, _mask = given
    weight, old_mean, old_variance, mean, scale = (
        _by_channel(x, each)[0] if isinstance(each, View) and each.size else None
        for each in tensors
    )
    if not is_training:
        assert old_variance and isinstance(epsilon, float)
        mean, scale = old_mean, _inverse_deviation(old_variance, epsilon)
    assert mean and scale
    axes, normal = [0, *range(2, x.ndim)], (x - mean) * scale
    inner = _through_moments(slope, normal, axes) if is_training else slope
    return inner * _affine(scale, weight, None), slope.sum(axes, normal), slope.sum(axes)
