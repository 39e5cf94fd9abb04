"""Where a run's reports go, and what it says as it starts."""

from functools import partial

from briskrl.app.callbacks import Callbacks
from briskrl.app.environments import task_variant
from briskrl.app.job import Job
from briskrl.app.rendering import Renderer
from briskrl.app.run import Run
from briskrl.app.transformations import transformations
from briskrl.app.trial import SCORE, TrialLogger
from briskrl.envs.identity import about_normalizers
from briskrl.errors import counted, notify, warn
from briskrl.interfaces import Sampler
from briskrl.reporting.loggers import JsonLinesLogger, TensorBoardLogger
from briskrl.reporting.report import ReportWriter
from briskrl.reporting.terminal import TerminalLogger
from briskrl.reporting.wandb_logger import WandbLogger
from briskrl.seeding import separate_randomness
from briskrl.settings import hydra_job
from briskrl.settings.layers import nest_by_name
from briskrl.spaces.layout import Layout
from briskrl.storage.folder import METRICS


def open_outputs(job: Job, layout: Layout, callbacks: Callbacks, sampler: Sampler | None) -> None:
    """Open the loggers, and the renderer if one is wanted."""
    config, folder, loggers = job.config, job.folder, job.reports.loggers
    if config["render"] or config["render_eval"]:
        variant = partial(task_variant, job.router)
        callbacks.add(job.router.build(Renderer, variant, sampler, job.progress, loggers))
    resumed_at = job.progress.frames if folder.resume else None
    if job.progress.pending:  # its row is yet to be written
        resumed_at = job.progress.frames - 1
    loggers.append(JsonLinesLogger(folder.path / METRICS, resumed_at))
    if hydra_job.is_trial():
        loggers.append(TrialLogger(job))
    else:  # a trial may be continued alone
        job.reports.latest.pop(SCORE, None)
    with separate_randomness(0):  # whatever these libraries draw must not move the run's generators
        if config["use_wandb"]:
            recorded = dict(job.settings_in_effect)
            loggers.append(WandbLogger(folder.path, folder.run_id, config, recorded))
        if config["tensorboard"]:
            loggers.append(TensorBoardLogger(folder.path / "tensorboard", resumed_at))
    if config["html_report"]:
        named = nest_by_name(job.settings_in_effect, job.router.schema.options)
        loggers.append(
            ReportWriter(folder.path, layout.actions, named, job.provenance, job.reports.summary)
        )


def announce(job: Job, run: Run) -> None:
    """Say how the run computes, and from then on show its progress."""
    envs, backend, group = run.envs, run.learner.backend_info, job.process.group
    name = "torch, in PyTorch" if backend.name == "torch" else backend.name
    threads = counted(backend.threads, "thread")
    notify(f"backend {name} ({backend.reason}); {run.rollouts.device}, {threads}.")
    notify(
        f"{envs.num_envs} x {envs.identity.name} in {envs.description}; writing to {run.log_dir}"
    )
    if changes := list(transformations(run.agent, envs.identity)):
        notify(f"{'; '.join(changes)}.")
    for line in run.policies.describe():
        notify(line)
    for line in about_normalizers(envs.identity):
        warn(line)
    actions = run.agent.layout.actions
    for problem in filter(None, (actions.about_precision(), actions.about_one_bound())):
        warn(problem)
    if group.size > 1:
        notify(f"that is on each of {group.size} ranks.")
    if group.rank == 0:
        budget, best_metric = job.config["num_frames"], job.config["best_metric"]
        job.reports.loggers.append(
            TerminalLogger(run.frames, budget, best_metric, is_brief=hydra_job.is_trial())
        )
