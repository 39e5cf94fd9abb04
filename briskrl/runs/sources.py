"""What `load_path` may name: a run's folder, a checkpoint, or an SB3 zip."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from briskrl.errors import UserError
from briskrl.runs.folder import find_checkpoint
from briskrl.runs.sb3_files import is_sb3_zip, read_sb3


def find_source(config: Mapping[str, Any], quiet: bool = False) -> tuple[Path, dict[str, Any]]:
    """Return the file at `load_path`, and its contents as a checkpoint's."""
    path, vec_normalize = config["load_path"], config.get("vec_normalize_path")
    if not path.exists() and (zipped := path.with_name(f"{path.name}.zip")).exists():
        path = zipped  # SB3 adds the suffix as it saves
    if is_sb3_zip(path):
        return path, read_sb3(path, vec_normalize)
    if vec_normalize:
        raise UserError(f"vec_normalize_path goes with an SB3 zip, and {path} is not one.")
    return find_checkpoint(path, quiet)
