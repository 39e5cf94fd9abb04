"""Under torchrun, rank 0 has the run's folder. Each other rank works in a scratch folder."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from briskrl.app.routing import Router
from briskrl.distributed import ProcessGroup
from briskrl.errors import UserError, quietly
from briskrl.seeding import derive_seed
from briskrl.storage.checkpoints import pack, write_checkpoint
from briskrl.storage.folder import CHECKPOINT, RunFolder

_OUTPUTS = ("use_wandb", "tensorboard", "html_report", "render", "render_eval")
_FOLLOWER = {**dict.fromkeys(_OUTPUTS, False), "eval_interval": None}


@contextmanager
def own_folder(
    router: Router, group: ProcessGroup, settings: dict[str, Any]
) -> Iterator[RunFolder]:
    """Open this rank's folder. A follower's starts with its share of rank 0's checkpoint."""
    config = router.config
    settings = settings | {"num_frames": config["num_frames"]}
    with ExitStack() as stack:
        if group.rank == 0:
            folder = RunFolder(config["log_dir"], config["keep_checkpoints"])
            stack.enter_context(closing(folder))
            state = folder.resume and folder.resume[1]
            if state and (before := 1 + len(state["ranks"])) != group.size:
                raise UserError(
                    f"{folder.path} was trained by {before} rank{'s' * (before > 1)}, and cannot"
                    f" continue on {group.size}. To start from its weights, give it as load_path."
                )
            group.gather((settings, state))
        else:
            leading, state = group.gather((settings, None))[0]
            for key in settings.keys() - {"env_kwargs"}:  # those may hold a machine's own paths
                if repr(leading.get(key)) != repr(settings[key]):
                    raise UserError(f"Rank {group.rank} and rank 0 are given different {key}.")
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="briskrl-")))
            if state:
                write_checkpoint(path / CHECKPOINT, pack(state | state["ranks"][group.rank - 1]))
            seed = derive_seed(config["seed"], "rank", group.rank)
            changed = router.replace(**_FOLLOWER, seed=seed, log_dir=path)
            router.config.update(changed.config)
            router._routes = changed._routes
            stack.enter_context(quietly())
            folder = stack.enter_context(closing(RunFolder(path, keep_checkpoints=1)))
        yield folder
