"""The section `dataset`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from briskrl.settings.options import option


# fmt: off
@dataclass
class DatasetSettings:
    """Demonstrations."""

    section = "dataset"
    needs = staticmethod(lambda run: run.dataset_path)
    path: str | Path | None = option(None, "The demonstrations to learn from, or the output of mode=record: a Minari id or folder, or an .npz file. D4RL's, d3rlpy's, imitation's and SB3's files are read too.")
    check: bool = option(True, "Hold the dataset's episodes to its observations and to the time limit, and refuse a contradiction. false takes its flags as they stand, and dones as terminations.")
    replay: bool | Literal["auto"] = option("auto", "Prefill the replay buffer with the dataset. auto does so unless a reward model uses the dataset.")
# fmt: on
