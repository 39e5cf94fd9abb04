"""A game's environments, as the hooks that build one policy see them."""

from typing import Any

from briskrl.envs.contract import Envs
from briskrl.envs.games.seats import Seats
from briskrl.spaces.layout import Layout
from briskrl.spaces.tree import Space


class SavedPolicyEnvs:
    """What `build_agent` gets as `envs` when a policy is loaded, and no game is built."""

    def __init__(self, layout: Layout, policy: str, agents: list[str]) -> None:
        self.layout, self.policy, self.agents = layout, policy, agents
        self.observation_space, self.action_space = layout.observation_space, layout.action_space


class PolicyEnvs:
    """What the hooks that build one policy's parts get as `envs`. All else is `pool`'s.

    Attributes:
        policy, agents: the names.
        num_envs: the columns of its rollouts.
    """

    def __init__(self, pool: Envs, policy: str, seats: Seats, by_seat: bool) -> None:
        self.pool = pool
        self.policy, self.agents, self.layout = policy, seats.agents, seats.layout
        self.num_envs = pool.num_envs * (len(seats.agents) if by_seat else 1)
        self.moves_per_step: float = self.num_envs
        if seats.record.is_turn_based and by_seat:
            self.moves_per_step /= len(seats.record.agents)
        self.observation_space: Space = seats.layout.observation_space
        self.action_space: Space = seats.layout.action_space

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("pool"), name)
