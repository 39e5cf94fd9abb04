"""A run's dataset, which is read once, by the first part that asks for it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from briskrl.datasets.contract import Expected
from briskrl.datasets.dataset import Dataset
from briskrl.datasets.loading import load_dataset
from briskrl.datasets.settings import DatasetSettings
from briskrl.distributed import ranks_on_this_machine
from briskrl.envs.contract import Envs
from briskrl.errors import Mismatch, UserError, counted, notify
from briskrl.memory import require_memory
from briskrl.spaces.parts import Part
from briskrl.state import State


@dataclass
class DatasetSource:
    settings: DatasetSettings
    envs: Envs
    dataset: Dataset | None = None  # once it has been read

    def read(
        self,
        reader: str,
        parts: Sequence[Part] | None = None,
        needs_terminations: bool = True,
        needs_episodes: bool = True,
    ) -> Dataset:
        """Return `dataset.path`.

        Args:
            reader: what needs it, as the user would name that.
            parts: of the observation, if only some are needed.
        """
        settings, envs = self.settings, self.envs
        if not settings.path:
            raise UserError(
                f"{reader} needs dataset.path: a Minari id or folder, or a file of arrays."
            )
        if self.dataset is None:
            expected = Expected(
                envs.identity.time_limit,
                needs_terminations=needs_terminations,
                needs_episodes=needs_episodes,
            )
            checks = expected if settings.check else None
            wanted = None if settings.replay is True else parts
            self.dataset = load_dataset(settings.path, envs.layout, wanted, _require_room, checks)
            notify(f"the dataset has {_contents(self.dataset)}.")
        return self.dataset

    def read_with_actions(self, reader: str, **needs: bool) -> Dataset:
        dataset = self.read(reader, None, **needs)
        if dataset.actions is None or not len(dataset.steps):
            raise UserError(
                f"{reader} needs actions, and {dataset.name} has none. reward_model=gail learns"
                " from observations alone, with gail.inputs=pairs or final."
            )
        return dataset

    def unread(self) -> UserError:
        if self.settings.replay is False:
            return UserError(
                "With dataset.replay=false and no reward model, nothing reads dataset.path."
            )
        return UserError(
            "Nothing would read dataset.path. Add algorithm=bc to clone it, reward_model=gail to"
            " imitate it, or an off-policy algorithm to replay it. All are for one agent."
        )

    def describe(self, saved: State, resume_ignore: Collection[str]) -> State:
        """Return the provenance's entry. Refuse to continue on other data than `saved` records."""
        before = saved.get("dataset")
        if (dataset := self.dataset) is None:
            return {"dataset": before} if before else {}
        sizes = {"episodes": len(dataset.lengths), "steps": len(dataset.steps)}
        now = sizes | {"digest": dataset.digest()}
        if before and before != now and not {"dataset", "dataset.path"} & {*resume_ignore}:
            raise Mismatch(
                f"The dataset {dataset.name} has changed since the run began: it was {before}, and"
                f" is {now}. Give another log_dir; or to go on anyway, add resume_ignore=[dataset]."
            )
        return {"dataset": now}


def _require_room(size: int) -> None:
    require_memory(ranks_on_this_machine() * size, "it", "its number of episodes")


def _contents(dataset: Dataset) -> str:
    count = len(dataset.lengths)
    if not len(dataset.steps):
        return counted(count, "outcome")
    text = f"{counted(count, 'episode')} of {len(dataset.steps):,} steps in all"
    text += f", of which {dataset.terminated.sum():,} terminate"
    if dataset.rewards is None:
        return text
    return f"{text}, and a mean return of {dataset.rewards.sum(dtype=np.float64) / count:,.5g}"
