"""Writes an answer as a chat completion, or as chunks in the one shape that every client reads correctly.

In that shape the role comes first. A call's id, type and name are sent once, and keys that are not set are left out.
"""

import time

from toolcall_proxy.apis.base import Writer, encode, interventions_field, new_id, openai_error
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.core.events import Arguments, CallStart, Event, Finish, Logprobs, Reasoning, Text, TokenIds, Usage
from toolcall_proxy.settings import ModelSettings


class ChatWriter(Writer):
    """Writes all the choices of one answer. Their chunks may be interleaved."""

    def __init__(self, chat: Chat, model: str, settings: ModelSettings) -> None:
        self._wants_usage, self._wants_logprobs = chat.wants_usage, chat.top_logprobs is not None
        self._wants_ids = bool(chat.sampling.get("return_token_ids"))
        # The choices whose first chunk has not been sent, because it must hold the prompt's token ids.
        self._unbegun = set(range(chat.n)) if self._wants_ids else set()
        self._reasoning_field = settings.reasoning_field
        self.id = new_id("chatcmpl-")
        self._header = {
            "id": self.id,
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        self._calls = [0] * chat.n  # the number of calls that each choice has begun
        self._usages: list[Usage] = []
        self._open = set(range(chat.n))  # the choices that have not finished

    def begin(self) -> bytes:
        return b"".join(self._data({"choices": [_opening(choice)]}) for choice in sorted(self._open - self._unbegun))

    def write(self, choice: int, events: list[Event]) -> bytes:
        chunks = []
        opening: Json | None = None  # A new call waits here, to be sent together with its first arguments.
        for event in events:
            if type(event) is Text:
                chunks.append(self._chunk(choice, {"content": event.text}))
            elif type(event) is Reasoning:
                chunks.append(self._chunk(choice, {self._reasoning_field: event.text}))
            elif type(event) is Arguments and opening:
                opening["function"]["arguments"] = event.text
                chunks.append(self._chunk(choice, {"tool_calls": [opening]}))
                opening = None
            elif type(event) is Arguments:
                call = {"index": self._calls[choice] - 1, "function": {"arguments": event.text}}
                chunks.append(self._chunk(choice, {"tool_calls": [call]}))
            elif type(event) is CallStart:
                opening = {"index": self._calls[choice], **_call(event.name, "", event.id)}
                self._calls[choice] += 1
            elif type(event) is Logprobs:
                chunks.append(self._chunk(choice, {}, logprobs={"content": event.entries}))
            elif type(event) is TokenIds:
                if choice in self._unbegun:
                    self._unbegun.remove(choice)
                    chunks.append(self._data({"choices": [_opening(choice)], "prompt_token_ids": event.prompt}))
                chunks.append(self._chunk(choice, {}, token_ids=event.output))
            elif type(event) is Finish:
                chunks.append(self._finish(choice, event, event.reason))
        return b"".join(chunks)

    def keep_alive(self) -> bytes:
        """Send an empty chunk where possible, since some clients time out if they get only comments."""
        if begun := self._open - self._unbegun:
            return self._chunk(min(begun), {})
        return b": keep-alive\n\n" if self._open else b""

    def end(self) -> bytes:
        usage = self._data({"choices": [], "usage": _usage(self._usages)}) if self._wants_usage else b""
        return usage + b"data: [DONE]\n\n"

    def fail(self, error: RequestError) -> bytes:
        return b"data: %b\n\n" % encode(openai_error(error))

    def response_body(self, choices: list[list[Event]]) -> Json:
        answers, written = [*map(fold, choices)], list[Json]()
        for index, answer in enumerate(answers):
            message: Json = {
                "role": "assistant",
                "content": answer.content or (None if answer.calls else ""),
                "refusal": None,
            }
            if answer.reasoning:
                message[self._reasoning_field] = answer.reasoning
            if answer.calls:
                message["tool_calls"] = [_call(*call) for call in answer.calls]
            logprobs = {"content": answer.logprobs, "refusal": None} if self._wants_logprobs else None
            written.append(
                {"index": index, "message": message, "logprobs": logprobs, "finish_reason": answer.finish.reason}
            )
        usage = _usage([answer.finish.usage for answer in answers])
        interventions = interventions_field(*(answer.finish for answer in answers))
        completion = self._header | {"object": "chat.completion", "choices": written, "usage": usage, **interventions}
        if self._wants_ids:
            for choice, events in zip(written, choices, strict=True):
                ids = [event for event in events if type(event) is TokenIds]
                choice["token_ids"] = [id for event in ids for id in event.output]
                completion["prompt_token_ids"] = ids[0].prompt if ids else None
        return completion

    def _finish(self, choice: int, finish: Finish, reason: str) -> bytes:
        self._usages.append(finish.usage)
        self._open.remove(choice)
        ending = {"index": choice, "delta": {}, "finish_reason": reason}
        return self._data({"choices": [ending], **interventions_field(finish)})

    def _chunk(self, choice: int, delta: Json, **fields: object) -> bytes:
        return self._data({"choices": [{"index": choice, "delta": delta, "finish_reason": None, **fields}]})

    def _data(self, fields: Json) -> bytes:
        return b"data: %b\n\n" % encode(self._header | fields)


def _opening(choice: int) -> Json:
    return {"index": choice, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}


def _call(name: str, arguments: str, id: str) -> Json:
    return {"id": f"call_{id}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _usage(usages: list[Usage]) -> Json:
    """Add up the usage of all choices. The prompt counts only once."""
    prompt, completion = max(usage.prompt for usage in usages), sum(usage.completion for usage in usages)
    total: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    total["completion_tokens_details"] = {"reasoning_tokens": sum(usage.reasoning for usage in usages)}
    if usages[0].cached is not None:
        total["prompt_tokens_details"] = {"cached_tokens": usages[0].cached}
    return total
