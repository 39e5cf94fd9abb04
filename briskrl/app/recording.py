"""`mode=record`: write a policy's episodes as a dataset."""

from collections.abc import Iterator
from pathlib import Path

from briskrl.app.routing import Router
from briskrl.app.run import Run
from briskrl.datasets.contract import Episodes
from briskrl.datasets.loading import is_npz
from briskrl.datasets.minari_files import MinariWriter
from briskrl.datasets.npz_files import NpzWriter
from briskrl.datasets.recording import Recorder, recorded_space
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.errors import UserError, counted, notify
from briskrl.sampling.evaluation import EvaluationSampler
from briskrl.seeding import derive_seed
from briskrl.spaces.text import noting_texts


def dataset_writer(router: Router) -> MinariWriter | NpzWriter:
    name = router.config["dataset_path"] or router.config["log_dir"] / "dataset"
    if Path(name).suffix.lower() in (".npy", ".pkl", ".pt", ".csv", ".h5", ".hdf5", ".json"):
        raise UserError(f"dataset.path={name} must be a folder, a Minari id, or end in .npz.")
    is_arrays = is_npz(name)
    writer = NpzWriter(Path(name).expanduser().absolute()) if is_arrays else MinariWriter(name)
    if writer.path.exists():
        raise UserError(f"{writer.path} exists, and is kept. Give another dataset.path.")
    return writer


def record(router: Router, run: Run, writer: MinariWriter | NpzWriter) -> dict[str, float]:
    """Write the episodes of the final task, and return their metrics.

    Their seeds are not evaluation's, or a policy cloned from them would be judged on its own data.
    """
    config, suites, envs = router.config, run.suites, run.envs
    assert suites is not None
    count, task = config["eval_episodes"], suites.curriculum.final
    seeds = config["eval_seeds"] or [derive_seed(config["seed"], "record", n) for n in range(count)]
    played: list[Episode] = []
    copies = 1 if envs.layout.observations.texts else suites.copies

    def play() -> Iterator[Episodes]:
        with noting_texts() as texts:
            recorder, criterion = Recorder(envs, texts), SuccessCriterion(config["success_return"])
            how = config["eval_steps"], config["eval_deterministic"], copies, recorder
            sampler = EvaluationSampler(run.agent, envs, criterion, *how, suites.on_tape)
            for episodes in sampler.play_in_turns(seeds, suites.tasks.number(task)):
                played.extend(episodes)
                yield from recorder.episodes()

    description = f"{envs.identity.name}, played by a policy that briskrl loaded."
    writer.write(recorded_space(envs.layout), envs.action_space, play(), description)
    notify(f"recorded {counted(len(played), 'episode')} in {writer.path}")
    run.eval_episodes[""] = played
    return suites.metrics(run.eval_episodes)
