"""Users whose answers lead to cache warming. Under load the warming gives way; on an idle proxy it meets faults."""

import asyncio
import itertools
import re
import time
from collections import Counter

import aiohttp

from tests.faults import scripts
from tests.faults.cluster import PATIENCE, Cluster

_USERS = 20
_IDLE_ROUNDS = 40
_PAUSE_SECONDS = 0.15  # This is long enough for a warming request to reach the backend.


class Users:
    def __init__(self, cluster: Cluster, session: aiohttp.ClientSession) -> None:
        self._cluster, self._session, self._numbers = cluster, session, itertools.count()
        self.answers, self.violations = 0, list[str]()

    async def chat_during(self, load: asyncio.Future) -> None:
        async def user(replica: int) -> None:
            while not load.done():
                await self._ask(replica, next(self._numbers))

        await asyncio.gather(*(user(number % 2) for number in range(_USERS)))

    async def chat_alone(self) -> None:
        """Each question cancels a warming request that stalls. That request resumes afterwards."""

        async def user(replica: int) -> None:
            for number in range(_IDLE_ROUNDS * len(scripts.WARMING_FAULTS) + 1):
                await self._ask(replica, number)

        await asyncio.gather(user(0), user(1))
        await asyncio.sleep(PATIENCE + 1)  # No question cancels the last stalled request, so it must time out.

    async def warming_outcomes(self) -> Counter[str]:
        outcomes = Counter[str]()
        for replica in self._cluster.replicas:
            async with self._session.get(f"{replica.url}/metrics") as response:
                lines = re.findall(r'warming_requests_total{.*outcome="(\w+)"} (\d+)', await response.text())
            outcomes += Counter({outcome: int(count) for outcome, count in lines})
        return outcomes

    async def _ask(self, replica: int, number: int) -> None:
        mark, began = f"u{replica}x{number}", time.monotonic()
        fault = scripts.WARMING_FAULTS[number % len(scripts.WARMING_FAULTS)]
        body = {"messages": [{"role": "user", "content": f"script=final mark={mark} warming={fault}"}]}
        try:
            async with self._session.post(
                f"{self._cluster.replicas[replica].url}/v1/chat/completions", json=body
            ) as response:
                answer = await response.json()
            is_right = response.ok and answer["choices"][0]["message"]["content"] == scripts.final_answer(mark)
        except aiohttp.ClientError as error:
            answer, is_right = error, False
        self.answers += is_right
        if not is_right and not self._cluster.outages_since(began, replica):
            self.violations.append(f"{mark} (final, replica {replica + 1}): {str(answer)[:300]}")
        await asyncio.sleep(_PAUSE_SECONDS)
