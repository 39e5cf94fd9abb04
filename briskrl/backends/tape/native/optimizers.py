"""Optimiser steps on one parameter, as `torch.optim` documents them.

The operands: the weights, their gradient, the optimiser's moments, and then three that are read
once: the step's number, the factor that clips the gradient, and the settings. If the factor is
NaN, nothing changes.
"""

from collections.abc import Iterator

from briskrl.backends.tape.native.codegen import (
    FLOAT,
    Value,
    give,
    intrinsic,
    load,
    load_lanes,
    store_lanes,
    when,
    where,
)
from briskrl.backends.tape.native.instruction import Instruction
from briskrl.backends.tape.native.maths import expm1, multiply_add

# A dead unit's moments decay towards 0 through the subnormal numbers, on which a CPU is a hundred
# times slower. Below this they change no weight, so they are set to 0.
_NEGLIGIBLE = 1e-30


class _Step:
    def __init__(self, instruction: Instruction, moments: int, settings: int) -> None:
        self._instruction = instruction
        *self._arrays, number, clipping, given = instruction.operands(5 + moments)
        self.number = load(number.address, FLOAT).spread()
        self._clipping = load(clipping.address, FLOAT)
        self.settings = [load(given.address + 4 * n, FLOAT).spread() for n in range(settings)]
        with when(self._clipping.differs(self._clipping)):
            give(0)

    def values(self) -> Iterator[list[Value]]:
        """Yield the weights, the clipped gradient and the moments, and store what the list gets."""
        for chunk in self._instruction.all_chunks():
            addresses = [each.address + 4 * chunk.column for each in self._arrays]
            values = [load_lanes(address, chunk.mask) for address in addresses]
            values[1] *= self._clipping
            yield values
            values[2:] = [where(abs(each) < _NEGLIGIBLE, 0, each) for each in values[2:]]
            for address, value in zip(addresses, values, strict=True):
                store_lanes(address, value, chunk.mask)


def adam(instruction: Instruction) -> None:
    """Kingma and Ba (2015). `penalty` is Adam's weight decay, and `kept` is left by AdamW's."""
    step = _Step(instruction, moments=2, settings=8)
    rate, penalty, epsilon, kept, new1, new2, log_beta1, log_beta2 = step.settings
    size = rate / expm1(step.number * log_beta1)
    unbias = 1 / intrinsic("sqrt", -expm1(step.number * log_beta2))
    for values in step.values():
        weights, gradient, mean, square = values
        slope = multiply_add(penalty, weights, gradient)
        mean = multiply_add(new1, slope - mean, mean)
        square = multiply_add(new2, slope * slope - square, square)
        change = mean / multiply_add(intrinsic("sqrt", square), unbias, epsilon)
        values[:] = multiply_add(size, change, kept * weights), gradient, mean, square


def rmsprop(instruction: Instruction) -> None:
    step = _Step(instruction, moments=1, settings=4)
    rate, penalty, epsilon, new = step.settings
    for values in step.values():
        weights, gradient, square = values
        slope = multiply_add(penalty, weights, gradient)
        square = multiply_add(new, slope * slope - square, square)
        values[:] = weights - rate * slope / (intrinsic("sqrt", square) + epsilon), gradient, square


def sgd(instruction: Instruction) -> None:
    """`ahead` is 1 for Nesterov's momentum, and else 0."""
    step = _Step(instruction, moments=1, settings=4)
    rate, penalty, momentum, ahead = step.settings
    for values in step.values():
        weights, gradient, velocity = values
        slope = multiply_add(penalty, weights, gradient)
        velocity = multiply_add(momentum, velocity, slope)
        change = where(ahead.differs(0), multiply_add(momentum, velocity, slope), velocity)
        values[:] = weights - rate * change, gradient, velocity
