"""One worker's state: its models, its memory, its open streams, and whether it is draining."""

import asyncio
import hashlib
import hmac
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from proxy.core.errors import RequestError
from proxy.dialects.chat.rereading import Rereader
from proxy.memory.memory import Memory, open_store
from proxy.memory.responses import Responses
from proxy.memory.turns import Turns
from proxy.models.served import ServedModels
from proxy.server.metrics import Metrics
from proxy.settings import Settings

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.models = ServedModels(settings)
        self.metrics = Metrics()
        self.rereader = Rereader(settings.max_nesting)
        self.draining = False
        self._streams = 0
        # Each key with the name under which its entries are stored, which does not give the key away.
        self._owners = {key.encode(): _owner(key) for key in settings.api_key}
        store = open_store(settings.store, settings.store_lifetime, settings.store_bytes)
        self.memory = Memory(store, self.metrics.store_failures.inc)
        self.turns = Turns(self.memory, settings.store_lifetime)

    def owner(self, headers: Mapping[str, str]) -> str | None:
        """None if the key is missing or wrong. With no keys set, all callers are one owner."""
        if not self._owners:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
        owners = [
            owner
            for one in offered
            for key, owner in self._owners.items()
            if hmac.compare_digest(one.encode("latin-1"), key)
        ]
        return owners[0] if owners else None

    def authorize(self, headers: Mapping[str, str]) -> str:
        if (owner := self.owner(headers)) is None:
            raise RequestError("The API key is missing or wrong", status=401, code="invalid_api_key")
        return owner

    def responses(self, owner: str) -> Responses:
        return Responses(self.memory, owner, self.settings.max_body_bytes)

    @contextmanager
    def streams(self, count: int) -> Iterator[None]:
        """Room for that many more backend streams, or a quick refusal."""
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


def _owner(key: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"toolcall-proxy", 10_000, 12).hex()
