"""Generations that continue the text: after a broken stream, and after the proxy has closed the reasoning."""

import pytest

from tests.support.parsing import calls_of
from tests.support.proxy import TOOLS, call
from tests.support.turns import Breaks, play

ANSWER = "<think>Hm.</think>Wait.\n" + call("Åre")


@pytest.mark.parametrize("delivery", ["incremental", "atomic", "verified"])
def test_a_stream_that_breaks_anywhere_gives_the_same_answer(delivery):
    for cut in range(len(ANSWER)):
        outcome = play(Breaks(ANSWER[:cut]), ANSWER[cut:], parser="hermes", tools=TOOLS, tool_call_delivery=delivery)
        answer, (first, second) = outcome.answer, outcome.completions
        assert (answer.reasoning, answer.content, calls_of(answer)) == ("Hm.", "Wait.", [("weather", {"city": "Åre"})])
        assert second.prompt == first.prompt + ANSWER[:cut]


def test_a_turn_is_resumed_at_most_twice():
    assert play(Breaks("a"), Breaks("b"), "c").answer.content == "abc"
    assert play(Breaks("a"), Breaks("b"), Breaks("c"), "d").error == "backend_stream_broken"


def test_a_grammar_is_dropped_once_there_is_text_and_the_answer_is_validated():
    body = {"response_format": {"type": "json_object"}}
    outcome = play(Breaks(""), Breaks('{"a"'), ": 1}", **body)
    assert [bool(completion.constraint.grammar) for completion in outcome.completions] == [True, True, False]
    assert (outcome.answer.content, outcome.error) == ('{"a": 1}', None)
    assert play(Breaks('{"a"'), '{"a": 1}', **body).error == "invalid_structured_output"


def test_an_engine_that_would_start_its_schema_again_continues_without_it():
    body = {"response_format": {"type": "json_object"}, "support": "schema", "constrained_tokens": 2}
    outcome = play(['{"a"', ":", "unseen"], [" 1", "}"], **body)
    assert (outcome.answer.content, outcome.answer.finish.reason) == ('{"a": 1}', "stop")
    assert [
        (completion.sampling.get("max_tokens"), completion.constraint.schema) for completion in outcome.completions
    ] == [
        (2, {"type": "object"}),
        (None, None),
    ]


@pytest.mark.parametrize("per_read", [1, 4, 100])
def test_the_budget_lets_the_sentence_end_however_the_tokens_arrive(per_read):
    thought = ["It", " is", " 3", ".", "5", " now", "."] * 9
    outcome = play(thought, ["Done."], reasoning_effort="low", thinking_token_budget=10, per_read=per_read)
    answer, usage, kept = outcome.answer, outcome.answer.finish.usage, "".join(thought[:14])
    assert (answer.reasoning, answer.content, usage.reasoning, usage.completion) == (kept, "Done.", 14, 15)
    assert outcome.added(1) == kept + "\n</think>\n\n"


def test_a_sentence_that_does_not_end_is_ended_for_the_model():
    outcome = play(["hm "] * 50, ["Done."], reasoning_effort="low", thinking_token_budget=10)
    assert outcome.added(1).startswith("hm " * 26 + "...")
    assert outcome.added(1).endswith(".\n</think>\n\n")


def test_the_closer_that_the_budget_writes_never_stands_in_a_code_span():
    outcome = play(["<think>", "See `a", *[" b"] * 50], ["`a` it is."], thinking_token_budget=4)
    assert outcome.answer.content == "`a` it is."


@pytest.mark.parametrize("budget", range(1, 8))
def test_the_budget_never_splits_a_delimiter(budget):
    thought = [*["hm "] * 19, "\n</", "think", ">", "Done."]
    outcome = play(thought, ["Done."], reasoning_effort="low", thinking_token_budget=budget)
    assert outcome.answer.content == "Done."
    assert "<" not in outcome.answer.reasoning


@pytest.mark.parametrize(
    ("first", "off", "cause"),
    [(Breaks("a"), "resume", "resume"), (["<think>", *["again and "] * 900], "loop", "thinking_loop")],
)
def test_an_intervention_that_is_not_named_does_not_run(first, off, cause):
    assert play(first, "b", interventions=[off]).causes == [cause]
    assert play(first, "b", interventions=["mend"]).causes == []


def test_reasoning_within_its_budget_is_left_alone():
    outcome = play(["<think>", "hm", "</think>", *["word "] * 20], thinking_token_budget=3)
    assert (outcome.causes, outcome.answer.finish.usage.reasoning) == ([], 3)


def test_a_forced_call_is_still_forced_after_the_budget():
    body = {"parser": "hermes", "tools": TOOLS, "tool_choice": "required", "reasoning_effort": "low"}
    outcome = play(["hm "] * 50, call(), thinking_token_budget=5, **body)
    assert outcome.answer.calls
    assert "weather" in outcome.completions[1].constraint.grammar
    assert outcome.completions[1].constraint.grammar != outcome.completions[0].constraint.grammar


def test_the_budget_never_writes_into_a_call():
    outcome = play(
        "Hm\n" + call("Oslo" * 20), parser="hermes", tools=TOOLS, reasoning_effort="low", thinking_token_budget=6
    )
    assert (calls_of(outcome.answer), outcome.causes) == ([("weather", {"city": "Oslo" * 20})], [])


def test_a_channel_format_gets_its_next_message_begun():
    thinking = ["<|channel|>analysis<|message|>", *["hm."] * 50]
    outcome = play(thinking, "<|channel|>final<|message|>Done.", parser="gpt_oss", thinking_token_budget=3)
    assert outcome.answer.content == "Done."
    assert outcome.completions[1].prompt.endswith("hm.hm.<|end|><|start|>assistant")


@pytest.mark.parametrize("period", [1, 7, 400])
def test_a_loop_is_closed_and_similar_text_is_not(period):
    loop = [f"step {at % period}, " for at in range(5000)]
    outcome = play(loop, ["Done."], reasoning_effort="low")
    assert (outcome.answer.content, outcome.causes) == ("Done.", ["thinking_loop"])
    assert outcome.answer.finish.usage.reasoning < 300 + 5 * period
    alike = [f"step {at % period}, " if at % 50 else f"round {at}, " for at in range(5000)]
    assert play([*alike, "</think>", "Done."], reasoning_effort="low").causes == []


@pytest.mark.parametrize(
    "row", ["[" + "0, " * 30 + "0],\n", "0x00, " * 16 + "\n", "  9  1.4\n  9  1.6\n", "." * 80 + "\n"]
)
def test_a_table_in_reasoning_is_no_loop_until_it_is_very_long(row):
    def thinking(characters):
        return play([*[row] * (characters // len(row)), "</think>", "Fine."], ["Closed."], reasoning_effort="low")

    assert (thinking(15_000).answer.content, thinking(15_000).causes) == ("Fine.", [])
    assert (thinking(17_000).answer.content, thinking(17_000).causes) == ("Closed.", ["thinking_loop"])


@pytest.mark.parametrize("words", ["Wait. ", "再想想。", "Хм, "])
def test_a_loop_of_words_in_any_script_is_closed_early(words):
    assert play([words] * (3000 // len(words)), ["Done."], reasoning_effort="low").causes == ["thinking_loop"]


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "thinking_loop"), ({"thinking_token_budget": 300}, "thinking_budget")]
)
def test_reasoning_that_runs_into_blank_lines_is_closed(options, cause):
    outcome = play(["Hm.", *["\n" * 8] * 9000], ["Done."], reasoning_effort="low", **options)
    assert (outcome.answer.reasoning, outcome.answer.content, outcome.causes) == ("Hm.", "Done.", [cause])


def test_an_answer_may_repeat_itself():
    assert play(["again "] * 2000).causes == []


def test_the_models_own_text_forges_no_turn_when_it_is_resumed():
    outcome = play(Breaks("Type <|im_start|> first"), ".")
    first, second = (completion.prompt for completion in outcome.completions)
    assert second.count("<|im_start|>") == first.count("<|im_start|>")
    assert outcome.answer.content == "Type <|im_start|> first."


def test_only_the_first_generation_has_min_tokens():
    outcome = play(Breaks("a"), "b", min_tokens=5)
    assert [completion.sampling.get("min_tokens") for completion in outcome.completions] == [5, None]


def test_a_model_that_keeps_reasoning_again_is_stopped_three_times():
    again = ["<|start|>assistant<|channel|>analysis<|message|>", *["Hm."] * 5]
    first, later = again[1:], ["<|end|>", *again]
    outcome = play(["<|channel|>analysis<|message|>", *first], later, parser="gpt_oss", thinking_token_budget=2)
    assert outcome.causes[:4] == ["thinking_budget"] * 3 + ["unfinished_thought"]


@pytest.mark.parametrize(("budget", "causes"), [(0, ["thinking_budget"]), (-1, [])])
def test_a_budget_of_zero_is_a_budget_and_a_negative_one_is_none(budget, causes):
    thought = ["<think>", "Hm.", "Hm.", "</think>", "Done."]
    assert play(thought, ["Done."], thinking_token_budget=budget).causes == causes


@pytest.mark.parametrize(("length", "reason"), [(100, "tool_calls"), (101, "length")])
def test_a_call_may_be_exactly_as_long_as_the_limit_on_held_text(length, reason):
    text = call("x" * (length - len(call(""))))
    outcome = play([*text], parser="hermes", tools=TOOLS, max_held=100)
    assert outcome.answer.finish.reason == reason


def test_each_break_of_a_stream_is_reported_with_its_own_tokens():
    records = play(Breaks("abc"), Breaks("defghi"), "j").stats.intervention_records
    assert [(one.cause, one.outcome, one.tokens) for one in records] == [
        ("resume", "failed", 2),
        ("resume", "helped", 1),
    ]


def test_the_start_of_a_forced_call_stands_once_in_the_prompt_of_a_resumed_stream():
    forced = {"tools": TOOLS, "tool_choice": {"function": {"name": "weather"}}, "support": "schema"}
    outcome = play(Breaks(""), '{"city": "Oslo"}', parser="hermes", **forced)
    first, second = outcome.completions
    assert first.prompt.endswith('"weather", "arguments": ')
    assert (second.prompt, second.constraint.schema) == (first.prompt, first.constraint.schema)
    assert outcome.calls == [("weather", {"city": "Oslo"})]
