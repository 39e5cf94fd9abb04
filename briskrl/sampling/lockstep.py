"""Collect rollouts with all environments stepping together."""

from time import perf_counter
from typing import Any

import numpy as np

from briskrl.backends.contract import Backend, Storage
from briskrl.envs.contract import Ending, EnvFailure, Envs
from briskrl.errors import UserError, notify
from briskrl.sampling.checks import first_non_finite
from briskrl.sampling.episodes import (
    NOT_FINITE,
    ActionHistory,
    Ended,
    Episode,
    EpisodeScheduler,
    EpisodeSpec,
    SuccessCriterion,
)
from briskrl.sampling.staging import staging_for
from briskrl.seeding import derive_seed


class LockstepSampler:
    """Fills the storage, and keeps the episodes in progress from one rollout to the next.

    Args:
        stagger: if not 0, the first episodes are cut at even intervals over this many steps.

    Attributes:
        env_seconds: the time that the last rollout spent waiting for the environments.
        metrics: any numbers of the sampler's own about that rollout.
    """

    def __init__(
        self,
        envs: Envs,
        rollouts: Storage,
        dealer: EpisodeScheduler,
        judge: SuccessCriterion,
        stagger: int = 0,
    ) -> None:
        self.envs, self.rollouts, self.dealer = envs, rollouts, dealer
        self._judge, self.env_seconds = judge, 0.0
        self.metrics: dict[str, float] = {}
        count = envs.num_envs
        self._sources = list(range(count))  # the environment in each column of the storage
        self._staging = staging_for(rollouts, envs.buffers.observations)
        self._observe, self._step = self._staging.observer(slice(None)), 0
        self._generator = np.random.default_rng(
            derive_seed(dealer.run_seed, dealer.rank, "actions")
        )
        self._rewards = np.zeros(rollouts.rewards.shape)  # in float64, for the reported returns
        self._history = ActionHistory()
        self._clock = 0  # steps of each environment, before this rollout
        self._began = np.zeros(count, np.int64)  # the clock at each episode's start
        self._returns = np.zeros(count)  # of the episodes in progress, before this rollout
        self._playing, self._next = [EpisodeSpec(None)] * count, [EpisodeSpec(None)] * count
        self._cuts: dict[int, list[int]] = {}  # by the clock
        for env in range(1, count if stagger else 0):
            self._cuts.setdefault(max(1, stagger * env // count), []).append(env)
        self._ended: list[Ended] = []  # in this rollout
        self._advantages = np.zeros(count)  # the sum of |advantage| in each episode in progress
        self._saved: dict[str, Any] | None = None

    def start(self) -> None:
        """Begin the first episodes, or bring back those of the state that was loaded."""
        try:
            self._begin(
                self._resume(self._saved) if self._saved else list(range(self.envs.num_envs))
            )
        except EnvFailure as failure:
            raise self._located(failure, 0) from failure.__cause__
        self._saved = None

    def _begin(self, indices: list[int]) -> None:
        if not indices:
            return
        for env in indices:
            self._playing[env] = self._deal(env, first=True)
        self.envs.reset(indices)
        for env in indices:
            self._deal(env)
        self._began[indices] = self._clock
        self._returns[indices] = self._advantages[indices] = 0
        self._staging.starts[-1, indices] = True

    def _deal(self, env: int, first: bool = False) -> EpisodeSpec:
        return self._hand(env, self.dealer.deal(env, first))

    def _hand(self, env: int, ticket: EpisodeSpec) -> EpisodeSpec:
        self._next[env] = ticket
        self.envs.buffers.set_next(env, ticket.seed, ticket.task)
        return ticket

    def retask(self) -> None:
        """Draw the dealt tickets' tasks again, so that a change holds from the next reset."""
        for env, ticket in enumerate(self._next):
            if not ticket.replayed:
                self._hand(env, ticket._replace(task=self.dealer.draw_task()))

    def collect(self, backend: Backend) -> list[Episode]:
        """Fill the storage, and return the episodes that ended, in order of time and index."""
        rollouts, staging = self.rollouts, self._staging
        staging.starts[0] = staging.starts[-1]
        if rollouts.states.numel():
            rollouts.states[0] = rollouts.states[-1]
        staging.starts[1:] = staging.terminated[:] = staging.truncated[:] = rollouts.void[:] = False
        lengths = self._clock - self._began
        self._finals: dict[int, list[np.ndarray]] = {}
        self._ended.clear()
        shape = rollouts.steps, rollouts.num_envs
        self._noise = rollouts.layout.actions.draw_noise(self._generator, *shape)
        backend.begin(self._noise)

        try:
            self._play(backend)
        except UserError as error:
            self._check(self._step)  # a value that was not finite may be the first cause
            if isinstance(error, EnvFailure) and not error.where:
                self._located(error, self._step)
            raise
        self._check(rollouts.steps)

        names = self.envs.buffers.final
        finals = zip(names, map(np.stack, zip(*self._finals.values(), strict=True)), strict=False)
        self._evaluate(backend, dict(finals))
        is_going = np.arange(rollouts.steps)[:, None] >= self._began - self._clock
        self._returns += self._rewards.sum(axis=0, where=is_going)
        self._clock += rollouts.steps
        if self.dealer.seeded:
            self._history.add(rollouts.actions.cpu().numpy(), lengths)
        return [ended.episode for ended in self._ended if ended.episode]

    def _play(self, backend: Backend) -> None:
        # This loop's overhead is paid on every step, so what it needs is looked up once.
        act, step_envs, observe = backend.act, self.envs.step, self._observe
        rewards, stored, cuts, waited = self.envs.buffers.rewards, self._rewards, self._cuts, 0.0
        observe(0)
        for step in range(self.rollouts.steps):
            self._step = step
            actions = act(step)
            if actions is None:
                raise UserError(NOT_FINITE)
            started = perf_counter()
            endings = step_envs(actions)
            waited += perf_counter() - started
            stored[step] = rewards
            for ending in endings:
                self._end(step, ending)
            if cuts:
                self._cut(step, slice(0, self.envs.num_envs))
            observe(step + 1)
        self.env_seconds = waited

    def _end(self, step: int, ending: Ending, reported: bool = True) -> None:
        env, terminated, info, void = ending
        now, ticket = self._clock + step + 1, self._playing[env]
        length = now - int(self._began[env])
        steps, episode = slice(max(0, step + 1 - length), step + 1), None
        if void:
            self.rollouts.void[steps, env] = True
        elif reported:
            total = float(self._returns[env] + self._rewards[steps, env].sum())
            success = self._judge(info, total)
            episode = Episode(
                ticket.seed, total, length, success, info, ticket.task, ticket.replayed
            )
        if terminated:
            self._staging.terminated[step, env] = True
        else:
            self._staging.truncated[step, env] = True
            self._finals[step * self.envs.num_envs + env] = self.envs.buffers.copy_final(env)
        self._staging.starts[step + 1, env] = True
        self._began[env], self._returns[env] = now, 0
        self._ended.append(Ended(step, env, ticket, episode))
        self._playing[env] = self._next[env]
        self._deal(env)

    def _cut(self, step: int, envs: slice) -> None:
        """Truncate first episodes, to stagger them. Their returns are partial, so not reported."""
        buffers, now = self.envs.buffers, self._clock + step + 1
        take = self._cuts.pop if envs.stop == self.envs.num_envs else self._cuts.get
        for env in take(now, []):
            if envs.start <= env < envs.stop and self._began[env] == 0:
                for name, field in buffers.observations.items():
                    if name != "mask":
                        buffers.final[name][env] = field[env]
                self.envs.reset(env)
                self._end(step, Ending(env, False, {}), reported=False)

    def _evaluate(self, backend: Backend, finals: dict[str, np.ndarray]) -> None:
        rows = np.array(list(self._finals), np.int64)
        arrays = {name: field[:, None] for name, field in finals.items()}
        if fault := first_non_finite(self.rollouts.layout.observations, arrays):
            step, env = divmod(int(rows[fault[0]]), self.envs.num_envs)
            raise self._located(EnvFailure([env], fault[1].cause), step)
        backend.evaluate(finals, rows)

    def _check(self, steps: int) -> None:
        """Raise if a reward or an observation of the first steps is not finite."""
        self._staging.rewards[:] = self._rewards
        self._staging.finish()
        arrays = {name: field[: steps + 1] for name, field in self._staging.stored.items()}
        arrays["reward"] = self._staging.rewards[:steps]
        if fault := first_non_finite(self.rollouts.layout.observations, arrays):
            raise self._located(fault[1], fault[0]) from None

    def _located(self, failure: EnvFailure, step: int) -> EnvFailure:
        """Add the frame, and the seed of the episode that the environment played at that step."""
        env = failure.envs[0]
        later = [t for when, who, t, _ in self._ended if who == env and when >= step]
        seed = (later[0] if later else self._playing[env]).seed
        known = f"seed {seed}, " if seed is not None and len(failure.envs) == 1 else ""
        failure.where = f" ({known}frame {(self._clock + step) * self.envs.num_envs + env})"
        return failure

    def score_episodes(self) -> None:
        """Give the last rollout's episodes their mean absolute advantage, after its update."""
        sizes = self.rollouts.advantages.abs().cpu().numpy()
        endings: dict[int, list[Ended]] = {}
        for ended in self._ended:
            endings.setdefault(ended.env, []).append(ended)
        for column, env in enumerate(self._sources):
            first = 0
            for step, _, _, episode in endings.get(column, ()):
                if episode:
                    total = self._advantages[env] + sizes[first : step + 1, column].sum()
                    episode.score = float(total / episode.length)
                self._advantages[env], first = 0, step + 1
            self._advantages[env] += sizes[first:, column].sum()

    def actions_of(self, episode: Episode) -> np.ndarray | None:
        """Return the actions of an episode of the last rollout, if they are kept."""
        step, env = next((each.step, each.env) for each in self._ended if each.episode is episode)
        actions = self._history.last(self.rollouts.steps - step - 1 + episode.length)
        return None if actions is None else actions[: episode.length, env]

    def state_dict(self) -> dict[str, Any]:
        lengths = self._clock - self._began
        return {
            "has_seen_success": self._judge.has_seen_key,
            "advantages": self._advantages,
            "dealer": self.dealer.state_dict(),
            "generator": self._generator.bit_generator.state,
            "clock": self._clock,
            "began": self._began,
            "returns": self._returns,
            "playing": [ticket._asdict() for ticket in self._playing],
            "next": [ticket._asdict() for ticket in self._next],
            "actions": self._history.last(lengths[lengths <= ActionHistory.LONGEST].max(initial=0)),
            "observations": self.envs.buffers.observations if self.dealer.seeded else None,
            "starts": self._staging.starts[-1],
            "states": self.rollouts.states[-1],
            "carried": self.rollouts.carried,
            "envs": self.envs.own_states(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a state. The environments follow in `start`."""
        self.dealer.load_state_dict(state["dealer"])
        self._generator.bit_generator.state = state["generator"]
        self._clock, self._began, self._returns = state["clock"], state["began"], state["returns"]
        self._cuts = {clock: envs for clock, envs in self._cuts.items() if clock > self._clock}
        self._playing = [EpisodeSpec(**ticket) for ticket in state["playing"]]
        self._staging.starts[-1], self.rollouts.states[-1] = state["starts"], state["states"]
        self._judge.has_seen_key, self._advantages = state["has_seen_success"], state["advantages"]
        self.rollouts.carried.copy_(state["carried"])
        self._saved = state

    def _resume(self, state: dict[str, Any]) -> list[int]:
        """Replay the episodes in progress. Return the environments that need a fresh one."""
        envs, everyone = self.envs, list(range(self.envs.num_envs))
        envs.restore_own_states(state["envs"])
        if not self.dealer.seeded or state["observations"] is None:
            notify("episodes are not seeded one by one, so every environment starts a fresh one.")
            return everyone
        lengths, recent = self._clock - self._began, state["actions"]
        recent = self.rollouts.actions[:0].cpu().numpy() if recent is None else recent
        self._history.add(recent, lengths)
        for env, ticket in enumerate(self._playing):
            self._hand(env, ticket)
        actions = [
            recent[len(recent) - n :, env] if n <= len(recent) else None
            for env, n in enumerate(lengths)
        ]
        replayed = envs.replay(actions)
        for env, ticket in enumerate(state["next"]):
            self._hand(env, EpisodeSpec(**ticket))

        def is_back(env: int) -> bool:
            now, then = envs.buffers.observations, state["observations"]
            return replayed[env] and all(
                np.array_equal(now[name][env], then[name][env]) for name in now
            )

        if lost := [env for env in everyone if not is_back(env)]:
            notify(
                f"{len(lost)} of {envs.num_envs} environments start a fresh episode: theirs did not"
                f" replay to the same observation, or is over {ActionHistory.LONGEST:,} steps"
                " long.",
                any_rank=True,
            )
        return lost
