"""Give a learner its actor and its gradient steps: on the tape, as CUDA graphs or in PyTorch.

The choice depends on the config and the code, and never on timing. The other two backends are
imported only if they are chosen, so that a run in PyTorch need not load LLVM.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from briskrl.agents import Agent
from briskrl.backends.averaging import Averaging
from briskrl.backends.checks import Checks
from briskrl.backends.contract import Backend, BackendInfo, Critic, Loss, LossSettings
from briskrl.backends.gradients import AnyLoss, Owns, parameters_of
from briskrl.backends.modes import Modes
from briskrl.backends.requests import MakeBatch, Request, first_request, requested_batch
from briskrl.backends.torch_actor import TorchActor, TorchCritic, can_defer_critic
from briskrl.backends.torch_step import TorchGradientStep
from briskrl.cores import usable_cores
from briskrl.devices import can_capture_graphs
from briskrl.interfaces import Actor, GradientStep
from briskrl.rollouts import RolloutStorage
from briskrl.spaces.extras import MissingExtra

if TYPE_CHECKING:
    from briskrl.backends.graphs.actor import GraphedActor
    from briskrl.backends.graphs.step import GraphedGradientStep
    from briskrl.backends.tape.helpers import Helpers
    from briskrl.backends.tape.taped import Taped
    from briskrl.backends.tape_actor import TapeActor

Step = GradientStep[Request, Any]


@dataclass(frozen=True)
class BackendOptions:
    """The config keys that decide how a learner is computed, and the run's `Checks`."""

    backend: str = "auto"
    max_grad_norm: float | None = None
    bf16: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    sampler: str = "lockstep"
    num_threads: int | str = 1
    checks: Checks = field(default_factory=Checks)


IN_PYTORCH = BackendOptions("torch")


def _awaits_extras(obstacle: str | None) -> bool:
    """Whether a loss reads an extra that is yet to be set. It is recorded again when that is."""
    return f"raised {MissingExtra.__name__}(" in (obstacle or "")


class Engine:
    """Builds all that one module needs on one backend. Ask for any actor first.

    It looks at the module only then, since a callback's `on_start` may yet change that.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        options: BackendOptions,
        device: torch.device | None = None,
    ) -> None:
        self.module, self._optimizer, self._options = module, optimizer, options
        self.checks = options.checks
        self.device = device or next(iter(parameters_of(module, optimizer)), torch.zeros(0)).device
        self._uses_graphs = options.cuda_graphs and can_capture_graphs(self.device)
        self._tape_actor: TapeActor | None = None
        self._graphed_actor: GraphedActor | None = None
        self._tapes: list[Taped] = []
        self._graphed_steps: list[GraphedGradientStep] = []

    @cached_property
    def obstacle(self) -> str | None:
        """Why nothing of it is on the tape."""
        options, parameters = self._options, parameters_of(self.module, self._optimizer)
        obstacles = {
            "as asked": options.backend == "torch",
            f"the device is {self.device}": self.device.type != "cpu",
            "sampler=alternating": options.sampler == "alternating",
            "bf16=true": options.bf16,
            "compile=true": options.compile,
            "a parameter is not float32": any(each.dtype != torch.float32 for each in parameters),
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    @property
    def uses_tape(self) -> bool:
        return self.obstacle is None

    @cached_property
    def _helpers(self) -> "Helpers":
        """With sampler=async, the workers need the cores."""
        from briskrl.backends.tape.helpers import Helpers

        threads = self._options.num_threads
        if self._options.sampler != "lockstep":
            return Helpers(torch.get_num_threads())
        return Helpers(usable_cores() if isinstance(threads, str) else threads)

    def actor(self, rollouts: RolloutStorage, only_acts: bool = False) -> Actor:
        """Return what acts on a storage that is still empty.

        Args:
            only_acts: whether the learner needs neither probabilities nor values.
        """
        agent, bf16 = cast(Agent, self.module), self._options.bf16
        defers_critic = not agent.state_size if only_acts else can_defer_critic(agent)
        if self._uses_graphs:
            from briskrl.backends.graphs.actor import GraphedActor

            self._graphed_actor = GraphedActor(agent, rollouts, bf16, defers_critic, self.checks)
            return self._graphed_actor
        if self.uses_tape:
            from briskrl.backends.tape_actor import TapeActor

            actor = TapeActor(agent, rollouts, self.checks, defers_critic, only_acts)
            self.obstacle = actor.tape.recording.obstacle
            if self.uses_tape:
                self._tape_actor = actor
                return actor
        return TorchActor(agent, rollouts, bf16, defers_critic)

    def critic(self, rollouts: RolloutStorage) -> Critic:
        agent = cast(Agent, self.module)
        in_pytorch = TorchCritic(agent, rollouts, self._options.bf16, can_defer_critic(agent))
        if self._tape_actor is None:
            return in_pytorch
        from briskrl.backends.tape_critic import TapeCritic

        return TapeCritic(agent, rollouts, self._tape_actor, in_pytorch, self._helpers, self.checks)

    def gradient_step(
        self,
        loss: AnyLoss,
        make_batch: MakeBatch,
        example: Request,
        settings: object,
        *,
        owns: Owns | None = None,
        batch_device: torch.device | None = None,
        name: str = "learning",
    ) -> Step:
        """Build a step on a loss, which takes the module, a batch and the settings.

        Args:
            example: a request on which the step is recorded.
            owns: which parameters it changes, if not all.
            batch_device: where `make_batch` wants its tensors, if that is not the module's device.
            name: for a message.
        """
        options, device = self._options, batch_device or self.device
        parts = self.module, loss, make_batch, self._optimizer, options.max_grad_norm
        if self._uses_graphs:
            from briskrl.backends.graphs.step import GraphedGradientStep

            graphed = GraphedGradientStep(
                *parts, self.checks.history(name), batch_device=device, bf16=options.bf16, owns=owns
            )
            graphed.record_ahead(example, settings)
            if _awaits_extras(graphed.obstacle):
                graphed.obstacle = None
            self._graphed_steps.append(graphed)
            return graphed
        if self.uses_tape:
            from briskrl.backends.tape.step import TapeGradientStep

            step = TapeGradientStep(*parts, self.checks.history(name), self._helpers, owns)
            if example[1]:
                tape = step.record_ahead(example, settings)
                if _awaits_extras(tape.obstacle):
                    tape.obstacle = None  # so that the user is told of any that it meets then
                else:
                    self._tapes.append(tape)
            return step
        return TorchGradientStep(
            *parts,
            self.checks,
            batch_device=device,
            bf16=options.bf16,
            compiled=options.compile,
            owns=owns,
        )

    def on_policy(
        self, rollouts: RolloutStorage, loss: Loss, settings: LossSettings, minibatch_size: float
    ) -> Backend:
        """Return an actor, a critic, and a step on this storage's minibatches."""
        actor, example = self.actor(rollouts), first_request(rollouts, minibatch_size)
        step = self.gradient_step(loss, partial(requested_batch, rollouts), example, settings)
        return Backend(self.info(), actor, self.critic(rollouts), step)

    @cached_property
    def average(self) -> Averaging:
        """Call it with target networks and a share, to move them that far towards the module's."""
        return Averaging(self.module, self.checks, self.uses_tape)

    @cached_property
    def _modes(self) -> Modes:
        return Modes(self.module, self.checks)

    def train(self) -> None:
        """Do what the module's `train` does."""
        if self.uses_tape:
            self._modes.set(True)
        else:
            self.module.train()

    def where_it_learns(self) -> str:
        return ", then ".join(each.where_it_runs() for each in self._tapes) or "in PyTorch"

    def info(self) -> BackendInfo:
        """Say how much of acting and of learning is recorded, and why anything else is not."""
        threads = torch.get_num_threads()
        if self._graphed_actor:
            return BackendInfo("torch", self._describe_graphs(self._graphed_actor), threads)
        if self._tape_actor is None:
            return BackendInfo("torch", str(self.obstacle), threads)
        from briskrl.backends.tape.optimizers import has_kernel

        acting = f"acting {self._tape_actor.tape.where_it_runs()}"
        if obstacle := next((each.obstacle for each in self._tapes if each.obstacle), None):
            return BackendInfo("torch", f"{obstacle}; {acting}", threads)
        learning = ", then ".join(each.describe() for each in self._tapes)
        reason = f"learning on the tape: {learning or 'once its extras exist'}; {acting}"
        if self._optimizer and not has_kernel(self._optimizer):
            reason += f"; {type(self._optimizer).__name__} steps in PyTorch"
        return BackendInfo("fused", reason, max((each.threads for each in self._tapes), default=1))

    def _describe_graphs(self, actor: "GraphedActor") -> str:
        steps = self._graphed_steps
        obstacles: dict[str, str | None] = {"acting": actor.graph.obstacle}
        obstacles["learning"] = next((each.obstacle for each in steps if each.obstacle), None)
        if not all(each.captures_optimizer for each in steps):
            obstacles["the optimiser"] = "it is not the fused Adam or AdamW"
        return "; ".join(
            f"{name} in PyTorch, since {obstacle}" if obstacle else f"{name} as CUDA graphs"
            for name, obstacle in obstacles.items()
        )
