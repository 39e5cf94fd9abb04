"""Under torchrun, rank 0 has the run's folder. Each other rank works in a scratch folder."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from briskrl.app.routing import Config, Router
from briskrl.app.schema import Schema
from briskrl.distributed import ProcessGroup
from briskrl.errors import UserError, counted, quietly
from briskrl.seeding import derive_seed
from briskrl.settings.options import START
from briskrl.state import State
from briskrl.storage.checkpoints import Checkpoint, pack, write_checkpoint
from briskrl.storage.chunks import BUFFER
from briskrl.storage.folder import CHECKPOINT, RunFolder, with_sound_buffer

NO_OUTPUTS = dict.fromkeys(
    ("use_wandb", "tensorboard", "html_report", "render", "render_eval"), False
)


@contextmanager
def open_folder(
    router: Router, group: ProcessGroup, settings: Config
) -> Iterator[tuple[Router, RunFolder]]:
    """Yield this rank's router and folder. A scratch folder gets its rank's checkpoint."""
    config, find = router.config, router.checkpoints.find
    if group.rank == 0:
        own = RunFolder(
            config["log_dir"], config["keep_checkpoints"], partial(_find_resumable, router)
        )
        with closing(own) as folder:
            state = folder.resume.state if folder.resume else None
            if state and (before := 1 + len(state["ranks"])) != group.size:
                raise UserError(
                    f"{folder.path} was trained by {counted(before, 'rank')}, and cannot"
                    f" continue on {group.size}. To start from its weights, give it as load_path."
                )
            group.gather((settings, state))
            yield router, folder
        return

    no_state: State | None = None
    of_rank_0, state = group.gather((settings, no_state))[0]
    _refuse_other_settings(router.schema, group.rank, settings, of_rank_0)
    with tempfile.TemporaryDirectory(prefix="briskrl-") as scratch, quietly():
        path = Path(scratch)
        if state:
            write_checkpoint(path / CHECKPOINT, pack(state | state["ranks"][group.rank - 1]))
        seed = derive_seed(config["seed"], "rank", group.rank)
        with closing(RunFolder(path, keep_checkpoints=1, find=find)) as folder:
            yield router.replace(**NO_OUTPUTS, eval_interval=None, seed=seed, log_dir=path), folder


def _find_resumable(router: Router, folder: Path) -> Checkpoint:
    """Return the newest checkpoint that can continue. A finished run needs no replay buffer."""
    config, newest = router.config, router.checkpoints.find(folder)
    is_over = newest.state["frames"] >= (config["num_frames"] or math.inf)
    return newest if is_over or BUFFER in config["resume_ignore"] else with_sound_buffer(newest)


def _refuse_other_settings(schema: Schema, rank: int, own: Config, of_rank_0: Config) -> None:
    with_paths = {"env_kwargs", *schema.keys(START)}  # each machine has its own
    for key in own:
        may_differ = key in with_paths or (schema.is_free(key) and key != "num_frames")
        if not may_differ and repr(of_rank_0.get(key)) != repr(own[key]):
            raise UserError(f"Rank {rank} and rank 0 are given different {key}.")
