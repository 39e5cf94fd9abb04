"""Act, and compute values, with the fused kernels."""

import numpy as np

from briskrl.backends.contract import FinalObservations
from briskrl.backends.fused import steps
from briskrl.backends.fused.linear import SMALL
from briskrl.backends.fused.networks import FusedNetworks
from briskrl.backends.fused.pointers import bind
from briskrl.backends.fused.portable import PortableFusedActor
from briskrl.rollouts import numpy_if_cpu

_TILE = 64  # rows per pass when going over a rollout: the layers then stay in the cache


class FusedActor:
    """See `Actor`. It acts for all environments at once."""

    def __init__(self, networks: FusedNetworks) -> None:
        self._networks, space = networks, networks.stepwise
        count, width = networks.frames.rows.shape[1], networks.frames.actions.shape[1]
        self._actions = list(networks.frames.actions.reshape(-1, count, width))
        if networks.is_recurrent:
            self._act = self._act_with_memory
        else:
            self._act = bind(steps.act, space.acting, 0)
        # Our matrix kernel gives the same bits however a batch is split. The BLAS does not.
        layers = space.actor.network.layers
        uses_blas = (layers[:, 2] * layers[:, 3]).max() > SMALL
        self.is_split_invariant = not networks.is_recurrent and not uses_blas

    def begin(self, noise: np.ndarray) -> None:
        networks = self._networks
        networks.frames.noise[:] = noise.reshape(networks.frames.noise.shape)
        networks.flat.adopt()
        networks.stepwise.refresh()

    def act(self, step: int, envs: slice | None = None) -> np.ndarray | None:
        assert envs is None
        return self._actions[step] if self._act(step) else None

    def _act_with_memory(self, step: int) -> bool:
        networks = self._networks
        rows = networks.frames.rows[step]
        outputs = networks.step_with_memory(rows)
        return steps.draw(networks.frames, networks.stepwise.heads, outputs, rows)

    def portable(self, num_envs: int) -> PortableFusedActor | None:
        if self._networks.is_recurrent:
            return None
        space = self._networks.workspace(num_envs, num_envs)
        return PortableFusedActor(space.heads, space.actor.encoding, space.actor.network)


class FusedCritic:
    """See `Critic`."""

    def __init__(self, networks: FusedNetworks) -> None:
        self._networks = networks

    def recompute(self) -> None:
        networks, frames = self._networks, self._networks.frames
        networks.flat.adopt()
        if networks.is_recurrent:
            space = networks.stepwise
            space.refresh()
            for rows in frames.rows[:-1]:
                steps.rescore(frames, space.heads, networks.step_with_memory(rows), rows)
        else:
            space = networks.workspace(_TILE, _TILE)
            space.refresh()
            for rows in _tiles(frames.rows[:-1].ravel()):
                steps.rescore(frames, space.heads, networks.forward(space.actor, rows, 0), rows)

    def compute_values(self, finals: FinalObservations, rows: np.ndarray) -> None:
        networks, frames = self._networks, self._networks.frames
        space = networks.workspace(_TILE, _TILE)
        if networks.is_recurrent:
            last = frames.rows[-1]
            frames.values[last] = networks.forward(networks.stepwise.critic, last, len(last))[:, 0]
        else:  # without memory, values can wait for large, cheap batches
            space.compute_values()
        if not len(rows):
            return
        vector, index, _ = steps.flat_fields({k: numpy_if_cpu(v) for k, v in finals.items()})
        for piece in _tiles(np.arange(len(rows))):
            # The state after the episode's last step. Its reset is applied only by `starts`.
            states = networks.states[np.resize(rows[piece], _TILE) + frames.rows.shape[1]]
            values = space.critic.forward(vector, index, piece, states, np.zeros(_TILE, bool))
            networks.final_values[rows[piece]] = values[:, 0]


def _tiles(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[first : first + _TILE] for first in range(0, len(rows), _TILE)]
