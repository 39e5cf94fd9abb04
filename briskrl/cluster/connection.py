"""From the key `cluster` to a Dask client. Whoever reaches a port without TLS can run code."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from distributed import Client, LocalCluster
from distributed.comm import get_address_host, parse_address

from briskrl.cluster.placement import DaskCluster
from briskrl.credentials import is_loopback
from briskrl.errors import UserError
from briskrl.imports import instantiate, locate

_TLS_HELP = "docs/clusters.md shows how to make certificates."


@contextmanager
def connected(setting: object, timeout: float | None) -> Iterator[DaskCluster]:
    with ExitStack() as stack:
        if isinstance(setting, Client):
            client = setting
            _require_tls(client.scheduler.address)
        else:
            logging.getLogger("distributed").setLevel(logging.WARNING)  # Hydra prints INFO
            place = stack.enter_context(_started(setting)) if isinstance(setting, Mapping) else None
            address = place.scheduler_address if place else _address_of(setting)
            _require_tls(address, is_ours=place is not None)
            try:
                client = stack.enter_context(Client(place or address, set_as_default=False))
            except (OSError, RuntimeError, TypeError) as error:  # the last, for no certificates
                cause = error.__cause__ or error
                hint = f" Check the certificates: {_TLS_HELP}" if address.startswith("tls") else ""
                raise UserError(
                    f"Cannot connect to the scheduler at {address} ({cause}).{hint}"
                ) from None
            if isinstance(place, LocalCluster):
                client.run(os.setsid)  # so that Ctrl-C reaches the trainer alone
        yield stack.enter_context(closing(DaskCluster(client, timeout)))


def _address_of(setting: object) -> str:
    if not isinstance(setting, str | Path):
        raise UserError(
            "cluster must be a scheduler's address or file, a mapping with a _target_, or a Client."
        )
    file = Path(setting).expanduser()
    if not file.is_file():
        if ":" not in str(setting):
            raise UserError(
                f"cluster={setting} is neither a file nor an address such as tls://host:8786."
            )
        return str(setting)
    try:
        return str(json.loads(file.read_bytes())["address"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file} is not the file of a Dask scheduler.") from None


def _require_tls(address: str, is_ours: bool = False) -> None:
    if parse_address(address)[0] == "tls":
        return
    if is_ours:
        raise UserError(f"The cluster has started without TLS, at {address}, and is closed again.")
    if not _is_loopback(address):
        raise UserError(
            f"cluster={address} is not on this machine's loopback, so it needs TLS, as in"
            f" tls://{parse_address(address)[1]}. {_TLS_HELP}"
        )


def _is_loopback(address: str) -> bool:
    try:
        return is_loopback(get_address_host(address))
    except ValueError:
        return False


@contextmanager
def _started(setting: Mapping[str, Any]) -> Iterator[Any]:
    """Start a cluster, with temporary certificates unless it is given others."""
    if "_target_" not in setting:
        raise UserError("As a mapping, cluster needs a _target_, such as distributed.LocalCluster.")
    if not setting.get("security", True) or "tls" not in setting.get("protocol", "tls"):
        raise UserError(
            "A cluster that briskrl starts always uses TLS. Leave out security and protocol."
        )
    defaults: dict[str, object] = {"security": True}
    if locate(setting["_target_"]) is LocalCluster:
        if setting.get("processes") is False:
            raise UserError("A LocalCluster needs processes. Leave out processes=false.")
        defaults |= {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        defaults["silence_logs"] = logging.CRITICAL
    with _without_main():
        cluster = instantiate(defaults | dict(setting))
    with closing(cluster):
        yield cluster


@contextmanager
def _without_main() -> Iterator[None]:
    """Or each of Dask's processes would run the user's script again, and import torch."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
