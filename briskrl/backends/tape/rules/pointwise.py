"""Arithmetic, comparisons and activations. The backward ones follow torch's, for NaN too."""

import math
from functools import partial

from briskrl.backends.tape.rules.table import POINTWISE, only_if, pointwise
from briskrl.backends.tape.writer import Operand, View

_HALF_ROOT, _GELU_SCALE, _GELU_CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715
_LARGEST = 3.4028234663852886e38


def _kernel(name: str, x: View, *others: Operand) -> View:
    return x.apply(name, *others)


_AS_NAMED = (
    "abs sqrt exp expm1 log log1p erf sin cos atan2 floor trunc round lgamma maximum minimum"
)
_AS_NAMED += (
    " tanh tanh_backward sigmoid sigmoid_backward silu silu_backward threshold_backward where"
)
POINTWISE |= {name: partial(_kernel, name) for name in _AS_NAMED.split()}
POINTWISE |= {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "ceil": lambda x: -(-x).apply("floor"),
    "log2": lambda x: x.apply("log") / math.log(2),
    "atanh": lambda x: 0.5 * (x.apply("log1p") - (-x).apply("log1p")),
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "xlogy": lambda x, y: (x.apply("unequal", 0) + isnan(x.writer.number(y))).where(
        x * x.writer.elementwise("log", y), 0
    ),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": partial(_kernel, "equal"),
    "ne": partial(_kernel, "unequal"),
    "isinf": lambda x: x.apply("abs").apply("equal", math.inf),
    "isneginf": lambda x: x.apply("equal", -math.inf),
    "logical_not": lambda x: x.apply("equal", 0),
    "logical_and": lambda a, b: a.where(b.apply("unequal", 0), 0),
    "logical_or": lambda a, b: a.where(1, b.apply("unequal", 0)),
    # These four get truth values only.
    "bitwise_not": lambda x: 1 - x,
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": partial(_kernel, "maximum"),
    "bitwise_xor": partial(_kernel, "unequal"),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "clamp_min": partial(_kernel, "maximum"),
    "clamp_max": partial(_kernel, "minimum"),
    "relu": lambda x: x.apply("maximum", 0),
    "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high),
    "hardtanh_backward": lambda slope, x, low, high: ((x > low) * (x < high)).where(slope, 0),
    "leaky_relu": lambda x, leak=0.01: (x > 0).where(x, x * leak),
    "leaky_relu_backward": lambda slope, x, leak, _: (x > 0).where(slope, slope * leak),
    "mish": lambda x: x * softplus(x).apply("tanh"),
    "log_sigmoid_forward": lambda x: (-softplus(-x), 0),
    "log_sigmoid_backward": lambda slope, x, _: slope * (-x).apply("sigmoid"),
}


@pointwise
def isnan(x: View) -> View:
    return x.apply("unequal", x)


@pointwise
def sign(x: View) -> View:
    return (x > 0) - (x < 0)


POINTWISE["sgn"] = sign


@pointwise
def div(a: View, b: Operand, rounding_mode: str | None = None) -> View:
    only_if(rounding_mode is None)
    return a / b


@pointwise
def remainder(a: View, b: Operand) -> View:
    """It has the divisor's sign."""
    left = a.apply("fmod", b)
    a.writer.require(left, -math.inf, math.inf)  # with integers, torch would raise
    return (sign(left) * sign(a.writer.number(b)) < 0).where(left + b, left)


@pointwise
def floor_divide(a: View, b: Operand) -> View:
    return ((a - remainder(a, b)) / b).apply("round")


@pointwise
def pow_(x: View, exponent: Operand) -> Operand:
    if exponent == 0:
        return 1
    if exponent in (1, 2, 3):
        return x if exponent == 1 else x * x if exponent == 2 else x * x * x
    if exponent in (0.5, -0.5, -1, -2):
        root = x.apply("sqrt") if exponent in (0.5, -0.5) else x * x if exponent == -2 else x
        return root if exponent == 0.5 else 1 / root
    return x.apply("pow", exponent)


@pointwise
def clamp(x: View, min: Operand | None = None, max: Operand | None = None) -> View:
    x = x if min is None else x.apply("maximum", min)
    return x if max is None else x.apply("minimum", max)


@pointwise
def lerp(start: View, end: View, weight: Operand) -> View:
    span, share = end - start, start.writer.number(weight)
    return (share.apply("abs") < 0.5).where(start + share * span, end - span * (1 - share))


@pointwise
def nan_to_num(
    x: View, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> View:
    x = isnan(x).where(nan or 0, x)
    x = x.apply("equal", math.inf).where(_LARGEST if posinf is None else posinf, x)
    return x.apply("equal", -math.inf).where(-_LARGEST if neginf is None else neginf, x)


@pointwise
def digamma(x: View, kernel: str = "digamma") -> View:
    x.writer.require(x, 1e-18, math.inf)
    return x.apply(kernel)


@pointwise
def polygamma(order: View, x: View) -> View:
    only_if(order == order.writer.number(1))
    return digamma(x, "trigamma")


@pointwise
def elu(x: View, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> View:
    only_if(input_scale == 1)
    return x.apply("elu", alpha) * scale


@pointwise
def elu_backward(
    slope: View, alpha: float, scale: float, input_scale: float, is_result: bool, x: View
) -> View:
    if scale == input_scale == 1 and not is_result:
        return slope.apply("elu_backward", x, alpha)
    below = x + alpha * scale if is_result else (x * input_scale).apply("exp") * (alpha * scale)
    return slope * (x <= 0).where(below * input_scale, scale)


@pointwise
def softplus(x: View, beta: float = 1, threshold: float = 20) -> View:
    return (x * beta > threshold).where(x, (x * beta).apply("exp").apply("log1p") / beta)


@pointwise
def softplus_backward(slope: View, x: View, beta: float, threshold: float) -> View:
    return (x * beta > threshold).where(slope, slope * (x * beta).apply("sigmoid"))


@pointwise
def mish_backward(slope: View, x: View) -> View:
    gate = softplus(x).apply("tanh")
    return slope * (gate + (x * x.apply("sigmoid")).apply("tanh_backward", gate))


def _gelu_gate(x: View, approximate: str) -> View:
    if approximate == "none":
        return (x * _HALF_ROOT).apply("erf")
    return (_GELU_SCALE * (x + _GELU_CUBIC * (x * x) * x)).apply("tanh")


@pointwise
def gelu(x: View, approximate: str = "none") -> View:
    return x * _gelu_gate(x, approximate).apply("multiply_add", 0.5, 0.5)


@pointwise
def gelu_backward(slope: View, x: View, approximate: str = "none") -> View:
    gate = _gelu_gate(x, approximate)
    if approximate == "none":
        density = (x * x * -0.5).apply("exp") / math.sqrt(2 * math.pi)
    else:
        inner = (x * x).apply("multiply_add", 1.5 * _GELU_SCALE * _GELU_CUBIC, 0.5 * _GELU_SCALE)
        density = inner.apply("tanh_backward", gate)
    return slope * x.apply("multiply_add", density, gate.apply("multiply_add", 0.5, 0.5))
