"""Under verified delivery, a turn that stops with neither content nor a call is continued."""

import pytest

from tests.support.calls import ask, save, written
from tests.support.turns import Cut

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
