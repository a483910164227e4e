"""One worker's state: its models, its memory, its open streams, and whether it is draining."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from proxy.core.errors import RequestError
from proxy.memory.memory import Memory, open_store
from proxy.memory.responses import Responses
from proxy.memory.turns import Turns
from proxy.models.served import ServedModels
from proxy.server.access import ApiKeys
from proxy.server.metrics import Metrics
from proxy.settings import Settings

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.models = ServedModels(settings)
        self.metrics = Metrics()
        self.keys = ApiKeys(settings.api_key)
        self.draining = False
        self._streams = 0
        store = open_store(settings.store, settings.store_lifetime, settings.store_bytes)
        self.memory = Memory(store, self.metrics.store_failures.inc, self.metrics.store_evictions.inc)
        self.turns = Turns(self.memory)

    def responses(self, owner: str) -> Responses:
        return Responses(self.memory, owner, self.settings.max_body_bytes)

    @contextmanager
    def reserve_streams(self, count: int) -> Iterator[None]:
        """Count that many backend streams as open for the block, or refuse the request at once."""
        if self.draining:
            raise RequestError("The proxy is shutting down", status=503, code="shutting_down")
        if self._streams + count > self.settings.max_streams:
            raise RequestError("The proxy has too many open streams", status=503, code="too_many_streams")
        self._streams += count
        self.metrics.open_streams.inc(count)
        try:
            yield
        finally:
            self._streams -= count
            self.metrics.open_streams.dec(count)

    async def drain(self) -> None:
        """Take no more requests, and let the open ones finish. At the deadline the rest end in an error."""
        self.draining = True
        log.info("draining %d open streams", self._streams)
        deadline = asyncio.get_running_loop().time() + self.settings.drain_timeout
        while self._streams and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)
        await self.close()

    async def close(self) -> None:
        for model in self.models.all:
            await model.http.close()
