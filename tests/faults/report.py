"""A fault run's figures: printing them, and finding what is wrong with them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tests.faults import scripts
from tests.faults.chatting import Users
from tests.faults.clients import EXPECTED, RIGHT, Clients
from tests.faults.cluster import Cluster

_SPARE_SOCKETS = 1  # the proxy's own look at the backend, every two seconds


@dataclass
class Levels:
    sockets: int
    mib: float


@dataclass
class Figures:
    warm_up: Clients
    run: Clients
    seconds: float
    at_once: dict[str, int]
    left_open: dict[str, int]
    # For each replica. The second's final level is that of the process that replaced it.
    cold: list[Levels]
    warm: list[Levels]
    final: list[Levels]
    users: Users
    warming: dict[str, int]  # The number of cache warming requests with each outcome.

    @property
    def levels(self) -> Iterator[tuple[int, Levels, Levels, Levels]]:
        return zip((1, 2), self.cold, self.warm, self.final, strict=True)


def show(figures: Figures, memory_tolerance: float) -> None:
    outcomes = figures.run.outcomes
    print(f"\n{'script or outage':20}{'outcome':36}{'requests':>8}")
    for (cause, outcome), count in sorted(outcomes.items()):
        print(f"{cause:20}{outcome:36}{count:8,}")
    right = sum(count for (_, outcome), count in outcomes.items() if outcome == RIGHT)
    print(f"\n{outcomes.total():,} requests in {figures.seconds:.0f} s, {right:,} of them right answers")
    print(f"Requests in the warm-up before them: {figures.warm_up.outcomes.total():,}")
    print(f"Right answers under /agent that met a killed backend: {figures.run.outlived:,}")
    print(f"Sent again to the other replica: {_listed(figures.run.retries)}")
    print(f"Final answers: {figures.users.answers:,}. Cache warming requests: {_listed(figures.warming)}")
    print(f"Streams open at once: {_listed(figures.at_once)}")
    print(f"Streams open at the end: {_listed(figures.left_open)}")
    print(f"\nCold, warm and final. Allowed: cold + {_SPARE_SOCKETS} socket, and warm + {memory_tolerance:g}% memory.")
    for number, *levels in figures.levels:
        sockets, memory = (one.sockets for one in levels), (f"{one.mib:.1f}" for one in levels)
        print(f"replica {number}: sockets {', '.join(map(str, sockets))}; resident MiB {', '.join(memory)}")


def violations(figures: Figures, cluster: Cluster, streams: int, memory_tolerance: float) -> Iterator[str]:
    if set(figures.at_once.values()) != {streams}:
        yield f"{streams} streams were not open at once"
    if any(figures.left_open.values()):
        yield "streams were left open"
    yield from _missing_faults(figures.run)
    for outcome in {"completed", "cancelled", "failed"} - figures.warming.keys():
        yield f"no cache warming request had the outcome {outcome}"
    for number, cold, warm, final in figures.levels:
        if final.sockets > cold.sockets + _SPARE_SOCKETS:
            yield f"replica {number} kept sockets"
        if final.mib > warm.mib * (1 + memory_tolerance / 100):
            yield f"replica {number} kept memory"
    for replica in cluster.retired:
        if replica.process.returncode:
            yield f"the rolled replica exited with {replica.process.returncode}"
    for replica in cluster.replicas + cluster.retired:
        for error in re.findall(r" ERROR (.*(?:\n(?!\d{4}-).*)*)", replica.log):
            yield f"a replica logged: {error}"
    yield from figures.warm_up.violations + figures.run.violations + figures.users.violations


def _missing_faults(run: Clients) -> Iterator[str]:
    """A fault counts only if a client saw its effect."""
    for script in scripts.FAULTS:
        if not run.outcomes[script, EXPECTED[script]]:
            yield f"no request showed the fault {script}"
    for outage, outcome in ("kill", "503 model_not_ready"), ("roll", "503 shutting_down"):
        if not run.outcomes[f"during a {outage}", outcome]:
            yield f"no request ended in {outcome} during a {outage}"
    if not run.outlived:
        yield "no answer outlived a killed backend"
    if not run.retries["refused"]:
        yield "the rolled replica never refused a connection"


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items()) or "none"
