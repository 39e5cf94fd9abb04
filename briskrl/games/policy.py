"""The trained policies of a game, as `load_policy` returns them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.distributions import Categorical, Distribution

from briskrl.backends.checks import Checks
from briskrl.backends.engine import BackendOptions
from briskrl.backends.inference import Inference
from briskrl.envs.games.contract import Game, is_pettingzoo
from briskrl.envs.games.openspiel import OpenSpielGame
from briskrl.envs.games.pettingzoo import TurnBasedGame
from briskrl.envs.games.record import GameRecord
from briskrl.envs.games.search import Evaluation, Search, SearchSettings
from briskrl.envs.games.seats import OBSERVATION, SEAT, STATE, Seats, seat_codes
from briskrl.errors import UserError, did_you_mean
from briskrl.games.search_rollouts import evaluating
from briskrl.policy import Policy
from briskrl.spaces.parts import Fields
from briskrl.spaces.tree import leaves, pick
from briskrl.spaces.values import as_array
from briskrl.state import State


class GamePolicy:
    """Takes an agent's raw observation, one or a batch. The other arguments are `Policy`'s.

    Args:
        lineup: `Lineup.state_dict`.
        search: the run's settings, if it was trained with a search.

    Attributes:
        policies: by name. Their observations have the keys that briskrl adds.
    """

    def __init__(
        self, policies: Mapping[str, Policy], lineup: State, search: SearchSettings | None = None
    ) -> None:
        self.policies, self._lineup, self._search = dict(policies), lineup, search
        self.agents: list[str] = lineup["agents"]
        self._names = {x: name for name, agents in lineup["policies"].items() for x in agents}
        self._games: dict[str, Game] = {}  # OpenSpiel's, by name
        self._network: Inference | None = None
        self._checks = Checks(is_on=True)

    def predict(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = True,
        action_masks: ArrayLike | None = None,
        *,
        agent: object = None,
    ) -> tuple[Any, np.ndarray | None]:
        """Return that agent's action, and its next recurrent state."""
        policy, inputs = self._inputs(observation, agent)
        return policy.predict(inputs, state, episode_start, deterministic, action_masks)

    def distribution(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
        *,
        agent: object = None,
    ) -> Distribution | tuple[Distribution, ...]:
        policy, inputs = self._inputs(observation, agent)
        return policy.distribution(inputs, state, episode_start, action_masks)

    def value(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
        *,
        agent: object = None,
        global_state: ArrayLike | None = None,
    ) -> float | np.ndarray:
        """A central critic needs `global_state`, which is the game's `state()`."""
        policy, inputs = self._inputs(observation, agent)
        if STATE in self._lineup["added"][self._names[self._agent(agent)]]:
            if global_state is None:
                raise UserError("This is a central critic, so give global_state=env.state().")
            inputs[STATE] = as_array(global_state).reshape(*policy.batch_shape(inputs), -1)
        return policy.value(inputs, state, episode_start, action_masks)

    def _agent(self, agent: object) -> str:
        if agent is None and len(self.agents) == 1:
            return self.agents[0]
        if str(agent) not in self._names:
            hint = did_you_mean(str(agent), self.agents) if agent is not None else ""
            raise UserError(f"Say whose turn it is: agent= one of {', '.join(self.agents)}.{hint}")
        return str(agent)

    def _inputs(self, observation: Any, agent: object) -> tuple[Policy, Any]:
        name = self._names[agent := self._agent(agent)]
        policy, members = self.policies[name], self._lineup["policies"][name]
        if self._lineup["nested"][name]:
            observation = {OBSERVATION: observation}
        if self._lineup["added"][name]:
            if not isinstance(observation, Mapping):
                raise UserError(
                    f"{agent}'s observation is a dict, not a {type(observation).__name__}."
                )
            observation = dict(observation)
        if SEAT in self._lineup["added"][name]:
            (width,) = dict(leaves(policy.observation_space))[SEAT,].shape or ()
            code = seat_codes(np.array(members.index(agent)), len(members), width)
            observation[SEAT] = np.broadcast_to(code, (*policy.batch_shape(observation), width))
        return policy, observation

    def action_probabilities(
        self, state: Any, player_id: int | None = None, *, simulations: int = 0
    ) -> dict[int, float]:
        """Return those of the legal actions in an OpenSpiel state, as OpenSpiel's policies do.

        Args:
            player_id: whose, where the players move at once.
            simulations: if not 0, return the shares of so many in a search.
        """
        if not hasattr(state, "get_game"):
            raise UserError("action_probabilities takes an OpenSpiel state. Use `distribution`.")
        seat = state.current_player() if player_id is None else player_id
        if seat < 0 or state.is_terminal():
            raise UserError(
                "No one player is to move in this state. If several are, give player_id."
            )
        game = self._adapter(state)
        if simulations:
            chances = self._visits(game, state.clone(), simulations)
        else:
            assert isinstance(game, OpenSpielGame)
            observation, _ = game.view_of(state, seat)
            policy, inputs = self._inputs(self._shaped(observation, game, seat), game.agents[seat])
            if policy.state_size:
                raise UserError("This policy has a memory, which a state lacks. Use `predict`.")
            found = policy.distribution(inputs)
            assert isinstance(found, Categorical)
            chances = found.probs.cpu().double().numpy()
        legal = state.legal_actions(seat)
        return dict(zip(legal, (chances[legal] / chances[legal].sum()).tolist(), strict=True))

    @staticmethod
    def _shaped(observation: dict[str, Any], game: Game, seat: int) -> dict[str, np.ndarray]:
        parts = leaves(game.observation_spaces[seat])
        return {str(at[0]): np.reshape(pick(observation, at), x.shape or ()) for at, x in parts}

    def _adapter(self, state: Any) -> Game:
        name = str(state.get_game())
        if name not in self._games:
            self._games[name] = OpenSpielGame(state.get_game())
        return self._games[name]

    def search(self, game: Any, simulations: int | None = None) -> int:
        """Return the move that a search prefers, in an OpenSpiel state or a PettingZoo game.

        Args:
            simulations: if None, as many as in training.
        """
        if is_pettingzoo(game):
            adapter = TurnBasedGame(game)
            position = adapter.take_over()
            lowest = int(getattr(adapter.action_spaces[0], "start", 0))
            return lowest + int(self._visits(adapter, position, simulations).argmax())
        if not hasattr(game, "get_game"):
            raise UserError(
                "search takes the game itself, or an OpenSpiel state: not a view of it."
            )
        return int(self._visits(self._adapter(game), game.clone(), simulations).argmax())

    @torch.no_grad()
    def _visits(self, game: Game, position: Any, simulations: int | None) -> np.ndarray:
        if self._search is None:
            raise UserError("A search needs a policy that algorithm=alphazero has trained.")
        if simulations is not None and simulations < 1:
            raise UserError(f"simulations={simulations} must be at least 1.")
        rules, (policy,) = game.rules(), self.policies.values()
        if rules.mover(position) < 0:
            raise UserError("The game is over, so there is no move to search for.")
        if self._network is None:
            options = BackendOptions(checks=self._checks)
            self._network = Inference(policy.agent, options, evaluating, 1, batch=1)
        network = self._network
        self._checks.expect_changes()  # the caller's code has run
        network.refresh()

        def evaluate(fields: Fields) -> Evaluation:
            results = network(fields)
            return results["priors"], results["values"]

        settings = self._search._replace(
            simulations=simulations or self._search.simulations, largest_return=game.largest_return
        )
        seats = fitting_seats(GameRecord(game), self.agents, policy, self._lineup)
        return np.asarray(Search([rules], [position], seats, settings).run(evaluate).visits[0])

    def seats_in(self, record: GameRecord) -> dict[str, Seats]:
        """Return how each policy reads that game. Raise if it was trained on another."""
        return {
            name: fitting_seats(record, self._lineup["policies"][name], policy, self._lineup)
            for name, policy in self.policies.items()
        }


def fitting_seats(record: GameRecord, agents: list[str], policy: Policy, lineup: State) -> Seats:
    layout = policy.agent.layout
    if lineup["agents"] != record.agents:
        raise UserError(f"The policy is for the agents {lineup['agents']}, not {record.agents}.")
    members = [record.agents.index(agent) for agent in agents]
    seat = record.seats[members[0]]
    wanted, found = (
        [leaf.shape for path, leaf in leaves(space) if path not in ((SEAT,), (STATE,))]
        for space in (layout.observation_space, seat.observation_space)
    )
    if wanted != found or layout.actions.labels() != seat.actions.labels():
        raise UserError(
            f"The policy is for {layout.signature()}, but {seat.name} has {seat.observation_space}"
            f" and {seat.actions.space}."
        )
    return Seats(record, members, layout)
