"""The Nature CNN on pixels that are normalised one by one, so that a still background vanishes.

python trainer.py experiment=pong
"""

import torch
from gymnasium import spaces
from torch import Tensor, nn

SAMPLE = 32  # the rows of a shuffled minibatch that update the statistics
SMALLEST_DEVIATION, LARGEST_INPUT = 0.01, 5.0


class NormalizedPixels(nn.Module):
    """The statistics are buffers, so checkpoints, workers and exported models all have them."""

    def __init__(self, observation_space: spaces.Box) -> None:
        super().__init__()
        frames, height, width = observation_space.shape
        self.register_buffer("mean", torch.zeros(height, width))
        self.register_buffer("square", torch.ones(height, width))
        self.register_buffer("batches", torch.zeros(()))
        self.convolutions = nn.Sequential(
            nn.Conv2d(frames, 32, 8, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )
        size = self.convolutions(torch.zeros(1, frames, height, width)).shape[1]
        self.dense = nn.Linear(size, 512)

    def forward(self, pixels: Tensor) -> Tensor:
        if self.training:  # in gradient steps, and not while acting or evaluating
            self.batches += 1
            self.mean.lerp_(pixels[:SAMPLE].mean((0, 1)), 1 / self.batches)
            self.square.lerp_(pixels[:SAMPLE].square().mean((0, 1)), 1 / self.batches)
        scale = (self.square - self.mean.square()).clamp(min=SMALLEST_DEVIATION**2).rsqrt()
        inputs = torch.addcmul(-self.mean * scale, pixels, scale)
        inputs = inputs.clamp_(-LARGEST_INPUT, LARGEST_INPUT)
        inputs = inputs.contiguous(memory_format=torch.channels_last)  # faster on a CPU
        return self.dense(self.convolutions(inputs)).relu()
