"""The rules by which failed environments and workers are restarted, here or elsewhere."""

import math
import time
from dataclasses import dataclass

from briskrl.envs.contract import EnvFailure, HostLost, WorkerLost
from briskrl.errors import notify

TIMES_TO_BE_SURE = 3  # that a failure is at one step, and did not strike there again by chance
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


@dataclass(frozen=True)
class Supervision:
    """How the workers of a pool are looked after.

    Attributes:
        timeout: the seconds that one step or reset may take.
        restarts: how many failures a run may get over.
        wait: for how many seconds to keep trying after each.
        is_deterministic: whether the environment has been seen to repeat an episode.
    """

    timeout: float | None = None
    restarts: int = 0
    wait: float = 0.0
    is_remote: bool = False
    is_deterministic: bool = False

    @property
    def recovers(self) -> bool:
        return self.restarts > 0 or self.is_remote

    @property
    def beat_seconds(self) -> float:
        """How often a busy worker shows that it is getting on."""
        return min(self.timeout / 10, 1) if self.timeout else math.inf

    @property
    def step_limit(self) -> float:
        return self.timeout + self.beat_seconds if self.timeout else math.inf

    @property
    def slow_limit(self) -> float:
        """For building and the like. Without restarts, nothing is gained by giving up on it."""
        return max(self.step_limit, self.wait) + _LONGEST_PAUSE if self.restarts else math.inf


class Restarts:
    """Counts a run's restarts, and announces each. The loss of a cluster's worker uses none up."""

    def __init__(self, allowed: int) -> None:
        self._allowed, self._used, self.count = allowed, 0, 0

    def use(self, failure: EnvFailure) -> None:
        """Raise the failure, if no restart is left."""
        if isinstance(failure, HostLost):
            remedy = "Moving them to another."
        elif self._used < self._allowed:
            self._used += 1
            what = "worker" if isinstance(failure, WorkerLost) else "environment"
            remedy = f"Restarting that {what}; {self._allowed - self._used} more restarts allowed."
        else:
            if self._allowed:
                failure.cause += f"\nworker_restarts={self._allowed} is used up. Give more."
            raise failure
        self.count += 1
        notify(f"{failure.in_one_line()} {remedy}", any_rank=True)

    def take_over(self, other: "Restarts") -> "Restarts":
        self._used, self.count = self._used + other._used, self.count + other.count
        return self


class Outage:
    """The attempts that follow one failure, with pauses that double."""

    def __init__(self, seconds: float) -> None:
        self._seconds = self.seconds_left = seconds
        self._pause = 0.0  # before the first attempt

    def pause(self, failure: EnvFailure, tried_for: float) -> None:
        """Wait for the next attempt. Raise the failure, if the last one has been made."""
        if self._pause:
            if self.seconds_left <= 0:
                failure.cause += f"\nIt was tried for restart_wait={self._seconds:g} seconds."
                raise failure
            pause = max(0.0, min(self._pause, self.seconds_left - tried_for))
            time.sleep(pause)
            self.seconds_left -= tried_for + pause
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)


class Loss:
    """The workers that are lost in one command, one after another.

    Attributes:
        replayed: how much the latest has replayed, if it has brought all its episodes back.
    """

    def __init__(self, rules: Supervision, restarts: Restarts) -> None:
        self._rules, self._restarts = rules, restarts
        self._outage: Outage | None = None
        self._marks: list[tuple[str, int | None]] = []  # of failures in a row
        self._tried_since = 0.0
        self.replayed: int | None = None

    def get_over(self, failure: WorkerLost, step: int | None) -> None:
        """Return when it is time for another worker. Raise if there is to be none."""
        if isinstance(failure, HostLost):
            self._restarts.use(failure)
            return
        mark = failure.cause, step
        is_again = self._marks[-1:] == [mark]
        # Before any step has succeeded, nothing has shown that the simulator is back.
        is_replayed = self.replayed is not None and bool(self.replayed or step)
        self._marks = [*self._marks, mark] if is_again and is_replayed else [mark]
        if step is not None and len(self._marks) == TIMES_TO_BE_SURE:
            raise as_repeated(failure)
        if self._outage is None or (step is not None and not is_again):  # it had got on
            self._restarts.use(failure)
            self._outage = Outage(self._rules.wait)
        self._outage.pause(failure, time.monotonic() - self._tried_since)
        self._tried_since = time.monotonic()


def as_repeated(failure: EnvFailure) -> EnvFailure:
    cause = f"{failure.cause}\nA replay of the episode met this error again, at the same step."
    return EnvFailure(failure.envs, f"{cause} So it is no passing fault, and ends the run.")
