"""Evaluation passes, during training and for `mode=eval`."""

import csv
import io
from typing import Any

from briskrl.errors import UserError, did_you_mean, notify
from briskrl.reporting.aggregators import evaluation_metrics
from briskrl.reporting.terminal import TerminalLogger
from briskrl.runs import assembly
from briskrl.runs.environments import make_envs, start_curriculum
from briskrl.runs.files import write_atomically
from briskrl.runs.folder import find_checkpoint
from briskrl.runs.run import Run
from briskrl.sampling.evaluation import Player
from briskrl.seeding import evaluation_seed
from briskrl.settings.routing import Router, is_overridden


def play_suites(
    run: Run, player: Player, suites: dict[str, Any], seed: int, count: int, seeds: list[int] | None
) -> dict[str, float]:
    """Play the default task and each suite, and return the metrics of all."""
    metrics: dict[str, float] = {}
    named = {str(name): task for name, task in suites.items()}
    for suite, task in {"": run.director.final, **named}.items():
        chosen = seeds or [evaluation_seed(seed, suite, number) for number in range(count)]
        episodes = run.eval_episodes[suite] = player.play(chosen, run.eval_tasks.number(task))
        for episode in episodes:
            episode.task = task
        metrics |= evaluation_metrics(
            episodes, run.eval_infos, f"eval/{suite}/" if suite else "eval/"
        )
    return metrics


def check_best_metric(router: Router, metrics: dict[str, float]) -> None:
    """Refuse, at the first pass, an evaluation metric that no later pass could report."""
    name = router.config["best_metric"].lstrip("-")
    may_come = "success" in name or "/info/" in name or router.config["callbacks"]
    may_come = may_come or is_overridden(router.owner, "evaluate")
    if name.startswith("eval/") and name not in metrics and not may_come:
        raise UserError(f"A pass does not report best_metric={name}.{did_you_mean(name, metrics)}")


def evaluate_saved(run: Run, router: Router) -> None:
    """Play one pass with the policy at `load_path`, and list its episodes in `episodes.csv`."""
    path, state = find_checkpoint(router.config["load_path"])
    run.director = start_curriculum(router, state["curriculum"])
    envs = run.envs = run.eval_envs = make_envs(run, router, evaluating=True)
    device = assembly.claim_device(run, router, envs, envs.num_envs)
    run.agent = assembly.build_agent(router, envs, device)
    run.eval_infos = router.call("build_infos_aggregator")
    router.call("load_checkpoint", run=run, path=path)
    assembly.open_outputs(run, router)
    run.loggers.append(TerminalLogger(0, None))
    run.start()
    metrics = router.call("evaluate", run=run)
    run.callbacks.fire("on_evaluation", run, metrics)
    run.remember(metrics)
    router.call("report", run=run, frames=0, metrics=metrics)

    columns = ("seed", "return", "length", "success", "finished")
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow([*columns, "suite"])
    for suite, episodes in run.eval_episodes.items():
        writer.writerows([*(episode[column] for column in columns), suite] for episode in episodes)
    write_atomically(run.log_dir / "episodes.csv", table.getvalue().encode())
    notify(f"each episode is listed in {run.log_dir / 'episodes.csv'}")
