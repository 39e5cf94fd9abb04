"""Where a run's reports go."""

from functools import partial

from briskrl.app.environments import task_variant
from briskrl.app.routing import Router
from briskrl.app.run import Run
from briskrl.errors import UserError
from briskrl.reporting.loggers import JsonLinesLogger, TensorBoardLogger
from briskrl.reporting.rendering import Renderer
from briskrl.reporting.report import ReportWriter
from briskrl.reporting.wandb_logger import WandbLogger
from briskrl.seeding import separate_randomness
from briskrl.storage.folder import METRICS


def open_outputs(run: Run, router: Router) -> None:
    """Open the loggers, and the renderer if one is wanted."""
    config, resumed_at = router.config, run.frames if run.resumed else None
    if config["render"] or config["render_eval"]:
        renderer = router.build(Renderer, partial(task_variant, router))
        is_seeded = run.sampler.dealer.seeded if renderer.shows_training else run.envs.seeds_each
        if not is_seeded:
            raise UserError(
                "Rendering plays an episode again from its seed. It needs single environments, and"
                " for training episodes also seed_episodes=true."
            )
        run.callbacks.add(renderer)
    run.metrics_file = JsonLinesLogger(run.log_dir / METRICS, resumed_at)
    run.loggers.append(run.metrics_file)
    with separate_randomness(0):  # whatever these libraries draw must not move the run's generators
        if config["use_wandb"]:
            run.loggers.append(WandbLogger(run.log_dir, run.folder.run_id, run.settings))
        if config["tensorboard"]:
            run.loggers.append(TensorBoardLogger(run.log_dir / "tensorboard", resumed_at))
    if config["html_report"]:
        run.loggers.append(ReportWriter(run.log_dir, run.envs.layout.actions))
