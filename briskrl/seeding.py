"""Seeds for every random stream of a run, derived from the run's one seed."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import blake2b

import numpy as np

from briskrl.state import State

# Training episodes take seeds from HALF upwards and everything else stays below it, so no
# evaluation meets a training seed. All fit a signed 32-bit integer, which some simulators need.
HALF = 2**30
# True in a thread that must not seed or rewind the generators which training draws from meanwhile.
is_beside_training = ContextVar("is_beside_training", default=False)


def derive_seed(*names: int | str) -> int:
    """Hash a run's seed and the name of a stream to a seed below `HALF`."""
    digest = blake2b("/".join(map(str, names)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") % HALF


def training_seed(run_seed: int, rank: int, environment: int, episode: int) -> int:
    return HALF + derive_seed(run_seed, rank, environment, episode)


def evaluation_seed(run_seed: int, suite: str, episode: int) -> int:
    return derive_seed(run_seed, "evaluation", suite, episode)


class GlobalGenerators:
    """The process-wide generators, which users' environments and modules may draw from."""

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            # `torch.manual_seed` spends a millisecond on accelerators that this build lacks.
            is_cpu_build = torch.accelerator.current_accelerator() is None
            (torch.default_generator if is_cpu_build else torch).manual_seed(seed)

    def state_dict(self) -> State:
        state: State = {"python": random.getstate(), "numpy": np.random.get_state()}
        if "torch" in sys.modules:
            from briskrl.devices import generator_states  # workers have no torch

            state |= generator_states()
        return state

    def load_state_dict(self, state: State) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if "torch" in state:
            from briskrl.devices import restore_generators

            restore_generators(state)


@contextmanager
def separate_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, then put them back as if it had never run."""
    if is_beside_training.get():
        yield
        return
    generators = GlobalGenerators()
    saved = generators.state_dict()
    generators.seed(seed)
    try:
        yield
    finally:
        generators.load_state_dict(saved)
