"""A trained agent, with the interface of an SB3 policy."""

from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from briskrl.errors import UserError
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import pick


class Policy:
    """Takes raw observations, one or a batch, as the environment gives them.

    `state` is what the last `predict` returned: None at first, and always None without memory.
    Where `episode_start` is true the state is cleared.
    """

    def __init__(self, agent: Any) -> None:
        self.agent = agent.eval()
        self._layout: Layout = agent.layout
        self.observation_space = self._layout.observation_space
        self.action_space = self._layout.action_space
        self._generator = np.random.default_rng()

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, np.ndarray | None]:
        """Return an action that the space contains, or a batch of them, and the next state."""
        output, is_batch = self._forward(observation, state, episode_start, action_masks)
        layout = self._layout.actions
        if deterministic:
            rows = output.policy.mode()
        else:
            noise = layout.draw_noise(self._generator, len(output.values))
            rows = output.policy.sample(torch.from_numpy(noise).to(output.values.device))
        rows = rows.cpu().numpy()
        actions = layout.decode_batch(rows) if is_batch else layout.decode(rows)[0]
        return actions, output.state.cpu().numpy() if self.agent.state_size else None

    def distribution(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: Any = None,
        action_masks: Any = None,
    ) -> Distribution | tuple[Distribution, ...]:
        """Return a Categorical or an independent Normal; for several heads, a tuple of them."""
        output, is_batch = self._forward(observation, state, episode_start, action_masks)
        return output.policy.as_torch(slice(None) if is_batch else 0)

    def value(
        self, observation: Any, state: np.ndarray | None = None, episode_start: Any = None
    ) -> float | np.ndarray:
        """Return the expected discounted return, in the environment's own reward units."""
        output, is_batch = self._forward(observation, state, episode_start, None, acting=False)
        normalizer = self.agent.reward_normalizer
        values = output.values * normalizer.unit if normalizer else output.values
        return values.cpu().numpy() if is_batch else float(values)

    @torch.no_grad()
    def _forward(
        self, observation: Any, state: Any, episode_start: Any, masks: Any, acting: bool = True
    ) -> tuple[Any, bool]:
        batch = self._batch_shape(observation)
        count = batch[0] if batch else 1
        fields = self._layout.observations.allocate(count)
        self._layout.observations.write(fields, slice(None) if batch else 0, observation, acting)
        fields.pop("mask", None)
        if masks is None and acting and self._layout.mask_in_observation:
            masks = observation[MASK_KEY]
        if masks is not None:
            fields["mask"] = self._layout.read_mask(masks, *batch).reshape(count, -1)

        device, size = next(self.agent.parameters()).device, self.agent.state_size
        state = np.zeros((count, size)) if state is None or not size else np.asarray(state)
        if state.shape != (count, size):
            raise UserError(f"state has shape {state.shape}, but this batch needs {(count, size)}.")
        starts = np.broadcast_to(False if episode_start is None else episode_start, count)
        output = self.agent(
            {name: torch.from_numpy(field).to(device) for name, field in fields.items()},
            torch.tensor(state, dtype=torch.float32, device=device),
            torch.tensor(starts, dtype=torch.bool, device=device),
        )
        return output, bool(batch)

    def _batch_shape(self, observation: Any) -> tuple[int, ...]:
        part = self._layout.observations.parts[0]
        try:
            shape = np.shape(pick(observation, part.path))
        except (KeyError, IndexError, TypeError, ValueError):
            return ()  # writing it names what is wrong
        return shape[:1] if len(shape) == len(part.space.shape or ()) + 1 else ()
