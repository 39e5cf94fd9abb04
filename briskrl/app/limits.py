"""The limits that a method sets on some metrics. A policy that meets them ranks first."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Limits:
    """The most that each metric may be, by its name without `eval/` or `train/`."""

    most: Mapping[str, float] = field(default_factory=dict)

    def read(self, metrics: Mapping[str, float], section: str) -> dict[str, tuple[float, float]]:
        """Return each metric and its limit. A cost that no episode has had is 0."""
        named = {f"{section}/{name}": limit for name, limit in self.most.items()}
        return {name: (metrics.get(name, 0.0), limit) for name, limit in named.items()}

    def excess(self, metrics: Mapping[str, float], section: str) -> float:
        """Return 0 if all are met, and else more, the further they are from that."""
        pairs = self.read(metrics, section).values()
        return sum(max(0.0, value - limit) / (abs(limit) or 1) for value, limit in pairs)

    def broken(self, metrics: Mapping[str, float], section: str) -> str:
        """Say which are not met, if any."""
        return "; ".join(
            f"{name} is {value:.4g}, over its limit of {limit:g}"
            for name, (value, limit) in self.read(metrics, section).items()
            if value > limit
        )


def section_of(metrics: Mapping[str, object]) -> str:
    """Return whose episodes to judge by: evaluation's, if these metrics have any."""
    return "eval" if "eval/return" in metrics else "train"
