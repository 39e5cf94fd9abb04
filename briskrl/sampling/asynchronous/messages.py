"""What the learner and its workers send each other, and the memory that they share."""

from typing import NamedTuple

import numpy as np

from briskrl.envs.contract import Allocator
from briskrl.envs.shared_memory import Shared
from briskrl.interfaces import PortableActor
from briskrl.sampling.collector import Cuts
from briskrl.sampling.scheduler import Assignment, EpisodeScheduler, Mixture, Replays
from briskrl.sampling.unroll import Unroll
from briskrl.spaces.layout import Layout
from briskrl.spaces.noise import Noise
from briskrl.spaces.parts import Fields


class SharedWeights:
    """The newest weights.

    A worker that copies the weights while they change gets a mixture for one step. That is sound,
    since it records the probabilities that it really acted with.
    """

    def __init__(self, weight_bytes: int, zeros: Allocator) -> None:
        self.version = zeros((1,), np.int64)
        self.weights = zeros((weight_bytes,), np.uint8)


class Weights(NamedTuple):
    """A copy of `SharedWeights`, for a worker on another machine."""

    version: int
    weights: np.ndarray


class AsyncConfig(NamedTuple):
    """What a worker starts from."""

    layout: Layout
    noise: Noise
    steps: int
    queue: int  # the unrolls that it may have waiting
    position: int  # among the workers
    scheduler: EpisodeScheduler
    cuts: Cuts
    starts: np.ndarray
    states: np.ndarray
    shared: Shared[SharedWeights]
    actor: PortableActor | None  # None to ask the learner's process to act
    weights: Weights | None  # if it is on another machine


class LaggedUnroll(NamedTuple):
    """A worker's unroll, with what the learner needs to know of it."""

    unroll: Unroll
    version: int  # of the oldest weights that acted
    first_states: np.ndarray  # recurrent, before the first step
    last_states: np.ndarray
    assignments: dict[int, Assignment]  # after the last step
    paused: float  # the seconds that the worker waited before it, with a full queue

    def select(self, envs: range) -> "LaggedUnroll":
        columns = self.unroll.columns(envs)
        return self._replace(
            unroll=self.unroll.select(envs),
            first_states=self.first_states[columns],
            last_states=self.last_states[columns],
            assignments={env: self.assignments[env] for env in envs},
        )


class Receipt(NamedTuple):
    """The answer to an unroll: room for another, and what to schedule."""

    mixture: Mixture
    replays: Replays | None  # drawn in advance from the failure buffer


class ActRequest(NamedTuple):
    """For central inference. It reads the observations from the shared buffers, if it can."""

    states: np.ndarray
    starts: np.ndarray
    noise: np.ndarray
    observations: Fields | None


class ActReply(NamedTuple):
    version: int
    actions: np.ndarray
    log_probs: np.ndarray
    states: np.ndarray
