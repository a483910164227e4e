"""Writes events as the Messages API's content blocks."""

import msgspec

from toolcall_proxy.apis.base import Writer, error_message, interventions_field, named_event, new_id
from toolcall_proxy.core.answers import joined
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.core.events import Arguments, CallEnd, CallStart, Event, Finish, Reasoning, Text, Usage
from toolcall_proxy.settings import ModelSettings

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# A 503 is reported as api_error, on which Claude Code keeps retrying for minutes. It would give up after three
# responses with overloaded_error.
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    504: "timeout_error",
}


def anthropic_error(error: RequestError) -> Json:
    type = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": type, "message": error_message(error), "code": error.code}}


class MessagesWriter(Writer):
    """Writes one answer of the Messages API. At most one content block is open at a time."""

    def __init__(self, chat: Chat, model: str, settings: ModelSettings) -> None:
        self.id = new_id("msg_")
        self._message = {"id": self.id, "type": "message", "role": "assistant", "model": model, "content": []}
        self._index = -1
        self._open_type = ""  # This is empty while no content block is open.
        self._finished = False

    def begin(self) -> bytes:
        message = self._message | {"stop_reason": None, "stop_sequence": None, "usage": _usage(Usage())}
        return named_event({"type": "message_start", "message": message})

    def write(self, choice: int, events: list[Event]) -> bytes:
        sent: list[bytes] = []
        for event in events:
            match event:
                case Text():
                    sent += self._open_block_for(event), self._delta("text_delta", text=event.text)
                case Reasoning():
                    sent += self._open_block_for(event), self._delta("thinking_delta", thinking=event.text)
                case CallStart():
                    sent.append(self._start_block(_block(event)))
                case Arguments():
                    sent.append(self._delta("input_json_delta", partial_json=event.text))
                case CallEnd():
                    sent.append(self._stop_block())
                case Finish():
                    self._finished = True
                    sent += (
                        self._stop_block(),
                        named_event({"type": "message_delta", "delta": _stop_fields(event), **_totals(event)}),
                    )
        return b"".join(sent)

    def keep_alive(self) -> bytes:
        return b"" if self._finished else named_event({"type": "ping"})

    def end(self) -> bytes:
        return named_event({"type": "message_stop"})

    def fail(self, error: RequestError) -> bytes:
        return named_event(anthropic_error(error))

    def response_body(self, choices: list[list[Event]]) -> Json:
        content: list[Json] = []
        *events, finish = joined(choices[0])
        for event in events:
            if isinstance(event, Text | Reasoning | CallStart):
                content.append(_block(event, with_text=True))
            elif isinstance(event, Arguments):
                content[-1]["input"] = msgspec.Raw(event.text)
        assert isinstance(finish, Finish)
        return self._message | {"content": content, **_stop_fields(finish), **_totals(finish)}

    def _open_block_for(self, event: Text | Reasoning) -> bytes:
        """Start a block for this event, unless a block of its type is already open."""
        return (
            b""
            if self._open_type == ("text" if type(event) is Text else "thinking")
            else self._start_block(_block(event))
        )

    def _start_block(self, block: Json) -> bytes:
        stop = self._stop_block()
        self._index += 1
        self._open_type = block["type"]
        return stop + named_event({"type": "content_block_start", "index": self._index, "content_block": block})

    def _delta(self, type: str, **fields: str) -> bytes:
        return named_event({"type": "content_block_delta", "index": self._index, "delta": {"type": type, **fields}})

    def _stop_block(self) -> bytes:
        was_open, self._open_type = self._open_type, ""
        return named_event({"type": "content_block_stop", "index": self._index}) if was_open else b""


def _block(event: Text | Reasoning | CallStart, *, with_text: bool = False) -> Json:
    """Return the content block that this event starts. In a stream it starts empty, and deltas bring its text."""
    if isinstance(event, CallStart):
        return {"type": "tool_use", "id": f"toolu_{event.id}", "name": event.name, "input": {}}
    text = event.text if with_text else ""
    return (
        {"type": "text", "text": text}
        if isinstance(event, Text)
        else {"type": "thinking", "thinking": text, "signature": ""}
    )


def _stop_fields(finish: Finish) -> Json:
    stopped = finish.stop_string if finish.reason == "stop" else None
    return {"stop_reason": "stop_sequence" if stopped else _STOP_REASONS[finish.reason], "stop_sequence": stopped}


def _totals(finish: Finish) -> Json:
    return {"usage": _usage(finish.usage), **interventions_field(finish)}


def _usage(usage: Usage) -> Json:
    """Convert the usage. In this API, `input_tokens` excludes the tokens that were read from the cache."""
    cached = usage.cached or 0
    return {
        "input_tokens": usage.prompt - cached,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
