"""Save a run's parts as a checkpoint, and bring them back.

A resume reads the file once, through the router's `CheckpointReader`, and uses it in this order:

1. the settings, which must be the same, and the counters (`open_job`);
2. the curriculum's state and tasks, since the first task decides how environments are built;
3. once all is built, the agent and then each part (`load_state_dict`, by way of the hook);
4. after the callbacks' `on_start`, the episodes in progress, which the sampler replays;
5. last the global generators, from which any of the above may have drawn (`finish_resume`).
"""

import copy
import math
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

import torch

from briskrl.agents import Agent
from briskrl.app.buffer_files import BufferFiles
from briskrl.app.job import Job
from briskrl.app.loading import resume_agent, start_agent_from, state_for_agents
from briskrl.errors import UserError, notify
from briskrl.games.parts import GameParts
from briskrl.seeding import GlobalGenerators
from briskrl.state import State, Stateful
from briskrl.storage.checkpoints import pack, unpack, write_checkpoint
from briskrl.storage.chunks import BUFFER
from briskrl.storage.folder import CHECKPOINT
from briskrl.storage.probes import make_probes
from briskrl.storage.weights import describe_agent

_SNAPSHOT_SECONDS = 1.0  # the shortest time between two snapshots
_SNAPSHOT_SHARE = 0.02  # the largest share of the run's time that snapshots may take
_SAME_ON_ALL_RANKS = ("agent", "optimizer", "layout", "ranks", "provenance", "game", "policies")


class Checkpointer:
    """Saves and loads the states of all of a run's parts.

    Between checkpoints it keeps a snapshot in memory, taken between two rounds. If a signal cannot
    wait for the current round to end, the snapshot is saved. It does not copy read-only arrays: see
    `pack`.

    Args:
        parts: by their keys in the file.
        required: the keys without which a checkpoint is another learner's.
        unsaved: names what a checkpoint would lack if it were written now.
        buffer: it is in snapshots and in `checkpoint.pt`, and in no other file.
        game: its first policy's agent is `agent`. The others' are saved under "policies".
    """

    def __init__(
        self,
        job: Job,
        agent: Agent,
        parts: Mapping[str, Stateful],
        required: tuple[str, ...] = (),
        unsaved: Callable[[], Iterable[str]] = tuple,
        buffer: BufferFiles | None = None,
        game: GameParts | None = None,
    ) -> None:
        self._buffer, self._game = buffer, game
        self._other_agents = list(game.agents.items())[1:] if game else []
        self._job, self._agent, self._parts, self._required = job, agent, parts, required
        self.is_resuming = job.folder.resume is not None
        self._has_warned = False
        self._unsaved, self._reported_unsaved = unsaved, set[str]()
        self._generators: State | None = None
        self._snapshot: State | None = None
        self._frozen_state: State | None = None  # if set, it is saved in place of the live state
        self._next_snapshot, self._saved_at = -math.inf, time.monotonic()

    def state_dict(self) -> State:
        """Return a packed copy of all that this rank needs in order to go on."""
        if self._frozen_state:
            return self._frozen_state
        job, progress = self._job, self._job.progress
        state = {
            "frames": progress.frames,
            "stopped": progress.stopped,
            "best": progress.best,
            "settings": job.settings,
            "summary": job.reports.summary("finished" if progress.finished else "interrupted"),
            "provenance": job.provenance,
            "ranks": [],
            "generators": GlobalGenerators().state_dict(),
            **describe_agent(self._agent),
            **{key: part.state_dict() for key, part in self._parts.items()},
        }
        if self._game:
            state["game"] = self._game.lineup.state_dict()
            state["policies"] = {name: describe_agent(agent) for name, agent in self._other_agents}
        return pack(state)

    def _state_of_all_ranks(self) -> State:
        """Return this rank's state, with the others' under "ranks". All ranks must call it."""
        if self._frozen_state:
            return self._frozen_state
        state, group = self.state_dict(), self._job.process.group
        if self._buffer:
            state[BUFFER] = pack(self._buffer.state_dict())
        own = {key: value for key, value in state.items() if key not in _SAME_ON_ALL_RANKS}
        return state | {"ranks": group.gather(own if group.rank else {})[1:]}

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
        state = self._state_of_all_ranks()
        if job.process.group.size > 1 and not (self._frozen_state or self._has_warned):
            self._warn_if_ranks_differ(state["agent"])
        if new := [
            line for line in dict.fromkeys(self._unsaved()) if line not in self._reported_unsaved
        ]:
            self._reported_unsaved.update(new)
            notify(f"a resume from this checkpoint would lose: {'; '.join(new)}.")
        job.reports.flush()
        self._write_newest(state)
        self._saved_at = time.monotonic()
        self._snapshot = state  # so that a roll-back is never to before the newest checkpoint
        if not job.progress.finished:  # it says "interrupted", in case the process is killed
            job.folder.write_summary(state["summary"])

    def _write_newest(self, state: State) -> None:
        job, buffer = self._job, self._buffer
        # After a signal the ranks cannot wait for each other, and then nothing is removed.
        wait_for_ranks = partial(job.process.group.gather, None)
        if buffer:
            buffer.write(state[BUFFER])
            if not self._frozen_state:
                wait_for_ranks()
        job.folder.save_newest(self._with_probes(state))
        if buffer and not self._frozen_state:
            wait_for_ranks()
            buffer.remove_unlisted(state[BUFFER], state["frames"])

    def _with_probes(self, state: State) -> State:
        def probed(agent: Agent, own: State) -> State:
            return own | {"probes": pack(make_probes(agent, unpack(own["agent"])))}

        others = {
            name: probed(agent, state["policies"][name]) for name, agent in self._other_agents
        }
        return probed(self._agent, state) | ({"policies": others} if others else {})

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
        state = {"provenance": {}, "probes": None, **state}  # an override may have read it itself
        saved = [(self._agent, state)]
        if self._game:
            saved = [
                (self._game.agents[name], state_for_agents(state, seats.agents))
                for name, seats in self._game.lineup.policies.items()
            ]
        for agent, own in saved:
            if self.is_resuming:
                resume_agent(agent, own, self._job.router, self._job.provenance)
            else:
                start_agent_from(agent, own, self._job.router)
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

    def finish_resume(self) -> None:
        if self._generators:
            GlobalGenerators().load_state_dict(self._generators)

    @property
    def is_snapshot_due(self) -> bool:
        return time.monotonic() > self._next_snapshot

    def take_snapshot(self) -> None:
        started = time.monotonic()
        self._snapshot = self._state_of_all_ranks()
        seconds = time.monotonic() - started
        self._next_snapshot = started + max(_SNAPSHOT_SECONDS, seconds / _SNAPSHOT_SHARE)

    def roll_back(self) -> bool:
        """Make the snapshot the run's state. Return whether there is one."""
        if self._snapshot is None:
            return False
        self._frozen_state = self._snapshot
        self._job.progress.frames = self._snapshot["frames"]
        self._job.reports.latest = dict(self._snapshot["summary"])
        return True

    def rolled_back(self, key: str) -> State:
        """Return a part's state, after `roll_back`."""
        assert self._frozen_state is not None
        state: State = unpack(self._frozen_state[key])
        return state

    def frozen(self) -> "Checkpointer":
        """Return a copy that saves the state as it is now."""
        copied = copy.copy(self)
        copied._frozen_state = self.state_dict()
        return copied
