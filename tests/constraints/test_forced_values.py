"""Only `strict`, `response_format` or a `tool_choice` that names the tool may force a value."""

import pytest

from tests.support.grammars import Grammar
from tests.support.parsing import CATALOGUE, FORMATS
from tests.support.schemas import record
from toolcall_proxy.constraints.constraint import constrain
from toolcall_proxy.core.chat import MAX_TOOLS, Chat, Message, Tool, ToolChoice
from toolcall_proxy.core.completion import Start
from toolcall_proxy.formats.writing import withheld_closer, write_calls

PAY = record(amount={"type": "integer", "maximum": 100}, currency={"enum": ["USD", "EUR"]})
NOT_STRICT, STRICT = Tool("pay", "", PAY), Tool("refund", "", PAY, strict=True)
VALID = {"amount": 5, "currency": "EUR"}
INVALID = [{"amount": 5000, "currency": "JPY"}, {"currency": None, "amount": "all", "note": {"to": [1]}}, {}]
HERMES = CATALOGUE.find("hermes")


def constraint_for(tools, choice, support="grammar", format=HERMES, **fields):
    chat = Chat(messages=[Message("user")], tools=tools, choice=choice, **fields)
    return constrain(chat, format, Start.TURN, False, support)


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_required_call_is_forced_and_its_values_are_not(format):
    grammar = Grammar(constraint_for([NOT_STRICT], ToolChoice("required"), format=format).grammar)

    def written(name, arguments):
        return write_calls(format, [(name, arguments)]).removesuffix(withheld_closer(format))

    for arguments in (VALID, *INVALID):
        assert grammar.accepts(written("pay", arguments))
    assert not grammar.accepts(written("steal", VALID))
    assert not grammar.accepts("No.")


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "minimax_m3"])
@pytest.mark.parametrize(
    ("choice", "fields"),
    [
        (ToolChoice("required"), {}),
        (ToolChoice("required", ("pay", "refund")), {}),
        (ToolChoice("auto", ("pay", "refund")), {}),
        (ToolChoice(), {}),
        (ToolChoice(), {"answer_schema": {"type": "object"}}),
    ],
)
def test_a_strict_tool_does_not_constrain_the_tool_beside_it(name, choice, fields):
    format = CATALOGUE.find(name)
    grammar = Grammar(constraint_for([NOT_STRICT, STRICT], choice, format=format, **fields).grammar)
    assert grammar.accepts(write_calls(format, [("refund", VALID)]))
    for arguments in INVALID:
        assert grammar.accepts(write_calls(format, [("pay", arguments)]))
        assert not grammar.accepts(write_calls(format, [("refund", arguments)]))


def test_a_named_tool_is_held_to_its_schema_and_the_only_allowed_one_is_not():
    call = write_calls(HERMES, [("pay", INVALID[0])])
    assert not Grammar(constraint_for([NOT_STRICT], ToolChoice.named("pay")).grammar).accepts(call)
    assert Grammar(constraint_for([NOT_STRICT], ToolChoice("required", ("pay",))).grammar).accepts(call)


@pytest.mark.parametrize("support", ["schema", "regex"])
def test_an_engine_that_takes_schemas_gets_one_only_where_values_may_be_forced(support):
    required = ToolChoice("required")
    assert constraint_for([NOT_STRICT], ToolChoice.named("pay"), support).schema == PAY
    assert constraint_for([STRICT], required, support).schema == PAY
    single, both = (constraint_for(tools, required, support) for tools in ([NOT_STRICT], [NOT_STRICT, STRICT]))
    assert (single.schema, single.assistant_prefix) == (None, '<tool_call>\n{"name": "pay", "arguments":')
    assert (both.schema, both.assistant_prefix) == (None, '<tool_call>\n{"name": "')


def test_a_call_can_be_required_of_as_many_tools_as_a_request_may_have():
    format, tools = CATALOGUE.find("qwen3_xml"), [Tool(f"tool{at}", "", PAY) for at in range(MAX_TOOLS)]
    assert f"tool{MAX_TOOLS - 1}" in constraint_for(tools, ToolChoice("required"), format=format).grammar
