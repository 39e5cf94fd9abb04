"""Policies that follow the bounds of a Box. Their actions are in the environment's units."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, distributions, nn
from torch.nn.functional import softplus

from briskrl.errors import UserError
from briskrl.networks.distributions import ActionDistribution
from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.noise import Noise

_MARGIN = 1e-6  # a value on its bound is scored as if it lay this far inside
_NODES = 16  # of Gauss-Hermite quadrature
_TRIES = 4  # for each Gamma variate. Under 5% of tries fail, and all four under once in 100,000


class Bounds(nn.Module):
    """Maps [-1, 1] to the bounds. They are saved, as the actor's outputs are relative to them."""

    centre: Tensor
    reach: Tensor
    nodes: Tensor
    weights: Tensor

    def __init__(self, actions: ActionLayout, kind: str) -> None:
        super().__init__()
        if not np.isfinite(actions.reach).all():
            raise UserError(
                f"action_distribution={kind} needs finite bounds, and {actions.space} lacks some."
            )
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
        self.register_buffer("centre", torch.tensor(actions.centre).float())
        self.register_buffer("reach", torch.tensor(actions.reach).float().clamp(min=1e-20))
        self.register_buffer("nodes", torch.tensor(nodes).float(), persistent=False)
        self.register_buffer(
            "weights", torch.tensor(weights / weights.sum()).float(), persistent=False
        )

    def from_unit(self, units: Tensor) -> Tensor:
        return self.centre + self.reach * units

    def to_unit(self, values: Tensor) -> Tensor:
        return ((values - self.centre) / self.reach).clamp(_MARGIN - 1, 1 - _MARGIN)


class ActionScale(nn.Module):
    """Maps a Gaussian's [-1, 1] to the bounds. With only one bound, its 0 lies within that."""

    centre: Tensor
    reach: Tensor

    def __init__(self, centre: np.ndarray, reach: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("centre", torch.tensor(centre).float())
        self.register_buffer("reach", torch.tensor(reach).float())

    @classmethod
    def of(cls, actions: ActionLayout) -> "ActionScale | None":
        """Return None if it would change nothing."""
        centre, reach = actions.centre.clip(*actions.bounds), actions.units
        return cls(centre, reach) if centre.any() or (reach != 1).any() else None

    def gaussian(
        self,
        outputs: Tensor,
        categories: tuple[int, ...],
        log_std: Tensor | None,
        mask: Tensor | None,
        explore: Callable[[Tensor], Tensor] | None,
    ) -> ActionDistribution:
        """Return `ActionDistribution` of these arguments, in the environment's units."""
        assert log_std is not None
        split = sum(categories)
        means = self.centre + self.reach * outputs[:, split:]
        return ActionDistribution(
            torch.cat([outputs[:, :split], means], dim=1) if split else means,
            categories,
            log_std + self.reach.log(),
            mask,
            (lambda noise: self.reach * explore(noise)) if explore else None,
        )


def log_tanh_slope(points: Tensor) -> Tensor:
    """Return log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - points - softplus(-2 * points))


class SquashedGaussian(ActionDistribution):
    """The tanh of a Gaussian (Haarnoja et al. 2018, arXiv:1801.01290, appendix C).

    `mean` and `log_std` are the Gaussian's. The entropy has no closed form, and is by quadrature.
    """

    def __init__(
        self,
        outputs: Tensor,
        categories: tuple[int, ...],
        log_std: Tensor | None,
        mask: Tensor | None,
        explore: Callable[[Tensor], Tensor] | None,
        bounds: Bounds,
    ) -> None:
        super().__init__(outputs, categories, log_std, mask, explore)
        self._bounds = bounds

    def _sample_values(self, noise: Tensor) -> Tensor:
        return self._bounds.from_unit(super()._sample_values(noise).tanh())

    def _mode_of_values(self) -> Tensor:
        return self._bounds.from_unit(self.mean.tanh())

    def _log_densities(self, values: Tensor) -> Tensor:
        units = self._bounds.to_unit(values)
        slopes = (1 - units) * (1 + units) * self._bounds.reach
        return super()._log_densities(units.atanh()) - slopes.log()

    def _at_nodes(self) -> Tensor:
        return self.mean[..., None] + self._log_std.exp()[..., None] * self._bounds.nodes

    def _entropies(self) -> Tensor:
        points, bounds = self._at_nodes(), self._bounds
        log_slopes = log_tanh_slope(points)
        return super()._entropies() + (log_slopes * bounds.weights).sum(dim=-1) + bounds.reach.log()

    def stddev(self) -> Tensor:
        units, weights = self._at_nodes().tanh(), self._bounds.weights
        errors = units - (units * weights).sum(dim=-1, keepdim=True)
        return (errors.square() * weights).sum(dim=-1).sqrt() * self._bounds.reach

    def _values_as_torch(self, row: int | slice) -> distributions.Distribution:
        scaling = distributions.AffineTransform(self._bounds.centre, self._bounds.reach)
        transforms = [distributions.TanhTransform(), scaling]
        return distributions.TransformedDistribution(super()._values_as_torch(row), transforms)


class Beta(ActionDistribution):
    """A Beta with both parameters above 1 (Chou, Maturana and Scherer 2017, ICML).

    The actor's outputs are the logits, each value's alpha, and each value's beta.
    """

    def __init__(
        self, outputs: Tensor, categories: tuple[int, ...], mask: Tensor | None, bounds: Bounds
    ) -> None:
        split = sum(categories)
        super().__init__(outputs[:, :split], categories, None, mask)
        self._bounds = bounds
        # Kept apart from the 1, which would round a small value away.
        self._alpha_less_1, self._beta_less_1 = softplus(outputs[:, split:]).chunk(2, dim=1)
        self.alpha, self.beta = self._alpha_less_1 + 1, self._beta_less_1 + 1
        self.mean = bounds.from_unit((self.alpha - self.beta) / (self.alpha + self.beta))

    @staticmethod
    def noise(actions: ActionLayout) -> Noise:
        draws = 2 * _TRIES * actions.continuous
        return Noise(uniforms=len(actions.categories) + draws, normals=draws)

    @property
    def _has_values(self) -> bool:
        return True

    def _sample_values(self, noise: Tensor) -> Tensor:
        shapes = torch.cat([self.alpha, self.beta], dim=1)
        high, low = _gamma(shapes, *noise.chunk(2, dim=1)).chunk(2, dim=1)
        return self._bounds.from_unit((high - low) / (high + low))

    def _mode_of_values(self) -> Tensor:
        return self._bounds.from_unit(
            (self._alpha_less_1 - self._beta_less_1)
            / (self._alpha_less_1 + self._beta_less_1 + 1e-20)
        )

    def _log_normalizer(self) -> Tensor:
        total = self.alpha + self.beta
        return self.alpha.lgamma() + self.beta.lgamma() - total.lgamma()

    def _log_densities(self, values: Tensor) -> Tensor:
        units = self._bounds.to_unit(values)
        kernel = (
            self._alpha_less_1 * ((1 + units) / 2).log()
            + self._beta_less_1 * ((1 - units) / 2).log()
        )
        return kernel - self._log_normalizer() - (2 * self._bounds.reach).log()

    def _entropies(self) -> Tensor:
        total = self.alpha + self.beta
        own = self._alpha_less_1 * self.alpha.digamma() + self._beta_less_1 * self.beta.digamma()
        standard = self._log_normalizer() - own + (total - 2) * total.digamma()
        return standard + (2 * self._bounds.reach).log()

    def stddev(self) -> Tensor:
        total = self.alpha + self.beta
        return 2 * self._bounds.reach * (self.alpha * self.beta / (total + 1)).sqrt() / total

    def _values_as_torch(self, row: int | slice) -> distributions.Distribution:
        centre, reach = self._bounds.centre, self._bounds.reach
        return distributions.TransformedDistribution(
            distributions.Beta(self.alpha[row], self.beta[row]),
            distributions.AffineTransform(centre - reach, 2 * reach),
        )


def _gamma(shapes: Tensor, uniforms: Tensor, normals: Tensor) -> Tensor:
    """Draw Gamma variates by rejection, with a fixed number of tries (Marsaglia and Tsang 2000)."""
    d = shapes[:, None] - 1 / 3
    uniforms, normals = (each.reshape(-1, _TRIES, shapes.shape[1]) for each in (uniforms, normals))
    cubes = ((1 + normals / (9 * d).sqrt()) ** 3).clamp(min=1e-20)
    is_accepted = uniforms.log() < normals.square() / 2 + d * (1 - cubes + cubes.log())
    chosen = torch.ones_like(shapes)
    for attempt in range(_TRIES):
        chosen = torch.where(is_accepted[:, attempt], cubes[:, attempt], chosen)
    return d[:, 0] * chosen
