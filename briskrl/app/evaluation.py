"""Evaluation passes during training, and the modes that use a saved policy."""

import csv
import io
from typing import Any

from briskrl.app import assembly
from briskrl.app.environments import make_envs, start_curriculum
from briskrl.app.outputs import open_outputs
from briskrl.app.routing import Router
from briskrl.app.run import Run
from briskrl.errors import notify
from briskrl.export import export_onnx
from briskrl.policy import Policy
from briskrl.reporting.aggregators import evaluation_metrics
from briskrl.reporting.terminal import TerminalLogger
from briskrl.sampling.evaluation import Player
from briskrl.seeding import evaluation_seed
from briskrl.storage.files import write_atomically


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


def evaluate_saved(run: Run, router: Router) -> None:
    """Play one pass with the policy at `load_path`, and list its episodes in `episodes.csv`."""
    path, state = router.checkpoints.find(
        router.config["load_path"], router.config["vec_normalize_path"]
    )
    run.director = start_curriculum(router, state["curriculum"])
    envs = run.envs = run.eval_envs = make_envs(run, router, evaluating=True)
    device = assembly.claim_device(run, router, envs, envs.num_envs)
    run.agent = assembly.build_agent(router, envs, device)
    run.eval_infos = router.call("build_infos_aggregator")
    router.call("load_checkpoint", run=run, path=path)
    open_outputs(run, router)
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


def export_saved(router: Router) -> dict[str, Any]:
    """Write the policy at `load_path` as ONNX: in `log_dir`, or without one beside its file."""
    file, state = router.checkpoints.find(
        router.config["load_path"], router.config["vec_normalize_path"]
    )
    path = (router.config["log_dir"] or file.parent) / "policy.onnx"
    export_onnx(Policy(assembly.rebuild_agent(router, state)), path)
    return {"status": "finished", "path": str(path)}
