"""Put a dataset's episodes into a replay buffer, as if they had been played."""

import numpy as np

from briskrl.datasets.dataset import Dataset
from briskrl.devices import CPU
from briskrl.errors import UserError
from briskrl.replay.ring import Ring
from briskrl.replay.writer import RingWriter
from briskrl.rollouts import RolloutStorage

_STEPS_AT_ONCE = 1024  # about how many go into one rollout


def prefill(ring: Ring, dataset: Dataset, ends_at_time_limit: bool = False) -> None:
    """Give each environment's share of the ring whole episodes. Recurrent states are stored as 0.

    Args:
        ends_at_time_limit: whether a truncation is stored as a termination.
    """
    assert dataset.actions is not None
    terminated = dataset.terminated | ends_at_time_limit
    # A time limit bootstraps from the last observation, so without one that step is left out.
    lengths = dataset.lengths
    if not dataset.has_finals:
        lengths = np.where(terminated, lengths, lengths - 1)
    episodes, shape = np.flatnonzero(lengths > 0), ring.shape
    slots = lengths[episodes] + 1 + shape.history
    owners = (np.cumsum(slots) - slots) * shape.num_envs // max(1, slots.sum())
    if (most := np.bincount(owners, weights=slots, minlength=1).max() + 1) > shape.length:
        raise UserError(
            f"The dataset's {lengths.sum():,} steps do not fit the replay buffer. Raise"
            f" replay_buffer.size to {int(most) * shape.num_envs:,} or more."
        )
    writer = RingWriter(ring)
    for env in np.unique(owners).tolist():
        own = episodes[owners == env]
        pieces = np.cumsum(lengths[own]) // _STEPS_AT_ONCE
        for some in np.split(own, np.flatnonzero(np.diff(pieces)) + 1):
            rollouts = _as_rollouts(dataset, some, lengths[some], terminated[some], ring)
            rollouts.env_ids = np.array([env])
            writer.add(rollouts)


def _as_rollouts(
    dataset: Dataset, episodes: np.ndarray, lengths: np.ndarray, terminated: np.ndarray, ring: Ring
) -> RolloutStorage:
    ends = np.cumsum(lengths)
    rows = np.arange(ends[-1]) + np.repeat(dataset.firsts[episodes] - (ends - lengths), lengths)
    rollouts = RolloutStorage(len(rows), 1, dataset.layout, ring.shape.state_size, CPU)
    rollouts.extras.clear()
    for name, field in dataset.observations.items():
        rollouts.observations[name].numpy()[:-1, 0] = field[rows]
    for stored, column in (
        (rollouts.actions, dataset.actions),
        (rollouts.rewards, dataset.rewards),
    ):
        if column is not None:
            stored.numpy()[:, 0] = column[rows]
    rollouts.starts.numpy()[np.r_[0, ends]] = True
    rollouts.terminated.numpy()[ends - 1, 0] = terminated
    lasts = {name: field[rows[ends - 1] + 1] for name, field in dataset.observations.items()}
    rollouts.store_last_observations(ends - 1, lasts)
    return rollouts
