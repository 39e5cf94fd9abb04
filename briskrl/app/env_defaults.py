"""Defaults that depend on the kind of environment, and so are known only once it is built.

A new run stores them as its settings, so a resume and `load_path` find them as any others.
"""

from typing import cast

from briskrl.app.job import Job
from briskrl.app.routing import Router
from briskrl.errors import notify
from briskrl.policies import Policies
from briskrl.settings.layers import flatten


def apply_env_defaults(job: Job, policies: Policies, is_evaluated: bool) -> None:
    router, config = job.router, job.config
    if job.folder.resume:
        return
    has_goal = "best_metric" in router.given or config["stop_at"] is not None
    if policies.envs.identity.is_judged_by_success and is_evaluated and not has_goal:
        job.progress.best_metric = "eval/success"
        _set(job, "best_metric", "eval/success")
        notify("best.pt follows eval/success, as this simulator's returns do not rank policies.")
    if not config["load_path"]:  # which brings its own network, and has learnt already
        for key, value in router.method.defaults_for(policies).items():
            if _is_left_open(router, key):
                _set(job, key, value)


def _is_left_open(router: Router, key: str) -> bool:
    schema = router.schema
    layers = *schema.algorithm_defaults(), *schema.trainer_defaults()
    if key in router.given or any(key in flatten(each, schema.options) for each in layers):
        return False
    return bool(router.config[key] == schema.options[key].default)


def _set(job: Job, key: str, value: object) -> None:
    job.router.from_env[key] = value
    for settings in (job.config, job.settings, *job.router.routes.values()):
        if key in settings:
            cast(dict[str, object], settings)[key] = value
