"""Call a run's callbacks, and save those that have state."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple

from briskrl.app.progress import Pending
from briskrl.app.run import Run
from briskrl.definitions import as_function, names_in
from briskrl.envs.wrapping import kinds_of
from briskrl.errors import UserError, did_you_mean
from briskrl.imports import instantiate, locate
from briskrl.state import State

EVENTS = [
    f"on_{x}" for x in ("start", "episode", "rollout", "targets", "update", "evaluation", "end")
]


class _Listener(NamedTuple):
    name: str
    method: Callable[..., object]
    takes_details: bool

    def __call__(self, run: Run, *details: object) -> None:
        if self.takes_details:
            self.method(run, *details)
        else:
            self.method(run)


class Callbacks:
    """A run's callbacks, as one part.

    Attributes:
        by_name: those of the config, each as its class and its number among those of that class.
    """

    def __init__(self, callbacks: list[object]) -> None:
        """Take the config's list: objects, classes, import paths, or mappings with a `_target_`."""
        self.by_name: dict[str, object] = {}
        self._listeners: dict[str, list[_Listener]] = {event: [] for event in EVENTS}
        kinds: Counter[str] = Counter()
        for given in instantiate(callbacks):
            is_path = isinstance(given, str) and not given.isidentifier()
            callback = locate(given) if is_path else given
            callback = callback() if isinstance(callback, type) else callback
            kind = type(callback).__name__
            name, kinds[kind] = f"{kind}.{kinds[kind]}", kinds[kind] + 1
            self.by_name[name] = callback
            self.add(callback, name)

    def add(self, callback: object, name: str = "") -> None:
        """Have a callback called. Only those given to the constructor are saved."""
        events = [each for each in dir(callback) if each.startswith("on_")]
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
                self._listeners[event].append(_Listener(name, method, _takes_two(method)))
            elif callable(method) and (hint := did_you_mean(event, EVENTS)):
                raise UserError(f"{type(callback).__name__}.{event} would never be called.{hint}")

    def listens_to(self, event: str) -> bool:
        return bool(self._listeners[event])

    def fire(self, event: str, run: Run, *details: object) -> None:
        for listener in self._listeners[event]:
            listener(run, *details)

    def finish_on_update(
        self, run: Run, pending: Pending, watch: Callable[[object], AbstractContextManager[None]]
    ) -> None:
        """Call each that has not had this update yet, within `watch`, and note that it has."""
        if pending.losses is None:
            return
        for listener in self._listeners["on_update"]:
            if listener.name not in pending.called:
                with watch(self.by_name.get(listener.name)):
                    listener(run, pending.losses)
                pending.called.append(listener.name)
        pending.losses = None

    @cached_property
    def need_rollouts_on_update(self) -> bool:
        """Whether an `on_update` may read the rollout, which a checkpoint does not hold."""
        functions = (as_function(each.method) for each in self._listeners["on_update"])
        return any("rollouts" in names_in(each.__code__) for each in functions if each)

    def _stateful(self) -> dict[str, Any]:
        return {name: each for name, each in self.by_name.items() if hasattr(each, "state_dict")}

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
