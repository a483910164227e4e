"""A bounded fault run on loopback: many streams through two replicas, while everything around them fails."""

import argparse
import asyncio
import itertools
import random
import re
import resource
import sys
import time
from collections.abc import Iterator

import aiohttp
import uvloop

from tests.faults import scripts
from tests.faults.chatting import Users
from tests.faults.clients import DEADLINE, Clients
from tests.faults.cluster import Cluster, resident_mib, sockets
from tests.faults.report import Figures, Levels, show, violations

_SETTLE_SECONDS = 15


class Run:
    def __init__(self, cluster: Cluster, streams: int, seed: int) -> None:
        self._cluster, self._streams, self._random = cluster, streams, random.Random(seed)
        self._numbers = itertools.count()

    async def perform(self, requests: int) -> Figures:
        cold = self._levels()
        async with _session() as session:
            warm_up = Clients(self._cluster, session)
            # Each in turn takes all the streams, as the first does while the second is rolled.
            for replica in (0, 1):
                await self._open_all_at_once(warm_up, session, [replica])
                await self._load(warm_up, self._scripts(self._streams), [replica])
        warm = await self._settled(cold)
        print("Warmed up.", flush=True)
        began = time.monotonic()
        async with _session() as session:
            clients = Clients(self._cluster, session)
            at_once = await self._open_all_at_once(clients, session, [0, 1])
            load = asyncio.ensure_future(self._load(clients, self._scripts(requests - self._streams), [0, 1]))
            users = Users(self._cluster, session)
            await asyncio.gather(load, self._disturb(clients, requests), users.chat_during(load))
            seconds = time.monotonic() - began
            await users.chat_alone()
            warming = await users.warming_outcomes()
        final = await self._settled(cold)
        async with _session() as session:
            left_open = await self._open_streams(Clients(self._cluster, session), session)
        return Figures(warm_up, clients, seconds, at_once, left_open, cold, warm, final, users, warming)

    def _scripts(self, count: int) -> Iterator[str]:
        """Each fault in its share, and at least a few times, however small the run."""
        faults = [name for name, share in scripts.FAULTS.items() for _ in range(max(5, count * share // 1000))]
        return iter(self._random.sample(faults + ["answer"] * (count - len(faults)), count))

    async def _load(self, clients: Clients, waiting: Iterator[str], replicas: list[int]) -> None:
        async def client() -> None:
            for script in waiting:
                await clients.request(next(self._numbers), script, self._random.choice(replicas))

        await asyncio.gather(*(client() for _ in range(self._streams)))

    async def _open_all_at_once(
        self, clients: Clients, session: aiohttp.ClientSession, replicas: list[int]
    ) -> dict[str, int]:
        """The backend holds every stream in the middle of its call, until all three sides have counted them."""
        midway: list[None] = []
        tasks = [
            asyncio.create_task(clients.request(next(self._numbers), "held", replica, lambda: midway.append(None)))
            for replica in itertools.islice(itertools.cycle(replicas), self._streams)
        ]
        while len(midway) < self._streams and not any(task.done() for task in tasks):
            await asyncio.sleep(0.1)
        counts = {"clients": len(midway)} | await self._open_streams(clients, session)
        (await session.post(f"{self._cluster.backend.url}/release")).release()
        await asyncio.gather(*tasks)
        return counts

    async def _open_streams(self, clients: Clients, session: aiohttp.ClientSession) -> dict[str, int]:
        gauges = 0
        for replica in self._cluster.replicas:
            async with session.get(f"{replica.url}/metrics") as response:
                gauges += int(re.search(r"^toolcall_proxy_open_streams (-?\d+)", await response.text(), re.M)[1])
        return {"proxies": gauges, "backend": len(await clients.backend_streams())}

    async def _disturb(self, clients: Clients, requests: int) -> None:
        cluster = self._cluster
        for share, action in (
            (0.2, cluster.kill_backend),
            (0.4, cluster.roll_second_replica),
            (0.7, cluster.kill_backend),
        ):
            while (done := clients.outcomes.total()) < share * requests:
                await asyncio.sleep(0.05)
            print(f"After {done:,} requests: {action.__name__.replace('_', ' ')}.", flush=True)
            await asyncio.to_thread(action)

    def _levels(self) -> list[Levels]:
        return [Levels(sockets(replica), resident_mib(replica)) for replica in self._cluster.replicas]

    async def _settled(self, cold: list[Levels]) -> list[Levels]:
        """Idle connections to the backend are kept for a few seconds."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            levels = self._levels()
            settled = all(now.sockets <= before.sockets for now, before in zip(levels, cold, strict=True))
            if settled or time.monotonic() > deadline:
                return levels
            await asyncio.sleep(0.2)


def _session() -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=2 * DEADLINE)
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000, help="clients at once")
    parser.add_argument("--requests", type=int, default=50_000, help="requests in all, after the warm-up")
    parser.add_argument("--memory-tolerance", type=float, default=10, help="percent above the warm level")
    parser.add_argument("--seed", type=int, default=0, help="for the order of the faults")
    options = parser.parse_args()
    if options.streams < 100 or options.requests < 10 * options.streams:
        parser.error("every fault needs its turn: give at least 100 streams, and 10 requests for each")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # the backend inherits this
    with Cluster() as cluster:
        cluster.start()
        figures = uvloop.run(Run(cluster, options.streams, options.seed).perform(options.requests))
        show(figures, options.memory_tolerance)
        found = [*violations(figures, cluster, options.streams, options.memory_tolerance)]
    # The end of a traceback says most.
    shown = dict.fromkeys(one if len(one) < 1500 else f"{one[:200]}\n...\n{one[-1300:]}" for one in found)
    print(f"\n{len(found)} violations", *itertools.islice(shown, 30), sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
