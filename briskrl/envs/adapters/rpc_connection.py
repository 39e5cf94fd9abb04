"""A connection to a dm_env_rpc server that is private, and that never waits for ever."""

import re
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from dm_env_rpc.v1.connection import Connection
from dm_env_rpc.v1.error import DmEnvRpcError

from briskrl.credentials import is_loopback
from briskrl.errors import UserError

_ADDRESS = re.compile(r"([\w.-]+|\[[\da-f:.]+\]):(\d{1,5})", re.ASCII | re.IGNORECASE)
_WATCH_SECONDS = 0.25
# The statuses that the same request would get again.
_REFUSALS = {
    grpc.StatusCode[name].value[0]
    for name in ("INVALID_ARGUMENT", "PERMISSION_DENIED", "UNAUTHENTICATED", "UNIMPLEMENTED")
}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host.strip("[]"))


def read_addresses(text: str) -> tuple[Address, ...]:
    addresses = []
    for number, each in enumerate(text.split(","), start=1):
        match = _ADDRESS.fullmatch(each.strip())
        if not match or not 0 < int(match[2]) < 2**16:  # it is not shown: it may hold a password
            raise UserError(
                f"Address {number} in `env` is not host:port. Write env=dm_env_rpc://host:port,"
                " or for several servers env=dm_env_rpc://host:port,host:port."
            )
        addresses.append(Address(match[1].lower(), int(match[2])))
    return tuple(addresses)


@dataclass(frozen=True)
class Credentials:
    """Any of them turns TLS on. No message shows one, as a key may be pasted in for its path."""

    tls_ca_file: str | None = None
    tls_cert_file: str | None = None
    tls_key_file: str | None = None
    auth_token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.tls_cert_file is None) != (self.tls_key_file is None):
            raise UserError("Give both env_kwargs.tls_cert_file and tls_key_file, or neither.")
        token = self.auth_token
        if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
            raise UserError("env_kwargs.auth_token must be ASCII text, with no space or newline.")

    @property
    def are_given(self) -> bool:
        return self != Credentials()

    def require_for(self, address: Address) -> None:
        if not (address.is_loopback or self.are_given):
            raise UserError(
                f"{address} is not a loopback address, so it needs credentials. In env_kwargs, give"
                " tls_ca_file, or tls_cert_file and tls_key_file, or auth_token."
            )

    def read(self, name: str) -> bytes | None:
        if (path := getattr(self, name)) is None:
            return None
        try:
            contents = Path(str(path)).expanduser().read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read the file env_kwargs.{name}: {error.strerror}.") from None
        if b"-----BEGIN " not in contents:
            raise UserError(f"The file env_kwargs.{name} is not in PEM format.")
        return contents


def _open_channel(address: Address, credentials: Credentials) -> grpc.Channel:
    credentials.require_for(address)
    target = f"dns:///{address}"  # or gRPC would read a host named `unix` as a scheme
    options = [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", -1),
        ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit an old back-off
        ("grpc.enable_http_proxy", int(not address.is_loopback)),
    ]
    if credentials.are_given:
        tls = grpc.ssl_channel_credentials(
            root_certificates=credentials.read("tls_ca_file"),
            private_key=credentials.read("tls_key_file"),
            certificate_chain=credentials.read("tls_cert_file"),
        )
        return grpc.secure_channel(target, tls, options)
    if address.host == "localhost":  # these check that the name did lead to this machine
        return grpc.secure_channel(target, grpc.local_channel_credentials(), options)
    return grpc.insecure_channel(target, options)


class WatchedConnection(Connection):
    """The library's connection has no deadline, so a thread closes it if an answer is overdue.

    Attributes:
        timeout: the seconds that the server has for each answer.
    """

    def __init__(self, address: Address, credentials: Credentials, timeout: float) -> None:
        self.server, self.timeout = f"The dm_env_rpc server at {address}", timeout
        self._channel = _open_channel(address, credentials)
        token = credentials.auth_token
        super().__init__(self._channel, [("authorization", f"Bearer {token}")] if token else None)
        self._pending: object = None
        self._is_overdue = False
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="dm_env_rpc watch", daemon=True).start()

    def send(self, request: object) -> Any:
        name = type(request).__name__
        if self._closed.is_set() or self._pending is not None:  # its answer may yet arrive
            raise ConnectionError(f"{self.server} is no longer connected.")
        self._pending = request
        try:
            response = super().send(request)
        except DmEnvRpcError as error:
            self._pending = None
            kind = UserError if error.code in _REFUSALS else RuntimeError
            raise kind(f"{self.server} refused a {name}: {error.message}") from None
        except (grpc.RpcError, StopIteration) as error:
            self.close()
            raise self._explained(error, name) from None
        self._pending = None
        return response

    def _explained(self, error: Any, name: str) -> Exception:
        if self._is_overdue:
            return ConnectionError(
                f"{self.server} did not answer a {name} in {self.timeout} s."
                " If it is only slow, raise env_kwargs.timeout."
            )
        if isinstance(error, StopIteration):
            return ConnectionError(f"{self.server} ended the stream at a {name}.")
        details = error.details() or error.code().name
        if error.code().value[0] in _REFUSALS:
            return UserError(f"{self.server} refused a {name}: {details}")
        if re.search("CERTIFICATE_VERIFY_FAILED|Hostname Verification|Peer name", details):
            return UserError(f"{self.server} has a certificate that is not trusted: {details}")
        return ConnectionError(f"{self.server} is down, or failed in a {name}: {details}")

    def _watch(self) -> None:
        """Count waits, and read no clock, so that time spent suspended is not the server's."""
        seen, waited = None, 0.0
        while not self._closed.wait(_WATCH_SECONDS):
            pending = self._pending
            waited = waited + _WATCH_SECONDS if pending is not None and pending is seen else 0.0
            seen = pending
            if waited >= self.timeout:
                self._is_overdue = True
                self.close()

    def close(self) -> None:
        self._closed.set()
        self._stream.write(None)  # the library's `close` leaves its sending thread waiting
        self._channel.close()
