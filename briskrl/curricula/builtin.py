"""The two built-in curricula. They are plain generators, as a user's own would be."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

from briskrl.curricula.tasks import Weighted
from briskrl.envs.contract import Envs
from briskrl.episodes import Episode
from briskrl.errors import notify
from briskrl.state import State


@dataclass
class TrainInfos:
    """What a curriculum is sent after a rollout, beside the environments."""

    episodes: list[Episode]


Curriculum = Generator[object, tuple[Envs, TrainInfos], None]


def staged(
    state: State, tasks: Sequence[object], window: int, threshold: float, rehearsal: float
) -> Curriculum:
    """Move on when enough of the current stage's last `window` fresh episodes succeed."""
    state.setdefault("level", 0)
    recent = state.setdefault("recent", [])

    def mixture() -> Weighted:
        level = state["level"]
        earlier = [(task, rehearsal / level) for task in tasks[:level]]
        return [*earlier, (tasks[level], 1 - rehearsal)]

    _, infos = yield mixture()
    while state["level"] < len(tasks) - 1:
        stage = tasks[state["level"]]
        recent += [
            each.success for each in infos.episodes if each.task == stage and not each.replayed
        ]
        del recent[:-window]
        is_passed = len(recent) == window and sum(recent) / window >= threshold
        if is_passed:
            state["level"] += 1
            recent.clear()
            notify(f"curriculum: on to level {state['level']}, {tasks[state['level']]}.")
        _, infos = yield mixture() if is_passed else None


def adaptive(state: State, tasks: Sequence[object], window: int, floor: float) -> Curriculum:
    """Weigh each task by p (1 - p), for its recent success rate p, and share `floor` among all.

    That is the learnability of Rutherford et al. (2024), "No Regrets". One success and one failure
    are added to each task's record, so that an untried task counts as p = 1/2.
    """
    records = state.setdefault("recent", [[] for _ in tasks])
    levels = {id(task): level for level, task in enumerate(tasks)}
    copies: list[object] = []  # kept, so that their ids stay theirs
    while True:
        rates = [(sum(record) + 1) / (len(record) + 2) for record in records]
        scores = [rate * (1 - rate) for rate in rates]
        total = sum(scores)
        weights = [floor / len(tasks) + (1 - floor) * score / total for score in scores]
        state["level"] = sum(level * weight for level, weight in enumerate(weights))
        _, infos = yield list(zip(tasks, weights, strict=True))
        for episode in infos.episodes:
            if episode.replayed:
                continue
            if id(episode.task) in levels:
                records[levels[id(episode.task)]].append(episode.success)
            elif episode.task in tasks:  # a copy, as from a checkpoint
                levels[id(episode.task)] = level = tasks.index(episode.task)
                copies.append(episode.task)
                records[level].append(episode.success)
        for record in records:
            del record[:-window]
