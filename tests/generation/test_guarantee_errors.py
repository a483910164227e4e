"""An answer that cannot meet `tool_choice`, `strict` or `response_format`: its retries, its error and its reports."""

import pytest

from tests.support.calls import SAVE, SHOW, TOOLS, ask, save, written
from tests.support.schemas import record
from tests.support.turns import Cut, Meant
from toolcall_proxy.generation import validation
from toolcall_proxy.schema.validation import Uncheckable

STRICT = [{"function": {"name": "save", "parameters": SAVE, "strict": True}}]
COUNT = {"type": "json_schema", "json_schema": {"name": "count", "schema": record(n={"type": "integer"})}}
ANSWER = {"response_format": COUNT, "tools": [], "stream": False}
THOUGHT = "<think>\nHm.\n</think>\n\n"


def error_of(outcome):
    return outcome.failure.status, outcome.failure.code, outcome.failure.message


@pytest.mark.parametrize(
    ("text", "body", "cause", "code", "problem"),
    [
        (
            "No.",
            {"tool_choice": "required"},
            "no_call",
            "tool_choice_not_honored",
            "tool_choice demands a call, but no complete one was made",
        ),
        (
            written(SHOW),
            {"tool_choice": {"function": {"name": "save"}}},
            "no_call",
            "tool_choice_not_honored",
            "'show' was called, which tool_choice does not allow",
        ),
        (
            written(save(mode=None)),
            {"tools": STRICT},
            "invalid_arguments",
            "invalid_tool_arguments",
            "The arguments for 'save' break the schema: <violation>",
        ),
        (
            written(save()).partition(" there")[0],
            {},
            "malformed_call",
            "malformed_tool_call",
            "The tool call was incomplete, or not in the right syntax",
        ),
        ("{}", ANSWER, "invalid_answer", "invalid_structured_output", "The answer breaks response_format: <violation>"),
    ],
    ids=["no call", "another tool", "strict", "malformed", "response_format"],
)
def test_after_two_retries_the_client_gets_a_502_that_says_what_the_model_did(text, body, cause, code, problem):
    outcome = ask(text, "?", **body)
    assert (outcome.causes, outcome.intervention_records) == ([cause] * 2, [(cause, "failed")])
    status, given_code, message = error_of(outcome)
    start, has_violation, _ = f"The model failed: {problem}".partition("<violation>")
    assert (status, given_code, message[: len(start)]) == (502, code, start)
    assert "required" in message[len(start) :] if has_violation else message == start


@pytest.mark.parametrize("schema_at_fault", [True, False])
@pytest.mark.parametrize(
    ("text", "body", "param", "code"),
    [
        (written(save()), {"tools": STRICT}, "tools", "invalid_tool_arguments"),
        ('{"n": 1}', ANSWER, "response_format", "invalid_structured_output"),
    ],
    ids=["strict", "response_format"],
)
def test_what_cannot_be_checked_is_not_delivered(monkeypatch, caplog, text, body, param, code, schema_at_fault):
    async def give_up(*_, **__):
        raise Uncheckable("too slow", schema_at_fault=schema_at_fault)

    monkeypatch.setattr(validation, "find_violations", give_up)
    outcome = ask(text, **body)
    assert (outcome.calls, outcome.answer.content, len(outcome.completions)) == ([], "", 1)
    if schema_at_fault:
        assert error_of(outcome) == (400, "invalid_schema", f"{param}: the schema cannot be checked: too slow")
        assert outcome.failure.param == param
    else:
        assert error_of(outcome) == (502, code, "The model's output could not be checked: too slow")
    assert outcome.stats.repairs == {"unchecked_arguments": 1}
    assert caplog.messages == ["request test: a schema could not be checked"]


def test_each_invalid_call_is_reported_but_equal_calls_are_checked_once(caplog):
    outcome = ask(written(save(mode="x"), save(mode="x"), save(lines=501), ("other", {})))
    records = [(one.cause, one.outcome, one.tokens) for one in outcome.answer.finish.interventions]
    assert records == [("invalid_arguments", "failed", 0)] * 3 + [("unknown_tool", "failed", 0)]
    assert (outcome.stats.repairs, outcome.stats.calls) == ({"invalid_arguments": 2}, 4)
    assert caplog.messages == [
        f"request test: the output breaks its schema at the keyword {keyword!r}" for keyword in ("enum", "maximum")
    ]


def test_the_length_limit_excuses_a_missing_call_or_answer_but_not_prose_in_its_place():
    for text in ("<think>\nHm", written(save()).partition(" there")[0]):
        outcome = ask(Cut(text), tool_choice="required")
        assert (outcome.error, outcome.answer.finish.reason, len(outcome.completions)) == (None, "length", 1)
    assert ask(Cut('{"n": '), **ANSWER).answer.content == '{"n": '
    assert ask(Cut("I would rather"), tool_choice="required").error == "tool_choice_not_honored"


def test_a_call_may_take_the_place_of_a_structured_answer():
    outcome = ask(written(SHOW), **ANSWER | {"tools": TOOLS})
    assert (outcome.calls, outcome.error, outcome.causes) == ([SHOW], None, [])


@pytest.mark.parametrize("thought", ["", THOUGHT])
def test_a_backend_that_ignores_its_grammar_twice_gets_the_start_of_the_call_written_for_it(thought):
    meant = thought + written(save())
    outcome = ask(thought + "No.", "No.", Meant(meant), tool_choice={"function": {"name": "save"}})
    assert (outcome.calls, outcome.answer.reasoning, outcome.answer.content) == ([save()], "Hm." * bool(thought), "")
    assert [bool(completion.constraint.grammar) for completion in outcome.completions] == [True, True, False]
    assert outcome.added(1) == thought
    assert outcome.added(2).startswith(thought + "<tool_call>\n<function=save>")


def test_the_last_retry_of_an_answer_tells_the_model_what_is_wrong():
    outcome = ask(THOUGHT + '{"n": "one"}', "[]", '{"n": 1}', **ANSWER)
    assert (outcome.answer.reasoning, outcome.answer.content) == ("Hm.", '{"n": 1}')
    assert all(completion.constraint.grammar for completion in outcome.completions)
    assert outcome.added(1) == THOUGHT
    before, note, after = outcome.added(2).partition("Mind the schema of your answer. ")
    assert (before, bool(note)) == (THOUGHT + "<|im_end|>\n<|im_start|>user\n", True)
    assert "integer" in after
    assert after.endswith("<|im_end|>\n<|im_start|>assistant\n<think></think>")


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        (Cut, 400, "The tool call was cut off at the output limit and was not run. Raise max_tokens or ask for less."),
        (str, 502, "The model's tool call was malformed and was not run."),
    ],
)
def test_half_a_streamed_call_is_an_error(text, status, message):
    outcome = ask(text(written(save()).partition(" there")[0]), interventions=[], tool_call_delivery="incremental")
    assert (outcome.failure.status, outcome.failure.message) == (status, message)


@pytest.mark.parametrize("delivery", ["incremental", "atomic"])
def test_other_deliveries_neither_check_nor_report_a_call_that_is_not_strict(delivery):
    outcome = ask(written(save(mode="x"), ("other", {})), tool_call_delivery=delivery)
    assert (len(outcome.calls), outcome.intervention_records, outcome.stats.repairs) == (2, [], {})
