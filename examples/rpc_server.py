"""A dm_env_rpc server, whose task is to walk along a corridor to a goal. It needs no briskrl.

Start it, and then train on it from another terminal:

    python examples/rpc_server.py --port 10000
    python trainer.py env=dm_env_rpc://127.0.0.1:10000 env_kwargs.seed_setting=reset.seed
"""

import argparse
import random
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as messages, dm_env_rpc_pb2_grpc as services
from dm_env_rpc.v1.spec_manager import SpecManager
from dm_env_rpc.v1.tensor_spec_utils import set_bounds
from dm_env_rpc.v1.tensor_utils import unpack_tensor

MOST_CLIENTS = 256  # each environment keeps one stream open, and each stream takes a thread
SPECS = messages.ActionObservationSpecs(
    actions={1: messages.TensorSpec(name="move", dtype=messages.INT32)},
    observations={
        1: messages.TensorSpec(name="position", dtype=messages.FLOAT),
        2: messages.TensorSpec(name="goal", dtype=messages.FLOAT),
        3: messages.TensorSpec(name="reward", dtype=messages.FLOAT),
        4: messages.TensorSpec(name="discount", dtype=messages.FLOAT),
    },
)
set_bounds(SPECS.actions[1], -1, 1)
ACTIONS, OBSERVATIONS = SpecManager(SPECS.actions), SpecManager(SPECS.observations)


class Corridor:
    """A step costs 0.05, and reaching the goal earns 1. Time runs out after two lengths."""

    def __init__(self, length: int = 8) -> None:
        if length < 2:
            raise ValueError("length must be 2 or more")
        self.length, self.random = length, random.Random()
        self.is_running = False

    def reset(self, seed: int | None = None) -> None:
        self.is_running = False
        if seed is not None:
            self.random.seed(seed)

    def step(self, request: messages.StepRequest) -> messages.StepResponse:
        if unknown := set(request.requested_observations) - set(OBSERVATIONS.uids()):
            raise ValueError(f"unknown observations: {sorted(unknown)}")
        if self.is_running:
            self.position = min(max(self.position + read_move(request), 0), self.length - 1)
            self.steps += 1
        else:  # the protocol's first step begins an episode, and ignores its actions
            self.position, self.goal = self.random.sample(range(self.length), 2)
            self.steps = 0
        has_arrived = self.position == self.goal
        self.is_running = not has_arrived and self.steps < 2 * self.length
        values = {
            "position": self.position / self.length,
            "goal": self.goal / self.length,
            "reward": 1 if has_arrived else -0.05,
            "discount": 0 if has_arrived else 1,  # 1 at a time limit, which makes it a truncation
        }
        tensors = OBSERVATIONS.pack(values)
        return messages.StepResponse(
            state=messages.RUNNING if self.is_running else messages.TERMINATED,
            observations={uid: tensors[uid] for uid in request.requested_observations},
        )


def read_move(request: messages.StepRequest) -> int:
    if unknown := set(request.actions) - set(ACTIONS.uids()):
        raise ValueError(f"unknown actions: {sorted(unknown)}")
    move = int(ACTIONS.unpack(request.actions).get("move", 0))
    if abs(move) > 1:
        raise ValueError("move must be -1, 0 or 1")
    return move


def read_settings(settings: Mapping[str, messages.Tensor], *known: str) -> dict[str, int]:
    values = {name: unpack_tensor(tensor) for name, tensor in settings.items()}
    for name, value in values.items():
        if name not in known:
            raise ValueError(f"unknown setting: {name}")
        if not isinstance(value, np.integer):
            raise ValueError(f"{name} must be an integer")
    return {name: int(value) for name, value in values.items()}


class Client:
    """One stream. It has a method for each request, under the protocol's name for it."""

    def __init__(self, worlds: dict[str, Corridor]) -> None:
        self.worlds = worlds
        self.joined: Corridor | None = None

    def create_world(self, request: messages.CreateWorldRequest) -> messages.CreateWorldResponse:
        name = uuid.uuid4().hex
        self.worlds[name] = Corridor(**read_settings(request.settings, "length"))
        return messages.CreateWorldResponse(world_name=name)

    def join_world(self, request: messages.JoinWorldRequest) -> messages.JoinWorldResponse:
        read_settings(request.settings)
        if self.joined:
            raise ValueError("a world is joined already")
        self.joined = self._named(request.world_name)
        self.joined.reset()
        return messages.JoinWorldResponse(specs=SPECS)

    def step(self, request: messages.StepRequest) -> messages.StepResponse:
        return self._own().step(request)

    def reset(self, request: messages.ResetRequest) -> messages.ResetResponse:
        self._own().reset(**read_settings(request.settings, "seed"))
        return messages.ResetResponse(specs=SPECS)

    def reset_world(self, request: messages.ResetWorldRequest) -> messages.ResetWorldResponse:
        self._named(request.world_name).reset(**read_settings(request.settings, "seed"))
        return messages.ResetWorldResponse()

    def leave_world(self, request: messages.LeaveWorldRequest) -> messages.LeaveWorldResponse:
        self.joined = None
        return messages.LeaveWorldResponse()

    def destroy_world(self, request: messages.DestroyWorldRequest) -> messages.DestroyWorldResponse:
        if self._named(request.world_name) is self.joined:
            raise ValueError("leave the world first")
        del self.worlds[request.world_name]
        return messages.DestroyWorldResponse()

    def extension(self, request: object) -> None:
        raise ValueError("this server has no extensions")

    def _named(self, name: str) -> Corridor:
        if name not in self.worlds:
            raise ValueError(f"unknown world: {name}")
        return self.worlds[name]

    def _own(self) -> Corridor:
        if self.joined is None:
            raise ValueError("no world is joined")
        return self.joined


class Service(services.EnvironmentServicer):
    def __init__(self) -> None:
        self.worlds: dict[str, Corridor] = {}

    def Process(
        self, requests: Iterator[messages.EnvironmentRequest], context: grpc.ServicerContext
    ) -> Iterator[messages.EnvironmentResponse]:
        client = Client(self.worlds)
        for request in requests:
            kind = request.WhichOneof("payload")
            try:
                answer = {kind: getattr(client, kind)(getattr(request, kind))}
            except (TypeError, ValueError) as error:
                code = grpc.StatusCode.INVALID_ARGUMENT.value[0]
                answer = {"error": {"code": code, "message": str(error)}}
            yield messages.EnvironmentResponse(**answer)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a corridor over dm_env_rpc.")
    parser.add_argument("--host", default="127.0.0.1", help="any other needs --tls")
    parser.add_argument("--port", type=int, default=10000, help="0 picks a free one")
    parser.add_argument(
        "--tls", nargs=3, type=Path, metavar=("CA", "CERT", "KEY"), help="PEM files, for mutual TLS"
    )
    arguments = parser.parse_args()
    if arguments.tls:
        authority, certificate, key = (path.read_bytes() for path in arguments.tls)
        credentials = grpc.ssl_server_credentials(
            [(key, certificate)], authority, require_client_auth=True
        )
    elif arguments.host == "127.0.0.1":
        credentials = grpc.local_server_credentials()
    else:
        parser.error("a --host other than 127.0.0.1 needs --tls")
    server = grpc.server(
        ThreadPoolExecutor(MOST_CLIENTS),
        maximum_concurrent_rpcs=MOST_CLIENTS,
        options=[("grpc.so_reuseport", 0)],  # or a second server would quietly share the port
    )
    services.add_EnvironmentServicer_to_server(Service(), server)
    port = server.add_secure_port(f"{arguments.host}:{arguments.port}", credentials)
    server.start()
    print(f"dm_env_rpc://{arguments.host}:{port}", flush=True)
    try:
        server.wait_for_termination()
    except KeyboardInterrupt:
        server.stop(grace=None)


if __name__ == "__main__":
    main()
