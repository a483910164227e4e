"""Reading a backend's stream: server-sent events, or JSON lines."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from proxy.backends.http import TRANSPORT_ERRORS, Http
from proxy.errors import RequestError
from proxy.events import FinishReason, Usage

_MAX_LINE_BYTES = 1 << 27  # llama.cpp's last event repeats the prompt


@dataclass(slots=True)
class Generation:
    """One stream's state. The adapter fills it in as events come."""

    request_id: str = ""
    wants_logprobs: bool = False
    finish: FinishReason | None = None
    usage: Usage | None = None
    tokens: int = 0  # events so far, which stand in for usage that never came
    logprobs: list[dict[str, Any]] = field(default_factory=list)


class Stream:
    def __init__(self, http: Http, read_event: Callable[[bytes, Generation], str], generation: Generation) -> None:
        self._http, self._read_event, self._generation = http, read_event, generation
        self._line = bytearray()

    @asynccontextmanager
    async def opened(self, path: str, body: object, silence_timeout: float) -> AsyncIterator[AsyncIterator[bytes]]:
        """The bytes as they come. A stream that ends before its finish reason has failed, however cleanly it ends."""
        response = await self._http.open(path, body, request_id=self._generation.request_id, timeout=silence_timeout)
        cause: Exception = EOFError()
        try:
            yield aiter(response.stream)  # type: ignore[arg-type]  # aiter_raw would only add a layer
        except TRANSPORT_ERRORS as error:
            cause = error
        finally:
            await response.aclose()
        if self._generation.finish is None:
            raise self._http.failure(cause) from cause

    def read(self, chunk: bytes) -> str | None:
        """The text of the events that `chunk` completes; None if there are none."""
        *lines, rest = chunk.split(b"\n")  # as text, U+2028 and its like would end a line too
        if self._line and lines:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        if rest:
            self._line += rest
            if len(self._line) > _MAX_LINE_BYTES:
                raise self._garbled()
        texts = []
        for line in lines:
            if line.startswith(b"data:"):
                line = line[5:]
            elif line.startswith(b"error:"):  # older llama.cpp
                line = b'{"error":%b}' % line[6:]
            elif not line.startswith(b"{"):
                continue
            try:
                texts.append(self._read_event(line, self._generation))
            except (ValueError, RecursionError) as error:
                if line.strip() not in (b"[DONE]", b""):
                    raise self._garbled() from error
        return "".join(texts) if texts else None

    def _garbled(self) -> RequestError:
        return RequestError("The backend sent an event that cannot be read", status=502, code="backend_stream_broken")
