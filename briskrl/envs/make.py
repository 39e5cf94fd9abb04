"""Build one environment from the config's settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from briskrl.envs.adapters.old_gym import as_gymnasium
from briskrl.envs.atari import AtariProtocol
from briskrl.envs.frames import Padding, stack_frames
from briskrl.envs.games.contract import is_game
from briskrl.envs.identity import is_from_envpool, is_rsl_rl, is_simulator
from briskrl.envs.registry import is_envpool, is_registered, resolve_env
from briskrl.envs.wrapping import GymEnv, layers
from briskrl.errors import UserError
from briskrl.extras import require
from briskrl.imports import instantiate, locate, named_by, takes

EnvSetting = str | Callable[..., object]  # the config's `env`
WrapperSetting = str | dict[str, object] | Callable[[GymEnv], object]
EnvFactory = Callable[..., object]  # takes `rank` and `seed`; returns an environment
_ENVPOOL_PROTOCOL = ("episodic_life", "reward_clip", "use_fire_reset")


@dataclass
class EnvRecipe:
    """How to build an environment. It pickles, so that workers can build theirs."""

    env: EnvSetting
    evaluating: bool = False
    num_envs: int = 1
    env_kwargs: Mapping[str, object] = field(default_factory=dict)
    wrappers: Sequence[WrapperSetting] = ()
    max_episode_steps: int | None = None
    frame_stack: int = 1
    atari_preprocessing: bool = False
    render_mode: str | None = None
    atari_protocol: bool = False
    frame_padding: Padding = "first"

    def __post_init__(self) -> None:
        self.builder = resolve_env(self.env)

    def __call__(self, rank: int, seed: int) -> object:
        context = {"rank": rank, "seed": seed, "evaluating": self.evaluating}
        keywords: dict[str, object] = named_by(self.builder, {**context, "num_envs": self.num_envs})
        keywords |= instantiate(dict(self.env_kwargs))
        if self.render_mode and (is_registered(self.builder) or takes(self.builder, "render_mode")):
            keywords["render_mode"] = self.render_mode
        time_limit = self.max_episode_steps
        if is_envpool(self.builder) and self.atari_preprocessing and not self.wrappers:
            own = {"stack_num": self.frame_stack, "max_episode_steps": time_limit}
            own |= dict.fromkeys(_ENVPOOL_PROTOCOL, self.atari_protocol)
            return self.builder(**own | keywords)  # EnvPool does the preprocessing itself
        if is_registered(self.builder) and not self.atari_preprocessing:
            keywords.setdefault("max_episode_steps", time_limit)
            time_limit = None
        if self.atari_preprocessing and is_registered(self.builder):
            keywords.setdefault("frameskip", 1)  # the wrapper skips, and pools the last two frames
        env = self.builder(**keywords)
        if is_game(env):
            return self._wrap_game(env)
        if not is_batched(env):
            return self._wrap(as_gymnasium(env), time_limit)
        is_atari = self.atari_preprocessing or self.atari_protocol
        if self.wrappers or time_limit or self.frame_stack > 1 or is_atari:
            raise UserError(
                "wrappers, max_episode_steps, frame_stack and the atari keys apply to single"
                f" environments, but `env` gave a {type(env).__name__}. Wrap it in your factory."
            )
        return env

    def _wrap_game(self, game: object) -> object:
        """Any time limit is applied by its `GameAsEnv`."""
        if self.frame_stack > 1 or self.atari_preprocessing or self.atari_protocol:
            raise UserError(
                "frame_stack and the atari keys apply to one agent. For a game, give recurrent=true"
                " or list PettingZoo wrappers, such as SuperSuit's, in `wrappers`."
            )
        for wrapper in self.wrappers:
            game = _wrapped(game, wrapper)
        return game

    def _wrap(self, env: GymEnv, time_limit: int | None) -> GymEnv:
        if self.atari_preprocessing:
            require("cv2", "atari", "atari_preprocessing")
            env = gymnasium.wrappers.AtariPreprocessing(env)
        if time_limit:
            env = gymnasium.wrappers.TimeLimit(env, time_limit)
        if self.atari_protocol:
            env = AtariProtocol(env)
        for wrapper in self.wrappers:
            env = as_gymnasium(_wrapped(env, wrapper))
        if self.frame_stack > 1:
            env = stack_frames(env, self.frame_stack, self.frame_padding)
        return env


def _wrapped(env: Any, wrapper: WrapperSetting) -> object:
    if not isinstance(wrapper, dict):
        return (locate(wrapper) if isinstance(wrapper, str) else wrapper)(env)
    if "_target_" not in wrapper:
        raise UserError(f"The entry {wrapper} of wrappers has no _target_.")
    return instantiate(wrapper, env)


def is_batched(env: object) -> bool:
    """Whether this is a vector environment of any kind, rather than a single one."""
    if is_from_envpool(env) or is_rsl_rl(env) or is_simulator(env):
        return True
    # A single environment may well keep the `num_envs` that its constructor was offered.
    is_single = isinstance(env, gymnasium.Env) and not hasattr(env, "single_action_space")
    return hasattr(env, "num_envs") and not (is_single or is_game(env))


def seeding_is_costly(env: object) -> bool:
    """ALE reloads its ROM at each seeded reset, which takes twenty times as long."""
    return type(layers(env)[-1]).__module__.startswith("ale_py")
