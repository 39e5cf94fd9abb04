"""Functions of float32 vectors, in plain arithmetic. The C library's take one number at a time."""

import math
from collections.abc import Sequence

from briskrl.backends.tape.native.codegen import (
    FLOAT,
    INT32,
    Number,
    Value,
    intrinsic,
    larger,
    smaller,
    where,
)

_LN_2_HIGH = 0.693359375  # has so few bits that its multiples are exact
_LN_2_LOW = math.log(2) - _LN_2_HIGH
_SMALLEST_NORMAL = 2.0**-126
_TANH_ABOVE = 1, 1.338398038e-01, 3.498996202e-03, 2.066126468e-05, 1.341982495e-08
_TANH_BELOW = 1, 4.671730186e-01, 2.589020685e-02, 3.291038580e-04, 7.804730594e-07
_ERFC = 0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429
_SHIFTS = 6  # steps of the gamma function's recurrence, after which Stirling's series holds


def multiply_add(a: Value, b: Number, c: Number) -> Value:
    return intrinsic("fmuladd", a, b, c)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = multiply_add(result, x, coefficient)
    return result


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).convert("bitcast", FLOAT)


def _small_expm1(x: Value) -> Value:
    return x * polynomial(x, [1 / math.factorial(n) for n in range(1, 8)])


def exp(x: Value) -> Value:
    """2^k exp(r), for x = k ln 2 + r."""
    vanishes = x < -104  # arithmetic that underflows is slow, and masked logits would
    x = smaller(where(vanishes, 0, x), 89)
    k = intrinsic("rint", where(x.differs(x), 0, x) * (1 / math.log(2)))
    r = multiply_add(k, -_LN_2_LOW, multiply_add(k, -_LN_2_HIGH, x))
    whole = k.convert("fptosi", INT32)
    half = whole >> 1  # in two factors, since 2^k itself may be out of range
    return where(
        vanishes, 0, (1 + _small_expm1(r)) * _power_of_two(half) * _power_of_two(whole - half)
    )


def expm1(x: Value) -> Value:
    return where(abs(x) < 0.35, _small_expm1(x), exp(x) - 1)


def log(x: Value) -> Value:
    """k ln 2 + 2 atanh((m - 1) / (m + 1)), for x = 2^k m."""
    is_tiny = x < _SMALLEST_NORMAL
    bits = where(is_tiny, x * 2**23, x).convert("bitcast", INT32)
    whole = (bits - 0x3F3504F3) >> 23  # the bits of 1 / sqrt(2), which is the least m
    m = (bits - (whole << 23)).convert("bitcast", FLOAT)
    k = whole.convert("sitofp", FLOAT) - where(is_tiny, 23, 0)
    s = (m - 1) / (m + 1)
    result = multiply_add(k, math.log(2), s * polynomial(s * s, [2, 2 / 3, 2 / 5, 2 / 7, 2 / 9]))
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    """The factor undoes the rounding of 1 + x."""
    rounded = 1 + x
    return where(rounded.equals(1) | x.equals(math.inf), x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Value) -> Value:
    """x P(x^2) / Q(x^2), a minimax fit on [0, 9] that is within float32's rounding."""
    x = larger(smaller(x, 9.1), -9.1)
    square = x * x
    ratio = x * polynomial(square, _TANH_ABOVE) / polynomial(square, _TANH_BELOW)
    return larger(smaller(ratio, 1), -1)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def erf(x: Value) -> Value:
    """Taylor's series near 0, and elsewhere Abramowitz and Stegun's formula 7.1.26."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
    far = 1 - polynomial(1 / (1 + 0.3275911 * abs(x)), _ERFC) * exp(-x * x)
    return where(abs(x) < 0.5, x * polynomial(x * x, terms), intrinsic("copysign", far, x))


def digamma(x: Value) -> Value:
    """For x > 0."""
    shifted = x + _SHIFTS
    series = polynomial(1 / shifted, [0, -1 / 2, -1 / 12, 0, 1 / 120, 0, -1 / 252])
    return sum((-1 / (x + n) for n in range(_SHIFTS)), log(shifted) + series)


def trigamma(x: Value) -> Value:
    """For x > 0."""
    series = polynomial(1 / (x + _SHIFTS), [0, 1, 1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42])
    return sum((1 / ((x + n) * (x + n)) for n in range(_SHIFTS)), series)


def maximum(a: Value, b: Value) -> Value:
    """As in torch, NaN wins."""
    return where((a > b) | a.differs(a), a, b)


def minimum(a: Value, b: Value) -> Value:
    return where((a < b) | a.differs(a), a, b)
