"""Read a Gymnasium environment whose tuples or dicts have an entry for each agent, as a game."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl.envs.adapters.old_gym import convert_space, five_values, with_info
from briskrl.envs.wrapping import GymEnv, layers, owner_of
from briskrl.episodes import SUCCESS_KEYS, Info
from briskrl.errors import UserError
from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space
from briskrl.spaces.values import as_array, as_flag

_EVERYONE = "__all__"  # RLlib's key for the end of the whole episode
ByAgent = dict[str, Any]


def _spaces_by_key(space: Space) -> dict[Any, Space]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {}


class AgentsInSpaces:
    """It has PettingZoo's parallel interface. The agents of a tuple are agent_0, agent_1, ...

    A reward, a flag or an info is either one for each agent, or one that all share.
    """

    def __init__(self, env: GymEnv) -> None:
        self.env = env
        self._joint_space, actions = map(convert_space, (env.observation_space, env.action_space))
        observed, acted = map(_spaces_by_key, (self._joint_space, actions))
        if not acted or observed.keys() != acted.keys():
            raise UserError(
                "multi_agent.from_spaces needs two Tuple or Dict spaces, with an entry for each"
                f" agent. The observations are {env.observation_space}, and the actions"
                f" {env.action_space}."
            )
        self._is_dict = isinstance(actions, spaces.Dict)
        self._keys = {str(key) if self._is_dict else f"agent_{key}": key for key in acted}
        self._observed, self._acted = observed, acted
        self.possible_agents, self.agents = list(self._keys), list[str]()
        self._idle = {key: _any_action(space) for key, space in acted.items()}
        self._observations: ByAgent = {}
        self._masker = owner_of(env, "action_masks")
        self.render_mode = env.render_mode
        name = getattr(env.spec, "id", None) or type(layers(env)[-1]).__name__
        self.metadata = {**env.metadata, "name": name}

    def observation_space(self, agent: str) -> Space:
        return self._observed[self._keys[agent]]

    def action_space(self, agent: str) -> Space:
        return self._acted[self._keys[agent]]

    def reset(self, seed: int | None = None, **options: Any) -> tuple[ByAgent, ByAgent]:
        result: Any = self.env.reset(seed=seed, **options)
        observations, info = with_info(result, self._joint_space)
        if observations is result and _has_listed_infos(result):
            observations, info = result
        self.agents = list(self.possible_agents)
        self._observations = self._each(observations, "observation")
        return self._observations, self._infos(info)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        """An agent that has finished, but is still shown something, gets a fixed action."""
        joint = {
            key: actions.get(agent, self._idle[key])
            for agent, key in self._keys.items()
            if agent in self._observations or not self._is_dict
        }
        result = self.env.step(joint if self._is_dict else tuple(joint.values()))
        observations, rewards, *flags, info = five_values(result)
        self._observations = self._each(observations, "observation")
        terminated, truncated = (self._flags(each) for each in flags)
        rewards = self._each(rewards, "reward", may_be_shared=True)
        shown = {agent: each for agent, each in self._observations.items() if agent in self.agents}
        self.agents = [x for x in self.agents if not (terminated[x] or truncated[x])]
        return shown, rewards, terminated, truncated, self._infos(info)

    def _each(self, value: Any, what: str, may_be_shared: bool = False) -> ByAgent:
        if isinstance(value, Mapping):
            if unknown := value.keys() - {*self._keys.values(), _EVERYONE}:
                raise UserError(f"the {what} has {unknown.pop()!r}, which is no agent.")
            return {agent: value[key] for agent, key in self._keys.items() if key in value}
        is_listed = isinstance(value, list | tuple) or np.ndim(value) > 0
        if may_be_shared and not is_listed:
            return dict.fromkeys(self.agents, value)
        # A Dict space may have sorted its keys, so a list's order would be a guess.
        if self._is_dict or not is_listed or len(value) != len(self._keys):
            wanted = "a dict by agent" if self._is_dict else f"{len(self._keys)} entries"
            raise UserError(f"the {what} is {value!r}, and needs {wanted}.")
        return dict(zip(self._keys, value, strict=True))

    def _flags(self, value: Any) -> dict[str, bool]:
        flags = self._each(value, "flag of an ending", may_be_shared=True)
        has_ended = isinstance(value, Mapping) and as_flag(value.get(_EVERYONE), _EVERYONE)
        return {x: has_ended or as_flag(flags.get(x), "the flag of an ending") for x in self.agents}

    def _infos(self, info: Any) -> dict[str, Info]:
        if isinstance(info, list | tuple):
            return self._each(info, "info")
        shared = {key: x for key, x in (info or {}).items() if key not in self._keys.values()}
        if self._masker:
            shared[MASK_KEY] = self._masker.action_masks()
        infos = {
            agent: {**shared, **(info or {}).get(key, {})} for agent, key in self._keys.items()
        }
        for name in shared.keys() & {MASK_KEY, *SUCCESS_KEYS}:
            by_agent = self._each(shared[name], name, may_be_shared=name != MASK_KEY)
            for agent, value in by_agent.items():
                infos[agent][name] = value
        return infos

    def state(self) -> np.ndarray:
        """For a central critic: the environment's `state()`, or else all the observations."""
        if callable(own := getattr(owner_of(self.env, "state"), "state", None)):
            return as_array(own())
        pieces = (
            spaces.flatten(space, self._observations[agent])
            if agent in self._observations
            else np.zeros(spaces.flatdim(space))
            for agent, space in ((x, self.observation_space(x)) for x in self.possible_agents)
        )
        return np.concatenate([np.asarray(each) for each in pieces])

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _has_listed_infos(result: Any) -> bool:
    """No agent's observation is a list of dicts."""
    infos = result[1] if isinstance(result, tuple) and len(result) == 2 else None
    return isinstance(infos, list | tuple) and all(isinstance(each, Mapping) for each in infos)


def _any_action(space: Space) -> object:
    actions = ActionLayout(space)
    row = np.concatenate([np.zeros(len(actions.categories)), actions.centre])
    return actions.decode(row[None].astype(np.float32))[0]
