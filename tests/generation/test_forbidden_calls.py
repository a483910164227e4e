"""Under `tool_choice: "none"` the tools stay in the prompt, and a call that begins all the same reaches no client."""

import pytest

from tests.support.calls import SHOW, ask, every_parser, save, written
from tests.support.parsing import CATALOGUE
from tests.support.prompting import calling, result, say
from tests.support.proxy import TOOLS, WEATHER, call
from tests.support.turns import Breaks, Cut
from toolcall_proxy.core.events import Logprobs, Text
from toolcall_proxy.formats.writing import answer_header

HISTORY = [say("user", "Go."), calling(a="{}"), result("a", "Cold")]
CALL = written(save())
HELPED, FAILED = [("forbidden_call", "helped")], [("forbidden_call", "failed")]


def forbid(*answers, **options):
    return ask(*answers, messages=HISTORY, tool_choice="none", **options)


def test_an_answer_in_text_costs_one_generation_under_the_prompt_with_tools():
    outcome = forbid(answer := f"It was:\n```\n{CALL}\n```\nDone.")
    assert (outcome.answer.content, outcome.causes) == (answer, [])
    assert "<|im_start|>tools" in outcome.completions[0].prompt


@pytest.mark.parametrize("per_read", [1, 1000])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("delivery", ["incremental", "atomic", "verified"])
@pytest.mark.parametrize("markup", [CALL, written(("unknown", {})), "<tool_call>\nsave(oops"], ids=range(3))
def test_the_model_goes_on_from_before_the_call_without_tools(markup, delivery, stream, per_read):
    options = {"tool_call_delivery": delivery, "stream": stream, "per_read": per_read, "reasoning_effort": "low"}
    outcome = forbid(f"Hm.</think>Well. \n{markup}", "It is cold.", **options)
    assert outcome.delivered == ("Hm.", "Well. \nIt is cold.", [], "stop", None)
    assert outcome.intervention_records == HELPED
    without_tools = forbid("", interventions=[], **options).completions[0].prompt
    assert outcome.completions[1].prompt == f"{without_tools}Hm.</think>Well. \n"


@every_parser
def test_no_markup_of_any_format_is_kept(parser):
    header = answer_header(CATALOGUE.find(parser))
    outcome = forbid(written(save(), SHOW, parser=parser), f"{header}Cold.", parser=parser)
    assert outcome.delivered == ("", "Cold.", [], "stop", None)
    assert outcome.stats.turns[0].raw == f"{header}Cold."


def test_the_generation_stops_at_the_call_and_the_rest_of_the_answer_streams():
    outcome = forbid(written(save(body="word " * 500)), "It is very cold.")
    assert outcome.stats.turns[0][0].tokens < 20
    assert sum(type(event) is Text for event in outcome.events) > 1


def test_reasoning_that_ends_in_a_call_is_closed():
    outcome = forbid(f"Hm.\n{CALL}", "Cold.", reasoning_effort="low")
    assert outcome.delivered == ("Hm.", "Cold.", [], "stop", None)


def test_a_model_that_keeps_calling_gets_two_more_tries_and_its_answer_ends_before_the_call():
    outcome = forbid(f"Well. {CALL}", CALL, seed=1)
    assert (outcome.delivered, outcome.intervention_records) == (("", "Well. ", [], "stop", None), FAILED)
    assert [completion.sampling["seed"] == 1 for completion in outcome.completions] == [True, True, False]


def test_the_length_limit_cuts_the_answer_as_usual():
    assert forbid(CALL, Cut("It is")).delivered == ("", "It is", [], "length", None)
    outcome = forbid(["Well. ", CALL], max_tokens=2)
    assert (outcome.delivered, outcome.intervention_records) == (("", "Well. ", [], "length", None), FAILED)


def test_a_call_in_reasoning_that_the_engines_own_limit_cuts_ends_the_answer():
    outcome = forbid(Cut(f"Hm.\n{CALL}"), reasoning_effort="low")
    assert (outcome.delivered, outcome.intervention_records) == (("Hm.", "", [], "length", None), FAILED)


def test_later_generations_of_the_turn_have_no_tools_either():
    outcome = forbid(CALL, Breaks("It is "), "cold.")
    assert outcome.answer.content == "It is cold."
    assert outcome.completions[2].prompt == outcome.completions[1].prompt + "It is "


def test_a_stop_string_before_the_call_ends_the_answer():
    outcome = forbid([f"Cold. END {CALL}"], stop="END")
    assert (outcome.answer.content, outcome.causes) == ("Cold. ", [])


def test_logprobs_do_not_spell_out_the_call():
    outcome = forbid(["Well. ", "<tool_call>", *CALL.removeprefix("<tool_call>")], "Cold.", logprobs=True, per_read=2)
    tokens = [entry["token"] for event in outcome.events if type(event) is Logprobs for entry in event.entries]
    assert "".join(tokens) == "Well. Cold."


BODIES = {
    "chat/completions": {"messages": HISTORY, "tools": TOOLS, "tool_choice": "none"},
    "responses": {
        "input": [
            say("user", "Go."),
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "Cold"},
        ],
        "tools": [{"type": "function", "name": "weather", "parameters": WEATHER}],
        "tool_choice": "none",
    },
    "messages": {
        "messages": [
            say("user", "Go."),
            say("assistant", [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]),
            say("user", [{"type": "tool_result", "tool_use_id": "a", "content": "Cold"}]),
        ],
        "tools": [{"name": "weather", "input_schema": WEATHER}],
        "tool_choice": {"type": "none"},
        "max_tokens": 500,
    },
}


@pytest.mark.parametrize("api", BODIES)
def test_no_api_shows_the_call(proxy, backend, api):
    for base, stream in [("/v1", False), ("/v1", True), ("/agent/v1", True)]:
        backend.say(call("Bergen"), "Icy")
        text = proxy.http.post(f"{base}/{api}", json=BODIES[api] | {"stream": stream}).raise_for_status().text
        assert [word in text for word in ("Icy", "forbidden_call", "Bergen", "<tool_call")] == [1, 1, 0, 0]
