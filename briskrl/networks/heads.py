"""The kinds of continuous policy: what each asks of the actor, and of the noise."""

from dataclasses import dataclass, replace

from briskrl.errors import UserError
from briskrl.networks.bounded import Beta
from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.noise import Noise


@dataclass(frozen=True)
class PolicyKind:
    """The config's keys of these names."""

    action_distribution: str
    state_dependent_std: bool
    exploration: str
    gsde_interval: int | None
    noise_beta: float

    def chosen(self) -> list[str]:
        """Name the settings that are not at their defaults."""
        names = []
        if self.action_distribution != "gaussian":
            names.append(f"action_distribution={self.action_distribution}")
        if self.state_dependent_std:
            names.append("state_dependent_std=true")
        if self.exploration != "white":
            names.append(f"exploration={self.exploration}")
        return names

    def check(self, actions: ActionLayout) -> None:
        names = self.chosen()
        if names and not actions.continuous:
            raise UserError(f"{names[0]} is for Box actions, and these are {actions.space}.")
        if self.action_distribution == "beta" and len(names) > 1:
            raise UserError(f"{names[1]} is for a Gaussian, squashed or not, and not for a Beta.")
        if self.exploration == "gsde" and self.state_dependent_std:
            raise UserError("gSDE's deviation depends on the state. Leave state_dependent_std out.")

    def outputs(self, actions: ActionLayout) -> int:
        """Return the width of the actor's last layer."""
        has_pairs = self.state_dependent_std or self.action_distribution == "beta"
        return actions.logits + actions.continuous * (2 if has_pairs else 1)

    def log_std_shape(self, actions: ActionLayout, features: int) -> tuple[int, ...] | None:
        if not actions.continuous or self.action_distribution == "beta":
            return None
        if self.exploration == "gsde":
            return (features, actions.continuous)
        return (actions.continuous,)

    def noise(self, actions: ActionLayout, features: int) -> Noise:
        if self.action_distribution == "beta":
            return Beta.noise(actions)
        if self.exploration == "gsde":
            normals = features * actions.continuous
            return replace(actions.noise, normals=normals, held=self.gsde_interval)
        return replace(actions.noise, beta=self.noise_beta if self.exploration == "colored" else 0)
