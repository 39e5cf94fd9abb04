"""A failure buffer of your own: play again the episodes with the lowest returns.

python -m examples.custom_buffer worst=20
"""

import random

from briskrl import Episode, LevelBuffer, Trainer


class WorstEpisodes(LevelBuffer):
    needs_success = False

    def __init__(self, size: int) -> None:
        self.size = size
        self.returns: dict[tuple[int, int], float] = {}  # by seed and task number

    @property
    def probability(self) -> float:
        return 0.25 if self.returns else 0.0

    def entries(self) -> list[tuple[int, int]]:
        return list(self.returns)

    def add(self, entry: tuple[int, int]) -> None:
        self.returns[entry] = float("-inf")

    def draw(self, generator: random.Random) -> tuple[int, int]:
        return generator.choice(self.entries())

    def update(self, episodes: list[Episode]) -> None:
        self.returns |= {(each.seed, each.task_number): each.return_ for each in episodes}
        self.returns = dict(sorted(self.returns.items(), key=lambda item: item[1])[: self.size])

    def state_dict(self) -> dict:
        return {"returns": self.returns}

    def load_state_dict(self, state: dict) -> None:
        self.returns = state["returns"]


class WorstTrainer(Trainer):
    @classmethod
    def build_failure_buffer(cls, worst: int = 50):
        return WorstEpisodes(worst)


if __name__ == "__main__":
    WorstTrainer.cli()
