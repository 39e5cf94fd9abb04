"""Decide between a finished run's last policy and its best one, on episodes that neither has met.

The best of several noisy evaluations is too high, so it cannot be compared with the last. Nor can a
best that was set aside when the code or the measure changed, so that plays too.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from briskrl.agents import Agent
from briskrl.app.best import has_same_settings, set_aside
from briskrl.app.job import Job
from briskrl.app.limits import Metrics
from briskrl.app.play_off import PlayOff
from briskrl.app.progress import Best
from briskrl.app.run import Run
from briskrl.errors import UserError, notify
from briskrl.policies import saved_policies
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.state import State
from briskrl.storage.checkpoints import read_checkpoint
from briskrl.storage.folder import BEST, CHECKPOINT
from briskrl.storage.probes import find_difference
from briskrl.storage.verdict import Verdict

_MOST_SET_ASIDE = 3


def judge(job: Job, run: Run) -> Verdict | None:
    """Return None if evaluation does not give `best_metric`."""
    progress, name = job.progress, job.progress.best_metric.lstrip("-")
    last = job.reports.latest.get(name)
    is_training_metric = name.startswith(("train/", "loss/", "time/", "replay/"))
    if run.suites is None or progress.best.score is None or last is None or is_training_metric:
        return None
    files = set_aside(run.log_dir)[:_MOST_SET_ASIDE]
    excess = progress.limits.excess(job.reports.latest)
    if not (is_best := Best(last, excess) == progress.best):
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
    players: dict[str, State] = {CHECKPOINT: {"frames": run.frames, "weights": {}}, **rivals}

    def evaluate(file: str, number: int) -> Metrics:
        seed = derive_seed(job.config["seed"], "verdict", number)
        router = job.router.replace(seed=seed, eval_seeds=None)
        with separate_randomness(seed), _having(run.agents, players[file]["weights"]):
            metrics = router.call("evaluate", run=run.as_of(players[file]["frames"]))
        return {"eval/episodes": job.config["eval_episodes"], **metrics}

    contest = PlayOff(list(players), job.progress, job.reports.latest)
    if not contest.play(evaluate):
        return None
    leader, *others = contest.ranking()
    other = next(iter(others), None) if leader == CHECKPOINT else CHECKPOINT
    return Verdict(
        leader,
        players[leader]["frames"],
        contest.score(leader),
        contest.score(other) if other else None,
        contest.episodes(leader),
        contest.means(leader) if job.progress.limits.most else None,
    )


def _fits(agent: Agent, weights: State) -> bool:
    own = agent.state_dict()
    shapes = ({k: getattr(x, "shape", None) for k, x in each.items()} for each in (own, weights))
    return next(shapes) == next(shapes)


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
