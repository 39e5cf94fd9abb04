"""What is done with a saved policy: `mode=eval`, `mode=export` and `load_policy`."""

import csv
import io
from functools import partial

from briskrl.app import resources
from briskrl.app.building import build_agent
from briskrl.app.callbacks import Callbacks
from briskrl.app.checkpointing import Checkpointer
from briskrl.app.compatibility import needs_of, refuse_incompatible, shortfalls_of_envs
from briskrl.app.environments import evaluation_suites, make_envs, start_curriculum
from briskrl.app.job import Job
from briskrl.app.loading import list_differences, start_agent_from
from briskrl.app.metrics import Metrics
from briskrl.app.outputs import open_outputs
from briskrl.app.routing import Router
from briskrl.app.run import Run
from briskrl.envs.identity import about_normalizers
from briskrl.errors import notify, warn
from briskrl.export import export_onnx
from briskrl.policy import Policy
from briskrl.reporting.terminal import TerminalLogger
from briskrl.seeding import separate_randomness
from briskrl.spaces.layout import Layout
from briskrl.state import State
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import Summary


def evaluate_saved(job: Job, callbacks: Callbacks) -> None:
    """Play one pass with the policy at `load_path`, and list its episodes in `episodes.csv`."""
    with job.recording_failure():
        run = _build_evaluation(job, callbacks)
    on_end = partial(callbacks.fire, "on_end", run)
    with job.recording_failure(on_end):
        callbacks.fire("on_start", run)
        assert run.suites is not None
        run.suites.start(None, may_probe=job.config["eval_num_envs"] == "auto")
        metrics = job.router.call("evaluate", run=run)
        callbacks.fire("on_evaluation", run, metrics)
        job.reports.add_to_summary(metrics)
        job.router.call("report", run=run, frames=0, metrics=metrics)
        _list_episodes(run)
    job.conclude("finished", on_end)


def _build_evaluation(job: Job, callbacks: Callbacks) -> Run:
    router = job.router
    path, state = router.checkpoints.find_source(router.config)
    source = start_curriculum(router, state["curriculum"])
    envs = make_envs(router, job.process.resources, source.final, evaluating=True)
    needs = needs_of(job.config, source.is_active, buffer=None, ranks=1)
    refuse_incompatible(needs, shortfalls_of_envs(envs, envs, seeded=envs.seeds_each))
    agent = build_agent(router, envs, resources.claim_device(job, envs.layout, envs.num_envs))
    suites = evaluation_suites(router, envs, source)
    run = Run(
        job,
        agent=agent,
        envs=envs,
        learner=None,
        tasks=None,
        suites=suites,
        metrics=Metrics(suites.infos),
        checkpointer=Checkpointer(job, agent, {"callbacks": callbacks}),
    )
    router.call("load_checkpoint", run=run, path=path)
    list_differences(state, router, envs.identity)
    for line in about_normalizers(envs.identity):
        warn(line)
    job.provenance["environment"] = envs.identity.name
    open_outputs(job, envs.layout, callbacks, sampler=None)
    job.reports.loggers.append(TerminalLogger(frames=0, num_frames=None))
    return run


def _list_episodes(run: Run) -> None:
    columns = ("seed", "return", "length", "success", "finished")
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow([*columns, "suite"])
    for suite, episodes in run.eval_episodes.items():
        writer.writerows([*(episode[column] for column in columns), suite] for episode in episodes)
    write_atomically(run.log_dir / "episodes.csv", table.getvalue().encode())
    notify(f"each episode is listed in {run.log_dir / 'episodes.csv'}")


def export_saved(router: Router) -> Summary:
    """Write the policy at `load_path` as ONNX: in `log_dir`, or without one beside its file."""
    file, state = router.checkpoints.find_source(router.config)
    path = (router.config["log_dir"] or file.parent) / "policy.onnx"
    export_onnx(rebuild_policy(router, state), path, _wrappers_of(state))
    return {"status": "finished", "path": str(path), "log_dir": str(path.parent)}


def _wrappers_of(state: State) -> list[str]:
    """Return those that the policy was trained under. An older run has only its settings."""
    settings, built = state["settings"], state["provenance"].get("wrappers")
    if built is None:
        listed = settings.get("wrappers", [])
        built = [str(each["_target_"] if isinstance(each, dict) else each) for each in listed]
        built = ["AtariPreprocessing"] * settings.get("atari_preprocessing", False) + built
        built += ["FrameStackObservation"] * (settings.get("frame_stack", 1) > 1)
    frames = settings.get("frame_stack", 1)
    stack = f"FrameStackObservation (frame_stack={frames})"
    return [stack if name == "FrameStackObservation" and frames > 1 else name for name in built]


def rebuild_policy(router: Router, state: State) -> Policy:
    """Build a checkpoint's agent from its own record of the spaces."""
    device = resources.choose_device(router.config["device"], work=0)
    with separate_randomness(0):
        agent = build_agent(router, Layout.from_state_dict(state["layout"]), device)
    start_agent_from(agent, state, router)
    return Policy(agent, transposes="transposed_signature" in state)
