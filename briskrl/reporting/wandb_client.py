"""Start and end runs with wandb's client, whatever becomes of its server or of wandb-core.

wandb-core is the client's background process, which writes a run's files and uploads them.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import wandb
from wandb.sdk import wandb_setup
from wandb.sdk.lib.asyncio_manager import AlreadyJoinedError
from wandb.sdk.lib.wbauth import authenticate_session
from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError

from briskrl.credentials import hide
from briskrl.errors import notify

_START_SECONDS, _FINISH_SECONDS = 15.0, 60.0  # what is not uploaded by then, `wandb sync` sends
CORE_IS_GONE = (ConnectionError, AlreadyJoinedError, HandleAbandonedError, MailboxClosedError)


def choose_mode(configured: str) -> str:
    """Return the mode to start in. Call this first: wandb reads its variables only once."""
    # Or wandb takes our module `agents` for an LLM library, and prints advice about it.
    os.environ.setdefault("WANDB_DISABLE_WEAVE", "true")
    settings = wandb_setup.singleton().settings  # `wandb.setup` would start wandb-core
    asked = os.environ.get("WANDB_MODE") if configured == "auto" else configured
    mode = asked or settings.mode
    try:
        if mode == "online" and not _has_credentials(settings.base_url):
            if asked:
                notify("wandb is not logged in, so this run is recorded offline.")
            mode = "offline"
    except wandb.errors.AuthenticationError as error:  # the key is malformed
        notify(f"{_explain(error)}, so this run is recorded offline.")
        mode = "offline"
    if mode == "offline":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return mode


def _has_credentials(host: str) -> bool:
    """`wandb.login` would wait for the server, and answers no while a run is open."""
    found = authenticate_session(host=host, source="briskrl", prompt=False, update_session=False)
    return found is not None


def open_run() -> wandb.Run | None:
    """Return a run that this process has open already."""
    return wandb.run or wandb_setup.singleton().most_recent_active_run


def start(mode: str, arguments: Mapping[str, Any]) -> wandb.Run:
    """Call `wandb.init`. If the server does not take the run, record it offline."""
    try:
        return _init(mode, arguments)
    except (wandb.Error, TimeoutError) as error:
        if mode != "online":
            raise
        run = _init("offline", arguments)
        notify(f"{_explain(error)}, so this run is recorded offline. {how_to_sync(run)}")
        return run


def _init(mode: str, arguments: Mapping[str, Any]) -> wandb.Run:
    defaults: dict[str, Any] = {
        "silent": True,
        "console": "off",
        "init_timeout": _START_SECONDS,
        "finish_timeout": _FINISH_SECONDS,
    }
    unset = {key: x for key, x in defaults.items() if f"WANDB_{key.upper()}" not in os.environ}
    settings = wandb.Settings(finish_timeout_raises=True, **unset)
    parts = Path(arguments["dir"], "wandb")
    earlier = set(parts.glob("run-*"))
    try:
        with _arguments_without_secrets():
            # Offline too it may resume, or a sync would replace the earlier history.
            return wandb.init(**arguments, mode=cast(Any, mode), resume="allow", settings=settings)
    except BaseException:
        # wandb-core keeps the id of a failed start. `teardown` would end the user's runs too.
        with suppress(Exception):
            wandb_setup.singleton().assert_service().inform_finish(arguments["id"])
        for empty in set(parts.glob("run-*")) - earlier:
            shutil.rmtree(empty, ignore_errors=True)
        raise


@contextmanager
def _arguments_without_secrets() -> Iterator[None]:
    """wandb records the program's arguments as it starts a run."""
    given = list(sys.argv)
    sys.argv[:] = map(hide, given)
    try:
        yield
    finally:
        sys.argv[:] = given


def _explain(error: Exception) -> str:
    if isinstance(error, wandb.errors.AuthenticationError) or "error 401" in str(error):
        return "wandb refused the API key (check WANDB_API_KEY, or run `wandb login --relogin`)"
    return f"wandb's server did not take the run ({' '.join(str(error).split())})"


def how_to_sync(run: wandb.Run) -> str:
    option = "" if run.offline else "--include-online "
    return f"To upload it: wandb sync {option}{shlex.quote(run.settings.sync_dir)}"


def finish(run: wandb.Run, exit_code: int) -> None:
    try:
        run.finish(exit_code)
    except TimeoutError:
        notify(f"wandb's server does not have all of this run. {how_to_sync(run)}")


def forget_core() -> None:
    """Let the next `start` launch a new wandb-core."""
    # It hangs up first and uploads afterwards. A run resumed before that would overwrite rows.
    with suppress(AssertionError, AttributeError, subprocess.TimeoutExpired):
        service: Any = wandb_setup.singleton().assert_service()
        service._proc._process.wait(_FINISH_SECONDS)
    with suppress(*CORE_IS_GONE, SystemExit):  # it exits if wandb-core's status is not 0
        wandb.teardown()
