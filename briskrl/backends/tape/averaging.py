"""Move a target network's weights towards another's, as a tape."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from briskrl.backends.tape.assemble import assemble
from briskrl.backends.tape.optimizers import flat_view
from briskrl.backends.tape.program import Changes, Player
from briskrl.backends.tape.writer import View, Writer

Pairs = Sequence[tuple[Tensor, Tensor]]  # a target, and what it follows


class AveragingTape:
    """Holds for as long as the tensors keep their memory, or `follow` is told of other.

    Args:
        averaged: each target becomes (1 - tau) * target + tau * source.
        copied: each becomes its source.
    """

    def __init__(self, averaged: Pairs, copied: Pairs) -> None:
        writer, self._shares = Writer(), np.zeros(2, np.float32)
        self._tau: float | None = None

        def outside(tensor: Tensor) -> View:
            return writer.array(flat_view(tensor), Changes.EACH_STEP)

        shares = writer.array(self._shares, Changes.EACH_STEP)
        for target, source in averaged:
            gained = outside(source) * shares.select(0, 1)
            writer.apply_in_place("multiply_add", outside(target), shares.select(0, 0), gained)
        for target, source in copied:
            writer.assign(outside(target), outside(source))
        self._player = Player(assemble(writer))

    def follow(self, moves: Mapping[int, Tensor]) -> None:
        """Use these tensors, each for the one of the same shape that was at that address."""
        arrays = {address: flat_view(each) for address, each in moves.items()}
        self._player = Player(self._player.program.moved(arrays))

    def __call__(self, tau: float) -> None:
        if tau != self._tau:
            self._shares[:], self._tau = (1 - tau, tau), tau
        self._player.play(0)
