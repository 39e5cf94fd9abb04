"""What an evaluation pass plays: the curriculum's final task, and each suite."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from briskrl.agents import Agent
from briskrl.app.environments import task_definer
from briskrl.app.routing import Router
from briskrl.backends.stock_tape import TapeDecisions
from briskrl.curricula.source import TaskSource
from briskrl.curricula.tasks import TaskTable
from briskrl.envs.adapters.gymnasium_vector import VectorEnvs
from briskrl.envs.contract import EnvFailure, Envs, OwnState
from briskrl.envs.probing import Behaviour, probe
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.errors import notify, warn
from briskrl.policies import Evaluation, Policies
from briskrl.reporting.aggregators import Aggregator, evaluation_metrics
from briskrl.sampling.device_evaluation import SimulatorPasses
from briskrl.sampling.evaluation import EvaluationSampler
from briskrl.seeding import evaluation_seed
from briskrl.state import State


@dataclass
class EvaluationSuites:
    """The environments and tasks of evaluation. Only the environments have state."""

    envs: Envs
    tasks: TaskTable
    curriculum: TaskSource
    infos: Aggregator
    policies: Policies
    on_tape: TapeDecisions | None = None
    simulator_passes: SimulatorPasses | None = None
    behaviour: Behaviour = field(default_factory=Behaviour)
    disturbs_training: bool = False  # then training's episodes restart after each pass
    _saved: list[OwnState | None] | None = None

    @property
    def copies(self) -> int | None:
        """How many environments may play at once: None for all, or 1.

        If a seed does not decide an episode, each copy may go through the same data in order, and
        then all would play the same episodes.
        """
        return None if self.behaviour.repeats and not self.behaviour.shares_world else 1

    def start(self, training: Envs | None, may_probe: bool) -> None:
        """See how the environments behave, and then bring back any state that was loaded."""
        envs = self.envs
        is_alone = training is not None and training.num_envs == 1
        is_unknown = envs.seeds_each and not envs.identity.is_stock and envs is not training
        if may_probe and is_unknown and (envs.num_envs > 1 or training is not None):
            neighbour = (envs, 1) if envs.num_envs > 1 else None
            if neighbour is None and training is not None and training.seeds_each:
                neighbour = training, 0
            with suppress(EnvFailure):  # a pass or a rollout will meet it, and say where
                self.behaviour = probe(envs, neighbour)
        # Where nothing repeats, a shared world cannot be ruled out.
        is_opaque = not (self.behaviour.repeats or self.behaviour.has_whole_state)
        self.disturbs_training = training is not None and (
            envs is training or self.behaviour.shares_world or (is_alone and is_opaque)
        )
        self._explain(training)
        if self._saved is not None and len(self._saved) == envs.num_envs:
            envs.restore_own_states(self._saved)

    def _explain(self, training: Envs | None) -> None:
        if self.behaviour.shares_world and training is not None and training.num_envs > 1:
            warn(
                "resetting one environment disturbs another, as if all drove one world. If they do,"
                " this run is wrong: set num_envs=1."
            )
        elif self.envs is training and self.envs.device:
            notify(
                "each evaluation pass resets training's own simulator. If its resets drive a"
                " curriculum, such as terrain levels, set eval_interval=null."
            )
        elif self.envs is training:
            notify("evaluation uses the same object, so each pass drops the episodes in progress.")
        elif self.disturbs_training:
            notify(
                "evaluation's environment may drive the same world as training's, so each pass"
                " drops the episode in progress. If it does not, set eval_num_envs=1."
            )
        elif self.copies and self.envs.num_envs > 1:
            notify(
                "a seed does not decide this environment's episodes, so evaluation plays them"
                " in turn on one copy, and passes may meet different ones."
            )

    def state_dict(self) -> State:
        passes = self.simulator_passes
        return {"envs": self.envs.own_states(), "simulator": passes and passes.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._saved = state["envs"]
        if self.simulator_passes:
            self.simulator_passes.load_state_dict(state.get("simulator"))

    def sampler(
        self, agent: Agent, criterion: SuccessCriterion, max_steps: int, deterministic: bool
    ) -> Evaluation:
        how = self.envs, criterion, max_steps, deterministic, self.copies
        # A copy of the agent plays in a thread, where nothing may be recorded.
        act = self.on_tape if agent is self.policies.agents.get("") else None
        shortcut = self.simulator_passes if act else None
        return self.policies.evaluation(EvaluationSampler(agent, *how, act=act, shortcut=shortcut))

    def play(
        self,
        sampler: Evaluation,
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
        by_prefix = {f"eval/{suite}/" if suite else "eval/": x for suite, x in played.items()}
        metrics: dict[str, float] = {}
        for prefix, episodes in by_prefix.items():
            metrics |= evaluation_metrics(episodes, self.infos, prefix)
        return metrics | self.policies.metrics(by_prefix)


def evaluation_suites(
    router: Router, envs: Envs, source: TaskSource, policies: Policies
) -> EvaluationSuites:
    """Tell the evaluation's environments of every suite's task, which checks it."""
    tasks = TaskTable(source.final, task_definer(router, envs, evaluating=True))
    for suite in router.config["eval_suites"].values():
        tasks.number(suite)
    policies.prepare_evaluation(envs)
    infos = router.call("build_infos_aggregator")
    agent = policies.agents.get("") if router.config["backend"] != "torch" else None
    on_tape = TapeDecisions(agent) if agent is not None else None
    suites = EvaluationSuites(envs, tasks, source, infos, policies, on_tape)
    if isinstance(envs, VectorEnvs) and envs.device and envs.device.type == "cpu":
        suites.simulator_passes = SimulatorPasses(envs)
    return suites
