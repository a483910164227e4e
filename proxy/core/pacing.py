"""Checkpoints for pure work whose cost a client controls, at which whoever runs it can end it."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")

_LOOK_SECONDS = 0.002  # reading the CPU clock is a system call, and reading the wall clock is not


class Compute(Protocol):
    """Runs `work` without holding up other requests. It may be begun more than once."""

    async def __call__(self, work: Callable[[], T], /) -> T: ...


class Overrun(BaseException):
    """No Exception, so that it passes code which takes any of those for a template's refusal."""


class CpuBudget:
    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds, self._began, self.next_look = cpu_seconds, 0.0, 0.0

    def spend(self, work: Callable[[], T]) -> T:
        """Raises Overrun. The time counts from the first look, which most work never comes to."""
        self.next_look = time.monotonic() + _LOOK_SECONDS
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)

    def withdraw(self) -> None:
        """From any thread."""
        self._cpu_seconds = -1

    def look(self) -> None:
        now = time.thread_time()
        self._began = self._began or now
        if now - self._began > self._cpu_seconds:
            raise Overrun
        self.next_look = time.monotonic() + _LOOK_SECONDS


_current: ContextVar[CpuBudget | None] = ContextVar("allowance", default=None)


def checkpoint() -> None:
    budget = _current.get()
    if budget and time.monotonic() > budget.next_look:
        budget.look()
