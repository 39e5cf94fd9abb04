"""The search as a Hydra sweeper. Hydra takes one only from a package of this name."""

from typing import ClassVar

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class Search(Sweeper):
    trainer: ClassVar[type]

    def __init__(self, **_: object) -> None:
        """The settings are read from the config."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        from briskrl.search.protocol import search  # it imports Optuna and matplotlib

        search(self.trainer, self, arguments)
