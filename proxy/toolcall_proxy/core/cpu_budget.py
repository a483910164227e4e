"""CPU budgets for work whose cost a client controls, and the threads on which such work runs.

The work calls `checkpoint`, which raises past its budget. There are three tiers: the event loop, and two pools of
threads. Each tier allows more CPU time than the one before, so that quick work never waits behind slow work.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol, TypeVar

import anyio

from toolcall_proxy.core.errors import RequestError

T = TypeVar("T")

_CHECK_SECONDS = 0.002  # Reading the CPU clock is a system call, so the cheap wall clock spaces out the checks.

# The CPU seconds allowed in each tier. Work that overruns one tier starts again in the next.
_INLINE_SECONDS = 0.02
_THREAD_SECONDS = (0.5, 20.0)


class Compute(Protocol):
    """Runs `work` without holding up other requests. The work may be started more than once."""

    async def __call__(self, work: Callable[[], T], /) -> T: ...


class Overrun(BaseException):
    """The budget is spent. It is not an Exception, so that code which catches a template's errors lets it pass."""


class CpuBudget:
    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds, self._began, self.next_check = cpu_seconds, 0.0, 0.0

    def run(self, work: Callable[[], T]) -> T:
        """Run the work, or raise Overrun. The time counts from the first check, which most work never reaches."""
        self.next_check = time.monotonic() + _CHECK_SECONDS
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        """Stop the work at its next checkpoint. This may be called from any thread."""
        self._cpu_seconds = -1

    def check(self) -> None:
        now = time.thread_time()
        self._began = self._began or now
        if now - self._began > self._cpu_seconds:
            raise Overrun
        self.next_check = time.monotonic() + _CHECK_SECONDS


_current: ContextVar[CpuBudget | None] = ContextVar("cpu_budget", default=None)


def checkpoint() -> None:
    budget = _current.get()
    if budget and time.monotonic() > budget.next_check:
        budget.check()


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
