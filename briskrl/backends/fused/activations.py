"""Activations in plain arithmetic. A call to libm's tanh would stop a loop from vectorising."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import float32

from briskrl.backends.fused.jit import kernel

TANH, RELU, ELU, IDENTITY = range(4)

ZERO, ONE, TWO, HALF = float32(0), float32(1), float32(2), float32(0.5)
_LOG2_E = float32(1 / np.log(2))
_LN_2 = float32(np.log(2))
_ROUNDER = float32(1.5 * 2**23)  # adding it rounds to a whole number, held in the lowest bits
_SATURATED = float32(20)  # beyond it, exp(-x) is lost beside 1 in float32
_C3, _C4, _C5, _C6 = (float32(1 / factorial) for factorial in (6, 24, 120, 720))
_FLAT = float32(9)  # beyond it, tanh is 1 in float32
_P = tuple(map(float32, (1.338398038e-01, 3.498996202e-03, 2.066126468e-05, 1.341982495e-08)))
_Q = tuple(map(float32, (4.671730186e-01, 2.589020685e-02, 3.291038580e-04, 7.804730594e-07)))


@intrinsic
def _power_of_two(_: Any, rounded: Any) -> Any:
    """Return 2^k for `rounded` = k + _ROUNDER, by moving k into the exponent's bits."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integer = ir.IntType(32)
        biased = builder.add(builder.bitcast(arguments[0], integer), integer(127))
        return builder.bitcast(builder.shl(biased, integer(23)), ir.FloatType())

    return types.float32(types.float32), generate


@kernel
def expm1(x: float32) -> float32:
    """exp(x) - 1 = 2^k (exp(r) - 1) + 2^k - 1, for x = k ln 2 + r. NaN stays NaN."""
    x = _SATURATED if x > _SATURATED else x
    x = -_SATURATED if x < -_SATURATED else x
    rounded = x * _LOG2_E + _ROUNDER
    r = x - (rounded - _ROUNDER) * _LN_2  # at most 0.35 in size, so six Taylor terms suffice
    series = r + r * r * (HALF + r * (_C3 + r * (_C4 + r * (_C5 + r * _C6))))
    power: float32 = _power_of_two(rounded)
    return power * series + (power - ONE)


@kernel
def tanh(x: float32) -> float32:
    """x P(x^2) / Q(x^2), a minimax fit on [0, 9] that is within float32's rounding."""
    x = _FLAT if x > _FLAT else x
    x = -_FLAT if x < -_FLAT else x
    s = x * x
    above = ONE + s * (_P[0] + s * (_P[1] + s * (_P[2] + s * _P[3])))
    below = ONE + s * (_Q[0] + s * (_Q[1] + s * (_Q[2] + s * _Q[3])))
    return x * above / below


@kernel
def sigmoid(x: float32) -> float32:
    return HALF + HALF * tanh(HALF * x)


@kernel
def activate(values: np.ndarray, activation: int) -> None:
    """Apply the activation to a flat array, in place."""
    if activation == TANH:
        for i in range(len(values)):
            values[i] = tanh(values[i])
    elif activation == RELU:
        for i in range(len(values)):
            values[i] = ZERO if values[i] < ZERO else values[i]
    elif activation == ELU:
        for i in range(len(values)):
            values[i] = values[i] if values[i] > ZERO else expm1(values[i])


@kernel
def times_slope(gradient: np.ndarray, outputs: np.ndarray, activation: int) -> None:
    """Multiply a flat gradient by the activation's slope, which its outputs determine."""
    if activation == TANH:
        for i in range(len(gradient)):
            gradient[i] *= ONE - outputs[i] * outputs[i]
    elif activation == RELU:
        for i in range(len(gradient)):
            gradient[i] *= ONE if outputs[i] > ZERO else ZERO
    elif activation == ELU:
        for i in range(len(gradient)):
            gradient[i] *= ONE if outputs[i] > ZERO else outputs[i] + ONE
