"""What the learner and its actors send each other, and the memory that they share."""

import mmap
import os
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from briskrl.sampling.episodes import Ended, EpisodeScheduler, EpisodeSpec, SuccessCriterion
from briskrl.spaces.observations import Fields


@dataclass
class Place:
    """Where one environment is in its episodes."""

    playing: EpisodeSpec
    next: EpisodeSpec
    dealt: int
    length: int
    return_: float


@dataclass
class Unroll:
    """One worker's steps. Arrays are (steps, envs, ...), and some have one more step."""

    first_env: int
    version: int  # of the oldest weights that acted
    arrays: Fields  # by their names in the storage, the observation's fields among them
    states: np.ndarray  # (2, envs, state_size): before the first step, and after the last
    finals: dict[tuple[int, int], list[np.ndarray]]  # by the step and the column
    ended: list[Ended]
    places: list[Place]  # after the last step
    paused: float  # the seconds that the worker waited before it, with a full queue


class Orders(NamedTuple):
    """The answer to an unroll: room for another, and what to deal from."""

    shares: list[tuple[int, float]]
    probability: float  # of a replay
    replays: list[tuple[int, int]]  # drawn in advance from the failure buffer

    def draw(self, generator: random.Random) -> tuple[int, int]:
        return generator.choice(self.replays)


class Brief(NamedTuple):
    """What an actor starts from."""

    steps: int
    queue: int
    number: int  # among the workers
    dealer: EpisodeScheduler
    judge: SuccessCriterion
    places: list[Place]
    starts: np.ndarray
    states: np.ndarray
    board: tuple[int, int, int]  # the arguments of `Board`
    actor: Any  # a `PortableActor`; None to ask the learner to act


class Board:
    """The newest weights and the workers' pulses, in the shared file from `offset` on.

    A worker that copies the weights while they change gets a mixture for one step. That is sound,
    since it records the probabilities that it really acted with.
    """

    def __init__(self, descriptor: int, offset: int, workers: int, weights: int) -> None:
        size = 8 * (1 + workers) + 4 * weights
        if os.fstat(descriptor).st_size < offset + size:
            os.ftruncate(descriptor, offset + size)
        memory = mmap.mmap(descriptor, size, offset=offset)
        self.version = np.ndarray(1, np.int64, memory)
        self.step_began = np.ndarray(workers, np.float64, memory, 8)  # 0 between steps
        self.weights = np.ndarray(weights, np.float32, memory, 8 * (1 + workers))
