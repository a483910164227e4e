"""Builds the grammar of an entire turn: any reasoning, then calls in the model's syntax, a JSON answer, or text."""

import string
from collections.abc import Callable
from typing import Literal

from msgspec import Struct, json

from toolcall_proxy.constraints.gbnf import NEVER, Alternative, Rules, characters, literal, none_of
from toolcall_proxy.constraints.values import PLAIN_JSON, ValueRules
from toolcall_proxy.core.chat import Tool
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.completion import Start
from toolcall_proxy.formats.definition import HOLE, Format, fill, lead
from toolcall_proxy.formats.writing import after_reasoning, answer_header, call_frame, turn_frame, withheld_closer

_PLACEHOLDER = "\ue001"  # This placeholder stands for text that differs between calls, such as an index or an id.


class TurnSpec(Struct):
    """What a turn's grammar must allow. `otherwise` says what the model may write instead of tool calls."""

    tools: list[Tool]
    one_call: bool
    otherwise: Literal["nothing", "text", "json"]
    answer_schema: Schema | None = None
    opened: str | None = None  # The tool whose call the prompt has already written up to the arguments.


def call_trigger(format: Format) -> str:
    """Return the fixed text that begins a call, or an empty string if no such text distinguishes a call from prose."""
    opener = (format.group or format.call[0]).open[0]
    if format.channels:  # Every message begins with the same marker, so the header up to the tool's name is needed.
        header = HOLE.split(opener)[0]
        others = [marker for pair in (*format.reasoning, format.content) if pair for marker in pair.open]
        is_distinct = lead(opener).endswith(">") and not any(marker.startswith(header) for marker in others)
        return header if is_distinct else ""
    return "" if format.call[0].bare else lead(opener)


def turn_grammar(format: Format, start: Start, thinks: bool, spec: TurnSpec) -> str:
    """Return the GBNF for the part of a turn that follows `start`."""
    rules = Rules()
    space = '""' if format.channels else rules.either([r"[ \n]{0,4}"])
    if spec.opened:
        return rules.print([_calls(rules, format, spec, space, "")])
    if spec.otherwise == "text":
        answer = _text_then_calls(rules, format, spec, space)
    else:
        answer = _forced(rules, format, start, spec, space)
    after = [literal(after_reasoning(format)), answer]
    thoughts = {pair.open[0]: rules.text_until(fill(pair.close[0]).strip()) for pair in format.reasoning}
    if start is Start.REASONING:
        return rules.print([rules.either(*([thought] for thought in thoughts.values())), *after])
    if start is Start.TURN and thinks:
        blocks = ([space, literal(fill(opener).rstrip()), thought, *after] for opener, thought in thoughts.items())
        return rules.print([rules.either(*blocks, [answer])])
    return rules.print([answer])


def _text_then_calls(rules: Rules, format: Format, spec: TurnSpec, space: str) -> str:
    """Allow any text until a call's header reaches a name, so that prose which mentions the opener forces no call."""
    header = turn_frame(format).around(call_frame(format, _PLACEHOLDER, _PLACEHOLDER)).before.partition(_PLACEHOLDER)[0]
    initials = {*string.ascii_letters, *string.digits, "_", *(tool.name[:1] for tool in spec.tools)}
    answer = rules.reserve()
    after = rules.either([_calls(rules, format, spec, space, header)], [none_of(initials), answer], [])
    rules.define(answer, [[rules.text_until(header, then=[after], may_end=True)]])
    return answer


def _forced(rules: Rules, format: Format, start: Start, spec: TurnSpec, space: str) -> str:
    """Allow only calls or, if there is an answer schema, a JSON answer, which the format may wrap in markers."""
    calls = _calls(rules, format, spec, space, "")
    answer = NEVER
    if spec.otherwise == "json":
        assert spec.answer_schema is not None
        answer = ValueRules(rules, PLAIN_JSON, spec.answer_schema).answer()
    plain = rules.either([space, calls], [space, answer, space])
    if not format.content:
        return plain
    if header := answer_header(format):
        return rules.either([calls], [literal(header), answer])
    opener, closer = literal(format.content.open[0].strip()), literal(format.content.close[0].strip())
    wrapped = rules.either([plain, rules.optional(closer)], [space, closer, space, calls])
    return wrapped if start is Start.WRAPPED else rules.either([plain], [space, opener, wrapped])


def _calls(rules: Rules, format: Format, spec: TurnSpec, space: str, written: str) -> str:
    """Return a rule for one or more calls, without the text `written`, which an earlier rule has matched."""
    call, turn = format.call[0], turn_frame(format)
    closer = withheld_closer(format)
    firsts, others = [], []
    bodies: dict[bytes, str] = {}  # All tools that are not strict have the same schema, and so share their rules.
    for tool in spec.tools:
        before, after = call_frame(format, tool.name, _PLACEHOLDER)
        if (schema := json.encode(tool.parameters)) not in bodies:
            bodies[schema] = ValueRules(rules, format, tool.parameters).arguments()
        # The call's closer may begin like a further argument's opener, so both are split into single characters.
        rest = [bodies[schema], *_spelled(after.removesuffix(closer), format, characters)]
        if not spec.opened:
            firsts.append([*_spelled((turn.before + before).removeprefix(written), format), *rest])
        elif tool.name == spec.opened:
            firsts.append(rest)
        others.append([*_spelled(before, format), *rest])
    separator = [literal(closer + call.separator)] if call.separator.strip() or call.list else [space]
    more = '""' if spec.one_call else rules.repeat([*separator, rules.either(*others)])
    return rules.either([rules.either(*firsts), more, literal(turn.after), space])


def _spelled(text: str, format: Format, spell: Callable[[str], str] = literal) -> Alternative:
    """Return the symbols for a call's fixed text, with a pattern for an id or an index at each placeholder."""
    varying = f"[a-zA-Z0-9]{{{format.id_length}}}" if "{id}" in format.call[0].open[0] else "[0-9]{1,4}"
    first, *others = map(spell, text.split(_PLACEHOLDER))
    return [first, *(symbol for other in others for symbol in (varying, other))]
