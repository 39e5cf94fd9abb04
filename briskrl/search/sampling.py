"""All that Optuna does for a search: propose trials, and judge the importance of each key.

Its study is made anew from the trials each time, so that no kill can leave it in a wrong state.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from briskrl.credentials import hide
from briskrl.errors import UserError
from briskrl.search.space import Params, Space
from briskrl.search.trials import Trial
from briskrl.seeding import derive_seed

_RANDOM_TRIALS = 8
_FEWEST_FOR_IMPORTANCE = 5
_FEWEST_FOR_PRUNING, _PAUSED_SHARE, _PROTECTED = 5, 0.25, 3


@contextmanager
def _silently() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(before)


def _inside(trial: Trial, space: Space) -> Params:
    """The starting settings may lie outside a range, and then go without that key."""
    return {key: x for key, x in trial.values(space).items() if space[key].holds(x)}


def _sampled(space: Space) -> dict[str, BaseDistribution]:
    return {
        key: IntDistribution(0, len(each.ladder) - 1) if each.ladder else each.distribution
        for key, each in space.items()
    }


def _study(trials: Sequence[Trial], space: Space, seed: int = 0) -> optuna.Study:
    """A failed or paused trial counts as the worst, or its region would look unexplored."""
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    worst = min((each.score for each in trials if each.score is not None), default=0)
    for trial in trials:
        if (params := _inside(trial, space)).keys() == space.keys():
            ranks = {k: space[k].ladder.index(x) for k, x in params.items() if space[k].ladder}
            value = math.nextafter(worst, -math.inf) if trial.score is None else trial.score
            study.add_trial(
                create_trial(params=params | ranks, distributions=_sampled(space), value=value)
            )
    return study


def propose(trials: Sequence[Trial], space: Space, seed: int, count: int) -> list[Params]:
    """Return settings to try next. They depend only on these trials, which have all ended."""
    with _silently():
        study = _study(trials, space, derive_seed(seed, "search", len(trials)) % 2**32)
        asked = [study.ask(_sampled(space)).params for _ in range(count)]
    return [
        {
            key: x.ladder[params[key]] if x.ladder else x.rounded(params[key])
            for key, x in space.items()
        }
        for params in asked
    ]


def pause_below(trials: Sequence[Trial]) -> float | None:
    """Return the lower quartile of the scores halfway, or less if a leader had less there."""
    halfway = [run.halfway for trial in trials for run in trial.runs if run.halfway is not None]
    finished = sorted((x for x in trials if x.score is not None), key=lambda x: -(x.score or 0))
    if len(finished) < _FEWEST_FOR_PRUNING or not halfway:
        return None
    of_leaders = [run.halfway for trial in finished[:_PROTECTED] for run in trial.runs]
    return float(
        min([np.quantile(halfway, _PAUSED_SHARE), *(x for x in of_leaders if x is not None)])
    )


def importances(trials: Sequence[Trial], space: Space) -> dict[str, float]:
    """Return each key's share, by PED-ANOVA (Watanabe et al. 2023); none if too little is known."""
    ended = [each for each in trials if each.status != "unfinished"]
    if len(ended) < _FEWEST_FOR_IMPORTANCE or len({each.score for each in ended}) < 2:
        return {}
    with _silently():
        # Its default, the best tenth, would be two trials of a usual search.
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna.importance.get_param_importances(_study(ended, space), evaluator=evaluator)


def copy_to_storage(trials: Sequence[Trial], space: Space, storage: str, name: str) -> None:
    """Add to an Optuna database the trials that it lacks, for tools such as optuna-dashboard."""
    states = {
        "finished": TrialState.COMPLETE,
        "paused": TrialState.PRUNED,
        "failed": TrialState.FAIL,
    }
    with _silently():
        try:
            study = optuna.create_study(
                storage=storage, study_name=name, direction="maximize", load_if_exists=True
            )
            copied = {each.user_attrs.get("folder") for each in study.get_trials(deepcopy=False)}
            for trial in trials:
                if trial.status in states and (folder := str(trial.runs[0].folder)) not in copied:
                    params = _inside(trial, space)
                    frozen = create_trial(
                        state=states[trial.status],
                        value=trial.score,
                        params=params,
                        distributions={key: space[key].distribution for key in params},
                        user_attrs={"folder": folder},
                    )
                    study.add_trial(frozen)
        except Exception as error:  # of SQLAlchemy, or of any database's driver
            raise UserError(f"Cannot use hydra.sweeper.storage: {hide(str(error))}") from None
