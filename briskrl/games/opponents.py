"""From a setting to an opponent: random play, a saved run, or a function."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from briskrl.backends.engine import BackendOptions
from briskrl.envs.games.record import GameRecord
from briskrl.errors import UserError, did_you_mean
from briskrl.games.players import FunctionPlayer, NetworkPlayer, Player, RandomPlayer
from briskrl.games.policy import GamePolicy
from briskrl.imports import locate
from briskrl.settings.stored_form import plain
from briskrl.state import State
from briskrl.storage.checkpoints import pack, write_checkpoint
from briskrl.storage.folder import CHECKPOINT
from briskrl.storage.sources import CheckpointReader

_OF_A_POLICY = {"frames", "settings", "provenance", "probes", "game", "policies"}
_OF_A_POLICY |= {"agent", "agent_class", "layout", "signature"}


@dataclass
class Opponents:
    """A resume meets the same opponents, whatever has become of their folders.

    Attributes:
        earlier, saved: by their settings, those that are saved runs, as files: in the checkpoint
            that is resumed, and in this run.
    """

    load_policy: Callable[[Path], object]
    earlier: State = field(default_factory=dict)
    saved: State = field(default_factory=dict)
    functions: dict[str, object] = field(default_factory=dict)

    def player(
        self, given: object, record: GameRecord, num_games: int, options: BackendOptions
    ) -> Player:
        if given == "random":
            return RandomPlayer(record)
        saved = None
        if isinstance(given, str | Path):
            saved = (self.earlier | self.saved).get(plain(given))
            if saved is None and (path := Path(given).expanduser()).exists():
                saved = _copy_of(path)
        if saved:
            self.saved[plain(given)] = saved
            given, name = self._load(saved), saved["name"]
        else:
            given = locate(given) if isinstance(given, str) and ":" in given else given
            function = getattr(given, "func", given)
            name = getattr(function, "__name__", type(given).__name__).strip("<>")
        if isinstance(given, GamePolicy):
            agents = {key: policy.agent for key, policy in given.policies.items()}
            player = NetworkPlayer(name, given.seats_in(record), agents, num_games, options=options)
            player.refresh()
            return player
        if not callable(given):
            hint = did_you_mean(given, ["random"]) if isinstance(given, str) else ""
            raise UserError(
                f"The opponent {given} is not random, a run on a game that exists, or a function"
                f" such as my_module:play.{hint}"
            )
        self.functions[f"opponent {name}"] = given
        return FunctionPlayer(name, given, record)

    def _load(self, saved: State) -> object:
        saved["file"].flags.writeable = False  # so that no snapshot copies it
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"{Path(saved['name']).name}.pt")
            saved["file"].tofile(file)
            return self.load_policy(file)


def _copy_of(path: Path) -> State:
    """Return a saved opponent's name, and its policy as the bytes of a checkpoint."""
    state = CheckpointReader().find_source({"load_path": path}).state
    if "game" not in state:
        raise UserError(f"The opponent {path} was not trained on a game of several agents.")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, CHECKPOINT)
        write_checkpoint(file, pack({key: state[key] for key in _OF_A_POLICY}))
        content = np.fromfile(file, np.uint8)
    name = path.resolve().parent.name if path.is_file() else path.resolve().name
    return {"name": name, "file": content}
