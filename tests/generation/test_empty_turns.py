"""Under verified delivery, a turn with no call is continued if it is empty, or ends in the remains of a call."""

import pytest

from tests.support.calls import ask, save, written
from tests.support.turns import Cut, Meant

THINKING = {"reasoning_effort": "low"}


def test_reasoning_that_stops_short_is_closed():
    outcome = ask("I should save it.<|im_end|>", written(save()), **THINKING)
    assert (outcome.answer.reasoning, outcome.calls) == ("I should save it.", [save()])
    assert (outcome.added(1), outcome.intervention_records) == (
        "I should save it.\n</think>\n\n",
        [("unfinished_thought", "helped")],
    )


def test_an_empty_turn_is_asked_again_unforced_and_the_question_is_not_in_the_answer():
    outcome = ask("Hm.</think>\n", "Here it is.", **THINKING)
    assert (outcome.answer.reasoning, outcome.answer.content, outcome.causes) == (
        "Hm.",
        "Here it is.",
        ["empty_answer"],
    )
    assert "<|im_start|>user\n" in outcome.added(1)
    assert outcome.added(1).endswith("</think>\n\n")
    assert not outcome.completions[1].constraint.grammar
    assert "user" not in outcome.stats.turns[0].raw
    assert (ask("").error, len(ask("").completions), ask("END", stop="END").causes) == (None, 3, [])


def test_an_empty_turn_in_a_channel_format_gets_its_next_message():
    thought, answer = "<|channel|>analysis<|message|>Hm.<|end|>", "<|channel|>final<|message|>Done."
    outcome = ask(thought, answer, parser="gpt_oss")
    assert (outcome.answer.reasoning, outcome.answer.content) == ("Hm.", "Done.")


@pytest.mark.parametrize("then", ["", Cut("A long"), written(save()).partition("there")[0]])
def test_a_nudge_that_brings_nothing_complete_leaves_the_answer(then):
    outcome = ask(" ", then)
    assert (outcome.delivered, outcome.intervention_records) == (
        ("", " ", [], "stop", None),
        [("empty_answer", "failed")],
    )


@pytest.mark.parametrize("options", [{"tool_call_delivery": "atomic"}, {"interventions": ["mend"]}])
def test_a_nudge_needs_verified_delivery_and_its_name(options):
    assert ask("", written(save()), **options).causes == []


REMAINS = [
    ("qwen3_xml", "\n\n</parameter>\n</function>\n</tool_call>"),
    ("qwen3_xml", "\n<tool_call>\n</tool_call><|im_end|>"),
    ("glm47", "<tool_call></tool_call>"),
    ("deepseek_v32", "</｜DSML｜parameter>\n</｜DSML｜invoke>\n"),
    ("deepseek_v32", "\n<｜DSML｜function_calls>\n</｜DSML｜function_calls>"),
    ("kimi_k3", "<|close|>response<|sep|><|close|>call<|sep|><|close|>tools<|sep|>"),
]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("before", ["", "Now I save it."])
@pytest.mark.parametrize(("parser", "remains"), REMAINS)
def test_a_turn_that_ends_in_the_remains_of_a_call_is_asked_again(parser, remains, before, stream):
    outcome = ask(before + remains, written(save(), parser=parser), parser=parser, stream=stream)
    assert (outcome.answer.content.strip(), outcome.calls) == (before, [save()])
    assert outcome.intervention_records == [("empty_answer", "helped")]
    assert not outcome.completions[1].constraint.grammar


@pytest.mark.parametrize("then", ["", "</tool_call>", "Again.\n</tool_call>"])
@pytest.mark.parametrize(("parser", "remains"), REMAINS[:3])
def test_the_remains_never_reach_the_client_even_if_the_nudges_fail(parser, remains, then):
    outcome = ask("Now." + remains, then, parser=parser)
    assert outcome.delivered == ("", "Now.", [], "stop", None)
    assert outcome.intervention_records == [("empty_answer", "failed")]


def test_an_answer_after_the_remains_follows_the_text_before_them():
    assert ask("Now.</tool_call>", "It is saved.").answer.content == "Now.\nIt is saved."


def test_remains_are_content_in_other_deliveries():
    outcome = ask("Now.\n</tool_call>", tool_call_delivery="incremental")
    assert (outcome.answer.content, outcome.causes) == ("Now.\n</tool_call>", [])


def test_remains_before_a_malformed_call_do_not_spoil_its_retry():
    text = "Now.\n</function>\n" + written(save())
    outcome = ask(text.partition(" there")[0], Meant(text))
    assert (outcome.answer.content, outcome.calls) == ("Now.", [save()])


NUDGE = (
    "<|im_end|>\n<|im_start|>user\nYour turn ended with neither an answer nor a tool call. Please go on."
    "<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.mark.parametrize(
    ("first", "options", "added"),
    [
        ("", {}, NUDGE + "<think></think>"),
        ("<think>Hm.</think><|im_end|>", {}, f"<think>Hm.</think>{NUDGE}<think></think>"),
        ("Hm.\n</think>\n", {"reasoning_effort": "low"}, f"Hm.\n</think>\n{NUDGE}<think>\n</think>\n\n"),
        ("Saving.</tool_call>", {}, f"Saving.\n{NUDGE}<think></think>"),
        ("Saving.\n</tool_call>", {}, f"Saving.\n{NUDGE}<think></think>"),
    ],
)
def test_a_nudge_is_a_user_message_in_the_templates_own_words_and_its_answer_has_no_reasoning(first, options, added):
    assert ask(first, "Done.", **options).added(1) == added


@pytest.mark.parametrize(
    "options",
    [{"continue_final_message": True, "add_generation_prompt": False}, {"stop": ["Done"]}],
    ids=["continued", "stopped"],
)
def test_a_turn_that_the_client_made_empty_is_not_nudged(options):
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Well"}]
    outcome = ask("Done." if "stop" in options else "", messages=messages, **options)
    assert (outcome.answer.content, outcome.causes) == ("", [])


def test_unfinished_reasoning_is_closed_once_and_then_the_model_is_asked():
    outcome = ask("<think>Hm.", "")
    assert outcome.causes == ["unfinished_thought", "empty_answer"]
    assert outcome.added(2) == f"{outcome.added(1)}{NUDGE}<think></think>"
