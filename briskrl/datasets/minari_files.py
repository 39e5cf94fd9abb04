"""Minari's datasets, through Minari itself."""

import re
import shutil
import string
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from gymnasium import spaces

from briskrl.datasets.contract import AS_MARKED, Episodes
from briskrl.errors import UserError, notify
from briskrl.extras import require
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Path as KeyPath, Space, dotted, is_text, leaves, pick
from briskrl.storage.files import writing

_ID = re.compile(r"([\w-]{2,}/)*[\w-]+-v\d+")
_LONGEST_TEXT = 65_536
_LEAST_CONTRAST = 64  # JPEG moves a byte by up to some tens


def folder_of(name: str | Path) -> Path:
    """Return a dataset's folder. An id's is under Minari's root, unless that path exists here."""
    path = Path(name).expanduser()
    if isinstance(name, Path) or path.exists() or not _ID.fullmatch(name):
        return path.absolute()
    require("minari", "minari", f"The dataset {name}")
    from minari.storage import get_dataset_path

    return get_dataset_path(name)


class MinariReader:
    """See `Reader`. Nothing is downloaded, and the environment that it names is never built."""

    scratch_bytes = 0

    def __init__(self, name: str | Path, checks: bool) -> None:
        folder, self._checks = folder_of(name), checks
        if not folder.exists():
            hint = f" To fetch it: minari download {name}" if _ID.fullmatch(str(name)) else ""
            raise UserError(f"there is nothing at {folder}.{hint}")
        data = folder / "data" if (folder / "data").is_dir() else folder
        if not (data / "metadata.json").exists():
            raise UserError(
                "it is no .npz, .hdf5 or .pkl file, and no folder of Minari or imitation."
            )
        for module in ("minari", "h5py"):
            require(module, "minari", "Reading it")
        from minari import MinariDataset
        from minari.dataset.minari_storage import MinariStorage

        if not {"observation_space", "action_space"} <= set(MinariStorage.read_raw_metadata(data)):
            raise UserError(
                "its metadata lacks the spaces. Minari would import the code that it names in"
                " order to find them, so it is not read."
            )
        self._dataset = MinariDataset(data)
        self.observation_space: Space = self._dataset.observation_space
        self.action_space: Space | None = self._dataset.action_space
        self.slots = self._dataset.total_steps + self._dataset.total_episodes

    def describe(self) -> str:
        return f"observations {self.observation_space} and actions {self.action_space}"

    def read(self) -> Iterator[Episodes]:
        contrasts = dict.fromkeys(self._jpeg_parts() if self._checks else (), 0)
        for episode in self._dataset.iterate_episodes():
            for path, contrast in contrasts.items():
                contrasts[path] = max(contrast, int(np.ptp(pick(episode.observations, path))))
            if self._checks and episode.terminations[:-1].any():
                raise UserError(
                    f"its terminations are true at step {episode.terminations.argmax():,} of"
                    f" episode {episode.id}, which goes on for {len(episode):,} steps. {AS_MARKED}"
                )
            rows = len(pick(episode.observations, next(leaves(self.observation_space))[0]))
            if rows != len(episode) + 1:
                raise UserError(
                    f"its episode {episode.id} has {rows:,} observations for {len(episode):,}"
                    " steps. It needs the first observation, and then that after each step."
                )
            masks = (episode.infos or {}).get(MASK_KEY)
            yield Episodes(
                episode.observations,
                episode.actions,
                episode.rewards,
                lengths=np.array([len(episode)]),
                terminated=np.array([episode.terminations[-1:].any()]),
                masks=None if masks is None else np.asarray(masks),
            )
        for path, contrast in contrasts.items():
            name = f"observation {dotted(path)}".strip()
            if contrast < _LEAST_CONTRAST:
                raise UserError(
                    f"Minari has stored its {name} as JPEG, and the values differ by at most"
                    f" {contrast}, so those of a grid of codes are lost. Record it again with"
                    f" jpeg_encoding=False. {AS_MARKED}"
                )
            notify(f"the dataset's {name} was stored as JPEG, which suits only a picture.")

    def _jpeg_parts(self) -> list[KeyPath]:
        from minari.dataset.minari_storage import is_image_space

        if not self._dataset.storage.jpeg_encoding:
            return []
        return [path for path, leaf in leaves(self.observation_space) if is_image_space(leaf)]


class MinariWriter:
    """Pictures are kept exactly, and not as JPEG. The folder appears once it is complete."""

    def __init__(self, name: str | Path) -> None:
        for module in ("minari", "h5py"):
            require(module, "minari", "A dataset that is no .npz file")
        self.path = folder_of(name)
        self._id = str(name)
        if not _ID.fullmatch(self._id):
            self._id = re.sub(r"[^\w-]", "_", self.path.name)
            if not _ID.fullmatch(self._id):
                self._id += "-v0"

    def write(
        self, observations: Space, actions: Space, episodes: Iterable[Episodes], description: str
    ) -> None:
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage

        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            scratch = Path(tempfile.mkdtemp(prefix=f".{self.path.name}.", dir=self.path.parent))
        try:
            partial = scratch / "dataset"
            partial.mkdir()
            storage = MinariStorage.new(
                partial / "data", _storable(observations), _storable(actions), jpeg_encoding=False
            )
            facts = {"dataset_id": self._id, "minari_version": minari.__version__}
            storage.update_metadata(facts | {"description": description})
            for each in episodes:
                assert each.rewards is not None
                terminations, truncations = each.terminations_and_truncations()
                buffer = EpisodeBuffer(
                    seed=each.seed,
                    observations=each.observations,
                    actions=each.actions,
                    rewards=list(each.rewards),
                    terminations=list(terminations),
                    truncations=list(truncations),
                    infos={} if each.masks is None else {MASK_KEY: each.masks},
                )
                with writing(self.path):
                    storage.update_episodes([buffer])
            with writing(self.path):
                partial.rename(self.path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _storable(space: Space) -> Space:
    """Return it with any text as Gymnasium's own. Refuse keys that HDF5 would change."""
    if isinstance(space, spaces.Dict):
        if odd := [key for key in space if not isinstance(key, str) or "/" in key]:
            raise UserError(f"Minari cannot store the key {odd[0]!r}. Give a path ending in .npz.")
        return spaces.Dict([(key, _storable(child)) for key, child in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_storable, space.spaces))
    if is_text(space) and not isinstance(space, spaces.Text):
        return spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    return space
