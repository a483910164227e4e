"""A client's connection: uvicorn's, with deadlines for the client."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Connection(HttpToolsProtocol):
    """Hangs up on a client that stops reading, or never sends a request. Neither needs a timer for each token."""

    patience = 60.0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def on_headers_complete(self) -> None:
        if not self.flow.write_paused:
            self._stop_timer()
        super().on_headers_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        """Draining is over. A client that still does not read would hold its request open until uvicorn cancels it."""
        super().shutdown()
        if self.flow.write_paused:
            self._stop_timer()
            self._timer = self.loop.call_later(1, self.transport.abort)

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(self.patience, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
