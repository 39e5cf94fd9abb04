"""One step of a simulator whose batch is made of tensors, as a rollout stores it."""

import copy
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskrl.envs.adapters.gymnasium_vector import VectorEnvs, final_in
from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.device_record import Facts, split_info
from briskrl.spaces.observations import MASK_KEY, PREVIOUS_ACTION
from briskrl.spaces.tensors import TensorLayout, Tensors
from briskrl.spaces.values import ONE_REWARD_EACH

Target = Callable[[str], Tensor]  # from the name of what is stored to this step's row of it
_NEXT, _FINAL, _EXTRA = "next/", "final/", "extra/"


class DeviceStep:
    """See `Stepping`. It reads no value, so it need not wait for a device, and can be recorded.

    Attributes:
        fillers: the steps in which a next-step simulator resets. They ignore the action.
        finals: each step's final observations, if the simulator gives any.
        extras: the values of `step_infos`.
        seconds: what the simulator's own steps have taken.
    """

    def __init__(self, envs: VectorEnvs, rollouts: RolloutStorage) -> None:
        assert envs.device is not None
        self._envs, self._rollouts, self.steps = envs, rollouts, rollouts.steps
        self.layout = TensorLayout(envs.layout, rollouts.device, envs.device)
        self.source, self.seconds = envs.env, 0.0
        self.fillers, self.finals = torch.zeros_like(rollouts.starts), Tensors()
        keys = envs.layout.encoding.step_infos
        self.extras = {key: torch.zeros_like(rollouts.rewards) for key in keys}
        self._stored = {
            **{name: getattr(rollouts, name) for name in ("rewards", "terminated", "truncated")},
            "ended": rollouts.starts[1:],
            "next is filler": self.fillers[1:],
            **{_NEXT + name: field[1:] for name, field in rollouts.observations.items()},
            **{_EXTRA + key: each for key, each in self.extras.items()},
        }

    def stored(self, name: str) -> Tensor:
        if name not in self._stored:
            field = name.removeprefix(_FINAL)
            self.finals[field] = self._stored[name] = torch.zeros_like(self._stored[_NEXT + field])
        return self._stored[name]

    def inputs(self) -> dict[str, np.ndarray]:
        return {"actions": self._rollouts.actions.numpy(), "is filler": self.fillers.numpy()}

    def __call__(self, step: int) -> tuple[Facts, list[Tensor]]:
        """Step the simulator. Return what is known on the host, and the info's tensors."""
        actions = self._rollouts.actions[step]
        decoded, started = self.layout.decode(actions), perf_counter()
        result = self._envs.step_source(decoded)
        self.seconds += perf_counter() - started
        row = _Row(self._envs, self.layout, lambda name: self.stored(name)[step])
        return row.store(result, actions, self.fillers[step])

    def of(
        self, source: Any, inputs: Mapping[str, Tensor], target: Target
    ) -> tuple[Facts, list[Tensor], list[Tensor]]:
        envs, layout = self._envs.around(source), copy.copy(self.layout)
        layout.faults = {}
        result = envs.step_source(layout.decode(inputs["actions"]))
        stored = _Row(envs, layout, target).store(result, inputs["actions"], inputs["is filler"])
        return *stored, list(layout.faults.values())

    def observe_first(self, observations: Any, info: Info) -> Tensors:
        """Return the fields of a reset's result."""
        first = {name: torch.zeros_like(x[0]) for name, x in self._rollouts.observations.items()}
        row = _Row(self._envs, self.layout, lambda name: first[name.removeprefix(_NEXT)])
        row.observe(observations, info, None)
        return first


class _Row(NamedTuple):
    envs: VectorEnvs
    layout: TensorLayout
    target: Target

    def store(self, result: Any, actions: Tensor, is_filler: Tensor) -> tuple[Facts, list[Tensor]]:
        envs, _, target = self
        observations, *outcome, info = result
        rewards, terminated, truncated = (self._one_each(each) for each in outcome)
        on_host, on_device = split_info(envs.checked(info), envs.num_envs, envs.device)

        terminated = target("terminated").copy_(terminated.bool() | is_filler)
        truncated = target("truncated").copy_(truncated.bool() & ~terminated)
        ended = target("ended").copy_(terminated | truncated)
        target("rewards").copy_(rewards)
        given = []
        for key in envs.layout.encoding.step_infos:
            stored = target(_EXTRA + key).zero_()
            values = envs.step_info(info, key, ended, self._one_each, torch.where)
            if values is not None:
                stored.copy_(values.masked_fill(is_filler, 0))
                given.append(key)

        final = final_in(info)
        has_reset = envs.has_reset(final)
        if not has_reset:  # these are the final observations, and the next step is a filler
            final = observations
            target("next is filler").copy_(ended & ~is_filler)
        if final is not None:
            self._keep_final(final, info, truncated)
        now = self.observe(observations, info, None if has_reset else ~ended | is_filler)
        if PREVIOUS_ACTION in now:
            now[PREVIOUS_ACTION].copy_(as_previous_action(actions) * ~ended[:, None])
        sizes = {path: (each.numel(), each.dtype) for path, each in on_device.items()}
        infos = [each.detach().reshape(-1) for each in on_device.values()]
        return Facts(final is not None, given, on_host, sizes), infos

    def _one_each(self, value: object) -> Tensor:
        tensor, count = self.layout.on_device(value), self.envs.num_envs
        if tensor.numel() > count:
            raise UserError(
                f"its rewards or flags have the shape {(*tensor.shape,)}. {ONE_REWARD_EACH}"
            )
        return tensor.reshape(count) if tensor.ndim else tensor.expand(count)

    def _observations(self, prefix: str) -> Tensors:
        return {name: self.target(prefix + name) for name in self.envs.layout.observations.fields}

    def observe(self, observations: Any, info: Info, acts: Tensor | None) -> Tensors:
        fields = self._observations(_NEXT)
        self.layout.write(fields, observations, acts)
        if "mask" in fields:
            self.layout.write_mask(fields["mask"], self.envs.masks_in(observations, info), acts)
        return fields

    def _keep_final(self, final: Any, info: Info, truncated: Tensor) -> None:
        """Rows whose episodes go on may hold anything."""
        fields = self._observations(_FINAL)
        self.layout.write(fields, final, truncated)
        if "mask" in fields:
            holder = final if self.envs.layout.mask_in_observation else info.get("final_info", {})
            mask = holder.get(MASK_KEY, torch.ones_like(fields["mask"]))
            self.layout.write_mask(fields["mask"], mask, torch.zeros_like(truncated))


def as_previous_action(actions: Tensor) -> Tensor:
    """Return the field `previous_action`: the actions, and a 1 to say that there were some."""
    return torch.nn.functional.pad(actions, (0, 1), value=1.0)
