"""What is done with a saved policy: `mode=eval` and `record`, and `load_policy`."""

import csv
import io
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from briskrl.app import recording, resources
from briskrl.app.building import build_agent
from briskrl.app.callbacks import Callbacks
from briskrl.app.checkpointing import Checkpointer
from briskrl.app.compatibility import needs_of, refuse_incompatible, shortfalls_of_envs
from briskrl.app.configuration import configure_policy
from briskrl.app.environments import make_envs, policies_of, start_curriculum
from briskrl.app.evaluation import evaluation_suites
from briskrl.app.job import Job
from briskrl.app.loading import list_differences, start_agent_from
from briskrl.app.metrics import Metrics
from briskrl.app.outputs import open_outputs
from briskrl.app.routing import Router
from briskrl.app.run import Run
from briskrl.as_in_sb3 import AsInSb3
from briskrl.envs.identity import about_normalizers
from briskrl.episodes import SUM
from briskrl.errors import notify, warn
from briskrl.games.policy import GamePolicy
from briskrl.games.views import SavedPolicyEnvs
from briskrl.policies import saved_policies
from briskrl.policy import Policy
from briskrl.reporting.terminal import TerminalLogger
from briskrl.seeding import separate_randomness
from briskrl.spaces.layout import Layout
from briskrl.state import State
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import EPISODES

AnyPolicy = Policy | GamePolicy


def evaluate_saved(job: Job, callbacks: Callbacks) -> None:
    """Play one pass with the policy at `load_path`, and list its episodes in `episodes.csv`.

    With mode=record, they are written as a dataset too.
    """
    with job.recording_failure():
        writer = recording.dataset_writer(job.router) if job.config["mode"] == "record" else None
        run = _build_evaluation(job, callbacks)
    on_end = partial(callbacks.fire, "on_end", run)
    with job.recording_failure(on_end):
        callbacks.fire("on_start", run)
        assert run.suites is not None
        run.suites.start(None, may_probe=job.config["eval_num_envs"] == "auto")
        if writer:
            metrics = recording.record(job.router, run, writer)
            job.reports.latest["dataset"] = str(writer.path)
        else:
            metrics = job.router.call("evaluate", run=run)
        callbacks.fire("on_evaluation", run, metrics)
        job.reports.add_to_summary(metrics)
        job.router.call("report", run=run, frames=0, metrics=metrics)
        _list_episodes(run)
    job.conclude("finished", on_end)


def _build_evaluation(job: Job, callbacks: Callbacks) -> Run:
    router = job.router
    path, state = checkpoint = router.checkpoints.find_source(router.config)
    source = start_curriculum(router, checkpoint)
    envs = make_envs(router, job.process.resources, source.final, evaluating=True)
    needs = needs_of(job.config, source.is_active, buffer=None, ranks=1)
    refuse_incompatible(needs, shortfalls_of_envs(envs, envs, seeded=envs.seeds_each))
    policies = policies_of(router, envs)
    views = policies.views()
    layout = next(iter(views.values())).layout
    device = resources.claim_device(job, layout, envs.num_envs, envs.device)
    policies.agents |= {name: build_agent(router, view, device) for name, view in views.items()}
    suites = evaluation_suites(router, envs, source, policies)
    run = Run(
        job,
        policies=policies,
        learner=None,
        tasks=None,
        suites=suites,
        metrics=Metrics(suites.infos),
        checkpointer=Checkpointer(job, policies, {"callbacks": callbacks}),
    )
    router.call("load_checkpoint", run=run, path=path)
    list_differences(state, router, envs.identity)
    for line in about_normalizers(envs.identity):
        warn(line)
    job.provenance["environment"] = envs.identity.name
    for line in policies.describe():
        notify(line)
    open_outputs(job, layout, callbacks, sampler=None)
    job.reports.loggers.append(TerminalLogger(frames=0, num_frames=None, is_training=False))
    return run


def _list_episodes(run: Run) -> None:
    columns = ("seed", "return", "length", "success", "finished")
    further = run.policies.episode_columns
    table = io.StringIO()
    writer = csv.writer(table)
    sums = [SUM + key for key in run.envs.layout.encoding.step_infos]
    writer.writerow([*columns, "suite", *further, *sums])
    for suite, episodes in run.eval_episodes.items():
        for each in episodes:
            row = [*(each[x] for x in columns), suite, *(each[x] for x in further)]
            writer.writerow(row + [each.info.get(key, 0) for key in sums])
    write_atomically(run.log_dir / EPISODES, table.getvalue().encode())
    notify(f"each episode is listed in {run.log_dir / EPISODES}")


def load_policy(owner: type, path: str | Path, settings: Mapping[str, object]) -> AnyPolicy:
    router, checkpoint = configure_policy(owner, path, settings)
    return rebuild_policy(router, checkpoint.state)


def rebuild_policy(router: Router, state: State) -> AnyPolicy:
    """Build a checkpoint's agents from its own record of the spaces."""
    if "game" not in state:
        return _rebuild(router, state)
    policies = {name: _rebuild(router, own, name) for name, own in saved_policies(state).items()}
    return GamePolicy(policies, state["game"], router.method.search())


def _rebuild(router: Router, state: State, name: str | None = None) -> Policy:
    layout = Layout.from_state_dict(state["layout"])
    envs = (
        layout if name is None else SavedPolicyEnvs(layout, name, state["game"]["policies"][name])
    )
    device = resources.choose_device(router.config["device"], work=0)
    with separate_randomness(0):
        agent = build_agent(router, envs, device)
    start_agent_from(agent, state, router, env=None)
    return Policy(agent, AsInSb3(layout, state["settings"]) if "is_sb3" in state else None)
