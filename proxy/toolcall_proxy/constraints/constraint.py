"""How a request's demands are enforced while decoding, given what the backend takes."""

import functools
import re

import msgspec

from toolcall_proxy.constraints.gbnf import GrammarTooLarge, Unsatisfiable
from toolcall_proxy.constraints.grammar import Demand, call_lead, turn_grammar
from toolcall_proxy.core.chat import Chat, Tool, ToolChoice
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.completion import Constraint, Start, Support
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.formats.definition import Format, fill
from toolcall_proxy.formats.writing import ANY_NAME, after_reasoning, answer_header, call_frame, turn_frame
from toolcall_proxy.schema.alternatives import TooComplex, rewritten

MAX_SCHEMA_BYTES = 1 << 20
_ANY_ARGUMENTS: Schema = {"type": "object"}
_PLAIN_NAME = re.compile(r"[\w.:/@$ -]+")  # any other might make a control token in a prefill, so the model writes it


def constrain(chat: Chat, format: Format, start: Start, thinks: bool, support: Support) -> Constraint:
    tools = [_as_enforced(tool, chat.choice) for tool in chat.callable_tools]
    if chat.choice.mode == "required":
        demand = Demand(tools, chat.one_call, "nothing")
    elif chat.answer_schema is not None:
        demand = Demand(tools, chat.one_call, "json", chat.answer_schema)
    elif support == "grammar" and call_lead(format) and (chat.choice.names or any(tool.strict for tool in tools)):
        demand = Demand(tools, chat.one_call, "text")
    else:
        return Constraint()
    if start is Start.MIDWAY and demand.otherwise == "json":
        raise RequestError(
            "response_format: an answer that is continued cannot be held to a format", param="response_format"
        )
    encoded = msgspec.json.encode(demand)
    # Printed for every backend, since printing is what finds a schema that nothing fits.
    grammar, fault = _grammar(format, start, thinks, encoded) if len(encoded) <= MAX_SCHEMA_BYTES else ("", _TOO_LARGE)
    if demand.otherwise == "text":
        return Constraint(grammar, _triggers(format, start, thinks) if grammar else ())
    if fault:
        param = "tools" if demand.otherwise == "nothing" else "response_format"
        raise RequestError(f"{param}: {fault}", code="invalid_schema", param=param)
    if support == "grammar":
        return Constraint(grammar)
    past_reasoning = format.reasoning[0].close[0] + after_reasoning(format) if start is Start.REASONING else ""
    if demand.otherwise == "nothing":
        return _opened_call(format, tools, past_reasoning + _past_content(format, start), support)
    if tools or not _takes(support, chat.answer_schema):
        return Constraint()
    return Constraint(schema=chat.answer_schema, assistant_prefix=past_reasoning + answer_header(format))


def constrain_arguments(chat: Chat, format: Format, tool: Tool, support: Support) -> Constraint:
    """For the rest of a turn whose prompt ends where the arguments of a strict tool begin."""
    if support == "grammar":
        tools = [_as_enforced(one, chat.choice) for one in chat.callable_tools]
        demand = msgspec.json.encode(Demand(tools, chat.one_call, "nothing", opened=tool.name))
        return Constraint(_grammar(format, Start.MIDWAY, False, demand)[0] if len(demand) <= MAX_SCHEMA_BYTES else "")
    if format.call[0].body == "json" and _takes(support, tool.parameters):
        return Constraint(schema=tool.parameters, suffix=turn_frame(format).around(call_frame(format, tool.name)).after)
    return Constraint()


def _as_enforced(tool: Tool, choice: ToolChoice) -> Tool:
    """A tool is held to its schema only if the client demands that, by `strict` or by naming the tool.

    Otherwise the mask would turn an invalid call, which the client can refuse, into a valid one that nobody meant.
    """
    strict = tool.strict or choice.single
    return Tool(tool.name, "", tool.parameters if strict else _ANY_ARGUMENTS, strict)


_TOO_LARGE = "the schema is too large or too deeply nested to be enforced"


@functools.lru_cache(maxsize=64)
def _grammar(format: Format, start: Start, thinks: bool, demand: bytes) -> tuple[str, str]:
    """The grammar, or why there is none."""
    try:
        return turn_grammar(format, start, thinks, msgspec.json.decode(demand, type=Demand)), ""
    except Unsatisfiable:
        return "", "no value can satisfy the schema"
    except (GrammarTooLarge, TooComplex, RecursionError):
        return "", _TOO_LARGE


def _triggers(format: Format, start: Start, thinks: bool) -> tuple[str, ...]:
    """The grammar wakes where reasoning begins or ends too, so that a marker mentioned there forces no call."""
    if start is Start.REASONING:
        return tuple(fill(pair.close[0]).strip() for pair in format.reasoning)
    opening = [fill(pair.open[0]).rstrip() for pair in format.reasoning] if thinks and start is Start.TURN else []
    return call_lead(format), *opening


def _takes(support: Support, schema: Schema | None) -> bool:
    return support == "schema" or (support == "properties" and "properties" in (schema or {}))


def _past_content(format: Format, start: Start) -> str:
    return format.content.close[0] if format.content and start is Start.WRAPPED else ""


def _opened_call(format: Format, tools: list[Tool], before: str, support: Support) -> Constraint:
    call, turn = format.call[0], turn_frame(format)
    # Even a schema that allows any object restricts values once the engine has compiled it. llama.cpp's converter,
    # which Ollama uses, ends a number after 16 digits, and TGI's forbids most escapes in strings.
    takes_schema = support != "nothing" and call.body == "json" and all(tool.strict for tool in tools)
    if len(tools) == 1 and _PLAIN_NAME.fullmatch(tools[0].name):
        frame = turn.around(call_frame(format, tools[0].name))
        if takes_schema and _takes(support, tools[0].parameters):
            return Constraint(schema=tools[0].parameters, assistant_prefix=before + frame.before, suffix=frame.after)
        return Constraint(assistant_prefix=before + frame.before.rstrip(" "))
    frame = turn.around(call_frame(format, ANY_NAME))
    if (
        takes_schema
        and not call.named
        and (opening := re.fullmatch(r'([^{]*)\{"name": "\ue000", "(\w+)": ', frame.before))
    ):
        schema = _one_of_the_calls(tools, opening[2])
        return Constraint(schema=schema, assistant_prefix=before + opening[1], suffix=frame.after.removeprefix("}"))
    return Constraint(assistant_prefix=before + frame.before.partition(ANY_NAME)[0])


def _one_of_the_calls(tools: list[Tool], key: str) -> Schema:
    def call(names: list[str], arguments: Schema) -> Schema:
        properties = {"name": {"type": "string", "enum": names}, key: arguments}
        return {"type": "object", "properties": properties, "required": ["name", key]}

    calls = [
        call([tool.name], rewritten(tool.parameters, functools.partial(_moved, f"#/anyOf/{at}/properties/{key}")))
        for at, tool in enumerate(tools)
    ]
    # TGI insists on top-level properties.
    return call([tool.name for tool in tools], {"type": "object"}) | {"anyOf": calls}


def _moved(place: str, schema: Schema) -> Schema:
    """With its local reference pointing below `place`."""
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        return schema | {"$ref": place + reference[1:]}
    return schema
