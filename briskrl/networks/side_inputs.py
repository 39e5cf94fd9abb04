"""Text and the previous action, whose features follow those of any encoder."""

import torch
from torch import Tensor, nn

from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.observations import PREVIOUS_ACTION, ObservationLayout
from briskrl.spaces.parts import Part

TEXT_FEATURES = 32


class TextEncoder(nn.Module):
    """Sums the words' embeddings, each times the weights of its position, so that order counts.

    A word's embedding is the sum of a row for each of its token's three bytes. Two words may share
    a row, but hardly ever all three (Svenstrup, Hansen and Winther 2017, arXiv:1709.03933).
    """

    def __init__(self, length: int) -> None:
        super().__init__()
        self.rows = nn.Embedding(3 * 256, TEXT_FEATURES)
        self.positions = nn.Parameter(1 + torch.randn(length, TEXT_FEATURES) / 2)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens % 256, 256 + tokens // 256 % 256, 512 + tokens // 65536
        words = self.rows(rows[0]) + self.rows(rows[1]) + self.rows(rows[2])
        is_word = (tokens != 0).float()
        weights = is_word * (3 * is_word.sum(dim=1, keepdim=True)).clamp(min=1).rsqrt()
        features: Tensor = (words * self.positions * weights[:, :, None]).sum(dim=1)
        return features


class ActionEncoder(nn.Module):
    """One-hot choices, then the values as the environment got them, with the bounds at -1 and 1."""

    heads: Tensor
    choices: Tensor
    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, actions: ActionLayout) -> None:
        super().__init__()
        self.size, self._first_value = actions.logits + actions.continuous, len(actions.categories)
        pairs = [(head, n) for head, count in enumerate(actions.categories) for n in range(count)]
        constants = {
            "heads": torch.tensor([head for head, _ in pairs]).long(),
            "choices": torch.tensor([choice for _, choice in pairs]).float(),
            "centre": torch.tensor(actions.centre).float(),
            "scale": torch.tensor(actions.units).float(),
        }
        low, high = (torch.tensor(each).float() for each in actions.bounds)
        for name, tensor in (constants | {"low": low, "high": high}).items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        """Take the field of the previous action, whose last column says that there was one."""
        return self.encode(rows[:, :-1]) * rows[:, -1:]

    def encode(self, rows: Tensor) -> Tensor:
        pieces = []
        if self._first_value:
            pieces.append((rows.index_select(1, self.heads) == self.choices).float())
        if len(self.centre):
            values = rows[:, self._first_value :].clamp(self.low, self.high)
            pieces.append((values - self.centre) / self.scale)
        return torch.cat(pieces, dim=1)


class SideInputs(nn.Module):
    """Appends each of these texts' features, and then the previous action's."""

    def __init__(self, layout: ObservationLayout, texts: list[Part]) -> None:
        super().__init__()
        self._texts = texts
        self.text = TextEncoder(layout.text_length) if texts else None
        self.action = ActionEncoder(layout.previous_action) if layout.previous_action else None
        self.critic_size = len(texts) * TEXT_FEATURES + (self.action.size if self.action else 0)
        self.actor_size = self.critic_size - TEXT_FEATURES * sum(part.critic_only for part in texts)

    def forward(self, observations: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the actor's pieces and the critic's."""
        actor, critic = list[Tensor](), list[Tensor]()
        for part in self._texts:
            assert self.text is not None
            critic.append(self.text(observations["text"][:, part.columns]))
            if not part.critic_only:
                actor.append(critic[-1])
        action = [self.action(observations[PREVIOUS_ACTION])] if self.action else []
        return actor + action, critic + action


def side_inputs(layout: ObservationLayout, texts: list[Part]) -> SideInputs | None:
    return SideInputs(layout, texts) if texts or layout.previous_action else None
