"""Connect a learner's replay buffer to the run: to its dataset, and to its folder."""

from briskrl.app.buffer_files import BufferFiles
from briskrl.app.job import Job
from briskrl.datasets.source import DatasetSource
from briskrl.errors import UserError
from briskrl.learner import Learner
from briskrl.replay.buffer import ReplayBuffer
from briskrl.replay.examples import ExamplePool
from briskrl.replay.prefill import prefill
from briskrl.rewards.learned import LearnedRewards
from briskrl.storage.chunks import BUFFER, ChunkFolder


def replay_buffer_of(learner: Learner) -> ReplayBuffer | ExamplePool | None:
    buffer = learner.replay_buffer
    return buffer if isinstance(buffer, ReplayBuffer | ExamplePool) else None


def use_dataset(
    job: Job, source: DatasetSource, learner: Learner, rewards: LearnedRewards | None
) -> None:
    """Fill a new run's replay buffer from the dataset, if asked. Refuse one that nothing reads."""
    buffer, path, choice = learner.replay_buffer, source.settings.path, source.settings.replay
    is_spare = path and source.dataset is None and not job.router.schema.is_named("dataset_path")
    is_wanted = choice is True or (choice == "auto" and is_spare)
    if is_wanted and isinstance(buffer, ReplayBuffer) and not learner.rollouts.num_games:
        if not job.folder.resume:
            if job.config["reward_weights"] and source.settings.check:
                raise UserError(
                    "A dataset has one reward a step, and its weights are not known. If it was"
                    " recorded with these reward_weights, add dataset.check=false."
                )
            dataset = source.read_with_actions("The replay buffer")
            if dataset.rewards is None and (rewards is None or rewards.weights.env):
                raise UserError(f"The replay buffer needs rewards, and {dataset.name} has none.")
            prefill(buffer.ring, dataset, rewards is not None and rewards.model.ends_at_time_limit)
    elif is_spare:
        raise source.unread()


def buffer_files_of(job: Job, learner: Learner) -> BufferFiles | None:
    if (buffer := replay_buffer_of(learner)) is None:
        return None
    folder = ChunkFolder(job.shared_folder, job.process.group.rank)
    may_drop_frames = BUFFER in job.config["resume_ignore"]
    return BufferFiles(buffer, folder, job.config["keep_checkpoints"], may_drop_frames)
