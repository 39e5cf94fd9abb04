"""Collect rollouts from a simulator whose batch is made of tensors, without leaving its device."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.checks import Checks, History
from briskrl.backends.stock_tape import TapedActor
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.simulator.saving import Changes
from briskrl.devices import generator_from, to_device
from briskrl.envs.adapters.gymnasium_vector import NO_FINAL, VectorEnvs
from briskrl.envs.contract import EnvFailure
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.errors import notify_once
from briskrl.interfaces import Actor, DeviceActor
from briskrl.rollouts import Array, RolloutStorage, numpy_if_cpu
from briskrl.sampling.checks import first_non_finite
from briskrl.sampling.collector import ActionsNotFinite
from briskrl.sampling.device_episodes import DeviceEpisodes
from briskrl.sampling.device_record import StepRecords, fetch
from briskrl.sampling.device_step import DeviceStep, as_previous_action
from briskrl.seeding import HALF
from briskrl.spaces.noise import Noise, NoiseProcess
from briskrl.spaces.observations import PREVIOUS_ACTION
from briskrl.spaces.values import as_array
from briskrl.state import State

if TYPE_CHECKING:
    from briskrl.backends.tape_simulator import SimulatorPlayer

# Going to the tape and back costs more than a step in PyTorch. So a rollout stays in PyTorch once
# the tape has declined these steps, and this share of its others.
_DECLINED_STEPS, _DECLINED_SHARE = 2, 0.2
_CHECK_PERIOD = 50_000  # frames. A check costs as much as playing some hundreds


class DeviceSampler:
    """See `Sampler`. It waits for the device once, at the end of a rollout.

    So it reads no value before then: every environment's step is stored alike, and only afterwards
    does the host learn which episodes have ended, and whether all was finite. On the CPU, it plays
    the simulator on the tape if it can.

    Args:
        seed: of the actions' noise, and of the simulator's seeds.
        stagger_steps: if not 0, the simulator's step counters start spread over this many.
    """

    def __init__(
        self,
        envs: VectorEnvs,
        rollouts: RolloutStorage,
        seed: int,
        criterion: SuccessCriterion,
        stagger_steps: int = 0,
        noise: Noise | None = None,
    ) -> None:
        assert envs.device is not None
        self.envs, self.rollouts, self._criterion = envs, rollouts, criterion
        self.ended_at: dict[tuple[int, int], Episode] = {}
        self.env_seconds, self.metrics = 0.0, dict[str, float]()
        self._device, self._stagger_steps = envs.device, stagger_steps
        self._step = DeviceStep(envs, rollouts)
        self._generator = np.random.default_rng(seed)
        self._noise = noise or envs.layout.actions.noise
        self._noise_process = NoiseProcess(self._noise, self._generator, envs.num_envs)
        self._steps_done = 0
        # Its own checks, since the simulator's code gives the other steps no need for any.
        self._history = History("the environment", Checks(is_on=True, period=_CHECK_PERIOD))
        self._actor: Actor | None = None
        self._player: SimulatorPlayer | None = None
        self._changes: Changes | None = None
        self._saved: State | None = None
        self._was_brought_back = False
        rollouts.shuffles_on_device = rollouts.device.type != "cpu"

    def start(self) -> None:
        if not self.take_up():
            self.restart()
            if self._steps_done:
                notify_once(
                    "the simulator's episodes were not saved, or it has changed since, so every"
                    " environment starts a fresh one."
                )

    def take_up(self) -> bool:
        """Begin to follow the simulator. Return whether any state that was loaded is back in it."""
        with suppress(Obstacle):
            self._changes = Changes(self.envs.env) if self._device.type == "cpu" else None
        saved, self._saved = self._saved, None
        self._was_brought_back = bool(saved and self._bring_back(saved))
        return self._was_brought_back

    def restart(self) -> None:
        self.reset(HALF + int(self._generator.integers(HALF)), self._criterion)

    def reset(self, seed: int, criterion: SuccessCriterion) -> None:
        envs, count = self.envs, self.envs.num_envs
        with envs.blaming("in reset"):
            self._present = self._step.observe_first(*envs.reset_source(seed))
        self._seed, self._first_actions = seed, cast(Tensor | None, None)
        self.rollouts.starts[-1], self._step.fillers[-1] = True, False
        keeps_success = envs.layout.encoding.success_rule == "any"
        self._episodes = DeviceEpisodes(count, criterion, keeps_success)
        if self._stagger_steps and envs.step_counters is not None:
            head_starts = np.arange(count) * self._stagger_steps // count
            envs.step_counters[:] = to_device(head_starts, self._device)
            self._episodes.is_cut_short = head_starts > 0
        envs.reset_watch.restart()
        self._note_what_a_resume_repeats()

    # On the device

    def collect(
        self, actor: Actor, is_enough: Callable[[int], bool] | None = None
    ) -> list[Episode]:
        """Fill the rollout; or only the steps before the first for which it `is_enough`."""
        rollouts, records = self.rollouts, StepRecords(self._device)
        if actor is not self._actor:
            self._meet(actor)
        for rows in map(numpy_if_cpu, (rollouts.states, rollouts.starts, self._step.fillers)):
            rows[0] = rows[-1]
        for name, field in rollouts.observations.items():
            field[0] = self._present[name]
        noise, self._step.seconds = self._draw_noise(), 0.0
        actor.begin(noise if self._stays_on_device else as_array(noise))
        step = declined = 0

        def goes_on() -> bool:
            return step < rollouts.steps and not (is_enough and is_enough(step))

        while goes_on():
            # A first step often adds attributes to the simulator, so it is never recorded.
            is_worth_it = declined <= _DECLINED_STEPS + _DECLINED_SHARE * step
            if self._player and self._first_actions is not None and is_worth_it:
                started = perf_counter()
                step = self._player.play(step, records.add_many, is_enough)
                self._step.seconds += perf_counter() - started
            if goes_on():
                self._step_in_pytorch(actor, step, records)
                step, declined = step + 1, declined + 1
        for name, field in rollouts.observations.items():  # a callback may edit the rollout's
            self._present[name].copy_(field[step])
        self._finish(records, step)
        self._steps_done, self.env_seconds = self._steps_done + step, self._step.seconds
        return list(self.ended_at.values())

    def _meet(self, actor: Actor) -> None:
        """An actor of the user's own is asked as every sampler asks it."""
        self._actor, self._player = actor, None
        self._stays_on_device = isinstance(actor, DeviceActor) and actor.stays_on_device
        if isinstance(actor, TapedActor) and self._device.type == "cpu":
            from briskrl.backends.tape_simulator import SimulatorPlayer  # it loads LLVM

            self._player = SimulatorPlayer(self._step, actor, self._history)

    def _step_in_pytorch(self, actor: Actor, step: int, records: StepRecords) -> None:
        if self._stays_on_device:
            cast(DeviceActor, actor).store_actions(step)
        elif actor.act(step) is None:
            self._explain_non_finite(step)
        with self.envs.blaming("in step"):
            records.add(step, *self._step(step))
        if self._first_actions is None:
            self._first_actions = self.rollouts.actions[step].clone()
            self._note_what_a_resume_repeats()
        self._history.checks.expect_changes()

    def _note_what_a_resume_repeats(self) -> None:
        if self._changes:
            self._changes.note_what_a_resume_repeats()

    def _draw_noise(self) -> Array:
        noise, device, steps = self._noise, self.rollouts.device, self.rollouts.steps
        if noise.held != 1 or noise.beta or not self.rollouts.shuffles_on_device:
            return self._moved(self._noise_process.draw(steps))
        shape, generator = (steps, self.envs.num_envs), generator_from(self._generator, device)
        uniforms = torch.rand(*shape, noise.uniforms, generator=generator, device=device)
        normals = torch.randn(*shape, noise.normals, generator=generator, device=device)
        return torch.cat([uniforms, normals], dim=2)

    # On the host

    def _finish(self, records: StepRecords, steps: int) -> None:
        rollouts, faults, watch = self.rollouts, self._step.layout.faults, self.envs.reset_watch
        flags = rollouts.starts[1:], rollouts.truncated, self._step.fillers[:-1]
        own = [rollouts.rewards, *flags, self._sum_of_floats(), *faults.values()]
        own += self._step.extras.values()
        fetched = fetch([*own, *records.tensors], self._device)
        rewards, total = fetched[0][:steps], fetched[4]
        ended, truncated, void = (each[:steps].astype(bool) for each in fetched[1:4])
        pairs = zip(self._step.extras, fetched[5 + len(faults) :], strict=False)
        extras = {key: each[:steps] for key, each in pairs}
        for message, applies in zip(faults, fetched[5:], strict=False):
            if applies:
                raise EnvFailure(range(rollouts.num_envs), message)
        if not math.isfinite(total):
            self._explain_non_finite(rollouts.steps)
        gave_final = records.gave_final()
        watch.is_satisfied |= bool(gave_final.any())
        with self.envs.blaming("in step"):
            if not watch.is_satisfied:
                for row in ended:
                    watch.see(row)
        rollouts.void[:steps] = void
        rollouts.extras.update(self._step.extras)
        self._store_finals(ended & ~void, truncated, gave_final)
        facts = [each for _, each in records.spans]
        columns_at = partial(records.columns, fetched=fetched[len(own) :])
        self.ended_at = self._episodes.find(rewards, ended, void, extras, facts, columns_at)

    def _truncated_finals(self) -> dict[str, Array]:
        truncated = numpy_if_cpu(self.rollouts.truncated)
        if isinstance(truncated, np.ndarray) and not truncated.any():
            return {}
        return {
            name: _where(truncated, numpy_if_cpu(field), 0)
            for name, field in self._step.finals.items()
            if field.is_floating_point()
        }

    def _sum_of_floats(self) -> Array:
        rollouts = self.rollouts
        tensors = [rollouts.rewards, rollouts.actions, *rollouts.observations.values()]
        arrays = [numpy_if_cpu(each) for each in tensors if each.is_floating_point()]
        with np.errstate(all="ignore"):
            return sum(each.sum() for each in (*arrays, *self._truncated_finals().values()))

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

    def _store_finals(
        self, ended: np.ndarray, truncated: np.ndarray, gave_final: np.ndarray
    ) -> None:
        rollouts, (steps, envs) = self.rollouts, np.nonzero(ended)
        if not len(steps) and not len(rollouts.final_rows):
            return
        is_truncated, is_given = truncated[steps, envs], gave_final[steps]
        if (is_truncated & ~is_given).any():
            notify_once(NO_FINAL)
        places, is_given = (self._moved(steps), self._moved(envs)), self._moved(is_given)
        lasts = {}
        for name, field in rollouts.observations.items():
            lasts[name] = numpy_if_cpu(field)[places]
            if name == PREVIOUS_ACTION:
                lasts[name] = numpy_if_cpu(as_previous_action(rollouts.actions[places]))
            elif finals := self._step.finals:  # after a termination it need not be valid
                given = numpy_if_cpu(finals[name])[places]
                is_finite = (abs(1.0 * given) < math.inf).reshape(len(given), field[0, 0].numel())
                lasts[name] = _where(is_given & is_finite.all(1), given, lasts[name])
        rollouts.store_last_observations(steps * rollouts.num_envs + envs, lasts, is_truncated)

    def _moved(self, array: np.ndarray) -> Array:
        device = self.rollouts.device
        return array if device.type == "cpu" else to_device(array, device)

    def redraw_tasks(self) -> None:
        pass

    def actions_of(self, episode: Episode) -> None:
        return None

    def close(self) -> None:
        pass

    # Checkpoints

    @property
    def saves_episodes(self) -> bool:
        return self._simulator_state() is not None

    def state_dict(self) -> State:
        return {
            "generator": self._generator.bit_generator.state,
            "noise": self._noise_process.state_dict(),
            "has_seen_success": self._criterion.has_seen_key,
            "clock": self._steps_done,
            "simulator": self._simulator_state(),
        }

    def _simulator_state(self) -> State | None:
        """Only a recording shows that all of a simulator's state is in what can be saved."""
        is_recorded = self._was_brought_back or (self._player and self._player.has_begun)
        if not (is_recorded and self._changes and (changes := self._changes.state_dict())):
            return None
        rollouts = self.rollouts
        return {
            "origin": self.envs.origin,
            "seed": self._seed,
            "first_actions": self._first_actions,
            "changes": changes,
            "observations": self._present,
            "last_rows": [rollouts.states[-1], rollouts.starts[-1], self._step.fillers[-1]],
            "episodes": self._episodes.state_dict(),
            "history": self._history.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        """Take a state. The simulator follows in `start`."""
        self._generator.bit_generator.state = state["generator"]
        self._noise_process.load_state_dict(state["noise"])
        self._criterion.has_seen_key, self._steps_done = state["has_seen_success"], state["clock"]
        self._saved = state.get("simulator")

    def _bring_back(self, saved: State) -> bool:
        """The reset and the first step are made again, since they give it its attributes."""
        if not self._changes or saved["origin"] != self.envs.origin:
            return False
        rollouts = self.rollouts
        self.reset(saved["seed"], self._criterion)
        self._first_actions = saved["first_actions"]
        if self._first_actions is not None:
            rollouts.actions[0], self._step.fillers[0] = self._first_actions, False
            with self.envs.blaming("in step"):
                self._step(0)
            self._note_what_a_resume_repeats()
        if not self._changes.load_state_dict(saved["changes"]):
            return False
        for name, field in self._present.items():
            field.copy_(saved["observations"][name])
        rollouts.states[-1], rollouts.starts[-1], self._step.fillers[-1] = saved["last_rows"]
        self._episodes.load_state_dict(saved["episodes"])
        self._history.load_state_dict(saved["history"])
        return True


def _where(rows: Array, chosen: Array, otherwise: Array) -> Array:
    where: Any = torch.where if isinstance(chosen, Tensor) else np.where
    return where(rows.reshape(*rows.shape, *[1] * (chosen.ndim - rows.ndim)), chosen, otherwise)
