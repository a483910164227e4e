"""Caches that hold a client's or a model's text, which must not stay in a worker's memory for good.

A TTLCache drops its expired entries only when it is next written. So these caches are listed here, and the server
calls `erase_expired` regularly.
"""

import threading
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any, TypeVar

from cachetools import TTLCache

V = TypeVar("V")

LIFETIME_SECONDS = 1800

lock = threading.Lock()  # Hold it to use any of these caches, since prompts are also rendered in threads.
_caches: list[TTLCache[Hashable, Any]] = []


def text_cache(max_bytes: int, size_of: Callable[[V], int]) -> TTLCache[Hashable, V]:
    """A cache for the life of the process, whose entries expire `LIFETIME_SECONDS` after they were written."""
    cache: TTLCache[Hashable, V] = TTLCache(max_bytes, LIFETIME_SECONDS, monotonic, size_of)
    _caches.append(cache)
    return cache


def erase_expired(max_age: float) -> None:
    """Erase the entries that have expired, and any that were written more than `max_age` seconds ago."""
    with lock:
        for cache in _caches:
            cache.expire(monotonic() + max(0, LIFETIME_SECONDS - max_age))
