"""Probes: small test conversations, whose telltale words show what a template does with each part of a history."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.formats.definition import fill
from toolcall_proxy.formats.writing import write_json
from toolcall_proxy.schema.alternatives import type_name
from toolcall_proxy.templates.template import Refusal, Template

SYSTEM, QUESTION, ANSWER, FOLLOW_UP = "ProbeSystem", "ProbeQuestion", "ProbeAnswer", "ProbeFollowUp"
THOUGHT, RESULT, DESCRIPTION = "ProbeThought", "ProbeResult", "ProbeDescription"
TOOL = "probe_tool"
ARGUMENTS = {"first": "ProbeValue", "second": "ProbeOther"}
ID = "probe000{ordinal}"  # nine letters and digits, which the strictest templates take
SHORT_ID = fill(ID, ordinal=1)

ProbeCall = tuple[str, Json]
CALL: ProbeCall = TOOL, ARGUMENTS
SIBLING: ProbeCall = "probe_sibling", {"first": "ProbeThird", "second": "ProbeFourth"}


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


class Prober:
    """Renders probes. `traits_of` sets its fields to what the template wants."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.source = template.source
        self.refusal = ""  # the message of the last refusal
        self.shape = MessageShape(string_arguments=template.remote)
        self.no_tools: list[Json] | None = None
        self.thought: Json = {}  # the field that shows past reasoning, if any does
        self.thinking: Json = {}  # the template variables that are needed to show it
        self._rendered: dict[str, str] = {}  # a backend that renders takes a round trip for each

    def render(self, *messages: Json, tools: list[Json] | None = None, **variables: object) -> str:
        """The prompt, or an empty string if the template refuses."""
        inputs = (
            [*map(self.shape.given, messages)],
            tools or self.no_tools,
            {"add_generation_prompt": True, **variables},
        )
        if (key := repr(inputs)) not in self._rendered:
            try:
                self._rendered[key] = self.template.render(*inputs)
            except Refusal as refusal:
                self.refusal, self._rendered[key] = str(refusal), ""
        return self._rendered[key]

    def chat(self, tools: list[Json] | None = None) -> str:
        return self.render(say("user", QUESTION), say("assistant", ANSWER), say("user", FOLLOW_UP), tools=tools)

    def with_tool(self) -> str:
        """A question with a tool on offer, which shows the template's own instructions."""
        return self.render(say("user", QUESTION), tools=[tool()])

    def tool_turn(
        self, fields: Json | None = None, *, calls: Sequence[ProbeCall] = (CALL,), id: str = ID, **variables: object
    ) -> str:
        """A question, calls and their results."""
        return self.render(say("user", QUESTION), *calling(calls, fields, id), tools=[*map(tool, calls)], **variables)


def tool(call: ProbeCall = CALL) -> Json:
    name, arguments = call
    properties = {key: _schema(value) | {"description": key} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": [*arguments]}
    return {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": parameters}}


def say(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def calling(calls: Sequence[ProbeCall], fields: Json | None = None, id: str = ID) -> list[Json]:
    """A message with these calls and `fields`, then their results. `id` may hold `{index}` and its like."""
    ids = [fill(id, name=name, index=index, ordinal=index + 1) for index, (name, _) in enumerate(calls)]
    written = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in zip(ids, calls, strict=True)
    ]
    results = [
        say("tool", RESULT) | {"tool_call_id": call[0], "name": call[1][0]} for call in zip(ids, calls, strict=True)
    ]
    return [say("assistant", "") | (fields or {}) | {"tool_calls": written}, *results]


def _with_text_arguments(call: Json) -> Json:
    return call | {"function": call["function"] | {"arguments": write_json(call["function"]["arguments"])}}


def _schema(value: object) -> Schema:
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _schema(item) for key, item in value.items()}}
    return {"type": "array", "items": _schema(value[0])} if isinstance(value, list) else {"type": type_name(value)}
