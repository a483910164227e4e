"""Whether a backend is in service. A recent reply overrides a failed health check."""

import math
import time

_MAX_FAILURES = 2  # failed health checks in a row
_ANSWER_SECONDS = 5.0  # how long a reply counts as proof that the backend is alive


class Health:
    def __init__(self) -> None:
        self.problem = "the backend has not been reached yet"  # from the last health check; empty if it passed
        self.heard_at = -math.inf  # when a stream last delivered an event
        self.unreachable = False  # the last attempt to connect failed
        self._lost_at = -math.inf
        self._failures = _MAX_FAILURES

    def mark_lost(self, *, unreachable: bool = False) -> None:
        """Note that a connection was dropped, or with `unreachable` that none could be made."""
        self._lost_at, self.unreachable = time.monotonic(), unreachable

    def record_check(self, began: float, problem: str = "") -> None:
        self.problem, self._failures = problem, self._failures + 1 if problem else 0
        if not problem and began > self._lost_at:
            self._lost_at = -math.inf

    @property
    def in_doubt(self) -> bool:
        """Whether it may have restarted with another model, and so needs a health check before it gets a prompt."""
        return self._lost_at > self.heard_at

    @property
    def in_service(self) -> bool:
        answering = not self.unreachable and time.monotonic() - self.heard_at < _ANSWER_SECONDS
        return answering or self._failures < _MAX_FAILURES
