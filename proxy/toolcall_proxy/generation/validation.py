"""Validates calls and answers, and turns a broken `tool_choice`, `strict` or `response_format` into an error.

These checks run whatever the backend enforced while decoding.
"""

import logging
from collections import Counter

from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.core.events import InterventionRecord
from toolcall_proxy.generation.output import TurnOutput, WrittenCall
from toolcall_proxy.schema.validation import SchemaViolation, Uncheckable, find_violations

log = logging.getLogger(__name__)


class Validator:
    """Validates each call once, however many versions of the text hold it."""

    def __init__(self, chat: Chat, request_id: str, repairs: Counter[str]) -> None:
        self._chat, self._request_id, self._repairs = chat, request_id, repairs
        self._tools = {tool.name: tool for tool in chat.callable_tools if tool.strict or chat.delivery == "verified"}
        self._checked: dict[tuple[str, str], WrittenCall] = {}

    async def check(self, output: TurnOutput) -> None:
        """Validate the calls that are new, and the content once the turn has finished."""
        for call in output.calls[output.calls_checked :]:
            if call.complete and (tool := self._tools.get(call.name)):
                known = self._checked.setdefault((call.name, call.arguments), call)
                if known is call:
                    known.violations, known.unchecked = await self._violations(
                        call.arguments, tool.parameters, tool.strict
                    )
                call.violations, call.unchecked = known.violations, known.unchecked
        output.calls_checked = len(output.calls)
        if (schema := self._chat.answer_schema) is not None and is_plain_answer(output):
            output.answer_violations, output.answer_unchecked = await self._violations(output.content, schema, True)

    async def _violations(
        self, value: str, schema: Schema, is_demanded: bool
    ) -> tuple[list[SchemaViolation], Uncheckable | None]:
        request = self._request_id
        try:
            violations = await find_violations(value, schema, partial=not is_demanded)
        except Uncheckable as error:
            log.warning("request %s: a schema could not be checked", request)
            self._repairs["unchecked_arguments"] += 1
            return [], error
        if violations:
            log.warning("request %s: the output breaks its schema at the keyword %r", request, violations[0].keyword)
            self._repairs["invalid_arguments"] += 1
        return violations, None


def is_plain_answer(output: TurnOutput) -> bool:
    """Whether the turn has ended by itself, with no complete call."""
    return bool(output.finish and output.finish.reason != "length" and not any(call.complete for call in output.calls))


def is_forbidden(chat: Chat, name: str) -> bool:
    """Whether `tool_choice` rules this tool out."""
    limited = chat.choice.mode == "required" or chat.choice.names is not None
    return limited and all(tool.name != name for tool in chat.callable_tools)


def broken_guarantee(chat: Chat, output: TurnOutput) -> RequestError | None:
    """The error that replaces a finished answer which does not meet the request's demands."""
    forced, calls = chat.choice.mode == "required", [call for call in output.calls if call.complete]
    for call in calls:
        if is_forbidden(chat, call.name):
            return _failed(f"{call.name!r} was called, which tool_choice does not allow", "tool_choice_not_honored")
        if call.unchecked:
            return _unchecked(call.unchecked, "tools", "invalid_tool_arguments")
        if call.violations and any(tool.strict and tool.name == call.name for tool in chat.tools):
            problem = f"The arguments for {call.name!r} break the schema: {call.violations[0].message}"
            return _failed(problem, "invalid_tool_arguments")
    if is_plain_answer(output) and output.calls and chat.delivery == "verified":
        return _failed("The tool call was incomplete, or not in the right syntax", "malformed_tool_call")
    # If the length limit cut a forced call, or the reasoning before it, the finish reason says so, and no error.
    if forced and (is_plain_answer(output) or (not output.calls and output.content.strip())):
        return _failed("tool_choice demands a call, but no complete one was made", "tool_choice_not_honored")
    if output.answer_unchecked:
        return _unchecked(output.answer_unchecked, "response_format", "invalid_structured_output")
    if output.answer_violations:
        problem = f"The answer breaks response_format: {output.answer_violations[0].message}"
        return _failed(problem, "invalid_structured_output")
    return None


def report_calls(chat: Chat, output: TurnOutput) -> tuple[InterventionRecord, ...]:
    """Under verified delivery, a record for each name that was respelled and each invalid call that goes out."""
    offered, reports = {tool.name for tool in chat.offered_tools}, list[InterventionRecord]()
    for call in output.calls if chat.delivery == "verified" else ():
        if call.complete and (call.parsed.respelled or call.name not in offered):
            reports.append(InterventionRecord("unknown_tool", "helped" if call.parsed.respelled else "failed", 0))
        if call.violations:
            reports.append(InterventionRecord("invalid_arguments", "failed", 0))
    return tuple(reports)


def _failed(problem: str, code: str) -> RequestError:
    """A 502, since the fault lies behind the proxy and another request may succeed."""
    return RequestError(f"The model failed: {problem}", status=502, code=code)


def _unchecked(error: Uncheckable, param: str, code: str) -> RequestError:
    if error.schema_at_fault:
        message = f"{param}: the schema cannot be checked: {error.message}"
        return RequestError(message, code="invalid_schema", param=param)
    return RequestError(f"The model's output could not be checked: {error.message}", status=502, code=code)
