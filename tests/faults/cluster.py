"""The processes of a fault run: one backend and two replicas of the proxy. Measuring them needs Linux's /proc."""

import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from examples.local import processes
from examples.local.processes import Server

PATIENCE = 8  # seconds, for a silent backend and for a client that does not read
_DRAIN_SECONDS = 2  # less than a stall lasts, so that a roll has streams to cut short


@dataclass
class Outage:
    kind: str  # "kill" or "roll"
    began: float
    ended: float = math.inf


class Cluster(contextlib.ExitStack):
    def start(self) -> None:
        self.outages: list[Outage] = []
        self.retired: list[Server] = []
        self.backend = self._start_backend(processes.free_port())
        self.replicas = [self._start_replica(processes.free_port()) for _ in range(2)]

    def kill_backend(self) -> None:
        with self._outage("kill"):
            self.backend.process.kill()
            self.backend.process.wait()
            time.sleep(1)
            self.backend = self._start_backend(self.backend.port)
            for replica in self.replicas:
                replica.wait_for("/ready", 60)

    def roll_second_replica(self) -> None:
        with self._outage("roll"):
            old = self.replicas[1]
            old.process.terminate()
            old.process.wait(60)
            self.retired.append(old)
            self.replicas[1] = self._start_replica(old.port)

    def outages_since(self, moment: float, replica: int) -> set[str]:
        """The kinds of outage that a request to this replica has met, if it began at `moment`."""
        return {one.kind for one in self.outages if one.ended > moment and (one.kind == "kill" or replica == 1)}

    @contextlib.contextmanager
    def _outage(self, kind: str) -> Iterator[None]:
        self.outages.append(outage := Outage(kind, time.monotonic()))
        yield
        outage.ended = time.monotonic()

    def _start_backend(self, port: int) -> Server:
        return self.enter_context(
            processes.running([sys.executable, "-m", "tests.faults.backend", port], port, "/open")
        )

    def _start_replica(self, port: int) -> Server:
        timeouts = "--backend-timeout", PATIENCE, "--client-timeout", PATIENCE, "--drain-timeout", _DRAIN_SECONDS
        timeouts += "--keep-alive-interval", 2.5 * PATIENCE  # so that a silent backend's 504 comes before the headers
        store = "--store-bytes", 1 << 20, "--store-lifetime", 10  # full after the warm-up, so that growth is a leak
        return self.enter_context(processes.proxy("--backend-url", self.backend.url, *timeouts, *store, port=port))


def sockets(server: Server) -> int:
    """Those of TCP. The pipes to a validating process are sockets too."""
    local = {f"socket:[{line.split()[6]}]" for line in Path("/proc/net/unix").read_text().splitlines()}
    count = 0
    for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += (target := os.readlink(descriptor)).startswith("socket:") and target not in local
    return count


def resident_mib(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024
