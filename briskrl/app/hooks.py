"""Which hooks there are, and what a trainer's versions of them name."""

import inspect
from collections.abc import Iterator
from inspect import Parameter

from briskrl.errors import UserError

_PARTS = ("envs", "device", "agent", "optimizer")
# Each hook, and what it may name beside the config's keys. In any other hook, such a name is free
# to be an option of the user's, as is that of a built-in version's keyword-only parameter.
HOOKS: dict[str, tuple[str, ...]] = {
    "args_to_methods": (),
    "structure_config": ("config",),
    "run": (),
    "make_env": ("rank", "evaluating", "curriculum_setting", "render_mode"),
    "make_vec_envs": ("evaluating", "task", "curriculum_setting"),
    "build_agent": ("envs", "device"),
    "build_optimizer": ("envs", "device", "agent"),
    "build_rollouts": _PARTS,
    "build_ppo": _PARTS,
    "build_learner": (*_PARTS, "rollouts", "process_group", "parts"),
    "build_replay_buffer": ("envs", "device", "agent"),
    "build_reward_model": ("envs", "device"),
    "build_sampler": ("envs", "device", "agent", "rollouts", "scheduler"),
    "build_callbacks": (),
    "build_infos_aggregator": (),
    "initialize_curriculum": ("curriculum_state",),
    "build_failure_buffer": (),
    "dump_failure_buffer": ("run", "failure_buffer"),
    "evaluate": ("run",),
    "report": ("run", "frames", "metrics"),
    "save_checkpoint": ("run", "path"),
    "load_checkpoint": ("run", "path"),
}
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def versions(owner: type, hook: str) -> list[tuple[type, "classmethod | staticmethod"]]:
    """Return each class's own version of a hook, the most derived first."""
    found: list[tuple[type, classmethod | staticmethod]] = []
    for base in owner.__mro__:
        if hook in vars(base):
            method = vars(base)[hook]
            if not isinstance(method, classmethod | staticmethod):
                raise UserError(f"{base.__name__}.{hook} must be a @classmethod or @staticmethod.")
            found.append((base, method))
    return found


def signatures(owner: type, hook: str) -> list[inspect.Signature]:
    return [inspect.signature(method.__get__(None, owner)) for _, method in versions(owner, hook)]


def private_names(built_in: inspect.Signature) -> set[str]:
    """Return what only the built-in version gets: from the run, or from a call of `super()`."""
    return {name for name, each in built_in.parameters.items() if each.kind is each.KEYWORD_ONLY}


def parameters(owner: type, hook: str) -> dict[str, Parameter]:
    """Return the parameters that a hook names, across the class's bases."""
    named: dict[str, Parameter] = {}
    for position, signature in enumerate(reversed(signatures(owner, hook))):
        private = set() if position else private_names(signature)
        listed = signature.parameters.items()
        named |= {key: each for key, each in listed if each.kind in NAMED and key not in private}
    return named


def settings_of(owner: type, hook: str) -> dict[str, Parameter]:
    """Return the parameters of a hook that the config fills."""
    # `device` is a key too: the hook gets the device that it stands for.
    named = parameters(owner, hook).items()
    return {key: each for key, each in named if key not in HOOKS[hook] or key == "device"}


def own_parameters(owner: type) -> Iterator[tuple[type, str, Parameter]]:
    """Yield what each class's overrides ask of the config. A subclass's come after its parent's."""
    for hook, extra in HOOKS.items():
        for base, method in reversed(versions(owner, hook)[:-1]):
            for key, each in inspect.signature(method.__get__(None, owner)).parameters.items():
                if each.kind in NAMED and key not in extra:
                    yield base, key, each


def is_overridden(owner: type, hook: str) -> bool:
    return len(versions(owner, hook)) > 1
