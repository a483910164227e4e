"""Work that ends when its client leaves."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

T = TypeVar("T")


async def cancel_on_disconnect(
    receive: Receive,
    work: Awaitable[T],
    meanwhile: Callable[[], Awaitable[None]] | None = None,
    every: float | None = None,
) -> T:
    """Its result, or ClientDisconnect once it has been cancelled. After the body, leaving is all that is received."""
    working = asyncio.ensure_future(work)
    both: list[asyncio.Future[Any]] = [working, leaving := asyncio.ensure_future(receive())]
    try:
        while not (await asyncio.wait(both, timeout=every, return_when=asyncio.FIRST_COMPLETED))[0] and meanwhile:
            await meanwhile()
    finally:
        leaving.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
