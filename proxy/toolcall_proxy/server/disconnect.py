"""Cancels work when its client disconnects."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

T = TypeVar("T")


async def cancel_on_disconnect(receive: Receive, work: Awaitable[T]) -> T:
    """Return the work's result, or cancel it and raise ClientDisconnect. The body must have been read."""
    working = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(receive())  # once the body is read, receive() returns only on a disconnect
    both: list[asyncio.Future[Any]] = [working, disconnect]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
