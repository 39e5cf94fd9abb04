"""Call a run's callbacks, and save those that have state."""

import inspect
from collections.abc import Callable

from briskrl.app.run import Run
from briskrl.envs.wrapping import kinds_of
from briskrl.errors import UserError, did_you_mean
from briskrl.imports import instantiate
from briskrl.state import State, Stateful

EVENTS = ("on_start", "on_episode", "on_rollout", "on_update", "on_evaluation", "on_end")


class Callbacks:
    """A run's callbacks, as one part."""

    def __init__(self, callbacks: list[object]) -> None:
        """Take the config's list: objects, classes, or mappings with a `_target_`."""
        built = instantiate(callbacks)
        self._callbacks = [each() if isinstance(each, type) else each for each in built]
        self._listeners: dict[str, list[tuple[Callable[..., object], bool]]] = {
            event: [] for event in EVENTS
        }
        for callback in self._callbacks:
            self.add(callback)

    @property
    def objects(self) -> list[object]:
        return self._callbacks

    def add(self, callback: object) -> None:
        """Have a callback called. Only those given to the constructor are saved."""
        events = [name for name in dir(callback) if name.startswith("on_")]
        if not events:
            raise UserError(
                f"{callback!r} in callbacks is not a Callback. In a config, write"
                " callbacks=[{_target_:my_module.MyCallback}]."
            )
        if "BaseCallback" in kinds_of(callback):
            raise UserError(
                f"{type(callback).__name__} is a callback of SB3's, and needs its model. Evaluation"
                " and checkpoints are built in; for anything else, subclass briskrl.Callback."
            )
        for event in events:
            method = getattr(callback, event)
            if getattr(getattr(method, "__func__", None), "__module__", "") == "briskrl.callbacks":
                continue  # the base class's, which does nothing
            if event in EVENTS:
                self._listeners[event].append((method, _takes_two(method)))
            elif callable(method) and (hint := did_you_mean(event, EVENTS)):
                raise UserError(f"{type(callback).__name__}.{event} would never be called.{hint}")

    def listens_to(self, event: str) -> bool:
        return bool(self._listeners[event])

    def fire(self, event: str, run: Run, *details: object) -> None:
        for method, takes_details in self._listeners[event]:
            if takes_details:
                method(run, *details)
            else:
                method(run)

    def _stateful(self) -> dict[str, Stateful]:
        names = [type(callback).__name__ for callback in self._callbacks]
        return {
            f"{name}.{names[:position].count(name)}": callback
            for position, (name, callback) in enumerate(zip(names, self._callbacks, strict=True))
            if hasattr(callback, "state_dict")
        }

    def state_dict(self) -> State:
        return {name: callback.state_dict() for name, callback in self._stateful().items()}

    def load_state_dict(self, state: State) -> None:
        for name, callback in self._stateful().items():
            if name in state:
                callback.load_state_dict(state[name])


def _takes_two(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind(None, None)
    except TypeError:
        return False
    return True
