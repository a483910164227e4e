"""Interrupted answers for Codex, which is recognised by its `client_metadata`."""

from proxy.agents.interruptions import CUT_NOTE, INTERRUPTED, should_compact, should_continue
from proxy.core.errors import RequestError
from proxy.core.events import Finish
from proxy.dialects.base import new_id
from proxy.dialects.responses.writer import ResponsesWriter

# More than any context. It goes in `total_tokens` alone, which Codex compacts by and does not count as spent.
_FULL_CONTEXT = 1 << 30


def is_codex(body: object) -> bool:
    metadata = body.get("client_metadata") if isinstance(body, dict) else None
    return isinstance(metadata, dict) and any(key.startswith("x-codex-") for key in metadata)


class CodexWriter(ResponsesWriter):
    @property
    def streams_overflow(self) -> bool:
        return self._chat.agent_mode

    def fail(self, error: RequestError) -> bytes:
        if should_compact(self._chat, error):
            self._end_prose("incomplete")
            self._end(INTERRUPTED, {"input_tokens": 0, "output_tokens": 0, "total_tokens": _FULL_CONTEXT})
            self.response["store"] = False
            return self.end()
        return super().fail(error)

    def _why_incomplete(self, finish: Finish) -> str | None:
        if not should_continue(self._chat, finish):
            return super()._why_incomplete(finish)
        content = [{"type": "input_text", "text": CUT_NOTE}]
        self._add({"type": "message", "id": new_id("msg_"), "role": "developer", "content": content})
        self._done(status="completed")
        return INTERRUPTED
