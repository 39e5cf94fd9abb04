"""Print the command that continues a run, or a sweep, which has ended early."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from omegaconf import DictConfig

from briskrl.errors import Interrupted, InterruptedProgram, print_error
from briskrl.settings import hydra_job
from briskrl.settings.joblib_jobs import ending_with_launcher, run_job
from briskrl.settings.overrides import quoted
from briskrl.settings.typed_secrets import TO_FILL_IN, printable

_is_launched = ContextVar("is_launched", default=False)  # and not by a Hydra app of the user's


def mark_saved(error: BaseException, folder: Path) -> None:
    """Let the exception that ends a run tell the command line where the run was saved."""
    vars(error)["saved_in"] = folder


def saved_in(error: BaseException) -> Path | None:
    return vars(error).get("saved_in")


def join(words: list[str]) -> str:
    """Quote a command for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def program() -> str:
    """Return the command that started this program, without its arguments."""
    script = sys.argv[0]
    module = getattr(sys.modules["__main__"], "__spec__", None)
    if module and module.origin == script:
        return join([sys.executable, "-m", module.name.removesuffix(".__main__")])
    return join([sys.executable, script] if script.endswith(".py") else [script])


def with_folder(words: list[str], key: str, folder: Path | str) -> list[str]:
    """Return the arguments, with this one in place of any that names the run's folder."""
    others = [each for each in words if each.lstrip("+").partition("=")[0] != key.lstrip("+")]
    first_flag = next((n for n, each in enumerate(others) if each.startswith("-")), len(others))
    return [*others[:first_flag], f"{key}={folder}", *others[first_flag:]]


def say_how_to_continue(error: BaseException, what: str, words: list[str]) -> None:
    """After a failure it follows the traceback, where it is seen."""
    text = f"To continue the {what}:\n  {program()} {join([*map(printable, words)])}"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        text = f"To continue the {what}, repeat the torchrun command."
    if isinstance(error, Interrupted):
        print_error(text)
    else:
        error.add_note(text)


def is_sweep_command(typed: list[str]) -> bool:
    marks = ("-m", "--multirun", "hydra.mode=MULTIRUN")
    return any(each in marks or each.startswith("sweep=") for each in typed)


def launched_job(main: Callable[[DictConfig], object], cfg: DictConfig, launcher: int) -> object:
    token = _is_launched.set(True)
    try:
        return run_job(main, cfg, launcher)
    finally:
        _is_launched.reset(token)


def _is_never_stored(word: str) -> bool:
    key = word.lstrip("+").partition("=")[0]
    return key.partition(".")[0] == "cluster" or printable(word).endswith(TO_FILL_IN)


@contextmanager
def continuable(typed: list[str]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        folder = saved_in(error)
        if is_sweep_command(typed) and (folder or isinstance(error, Interrupted)):
            say_how_to_continue(error, "sweep", typed)
        elif folder:
            own = [f"config_file={folder / 'config.yaml'}", f"log_dir={folder}"]
            say_how_to_continue(error, "run", [*own, *filter(_is_never_stored, typed)])
        raise


@contextmanager
def as_hydra_job(cfg: object) -> Iterator[None]:
    """Let a job of the user's own Hydra app end as one of `launch` does."""
    try:
        with ending_with_launcher():
            yield
    except BaseException as error:
        if _is_launched.get() or not (job := hydra_job.running_job()):
            raise
        place = cfg._get_full_key(None) if isinstance(cfg, DictConfig) else ""
        key, words = "++" + f"{place}.log_dir".lstrip("."), sys.argv[1:]
        if (folder := saved_in(error)) and not is_sweep_command(words):
            say_how_to_continue(error, "run", with_folder(words, key, quoted(str(folder))))
        elif folder:
            say_how_to_continue(
                error, "sweep", with_folder(words, "hydra.sweep.dir", quoted(job.sweep.dir))
            )
        if isinstance(error, Interrupted):
            raise InterruptedProgram(error.number) from None
        raise
