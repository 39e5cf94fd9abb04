"""Keep track of a cluster's workers, and spread each pool's shards over them."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from distributed import Client

from briskrl.cluster.remote_process import RemoteProcess
from briskrl.envs.contract import HostLost, HostRefused, WorkerLost
from briskrl.envs.loaded_code import Code, differences
from briskrl.errors import UserError, notify

_LONGEST_SILENCE, _LOOK_SECONDS, _PING_SECONDS = 30.0, 1.0, 2.0


class DaskCluster:
    """See `Cluster`.

    Args:
        timeout: `env_timeout`.

    Attributes:
        before_waiting: is called when no worker is left.
    """

    def __init__(self, client: Client, timeout: float | None) -> None:
        self.client, self._silence = client, min(timeout or _LONGEST_SILENCE, _LONGEST_SILENCE)
        self.before_waiting: Callable[[], None] = lambda: None
        self._listed: dict[str, tuple[str, int]] = {}  # by address, a worker's name and threads
        # The scheduler goes on listing a silent worker for minutes.
        self._silent, self._refused = set[str](), set[str]()
        self._is_closed = threading.Event()
        self._look()
        threading.Thread(target=self._watch, daemon=True).start()

    def _look(self) -> None:
        with suppress(Exception):  # the scheduler may be away too
            ask = self.client.scheduler.identity
            listed = self.client.sync(ask, n_workers=-1, callback_timeout=self._silence)["workers"]
            self._listed = {host: (x["name"], x["nthreads"]) for host, x in listed.items()}
        for host in self._silent & self._listed.keys():
            with suppress(Exception):
                self.client.submit(os.getpid, workers=[host], pure=False).result(_PING_SECONDS)
                self._silent.discard(host)

    def _watch(self) -> None:
        while not self._is_closed.wait(_LOOK_SECONDS):
            self._look()

    def usable(self) -> dict[str, int]:
        """Return each usable worker's threads, by its address."""
        unusable = self._silent | self._refused
        return {
            host: threads for host, (_, threads) in self._listed.items() if host not in unusable
        }

    def wait_for_workers(self) -> dict[str, int]:
        if not self.usable():
            self._look()
        if not self.usable():
            self.before_waiting()
            notify("the cluster has no worker. Waiting for one.", any_rank=True)
        while not (usable := self.usable()):
            if self.client.status == "closed":
                raise UserError("The cluster's scheduler is gone.")
            time.sleep(0.1)
        return usable

    def count_threads(self) -> int:
        self._look()
        return sum(self.wait_for_workers().values())

    def start_on(self, host: str) -> RemoteProcess:
        name = str(self._listed.get(host, (host,))[0])
        called = f"the cluster's worker {host if name == host else f'{name} ({host})'}"
        return RemoteProcess(self.client, host, called, self._silence, self._note_end)

    def _note_end(self, host: str, kind: type[WorkerLost]) -> None:
        if issubclass(kind, HostLost):
            (self._refused if kind is HostRefused else self._silent).add(host)

    def hosts(self) -> "Placement":
        return Placement(self)

    def close(self) -> None:
        self._is_closed.set()


class Placement:
    """See `Hosts`."""

    def __init__(self, cluster: DaskCluster) -> None:
        self._cluster, self._processes = cluster, dict[int, RemoteProcess]()

    def _loads(self) -> Counter[str]:
        return Counter(each.host for each in self._processes.values())

    def start(self, position: int, memory: int) -> RemoteProcess:
        self._processes.pop(position, None)
        threads, loads = self._cluster.wait_for_workers(), self._loads()
        host = min(threads, key=lambda host: ((loads[host] + 1) / threads[host], host))
        self._processes[position] = self._cluster.start_on(host)
        return self._processes[position]

    def vet(self, position: int, indices: range, code: Code) -> None:
        if found := differences(code):
            self._processes[position].refuse(found)
            raise self._processes[position].failure(indices)

    def misplaced(self) -> int | None:
        threads, loads = self._cluster.usable(), self._loads()
        least = min(((loads[host] + 1) / count for host, count in threads.items()), default=None)
        crowded = (
            position
            for position, each in self._processes.items()
            if least and max(1, least) < loads[each.host] / threads.get(each.host, float("inf"))
        )
        return next(crowded, None)
