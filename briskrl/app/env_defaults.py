"""Defaults that depend on the kind of environment, and so are known only once it is built.

A new run stores them as its settings, so a resume and `load_path` find them as any others.
"""

from typing import cast

from briskrl.app.job import Job
from briskrl.app.routing import Router
from briskrl.errors import notify
from briskrl.policies import Policies


def apply_env_defaults(job: Job, policies: Policies, is_evaluated: bool) -> None:
    router, config = job.router, job.config
    if job.folder.resume:
        return
    has_goal = "best_metric" in router.given or config["stop_at"] is not None
    if policies.envs.identity.is_judged_by_success and is_evaluated and not has_goal:
        job.progress.best_metric = "eval/success"
        _set(job, "best_metric", "eval/success")
        notify("best.pt follows eval/success, as this simulator's returns do not rank policies.")
    # Under tanh, self-play settles on its moves before it has learnt to read a board. Where a
    # reward must first be found, ReLU explores less, so it is no default for other tasks.
    if policies.take_turns and _has_default_activation(router):
        _set(job, "activation", "relu")


def _has_default_activation(router: Router) -> bool:
    """A loaded policy keeps its own, and an experiment was tuned with the one that it has."""
    schema = router.schema
    chosen = router.given, *schema.algorithm_defaults(), *schema.trainer_defaults()
    is_chosen = any("activation" in each for each in chosen)
    is_default = router.config["activation"] == schema.options["activation"].default
    return is_default and not (is_chosen or router.of_experiment or router.config["load_path"])


def _set(job: Job, key: str, value: str) -> None:
    for settings in (job.config, job.settings, *job.router.routes.values()):
        if key in settings:
            cast(dict[str, object], settings)[key] = value
