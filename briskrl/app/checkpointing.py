"""Save a run's parts as a checkpoint, and bring them back.

A resume reads the file once, through the router's `CheckpointReader`, and uses it in this order:

1. the settings, which must be the same, and the counters (`open_job`);
2. the curriculum's state and tasks, since the first task decides how environments are built;
3. once all is built, the agent and then each part (`load_state_dict`, by way of the hook);
4. after the callbacks' `on_start`, whatever that has created or reset (`after_on_start`);
5. the episodes in progress, which the sampler replays;
6. last the global generators, from which any of the above may have drawn (`finish_resume`).
"""

import copy
import dataclasses
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from briskrl.agents import Agent
from briskrl.app.buffer_files import BufferFiles
from briskrl.app.job import Job
from briskrl.app.loading import resume_agent, start_agent_from
from briskrl.app.user_state import UserState
from briskrl.errors import UserError, notify
from briskrl.migrations import migrate_checkpoint
from briskrl.policies import Policies
from briskrl.seeding import GlobalGenerators, is_beside_training
from briskrl.state import State, Stateful
from briskrl.storage.checkpoints import pack, unpack, write_checkpoint
from briskrl.storage.chunks import BUFFER
from briskrl.storage.folder import CHECKPOINT
from briskrl.storage.probes import make_probes

_SAME_ON_ALL_RANKS = {"agent", "optimizer", "ranks", "provenance", "older"}
_SAME_ON_ALL_RANKS |= {"game", "policies", "opponents"}


class Checkpointer:
    """Saves and loads the states of all of a run's parts.

    Args:
        parts: by their keys in the file.
        required: the keys without which a checkpoint is another learner's.
        unsaved: names what a checkpoint would lack if it were written now.
        buffer: it is in snapshots and in `checkpoint.pt`, and in no other file.

    Attributes:
        snapshot: the latest state that a run can go on from. It is what a failure saves.
    """

    def __init__(
        self,
        job: Job,
        policies: Policies,
        parts: Mapping[str, Stateful],
        required: tuple[str, ...] = (),
        unsaved: Callable[[], Iterable[str]] = tuple,
        buffer: BufferFiles | None = None,
        user_state: UserState | None = None,
    ) -> None:
        self._buffer, self._user_state = buffer, user_state
        self._job, self._policies, self._parts, self._required = job, policies, parts, required
        self.is_resuming = job.folder.resume is not None
        self._has_warned = False
        self._unsaved, self._reported_unsaved = unsaved, set[str]()
        self._generators: State | None = None
        self._misfits: list[tuple[Agent, State]] = []  # which `on_start` may yet make fit
        self.snapshot: State | None = None
        self._frozen_state: State | None = None  # if set, it is saved in place of the live state
        self._saved_at = time.monotonic()

    def state_dict(self) -> State:
        """Return a packed copy of all that this rank needs in order to go on."""
        if self._frozen_state:
            return self._frozen_state
        job, progress = self._job, self._job.progress
        is_over = progress.finished and progress.pending is None
        state = {
            "frames": progress.frames,
            "stopped": progress.stopped,
            "has_reached_goal": progress.has_reached_goal,
            **progress.best.stored(),
            "pending": progress.pending and dataclasses.asdict(progress.pending),
            "summary": job.reports.summary(progress.ending if is_over else "interrupted"),
            "ranks": [],
            "older": {},
            "generators": GlobalGenerators().state_dict(),
            "attributes": self._user_state.attributes.state_dict() if self._user_state else {},
            **self._policies.state_dict(),
            **{key: part.state_dict() for key, part in self._parts.items()},
        }
        # These two are plain data already, and do not change once the run is built.
        return pack(state) | {"settings": dict(job.settings), "provenance": job.provenance}

    def whole_state(self, *tolerated: type[Exception]) -> State | None:
        """Return this rank's state with the others'. All ranks must call it.

        Return None if a weight is not finite, or if a part raises a tolerated exception.
        """
        state: State = {}
        group = self._job.process.group
        if all(map(_is_finite, self._policies.agents.values())):
            with suppress(*tolerated):
                state = self.state_dict()
        if self._buffer and state:
            state[BUFFER] = pack(self._buffer.state_dict())
        own = {key: value for key, value in state.items() if key not in _SAME_ON_ALL_RANKS}
        are_sound, shares = zip(
            *group.gather((bool(state), own if group.rank else {})), strict=True
        )
        return state | {"ranks": list(shares[1:])} if all(are_sound) else None

    def is_due(self) -> bool:
        """Whether any rank would write a checkpoint now."""
        job, minutes = self._job, self._job.config["save_minutes"]
        is_late = minutes is not None and time.monotonic() - self._saved_at > 60 * minutes
        is_due = (
            is_late
            or job.process.signals.take_warning()
            or job.progress.is_due(job.config["save_interval"])
            or (self._buffer is not None and self._buffer.is_due)
        )
        return job.process.group.any(is_due) or job.progress.finished

    def save(self, path: Path) -> None:
        job = self._job
        if path != job.folder.path / CHECKPOINT:
            write_checkpoint(path, self._with_probes(self.state_dict()))
            return
        if (state := self._frozen_state or self.whole_state()) is None:
            raise UserError("The weights are no longer finite, so they are not saved.")
        self.snapshot = state  # so that a roll-back is never to before the newest checkpoint
        if job.process.group.size > 1 and not (self._frozen_state or self._has_warned):
            self._warn_if_ranks_differ(state["agent"])
        if new := [
            line for line in dict.fromkeys(self._unsaved()) if line not in self._reported_unsaved
        ]:
            self._reported_unsaved.update(new)
            notify(f"a resume from this checkpoint would lose: {'; '.join(new)}.")
        if self._frozen_state:
            self._write_on_the_way_out(state)
        else:
            self._write_newest(state)
        self._saved_at = time.monotonic()

    def save_snapshot(self) -> None:
        """Save the latest whole update from the middle of a rollout, and let the run go on."""
        state, saved = self.snapshot, self._job.folder.saved_frames or 0
        if state and state["frames"] > saved and not is_beside_training.get():
            self._write_on_the_way_out(state)
            notify(f"saved at {state['frames']:,} frames.")

    def _write_newest(self, state: State) -> None:
        job, buffer = self._job, self._buffer
        wait_for_ranks = partial(job.process.group.gather, None)
        job.reports.flush()
        if buffer:
            buffer.write(state[BUFFER])
            wait_for_ranks()
        job.folder.save_newest(self._with_probes(state))
        if buffer:
            wait_for_ranks()
            buffer.remove_unlisted(state[BUFFER], state["frames"])
        if not job.progress.finished:  # it says "interrupted", in case the process is killed
            job.folder.write_summary(state["summary"])

    def _write_on_the_way_out(self, state: State) -> None:
        """It waits for no other rank, and removes nothing."""
        with suppress(UserError):  # that may be what has ended the run
            self._job.reports.flush()
        if self._buffer:
            self._buffer.write(state[BUFFER])
        self._job.folder.save_newest(self._with_probes(state), evicts=False)

    def _with_probes(self, state: State) -> State:
        def probed(agent: Agent, own: State) -> State:
            return own | {"probes": pack(make_probes(agent, unpack(own["agent"])))}

        (_, first), *rest = self._policies.agents.items()
        others = {name: probed(agent, state["policies"][name]) for name, agent in rest}
        return probed(first, state) | ({"policies": others} if others else {})

    def _warn_if_ranks_differ(self, agent: Mapping[str, object]) -> None:
        own = {
            name: zlib.crc32(value.reshape(-1).view(torch.uint8).numpy().tobytes())
            for name, value in agent.items()
            if isinstance(value, torch.Tensor)
        }
        shares = self._job.process.group.gather(own)
        differing = [name for name in own if any(each.get(name) != own[name] for each in shares)]
        if differing:  # then it is so on every rank, and all stop comparing together
            self._has_warned = True
            notify(
                f"the ranks differ in the agent's {differing[0]}, and only rank 0's is saved."
                " Average every gradient, and give a normaliser's merge the process group."
            )

    def load_state_dict(self, state: State) -> None:
        """Continue a checkpoint of this run's own; of any other, take only the agent."""
        state = migrate_checkpoint({"probes": None, **state})  # an override may have read it itself
        if self.is_resuming and self._user_state:  # the policy may depend on them
            self._user_state.attributes.load_state_dict(state["attributes"])
        for name, own in self._policies.states_in(state).items():
            agent = self._policies.agents[name]
            if not self.is_resuming:
                start_agent_from(agent, own, self._job.router, self._policies.envs.identity)
            elif not resume_agent(agent, own, self._job.router, self._job.provenance):
                self._misfits.append((agent, own))
        if not self.is_resuming:
            return
        if not all(key in state for key in self._required):
            raise UserError(
                f"{self._job.folder.path} was trained by another learner. Continue it through the"
                " Trainer subclass that made it, or give it as load_path with another log_dir."
            )
        for key, part in self._parts.items():
            if key in state:
                part.load_state_dict(state[key])
        if self._buffer:
            self._buffer.load(state)
        self._generators = state["generators"]

    def after_on_start(self) -> None:
        if self._user_state:
            self._user_state.start()
        while self._misfits:
            agent, state = self._misfits.pop()
            resume_agent(agent, state, self._job.router, self._job.provenance, has_started=True)

    def finish_resume(self) -> None:
        if self._generators:
            GlobalGenerators().load_state_dict(self._generators)

    def roll_back(self, state: State) -> None:
        """Make a snapshot the run's state."""
        self._frozen_state = state
        if self._job.progress.frames != state["frames"]:
            self._job.progress.frames = state["frames"]
            self._job.reports.latest = dict(state["summary"])

    def frozen(self) -> "Checkpointer":
        """Return a copy that saves the state as it is now."""
        copied = copy.copy(self)
        copied._frozen_state = self.state_dict()
        return copied


@torch.no_grad()
def _is_finite(agent: Agent) -> bool:
    sums = [each.sum() for each in agent.parameters() if each.requires_grad]
    return bool(sum(sums, torch.zeros(())).isfinite())
