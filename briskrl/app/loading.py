"""Give an agent a checkpoint's weights, and make sure that it is then the policy that was saved."""

import copy
from pathlib import Path

import torch

from briskrl.agents import Agent
from briskrl.app.code import edited_code
from briskrl.app.hooks import settings_of
from briskrl.app.own_settings import stored_run
from briskrl.app.routing import Router
from briskrl.envs.contract import Identity
from briskrl.errors import Mismatch, notify
from briskrl.networks.normalizers import CLIP, normalizers_of
from briskrl.settings.options import AGENT, START
from briskrl.settings.stored_form import stored
from briskrl.spaces.layout import Layout
from briskrl.state import State
from briskrl.storage.checkpoints import Checkpoint
from briskrl.storage.partial import load_what_fits
from briskrl.storage.probes import find_difference
from briskrl.storage.sb3_inputs import has_stacking_axis, refit
from briskrl.storage.weights import load_agent, load_common_weights, way_to_load


def resume_agent(
    agent: Agent, state: State, router: Router, record: State, has_started: bool = False
) -> bool:
    """Load the run's own checkpoint. `record` is the provenance of the present process.

    Return False if it is not yet the saved policy, though the code is the same: a callback's
    `on_start` may add a layer, or exchange one. Once that has run, call it with `has_started`.
    """
    is_same_code = state["provenance"]["code"] is not None
    is_same_code &= not edited_code(state["provenance"], record)
    may_wait = is_same_code and router.has_callbacks and not has_started
    try:
        load_agent(agent, state)
    except Mismatch:
        if not may_wait or agent.layout.signature() != state["signature"]:
            raise
        load_common_weights(agent, state["agent"])
        return False
    if not (difference := _difference(agent, state)):
        return True
    if may_wait:
        return False
    if not (
        is_same_code or "code" in router.config["resume_ignore"] or _changed_network(state, router)
    ):
        raise _refusal(state, difference, "resume_ignore=[code]")
    notify(f"the policy is not the one that was saved: {difference}.")
    return True


def _for_environment(state: State, layout: Layout, env: Identity, router: Router) -> State:
    """Fit an SB3 model to the environment's observations."""
    config, settings = router.config, state["settings"]
    if settings["normalize_obs"] and "VecNormalize" in env.normalizers:
        raise Mismatch(
            "The environment has a VecNormalize, and the model's statistics would be applied again."
            " Leave it out, or give vec_normalize_path=none."
        )
    if settings["frame_padding"] != "zero" and "VecFrameStack" in env.wrappers:
        raise Mismatch(
            "The model's frames were normalised before they were stacked, and VecFrameStack would"
            " pad raw ones. Give the single environment."
        )
    is_stacked = config["frame_stack"] > 1 and "frame_padding" not in router.given
    if is_stacked and not config["atari_preprocessing"] and has_stacking_axis(state, layout):
        raise Mismatch(
            "The model's frames are not stacked as VecFrameStack does it. If it was trained under"
            " Gymnasium's FrameStackObservation, set frame_padding=first; else frame_padding=zero."
        )
    return refit(state, layout, config["frame_stack"])


def start_agent_from(agent: Agent, state: State, router: Router, env: Identity | None) -> None:
    """Load `load_path`. There is no `env` if the policy is only to be used or exported."""
    if "is_sb3" in state and env and not router.config["load_partial"]:
        state = _for_environment(state, agent.layout, env, router)
    config, log_std = router.config, getattr(agent, "log_std", None)
    fresh_log_std = None if log_std is None else log_std.detach().clone()
    bounds = getattr(agent, "action_bounds", None)
    own_bounds = copy.deepcopy(bounds.state_dict()) if bounds else {}
    changed = _changed_network(state, router)
    if "scale_actions" in changed:
        raise Mismatch("scale_actions is a part of what the saved weights mean. Leave it out.")
    if config["load_partial"]:
        load_what_fits(agent, state, config["frame_stack"])
    else:
        try:
            load_agent(agent, state)
        except Mismatch as error:
            if not changed:
                raise
            names = ", ".join(map(router.schema.name_of, changed))
            raise Mismatch(f"The loaded run has another {names}. {error}") from None
        if difference := _difference(agent, state):
            if not changed:
                raise _refusal(state, difference, "load_partial=true")
            notify(f"with another {', '.join(changed)} this is not the saved policy: {difference}.")

    if bounds and any(not torch.equal(x, bounds.state_dict()[k]) for k, x in own_bounds.items()):
        bounds.load_state_dict(own_bounds)  # or some actions could never be reached
        notify(
            "the bounds of the actions have changed, and the policy is stretched to the new ones."
        )
    # Rewards may now be far smaller. In the old unit, the critic's values would drown them.
    if env and agent.reward_normalizer:
        agent.reward_normalizer.restart()
    if "obs_clip" in router.given:
        for normalizer in normalizers_of(agent).values():
            normalizer.clip.fill_(config["obs_clip"] or CLIP)  # it is among the weights

    is_new = config["log_std_init"] != state["settings"].get("log_std_init", 0)
    if log_std is not None and (config["reset_std"] or is_new):
        with torch.no_grad():
            log_std.copy_(fresh_log_std)
            if config["state_dependent_std"]:
                for parameter in agent.actor[-1].parameters():
                    parameter[-len(log_std) :] = 0
        notify(f"the deviation starts again from log_std_init={config['log_std_init']}.")
    elif log_std is not None and "log_std_init" in router.given:
        notify("the loaded deviation is kept. reset_std=true sets it back to log_std_init.")


def _difference(agent: Agent, state: State) -> str | None:
    return find_difference(agent, state["probes"]) if state["probes"] else None


def _refusal(state: State, difference: str, escape: str) -> Mismatch:
    return Mismatch(
        f"The checkpoint's weights fit, but this code makes another policy of them: {difference}."
        f" {way_to_load(state)} If you are doing so, its code has changed, or the policy depends on"
        f" something that is neither a parameter nor a buffer. To go on anyway, add {escape}."
    )


def _differing(state: State, router: Router) -> dict[str, tuple[object, object]]:
    """Return the loaded run's value and the present one, of each setting that shapes a run."""
    record, schema = state["provenance"], router.schema
    saved = record["defaults"] | stored_run(schema, Checkpoint(Path(), state)).settings
    exempt = {*record["unused"], *schema.keys(START)}
    return {
        key: (saved[key], value)
        for key, value in stored(dict(router.config)).items()
        if key in saved and repr(saved[key]) != repr(value)
        if schema.applies(key) and not (schema.is_free(key) or key in exempt)
    }


def _changed_network(state: State, router: Router) -> list[str]:
    """Return the settings that the user has changed on purpose, and that make another policy."""
    same = {key for key, each in router.schema.options.items() if each.shapes is AGENT}
    keys = router.schema.keys(AGENT) & router.given - same
    return [key for key in _differing(state, router) if key in keys]


def list_differences(state: State, router: Router, env: Identity) -> None:
    """Say in one line how this run differs from the one at `load_path`."""
    record, lines = state["provenance"], []
    of_env = settings_of(router.owner, "make_env").keys() - {"seed", "num_envs"}
    for key, (before, now) in _differing(state, router).items():
        if router.config["mode"] == "train" or key in of_env:
            lines.append(f"{router.schema.name_of(key)}={now} (was {before})")
    if record["trainer"] not in (None, router.owner.__name__):
        lines.append(f"the trainer is {router.owner.__name__} (was {record['trainer']})")
    if record["environment"] and (record["environment"], record["wrappers"]) != (
        env.name,
        [*env.wrappers],
    ):
        before = " under ".join([record["environment"], *record["wrappers"]])
        lines.append(
            f"the environment is {' under '.join([env.name, *env.wrappers])} (was {before})"
        )
    if lines:
        notify(f"unlike the run at {router.config['load_path']}: {', '.join(lines)}.")
