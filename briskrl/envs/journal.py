"""What brings an episode back in a new environment: its seed, its task and its actions so far.

A worker keeps the journal of its shard, and sends what is new in it with each answer.
"""

from dataclasses import dataclass, field, replace

from briskrl.envs.contract import IDLE

Changes = dict[int, tuple[int, "History"]]  # by index: how many bytes of actions stay, and the rest


@dataclass(slots=True)
class History:
    """One environment since its last seeded reset.

    Attributes:
        actions: their bytes, or None if the episode may not be replayed.
        seen: a checksum of the observation that they have led to.
        is_lost: the episode before this one was cut off, and the sampler is yet to be told.
    """

    seed: int = IDLE
    task: int = 0
    actions: bytearray | None = None
    seen: int = 0
    is_lost: bool = False


@dataclass
class Journal:
    histories: dict[int, History]  # by index
    _changed: set[int] = field(default_factory=set)
    _sent: dict[int, tuple[History, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, indices: range) -> "Journal":
        return cls({index: History() for index in indices})

    def note(self, index: int, history: History) -> None:
        self.histories[index] = history
        self._changed.add(index)

    def pop_changes(self) -> Changes:
        changes: Changes = {}
        while self._changed:
            history = self.histories[index := self._changed.pop()]
            sent, length = self._sent.get(index, (None, 0))
            kept = length if sent is history and history.actions else 0
            changes[index] = (
                kept,
                replace(history, actions=history.actions and history.actions[kept:]),
            )
            self._sent[index] = history, len(history.actions or b"")
        return changes

    def apply(self, changes: Changes) -> None:
        for index, (kept, history) in changes.items():
            if kept and (earlier := self.histories[index].actions):
                earlier[kept:] = history.actions or b""
                history.actions = earlier
            self.histories[index] = history
