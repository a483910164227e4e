"""Runs CPU-heavy work, such as rendering a prompt, so that quick work never waits behind slow work.

There are three tiers: the event loop, and two pools of threads. Each tier allows more CPU time than the one before.
"""

from collections.abc import Callable
from typing import TypeVar

import anyio

from toolcall_proxy.core.cpu_budget import CpuBudget, Overrun
from toolcall_proxy.core.errors import RequestError

T = TypeVar("T")

# The CPU seconds allowed in each tier. Work that overruns one tier starts again in the next.
_INLINE_SECONDS = 0.02
_THREAD_SECONDS = (0.5, 20.0)


class RenderPool:
    """Each busy thread slows the event loop, so raise `threads` only for work that mostly waits for a backend."""

    def __init__(self, threads: int = 2) -> None:
        self._tiers = [(seconds, anyio.CapacityLimiter(threads)) for seconds in _THREAD_SECONDS]

    async def inline_first(self, work: Callable[[], T], /) -> T:
        """Start on the event loop, since most work takes less time than handing it to a thread."""
        try:
            return CpuBudget(_INLINE_SECONDS).run(work)
        except Overrun:
            pass
        return await self.in_thread(work)

    async def in_thread(self, work: Callable[[], T], /) -> T:
        """Run the work in a thread. Raises RequestError if it overruns the last tier."""
        for seconds, limiter in self._tiers:
            budget = CpuBudget(seconds)
            try:
                return await anyio.to_thread.run_sync(budget.run, work, limiter=limiter, abandon_on_cancel=True)
            except Overrun:
                continue
            finally:
                budget.cancel()  # If the client has left, the thread stops at its next checkpoint.
        message = f"The chat template took over {_THREAD_SECONDS[-1]:g} s on this request; shorten the history"
        raise RequestError(message, code="template_error")
