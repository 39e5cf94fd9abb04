"""Time runs with a user's own code on both backends: `python -m benchmarks.own_code [NAME ...]`.

The first programs suit the fused backend, and the rest are written to defeat it. A time is the
least of several whole runs in one process, with tracing and checks, on one thread.
"""

import argparse
import contextlib
import io
import math
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.users import PenalisedTrainer, layer_norm
from briskrl import Callback, Trainer
from briskrl.algorithms.sac import SAC
from briskrl.replay.selection import Arrays

Settings = dict[str, Any]
_QUIET = {"use_wandb": False, "html_report": False, "eval_interval": None}
_QUIET_ON_ONE_CORE = _QUIET | {"num_threads": 1, "num_workers": 0}
_PPO: Settings = {"env": "CartPole-v1", "num_frames": 60_000}
_A2C: Settings = {"env": "CartPole-v1", "num_frames": 40_000, "algorithm": "a2c"}
_DQN: Settings = {"env": "CartPole-v1", "num_frames": 20_000, "algorithm": "dqn"}
_SAC: Settings = {"env": "Pendulum-v1", "num_frames": 5000, "hidden_size": 64}
_SAC |= {"experiment": "sb3_sac", "replay_buffer": {"start": 200}}
_SHORT_SAC = _SAC | {"num_frames": 700}


class Counting(Callback):
    def on_episode(self, run: Any, episode: Any = None) -> None:
        self.frames = run.frames

    def on_update(self, run: Any, metrics: Any = None) -> None:
        self.frames = run.frames


class Watching(Callback):
    """An off-policy learner calls it at every frame."""

    def on_rollout(self, run: Any, rollouts: Any = None) -> None:
        self.frames = run.frames


class Swapping(Callback):
    def on_update(self, run: Any, metrics: Any = None) -> None:
        run.agent.actor[1] = nn.Tanh()


class Branching(nn.Linear):
    def __init__(self) -> None:
        super().__init__(4, 64)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if x.isfinite().all() else x.nan_to_num())


class Clipping(SAC):
    def learn(self, drawn: Arrays) -> None:
        super().learn(drawn)
        for parameter in self.agent.parameters():
            parameter.data = parameter.data.clamp(-10, 10)


class Annealing(SAC):
    def actor_loss(self, agent: Any, batch: Any, settings: Any) -> tuple[Tensor, dict[str, Tensor]]:
        loss, statistics = super().actor_loss(agent, batch, settings)
        size = agent.actor.layers[0].weight.square().sum()
        return loss + math.exp(-self.updates / 1000) * size, statistics


def _with(learner: type[SAC]) -> type[Trainer]:
    class WithLearner(Trainer):
        @classmethod
        def build_learner(cls) -> Any:
            return super().build_learner(learner_class=learner)

    return WithLearner


PROGRAMS: dict[str, Callable[[], tuple[type[Trainer], Settings]]] = {
    "PPO": lambda: (Trainer, _PPO),
    "PPO, encoder": lambda: (Trainer, _PPO | {"encoder": layer_norm}),
    "PPO, loss": lambda: (PenalisedTrainer, _PPO),
    "PPO, callback": lambda: (Trainer, _PPO | {"callbacks": [Watching()]}),
    "A2C": lambda: (Trainer, _A2C),
    "A2C, encoder": lambda: (Trainer, _A2C | {"encoder": layer_norm}),
    "A2C, callback": lambda: (Trainer, _A2C | {"callbacks": [Watching()]}),
    "DQN": lambda: (Trainer, _DQN),
    "DQN, encoder": lambda: (Trainer, _DQN | {"encoder": layer_norm}),
    "DQN, callback": lambda: (Trainer, _DQN | {"callbacks": [Counting()]}),
    "DQN, callback at each frame": lambda: (Trainer, _DQN | {"callbacks": [Watching()]}),
    "SAC": lambda: (Trainer, _SAC),
    "SAC, callback": lambda: (Trainer, _SAC | {"callbacks": [Counting()]}),
    "SAC, callback at each frame": lambda: (Trainer, _SAC | {"callbacks": [Watching()]}),
    "SAC, new memory at each step": lambda: (_with(Clipping), _SAC),
    "the same, for 700 frames": lambda: (_with(Clipping), _SHORT_SAC),
    "SAC, math.exp of a counter": lambda: (_with(Annealing), _SHORT_SAC),
    "A2C, a new module at each update": lambda: (
        Trainer,
        _A2C | {"callbacks": [Swapping()], "num_frames": 15_000},
    ),
    "PPO, a branch": lambda: (Trainer, _PPO | {"encoder": Branching, "num_frames": 10_000}),
}


def seconds(name: str, backend: str, **more: object) -> float:
    trainer, settings = PROGRAMS[name]()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as quiet:
        quiet.enter_context(contextlib.redirect_stdout(io.StringIO()))
        quiet.enter_context(contextlib.redirect_stderr(io.StringIO()))
        started = time.perf_counter()
        trainer.train(**_QUIET_ON_ONE_CORE | settings | more, backend=backend, log_dir=folder)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS), help="; ".join(PROGRAMS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    backends = ("auto", "torch")
    for backend in backends:  # imports
        seconds("PPO", backend, num_frames=1)
    print("| program | default, s | `backend=torch`, s | ratio |\n|---|--:|--:|--:|")
    for name in options.names:
        rounds = [[seconds(name, each) for each in backends] for _ in range(options.repeats)]
        fused, plain = map(min, zip(*rounds, strict=True))
        print(f"| {name} | {fused:.2f} | {plain:.2f} | {plain / fused:.2f} |", flush=True)


if __name__ == "__main__":
    main()
