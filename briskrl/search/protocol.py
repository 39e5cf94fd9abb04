"""The steps of a search: its trials, the confirmation of the leaders, and its result."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.plugins.sweeper import Sweeper
from omegaconf import OmegaConf

from briskrl.app.routing import Router
from briskrl.errors import UserError
from briskrl.search import sampling
from briskrl.search.confirmation import Confirmation, leaders
from briskrl.search.jobs import Jobs
from briskrl.search.outputs import Outputs
from briskrl.search.space import Params, Space, as_overrides, declared_space, parse, space_of
from briskrl.search.sweeper import SearchSettings
from briskrl.search.trials import Record, Trial
from briskrl.settings.layers import leaves
from briskrl.settings.overrides import quoted
from briskrl.storage.files import writing
from briskrl.storage.folder import holds_run
from briskrl.storage.lock import lock_folder

CONFIRM = "confirm"  # the folder of the runs on new seeds
_FIRST_NEW_SEED = 1_000_000  # after the run's `seed`


def search(trainer: type, sweeper: Sweeper, arguments: list[str]) -> None:
    config: Any = sweeper.config
    settings: Any = OmegaConf.to_object(config.hydra.sweeper)
    of_params = parse(as_overrides(settings.params, trainer))
    given = [*of_params, *parse(arguments)]
    sweeps = {each.key_or_group: each for each in given if each.is_sweep_override()}
    if seed := sweeps.pop("seed", None):
        if seed.is_interval_sweep() or settings.seeds != 1:
            raise UserError("Give a search's seeds once: as seed=1,2,3 or in hydra.sweeper.seeds.")
        settings.seeds = list(seed.sweep_iterator())
    _check_counts(settings)

    jobs = Jobs(trainer, sweeper, [str(x.input_line) for x in given if not x.is_sweep_override()])
    start = jobs.configure()
    _check_start(start, settings)
    left_out = [key for key, value in leaves(settings.params).items() if value is None]
    space = space_of(sweeps.values() or declared_space(start, left_out), start)
    _check_space(space, jobs)

    folder = start.config["log_dir"] or jobs.sweep_folder.absolute()
    if holds_run(folder):
        raise UserError(f"{folder} holds a run. Give the search another log_dir.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    lock = lock_folder(folder)
    try:
        _Search(settings, jobs, start, space, folder).run()
    finally:
        lock.release()


def _check_counts(settings: SearchSettings) -> None:
    least = {"n_trials": 1, "n_jobs": 1, "seeds": 1, "confirm_seeds": 0}
    for key, value in ((key, getattr(settings, key)) for key in least):
        if isinstance(value, list):
            if not value or len({x for x in value if type(x) is int and x >= 0}) < len(value):
                raise UserError(f"A search's {key}, {value}, must be distinct whole numbers.")
        elif (key, value) != ("n_jobs", None) and not (type(value) is int and value >= least[key]):
            raise UserError(
                f"hydra.sweeper.{key}={value} must be a count of at least {least[key]}."
            )


def _check_start(start: Router, settings: SearchSettings) -> None:
    config = start.config
    if config["mode"] != "train":
        raise UserError(f"A search trains, so it cannot have mode={config['mode']}.")
    if config["eval_interval"] is None and config["best_metric"].lstrip("-").startswith("eval/"):
        raise UserError(f"A search follows {config['best_metric']}, but eval_interval=null.")
    if settings.prune and config["num_frames"] is None:
        raise UserError("hydra.sweeper.prune pauses trials halfway, but num_frames=null.")


def _check_space(space: Space, jobs: Jobs) -> None:
    """Refuse a key that no trial could take, such as a misspelt one."""
    if {"algorithm", "experiment"} & space.keys():  # then a key may be for only some trials
        return
    for dimension in space.values():
        *others, last = map(dimension.override, dimension.examples)
        for override in others:
            with suppress(UserError):
                jobs.configure([override])
                break
        else:
            jobs.configure([last])


class _Search:
    def __init__(
        self, settings: SearchSettings, jobs: Jobs, start: Router, space: Space, folder: Path
    ) -> None:
        self._settings, self._jobs, self._space, self._folder = settings, jobs, space, folder
        self._start = start
        self._seed: int = start.config["seed"]
        self._record = Record(folder, start, space, settings.seeds)
        self._trials = self._record.trials
        self._count = max(settings.n_trials, len(self._trials))
        self._new_seeds = self._choose_new_seeds()
        self._outputs = Outputs(folder, start, space, self._trials, self._count)

    def run(self) -> None:
        self._outputs.start()
        self._copy_to_storage()
        self._run_trials(self._trials)  # what a kill has left, and once more what has failed
        while (first := len(self._trials)) < self._count:
            size = min(self._settings.n_jobs or self._jobs.at_once, self._count - first)
            params: list[Params] = [] if first else [{}]
            params += sampling.propose(self._trials, self._space, self._seed, size - len(params))
            below = sampling.pause_below(self._trials) if self._settings.prune else None
            batch = [
                Trial(n, x, self._seeds_of(n), self._budget_of(x), below)
                for n, x in enumerate(params, first)
            ]
            self._record.add(batch)
            self._run_trials(batch)
        if all(each.score is None for each in self._trials):
            raise UserError(f"Every trial failed. The first: {self._trials[0].error}")

        confirmation = self._confirm() if self._new_seeds else None
        best = max((x for x in self._trials if x.score is not None), key=lambda x: x.score or 0)
        winner = confirmation.winner if confirmation else best
        tuned = self._jobs.configure(self._overrides(winner.params)) if winner else None
        self._outputs.finish(confirmation, winner, tuned)

    def _seeds_of(self, number: int) -> list[int]:
        if isinstance(seeds := self._settings.seeds, list):
            return seeds
        return [self._seed + number * seeds + each for each in range(seeds)]

    def _choose_new_seeds(self) -> list[int]:
        seen = {seed for number in range(self._count) for seed in self._seeds_of(number)}
        if not isinstance(wanted := self._settings.confirm_seeds, list):
            unseen = (x for x in itertools.count(self._seed + _FIRST_NEW_SEED) if x not in seen)
            return list(itertools.islice(unseen, wanted))
        if used := sorted(seen.intersection(wanted)):
            raise UserError(f"hydra.sweeper.confirm_seeds must be new, but trials have {used}.")
        return wanted

    def _overrides(self, params: Params) -> list[str]:
        return [self._space[key].override(value) for key, value in params.items()]

    def _budget_of(self, params: Params) -> int | None:
        config = self._start.config
        if {"num_frames", "algorithm", "experiment", "config_file"} & params.keys():
            with suppress(UserError):  # the trial will fail, and say why
                config = self._jobs.configure(self._overrides(params)).config
        budget: int | None = config["num_frames"]
        return budget

    def _run_trials(self, trials: Sequence[Trial]) -> None:
        """A trial stays paused only if all its seeds have paused."""
        is_pruning = self._settings.prune
        ran = self._launch(trials, self._folder, may_pause=is_pruning)
        partly = [each for each in trials if 0 < len(each.paused) < len(each.runs)]
        ran |= self._launch(
            [x for x in partly if x.status == "paused"], self._folder, may_pause=False
        )
        if ran:
            self._copy_to_storage()
            self._outputs.progress([each for each in trials if each.number in ran])

    def _launch(self, trials: Sequence[Trial], parent: Path, may_pause: bool) -> set[int]:
        """Run all that is left of these trials. Return the numbers of those that had any."""
        jobs, ran = {}, set()
        for trial in trials:
            below = trial.pause_below if may_pause and trial.pause_below is not None else "null"
            for run in trial.runs:
                is_left = not run.result.has_ended or run.result.status == "failed"
                if is_left or (run in trial.paused and not may_pause):
                    own = [f"seed={run.seed}", f"log_dir={quoted(str(run.folder))}"]
                    own.append(f"hydra.sweeper.pause_below={below}")
                    jobs[run.folder] = [*self._overrides(trial.params), *own]
                    ran.add(trial.number)
        self._jobs.run(jobs)
        for trial in (each for each in trials if each.number in ran):
            trial.read(parent)
        return ran

    def _confirm(self) -> Confirmation:
        chosen = [self._trials[0], *leaders(self._trials, self._space)]
        again = [Trial(each.number, each.params, self._new_seeds, each.budget) for each in chosen]
        self._outputs.confirming(again)
        for trial in again:
            trial.read(self._folder / CONFIRM)
        # One by one, so that progress shows, unless that would leave cores idle.
        for batch in [again] if self._jobs.at_once > 1 else [[each] for each in again]:
            self._launch(batch, self._folder / CONFIRM, may_pause=False)
            self._outputs.confirmed(batch)
        return Confirmation(again)

    def _copy_to_storage(self) -> None:
        if storage := self._settings.storage:
            name = self._settings.study_name or self._folder.name
            sampling.copy_to_storage(self._trials, self._space, storage, name)
