"""An aggregator of your own: it adds train/median_return and eval/median_return.

python -m examples.custom_aggregator
"""

from statistics import median

from briskrl import Aggregator, Episode, Trainer


class MedianReturn(Aggregator):
    def __init__(self) -> None:
        self.returns: list[float] = []

    def update(self, episodes: list[Episode]) -> None:
        self.returns += [episode.return_ for episode in episodes]

    def pop(self, prefix: str) -> dict[str, float]:
        returns, self.returns = self.returns, []
        return {f"{prefix}median_return": median(returns)} if returns else {}

    def state_dict(self) -> dict:
        return {"returns": self.returns}

    def load_state_dict(self, state: dict) -> None:
        self.returns = state["returns"]


class MedianTrainer(Trainer):
    @classmethod
    def build_infos_aggregator(cls):
        return MedianReturn()


if __name__ == "__main__":
    MedianTrainer.cli()
