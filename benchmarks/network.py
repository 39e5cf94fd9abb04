"""Hosts in network namespaces, joined by a router that delays their packets, and can cut one off.

Linux only, as root, and from inside a namespace of one's own, so that nothing else is reachable.
"""

import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def address_of(host: int) -> str:
    """Host 0 is this process's own namespace."""
    return f"10.7.0.{host + 1}"


def _route(devices: list[int], delay: float, is_cut) -> None:
    waiting: deque[tuple[float, int, bytes]] = deque()
    while True:
        patience = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        for device in select.select(devices, [], [], patience)[0]:
            packet = os.read(device, 65536)
            sender, receiver = devices.index(device), packet[19] - 1
            is_ours = packet[0] >> 4 == 4 and 0 <= receiver < len(devices)
            if is_ours and not (is_cut[sender] or is_cut[receiver]):
                waiting.append((time.monotonic() + delay, devices[receiver], packet))
        while waiting and waiting[0][0] <= time.monotonic():
            with suppress(OSError):
                os.write(*waiting.popleft()[1:])


class Network:
    def __init__(self, hosts: int, round_trip: float) -> None:
        self._holders = [
            subprocess.Popen(["unshare", "--net", "sleep", "inf"]) for _ in range(hosts)
        ]
        time.sleep(0.3)  # for each to be in its namespace
        devices = [self._connect(host) for host in range(hosts + 1)]
        self.is_cut = multiprocessing.Array("b", hosts + 1, lock=False)
        arguments = devices, round_trip / 2, self.is_cut
        self._router = multiprocessing.get_context("fork").Process(target=_route, args=arguments)
        self._router.start()

    def _connect(self, host: int) -> int:
        device, name = os.open("/dev/net/tun", os.O_RDWR), f"link{host}"
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
        if host:
            holder = str(self._holders[host - 1].pid)
            subprocess.run(["ip", "link", "set", name, "netns", holder], check=True)
        steps = f"link set lo up\naddress add {address_of(host)}/24 dev {name}\n"
        steps += f"link set {name} mtu 9000 up\n"
        subprocess.run([*self.on(host), "ip", "-batch", "-"], input=steps, text=True, check=True)
        return device

    def on(self, host: int) -> list[str]:
        """Return the words that put a command on a host."""
        return ["nsenter", "--net", f"--target={self._holders[host - 1].pid}"] if host else []

    def close(self) -> None:
        for each in (self._router, *self._holders):
            each.kill()
