"""Chooses how `tool_choice`, strict tools and `response_format` are enforced while decoding.

A backend that accepts grammars gets one for the entire turn. For any other backend, the opening of the call is written
into the prompt as an assistant prefix, and the backend gets a JSON schema or a regex for the rest if it accepts one.
"""

import functools
import hashlib
import re
import string
import sys
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

import msgspec
from cachetools import cached
from msgspec import Struct, json

from toolcall_proxy.constraints.gbnf import (
    NEVER,
    Alternative,
    GrammarTooLarge,
    Rules,
    Unsatisfiable,
    characters,
    literal,
    none_of,
)
from toolcall_proxy.constraints.regex import schema_regex
from toolcall_proxy.constraints.values import PLAIN_JSON, ValueRules
from toolcall_proxy.core import caches
from toolcall_proxy.core.chat import Chat, Tool, ToolChoice
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.completion import Constraint, Start, Support
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.formats.definition import HOLE, Format, fill, lead
from toolcall_proxy.formats.writing import (
    ANY_NAME,
    after_reasoning,
    answer_header,
    call_frame,
    turn_frame,
    withheld_closer,
)
from toolcall_proxy.schema.alternatives import TooComplex
from toolcall_proxy.schema.rewriting import Location, rewritten

MAX_SCHEMA_BYTES = 1 << 20
_CACHE_BYTES = 16 << 20
_CACHE_ENTRY_BYTES = 400  # An estimate of the memory that an entry takes besides its grammar.
_TOO_LARGE = "the schema is too large or too deeply nested to be enforced"
_ANY_ARGUMENTS: Schema = {"type": "object"}
# Any other tool name might form a special token in an assistant prefix, so the model has to write such a name itself.
_PLAIN_NAME = re.compile(r"[\w.:/@$ -]+")
_PLACEHOLDER = "\ue001"  # This placeholder stands for text that differs between calls, such as an index or an id.


class _Compiled(NamedTuple):
    """A grammar, or the reason why there is none."""

    grammar: str = ""
    error: str = ""


def constrain(chat: Chat, format: Format, start: Start, thinks: bool, support: Support) -> Constraint:
    """Return the constraint for a generation that begins at `start`. `thinks` says whether the model may reason.

    Raise `RequestError` if a call or a JSON answer is forced and no grammar can be compiled for it.
    """
    tools = [_as_enforced(tool, chat.choice) for tool in chat.callable_tools]
    if chat.choice.mode == "required":
        spec = TurnSpec(tools, chat.one_call, "nothing")
    elif chat.answer_schema is not None:
        spec = TurnSpec(tools, chat.one_call, "json", chat.answer_schema)
    elif support == "grammar" and call_trigger(format) and (chat.choice.names or any(tool.strict for tool in tools)):
        spec = TurnSpec(tools, chat.one_call, "text")
    else:
        return Constraint()
    if start is Start.MIDWAY and spec.otherwise == "json":
        raise RequestError(
            "response_format: an answer that is continued cannot be held to a format", param="response_format"
        )
    # The grammar is compiled for every backend, because compiling is what detects an unsatisfiable schema.
    grammar, error = _compile(format, start, thinks, msgspec.json.encode(spec))
    if spec.otherwise == "text":
        return Constraint(grammar, _triggers(format, start, thinks) if grammar else ())
    if error:
        param = "tools" if spec.otherwise == "nothing" else "response_format"
        raise RequestError(f"{param}: {error}", code="invalid_schema", param=param)
    if support == "grammar":
        return Constraint(grammar)
    past_reasoning = format.reasoning[0].close[0] + after_reasoning(format) if start is Start.REASONING else ""
    if spec.otherwise == "nothing":
        return _opened_call(format, tools, past_reasoning + _past_content(format, start), support)
    if tools or chat.answer_schema is None:
        return Constraint()
    return _json_value(support, chat.answer_schema, past_reasoning + answer_header(format), "") or Constraint()


def constrain_arguments(chat: Chat, format: Format, tool: Tool, support: Support) -> Constraint:
    """Return the constraint for the rest of a turn whose prompt ends where a strict tool's arguments begin."""
    if support == "grammar":
        tools = [_as_enforced(offered, chat.choice) for offered in chat.callable_tools]
        spec = TurnSpec(tools, chat.one_call, "nothing", opened=tool.name)
        return Constraint(_compile(format, Start.MIDWAY, False, msgspec.json.encode(spec)).grammar)
    if format.call[0].body != "json":
        return Constraint()
    closers = turn_frame(format).around(call_frame(format, tool.name)).after
    return _json_value(support, _ANY_ARGUMENTS | tool.parameters, "", closers) or Constraint()


def _as_enforced(tool: Tool, choice: ToolChoice) -> Tool:
    """Return the tool with the schema to enforce: its own if it is `strict` or named by `tool_choice`, else any object.

    For other tools, masking tokens would turn an invalid call, which the client can refuse, into a valid call that
    nobody meant.
    """
    strict = tool.strict or choice.single
    return Tool(tool.name, "", tool.parameters if strict else _ANY_ARGUMENTS, strict)


def _cache_key(format: Format, start: Start, thinks: bool, encoded_spec: bytes) -> Hashable:
    """The key holds only a digest of the client's schemas, because keys do not count towards the cache's size."""
    return format, start, thinks, hashlib.blake2b(encoded_spec).digest()


def _size_in_memory(compiled: _Compiled) -> int:
    return _CACHE_ENTRY_BYTES + sys.getsizeof(compiled.grammar)


@cached(caches.text_cache(_CACHE_BYTES, _size_in_memory), _cache_key, caches.lock)
def _compile(format: Format, start: Start, thinks: bool, encoded_spec: bytes) -> _Compiled:
    """Compile a `TurnSpec`, given as JSON. The cache expires, because a grammar quotes the client's keys and values."""
    if len(encoded_spec) > MAX_SCHEMA_BYTES:
        return _Compiled(error=_TOO_LARGE)
    try:
        return _Compiled(turn_grammar(format, start, thinks, msgspec.json.decode(encoded_spec, type=TurnSpec)))
    except Unsatisfiable:
        return _Compiled(error="no value can satisfy the schema")
    except (GrammarTooLarge, TooComplex, RecursionError):
        return _Compiled(error=_TOO_LARGE)


def _triggers(format: Format, start: Start, thinks: bool) -> tuple[str, ...]:
    """Return the strings that activate a lazy grammar.

    The reasoning's delimiters are among them, so that a call's opener inside the reasoning does not force a call.
    """
    if start is Start.REASONING:
        return tuple(fill(pair.close[0]).strip() for pair in format.reasoning)
    opening = [fill(pair.open[0]).rstrip() for pair in format.reasoning] if thinks and start is Start.TURN else []
    return call_trigger(format), *opening


def _json_value(support: Support, schema: Schema, before: str, after: str) -> Constraint | None:
    """Return the constraint for a JSON value between two fixed texts, or None if the backend cannot enforce it."""
    regex = schema_regex(schema) if support == "regex" else ""
    if support != "schema" and not regex:
        return None
    return Constraint(schema=schema, regex=regex, assistant_prefix=before, suffix=after)


def _past_content(format: Format, start: Start) -> str:
    """Return the text that closes the answer's wrapper, if the prompt has opened it."""
    return format.content.close[0] if format.content and start is Start.WRAPPED else ""


def _opened_call(format: Format, tools: list[Tool], before: str, support: Support) -> Constraint:
    """Force a call without a grammar, by an assistant prefix that holds `before` and the fixed start of the call."""
    call, turn = format.call[0], turn_frame(format)
    # Even a schema that allows any object restricts values once the engine has compiled it. llama.cpp's converter,
    # which Ollama uses, ends a number after 16 digits.
    takes_schema = call.body == "json" and all(tool.strict for tool in tools)
    if len(tools) == 1 and _PLAIN_NAME.fullmatch(tools[0].name):
        frame = turn.around(call_frame(format, tools[0].name))
        arguments = _ANY_ARGUMENTS | tools[0].parameters
        if takes_schema and (value := _json_value(support, arguments, before + frame.before, frame.after)):
            return value
        return Constraint(assistant_prefix=before + frame.before.rstrip(" "))
    frame = turn.around(call_frame(format, ANY_NAME))
    if (
        takes_schema
        and not call.named
        and (opening := re.fullmatch(r'([^{]*)\{"name": "\ue000", "(\w+)": ', frame.before))
    ):
        schema = _any_call_schema(tools, opening[2])
        if value := _json_value(support, schema, before + opening[1], frame.after.removeprefix("}")):
            return value
    return Constraint(assistant_prefix=before + frame.before.partition(ANY_NAME)[0])


def _any_call_schema(tools: list[Tool], key: str) -> Schema:
    """Return a schema for a JSON object that holds one tool's `name`, and that tool's arguments under `key`."""
    calls = []
    for index, tool in enumerate(tools):
        rebase = functools.partial(_with_reference_rebased, f"#/anyOf/{index}/properties/{key}")
        arguments = _ANY_ARGUMENTS | rewritten(tool.parameters, rebase)
        properties = {"name": {"type": "string", "enum": [tool.name]}, key: arguments}
        calls.append({"type": "object", "properties": properties, "required": ["name", key]})
    return {"anyOf": calls}


def _with_reference_rebased(new_root: str, schema: Schema, _: Location) -> Schema:
    """Adjust a local reference for a schema whose root has been moved to the pointer `new_root`."""
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        return schema | {"$ref": new_root + reference[1:]}
    return schema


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
