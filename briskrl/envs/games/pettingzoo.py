"""Adapt PettingZoo's two interfaces: the turn-based one (AEC) and the parallel one."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from gymnasium import spaces

from briskrl.envs.adapters.old_gym import convert_space
from briskrl.envs.games.contract import OVER, Game, Rules, View
from briskrl.envs.wrapping import layers
from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space
from briskrl.spaces.values import as_flag, as_number

_STOCK_PACKAGES = ("pettingzoo.", "mpe2.")


def adapt_pettingzoo(env: Any) -> Game:
    return TurnBasedGame(env) if hasattr(env, "observe") else ParallelGame(env)


def _view(observation: Any, info: Info | None) -> View:
    if isinstance(observation, dict) and MASK_KEY in observation:
        return observation, observation[MASK_KEY]
    return observation, info.get(MASK_KEY) if info else None


class _PettingZooGame(Game):
    def __init__(self, env: Any) -> None:
        self.env = env
        self._keys = list(getattr(env, "possible_agents", ()))
        if not self._keys:
            raise UserError("A game must list every agent that may take part, in possible_agents.")
        self._seats = {key: seat for seat, key in enumerate(self._keys)}
        self.agents = list(map(str, self._keys))
        metadata = getattr(env, "metadata", None) or {}
        self.name = str(metadata.get("name") or type(layers(env)[-1]).__name__)
        self.observation_spaces = self._spaces("observation_space")
        self.action_spaces = self._spaces("action_space")

    def _spaces(self, name: str) -> list[Space]:
        return [convert_space(getattr(self.env, name)(key)) for key in self._keys]

    def _seat(self, key: object) -> int:
        if key not in self._seats:
            raise UserError(f"the agent {key!r} is not among possible_agents, {self._keys}.")
        return self._seats[key]

    def state(self) -> Any:
        problem = "A central critic reads the game's state()"
        try:
            return self.env.state()
        except (TypeError, AttributeError):
            if callable(getattr(layers(self.env)[-1], "state", None)):
                raise
            raise UserError(f"{problem}, but `state` is no method of {self.name}.") from None
        except NotImplementedError as error:
            raise UserError(f"{problem}: {error}") from None

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class TurnBasedGame(_PettingZooGame):
    """The steps with None, by which finished agents leave, are a part of the move before them."""

    is_turn_based = True
    stated: list[float] | None = None  # if it is set, each step's `rewards` are added to it

    def reset(self, seed: int | None, options: object) -> None:
        self.env.reset(seed=seed, **({} if options is None else {"options": options}))
        # `last()` gives what an agent has earned since its move. `_paid` is the part of that
        # which has already been reported in `rewards`.
        self._paid = [0.0] * len(self.agents)
        self.returns = [0.0] * len(self.agents)
        self._advance()

    def step(self, actions: Mapping[int, Any]) -> None:
        ((seat, action),) = actions.items()
        self.env.step(action)
        self._paid[seat] = 0.0
        if self.stated is not None:
            for key, reward in getattr(self.env, "rewards", {}).items():
                self.stated[self._seat(key)] += as_number(reward, "the reward")
        self._advance()

    def check_rewards(self) -> None:
        """Refuse a game whose steps' `rewards` do not add up to what `last()` has given."""
        if not (self.stated and any(self.stated)):  # it may keep only what `last()` reads
            return
        for name, stated, given in zip(self.agents, self.stated, self.returns, strict=True):
            if not math.isclose(stated, given, rel_tol=1e-4, abs_tol=1e-6):
                raise UserError(
                    f"in a random game, {name}'s `rewards` add up to {stated:g}, but last() gives"
                    f" {given:g}. In step, set the mover's _cumulative_rewards to 0, set every"
                    " reward, and call _accumulate_rewards(). If last() is right, give"
                    " env_conventions=false."
                )

    def _advance(self) -> None:
        env = self.env
        self.rewards, self.ended, self.infos = [0.0] * len(self.agents), {}, {}
        while env.agents:
            self._pay(env._cumulative_rewards)
            key = env.agent_selection
            seat = self._seat(key)
            self.infos[seat] = env.infos.get(key) or {}
            terminated = as_flag(env.terminations[key], "terminated")
            if not (terminated or as_flag(env.truncations[key], "truncated")):
                self.acting, self.is_over = [seat], False
                return
            if seat in self.ended:  # it does not take its finished agents out
                break
            self.ended[seat] = terminated, self._last_view(seat, terminated)
            env.step(None)
            if key not in env.agents or not (env.terminations[key] or env.truncations[key]):
                self._paid[seat] = 0.0  # it has left, or a wrapper has begun a further round
        self.acting, self.is_over = [], True

    def _pay(self, earned: Mapping[object, Any]) -> None:
        for key, total in earned.items():
            seat = self._seat(key)
            if reward := as_number(total, "the reward") - self._paid[seat]:
                self._paid[seat] += reward
                self.rewards[seat] += reward
                self.returns[seat] += reward

    def _last_view(self, seat: int, terminated: bool) -> View | None:
        try:
            return self.view(seat)
        except Exception:
            if not terminated:
                raise
            return None  # nothing is bootstrapped from a terminal view, so it may be missing

    def view(self, seat: int) -> View | None:
        key = self._keys[seat]
        if seat not in self.infos and key not in self.env.agents:
            return None
        # At our time limit, this is how a waiting agent gets the info that its turn would bring.
        info = self.infos.setdefault(seat, self.env.infos.get(key) or {})
        return _view(self.env.observe(key), info)

    def rules(self) -> Rules:
        return _Rules()

    def position(self) -> "TurnBasedGame":
        twin = copy.copy(self)
        twin.env = self.env.clone() if hasattr(type(self.env), "clone") else _cloned(self.env)
        twin._paid, twin.returns = list(self._paid), list(self.returns)
        return twin

    def take_over(self) -> "TurnBasedGame":
        """Return the position of a game that someone else is playing."""
        self._paid, self.returns = [0.0] * len(self.agents), [0.0] * len(self.agents)
        twin = self.position()
        twin._advance()
        return twin


def _cloned(env: object) -> Any:
    """`deepcopy` would start a new game, since most games pickle as their constructor's call."""
    originals = layers(env)
    twins = [object.__new__(type(layer)) for layer in originals]
    memo: dict[int, object] = {id(each): twin for each, twin in zip(originals, twins, strict=True)}
    for layer, twin in zip(originals, twins, strict=True):
        for name, value in vars(layer).items():
            vars(twin)[name] = value if _is_shared(value) else copy.deepcopy(value, memo)
    return twins[0]


def _is_shared(value: object) -> bool:
    """Whether it is no part of a position: spaces, and what the game draws with."""
    sample = next(iter(value.values()), None) if isinstance(value, dict) else value
    return isinstance(sample, spaces.Space) or type(sample).__module__.startswith("pygame")


class _Rules:
    def play(self, position: TurnBasedGame, choice: int) -> TurnBasedGame:
        after, (seat,) = position.position(), position.acting
        after.step({seat: choice + int(getattr(position.action_spaces[seat], "start", 0))})
        return after

    def mover(self, position: TurnBasedGame) -> int:
        return OVER if position.is_over else position.acting[0]

    def lead(self, position: TurnBasedGame) -> float:
        return (position.returns[0] - position.returns[1]) / 2

    def view(self, position: TurnBasedGame, seat: int) -> View:
        view = position.view(seat)
        assert view is not None
        return view


def _step_in_turns(wrapper: Any, actions: Mapping[object, Any]) -> tuple[Any, ...]:
    """Do what PettingZoo's `aec_to_parallel_wrapper.step` does, with less work.

    That one computes each observation twice, and reads each reward through every wrapper.
    """
    game, totals = wrapper.aec_env, defaultdict[object, Any](int)
    for _ in game.agents:
        game.step(actions[game.agent_selection])
        for key, reward in game.rewards.items():
            totals[key] += reward
    terminations, truncations, infos = map(dict, (game.terminations, game.truncations, game.infos))
    observations = {key: game.observe(key) for key in game.agents}
    finished = {key for flags in (terminations, truncations) for key in flags if flags[key]}
    while finished and game.agents and game.agent_selection in finished:
        game.step(None)
    wrapper.agents = game.agents
    return observations, totals, terminations, truncations, infos


class ParallelGame(_PettingZooGame):
    """An agent acts while it is among `agents`, has not finished, and has been given a view."""

    is_turn_based = False

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        is_stock = all(type(each).__module__.startswith(_STOCK_PACKAGES) for each in layers(env))
        is_converted = is_stock and type(env).__name__ == "aec_to_parallel_wrapper"
        self._step = partial(_step_in_turns, env) if is_converted else env.step

    def reset(self, seed: int | None, options: object) -> None:
        result = self.env.reset(seed=seed, **({} if options is None else {"options": options}))
        observations, infos = result if isinstance(result, tuple) else (result, {})
        self._playing: set[int] = set()
        self._finished: set[int] = set()
        self._advance(observations, {}, {}, {}, infos)

    def step(self, actions: Mapping[int, Any]) -> None:
        result = self._step({self._keys[seat]: action for seat, action in actions.items()})
        is_whole = isinstance(result, tuple | list) and len(result) == 5
        if not (is_whole and all(hasattr(each, "items") for each in result[:4])):
            raise UserError(
                "step must return observations, rewards, terminations, truncations and infos, each"
                " as a dict by agent."
            )
        self._advance(*result)

    def _advance(
        self,
        observations: Mapping[object, Any],
        rewards: Mapping[object, Any],
        terminations: Mapping[object, Any],
        truncations: Mapping[object, Any],
        infos: Mapping[object, Info] | None,
    ) -> None:
        seats = self._seats
        self.rewards = [0.0] * len(self.agents)
        for key, reward in rewards.items():
            self.rewards[self._seat(key)] = as_number(reward, "the reward")
        self.infos = {seats[key]: info for key, info in (infos or {}).items() if key in seats}
        self._views = {
            (seat := self._seat(key)): _view(observation, self.infos.get(seat))
            for key, observation in observations.items()
            if observation is not None
        }
        flagged = {
            seats[key]: terminated
            for flags, terminated in ((truncations, False), (terminations, True))
            for key, flag in flags.items()
            if key in seats and as_flag(flag, "terminated" if terminated else "truncated")
        }
        # A finished agent that is shown something, and no longer flagged, has joined again.
        self._finished = (self._finished - self._views.keys()) | flagged.keys()
        present = set(map(self._seat, self.env.agents)) - self._finished
        self.is_over = not present
        leaving = self._playing if self.is_over else self._playing & flagged.keys()
        is_time_limit = not all(flagged.values())  # which then ends the absent agents' part too
        self.ended = {
            seat: (flagged.get(seat, not is_time_limit), self._views.get(seat)) for seat in leaving
        }
        self._playing = (self._playing - leaving) | present
        self.acting = sorted(present & self._views.keys())

    def view(self, seat: int) -> View | None:
        return self._views.get(seat)

    def rules(self) -> Rules:
        raise UserError(f"{self.name} cannot be searched, since its players move at once.")

    def position(self) -> Any:
        return self.rules()
