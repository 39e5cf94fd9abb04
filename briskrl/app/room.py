"""When a Sequence or a Graph outgrows its padding, the run is saved, and resumes with more."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

from briskrl.app.routing import Router
from briskrl.errors import notify
from briskrl.spaces.sets import Room, TooManyElements
from briskrl.storage.folder import Summary


def making_room(router: Router, run: Callable[[Router], Summary]) -> Summary:
    while True:
        try:
            return run(router)
        except TooManyElements as error:
            if error.wanted is None:
                raise
            router = with_room(router, error.wanted).replace(**router.from_env)
            if error.log_dir:
                router = router.replace(log_dir=error.log_dir)


def will_make_room(cause: BaseException, log_dir: Path, ranks: int) -> bool:
    """Tell `making_room` where the run is. One rank cannot make the others start again."""
    if not isinstance(cause, TooManyElements):
        return False
    cause.log_dir = log_dir
    if ranks > 1:
        cause.wanted = None
    if cause.wanted is None:
        return False
    for name, capacity in cause.wanted.capacities.items():
        notify(
            f"the set {name} has outgrown its room. The run will stop, and go on by itself with"
            f" room for {capacity:,}."
        )
    return True


def with_room(router: Router, more: Room) -> Router:
    capacities = _larger(router.room.get(more.evaluating, {}), more.capacities)
    return dataclasses.replace(router, room={**router.room, more.evaluating: capacities})


def room_for(router: Router, evaluating: bool) -> Room:
    """Evaluation has at least the room that training has come to need."""
    return Room(_larger(router.room.get(False, {}), router.room.get(evaluating, {})), evaluating)


def _larger(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    return {name: max(first.get(name, 0), second.get(name, 0)) for name in {**first, **second}}
