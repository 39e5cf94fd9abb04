"""Find the settings that nothing took, as when an override builds a part by itself."""

import dataclasses
import inspect
from types import SimpleNamespace

from briskrl.app.hooks import is_overridden, signatures, versions
from briskrl.app.routing import Router
from briskrl.backends.engine import BackendOptions, Engine
from briskrl.definitions import is_built_in
from briskrl.envs.contract import Envs
from briskrl.envs.pool import Pool
from briskrl.envs.vectorize import Vectorization
from briskrl.errors import UserError, notify, warn
from briskrl.learner import Learner
from briskrl.rewards.learned import LearnedRewards, ReplayedRewards
from briskrl.settings.options import AGENT
from briskrl.settings.stored_form import plain
from briskrl.spaces.layout import Layout

_BUILDERS = (
    *("make_env", "make_vec_envs", "build_agent", "build_optimizer", "build_rollouts"),
    *("build_ppo", "build_sampler", "initialize_curriculum", "build_failure_buffer"),
    *("build_replay_buffer", "build_reward_model"),
)
# The loop reads these itself.
_ALWAYS_USED = {"seed", "num_frames", "num_envs", "device", "num_threads", "backend", "sampler"}
_ALWAYS_USED |= {"success_return"}


def unused_keys(
    router: Router, envs: Envs, learner: Learner, rewards: LearnedRewards | None
) -> list[str]:
    """Return the keys that have had no effect, once every part of a training run is built.

    An option's `needs` gets every key and each of `facts` as an attribute.
    """
    schema, skipped = router.schema, _skipped_keys(router, envs, learner)
    facts = {"envs": envs, "layout": learner.agent.layout, "rewards": rewards}
    facts["device"] = learner.rollouts.device
    facts["scales_rewards"] = not isinstance(rewards, ReplayedRewards) or rewards.weights.env
    run = SimpleNamespace(**{**router.config, **router.passed, **facts})
    has_own_learner = "build_learner" not in router.taken  # it may build any algorithm's parts
    has_own_agent = is_overridden(router.owner, "build_agent") or not is_built_in(schema.algorithm)

    def has_effect(key: str) -> bool:
        option = schema.options[key]
        if key in skipped or not (schema.applies(key) or (has_own_learner and key in router.taken)):
            return False
        may_be_reused = schema.is_named(key) or (has_own_agent and AGENT in option.shapes)
        return may_be_reused or all(need(run) for need in option.needs)

    return [key for key in schema.options if not has_effect(key)]


def _skipped_keys(router: Router, envs: Envs, learner: Learner) -> set[str]:
    """Return those of the built-in code that an override has replaced, or given other values."""
    taken = router.taken | envs.identity.keys_used | _ALWAYS_USED
    if not isinstance(envs, Pool) and _may_build_elsewhere(router):
        taken |= _built_in_keys(router, "make_env")
    if _encoder_shapes_inputs(learner.agent.layout):
        taken.add("encoder")
    hooks = [hook for hook in _BUILDERS if is_overridden(router.owner, hook)]
    parts: list[type] = []
    if "make_vec_envs" not in taken:
        hooks, parts = [*hooks, "make_env"], [Vectorization]
    if "build_learner" not in taken:
        hooks += ["build_ppo", "build_replay_buffer"]
    if not isinstance(learner.engine, Engine) and is_built_in(router.schema.algorithm):
        parts.append(BackendOptions)
    keys = {key for hook in hooks for key in _built_in_keys(router, hook)}
    return (keys | {each.name for part in parts for each in dataclasses.fields(part)}) - taken


def _built_in_keys(router: Router, hook: str) -> set[str]:
    return set(signatures(router.owner, hook)[-1].parameters)


def _may_build_elsewhere(router: Router) -> bool:
    """Whether `make_env` may run in processes that are not ours, which report nothing."""
    overrides = [method.__func__ for _, method in versions(router.owner, "make_vec_envs")[:-1]]
    codes = [inspect.unwrap(each).__code__ for each in overrides]
    for code in codes:  # nested functions are appended as it goes
        codes += filter(inspect.iscode, code.co_consts)
    return "make_vec_envs" in router.taken or any("make_env" in code.co_names for code in codes)


def _encoder_shapes_inputs(layout: Layout) -> bool:
    """The `encoder` key also decides which observations are stored as images."""
    usual = dataclasses.replace(layout.encoding, images="uint8")
    other = Layout(layout.observation_space, layout.action_space, usual, layout.masked)
    return other.signature() != layout.signature()


def report_unused(router: Router, unused: list[str], is_new: bool) -> None:
    """Name those that the user has set. In a new run, refuse one that a hook has discarded."""
    config, schema = router.config, router.schema
    named = [key for key in unused if key in router.given]
    # A run's config.yaml lists every key, so one that is at its default was not really chosen.
    if config["config_file"] is not None:
        named = [key for key in named if plain(config[key]) != schema.options[key].default]
    for key in named:
        passed = plain(router.passed.get(key, config[key]))
        if is_new and passed != plain(config[key]) and key not in router.of_experiment:
            raise UserError(
                f"{schema.name_of(key)}={config[key]} would be discarded: a hook of"
                f" {router.owner.__name__} passes {key}={passed!r} to super(). Leave it out, or"
                " make that value the default of a parameter of the hook."
            )
    for hook in ("build_ppo", "build_replay_buffer"):
        if is_overridden(router.owner, hook) and hook not in router.called:
            warn(
                f"{router.owner.__name__}.{hook} and its options have no effect:"
                f" algorithm={config['algorithm']} does not call that hook."
            )
    # These are set to get SB3's behaviour, whatever the spaces are.
    turned_off = {key for key in ("scale_actions", "log_std_init") if not config[key]}
    if named := [key for key in named if key not in {*turned_off, "frame_padding"}]:
        notify(
            f"nothing uses {', '.join(map(schema.name_of, named))}: no effect with these spaces and"
            f" settings, or with the hooks of {router.owner.__name__}."
        )
