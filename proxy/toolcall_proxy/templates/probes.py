"""Probes are small test conversations that show what a template does with each part of a history.

Each part holds a unique word, such as "ProbeAnswer", which can then be searched for in the rendered prompt.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.cpu_budget import CpuBudget, Overrun
from toolcall_proxy.formats.definition import fill
from toolcall_proxy.formats.writing import write_json
from toolcall_proxy.schema.alternatives import type_name
from toolcall_proxy.templates.template import Template, TemplateError

SYSTEM, QUESTION, ANSWER, FOLLOW_UP = "ProbeSystem", "ProbeQuestion", "ProbeAnswer", "ProbeFollowUp"
THOUGHT, RESULT, DESCRIPTION = "ProbeThought", "ProbeResult", "ProbeDescription"
# The message fields from which templates read past reasoning. Most templates read the first.
REASONING_FIELD = "reasoning_content"
REASONING_FIELDS = (REASONING_FIELD, "thinking", "reasoning", "thoughts", "thought", "think", "tool_plan")
TOOL = "probe_tool"
ARGUMENTS = {"first": "ProbeValue", "second": "ProbeOther"}
ID = "probe000{ordinal}"  # Once filled in, this is nine letters and digits, which the strictest templates require.
SHORT_ID = fill(ID, ordinal=1)
# Probes set every variable that a template reads, so they reach loops that its author never ran.
_PROBE_SECONDS = 2.0

# A tool's name and its arguments.
ProbeCall = tuple[str, Json]
CALL: ProbeCall = TOOL, ARGUMENTS
SIBLING: ProbeCall = "probe_sibling", {"first": "ProbeThird", "second": "ProbeFourth"}


class MessageShape(Struct, frozen=True):
    """The shape in which a template expects messages. Templates differ, and few raise an error on the wrong shape."""

    parts: frozenset[str] = frozenset()  # The roles whose content must be a list of parts.
    empty: Literal["text", "null", "absent"] = "text"  # The content of a message that has only tool calls.
    string_arguments: bool = False
    required_field: str = ""  # A reasoning field that every assistant message must have.
    thinking_part: bool = False  # Past reasoning is a `thinking` part of the content, and not a field of the message.

    def apply(self, message: Json) -> Json:
        """Convert a message to this shape. It must have its content as text, and its calls' arguments as objects."""
        role = message["role"]
        if role != "assistant" and role not in self.parts:
            return message
        shaped = {self.required_field: "", **message} if self.required_field and role == "assistant" else {**message}
        if role in self.parts and isinstance(message["content"], str):
            shaped["content"] = [{"type": "text", "text": message["content"]}]
        if self.thinking_part and (reasoning := shaped.pop(REASONING_FIELD, "")):
            texts = [{"type": "text", "text": message["content"]}] if message["content"] else []
            shaped["content"] = [{"type": "thinking", "thinking": reasoning}, *texts]
            message = shaped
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
    """Renders probes through one template. `traits_of` sets its attributes to the inputs that the template expects."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.source = template.source
        self.last_refusal = ""
        self.shape = MessageShape(string_arguments=template.remote)
        # The value of `tools` when there are none. Some templates fail on None.
        self.no_tools: list[Json] | None = None
        self.thought: Json = {}  # The message field that makes the template render past reasoning, if any.
        self.thinking: Json = {}  # The template variables that are needed to render past reasoning.
        # Results are cached, because each probe costs a round trip if the backend renders.
        self._rendered: dict[str, str] = {}

    def render(self, *messages: Json, tools: list[Json] | None = None, **variables: object) -> str:
        """Return the prompt, or an empty string if the template raises an error or does not finish."""
        inputs = (
            [*map(self.shape.apply, messages)],
            tools or self.no_tools,
            {"add_generation_prompt": True, **variables},
        )
        if (key := repr(inputs)) not in self._rendered:
            try:
                self._rendered[key] = CpuBudget(_PROBE_SECONDS).run(lambda: self.template.render(*inputs))
            except Overrun:
                self.last_refusal, self._rendered[key] = f"it ran for over {_PROBE_SECONDS:g} s", ""
            except TemplateError as refusal:
                self.last_refusal, self._rendered[key] = str(refusal), ""
        return self._rendered[key]

    def chat(self, tools: list[Json] | None = None) -> str:
        """Render a question, its answer and a follow-up question."""
        return self.render(say("user", QUESTION), say("assistant", ANSWER), say("user", FOLLOW_UP), tools=tools)

    def with_tool(self) -> str:
        """Render a question with one tool offered, which shows the template's own instructions for calling tools."""
        return self.render(say("user", QUESTION), tools=[tool()])

    def tool_turn(
        self, fields: Json | None = None, *, calls: Sequence[ProbeCall] = (CALL,), id: str = ID, **variables: object
    ) -> str:
        """Render a question, an assistant message with these calls, and their results."""
        return self.render(say("user", QUESTION), *calling(calls, fields, id), tools=[*map(tool, calls)], **variables)


def tool(call: ProbeCall = CALL) -> Json:
    """Return the definition of a tool whose schema fits this call."""
    name, arguments = call
    properties = {key: _schema(value) | {"description": key} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": [*arguments]}
    return {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": parameters}}


def say(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def calling(calls: Sequence[ProbeCall], fields: Json | None = None, id: str = ID) -> list[Json]:
    """Return an assistant message with these calls and `fields`, followed by the calls' results.

    `id` is a pattern for the calls' ids, and may contain `{name}`, `{index}` and `{ordinal}`.
    """
    ids = [fill(id, name=name, index=index, ordinal=index + 1) for index, (name, _) in enumerate(calls)]
    written = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in zip(ids, calls, strict=True)
    ]
    results = [
        say("tool", RESULT) | {"tool_call_id": id, "name": name} for id, (name, _) in zip(ids, calls, strict=True)
    ]
    return [say("assistant", "") | (fields or {}) | {"tool_calls": written}, *results]


def _with_text_arguments(call: Json) -> Json:
    return call | {"function": call["function"] | {"arguments": write_json(call["function"]["arguments"])}}


def _schema(value: object) -> Schema:
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _schema(item) for key, item in value.items()}}
    return {"type": "array", "items": _schema(value[0])} if isinstance(value, list) else {"type": type_name(value)}
