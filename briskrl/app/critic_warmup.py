"""Let the critic learn alone at first, so that its errors do not spoil a policy that is good."""

from collections.abc import Iterable

from torch import Tensor, nn

from briskrl.errors import UserError
from briskrl.stage import Metrics, Stage


class CriticWarmup(Stage):
    """Freezes all but the critic's own layers. Those that the user has frozen stay so."""

    def __init__(self, agents: Iterable[nn.Module], critic_warmup_frames: int) -> None:
        self._agents, self._until = list(agents), critic_warmup_frames
        self.frozen: list[Tensor] = []
        if not critic_warmup_frames:
            return
        for agent in self._agents:
            if not any(name.startswith("critic") for name, _ in agent.named_parameters()):
                raise UserError(
                    "critic_warmup_frames trains the parameters whose names start with critic, and"
                    f" {type(agent).__name__} has none. Set it to 0."
                )

    def before_round(self, frames: int) -> Metrics:
        if frames < self._until and not self.frozen:
            self.frozen = [
                parameter.requires_grad_(False)
                for agent in self._agents
                for name, parameter in agent.named_parameters()
                if parameter.requires_grad and not name.startswith("critic")
            ]
        elif frames >= self._until:
            while self.frozen:
                self.frozen.pop().requires_grad_()
        return {}
