"""CPU budgets for work whose cost a client controls. The work calls `checkpoint`, which raises past its budget."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")

_CHECK_SECONDS = 0.002  # Reading the CPU clock is a system call, so the cheap wall clock spaces out the checks.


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
