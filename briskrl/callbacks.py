"""Callbacks: your own code, run between the phases of training."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from briskrl.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from briskrl.app.run import Run
    from briskrl.sampling.episodes import Episode

EVENTS = ("on_start", "on_episode", "on_rollout", "on_update", "on_evaluation", "on_end")


class Callback:
    """Override the methods that you need. Any of them may leave out its second parameter.

    A callback that has `state_dict` and `load_state_dict` is saved with the run.
    """

    def on_start(self, run: "Run") -> None:
        """Before the first step of this process; on a resume, after the state has been loaded."""

    def on_episode(self, run: "Run", episode: "Episode") -> None:
        """After a rollout, once for each training episode that ended in it."""

    def on_rollout(self, run: "Run", rollouts: Any) -> None:
        """After a rollout, before it is learnt from."""

    def on_update(self, run: "Run", metrics: dict[str, float]) -> None:
        """After an update, with its `loss/` metrics."""

    def on_evaluation(self, run: "Run", metrics: dict[str, float]) -> None:
        """After an evaluation pass, with its `eval/` metrics."""

    def on_end(self, run: "Run", summary: dict[str, Any]) -> None:
        """When the run has finished, been interrupted or failed: see `summary["status"]`."""


class Callbacks:
    """A run's callbacks, as one part."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = [each() if isinstance(each, type) else each for each in callbacks]
        self._listeners: dict[str, list[tuple[Any, bool]]] = {event: [] for event in EVENTS}
        for callback in self._callbacks:
            self.add(callback)

    def add(self, callback: Any) -> None:
        """Have a callback called. Only those given to the constructor are saved."""
        events = [name for name in dir(callback) if name.startswith("on_")]
        if not events:
            raise UserError(
                f"{callback!r} in callbacks is not a Callback. In a config, write"
                " callbacks=[{_target_:my_module.MyCallback}]."
            )
        for event in events:
            method = getattr(callback, event)
            if event in EVENTS:
                self._listeners[event].append((method, _takes_two(method)))
            elif callable(method) and (hint := did_you_mean(event, EVENTS)):
                raise UserError(f"{type(callback).__name__}.{event} would never be called.{hint}")

    def fire(self, event: str, run: "Run", *details: Any) -> None:
        for method, takes_details in self._listeners[event]:
            method(run, *(details if takes_details else ()))

    def _stateful(self) -> dict[str, Any]:
        names = [type(callback).__name__ for callback in self._callbacks]
        return {
            f"{name}.{names[:position].count(name)}": callback
            for position, (name, callback) in enumerate(zip(names, self._callbacks, strict=True))
            if hasattr(callback, "state_dict")
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, callback in self._stateful().items():
            if name in state:
                callback.load_state_dict(state[name])


def _takes_two(method: Any) -> bool:
    try:
        inspect.signature(method).bind(None, None)
    except TypeError:
        return False
    return True
