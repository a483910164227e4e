"""Stalls and loops are ended under verified delivery, and what only looks like one is left alone."""

import functools
import json
import random
import sysconfig
from pathlib import Path

import pytest

from proxy.formats.schema import fill
from tests.support.mending import REMOVE, SHOW, ask, every_parser, save, written
from tests.support.parsing import CATALOGUE
from tests.support.prompting import result, say
from tests.support.turns import Cut, Meant

THINKING = {"reasoning_effort": "low"}
LINE = "import os\nimport sys\nimport re\n"


def test_reasoning_that_stops_short_is_closed():
    outcome = ask("I should save it.<|im_end|>", written(save()), **THINKING)
    assert (outcome.answer.reasoning, outcome.calls) == ("I should save it.", [save()])
    assert (outcome.added(1), outcome.receipts) == (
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
    assert "<|im_start|>user\n" in outcome.added(1) and outcome.added(1).endswith("</think>\n\n")
    assert not outcome.plans[1].constraint.grammar and "user" not in outcome.stats.turns[0].raw
    assert (ask("").error, len(ask("").plans), ask("END", stop="END").causes) == (None, 3, [])


def test_an_empty_turn_in_a_channel_format_gets_its_next_message():
    thought, answer = "<|channel|>analysis<|message|>Hm.<|end|>", "<|channel|>final<|message|>Done."
    outcome = ask(thought, answer, parser="gpt_oss")
    assert (outcome.answer.reasoning, outcome.answer.content) == ("Hm.", "Done.")


@pytest.mark.parametrize("text", ["Now I will save it:", "Now I will save it:\n", "现在保存："])
def test_an_announced_step_is_let_go_on_once(text):
    outcome = ask(text, written(save()))
    assert (outcome.answer.content, outcome.calls, outcome.added(1)) == (text.strip(), [save()], text.strip() + "\n\n")
    assert not outcome.plans[1].constraint.grammar and len(ask(text, "And then:").plans) == 2


@pytest.mark.parametrize("then", ["", Cut("A long"), written(save()).partition("there")[0]])
def test_a_nudge_that_brings_nothing_whole_leaves_the_answer(then):
    outcome = ask("Name the file:", then)
    assert (outcome.delivered, outcome.receipts) == (
        ("", "Name the file:", [], "stop", None),
        [("announced_step", "failed")],
    )


@pytest.mark.parametrize(
    "options", [{"tools": []}, {"tool_choice": "none"}, {"tool_call_delivery": "atomic"}, {"interventions": ["mend"]}]
)
def test_a_colon_needs_tools_verified_delivery_and_the_nudge(options):
    assert ask("Now:", written(save()), **options).causes == []


@every_parser
def test_a_flood_of_one_call_goes_out_once_and_fewer_may_be_meant(parser):
    outcome = ask(written(REMOVE, *[SHOW] * 200, parser=parser), parser=parser)
    assert (outcome.calls, outcome.answer.content, outcome.answer.finish.reason) == ([REMOVE, SHOW], "", "tool_calls")
    assert (outcome.receipts, len(outcome.plans)) == ([("call_flood", "helped")], 1)
    assert ask(written(*[SHOW] * 15, parser=parser), parser=parser).calls == [SHOW] * 15


def test_a_flood_ends_its_generation_and_is_no_business_of_other_deliveries():
    flood = written(*[SHOW] * 200)
    assert (
        ask(flood).answer.finish.usage.completion
        < ask(written(*[SHOW] * 30), interventions=[]).answer.finish.usage.completion
    )
    assert len(ask(flood, tool_call_delivery="atomic").calls) == 200


def test_a_flood_in_one_delta_goes_out_once():
    assert ask([written(*[SHOW] * 500)]).calls == [SHOW]


def test_a_flood_that_the_limit_ends_goes_out_once_too():
    outcome = ask(Cut(written(*[SHOW] * 16)), per_read=1000)
    assert (outcome.calls, outcome.receipts) == ([SHOW], [("call_flood", "helped")])
    assert ask(Cut(written(*[SHOW] * 15))).calls == [SHOW] * 15


@pytest.mark.parametrize("parser", ["qwen3_xml", "hermes", "glm45", "deepseek_v32"])
@pytest.mark.parametrize(("before", "options"), [("Hm.\n", THINKING), ("```\n", {})], ids=["reasoning", "code block"])
def test_a_flood_that_the_parser_holds_back_is_ended(parser, before, options):
    flood = in_pieces(before + written(*[SHOW] * 2000, parser=parser))
    outcome = ask(flood, "?", parser=parser, **options)
    assert (outcome.calls, outcome.receipts) == ([SHOW], [("call_flood", "helped")])
    assert outcome.answer.finish.usage.completion < len(flood) / 4


def with_a_slip(*calls):
    return written(*calls, parser="hermes").replace('"path":', '"path"')


@pytest.mark.parametrize("count", [16, 2000])
def test_a_flood_of_one_malformed_call_is_ended_and_mended_once(count):
    outcome = ask(in_pieces(with_a_slip(*[SHOW] * count)), Meant(written(SHOW, parser="hermes")), parser="hermes")
    assert (outcome.calls, outcome.receipts) == ([SHOW], [("call_flood", "helped"), ("malformed_call", "helped")])
    assert outcome.stats.turns[0][0].tokens < 100


def test_different_calls_with_one_slip_are_no_flood():
    calls = [("show", {"path": f"{number}.txt"}) for number in range(20)]
    outcome = ask(with_a_slip(*calls), Meant(written(*calls, parser="hermes")), parser="hermes")
    assert (outcome.calls, set(outcome.receipts)) == (calls, {("malformed_call", "helped")})


def test_a_few_long_equal_calls_may_be_meant():
    calls = [save(body=" ".join(map(str, range(2000))))] * 5
    outcome = ask(in_pieces(written(*calls)))
    assert (outcome.calls, outcome.receipts) == (calls, [])


@pytest.mark.parametrize("parser", ["qwen3_xml", "hermes", "glm45", "deepseek_v32", "kimi_k2"])
def test_reasoning_is_closed_before_a_call_in_it_whose_value_loops(parser):
    looping = in_pieces("Hm.\n" + written(save(body=LINE * 5000), parser=parser))
    outcome = ask(looping, written(save(), parser=parser), parser=parser, **THINKING)
    assert (outcome.answer.reasoning, outcome.calls) == ("Hm.", [save()])
    assert (outcome.receipts, outcome.added(1).split()) == ([("thinking_loop", "helped")], ["Hm.", "</think>"])
    outcome = ask(looping, looping[1:], parser=parser, **THINKING)
    assert (outcome.calls, outcome.answer.finish.reason, len(outcome.plans)) == ([], "length", 2)


def test_a_call_in_reasoning_may_hold_as_long_a_run_as_any_other():
    outcome = ask(in_pieces("Hm.\n" + written(save(body=LINE * 500))), **THINKING)
    assert (outcome.calls, outcome.receipts) == ([save(body=LINE * 500)], [])


@pytest.mark.parametrize("parser", ["qwen3_xml", "hermes", "gemma4", "pythonic", "minimax_m3", "gpt_oss"])
def test_a_value_that_loops_is_written_again_once(parser):
    looping = written(save(body=LINE * 2000), parser=parser)
    outcome = ask(looping, Meant(written(save(body="import os"), parser=parser)), parser=parser)
    assert (outcome.calls, outcome.receipts) == ([save(body="import os")], [("value_loop", "helped")])
    outcome = ask(looping, Meant(looping), parser=parser)
    assert (outcome.calls, outcome.answer.finish.reason, len(outcome.plans)) == ([], "length", 2)


@pytest.mark.parametrize(
    ("unit", "limit"),
    [(LINE, 16_000), ("0, ", 64_000), ("    " + "0, " * 16 + "\n", 64_000)],
    ids=["long", "short", "rows"],
)
def test_content_that_loops_ends_with_length_at_its_limit(unit, limit):
    def play(characters):
        return ask([unit] * (characters // len(unit)))

    assert (play(limit - 100).answer.finish.reason, play(limit - 100).receipts) == ("stop", [])
    outcome = play(3 * limit)
    assert (outcome.answer.finish.reason, outcome.receipts) == ("length", [("content_loop", "helped")])
    assert limit <= len(outcome.answer.content) + len(unit) <= limit + 1000


def history(*turns):
    """Each turn is its calls and their one result."""
    messages = [say("user", "Go.")]
    for number, (calls, outcome) in enumerate(turns):
        made = [
            {"id": f"{number}{name}", "function": {"name": name, "arguments": json.dumps(values)}}
            for name, values in calls
        ]
        messages += [say("assistant", None, tool_calls=made), *(result(call["id"], outcome) for call in made)]
    return messages


VAIN = ([SHOW], "No such file")


def test_a_call_repeated_in_vain_is_questioned_and_the_model_may_insist():
    outcome = ask("Again.\n" + written(SHOW), written(save()), messages=history(([REMOVE], "ok"), *[VAIN] * 3))
    assert (outcome.answer.content, outcome.calls, outcome.receipts) == (
        "Again.",
        [save()],
        [("repeated_call", "helped")],
    )
    assert "show 3 times" in outcome.added(1) and "<tool_call>" not in outcome.added(1)
    outcome = ask(written(SHOW), messages=history(*[VAIN] * 3))
    assert (outcome.calls, outcome.receipts, len(outcome.plans)) == ([SHOW], [("repeated_call", "failed")], 2)


def test_results_are_equal_whatever_time_they_took():
    turns = (([SHOW], f"Chunk ID: {at}f\nWall time: 0.{at} seconds\nOutput:\nnone") for at in range(3))
    assert ask(written(SHOW), messages=history(*turns)).causes == ["repeated_call"]


def test_with_equal_results_the_model_is_asked_once_in_a_run():
    asked = [bool(ask(written(SHOW), messages=history(*[VAIN] * turns)).causes) for turns in range(8)]
    assert asked == [turns == 3 for turns in range(8)]


@pytest.mark.parametrize(
    "messages",
    [
        history(*(([SHOW], f"{share}%") for share in (10, 40, 70))),
        history(*(turn for at in range(4) for turn in (([SHOW], "ok"), ([save(body=str(at))], "ok")))),
        history(*(([save(body=str(at)), SHOW], "ok") for at in range(3))),
        [*history(*[VAIN] * 3), say("user", "Once more, please.")],
    ],
    ids=["polling", "a build after each edit", "a build with each edit", "the user asks"],
)
def test_a_repeat_with_a_reason_costs_one_generation(messages):
    assert ask(written(SHOW), messages=messages).causes == []


@functools.cache
def real_files():
    """A seeded sample of the text files of the installed packages, with the longest of each kind among them."""
    kinds = {
        ".py": 330,
        ".pyi": 40,
        ".json": 60,
        ".csv": 10,
        ".js": 10,
        ".svg": 10,
        ".txt": 40,
        ".lock": 5,
        ".log": 5,
        "": 60,
    }
    roots = {Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib")}
    paths = sorted(path for root in roots for path in root.rglob("*") if path.suffix in kinds and path.is_file())
    dice, texts = random.Random(1), []
    for suffix, count in kinds.items():
        found = sorted(
            (one for one in paths if one.suffix == suffix and 0 < one.stat().st_size < 200_000),
            key=lambda one: one.stat().st_size,
        )
        for path in dict.fromkeys([*found[-2:], *dice.sample(found, min(count, len(found)))]):
            try:
                texts.append(path.read_bytes().decode())
            except UnicodeDecodeError:
                continue
    table = "table = [\n" + ("    " + "0x00, " * 16 + "\n") * 500 + "]\n"
    return [*texts, table, "12:00:01 worker started\n" * 500]


def in_pieces(text):
    return [text[at : at + 200] for at in range(0, len(text), 200)]


@pytest.mark.parametrize("parser", ["qwen3_xml", "hermes"])
def test_real_files_arrive_exact_and_in_one_generation(parser):
    format = CATALOGUE.find(parser)
    markers = [fill(marker).strip().rstrip(">") for marker in format.markers()]
    files = [text for text in real_files() if not any(marker in text for marker in markers)]
    assert len(files) >= 500
    for text in files:
        outcome = ask(in_pieces(written(save(body=text), parser=parser)), "?", parser=parser)
        assert (outcome.calls, outcome.receipts) == ([save(body=text)], []), text[:300]
        if parser == "hermes":
            content = f"It holds:\n{text}\nThat is all."
            outcome = ask(in_pieces(content), "?", parser=parser)
            assert (outcome.answer.content, outcome.receipts) == (content, []), text[:300]
