"""What an evaluation pass plays: the curriculum's final task, and each suite."""

from collections.abc import Mapping
from dataclasses import dataclass

from briskrl.curricula.source import TaskSource
from briskrl.curricula.tasks import TaskTable
from briskrl.envs.contract import Envs
from briskrl.episodes import Episode
from briskrl.reporting.aggregators import Aggregator, evaluation_metrics
from briskrl.sampling.evaluation import EvaluationSampler
from briskrl.seeding import evaluation_seed


@dataclass(frozen=True)
class EvaluationSuites:
    envs: Envs
    tasks: TaskTable
    curriculum: TaskSource
    infos: Aggregator

    def play(
        self,
        sampler: EvaluationSampler,
        suites: Mapping[str, object],
        run_seed: int,
        count: int,
        seeds: list[int] | None,
    ) -> dict[str, list[Episode]]:
        """Return the episodes by suite, with the final task's under ""."""
        played = {}
        named = {str(name): task for name, task in suites.items()}
        for suite, task in {"": self.curriculum.final, **named}.items():
            chosen = seeds or [evaluation_seed(run_seed, suite, number) for number in range(count)]
            played[suite] = sampler.play(chosen, self.tasks.number(task))
            for episode in played[suite]:
                episode.task = task
        return played

    def metrics(self, played: Mapping[str, list[Episode]]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for suite, episodes in played.items():
            prefix = f"eval/{suite}/" if suite else "eval/"
            metrics |= evaluation_metrics(episodes, self.infos, prefix)
        return metrics
