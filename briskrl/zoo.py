"""Print the RL Zoo's hyperparameters as a config file: `python -m briskrl.zoo FILE ENV`."""

import argparse
import ast
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from briskrl.app.schema import ALGORITHMS, DEFAULTS, OPTIONS, Schema
from briskrl.errors import UserError, did_you_mean, notify
from briskrl.settings.layers import flatten, nest_by_name
from briskrl.settings.presets import read_preset
from briskrl.settings.stored_form import stored
from briskrl.settings.yaml_files import dump_yaml, read_text
from briskrl.storage.zoo_files import as_wrappers, read_zoo_file, saved_arguments

Settings = dict[str, Any]  # flat
# By the Zoo's name for an algorithm, the experiment that has its defaults.
_PRESETS = {name: f"sb3_{name}" for name in ("ppo", "a2c", "dqn", "sac", "td3", "ddpg")}
_PRESETS["ppo_lstm"] = "sb3_recurrent_ppo"
_OTHER_ALGORITHMS = ("ars", "crossq", "qrdqn", "tqc", "trpo", "ppo_mask")
# Keys that only some algorithms take.
_SIGNS = {
    **dict.fromkeys(("n_epochs", "clip_range", "clip_range_vf", "target_kl"), ("ppo", "ppo_lstm")),
    **dict.fromkeys(("gae_lambda", "vf_coef"), ("ppo", "ppo_lstm", "a2c")),
    **dict.fromkeys(("use_rms_prop", "rms_prop_eps"), ("a2c",)),
    **dict.fromkeys(("exploration_fraction", "exploration_final_eps"), ("dqn",)),
    **dict.fromkeys(("policy_delay", "target_policy_noise", "target_noise_clip"), ("td3",)),
    **dict.fromkeys(("noise_type", "noise_std"), ("sac", "td3", "ddpg")),
    **dict.fromkeys(
        ("buffer_size", "learning_starts", "train_freq", "gradient_steps", "tau"),
        ("dqn", "sac", "td3", "ddpg"),
    ),
    **dict.fromkeys(("ent_coef", "use_sde"), ("ppo", "ppo_lstm", "a2c", "sac")),
    "batch_size": ("ppo", "ppo_lstm", "dqn", "sac", "td3", "ddpg"),
    "target_update_interval": ("dqn", "sac"),
}
_NORMALIZER_DEFAULTS = {
    "normalize_obs": {"obs_clip": 10.0, "normalize_epsilon": 1e-8},
    "normalize_reward": {"reward_clip": 10.0, "normalize_epsilon": 1e-8, "advantage_noise": 0},
}
# Here * stands for the algorithm's own section.
_COUNTS = {
    "n_timesteps": "num_frames",
    "n_envs": "num_envs",
    "batch_size": "minibatch_size",
    "n_epochs": "ppo_epoch",
    "frame_stack": "frame_stack",
    "lstm_hidden_size": "recurrent_size",
    "seed": "seed",
    "buffer_size": "replay_buffer_size",
    "learning_starts": "replay_buffer_start",
    "n_sampled_goal": "replay_buffer_hindsight",
    "policy_delay": "td3_policy_delay",
    "n_critics": "*_critics",
}
_NUMBERS = {
    "vf_coef": "value_loss_coef",
    "clip_range_vf": "clip_value",
    "clip_obs": "obs_clip",
    "clip_reward": "reward_clip",
    "tau": "*_tau",
    "exploration_initial_eps": "dqn_epsilon_start",
    "exploration_final_eps": "dqn_epsilon_end",
    "noise_std": "td3_action_noise",
    "target_policy_noise": "td3_target_noise",
    "target_noise_clip": "td3_target_noise_clip",
    **{key: key for key in ("gamma", "gae_lambda", "max_grad_norm", "target_kl", "log_std_init")},
}
_SCHEDULED = {"learning_rate": "learning_rate", "clip_range": "clip_param"}
_AS_THEY_ARE = {
    "normalize_advantage": "normalize_advantage",
    "ortho_init": "orthogonal_init",
    "env_kwargs": "env_kwargs",
    "optimizer_kwargs": "optimizer_kwargs",
    "norm_obs": "normalize_obs",
    "norm_reward": "normalize_reward",
}
_AS_HERE = {"enable_critic_lstm": True, "n_lstm_layers": 1, "shared_lstm": False, "full_std": True}
_AS_HERE |= {"use_expln": False, "use_rms_prop": True, "handle_timeout_termination": True}
_AS_HERE_TOO = {"noise_type": "normal", "goal_selection_strategy": "future"}
_WITHOUT_EFFECT = ("optimize_memory_usage", "model_class", "copy_info_dict", "online_sampling")
_IN_FRAMES = ("train_freq", "gradient_steps", "target_update_interval", "exploration_fraction")
_ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu")
_TF_LIKE = "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike"


class _NotCarried(Exception):
    """Its text says why."""


def convert(entry: Mapping[str, Any], env: str, algorithm: str) -> tuple[Settings, list[str]]:
    """Return our nested settings, and a line for each thing that they do not carry over."""
    preset = read_preset(f"experiment/{_PRESETS[algorithm]}").settings
    settings: Settings = flatten(preset, OPTIONS) | {"env": env}
    applies = Schema(object, ALGORITHMS[settings["algorithm"]]).applies
    is_off_policy, notes = applies("replay_buffer_size"), list[str]()
    waiting = [each for each in entry.items() if not (is_off_policy and each[0] in _IN_FRAMES)]
    has_widths = False
    for key, value in waiting:  # it grows
        try:
            if key == "normalize":
                value = _read_python(value)
                is_on = isinstance(value, dict) or bool(value)
                waiting += (
                    {"norm_obs": is_on, "norm_reward": is_on}
                    | (value if isinstance(value, dict) else {})
                ).items()
            elif key in ("policy_kwargs", "replay_buffer_kwargs"):
                waiting += dict(_read_python(value)).items()
            elif key == "env_wrapper":
                settings["wrappers"] = as_wrappers(value)
                notes += _about_wrappers(str(value))
            else:
                found = _convert_one(key, value, settings["algorithm"], settings)
                if not all(map(applies, found)):
                    raise _NotCarried(f"algorithm={settings['algorithm']} has no such setting")
                settings |= found
                has_widths |= key == "net_arch"
        except (_NotCarried, TypeError, ValueError, SyntaxError, LookupError) as error:
            reason = error if isinstance(error, _NotCarried) else "it cannot be read"
            notes.append(f"{key}: {value} is not carried over: {reason}.")

    if is_off_policy:
        settings |= _convert_cadence(entry, settings, notes)
    elif algorithm != "a2c":  # SB3 takes a smaller rollout as one minibatch
        samples = settings["num_envs"] * settings["rollout_steps"]
        settings["minibatch_size"] = min(settings.get("minibatch_size", 64), samples)
    for normalizer, defaults in _NORMALIZER_DEFAULTS.items():
        if settings.get(normalizer):
            settings = {key: x for key, x in defaults.items() if applies(key)} | settings
    if settings.get("exploration") != "gsde":
        settings.pop("gsde_interval", None)
    if settings.get("encoder") == "nature" and not has_widths:
        settings["hidden_size"] = [256, 256] if algorithm in ("sac", "td3", "ddpg") else []
    if settings.get("clip_value"):
        notes.append(
            "clip_range_vf: the loss here is the larger of the clipped and the plain error."
        )
    return nest_by_name(settings, OPTIONS), notes


def _convert_one(key: str, value: Any, algorithm: str, settings: Settings) -> Settings:
    section = next((each.section for each in ALGORITHMS[algorithm].options()), "")
    if key == "n_steps":
        return {"replay_buffer_n_step" if section else "rollout_steps": int(float(value))}
    if key in _COUNTS:
        return {_COUNTS[key].replace("*", section): int(float(value))}
    if key in _NUMBERS:
        return {_NUMBERS[key].replace("*", section): None if value is None else float(value)}
    if key in _AS_THEY_ARE:
        return {_AS_THEY_ARE[key]: value}
    if key in _SCHEDULED:
        own, is_linear = _SCHEDULED[key], str(value).startswith("lin_")
        schedule = {f"schedule_{own}": "linear"} if is_linear else {}
        return {own: float(str(value).removeprefix("lin_"))} | schedule
    if key == "ent_coef" and algorithm == "sac":  # a number, "auto", or "auto_" and its first value
        first = float(str(value).removeprefix("auto").lstrip("_") or 1)
        return {"sac_temperature": first, "sac_learn_temperature": str(value).startswith("auto")}
    if key == "ent_coef":
        return {"entropy_coef": float(value)}
    if key == "target_entropy":
        return {"sac_target_entropy": None if value == "auto" else float(value)}
    if key == "replay_buffer_class" and str(value).endswith("HerReplayBuffer"):
        return {"replay_buffer_hindsight": settings.get("replay_buffer_hindsight", 4)}
    if key == "rms_prop_eps":
        return {"optimizer_kwargs": {"eps": float(value)}}
    if key == "use_rms_prop" and not value:
        return {"optimizer": "adam"}
    if key in _WITHOUT_EFFECT or (_AS_HERE | _AS_HERE_TOO).get(key, ...) == value:
        return {}
    return _convert_network(key, value, is_off_policy=bool(section))


def _convert_network(key: str, value: Any, is_off_policy: bool) -> Settings:
    if key == "policy" and str(value).startswith(("Mlp", "Cnn", "MultiInput")):
        return {"encoder": {"Mlp": "mlp", "Cnn": "nature"}.get(value[:3], "auto")}
    if key == "use_sde" and not (is_off_policy and value):
        return {"exploration": "gsde"} if value else {}
    if key == "sde_sample_freq":
        return {"gsde_interval": int(value)} if int(value) > 0 else {}
    if key == "squash_output":
        return {"action_distribution": "squashed" if value else "gaussian"}
    if key == "net_arch":
        return _convert_widths(value)
    if key == "activation_fn" and (name := value.rpartition(".")[2].lower()) in _ACTIVATIONS:
        return {"activation": name}
    if key == "optimizer_class" and value.endswith("RMSpropTFLike"):
        return {"optimizer": _TF_LIKE}
    if key == "optimizer_class" and "optim." in value:
        return {"optimizer": value.rpartition(".")[2].lower()}
    if key == "noise_type":
        raise _NotCarried("the noise is Gaussian. exploration=colored correlates it in time")
    raise _NotCarried("briskrl has no such setting")


def _convert_cadence(entry: Mapping[str, Any], settings: Settings, notes: list[str]) -> Settings:
    """SB3 counts in steps of all environments what is here counted in frames, or gradient steps."""
    is_dqn, envs = settings["algorithm"] == "dqn", settings["num_envs"]
    given = entry.get("train_freq", 4 if is_dqn else 1)
    steps, unit = given if isinstance(given, list) else (given, "step")
    updates = int(entry.get("gradient_steps", 1))
    if unit != "step":
        notes.append(f"train_freq: {given} is not carried over: each frame has a gradient step.")
        steps, updates = 1, -1
    frames = int(steps) * envs
    updates = frames if updates < 0 else updates
    found = {"rollout_steps": int(steps), "replay_buffer_updates_per_frame": updates / frames}
    interval = int(float(entry.get("target_update_interval", 10_000 if is_dqn else 1)))
    if not is_dqn:
        if interval != 1:
            notes.append("target_update_interval is not carried over: targets move at each step.")
        return found
    share = float(entry.get("exploration_fraction", 0.1))
    budget = settings.get("num_frames", DEFAULTS["num_frames"])
    return found | {
        # SB3 copies the network while it collects, and so at most once for each rollout.
        "dqn_target_interval": math.ceil(max(interval, frames) * updates / frames),
        "dqn_epsilon_frames": max(1, round(share * budget)),
    }


def _convert_widths(net_arch: Any) -> Settings:
    if isinstance(net_arch, list) and len(net_arch) == 1 and isinstance(net_arch[0], dict):
        net_arch = net_arch[0]
    if not isinstance(net_arch, dict):
        return {"hidden_size": [int(width) for width in net_arch]}
    critic = net_arch.get("vf", net_arch.get("qf", []))
    return {"hidden_size": net_arch.get("pi", []), "critic_hidden_size": critic}


def _about_wrappers(text: str) -> list[str]:
    notes = [
        f"{path} needs rl_zoo3 to be installed." for path in re.findall(r"rl_zoo3[\w.]+", text)
    ]
    if "AtariWrapper" in text:
        notes.append("under AtariWrapper, returns are clipped and an episode is one life.")
    return notes


def _read_python(value: Any) -> Any:
    """Read the Zoo's Python in a string, without running it. A name such as nn.ReLU stays text."""

    def read(node: ast.expr) -> object:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {each.arg: read(each.value) for each in node.keywords}
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return {key and read(key): read(item) for key, item in pairs}
        if isinstance(node, ast.List | ast.Tuple):
            return [read(each) for each in node.elts]
        if isinstance(node, ast.Constant | ast.UnaryOp):
            return ast.literal_eval(node)
        return ast.unparse(node)

    return read(ast.parse(value.strip(), mode="eval").body) if isinstance(value, str) else value


def find_entry(path: Path, env: str | None) -> tuple[Mapping[str, Any], str]:
    """Return it with its environment, from a file of many, or the config.yml of a saved agent."""
    entries = read_zoo_file(path, read_text(path))
    if "policy" in entries or "n_timesteps" in entries:
        return entries, env or saved_arguments(path.parent).get("env") or path.parent.name
    if env is None:
        raise UserError(f"Name one of the entries of {path}: {', '.join(map(str, entries))}.")
    is_atari = env.startswith("ALE/") or "NoFrameskip" in env
    for name in (env, "atari" if is_atari else "default"):
        if isinstance(entries.get(name), dict):
            if name != env:
                notify(f"{path} has no entry {env}, so this is its entry {name}.")
            return entries[name], env
    raise UserError(f"{path} has no entry {env}.{did_you_mean(env, map(str, entries))}")


def _named_in(word: str) -> str | None:
    names = "|".join(sorted((*_PRESETS, *_OTHER_ALGORITHMS), key=len, reverse=True))
    found = re.search(rf"(?<![a-z])({names})(?![a-z])", word.lower().replace("-", "_"))
    return found[1] if found else None


def find_algorithm(path: Path, entry: Mapping[str, Any], given: str | None) -> str:
    """An entry does not name it. Take it from the file's surroundings, and hold it to the keys."""
    fitting = [x for x in _PRESETS if all(x in _SIGNS.get(key, _PRESETS) for key in entry)]
    is_recurrent = "Lstm" in str(entry.get("policy"))
    fitting = [each for each in fitting if (each == "ppo_lstm") == is_recurrent]
    is_saved = path.name == "config.yml"  # in ALGORITHM/ENV_1/ENV
    words = [entry.get("model_class", ""), path.stem]
    if is_saved:
        words += [saved_arguments(path.parent).get("algo", ""), *path.absolute().parts[-2:-5:-1]]
    named = given or next(filter(None, map(_named_in, map(str, words))), None)
    named = "ppo_lstm" if named == "ppo" and is_recurrent else named
    if named in _OTHER_ALGORITHMS:
        raise UserError(f"{path} is for {named}, and briskrl has {', '.join(_PRESETS)}.")
    if named in fitting or (named is None and len(fitting) == 1):
        return named or fitting[0]
    if named:
        foreign = [key for key in entry if named not in _SIGNS.get(key, _PRESETS)] or ["policy"]
        problem = f"{path} seems to be for {named}, which takes no such {', '.join(foreign)}"
    else:
        problem = (
            f"{path} does not name its algorithm, and its keys fit {', '.join(fitting) or 'none'}"
        )
    raise UserError(f"{problem}. Say which it is with --algorithm.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m briskrl.zoo", description=__doc__)
    parser.add_argument("file", type=Path, help="such as hyperparams/ppo.yml, or a config.yml")
    parser.add_argument("env", nargs="?", help="the entry's name, such as CartPole-v1")
    parser.add_argument("--algorithm", choices=list(_PRESETS), help="if the file's name is unclear")
    options = parser.parse_args()
    try:
        entry, env = find_entry(path := options.file.expanduser(), options.env)
        algorithm = find_algorithm(path, entry, options.algorithm)
        if "model_class" in entry:  # her.yml, from before SB3 had replay_buffer_class
            entry = {"replay_buffer_class": "HerReplayBuffer", **entry}
        settings, notes = convert(entry, env, algorithm)
    except UserError as error:
        sys.exit(f"briskrl: {error}")
    for note in (" ".join(each.split()) for each in notes):
        notify(note)
        print(f"# {note}")
    print(dump_yaml(stored(settings)), end="")


if __name__ == "__main__":
    main()
