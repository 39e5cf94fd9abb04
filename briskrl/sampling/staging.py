"""Carry what the environments give, on the host, into storage on the training device."""

import numpy as np
import torch

from briskrl.devices import staging_buffer
from briskrl.envs.shared_memory import round_up
from briskrl.rollouts import RolloutStorage, numpy_if_cpu
from briskrl.sampling.collector import Observe
from briskrl.sampling.unroll import Unroll
from briskrl.spaces.parts import Fields


class Staging:
    """A rollout as an unroll. For storage on the CPU, its arrays are the storage's own memory.

    Args:
        observations: the environments' buffers.
    """

    def __init__(self, rollouts: RolloutStorage, observations: Fields) -> None:
        self._rollouts, self._observations = rollouts, observations
        self._is_on_cpu = rollouts.device.type == "cpu"
        self.stored_rewards = _on_host(rollouts.rewards)
        keys = rollouts.layout.encoding.step_infos
        self.unroll = Unroll(
            range(rollouts.num_envs),
            observations={k: numpy_if_cpu(field) for k, field in rollouts.observations.items()},
            starts=_on_host(rollouts.starts),
            actions=_on_host(rollouts.actions),
            log_probs=_on_host(rollouts.log_probs),
            rewards=np.zeros(rollouts.rewards.shape),
            terminated=_on_host(rollouts.terminated),
            truncated=_on_host(rollouts.truncated),
            void=rollouts.void,
            extras={key: np.zeros_like(self.stored_rewards) for key in keys},
        )

    def observer(self, envs: range) -> Observe | None:
        """Return what stores these environments' observations, unless a collector can itself.

        It packs each step into one pinned buffer, which crosses to the device in one copy.
        """
        if self._is_on_cpu:
            return None
        rollouts, starts, columns = self._rollouts, self.unroll.starts, self.unroll.columns(envs)
        sources = [current[columns] for current in self._observations.values()]
        stored = [*(rollouts.observations[name] for name in self._observations), rollouts.starts]
        targets = [tensor[:, columns] for tensor in stored]
        sizes = [round_up(target[0].nbytes, 16) for target in targets]
        host = staging_buffer(torch.zeros(sum(sizes), dtype=torch.uint8), rollouts.device)
        device = torch.zeros(sum(sizes), dtype=torch.uint8, device=rollouts.device)

        def unpack(packed: torch.Tensor) -> list[torch.Tensor]:
            pieces = zip(packed.split(sizes), targets, strict=True)
            return [piece[: to[0].nbytes].view(to.dtype).view(to[0].shape) for piece, to in pieces]

        departures, arrivals = [view.numpy() for view in unpack(host)], unpack(device)

        def observe(step: int) -> None:
            # The buffer is free: since the last copy, fetching actions has waited for the device.
            for view, source in zip(departures, [*sources, starts[step, columns]], strict=True):
                view[...] = source
            device.copy_(host, non_blocking=True)
            for target, arrived in zip(targets, arrivals, strict=True):
                target[step] = arrived

        return observe

    def finish(self) -> None:
        """Bring the storage and the unroll into agreement, at the end of a rollout."""
        rollouts, unroll = self._rollouts, self.unroll
        self.stored_rewards[:] = unroll.rewards
        for key, values in unroll.extras.items():
            rollouts.extras[key] = values
        if self._is_on_cpu:
            return
        rollouts.rewards.copy_(torch.from_numpy(self.stored_rewards))
        rollouts.terminated.copy_(torch.from_numpy(unroll.terminated))
        rollouts.truncated.copy_(torch.from_numpy(unroll.truncated))
        unroll.actions[:] = rollouts.actions.cpu().numpy()


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    return (tensor if tensor.is_cpu else torch.zeros_like(tensor, device="cpu")).numpy()
