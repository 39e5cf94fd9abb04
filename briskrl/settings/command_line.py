"""Run a trainer under Hydra, with plain errors and an honest exit status."""

import argparse
import gc
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from briskrl.credentials import hide
from briskrl.errors import Interrupted, UserError, print_error
from briskrl.extras import require
from briskrl.other_names import refuse_other_names
from briskrl.settings.joblib_jobs import waiting_for_jobs
from briskrl.settings.options import Option
from briskrl.settings.overrides import quoted, rewrite_override
from briskrl.settings.presets import CONF, PRIMARY, check_folder, choices_of, spell_choice
from briskrl.settings.resume_command import (
    continuable,
    is_sweep_command,
    launched_job,
    with_folder,
)
from briskrl.settings.search_arguments import SEARCH, as_searched, search_name
from briskrl.settings.typed_secrets import unseen

_FLAGS_WITH_VALUES = ("--config-path", "--config-name", "--config-dir", "-cd", "--package", "--cfg")
_PLUGINS = {
    "joblib": ("hydra_joblib_launcher", "joblib"),
    "slurm": ("hydra_submitit_launcher", "submitit"),
    "submitit_local": ("hydra_submitit_launcher", "submitit"),
}


def launch(
    main: Callable[[DictConfig], object],
    options: Mapping[str, Option],
    added: Mapping[str, inspect.Parameter],
    help_text: Callable[[list[str]], str],
    show: Callable[[DictConfig], object],
) -> None:
    """Compose the config from `sys.argv`, and call `main` with it, once for each job.

    Args:
        show: takes its place for `--cfg job`, since Hydra does not know a method's defaults.
    """
    original = sys.argv[1:]
    typed = [_spell_choices(argument) for argument in original]
    if "--version" in typed:
        print(f"briskrl {version('briskrl')}")
        return
    flags = [each for each in typed if each in ("--cfg", "-c", "job", "--package", "-p")]
    if flags in (["--cfg", "job"], ["-c", "job"]) and not is_sweep_command(typed):
        typed = [each for each in typed if each not in (*flags, "--resolve")]
        main, typed = show, ["hydra.run.dir=.", "hydra.output_subdir=null", *typed]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra lets exceptions through to here
    gc.freeze()  # searching torch's objects for garbage would add most of a second at the exit

    launcher = os.getpid()
    is_search = SEARCH in typed  # which waits for each batch of its jobs by itself
    is_joblib = not is_search and ("sweep=joblib" in typed or "hydra/launcher=joblib" in typed)

    def job(cfg: DictConfig) -> object:
        return launched_job(main, cfg, launcher)

    is_placed = any(each.lstrip("+").startswith(("log_dir=", "hydra.sweep.dir=")) for each in typed)
    whole = list(typed)
    if is_sweep_command(typed) and not is_placed:  # the folder is named here, to name it again
        name = search_name(typed) if is_search else f"{datetime.now():%Y-%m-%d/%H-%M-%S-%f}"
        whole = with_folder(whole, "hydra.sweep.dir", f"multirun/{name}")
    try:
        if "--help" in typed or "-h" in typed:
            print(help_text([each for each in typed if not each.startswith("-")]))
            return
        _offer_own_algorithms(typed)
        sys.argv[1:] = prepare([*map(unseen, whole)], options, added)
        with continuable(whole), waiting_for_jobs() if is_joblib else nullcontext():
            hydra.main(str(CONF), PRIMARY, version_base="1.3")(job)()
    except Interrupted as stop:
        sys.exit(128 + stop.number)
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, HydraException, OmegaConfBaseException) as error:
        message = str(error).partition("Config search path:")[0].strip()
        if isinstance(error, MissingConfigException):  # it lists the choices, one on each line
            message = message.replace(":\n\t", ": ").replace("\n\t", ", ")
        if isinstance(error, HydraException) and not isinstance(error, MissingConfigException):
            message += f"\n{error.__cause__}" if error.__cause__ else ""
        print_error("\n".join([f"briskrl: {hide(message)}", *getattr(error, "__notes__", ())]))
        sys.exit(1)
    finally:
        sys.argv[1:] = original


def _allow_lazy_help() -> None:
    """Python 3.14's argparse takes each help for text, and one of Hydra's is an object."""
    check = getattr(argparse.ArgumentParser, "_check_help", None)
    if check and check.__module__ == "argparse":
        argparse.ArgumentParser._check_help = (  # type: ignore[attr-defined]
            lambda parser, action: isinstance(action.help, str) and check(parser, action)
        )


_allow_lazy_help()  # on import, since a user's own Hydra app needs it too


def _offer_own_algorithms(typed: list[str]) -> None:
    """To Hydra, `algorithm` is a group. So each class that is named becomes one of its choices."""
    values = [each.partition("=")[2] for each in typed if re.match(r"[^=]*\balgorithm=", each)]
    for name in re.findall(r"\w+(?:[.:]\w+)+", " ".join(values)):
        ConfigStore.instance().store(name, {"algorithm": name}, "algorithm", "_global_")


def _spell_choices(argument: str) -> str:
    key, equals, value = argument.partition("=")
    choices = [spell_choice(key.lstrip("+"), each) for each in value.split(",")]
    return f"{key}{equals}{','.join(choices)}"


def prepare(
    typed: list[str], options: Mapping[str, Option], added: Mapping[str, inspect.Parameter]
) -> list[str]:
    """Rewrite the arguments so that Hydra takes what people type, and leaves no stray folder."""
    is_sweep = is_sweep_command(typed)
    for preset, (module, extra) in _PLUGINS.items():
        if f"sweep={preset}" in typed:
            require(f"hydra_plugins.{module}", extra, f"sweep={preset}")
    if SEARCH in typed:
        require("optuna", "optuna", SEARCH)
        typed = list(map(as_searched, typed))
    _refuse_keys_as_flags(typed, options, added)
    flags, overrides, own_groups = [], [], _groups_in_config_dir(typed)
    for before, argument in zip(["", *typed], typed, strict=False):
        is_flag = argument.startswith("-") or (before.startswith("-") and "=" not in argument)
        if is_flag or before in _FLAGS_WITH_VALUES:
            flags.append(argument)
        elif _chooses_own(argument, own_groups):
            overrides.append(f"+{argument.lstrip('+')}")
        else:
            overrides.append(rewrite_override(argument, options, added, is_sweep))
    for place in filter(None, (CONF, _config_dir(typed))):
        check_folder(place, overrides)
    parsed = OverridesParser.create().parse_overrides(overrides)
    fixed = {each.key_or_group: each for each in parsed if not each.is_sweep_override()}
    ours = []
    if is_sweep:  # a job is named by the overrides that vary
        ours.append(
            f"hydra.job.config.override_dirname.exclude_keys=[{','.join(map(quoted, fixed))}]"
        )
    if "log_dir" in fixed and fixed["log_dir"].value() is not None:
        folder = quoted(os.path.expanduser(str(fixed["log_dir"].value())))
        ours += ["hydra.run.dir=.", f"hydra.sweep.dir={folder}", "hydra.sweep.subdir=."]
        ours.append("hydra.output_subdir=null")
    elif "mode" in fixed and fixed["mode"].value() in ("check", "export"):
        ours += ["hydra.run.dir=.", "hydra.output_subdir=null"]
    elif is_sweep:  # Hydra would write by a job's number, into what may be another job's folder
        ours.append("hydra.output_subdir=null")
    return [*ours, *overrides, *flags]


def _refuse_keys_as_flags(
    typed: list[str], options: Mapping[str, Option], added: Mapping[str, inspect.Parameter]
) -> None:
    flags = [each.partition("=")[0] for each in typed if each.startswith("--")]
    refuse_other_names(flags)
    for flag in flags:
        if (key := flag[2:].replace("-", "_")) in options or key in added:
            raise UserError(f"{flag} is a key here. Write {key}=value.")


def _config_dir(typed: list[str]) -> Path | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    folder: Path | None = parser.parse_known_args(typed)[0].config_dir
    return folder


def _groups_in_config_dir(typed: list[str]) -> set[str]:
    """Return those that `--config-dir` adds to briskrl's."""
    if (folder := _config_dir(typed)) is None:
        return set()
    groups = {file.parent.relative_to(folder).as_posix() for file in folder.rglob("*.yaml")}
    return {group for group in groups if not choices_of(group) and not group.startswith("hydra")}


def _chooses_own(argument: str, groups: set[str]) -> bool:
    key, _, value = argument.partition("=")
    return key.lstrip("+") in groups and not value.startswith("{")
