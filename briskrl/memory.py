"""Refuse what cannot fit in memory, before it is allocated."""

import torch

from briskrl import devices
from briskrl.agents import Agent
from briskrl.cores import host_memory, sharers
from briskrl.distributed import ranks_on_this_machine
from briskrl.errors import UserError
from briskrl.rollouts import RolloutStorage

_SCRATCH_BYTES_PER_FRAME = 64
_SHARE_FOR_REPLAY = 0.6  # of a GPU's free memory


def require_memory(size: float, what: str, remedy: str, device: torch.device | None = None) -> None:
    if device is not None and devices.has_own_memory(device):
        capacity: float = devices.free_and_total_memory(device)[1]
    else:
        capacity = host_memory()
    if size > capacity:
        raise UserError(
            f"{what} would need {size / 2**30:,.1f} GiB of memory, and there are"
            f" {capacity / 2**30:,.1f} GiB. Lower {remedy}."
        )


def require_room(storage: RolloutStorage, device: torch.device) -> None:
    """Raise if `device` cannot hold this storage, which was built on torch's meta device."""
    held = [*vars(storage).values(), *storage.observations.values()]
    size = sum(each.nbytes for each in held if isinstance(each, torch.Tensor))
    # The normaliser may copy the observations once, and the targets need a few arrays for a while.
    vector = storage.observations.get("vector")
    size += (0 if vector is None else vector.nbytes) + _SCRATCH_BYTES_PER_FRAME * storage.size
    require_memory(size, "A rollout", "num_envs or rollout_steps", device)


def require_minibatch_room(samples: int, agent: Agent, device: torch.device) -> None:
    """A sample takes two observations, and each unit's value and gradient."""
    fields = sum(each.size for each in agent.layout.example().values())
    units = sum(len(each) for each in agent.parameters() if each.ndim > 1)
    require_memory(samples * 8 * (fields + units), "A minibatch", "minibatch_size", device)


def place_replay_buffer(size: int, host_size: int, device: torch.device) -> torch.device:
    """Return the training device if it has room to spare, and else the CPU. Refuse what cannot fit.

    Args:
        host_size: further bytes, which are on the host in any case.
    """
    free = devices.free_and_total_memory(device)[0] if devices.has_own_memory(device) else 0
    jobs = max(1, sharers() // ranks_on_this_machine())  # ranks have a card each, and jobs do not
    if size < _SHARE_FOR_REPLAY * free / jobs:
        return device
    ranks = ranks_on_this_machine()
    what = "The replay buffer" if ranks == 1 else f"The replay buffers of {ranks} ranks"
    require_memory(ranks * (size + host_size), what, "replay_buffer.size")
    return devices.CPU
