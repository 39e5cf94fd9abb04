"""The random numbers behind actions. They are drawn ahead, so that every backend acts alike."""

import math
from dataclasses import dataclass

import numpy as np

from briskrl.state import State

_BLOCK = 1000  # steps in one sequence of colored noise, as in the paper below


@dataclass(frozen=True)
class Noise:
    """What `Distribution.sample` is given for one action: uniforms in [0, 1), then normals.

    In training the normals may be correlated in time. Each is still a standard normal.

    Attributes:
        held: the steps for which they stay the same. If None, a whole rollout.
        beta: their power falls as frequency ^ -beta: 0 is white noise, and 1 is pink.
    """

    uniforms: int = 0
    normals: int = 0
    held: int | None = 1
    beta: float = 0.0

    @property
    def width(self) -> int:
        return self.uniforms + self.normals

    def draw(self, generator: np.random.Generator, *shape: int) -> np.ndarray:
        """Draw independent rows."""
        if self.normals and not self.uniforms:
            return generator.standard_normal((*shape, self.normals), np.float32)
        uniform = generator.random((*shape, self.uniforms), np.float32)
        if not self.normals:
            return uniform
        normal = generator.standard_normal((*shape, self.normals), np.float32)
        return np.concatenate([uniform, normal], axis=-1)


class NoiseProcess:
    """The noise of some environments, one rollout after another."""

    def __init__(self, noise: Noise, generator: np.random.Generator, num_envs: int) -> None:
        self._noise, self._generator, self._num_envs = noise, generator, num_envs
        self._seed, self._rest = 0, np.zeros(0)  # of the present block of colored noise

    def draw(self, steps: int) -> np.ndarray:
        """Return (steps, envs, width)."""
        noise, generator, count = self._noise, self._generator, self._num_envs
        if noise.held == 1 and not noise.beta:
            return noise.draw(generator, steps, count)
        held = min(noise.held or steps, steps)
        uniform = generator.random((steps, count, noise.uniforms), np.float32)
        normal = self._normals(math.ceil(steps / held)).repeat(held, axis=0)[:steps]
        return np.concatenate([uniform, normal], axis=-1)

    def _normals(self, steps: int) -> np.ndarray:
        shape = self._num_envs, self._noise.normals
        if not self._noise.beta:
            return self._generator.standard_normal((steps, *shape), np.float32)
        pieces = []
        while steps:
            if not len(self._rest):
                self._begin_block(int(self._generator.integers(2**62)))
            pieces.append(self._rest[:steps])
            self._rest, steps = self._rest[steps:], steps - len(pieces[-1])
        return np.concatenate(pieces)

    def _begin_block(self, seed: int) -> None:
        shape = _BLOCK, self._num_envs, self._noise.normals
        white = np.random.default_rng(seed).standard_normal(shape, np.float32)
        self._seed, self._rest = seed, colored(white, self._noise.beta)

    def state_dict(self) -> State:
        return {"seed": self._seed, "left": len(self._rest)}

    def load_state_dict(self, state: State) -> None:
        if state["left"]:
            self._begin_block(state["seed"])
            self._rest = self._rest[-state["left"] :]


def colored(white: np.ndarray, beta: float) -> np.ndarray:
    """Filter white noise, (steps, envs, n), to the power spectrum f ^ -beta and a variance of 1.

    Hollenstein, Martius and Piater 2024, "Colored Noise in PPO", arXiv:2312.11091.
    """
    steps = len(white)
    gains = np.maximum(np.abs(np.fft.fftfreq(steps)), 1 / steps) ** (-beta / 2)
    gains = (gains / np.sqrt(np.mean(gains**2)))[: steps // 2 + 1, None, None]
    return np.fft.irfft(np.fft.rfft(white, axis=0) * gains, steps, axis=0).astype(np.float32)
