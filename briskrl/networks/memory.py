"""A recurrent core that forgets at the start of each episode."""

import torch
from torch import Tensor, nn


class Memory(nn.Module):
    """A GRU or LSTM. Its state is one row per sequence: h, and for the LSTM also c."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.state_size = 2 * size if kind == "lstm" else size
        self.cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(inputs, size)
        for name, parameter in self.cell.named_parameters():
            (nn.init.orthogonal_ if "weight" in name else nn.init.zeros_)(parameter)

    def forward(self, inputs: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Run over sequences.

        Args:
            inputs: (steps * sequences, features), all sequences' first step first.
            state: (sequences, state_size), before the first step.
            starts: (steps * sequences,), true where the state is zeroed before the step.
        """
        outputs = []
        steps = [(inputs, ~starts[:, None])]  # so that one step exports for a batch of any size
        if inputs.shape[0] != state.shape[0]:
            steps = list(zip(*(each.split(len(state)) for each in steps[0]), strict=True))
        for step, keep in steps:
            state = state * keep
            if isinstance(self.cell, nn.LSTMCell):
                hidden, cell = self.cell(step, state.split(self.size, dim=1))
                state = torch.cat([hidden, cell], dim=1)
            else:
                hidden = state = self.cell(step, state)
            outputs.append(hidden)
        return torch.cat(outputs), state
