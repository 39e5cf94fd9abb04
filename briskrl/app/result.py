"""Decide between a finished run's last policy and its best one, on episodes that neither has met.

The best of several noisy evaluations is too high, so it cannot be compared with the last. Nor can a
best that was set aside when the code or the measure changed, so that plays too.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

from scipy.special import stdtrit

from briskrl.agents import Agent
from briskrl.app.best import has_same_settings, set_aside
from briskrl.app.job import Job
from briskrl.app.limits import UNFINISHED, Metrics
from briskrl.app.run import Run
from briskrl.errors import UserError, notify
from briskrl.policies import saved_policies
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.state import State
from briskrl.storage.checkpoints import read_checkpoint
from briskrl.storage.folder import BEST, CHECKPOINT
from briskrl.storage.probes import find_difference
from briskrl.storage.verdict import Verdict

_FEWEST_PASSES, _MOST_PASSES = 3, 12
# A cost is meant to be near its limit, so it takes more to tell which side it is on. Those beyond
# `_MOST_PASSES` may have this share of the run's frames.
_FEWEST_WITH_LIMITS, _MOST_WITH_LIMITS, _SHARE_OF_FRAMES = 6, 100, 0.25
_MOST_SET_ASIDE = 3
# The passes stop once it is this sure that choosing the leader loses under this share of its score.
_CONFIDENCE, _TOLERANCE = 0.95, 0.02


def judge(job: Job, run: Run) -> Verdict | None:
    """Return None if evaluation does not give `best_metric`."""
    progress, name = job.progress, job.progress.best_metric.lstrip("-")
    last = job.reports.latest.get(name)
    is_training_metric = name.startswith(("train/", "loss/", "time/", "replay/"))
    if run.suites is None or progress.best is None or last is None or is_training_metric:
        return None
    files = set_aside(run.log_dir)[:_MOST_SET_ASIDE]
    excess = progress.limits.excess(job.reports.latest)
    if not (is_best := (last, excess) == (progress.best, progress.best_excess)):
        files.insert(0, run.log_dir / BEST)
    if not run.policies.are_ranked_by(progress.best_metric):
        return Verdict(CHECKPOINT, run.frames, last)
    rivals = {file.name: state for file in files if (state := _as_rival(file, job, run))}
    if rivals:
        named = " and ".join(rivals)
        notify(f"{named} may be better than the last policy, so all play new episodes.")
    elif not is_best:
        return None
    elif not progress.limits.most:  # which one pass may have met by luck
        return Verdict(CHECKPOINT, run.frames, last)
    return _play_off(job, run, rivals)


def _as_rival(file: Path, job: Job, run: Run) -> State | None:
    """Return a checkpoint, if it is this run's and the present code gives its policy."""
    try:
        state = read_checkpoint(file)
    except UserError:  # an override of `save_checkpoint` may have put it elsewhere
        return None
    weights = {name: each["agent"] for name, each in saved_policies(state).items()}
    if not all(_fits(agent, weights.get(name, {})) for name, agent in run.agents.items()):
        return None
    if file.name != BEST:
        if not has_same_settings(state, job.settings):
            return None
        with _having(run.agents, weights):
            if state["probes"] and find_difference(run.agent, state["probes"]):
                return None
    return {"frames": state["frames"], "weights": weights}


def _play_off(job: Job, run: Run, rivals: Mapping[str, State]) -> Verdict | None:
    name, sign = job.progress.best_metric.lstrip("-"), job.progress.sign
    players: dict[str, State] = {CHECKPOINT: {"frames": run.frames, "weights": {}}, **rivals}
    passes: dict[str, list[Metrics]] = {file: [] for file in players}
    limits, episodes = job.progress.limits.of(job.reports.latest), 0

    def scores(file: str) -> list[float]:
        return [each[name] for each in passes[file]]

    def means(file: str) -> dict[str, float]:
        keys = "eval/return", UNFINISHED, *(each.metric for each in limits)
        return {key: fmean(each.get(key, 0.0) for each in passes[file]) for key in keys}

    def rank(file: str) -> tuple[float, float]:
        return job.progress.limits.excess(means(file)), -sign * fmean(scores(file))

    fewest, most = (
        (_FEWEST_WITH_LIMITS, _MOST_WITH_LIMITS) if limits else (_FEWEST_PASSES, _MOST_PASSES)
    )
    for number in range(most):
        seed = derive_seed(job.config["seed"], "verdict", number)
        router = job.router.replace(seed=seed, eval_seeds=None)
        for file, player in players.items():
            with separate_randomness(seed), _having(run.agents, player["weights"]):
                metrics = router.call("evaluate", run=run.as_of(player["frames"]))
            if not math.isfinite(score := float(metrics.get(name, math.nan))):
                return None
            passes[file].append({**metrics, name: score})
        episodes += int(metrics.get("eval/episodes", job.config["eval_episodes"]))
        leader, *others = sorted(players, key=rank)
        pairs = [(scores(leader), scores(other)) for other in others]
        for limit, played in product(limits, passes.values()):
            pairs.append((list(map(limit.value_in, played)), [limit.most] * len(played)))
        if number + 1 >= fewest and all(_is_decided(*pair) for pair in pairs):
            break
        lengths = [fmean(x.get("eval/length", math.inf) for x in each) for each in passes.values()]
        if number + 1 >= _MOST_PASSES and episodes * sum(lengths) > _SHARE_OF_FRAMES * run.frames:
            break
    other = next(iter(others), None) if leader == CHECKPOINT else CHECKPOINT
    return Verdict(
        leader,
        players[leader]["frames"],
        fmean(scores(leader)),
        fmean(scores(other)) if other else None,
        episodes,
        means(leader) if limits else None,
    )


def _fits(agent: Agent, weights: State) -> bool:
    own = agent.state_dict()
    shapes = ({k: getattr(x, "shape", None) for k, x in each.items()} for each in (own, weights))
    return next(shapes) == next(shapes)


def _is_decided(first: list[float], second: list[float]) -> bool:
    count = len(first)
    gaps = [one - other for one, other in zip(first, second, strict=True)]
    margin = stdtrit(count - 1, _CONFIDENCE) * stdev(gaps) / math.sqrt(count)
    scale = max(abs(fmean(first)), abs(fmean(second)))
    return bool(margin - abs(fmean(gaps)) <= _TOLERANCE * scale)


@contextmanager
def _having(agents: Mapping[str, Agent], weights: Mapping[str, State]) -> Iterator[None]:
    own = {name: copy.deepcopy(agents[name].state_dict()) for name in weights}
    try:
        for name in weights:
            agents[name].load_state_dict(weights[name])
        yield
    finally:
        for name in weights:
            agents[name].load_state_dict(own[name])
