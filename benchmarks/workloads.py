"""The workloads of the speed benchmark. Every trainer is given the same settings."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium as gym
import numpy as np

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Workload:
    env: str
    num_envs: int
    steps: int
    minibatch: int
    epochs: int
    normalized: bool = False
    # Two 64x64 networks; "lstm", with a core of 64 before each; "cnn"; or one of `users.ENCODERS`.
    network: str = "mlp"
    # The contenders of briskrl's: a label, and the settings that it adds.
    ours: dict[str, dict[str, object]] = field(default_factory=lambda: {"briskrl": {}})
    peers: tuple[str, ...] = ("sb3", "sbx")
    peer_vec_envs: tuple[str, ...] = ("dummy",)
    algorithm: str = "ppo"
    width: int = 64
    activation: str = "tanh"
    has_own_loss: bool = False
    cores: int | None = None  # that every contender is confined to

    @property
    def is_tensors(self) -> bool:
        """Whether briskrl has the environment as a batch of tensors, as Rejax has it in JAX."""
        return "rejax" in self.peers

    @property
    def is_off_policy(self) -> bool:
        return self.algorithm in ("dqn", "sac")

    @property
    def title(self) -> str:
        if self.is_off_policy:
            sizes = f"{self.width}x{self.width}, batch {self.minibatch}"
            return f"{self.algorithm.upper()}, {self.env}, {sizes}" + ", one core" * (
                self.cores == 1
            )
        notes = ", normalised" * self.normalized + f", {self.network}" * (self.network != "mlp")
        notes += ", A2C" * (self.algorithm == "a2c") + f", width {self.width}" * (self.width != 64)
        notes += ", ReLU" * (self.activation == "relu") + ", a further loss" * self.has_own_loss
        notes += ", one core" * (self.cores == 1) + ", tensors" * self.is_tensors
        return f"{self.env}, {self.num_envs}x{self.steps}, {self.minibatch}, {self.epochs}{notes}"

    def make(self) -> gym.Env:
        if self.env in ("Slow", "Waiting"):
            return (Slow if self.env == "Slow" else Waiting)(gym.make("CartPole-v1"))
        if self.env == "Grid":
            return Grid()
        if "rltools" in self.peers:  # it takes no other bounds, so every contender gets these
            return gym.wrappers.RescaleAction(gym.make(self.env), np.float32(-1), np.float32(1))
        if self.network != "cnn":
            return gym.make(self.env)
        import ale_py  # noqa: F401 (registers the ids)

        env = gym.wrappers.AtariPreprocessing(gym.make(self.env, frameskip=1))
        return gym.wrappers.FrameStackObservation(env, 4)


class Slow(gym.Wrapper):
    """Computes for a millisecond of its own CPU time in each step."""

    def step(self, action: np.int64) -> tuple:
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        return self.env.step(action)


class Waiting(gym.Wrapper):
    """Waits 1 ms in each step, and one time in twenty 20 ms."""

    def step(self, action: np.int64) -> tuple:
        time.sleep(0.02 if self.np_random.random() < 0.05 else 0.001)
        return self.env.step(action)


class Grid(gym.Env):
    """A cheap 4x10x10 board, on which a point walks to a goal."""

    observation_space = gym.spaces.Box(0, 1, (4, 10, 10))
    action_space = gym.spaces.Discrete(4)
    _MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._row, self._column, *self._goal = self.np_random.integers(10, size=4).tolist()
        self._board, self._steps = np.zeros((4, 10, 10), np.float32), 0
        self._board[1, *self._goal] = 1
        return self._observe(), {}

    def _observe(self) -> np.ndarray:
        board = self._board.copy()
        board[0, self._row, self._column] = self._board[2, self._row, self._column] = 1
        return board

    def step(self, action: np.int64) -> tuple:
        down, right = self._MOVES[action]
        self._row, self._column = (self._row + down) % 10, (self._column + right) % 10
        self._steps += 1
        has_arrived = [self._row, self._column] == self._goal
        return self._observe(), float(has_arrived), has_arrived, self._steps >= 100, {}


_SCHEDULES = dict.fromkeys(("learning_rate", "clip_param", "entropy_coef"), "linear")
_SCHEDULED: dict[str, dict[str, object]] = {
    "briskrl": {"entropy_coef": 0.01},
    "briskrl, schedules": {"entropy_coef": 0.01, "schedule": _SCHEDULES, "num_frames": 10**9},
}
_ASYNC: dict[str, dict[str, object]] = {
    "briskrl": {},
    "briskrl, async": {"sampler": "async", "num_workers": 1},
}
_BACKENDS: dict[str, dict[str, object]] = {"briskrl": {}, "briskrl, torch": {"backend": "torch"}}
_WORKERS: dict[str, dict[str, object]] = {
    "briskrl": {},
    "briskrl, workers": {"num_workers": "auto"},
}
# Starts near CartPole's own, so that the work per frame stays the same.
_STARTS = [{"options": {"low": -reach, "high": reach}} for reach in (0.04, 0.05, 0.06)]
_CURRICULUM: dict[str, object] = {
    "curriculum": {"kind": "adaptive", "tasks": _STARTS},
    "failure_buffer": {"size": 1000, "target": 0.5},
    "success_return": 100,
}
_IN_BURSTS: dict[str, dict[str, object]] = {
    "briskrl": {},
    "briskrl, rollout_steps=50": {"rollout_steps": 50},
}
_BOTH = ("dummy", "subproc")
WORKLOADS = {
    "small": Workload("CartPole-v1", 1, 2048, 64, 10, ours=_BACKENDS),
    "encoder": Workload("CartPole-v1", 1, 2048, 64, 10, network="LayerNorm", peers=("sb3",)),
    "loss": Workload("CartPole-v1", 1, 2048, 64, 10, has_own_loss=True, peers=("sb3",)),
    "conv": Workload("Grid", 16, 128, 256, 4, network="Conv", peers=("sb3",)),
    "pendulum": Workload(
        *("Pendulum-v1", 1, 2048, 64, 10), activation="relu", cores=1, peers=("sb3", "rltools")
    ),
    "schedules": Workload("CartPole-v1", 4, 128, 128, 4, ours=_SCHEDULED, peers=("sb3",)),
    "medium": Workload(
        "CartPole-v1",
        4,
        128,
        128,
        4,
        ours=_WORKERS | {"briskrl, curriculum and buffer": _CURRICULUM},
    ),
    "wide": Workload("CartPole-v1", 64, 32, 512, 4, ours=_WORKERS),
    "tensor-small": Workload("CartPole-v1", 1, 2048, 64, 10, peers=("rejax",)),
    "tensor-medium": Workload("CartPole-v1", 4, 128, 128, 4, peers=("rejax",)),
    "tensor-wide": Workload("CartPole-v1", 64, 32, 512, 4, peers=("rejax",)),
    "mujoco": Workload("HalfCheetah-v5", 1, 2048, 64, 10, normalized=True, ours=_ASYNC),
    "workers": Workload(
        "HalfCheetah-v5", 16, 128, 256, 4, True, ours=_WORKERS, peers=("sb3",), peer_vec_envs=_BOTH
    ),
    "recurrent": Workload("CartPole-v1", 8, 128, 256, 4, network="lstm", peers=("sb3",)),
    "slow": Workload("Slow", 8, 128, 256, 4, ours=_WORKERS, peers=("sb3",), peer_vec_envs=_BOTH),
    "a2c": Workload("CartPole-v1", 1, 5, 5, 1, algorithm="a2c", peers=("sb3",)),
    "waiting": Workload(
        *("Waiting", 16, 128, 256, 4),
        ours={
            "briskrl, lockstep": {"num_workers": 16},
            "briskrl, async": {"num_workers": 16, "sampler": "async"},
        },
        peers=("sb3",),
        peer_vec_envs=("subproc",),
    ),
    "256": Workload("CartPole-v1", 8, 256, 64, 4, width=256, ours=_BACKENDS, peers=("sb3",)),
    "512": Workload("CartPole-v1", 32, 256, 2048, 4, width=512, ours=_BACKENDS, peers=("sb3",)),
    "dqn": Workload("CartPole-v1", 1, 4, 32, 1, algorithm="dqn", ours=_IN_BURSTS, peers=("sb3",)),
    "sac": Workload(
        *("Pendulum-v1", 1, 1, 100, 1),
        algorithm="sac",
        cores=1,
        ours=_IN_BURSTS,
        peers=("sb3", "sbx", "rltools"),
    ),
    "sac-mujoco": Workload(
        *("HalfCheetah-v5", 1, 1, 256, 1),
        algorithm="sac",
        width=256,
        ours={"briskrl": {}, "briskrl, 1 thread": {"num_threads": 1}},
    ),
    "pong": Workload(
        "ALE/Pong-v5",
        *(8, 128, 256, 4),
        network="cnn",
        ours={"briskrl": {"num_workers": "auto"}},
        peers=("sb3",),
        peer_vec_envs=_BOTH,
    ),
}
