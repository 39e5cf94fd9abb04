"""Keep a rollout in the memory that the sampler and the actor fill, whatever a callback assigns."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from briskrl.errors import UserError
from briskrl.rollouts import RolloutStorage

_FILLED = ("states", "starts", "actions", "log_probs", "rewards", "terminated", "truncated")
_FILLED_BY_LEARNER = ("values", "final_values", "advantages", "returns")


class RolloutFields:
    def __init__(self, rollouts: RolloutStorage) -> None:
        self._rollouts, self._observations = rollouts, dict(rollouts.observations)
        self._others = {name: getattr(rollouts, name) for name in _FILLED + _FILLED_BY_LEARNER}

    def reclaim(self) -> None:
        """Where a callback assigned a new tensor, copy it into the original and restore that."""
        rollouts = self._rollouts
        for name, own in self._others.items():
            if (now := getattr(rollouts, name)) is not own:
                setattr(rollouts, name, _refilled(own, now, name))
        for name, own in self._observations.items():
            if (now := rollouts.observations[name]) is not own:
                rollouts.observations[name] = _refilled(own, now, f"observations[{name!r}]")

    @contextmanager
    def keeping_targets(self, will_be_computed: bool) -> Iterator[None]:
        """Refuse an edit of the advantages or returns that the update would overwrite."""
        names = ("advantages", "returns") if will_be_computed else ()
        before = {name: (each := getattr(self._rollouts, name), each._version) for name in names}
        yield
        for name, (tensor, version) in before.items():
            if getattr(self._rollouts, name) is not tensor or tensor._version != version:
                raise UserError(
                    f"on_rollout changes rollouts.{name}, which the update has yet to compute."
                    " Change them in on_targets."
                )


def _refilled(own: Tensor, now: object, name: str) -> Tensor:
    if not isinstance(now, Tensor) or now.shape != own.shape:
        raise UserError(f"rollouts.{name} must stay a tensor of shape {tuple(own.shape)}.")
    return own.copy_(now.detach().clone())
