"""A store in Valkey or Redis, which several replicas can share. valkey.lua defines its keys and its operations."""

import contextlib
import itertools
import logging
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError
from redis.retry import Retry

from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.memory.store import GRACE, NoRoom, StoreDown, stored_size

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 1.0
_INFO_SECONDS = 60
# The proxy evicts before the server does, because the server knows nothing of owners and groups. The rest of
# `maxmemory` is left for the server's own overhead.
_SHARE_OF_MAXMEMORY = 2 / 3
_OPTIONS = {"db", "username", "password", "client_name", "protocol", "health_check_interval"}
_OPTIONS |= {"socket_timeout", "socket_connect_timeout", "socket_keepalive"}
_TLS_OPTIONS = {"ssl_ca_certs", "ssl_ca_path", "ssl_cert_reqs", "ssl_check_hostname"}
_TLS_OPTIONS |= {"ssl_certfile", "ssl_keyfile", "ssl_password"}
_CLUSTER = "it is a cluster, which is not supported; use a server without cluster mode"


class Valkey:
    """Implements Store. Each operation is one call of the Lua script."""

    def __init__(self, url: str, lifetime: float) -> None:
        self._client = _client(url)
        self._script = self._client.register_script(files("toolcall_proxy.memory").joinpath("valkey.lua").read_text())
        self._lifetimes = [math.ceil(seconds * 1000) for seconds in (lifetime, lifetime * (1 + GRACE))]
        self._max_bytes, self._info_expires = 0, 0.0
        try:
            self._read_info()
            self.get("", [])
        except StoreDown as error:
            if str(error) == _CLUSTER:
                raise SetupError(f"store: {error}") from error
            log.warning("the store cannot be used yet: %s", error)

    def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._run("get", owner, *keys))

    def put(self, owner: str, group: str, entries: Mapping[str, bytes]) -> int:
        if time.monotonic() > self._info_expires:
            self._read_info()
        # The server also counts a command's own bytes as used memory, so a larger write would make it evict keys.
        size = stored_size(entries, at_most=self._max_bytes / 8 or math.inf)
        evicted: int = self._run("put", owner, group, size, self._max_bytes, *itertools.chain(*entries.items()))
        if evicted < 0:
            raise NoRoom
        return evicted

    def delete(self, owner: str, keys: Sequence[str]) -> bool:
        return bool(self._run("delete", owner, *keys))

    def close(self) -> None:
        self._client.close()

    def _read_info(self) -> None:
        """Take the store's size from the server's `maxmemory`, and reject a cluster."""
        with _as_store_down(), contextlib.suppress(NoPermissionError):  # Without INFO, eviction is left to the server.
            info: Any = self._client.info()
            if info.get("cluster_enabled"):
                raise StoreDown(_CLUSTER)
            self._max_bytes = int(info.get("maxmemory", 0) * _SHARE_OF_MAXMEMORY)
        self._info_expires = time.monotonic() + _INFO_SECONDS

    def _run(self, operation: str, owner: str, *arguments: Any) -> Any:
        with _as_store_down():
            return self._script(args=[operation, owner, *self._lifetimes, *arguments])


def _client(url: str) -> Redis:
    """Validate the URL and create a client. No error message shows the URL, which may contain a password.

    redis-py accepts any URL, and then either ignores a mistake or fails on first use.
    """
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.fragment or not re.fullmatch(r"/?\d*/?", parts.path):
            raise ValueError
        allowed = _OPTIONS | _TLS_OPTIONS if parts.scheme == "rediss" else _OPTIONS
        if not parse_qs(parts.query, keep_blank_values=True).keys() <= allowed:
            raise SetupError(f"store: the URL's options may be {', '.join(sorted(allowed))}; for TLS, write rediss://")
        # One retry replaces a pooled connection that a restart of the server has left dead.
        retry = Retry(NoBackoff(), 1)
        client = Redis.from_url(
            url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS, retry=retry
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # This checks the options' values, and does not connect.
    except (ValueError, RedisError) as error:
        raise SetupError(
            "store: expected an address such as redis://:password@valkey:6379/0, with a number for the database, "
            "valid options, and a percent-encoded password"
        ) from error
    return client


@contextlib.contextmanager
def _as_store_down() -> Iterator[None]:
    try:
        yield
    # Only the error's type is reported, since its message may quote the address or a command with users' text.
    except (RedisError, OSError) as error:
        raise StoreDown(type(error).__name__) from error
