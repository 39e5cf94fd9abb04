"""Which hooks there are, and what a trainer's versions of them name."""

import inspect
from inspect import Parameter

from briskrl.errors import UserError

_PARTS = ("envs", "device", "agent", "optimizer")
# Each hook, and what it may name beside the config's keys. In any other hook, such a name is free
# to be an option of the user's.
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
    "build_learner": (*_PARTS, "rollouts", "process_group"),
    "build_sampler": ("envs", "device", "agent", "rollouts", "scheduler"),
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


def is_users_task(hook: str, parameter: Parameter) -> bool:
    """Whether it is a `task` with a default of its own, and so not the curriculum's."""
    has_default = parameter.default is not parameter.empty and parameter.default is not None
    return hook == "make_vec_envs" and parameter.name == "task" and has_default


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


def parameters(owner: type, hook: str) -> dict[str, Parameter]:
    """Return the parameters that a hook names, across the class's bases."""
    named: dict[str, Parameter] = {}
    for signature in reversed(signatures(owner, hook)):
        named |= {key: each for key, each in signature.parameters.items() if each.kind in NAMED}
    return named


def settings_of(owner: type, hook: str) -> dict[str, Parameter]:
    """Return the parameters of a hook that the config fills."""
    return {
        key: each
        for key, each in parameters(owner, hook).items()
        # `device` is a key too: the hook gets the device that it stands for.
        if key not in HOOKS[hook] or key == "device" or is_users_task(hook, each)
    }


def is_overridden(owner: type, hook: str) -> bool:
    return len(versions(owner, hook)) > 1
