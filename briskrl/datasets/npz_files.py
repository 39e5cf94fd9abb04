"""Write a dataset as plain arrays in one .npz file."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from briskrl.datasets.contract import Episodes, Nested
from briskrl.spaces.tree import Path as KeyPath, Space, dotted, leaves, pick
from briskrl.storage.files import write_atomically, writing


def array_name(name: str, path: KeyPath) -> str:
    return f"{name}/{dotted(path)}" if path else name


class NpzWriter:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(
        self, observations: Space, actions: Space, episodes: Iterable[Episodes], description: str
    ) -> None:
        pieces: dict[str, list[np.ndarray]] = {}
        for each in episodes:
            terminations, truncations = each.terminations_and_truncations()
            arrays = {
                **{
                    array_name("observations", k): pick(each.observations, k)
                    for k, _ in leaves(observations)
                },
                **{array_name("actions", k): pick(each.actions, k) for k, _ in leaves(actions)},
                "rewards": each.rewards,
                "terminations": terminations,
                "truncations": truncations,
                "action_masks": each.masks,
            }
            for name, array in arrays.items():
                if array is not None:
                    pieces.setdefault(name, []).append(np.asarray(array))
        content = io.BytesIO()
        joined: dict[str, Nested] = {name: np.concatenate(each) for name, each in pieces.items()}
        np.savez_compressed(content, **joined)
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, content.getvalue())
