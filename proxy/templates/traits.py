"""What a template can render, found by probing it. A history is repaired only where its template needs it."""

import itertools
import re
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from proxy.core.errors import SetupError
from proxy.core.wire import Json
from proxy.templates import probes
from proxy.templates.probes import ANSWER, FOLLOW_UP, QUESTION, RESULT, SYSTEM, THOUGHT, Prober, calling, say
from proxy.templates.shaping import MessageShape
from proxy.templates.thinking import effort_variables

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thoughts", "thought", "think", "tool_plan")
_VALUE = probes.ARGUMENTS["first"]
_MISPRINTED = re.compile(rf"""'first': '{_VALUE}|\\"{_VALUE}""")  # as a Python dict, or as JSON encoded twice


class Traits(Struct, frozen=True, kw_only=True):
    shape: MessageShape
    needs_tool_list: bool  # it fails when `tools` is null
    lists_tools: bool
    tools_in_system: bool  # it lists the `tools` of a later system message, in that message's place
    writes_calls: bool
    writes_results: bool
    short_ids: bool  # a call's id must be nine letters or digits
    parallel_calls: bool
    text_beside_calls: bool
    text_beside_reasoning: bool
    reasoning_field: str
    has_system: bool
    system_before_results: bool  # it keeps the system message when the history ends in a tool's result
    late_system: bool  # it renders a system message that is not the first, in its place
    needs_user: bool  # it fails, or drops the system message, if no user has spoken
    alternates: bool  # user and assistant must take turns


def traits_of(prober: Prober, origin: str) -> Traits:
    """Also leaves `prober` with the message shape that this template accepts."""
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
        # A template that knows no tools may print any role, but its model has never seen this one.
        writes_results=RESULT in turn and (lists_tools or _VALUE in turn),
        short_ids=bool(turn) and not prober.tool_turn(id="call_with_a_long_id"),
        parallel_calls=probes.SIBLING[1]["first"] in prober.tool_turn(calls=[probes.CALL, probes.SIBLING]),
        text_beside_calls=ANSWER in beside and (_VALUE in beside) == (_VALUE in turn),
        text_beside_reasoning=not field or bool(prober.tool_turn({"content": ANSWER, field: THOUGHT})),
        reasoning_field=field or prober.shape.required_field or _REASONING_FIELDS[0],
        has_system=SYSTEM in prober.render(system, question),
        system_before_results=not turn
        or SYSTEM in prober.render(system, question, *calling([probes.CALL]), tools=tools),
        late_system=0 <= late.find(ANSWER) < late.find(THOUGHT) and SYSTEM in late,
        needs_user=SYSTEM not in prober.render(system, tools=tools) or not without_question,
        alternates=FOLLOW_UP not in prober.render(question, say("user", FOLLOW_UP)),
    )


def _find_plain_shape(prober: Prober, origin: str) -> None:
    question = say("user", QUESTION)
    for no_tools in (None, list[Json]()):
        prober.no_tools = no_tools
        if _find_parts(prober, "user", lambda: QUESTION in prober.render(question)):
            break
    else:
        cause = "it leaves the user's message out" if prober.render(question) else prober.refusal
        raise SetupError(f"{origin}: the template cannot render a plain question ({cause})")
    _find_parts(prober, "system", lambda: SYSTEM in prober.render(say("system", SYSTEM), question))
    if not _find_parts(prober, "assistant", lambda: ANSWER in prober.chat()):
        shapes = [replace(prober.shape, required_field=field) for field in _REASONING_FIELDS]
        _adopt(prober, shapes, lambda: ANSWER in prober.chat())


def _find_call_shape(prober: Prober) -> None:
    shape = prober.shape
    # Only a refusal suggests a missing field, and a backend that renders is sent OpenAI's text in any case.
    fields = [shape.required_field, *(() if prober.tool_turn() else _REASONING_FIELDS)]
    ways = itertools.product(fields, ("text", "null", "absent"), dict.fromkeys((shape.string_arguments, True)))
    shapes = [replace(shape, required_field=field, empty=empty, string_arguments=text) for field, empty, text in ways]
    if not _adopt(prober, shapes, lambda: _VALUE in (turn := prober.tool_turn()) and not _MISPRINTED.search(turn)):
        _adopt(prober, shapes, lambda: _VALUE in prober.tool_turn())
    _find_parts(prober, "tool", lambda: RESULT in prober.tool_turn())


def _find_parts(prober: Prober, role: str, works: Callable[[], bool]) -> bool:
    return _adopt(prober, [prober.shape, replace(prober.shape, parts=prober.shape.parts | {role})], works)


def _adopt(prober: Prober, shapes: list[MessageShape], works: Callable[[], bool]) -> bool:
    """Leave the prober with the first shape that works, or else as it was."""
    before = prober.shape
    for shape in shapes:
        prober.shape = shape
        if works():
            return True
    prober.shape = before
    return False


def _find_reasoning_field(prober: Prober) -> str:
    """Some templates show past reasoning only while thinking is on."""
    for variables, field in itertools.product(({}, effort_variables(prober.template)["high"]), _REASONING_FIELDS):
        if THOUGHT in prober.tool_turn({field: THOUGHT}, **variables):
            prober.thought, prober.thinking = {field: THOUGHT}, variables
            return field
    return ""
