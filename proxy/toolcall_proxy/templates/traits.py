"""Finds out which histories and images a template supports, mostly by rendering probes.

With these traits, the proxy repairs a history only where its template needs that.
"""

import itertools
import re
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.templates import probes
from toolcall_proxy.templates.probes import (
    ANSWER,
    CALL,
    FOLLOW_UP,
    QUESTION,
    REASONING_FIELDS,
    RESULT,
    SYSTEM,
    THOUGHT,
    MessageShape,
    Prober,
    calling,
    say,
    tool,
)
from toolcall_proxy.templates.switches import effort_variables
from toolcall_proxy.templates.template import Template

_VALUE = probes.ARGUMENTS["first"]
# This matches arguments that are printed as a Python dict, or as JSON that was encoded twice.
_MISPRINTED = re.compile(rf"""'first': '{_VALUE}|\\"{_VALUE}""")
_PRINTED_PART = re.compile(rf"""["']: ?\\?["']{THOUGHT}""")  # A content part that is printed as a dict or as JSON.

_WITH_IMAGE = {"content": [{"type": "text", "text": RESULT}, {"type": "image"}, {"type": "text", "text": ANSWER}]}
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class Traits(Struct, frozen=True, kw_only=True):
    """What a template can render, and what it requires of a history."""

    shape: MessageShape
    needs_tool_list: bool  # It fails when `tools` is null.
    lists_tools: bool  # It shows the tool definitions to the model.
    tools_in_system: bool  # It lists the `tools` of a later system message, in that message's place.
    writes_calls: bool  # It renders past tool calls.
    writes_results: bool  # It renders messages with the role "tool".
    short_ids: bool  # A call's id must be nine letters or digits.
    parallel_calls: bool  # It renders several calls in one message.
    text_beside_calls: bool  # It renders both the content and the calls of one message.
    text_beside_reasoning: bool  # It accepts content and reasoning together in a message with calls.
    reasoning_field: str  # The message field from which it reads past reasoning.
    has_system: bool  # It renders a leading system message.
    system_before_results: bool  # It keeps the system message when the history ends in a tool result.
    late_system: bool  # It renders a system message that is not the first, and leaves it in place.
    needs_user: bool  # It fails, or drops the system message, if there is no user message.
    alternates: bool  # User and assistant messages must alternate.


class VisionSupport(Struct, frozen=True):
    """The images that a model accepts, and how its template renders an image."""

    types: frozenset[str]  # The media types that the engine decodes.
    placeholder: str = ""  # The text that the template writes for an image, if any.
    in_results: bool = False  # A tool result may contain an image.

    @property
    def tokens(self) -> tuple[str, ...]:
        """The placeholder's tokens, which must be escaped in a client's text."""
        return tuple(_TAG.findall(self.placeholder) or self.placeholder.split()[:1])


def traits_of(prober: Prober, origin: str) -> Traits:
    """Probe the template. This also sets `prober` to the message shape that the template accepts."""
    question, system = say("user", QUESTION), say("system", SYSTEM)
    _find_plain_shape(prober, origin)
    _find_call_shape(prober)
    field = _find_reasoning_field(prober)
    turn, tools = prober.tool_turn(), [probes.tool()]
    lists_tools = probes.DESCRIPTION in prober.with_tool()
    beside = prober.tool_turn({"content": ANSWER})
    late = prober.render(system, question, say("assistant", ANSWER), say("system", THOUGHT), say("user", FOLLOW_UP))
    added = prober.render(question, say("assistant", ANSWER), say("system", "") | {"tools": tools}, question)
    without_question = not turn or prober.render(system, *calling([probes.CALL]), tools=tools)
    return Traits(
        shape=prober.shape,
        needs_tool_list=prober.no_tools is not None,
        lists_tools=lists_tools,
        tools_in_system=lists_tools and probes.DESCRIPTION in added.partition(ANSWER)[2],
        writes_calls=_VALUE in turn,
        # A template without tool support may print any role, but its model was not trained on the role "tool".
        writes_results=RESULT in turn and (lists_tools or _VALUE in turn),
        short_ids=bool(turn) and not prober.tool_turn(id="call_with_a_long_id"),
        parallel_calls=probes.SIBLING[1]["first"] in prober.tool_turn(calls=[probes.CALL, probes.SIBLING]),
        text_beside_calls=ANSWER in beside and (_VALUE in beside) == (_VALUE in turn),
        text_beside_reasoning=not field or bool(prober.tool_turn({"content": ANSWER, field: THOUGHT})),
        reasoning_field=field or prober.shape.required_field or REASONING_FIELDS[0],
        has_system=SYSTEM in prober.render(system, question),
        system_before_results=not turn
        or SYSTEM in prober.render(system, question, *calling([probes.CALL]), tools=tools),
        late_system=0 <= late.find(ANSWER) < late.find(THOUGHT) and SYSTEM in late,
        needs_user=SYSTEM not in prober.render(system, tools=tools) or not without_question,
        alternates=FOLLOW_UP not in prober.render(question, say("user", FOLLOW_UP)),
    )


def vision_support(template: Template, types: frozenset[str]) -> VisionSupport:
    """Probe how the template renders an image in a user message and in a tool result."""
    if template.remote:  # An engine rejects an image part without image data, so its template cannot be probed.
        return VisionSupport(types)
    prober = Prober(template)
    # If the template writes no results, they become user messages, which can contain images.
    writes_results = traits_of(prober, template.source.origin).writes_results
    placeholder = _placeholder_in(prober.render(say("user", "") | _WITH_IMAGE))
    call, result = calling([CALL])
    in_result = _placeholder_in(prober.render(say("user", QUESTION), call, result | _WITH_IMAGE, tools=[tool()]))
    return VisionSupport(types, placeholder, not writes_results or (placeholder.strip() == in_result.strip() != ""))


def _find_plain_shape(prober: Prober, origin: str) -> None:
    """Find the shape of messages without tool calls. Raise SetupError if not even a question can be rendered."""
    question = say("user", QUESTION)
    for no_tools in (None, list[Json]()):
        prober.no_tools = no_tools
        if _find_parts(prober, "user", lambda: QUESTION in prober.render(question)):
            break
    else:
        cause = "it leaves the user's message out" if prober.render(question) else prober.last_refusal
        raise SetupError(f"{origin}: the template cannot render a plain question ({cause})")
    _find_parts(prober, "system", lambda: SYSTEM in prober.render(say("system", SYSTEM), question))
    if not _find_parts(prober, "assistant", lambda: ANSWER in prober.chat()):
        shapes = [replace(prober.shape, required_field=field) for field in REASONING_FIELDS]
        _adopt(prober, shapes, lambda: ANSWER in prober.chat())


def _find_call_shape(prober: Prober) -> None:
    """Find the shape of tool calls and results. A shape whose arguments come out as proper JSON is preferred."""
    shape = prober.shape
    # A required field is tried only if the template raised an error. If the backend renders, the arguments are always
    # sent as JSON text, as in OpenAI's API.
    fields = [shape.required_field, *(() if prober.tool_turn() else REASONING_FIELDS)]
    combinations = itertools.product(fields, ("text", "null", "absent"), dict.fromkeys((shape.string_arguments, True)))
    shapes = [
        replace(shape, required_field=field, empty=empty, string_arguments=text) for field, empty, text in combinations
    ]
    if not _adopt(prober, shapes, lambda: _VALUE in (turn := prober.tool_turn()) and not _MISPRINTED.search(turn)):
        _adopt(prober, shapes, lambda: _VALUE in prober.tool_turn())
    _find_parts(prober, "tool", lambda: RESULT in prober.tool_turn())


def _find_parts(prober: Prober, role: str, works: Callable[[], bool]) -> bool:
    """Try this role's content as text, and then as a list of parts. Return whether either works."""
    return _adopt(prober, [prober.shape, replace(prober.shape, parts=prober.shape.parts | {role})], works)


def _adopt(prober: Prober, shapes: list[MessageShape], works: Callable[[], bool]) -> bool:
    """Set the prober to the first shape that works, and return True. If none works, keep its previous shape."""
    before = prober.shape
    for shape in shapes:
        prober.shape = shape
        if works():
            return True
    prober.shape = before
    return False


def _find_reasoning_field(prober: Prober) -> str:
    """Return the message field from which the template reads past reasoning, or an empty string.

    Some templates render past reasoning only while thinking is on, so each field is also tried with thinking on. If the
    template reads it from a part of the content instead, the prober's shape is set to move the field there.
    """
    for variables, field in itertools.product(({}, effort_variables(prober)["high"]), REASONING_FIELDS):
        if THOUGHT in prober.tool_turn({field: THOUGHT}, **variables):
            prober.thought, prober.thinking = {field: THOUGHT}, variables
            return field
    thought = {probes.REASONING_FIELD: THOUGHT}

    def renders_part() -> bool:
        return THOUGHT in (turn := prober.tool_turn(thought)) and not _PRINTED_PART.search(turn)

    # An engine may reject a part that OpenAI's API does not have, so its template cannot be probed.
    if not prober.template.remote and _adopt(prober, [replace(prober.shape, thinking_part=True)], renders_part):
        prober.thought = thought
        return probes.REASONING_FIELD
    return ""


def _placeholder_in(prompt: str) -> str:
    """Return the text written for the image. It is empty if the template dropped the image or printed the raw parts."""
    written, found, _ = prompt.partition(RESULT)[2].partition(ANSWER)
    return written if found and written.strip(" \n\"'") and not re.search("[\"']type", written) else ""
