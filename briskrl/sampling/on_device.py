"""Collect rollouts from a simulator whose batch is made of tensors, without leaving its device."""

import math
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.devices import generator_from, to_device
from briskrl.envs.adapters.gymnasium_vector import NO_FINAL, VectorEnvs, final_in
from briskrl.envs.contract import EnvFailure
from briskrl.envs.scores import score_in
from briskrl.episodes import SUM, Episode, Info, SuccessCriterion
from briskrl.errors import UserError, notify_once
from briskrl.interfaces import Actor, DeviceActor
from briskrl.rollouts import RolloutStorage, numpy_if_cpu
from briskrl.sampling.checks import first_non_finite
from briskrl.sampling.collector import ActionsNotFinite
from briskrl.sampling.device_record import StepInfos, SuccessSoFar, fetch, infos_of
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.seeding import HALF, derive_seed
from briskrl.spaces.noise import Noise, NoiseProcess
from briskrl.spaces.observations import MASK_KEY, PREVIOUS_ACTION
from briskrl.spaces.tensors import TensorLayout, Tensors
from briskrl.spaces.values import ONE_REWARD
from briskrl.state import State


class DeviceSampler:
    """See `Sampler`. It waits for the device once, at the end of a rollout.

    So it reads no value before then: every environment's step is stored alike, and only afterwards
    does the host learn which episodes have ended, and whether all was finite.

    Args:
        stagger_steps: if not 0, the simulator's step counters start spread over this many.
    """

    def __init__(
        self,
        envs: VectorEnvs,
        rollouts: RolloutStorage,
        scheduler: EpisodeScheduler,
        criterion: SuccessCriterion,
        stagger_steps: int = 0,
        noise: Noise | None = None,
    ) -> None:
        assert envs.device is not None
        self.envs, self.rollouts, self._criterion = envs, rollouts, criterion
        self.ended_at: dict[tuple[int, int], Episode] = {}
        self.env_seconds, self.metrics = 0.0, dict[str, float]()
        self._device, self._stagger_steps = envs.device, stagger_steps
        self._layout = TensorLayout(envs.layout, rollouts.device, envs.device)
        seed = derive_seed(scheduler.run_seed, scheduler.rank, "actions")
        self._generator = np.random.default_rng(seed)
        self._noise = noise or envs.layout.actions.noise
        self._noise_process = NoiseProcess(self._noise, self._generator, envs.num_envs)
        # A filler is the step in which a next-step simulator resets. It ignores the action.
        self._fillers = torch.zeros_like(rollouts.starts)
        self._finals: Tensors = {}  # each step's final observations, if the simulator gives any
        keys = envs.layout.encoding.step_infos
        self._extras = {key: torch.zeros_like(rollouts.rewards) for key in keys}
        self._gave_final = np.zeros(rollouts.steps, bool)
        self._steps_done = 0
        rollouts.shuffles_on_device = True

    def start(self) -> None:
        self.restart()

    def restart(self) -> None:
        envs, count = self.envs, self.envs.num_envs
        with envs.blaming("in reset"):
            observations, info = envs.reset_source(HALF + int(self._generator.integers(HALF)))
            self._observe(self._fields(-1), observations, info, None)
        self._present = {name: field.clone() for name, field in self._fields(-1).items()}
        if PREVIOUS_ACTION in self._present:
            self._present[PREVIOUS_ACTION].zero_()
        self.rollouts.starts[-1], self._fillers[-1] = True, False
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._successes = SuccessSoFar(count)
        self._sums = dict[str, np.ndarray]()  # of the keys of `step_infos` that have been given
        self._is_cut_short = np.zeros(count, bool)
        if self._stagger_steps and envs.step_counters is not None:
            head_starts = np.arange(count) * self._stagger_steps // count
            envs.step_counters[:] = to_device(head_starts, self._device)
            self._is_cut_short = head_starts > 0
        envs.reset_watch.restart()

    def _fields(self, step: int) -> Tensors:
        return {name: field[step] for name, field in self.rollouts.observations.items()}

    # On the device

    def collect(self, actor: Actor) -> list[Episode]:
        rollouts = self.rollouts
        for tensor in (rollouts.states, rollouts.starts, self._fillers):
            tensor[0] = tensor[-1]
        for name, field in self._fields(0).items():
            field.copy_(self._present[name])
        infos, self.env_seconds = StepInfos(self.envs.num_envs, self._device), 0.0
        # An actor of the user's own is asked as every sampler asks it.
        stays_on_device = isinstance(actor, DeviceActor) and actor.stays_on_device
        noise = self._draw_noise()
        actor.begin(noise if stays_on_device else noise.cpu().numpy())  # type: ignore[arg-type]
        for step in range(rollouts.steps):
            if isinstance(actor, DeviceActor) and stays_on_device:
                actor.store_actions(step)
            elif actor.act(step) is None:
                self._explain_non_finite(step)
            with self.envs.blaming("in step"):
                self._step(step, infos)
        for name, field in self._fields(-1).items():  # a callback may edit the rollout's
            self._present[name].copy_(field)
        episodes = self._finish(infos)
        self._steps_done += rollouts.steps
        return episodes

    def _draw_noise(self) -> Tensor:
        noise, device, steps = self._noise, self.rollouts.device, self.rollouts.steps
        if noise.held != 1 or noise.beta:
            return to_device(self._noise_process.draw(steps), device)
        shape, generator = (steps, self.envs.num_envs), generator_from(self._generator, device)
        uniforms = torch.rand(*shape, noise.uniforms, generator=generator, device=device)
        normals = torch.randn(*shape, noise.normals, generator=generator, device=device)
        return torch.cat([uniforms, normals], dim=2)

    def _step(self, step: int, infos: StepInfos) -> None:
        rollouts, envs, layout = self.rollouts, self.envs, self._layout
        actions = layout.decode(rollouts.actions[step])
        started = perf_counter()
        observations, *outcome, info = envs.step_source(actions)
        self.env_seconds += perf_counter() - started
        rewards, terminated, truncated = (self._one_each(each) for each in outcome)
        infos.add(envs.checked(info))

        is_filler = self._fillers[step]
        terminated = rollouts.terminated[step].copy_(terminated.bool() | is_filler)
        truncated = rollouts.truncated[step].copy_(truncated.bool() & ~terminated)
        ended = rollouts.starts[step + 1].copy_(terminated | truncated)
        rollouts.rewards[step] = rewards
        for key, stored in self._extras.items():
            stored[step].zero_()
            if (
                values := envs.step_info(info, key, ended, self._one_each, torch.where)
            ) is not None:
                stored[step] = values.masked_fill(is_filler, 0)
                self._sums.setdefault(key, np.zeros(envs.num_envs))

        final, now = final_in(info), self._fields(step + 1)
        has_reset = envs.has_reset(final)
        if not has_reset:  # these are the final observations, and the next step is a filler
            final, self._fillers[step + 1] = observations, ended & ~is_filler
        self._gave_final[step] = final is not None
        if final is not None:
            self._keep_final(step, final, info, truncated)
        self._observe(now, observations, info, None if has_reset else ~ended | is_filler)
        if PREVIOUS_ACTION in now:
            now[PREVIOUS_ACTION].copy_(
                _as_previous_action(rollouts.actions[step]) * ~ended[:, None]
            )

    def _one_each(self, value: object) -> Tensor:
        tensor, count = self._layout.on_device(value), self.envs.num_envs
        if tensor.numel() > count:
            raise UserError(f"its rewards or flags have the shape {(*tensor.shape,)}. {ONE_REWARD}")
        return tensor.reshape(count) if tensor.ndim else tensor.expand(count)

    def _observe(self, fields: Tensors, observations: Any, info: Info, acts: Tensor | None) -> None:
        self._layout.write(fields, observations, acts)
        if "mask" in fields:
            self._layout.write_mask(fields["mask"], self.envs.masks_in(observations, info), acts)

    def _keep_final(self, step: int, final: Any, info: Info, truncated: Tensor) -> None:
        """Rows whose episodes go on may hold anything."""
        if not self._finals:
            fields = self.rollouts.observations.items()
            self._finals = {name: torch.zeros_like(field[1:]) for name, field in fields}
        fields_now = {name: field[step] for name, field in self._finals.items()}
        self._layout.write(fields_now, final, truncated)
        if "mask" in fields_now:
            holder = final if self.envs.layout.mask_in_observation else info.get("final_info", {})
            mask = holder.get(MASK_KEY, torch.ones_like(fields_now["mask"]))
            self._layout.write_mask(fields_now["mask"], mask, torch.zeros_like(truncated))

    # On the host

    def _finish(self, infos: StepInfos) -> list[Episode]:
        rollouts, faults = self.rollouts, self._layout.faults
        flags = rollouts.starts[1:], rollouts.truncated, self._fillers[:-1]
        own = [rollouts.rewards, *flags, self._sum_of_floats(), *faults.values()]
        own += self._extras.values()
        fetched = fetch([*(each.to(self._device) for each in own), *infos.tensors])
        rewards, total = fetched[0], fetched[4]
        ended, truncated, void = (each.astype(bool) for each in fetched[1:4])
        extras = dict(zip(self._extras, fetched[5 + len(faults) :], strict=False))
        for message, applies in zip(faults, fetched[5:], strict=False):
            if applies:
                raise EnvFailure(range(rollouts.num_envs), message)
        if not math.isfinite(total):
            self._explain_non_finite(rollouts.steps)
        if self._gave_final.any():
            self.envs.reset_watch.is_satisfied = True
        rollouts.void[:] = void
        rollouts.extras.update(self._extras)
        self._store_finals(ended & ~void, truncated)

        self.ended_at = {}
        for step, columns in enumerate(infos.on_host(fetched[len(own) :])):
            with self.envs.blaming("in step"):
                self.envs.reset_watch.see(ended[step])
            if self.envs.layout.encoding.success_rule == "any":
                self._successes.apply(columns, ended[step])
            for key, sums in self._sums.items():
                sums += extras[key][step]
                columns[(SUM + key,)] = sums
            self._returns += rewards[step]
            self._lengths += 1
            envs = np.flatnonzero(ended[step] & ~void[step] & ~self._is_cut_short)
            for env, info in zip(envs.tolist(), infos_of(columns, envs), strict=True):
                self.ended_at[step, env] = self._episode(env, info)
            for each in (self._returns, self._lengths, self._is_cut_short, *self._sums.values()):
                each[ended[step]] = 0
        return list(self.ended_at.values())

    def _episode(self, env: int, info: Info) -> Episode:
        total, length = self._returns.item(env), self._lengths.item(env)
        if "episode" in info and (score := score_in(info)):
            total, length = score.or_own(total), score.length
        success = self._criterion(info, total)
        return Episode(seed=None, return_=total, length=length, success=success, info=info)

    def _truncated_finals(self) -> Tensors:
        truncated = self.rollouts.truncated
        return {
            name: field.where(truncated.view(*truncated.shape, *[1] * (field.ndim - 2)), 0)
            for name, field in self._finals.items()
            if field.is_floating_point()
        }

    def _sum_of_floats(self) -> Tensor:
        rollouts = self.rollouts
        tensors = [rollouts.rewards, rollouts.actions, *rollouts.observations.values()]
        tensors += self._truncated_finals().values()
        return torch.stack([each.sum() for each in tensors if each.is_floating_point()]).sum()

    def _explain_non_finite(self, steps: int) -> None:
        """Raise for the earliest such value of these steps, unless only their sum overflows."""
        rollouts, layout = self.rollouts, self.rollouts.layout.observations
        actions = first_non_finite(layout, {"actions": rollouts.actions[:steps]})
        seen = actions.step if actions else steps
        arrays = {name: field[: seen + 1] for name, field in rollouts.observations.items()}
        finals = {name: field[:seen] for name, field in self._truncated_finals().items()}
        fault = first_non_finite(layout, arrays | {"reward": rollouts.rewards[:seen]})
        if fault := fault or first_non_finite(layout, finals):
            failure = EnvFailure([fault.column], fault.cause)
            failure.where = f" (at its step {self._steps_done + fault.step:,})"
            raise failure
        if seen < rollouts.steps:
            raise ActionsNotFinite

    def _store_finals(self, ended: np.ndarray, truncated: np.ndarray) -> None:
        rollouts, rows = self.rollouts, np.flatnonzero(ended)
        if (truncated.any(axis=1) & ~self._gave_final).any():
            notify_once(NO_FINAL)
        chosen = to_device(rows, rollouts.device)
        is_given = to_device(self._gave_final[rows // rollouts.num_envs], rollouts.device)
        lasts = {}
        for name, field in rollouts.observations.items():
            lasts[name] = before = field.flatten(0, 1)[chosen]
            if name == PREVIOUS_ACTION:
                lasts[name] = _as_previous_action(rollouts.actions.flatten(0, 1)[chosen])
            elif self._finals:  # after a termination it need not be valid
                given = self._finals[name].flatten(0, 1)[chosen]
                is_valid = is_given & given.flatten(1).isfinite().all(dim=1)
                lasts[name] = given.where(is_valid.view(-1, *[1] * (given.ndim - 1)), before)
        lasts = {name: numpy_if_cpu(field) for name, field in lasts.items()}
        rollouts.store_last_observations(rows, lasts, truncated.ravel()[rows])

    def redraw_tasks(self) -> None:
        pass

    def actions_of(self, episode: Episode) -> None:
        return None

    def close(self) -> None:
        pass

    def state_dict(self) -> State:
        """A simulator's episodes cannot be brought back, so they are not in it."""
        return {
            "generator": self._generator.bit_generator.state,
            "noise": self._noise_process.state_dict(),
            "has_seen_success": self._criterion.has_seen_key,
            "clock": self._steps_done,
        }

    def load_state_dict(self, state: State) -> None:
        self._generator.bit_generator.state = state["generator"]
        self._noise_process.load_state_dict(state["noise"])
        self._criterion.has_seen_key, self._steps_done = state["has_seen_success"], state["clock"]
        notify_once(
            "a simulator's episodes are not saved, so every environment starts a fresh one."
        )


def _as_previous_action(actions: Tensor) -> Tensor:
    """Return the field `previous_action`: the actions, and a 1 to say that there were some."""
    return torch.nn.functional.pad(actions, (0, 1), value=1.0)
