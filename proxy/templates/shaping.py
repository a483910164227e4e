"""The shape in which a template wants a message. Templates disagree on it, and few say so when it is wrong."""

from typing import Literal

from msgspec import Struct

from proxy.core.wire import Json
from proxy.formats.writing import write_json


class MessageShape(Struct, frozen=True):
    parts: frozenset[str] = frozenset()  # the roles whose content must be a list of parts
    empty: Literal["text", "null", "absent"] = "text"  # the content of a message that has only calls
    string_arguments: bool = False
    required_field: str = ""  # a reasoning field that every assistant's message must have

    def given(self, message: Json) -> Json:
        """`message` has its content as text, and its calls' arguments as objects."""
        role = message["role"]
        if role != "assistant" and role not in self.parts:
            return message
        shaped = {self.required_field: "", **message} if self.required_field and role == "assistant" else {**message}
        if role in self.parts and isinstance(message["content"], str):
            shaped["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" not in message:
            return shaped
        if self.string_arguments:
            shaped["tool_calls"] = [*map(_with_text_arguments, message["tool_calls"])]
        if not message["content"] and self.empty == "null":
            shaped["content"] = None
        elif not message["content"] and self.empty == "absent":
            del shaped["content"]
        return shaped


def _with_text_arguments(call: Json) -> Json:
    return call | {"function": call["function"] | {"arguments": write_json(call["function"]["arguments"])}}
