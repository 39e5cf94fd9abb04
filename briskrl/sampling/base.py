"""What the samplers share: how episodes begin, are saved, and come back on a resume."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from briskrl.envs.contract import EnvFailure, Envs
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.errors import notify
from briskrl.interfaces import Actor
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.checks import first_non_finite
from briskrl.sampling.collector import Cuts
from briskrl.sampling.episodes import EpisodeTracker
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.unroll import EpisodeEnd, Unroll
from briskrl.seeding import derive_seed
from briskrl.spaces.noise import Noise, NoiseProcess
from briskrl.spaces.parts import Fields
from briskrl.spaces.sets import padded
from briskrl.state import State


class BaseSampler(ABC):
    """See `Sampler`. All samplers have the same state, so any can continue a run.

    Args:
        stagger_steps: if not 0, the first episodes are cut at even intervals over this many steps.
        noise: what the agent draws an action from, if that is not the usual.
    """

    _unroll: Unroll  # the rollout so far, where all environments step together

    def __init__(
        self,
        envs: Envs,
        rollouts: RolloutStorage,
        scheduler: EpisodeScheduler,
        criterion: SuccessCriterion,
        stagger_steps: int = 0,
        noise: Noise | None = None,
    ) -> None:
        self.envs, self.rollouts, self.scheduler = envs, rollouts, scheduler
        self.ended_at: dict[tuple[int, int], Episode] = {}
        self.env_seconds = 0.0
        self.metrics: dict[str, float] = {}
        self._tracker = EpisodeTracker(envs.num_envs, criterion, keeps_actions=scheduler.seeded)
        self._stagger_steps = stagger_steps
        seed = derive_seed(scheduler.run_seed, scheduler.rank, "actions")
        self._generator = np.random.default_rng(seed)
        self._noise = noise or envs.layout.actions.noise
        self._noise_process = NoiseProcess(self._noise, self._generator, envs.num_envs)
        self._saved: State | None = None

    @abstractmethod
    def collect(self, actor: Actor) -> list[Episode]: ...

    def _locate(self, failure: EnvFailure, step: int) -> EnvFailure:
        """Add the frame, and the seed of the episode that was played at this step of a rollout."""
        env = failure.envs[0]
        later = [end.spec for end in self._unroll.endings if end.env == env and end.step >= step]
        seed = (later[0] if later else self.scheduler.playing[env]).seed
        known = f"seed {seed}, " if seed is not None and len(failure.envs) == 1 else ""
        frame = (self._tracker.clocks[env] + step) * self.envs.num_envs + env
        failure.where = f" ({known}frame {frame})"
        return failure

    def _observed(self) -> Fields:
        """Return what a replayed episode must show again."""
        return self.envs.buffers.observations

    def _position(self) -> tuple[Fields, torch.Tensor]:
        """Return each environment's observation and recurrent state, after its recorded steps."""
        return self._observed(), self.rollouts.states[-1]

    def start(self) -> None:
        try:
            if self._saved is None:
                self._begin(range(self.envs.num_envs))
            else:
                self._begin(self._replay(self._saved))
        except EnvFailure as failure:
            raise self._locate(failure, 0) from failure.__cause__
        self._saved = None

    def _begin(self, indices: Sequence[int]) -> None:
        """Start fresh episodes in these environments."""
        if not indices:
            return
        scheduler, buffers = self.scheduler, self.envs.buffers
        for env in indices:
            scheduler.plan(env, buffers, is_first=True)
            scheduler.playing[env] = scheduler.upcoming[env]  # for the message, if a reset fails
        self.envs.reset(indices)
        for env in indices:
            scheduler.advance(env, buffers)
        self._tracker.begin(indices)

    def _replay(self, state: State) -> Sequence[int]:
        """Replay the episodes in progress. Return the environments that need a fresh one."""
        envs, everyone = self.envs, range(self.envs.num_envs)
        envs.restore_own_states(state["envs"])
        if not self.scheduler.seeded or state["observations"] is None:
            notify("episodes are not seeded one by one, so every environment starts a fresh one.")
            return everyone
        for env, spec in enumerate(self.scheduler.playing):
            envs.buffers.set_next(env, spec.seed, spec.task)
        is_going = envs.replay(self._tracker.actions_so_far())
        for env, spec in enumerate(self.scheduler.upcoming):
            envs.buffers.set_next(env, spec.seed, spec.task)

        now = self._observed()
        then = {name: padded(state["observations"][name], x.shape[1:]) for name, x in now.items()}

        def is_back(env: int) -> bool:
            return is_going[env] and all(np.array_equal(now[k][env], then[k][env]) for k in now)

        lost = [env for env in everyone if not is_back(env)]
        if lost:
            notify(
                f"{len(lost)} of {envs.num_envs} environments start a fresh episode: theirs did not"
                f" replay to the same observation, or is over {EpisodeTracker.LONGEST:,} steps"
                " long.",
                any_rank=True,
            )
        return lost

    def _pending_cuts(self) -> Cuts:
        """Return the staggering cuts still to come, in steps from the recorded ones."""
        cuts: dict[int, int] = {}
        if self._stagger_steps:
            count, tracker = self.envs.num_envs, self._tracker
            for env in range(1, count):
                steps_left = max(1, self._stagger_steps * env // count) - tracker.clocks.item(env)
                is_first_episode = tracker.lengths[env] == tracker.clocks[env]
                if is_first_episode and steps_left > 0:
                    cuts[env] = steps_left - 1
        return cuts

    def _store_finals(self, endings: Sequence[tuple[int, EpisodeEnd]]) -> None:
        """Store the episodes' last observations, from the endings and their columns."""
        rollouts, layout = self.rollouts, self.rollouts.layout.observations
        if not endings and not len(rollouts.final_rows):
            return
        rows = np.array(
            [end.step * rollouts.num_envs + column for column, end in endings], np.int64
        )
        lasts = layout.stack([end.final for _, end in endings])
        truncated = np.array([end.is_truncated for _, end in endings], bool)
        rollouts.store_last_observations(rows, lasts, truncated)
        if not len(rollouts.final_rows):
            return
        finals = {name: field[None, truncated] for name, field in lasts.items()}
        if fault := first_non_finite(layout, finals):
            end = endings[np.flatnonzero(truncated)[fault.column]][1]
            raise self._locate(EnvFailure([end.env], fault.cause), end.step)

    def restart(self) -> None:
        """Drop the episodes in progress, since something else has used the environments."""
        self._begin(range(self.envs.num_envs))

    def redraw_tasks(self) -> None:
        self.scheduler.redraw_tasks(range(self.envs.num_envs), self.envs.buffers)

    def actions_of(self, episode: Episode) -> np.ndarray | None:
        return self._tracker.actions_of(episode)

    def close(self) -> None:  # noqa: B027 (optional)
        pass

    def state_dict(self) -> State:
        own_states = self.envs.own_states()  # first, since asking may lead to a worker's restart
        observations, states = self._position()
        return {
            **self.scheduler.state_dict(),
            **self._tracker.state_dict(),
            "generator": self._generator.bit_generator.state,
            "noise": self._noise_process.state_dict(),
            "observations": observations if self.scheduler.seeded else None,
            "starts": self._tracker.lengths == 0,
            "states": states,
            "envs": own_states,
        }

    def load_state_dict(self, state: State) -> None:
        """Take a state. The environments follow in `start`."""
        self.scheduler.load_state_dict(state)
        self._tracker.load_state_dict(state)
        self._generator.bit_generator.state = state["generator"]
        self._noise_process.load_state_dict(state["noise"])
        self.rollouts.states[-1] = state["states"]
        self._saved = state
