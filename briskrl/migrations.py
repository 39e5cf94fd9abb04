"""Bring what earlier releases stored into today's format, as it is read. Its behaviour stays.

Format 1 was written by the releases b92ae86 and 46944b9. Of those, only b92ae86 had no provenance.
"""

from collections.abc import Collection, Mapping
from typing import Any

from briskrl.credentials import escape
from briskrl.state import State

FORMAT = 2

# By format: the value that a key has if stored settings lack it, where that is not the next
# format's default. A changed default, and a new key that alters runs, each need an entry.
FORMER_DEFAULTS: dict[int, dict[str, object]] = {
    1: {
        "text_length": 0,
        "scale_actions": False,
        "obs_clip": 10.0,
        "reward_clip": 10.0,
        "normalize_epsilon": 1e-8,
        "critic_groups": [],
        "advantage_noise": 0.0,
        "dataset_check": False,
        "ignore_keys": "unsupported",
        "env_conventions": False,
        "replay_buffer_check_goals": False,
        "multi_agent_one_hot_seats": None,
        "eval_interval": 50_000,
        "log_interval": 10_000,
    },
    2: {"failure_buffer_temperature": 0.1},
}
# The keys of b92ae86. Any other that it stored was a trainer's own option.
_FIRST_KEYS = """
    mode config_file algorithm seed num_frames env env_kwargs eval_env_kwargs wrappers
    max_episode_steps frame_stack atari_preprocessing use_action_masks critic_only_keys
    seed_episodes stagger_steps success_return curriculum_kind curriculum_tasks
    curriculum_window curriculum_threshold curriculum_rehearsal curriculum_floor
    failure_buffer_size failure_buffer_priority failure_buffer_target failure_buffer_share
    failure_buffer_temperature failure_buffer_staleness failure_buffer_load_path num_envs
    num_workers vec_env pin_workers env_timeout worker_restarts encoder hidden_size num_layers
    critic_hidden_size shared_layers activation recurrent recurrent_size normalize_obs
    normalize_reward log_std_init rollout_steps ppo_epoch minibatch_size num_minibatches
    learning_rate critic_learning_rate clip_param clip_value entropy_coef value_loss_coef
    normalize_advantage max_grad_norm gamma gae_lambda target_kl vtrace_rho vtrace_c optimizer
    optimizer_kwargs schedule_learning_rate schedule_entropy_coef schedule_clip_param
    schedule_kl_target backend sampler actors_inference actors_min_batch actors_max_batch
    actors_timeout actors_queue actors_max_lag device num_threads cuda_deterministic bf16
    compile cuda_graphs eval_interval eval_episodes eval_seeds eval_steps eval_deterministic
    eval_suites best_metric stop_at render render_eval render_episodes render_interval log_dir
    load_path vec_normalize_path resume_ignore log_interval save_interval save_minutes
    keep_checkpoints callbacks html_report tensorboard use_wandb name group wandb_project
    wandb_entity wandb_tags wandb_mode wandb_save_best
"""
FIRST_KEYS = frozenset(_FIRST_KEYS.split())
OWN = "own_"  # before the name of a trainer's option that has since become a key of briskrl's
# A config.yaml of b92ae86 lists these, its own defaults, though nobody chose them.
FIRST_DEFAULTS: dict[str, object] = {"log_std_init": 0.0, "schedule_learning_rate": "constant"}
FIRST_DEFAULTS |= {"failure_buffer_temperature": 0.1}
# What `experiment=atari` has come to set since b92ae86.
_LATER_IN_ATARI = {"atari_protocol", "env_kwargs", "normalize_reward"}
_LATER_IN_ATARI |= {"clip_value", "value_loss_coef"}


def former_defaults(version: int) -> dict[str, object]:
    later = [FORMER_DEFAULTS[each] for each in range(FORMAT, version - 1, -1)]
    return {key: value for table in later for key, value in table.items()}


def later_in_presets(
    record: State, saved: Mapping[str, object], now: Mapping[str, object]
) -> set[str]:
    """Return the keys that the run's own command has come to give, through a changed preset."""
    if record["trainer"] is None and now.get("atari_protocol"):
        return _LATER_IN_ATARI
    if (saved.get("env"), saved.get("exploration")) == ("MountainCarContinuous-v0", "gsde"):
        return {"exploration", "noise_beta"}
    return set()


def migrate_settings(settings: Mapping[str, Any], record: State) -> tuple[State, State]:
    """Return a run's settings and provenance. A key that is still absent is at today's default."""
    version = record.get("format", 1)
    if version == 1:
        record = _provenance_from_1(record, settings)
    return former_defaults(version) | dict(settings), unknown_provenance() | record


def set_own_options_apart(
    settings: State, record: State, taken: Collection[str], in_signatures: Mapping[str, object]
) -> State:
    """Rename the options that a hook had claimed, as it could until 46944b9. Their keys were off.

    Args:
        taken: the names of today's keys and sections.
        in_signatures: the defaults that the reading trainer's hooks have for those names.
    """
    claimed = set(taken).intersection(record["own_options"])
    values = record["defaults"] | settings
    if record["trainer"] is None:  # b92ae86 stored only the options that were given
        claimed |= in_signatures.keys() - FIRST_KEYS
        values = {**in_signatures, **{k: settings[k] for k in record["own_options"]}}
    own = {OWN + key: values[key] for key in claimed & values.keys()}
    off = {key: x for key, x in former_defaults(1).items() if key in claimed}
    return {key: x for key, x in settings.items() if key not in claimed} | off | own


def unknown_provenance() -> State:
    """Return the record of a run that has none."""
    return {
        "format": FORMAT,
        "trainer": None,
        "hooks": [],
        "parts": {},
        "environment": None,
        "wrappers": [],
        "code": None,
        "versions": {},
        "git": None,
        "own_options": [],
        "of_algorithm": [],
        "passed": {},
        "defaults": {},
        "tuples": [],
        "unused": [],
        "earlier": [],
    }


def _provenance_from_1(record: State, settings: Mapping[str, Any]) -> State:
    if not record:
        # To b92ae86 a later name could only be a trainer's option. Any later release lists all.
        is_first = not {"text_length", "advantage_noise"} <= settings.keys()
        own_options = sorted(settings.keys() - FIRST_KEYS) if is_first else []
        return {"own_options": own_options, "wrappers": _wrappers_in(settings)}
    # Digests of bytecode tell runs of format 1 apart, but cannot be compared with today's.
    bytecode = record["code"] | record.get("part_code", {})
    bytecode.pop("ppo.py and agents.py", None)
    if "optimizer" not in record["code"]:  # torch's own
        bytecode.pop("optimizer", None)
    kept = {key: value for key, value in record.items() if key != "part_code"}
    earlier = [each | {"code": None, "changed": None} for each in record.get("earlier", [])]
    return kept | {"code": None, "bytecode": bytecode, "earlier": earlier}


def _wrappers_in(settings: Mapping[str, Any]) -> list[str]:
    listed = settings.get("wrappers") or []
    names = [str(each.get("_target_") if isinstance(each, dict) else each) for each in listed]
    if settings.get("atari_preprocessing"):
        names.insert(0, "AtariPreprocessing")
    if settings.get("frame_stack", 1) > 1:
        names.append("FrameStackObservation")
    return names


def migrate_checkpoint(state: State) -> State:
    """Return an unpacked checkpoint in today's format. One that has it already is not changed."""
    if state.get("format") == 1:
        state = _checkpoint_from_1(state)
    settings, record = migrate_settings(state["settings"], state.get("provenance", {}))
    ranks = [x | {"settings": settings | x["settings"]} for x in state.get("ranks", ())]
    return state | {"format": FORMAT, "settings": settings, "provenance": record, "ranks": ranks}


def _checkpoint_from_1(state: State) -> State:
    state = {"provenance": {}, "probes": None, **_rank_from_1(state)}
    if "policies" in state:
        own = state["policies"].items()
        state["policies"] = {k: x | {"layout": _layout_from_1(x["layout"])} for k, x in own}
    if "optimizer" in state:
        state["optimizer"] = state["optimizer"] | {"members": None}
    return state | {
        "layout": _layout_from_1(state["layout"]),
        "ranks": [_rank_from_1(each) for each in state["ranks"]],
        "older": {},  # which numbered checkpoints the run wrote is not known, so all are kept
        "opponents": {},
    }


def _layout_from_1(layout: State) -> State:
    later: State = {"ignored": "unsupported", "bounds_only_clip": False}
    later |= {"capacities": {}, "choose_from": None}
    return {"text_length": 0, "previous_action": False} | layout | later


def _rank_from_1(state: State) -> State:
    """Migrate the entries that each rank has of its own."""
    # Its settings were resolved text, and today's may hold interpolations.
    state = state | {"settings": escape(state["settings"]), "attributes": {}, "pending": None}
    state["best_excess"] = 0.0
    state["has_reached_goal"] = state["stopped"]  # any stop finished a run
    if "schedules" in state:
        later = {"ramp": None, "updates": 0, "rate_is_constant": False}
        state["schedules"] = later | state["schedules"] | {"spans_extension": False}
    if "learners" in state:
        optimizers = {k: x | {"members": None} for k, x in state["learners"]["optimizers"].items()}
        state["learners"] = state["learners"] | {"optimizers": optimizers}
    if "curriculum" in state:
        state["curriculum"] = state["curriculum"] | {"interpolated": []}
    if "clock" in (sampler := state.get("sampler", {})):
        state["sampler"] = {"noise": {"seed": 0, "left": 0}, "clocks": sampler["clock"]} | sampler
    if "reward_model" in state:
        model = state["reward_model"] = dict(state["reward_model"])
        model["optimizers"] = {k: x | {"members": None} for k, x in model["optimizers"].items()}
        kinds = {"optimizers": "state", "stateful": "state", "generators": "numpy.Generator"}
        state["attributes"] = {
            ("reward_model", *path): (kind, value)
            for key, kind in (kinds | {"attributes": "data"}).items()
            for path, value in model.pop(key).items()
        }
    return state
