"""What a resume would lose. It is said when a checkpoint is first written without it."""

from collections.abc import Iterator, Sized

from torch import nn

from briskrl.app.critic_warmup import CriticWarmup
from briskrl.app.evaluation import EvaluationSuites
from briskrl.envs.contract import Envs


class Unsaved:
    """Finds state that a checkpoint does not hold, so that the user can be told.

    Args:
        seeded: whether episodes are seeded one by one.
        helpers: the aggregator and the callbacks.
    """

    def __init__(
        self,
        agent: nn.Module,
        envs: Envs,
        suites: EvaluationSuites | None,
        seeded: bool,
        helpers: list[object],
        sampler: str,
        warmup: CriticWarmup,
    ) -> None:
        self._warmup = warmup
        self._envs, self._suites, self._seeded, self._sampler = envs, suites, seeded, sampler
        self._helpers = [each for each in helpers if not hasattr(each, "state_dict")]
        self._agent, self._learning = agent, self._learning_parameters(agent)
        self._first: list[dict[str, object]] = []
        self._changed: dict[str, None] = {}

    def start(self) -> None:
        """Call it after `on_start`, whose work each process does again."""
        self._first = list(map(_summarize, self._helpers))
        self._learning = self._learning_parameters(self._agent)

    def _learning_parameters(self, agent: nn.Module) -> set[str]:
        waiting = set(self._warmup.frozen)
        return {name for name, x in agent.named_parameters() if x.requires_grad or x in waiting}

    def watch(self) -> None:
        """Note which helpers have changed. Call it before a report, which empties an aggregator."""
        for helper, first in zip(self._helpers, self._first, strict=False):
            for name, value in _summarize(helper).items():
                if first.get(name, ...) != value:
                    self._changed[f"{type(helper).__name__}.{name}, as it has no state_dict"] = None

    def lines(self) -> Iterator[str]:
        envs, suites = self._envs, self._suites
        if not self._seeded:
            yield "the episodes in progress, which are not seeded one by one"
        elif suites and not (suites.behaviour.repeats or suites.behaviour.has_whole_state):
            yield (
                "the episodes in progress, and whatever the environment keeps between episodes,"
                " unless state_dict and load_state_dict hold all of that"
            )
        elif suites and suites.behaviour.draws_globally:
            yield "the episodes in progress, since the environment draws from a global generator"
        if self._sampler == "async":
            yield "the order of events, with sampler=async"
        if changed := self._learning ^ self._learning_parameters(self._agent):
            yield f"that {min(changed)} has been frozen or thawed"
        yield from envs.unsaved()
        if suites:
            yield from suites.envs.unsaved()
        self.watch()
        yield from self._changed


def _summarize(helper: object) -> dict[str, object]:
    """Return its plain attributes and the sizes of its containers, to detect changes cheaply."""
    seen: dict[str, object] = {}
    for name, value in getattr(helper, "__dict__", {}).items():
        if isinstance(value, bool | int | float | str):
            seen[name] = repr(value)
        elif isinstance(value, list | dict | set) or type(value).__module__ == "collections":
            seen[name] = len(value) if isinstance(value, Sized) else None
    return seen
