"""One world on a dm_env_rpc server, as a Gymnasium environment."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium
from dm_env_rpc.v1 import dm_env_rpc_pb2 as messages, tensor_utils
from dm_env_rpc.v1.dm_env_flatten_utils import flatten_dict

from briskrl.envs.adapters.rpc_connection import Address, Credentials, WatchedConnection
from briskrl.envs.adapters.rpc_specs import Specs
from briskrl.errors import UserError

Settings = Mapping[str, object]
_CLOSING_SECONDS = 5.0


class RpcEnv(gymnasium.Env):
    """The keywords are those of `env_kwargs`, which docs/servers.md lists.

    The library's `DmEnvAdaptor` is not used, as it cannot send settings with a reset.
    """

    def __init__(
        self,
        addresses: Sequence[Address],
        /,
        rank: int = 0,
        seed: int | None = None,
        *,
        create_settings: Settings | None = None,
        join_settings: Settings | None = None,
        reset_settings: Settings | None = None,
        seed_setting: str | None = None,
        observations: Sequence[str] | None = None,
        actions: Sequence[str] | None = None,
        timeout: float = 60,
        tls_ca_file: str | None = None,
        tls_cert_file: str | None = None,
        tls_key_file: str | None = None,
        auth_token: str | None = None,
    ) -> None:
        self._settings = {
            "create": _packed(create_settings, "env_kwargs.create_settings"),
            "join": _packed(join_settings, "env_kwargs.join_settings"),
            "reset": _packed(reset_settings, "env_kwargs.reset_settings"),
        }
        self._seeded_request, _, self._seed_name = str(seed_setting or "").partition(".")
        if seed_setting is not None:
            self._check_seed_setting(seed_setting)
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise UserError(f"env_kwargs.timeout must be seconds above 0, not {timeout!r}.")
        credentials = Credentials(tls_ca_file, tls_cert_file, tls_key_file, auth_token)
        for address in addresses:
            credentials.require_for(address)
        self._wanted = observations, actions
        self._world: str | None = None
        self._is_running = False
        self._connection = WatchedConnection(addresses[rank % len(addresses)], credentials, timeout)
        try:
            self._specs = Specs(self._enter(self._next_seed(seed)), *self._wanted)
        except BaseException:
            self.close()
            raise
        self.observation_space = self._specs.observation_space
        self.action_space = self._specs.action_space

    def _check_seed_setting(self, given: str) -> None:
        if self._seeded_request not in self._settings or not self._seed_name:
            raise UserError(
                f"env_kwargs.seed_setting is {given!r}. Write the request (create, join or reset)"
                " and the server's name for the setting, as in reset.seed."
            )
        if self._seed_name in self._settings[self._seeded_request]:
            raise UserError(
                f"env_kwargs.seed_setting would replace `{self._seed_name}` in"
                f" {self._seeded_request}_settings. Leave one of them out."
            )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """`options` are further reset settings."""
        self._is_running, seed = False, self._next_seed(seed)
        if self._seeded_request in ("create", "join"):
            self._leave()
            self._enter(seed)
        settings = self._settings_of("reset", seed) | _packed(options, "The reset's options")
        self._adopt(self._connection.send(messages.ResetRequest(settings=settings)).specs)
        # The first step only begins the episode: its actions are ignored, and it earns no reward.
        response = self._step({})
        if not self._is_running:
            raise RuntimeError(f"{self._connection.server} ended an episode before any action.")
        return self._specs.unpack(response)[0], {}

    def step(self, action: object) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if not self._is_running:  # the server would ignore the action, and begin another episode
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset first.")
        response = self._step(self._specs.pack(action))
        observation, reward, discount = self._specs.unpack(response)
        has_ended = not self._is_running
        is_final = response.state == messages.TERMINATED if discount is None else discount == 0
        return observation, reward, has_ended and is_final, has_ended and not is_final, {}

    def close(self) -> None:
        self._connection.timeout = min(self._connection.timeout, _CLOSING_SECONDS)
        with suppress(ConnectionError, RuntimeError, UserError, ValueError):
            self._leave()
        self._connection.close()

    def _next_seed(self, seed: int | None) -> int:
        """Without a seed, go on from the last one, as Gymnasium's environments do."""
        super().reset(seed=seed)
        return int(self.np_random.integers(2**31) if seed is None else seed)

    def _settings_of(self, request: str, seed: int) -> dict[str, messages.Tensor]:
        if request != self._seeded_request:
            return self._settings[request]
        return self._settings[request] | {self._seed_name: tensor_utils.pack_tensor(seed)}

    def _enter(self, seed: int) -> messages.ActionObservationSpecs:
        create = messages.CreateWorldRequest(settings=self._settings_of("create", seed))
        self._world = self._connection.send(create).world_name
        settings = self._settings_of("join", seed)
        join = messages.JoinWorldRequest(world_name=self._world, settings=settings)
        return self._connection.send(join).specs

    def _leave(self) -> None:
        if self._world is not None:
            world, self._world = self._world, None
            try:
                self._connection.send(messages.LeaveWorldRequest())
            finally:  # a server may refuse to let us leave a world that it did not let us join
                self._connection.send(messages.DestroyWorldRequest(world_name=world))

    def _adopt(self, message: messages.ActionObservationSpecs) -> None:
        """A reset may number the tensors anew, but the network cannot change its shape."""
        if message == self._specs.message:
            return
        specs = Specs(message, *self._wanted)
        before = self.observation_space, self.action_space
        if (after := (specs.observation_space, specs.action_space)) != before:
            raise UserError(
                f"{self._connection.server} changed its specs in a reset, from {before} to {after}."
                " Give settings that change them in create_settings or join_settings."
            )
        self._specs = specs

    def _step(self, actions: Mapping[int, messages.Tensor]) -> messages.StepResponse:
        self._is_running = False
        request = messages.StepRequest(
            actions=actions, requested_observations=self._specs.requested
        )
        response = self._connection.send(request)
        if response.state not in (messages.RUNNING, messages.TERMINATED, messages.INTERRUPTED):
            raise UserError(f"{self._connection.server} did not set the `state` of its step.")
        self._is_running = response.state == messages.RUNNING
        return response


def _packed(settings: Settings | None, source: str) -> dict[str, messages.Tensor]:
    if not isinstance(settings, Mapping | None):
        raise UserError(f"{source} must be a mapping, such as {{level: 3}}.")
    packed = {}
    for name, value in flatten_dict(settings or {}, ".", strict=False).items():
        try:
            packed[name] = tensor_utils.pack_tensor(value)
        except (TypeError, ValueError):
            raise UserError(
                f"{source}: `{name}` must be a number, a boolean, text, or an array of one of them."
            ) from None
    return packed
