"""Generative adversarial imitation (Ho and Ermon 2016, arXiv:1606.03476).

A discriminator learns the logit log(p_dataset / p_policy) of a sample. The reward is its softplus,
which is -log(1 - D).

A terminated episode goes on in an absorbing state (Kostrikov et al. 2019, arXiv:1809.02925), or
a reward that is always positive would only ever teach survival. That is one state, so its logit
needs no network: it follows from how often the dataset's episodes and the policy's terminate.
Its reward is then taken off every step's. That changes no policy's rank, and leaves it worth 0,
which is what every learner assumes after a termination.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.nn.utils.parametrizations import spectral_norm

from briskrl.datasets.dataset import Dataset
from briskrl.errors import UserError
from briskrl.learner import split_owed
from briskrl.networks.side_inputs import ActionEncoder
from briskrl.optimizers import make_optimizer
from briskrl.rewards.model import Experience, RewardModel, Tensors
from briskrl.rewards.networks import Inputs, Network
from briskrl.rewards.settings import GAILSettings
from briskrl.spaces.parts import Part

_LONGEST_HORIZON = 1000  # steps in the absorbing state, where gamma is near 1
_LIMIT = 10.0  # on a standardised input
_DEFAULT_SAMPLES, _DEFAULT_BYTES = 20_000, 2**25  # of the buffer, which is in every checkpoint


class Samples(nn.Module):
    """Rows of named tensors. New ones replace the oldest.

    Args:
        is_saved: whether they are in the state dict.
    """

    def __init__(self, tensors: Tensors, count: int, is_saved: bool) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, is_saved)
        self._names, self.capacity = tuple(tensors), len(tensor)
        self.count = count  # of all that have been added

    def __len__(self) -> int:
        return min(self.count, self.capacity)

    def add(self, tensors: Tensors) -> None:
        """If there are more rows than it can hold, keep evenly spaced ones."""
        given = len(tensors[self._names[0]])
        chosen = np.linspace(0, given - 1, min(given, self.capacity)).round().astype(np.int64)
        places = (self.count + np.arange(len(chosen))) % self.capacity
        for name in self._names:
            self.get_buffer(name)[places] = tensors[name][chosen]
        self.count += len(chosen)

    def read(self, rows: Tensor) -> Tensors:
        return {name: self.get_buffer(name).index_select(0, rows) for name in self._names}


class Standardizer(nn.Module):
    """Scales by the dataset's statistics, which never change, so that units do not matter."""

    shift: Tensor
    scale: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        deviation, mean = torch.std_mean(values.double(), dim=0, correction=0)
        self.register_buffer("shift", mean.float())
        self.register_buffer("scale", 1 / deviation.where(deviation > 1e-6 * mean.abs(), 1).float())

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.shift) * self.scale).clamp(-_LIMIT, _LIMIT)


class GAIL(RewardModel):
    """Rewards the steps that its discriminator takes for the dataset's.

    Args:
        parts: of the observation, that the discriminator sees.
    """

    replaces_reward = True
    logit_shift: Tensor
    absorbing_reward: Tensor

    def __init__(
        self, dataset: Dataset, parts: Sequence[Part], gamma: float, settings: GAILSettings
    ) -> None:
        super().__init__()
        self.settings, layout = settings, dataset.layout
        self.ends_at_time_limit = self._is_final = settings.inputs == "final"
        self._inputs = Inputs(layout.observations, parts)
        self.action_encoder = ActionEncoder(layout.actions) if settings.inputs == "action" else None

        examples = self._examples_in(dataset)
        count = len(next(iter(examples.values())))
        self.expert = Samples(examples, count, is_saved=False)
        affordable = _DEFAULT_BYTES * count // sum(each.nbytes for each in examples.values())
        size = settings.buffer_size or max(
            settings.minibatch_size, min(_DEFAULT_SAMPLES, affordable)
        )
        empty = {name: x.new_zeros(size, *x.shape[1:]) for name, x in examples.items()}
        self.recent = Samples(empty, 0, is_saved=True)

        side = "next" if self._is_final else "now"
        self.standardizers = nn.ModuleList(
            Standardizer(examples[f"{side}_vector"][:, part.columns])
            if part.field == "vector" and part.space.dtype not in (np.uint8, np.int8, bool)
            else nn.Identity()
            for part in parts
        )
        shapes = [tuple(x.shape[1:]) for x in self._floats(self.expert.read(torch.arange(1)))]
        self.discriminator = Network(shapes, settings.hidden_size, 1)
        if settings.spectral_norm:
            for layer in list(self.discriminator.modules()):
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    spectral_norm(layer)
        self.optimizer = make_optimizer("adam", self.parameters(), settings.learning_rate, {})

        self._horizon = min(gamma / max(1 - gamma, 1e-9), _LONGEST_HORIZON)
        self._expert_ends = float(dataset.terminated.sum() / max(1, len(dataset.steps)))
        self._steps = self._ends = 0.0  # of the policy, with the older ones fading
        self._owed = 0.0
        self.register_buffer("logit_shift", torch.zeros(()))
        self.register_buffer("absorbing_reward", torch.zeros(()))

    # Samples

    def _sample_of(self, experience: Experience) -> Tensors:
        kind, fields = self.settings.inputs, self._inputs.fields
        sample = {"actions": experience.actions} if kind == "action" else {}
        if kind != "final":
            sample |= {f"now_{name}": experience.observations[name] for name in fields}
        if kind != "action":
            sample |= {f"next_{name}": experience.next_observations[name] for name in fields}
        return sample

    def _examples_in(self, dataset: Dataset) -> Tensors:
        kind, rows = self.settings.inputs, dataset.steps
        if kind == "pairs" and not dataset.has_finals:
            rows = np.setdiff1d(rows, dataset.finals - 1)
        if missing := _missing_from(dataset, kind, len(rows)):
            raise UserError(f"gail.inputs={kind} needs {missing}, and {dataset.name} has none.")

        def at(rows: np.ndarray) -> Tensors:
            return {k: torch.from_numpy(dataset.observations[k][rows]) for k in self._inputs.fields}

        unused = torch.zeros(0)
        if kind == "final":
            return self._sample_of(Experience({}, unused, at(dataset.finals), unused))
        if kind == "pairs":
            return self._sample_of(Experience(at(rows), unused, at(rows + 1), unused))
        assert dataset.actions is not None
        actions = torch.from_numpy(dataset.actions[rows])
        return self._sample_of(Experience(at(rows), actions, {}, unused))

    def _floats(self, sample: Tensors) -> list[Tensor]:
        floats = []
        for side in ("now", "next"):
            if f"{side}_{self._inputs.fields[0]}" in sample:
                raw = self._inputs({name: sample[f"{side}_{name}"] for name in self._inputs.fields})
                floats += [scale(x) for scale, x in zip(self.standardizers, raw, strict=True)]
        if self.action_encoder:
            floats.append(self.action_encoder.encode(sample["actions"]))
        return floats

    # The reward

    def forward(self, experience: Experience) -> Tensor:
        logits = self.discriminator(self._floats(self._sample_of(experience))).squeeze(1)
        rewards = softplus(logits + self.logit_shift)
        if self._is_final:
            return rewards * experience.terminated
        return rewards - self.absorbing_reward

    def _follow_terminations(self, experience: Experience) -> None:
        """Count `_horizon` absorbing steps for each termination, among the real steps."""
        fading = math.exp(-experience.size / self.recent.capacity)
        self._steps = fading * self._steps + experience.size
        self._ends = fading * self._ends + experience.terminated.sum().item()
        # Half a termination keeps the ratio finite, while the policy has reached none.
        ours = self._horizon * max(self._ends, 0.5) / self._steps
        theirs = self._horizon * self._expert_ends
        ratio = (1 + ours) / (1 + theirs)  # of the shares of real steps
        self.logit_shift.fill_(math.log(ratio))
        self.absorbing_reward.fill_(math.log1p(ratio * theirs / max(ours, 1e-30)))

    # Learning

    def update(self, experience: Experience) -> None:
        sample, settings = self._sample_of(experience), self.settings
        if self._is_final:
            sample = {name: each[experience.terminated] for name, each in sample.items()}
        elif settings.absorbing:
            self._follow_terminations(experience)
        self.recent.add(sample)
        if len(self.recent):
            self._owed += experience.size * (settings.updates_per_frame or 1 / 128)
        generator, size, device = self.generator, settings.minibatch_size, self.logit_shift.device
        due, self._owed = split_owed(self._owed)
        for _ in range(due):
            drawn = {
                "expert": generator.integers(len(self.expert), size=size),
                "recent": generator.integers(len(self.recent), size=size),
                "shares": generator.random(size, np.float32),
            }
            self.learn({name: torch.as_tensor(x, device=device) for name, x in drawn.items()})

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        expert = self._floats(self.expert.read(batch["expert"]))
        policy = self._floats(self.recent.read(batch["recent"]))
        both = [torch.cat(pair) for pair in zip(expert, policy, strict=True)]
        expert_logits, policy_logits = self.discriminator(both).squeeze(1).chunk(2)
        loss = softplus(-expert_logits).mean() + softplus(policy_logits).mean()
        statistics = {
            "loss": loss,
            "expert_accuracy": (expert_logits > 0).float().mean(),
            "policy_accuracy": (policy_logits < 0).float().mean(),
        }
        if self.settings.gradient_penalty:
            statistics["penalty"] = self._penalty(expert, policy, batch["shares"])
            loss = loss + self.settings.gradient_penalty * statistics["penalty"]
        return loss, statistics

    def _penalty(self, expert: list[Tensor], policy: list[Tensor], shares: Tensor) -> Tensor:
        """The squared slope between samples (Thanh-Tung et al. 2019, arXiv:1902.03984)."""
        between = [
            (theirs + shares.view(-1, *[1] * (ours.ndim - 1)) * (ours - theirs)).requires_grad_()
            for theirs, ours in zip(expert, policy, strict=True)
        ]
        slopes = torch.autograd.grad(self.discriminator(between).sum(), between, create_graph=True)
        return torch.stack([each.square().sum() for each in slopes]).sum() / len(shares)


def _missing_from(dataset: Dataset, kind: str, steps: int) -> str | None:
    if kind == "final":
        return None if dataset.has_finals else "the observation after each episode's last action"
    if not steps:
        return "steps (examples of outcomes are for gail.inputs=final)"
    if kind == "action" and dataset.actions is None:
        return "actions (gail.inputs=pairs does without)"
    return None
