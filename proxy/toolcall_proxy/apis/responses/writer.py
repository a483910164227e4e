"""Writes an answer as the Responses API's output items, and as the stream of events that describes them."""

import itertools
import time
from collections.abc import Mapping

import msgspec

from toolcall_proxy.apis.base import (
    Writer,
    error_message,
    interventions_field,
    is_transient,
    named_event,
    new_id,
    openai_error,
)
from toolcall_proxy.apis.responses.tools import BUILT_IN, Origin
from toolcall_proxy.core.answers import joined
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import OVERFLOW, RequestError
from toolcall_proxy.core.events import Arguments, CallEnd, CallStart, Event, Finish, Reasoning, Text
from toolcall_proxy.settings import ModelSettings


class ResponsesWriter(Writer):
    """Builds up `response` as the answer arrives. `echoed` holds the request's fields that a response repeats."""

    def __init__(
        self, echoed: Json, origins: Mapping[str, Origin], chat: Chat, model: str, settings: ModelSettings
    ) -> None:
        self._chat, self._origins = chat, origins
        self.id = new_id("resp_")
        self.response: Json = echoed | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
        }
        self._numbers = itertools.count()
        self._index = -1
        self._item: Json = {}  # the output item that is being written
        self._pieces: list[str] = []  # that item's text or arguments so far
        self._call = Origin(""), ""  # the last call's tool and id
        self._unflushed: list[bytes] = []

    def begin(self) -> bytes:
        self._send("created", response=self.response)
        self._send("in_progress", response=self.response)
        return self._flush()

    def write(self, choice: int, events: list[Event]) -> bytes:
        for event in events:
            match event:
                case Text():
                    self._prose("message", event.text)
                case Reasoning():
                    self._prose("reasoning", event.text)
                case CallStart():
                    self._start_call(self._origins.get(event.name) or Origin(event.name), event.id)
                case Arguments():
                    self._pieces.append(event.text)
                    if self._call[0].type == "function":
                        self._send_about_item("function_call_arguments.delta", delta=event.text)
                case CallEnd():
                    self._end_call()
                case Finish():
                    self._finish(event)
        return self._flush()

    def keep_alive(self) -> bytes:
        """Repeat `response.in_progress`, without the tools and instructions, which can be large."""
        if self.response["status"] == "in_progress":
            self._send("in_progress", response=self.response | {"tools": [], "instructions": None, "output": []})
        return self._flush()

    def end(self) -> bytes:
        """Send the last event. It is held until now so that the response can be stored first."""
        self._send(self.response["status"], response=self.response)
        return self._flush()

    def fail(self, error: RequestError) -> bytes:
        """Write the error twice: Codex reads it in the response, and OpenAI's SDKs raise only if the event has it."""
        failure = {"code": _response_error_code(error), "message": error_message(error)}
        self.response |= {"status": "failed", "store": False, "error": failure}
        self._send("failed", response=self.response, **openai_error(error))
        return self._flush()

    def response_body(self, choices: list[list[Event]]) -> Json:
        self.write(0, joined(choices[0]))
        return self.response

    def _prose(self, kind: str, text: str) -> None:
        """Add text to the open message or reasoning item, or begin a new item if that is of the other kind."""
        if self._item.get("type") != kind:
            identity = (
                {"id": new_id("msg_"), "role": "assistant"}
                if kind == "message"
                else {"id": new_id("rs_"), "summary": []}
            )
            self._add({"type": kind, **identity, "content": []})
            self._send_about_item("content_part.added", content_index=0, part=self._part(""))
        self._pieces.append(text)
        self._send_about_text("delta", delta=text)

    def _end_prose(self, status: str = "completed") -> None:
        if self._item:
            text = "".join(self._pieces)
            self._send_about_text("done", text=text)
            self._send_about_item("content_part.done", content_index=0, part=self._part(text))
            self._done(content=[self._part(text)], status=status)

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _start_call(self, origin: Origin, id: str) -> None:
        self._end_prose()
        self._call, self._pieces = (origin, f"call_{id}"), []
        if origin.type in BUILT_IN:
            return  # The arguments of a built-in tool are fields of its item, so the item is added when the call ends.
        item = (
            {"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""}
            if origin.type == "custom"
            else {"type": "function_call", "id": new_id("fc_"), "arguments": ""}
        )
        item |= {"call_id": f"call_{id}", "name": origin.name}
        self._add(item | {"namespace": origin.namespace} if origin.namespace else item)

    def _end_call(self) -> None:
        arguments, (origin, call_id) = "".join(self._pieces), self._call
        if origin.type == "function":
            self._send_about_item("function_call_arguments.done", name=origin.name, arguments=arguments)
            self._done(arguments=arguments, status="completed")
        elif origin.type == "custom":
            text = _unwrapped(arguments)
            self._send_about_item("custom_tool_call_input.delta", delta=text)
            self._send_about_item("custom_tool_call_input.done", input=text)
            self._done(input=text, status="completed")
        else:
            built_in = BUILT_IN[origin.type]
            item = {"type": f"{origin.type}_call", "id": new_id(built_in.id_prefix), "call_id": call_id}
            self._add(item | built_in.fields(arguments))
            self._done(status="completed")

    def _finish(self, finish: Finish) -> None:
        self._end_prose("incomplete" if finish.reason == "length" else "completed")
        usage = finish.usage
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached or 0, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        self._end(self._why_incomplete(finish), counts)
        self.response |= interventions_field(finish)

    def _why_incomplete(self, finish: Finish) -> str | None:
        return "max_output_tokens" if finish.reason == "length" else None

    def _end(self, why_incomplete: str | None, usage: Json) -> None:
        status, details = ("incomplete", {"reason": why_incomplete}) if why_incomplete else ("completed", None)
        self.response |= {"status": status, "incomplete_details": details, "usage": usage}

    def _add(self, item: Json) -> None:
        self._end_prose()
        self._index += 1
        self._item, self._pieces = item | {"status": "in_progress"}, []
        self._send("output_item.added", output_index=self._index, item=self._item)

    def _done(self, **fields: object) -> None:
        item, self._item = self._item | fields, {}
        self.response["output"].append(item)
        self._send("output_item.done", output_index=self._index, item=item)

    def _send_about_text(self, step: str, **fields: object) -> None:
        if self._item["type"] == "reasoning":
            self._send_about_item(f"reasoning_text.{step}", content_index=0, **fields)
        else:
            self._send_about_item(f"output_text.{step}", content_index=0, logprobs=[], **fields)

    def _send_about_item(self, type: str, **fields: object) -> None:
        self._send(type, item_id=self._item["id"], output_index=self._index, **fields)

    def _send(self, type: str, **fields: object) -> None:
        event = {"type": f"response.{type}", "sequence_number": next(self._numbers), **fields}
        self._unflushed.append(named_event(event))

    def _flush(self) -> bytes:
        events, self._unflushed = self._unflushed, []
        return b"".join(events)


def _response_error_code(error: RequestError) -> str:
    """Choose a code from the SDK's fixed list, except for a context overflow, which Codex recognises by its own code.

    Codex retries after every code in that list except `invalid_prompt`.
    """
    if error.code == OVERFLOW:
        return OVERFLOW
    if not is_transient(error):
        return "invalid_prompt"
    return "rate_limit_exceeded" if error.status == 429 else "server_error"


def _unwrapped(arguments: str) -> str:
    """Return a custom tool's input, which is the call's single string argument.

    Arguments of any other shape are returned unchanged, so that the tool can tell the model what is wrong.
    """
    try:
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except ValueError:
        return arguments
    return text
