"""What every kind of game is adapted to. A seat is an agent's place among the possible ones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from briskrl.episodes import Info
from briskrl.spaces.tree import Space

OVER = -1  # in place of the seat that is to move
View = tuple[Any, Any]  # an observation, and the mask of legal choices or None


def is_game(value: object) -> bool:
    return is_openspiel(value) or is_pettingzoo(value)


def is_openspiel(value: object) -> bool:
    return hasattr(type(value), "new_initial_state")


def is_pettingzoo(value: object) -> bool:
    """There, `action_space` is a method that takes an agent."""
    return hasattr(value, "step") and callable(getattr(value, "action_space", None))


class Rules(Protocol):
    """How a search moves through the positions of a game of two players. None is ever changed."""

    def play(self, position: Any, choice: int) -> Any:
        """Return the position after this move."""

    def mover(self, position: Any) -> int:
        """Return the seat that is to move, or `OVER`."""

    def lead(self, position: Any) -> float:
        """Return half of what the first seat has earned beyond the second."""

    def view(self, position: Any, seat: int, /) -> View: ...


class Game(ABC):
    """The last five attributes describe what the latest `reset` or `step` has led to.

    Attributes:
        env: the user's own object.
        agents: each seat's name.
        is_zero_sum: None if the game does not say.
        largest_return: the size of a win, for a search.
        acting: the seats that must act in the next step.
        rewards: by seat, whoever has acted.
        ended: for each seat whose part has ended, whether it was terminated, and its last view.
        infos: by seat.
    """

    env: Any
    name: str
    agents: list[str]
    observation_spaces: list[Space]
    action_spaces: list[Space]
    is_turn_based: bool
    is_zero_sum: bool | None = None
    largest_return = 1.0

    acting: list[int]
    rewards: list[float]
    ended: dict[int, tuple[bool, View | None]]
    infos: dict[int, Info]
    is_over: bool

    @abstractmethod
    def reset(self, seed: int | None, options: object) -> None: ...

    @abstractmethod
    def step(self, actions: Mapping[int, Any]) -> None:
        """Take the action of each acting seat."""

    @abstractmethod
    def view(self, seat: int) -> View | None:
        """Return what a seat sees now, or None if it is not in the game."""

    @abstractmethod
    def state(self) -> Any:
        """Return the whole state, for a central critic."""

    @abstractmethod
    def render(self) -> Any: ...

    @abstractmethod
    def rules(self) -> Rules:
        """Raise if the game cannot be searched."""

    @abstractmethod
    def position(self) -> Any:
        """Return a copy of the present one, for `rules`."""

    def close(self) -> None:  # noqa: B027 (optional)
        pass
