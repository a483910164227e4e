"""Under verified delivery endless repetition is cut after its first copy, and repetition that ends by itself is delivered."""

import functools
import random
import sysconfig
from pathlib import Path

import pytest

from tests.support.calls import REMOVE, SHOW, ask, every_parser, save, written
from tests.support.parsing import CATALOGUE
from toolcall_proxy.formats.definition import fill

THINKING = {"reasoning_effort": "low"}
LINE = "import os\nimport sys\nimport re\n"
LONG = save(body="".join(f"line {number}\n" for number in range(60)))


@every_parser
def test_endless_calls_go_out_once_and_twenty_may_be_meant(parser):
    repeated = in_pieces(written(REMOVE, *[LONG] * 400, parser=parser))
    outcome = ask(repeated, "?", parser=parser)
    if CATALOGUE.find(parser).name != "pythonic":  # A list with no marker is text until it closes.
        assert (outcome.calls, outcome.answer.content) == ([REMOVE, LONG], "")
        assert (outcome.intervention_records, outcome.answer.finish.reason) == (
            [("call_flood", "helped")],
            "tool_calls",
        )
    assert len(outcome.completions) == 1
    assert len(outcome.calls) <= 2
    assert outcome.answer.finish.usage.completion < len(repeated) / 2
    assert ask(written(*[SHOW] * 20, parser=parser), parser=parser).calls == [SHOW] * 20


def test_calls_that_alternate_or_have_their_names_last_are_one_copy():
    assert ask(in_pieces(written(*[LONG, SHOW] * 200))).calls == [LONG, SHOW]
    call = '<tool_call>\n{"arguments": {"path": "c.txt"}, "name": "show"}\n</tool_call>\n'
    assert [ask(in_pieces(call * count), parser="hermes").calls for count in (20, 2000)] == [[SHOW] * 20, [SHOW]]


def test_loop_detection_needs_verified_delivery_and_the_loop_intervention():
    for options in ({"tool_call_delivery": "atomic"}, {"interventions": ["mend"]}):
        assert len(ask(in_pieces(written(*[LONG] * 200)), **options).calls) == 200


@pytest.mark.parametrize(("length", "is_cut"), [(63_000, False), (67_000, True)])
def test_the_result_does_not_depend_on_how_the_stream_is_cut(length, is_cut):
    call = save(body=LINE * (length // len(LINE)))
    for pieces in ([written(call)], in_pieces(written(call))):
        assert ask(pieces).calls == ([] if is_cut else [call])


@pytest.mark.parametrize("parser", ["qwen3_xml", "hermes", "glm45", "deepseek_v32", "kimi_k2"])
@pytest.mark.parametrize(("before", "options"), [("Hm.\n", THINKING), ("```\n", {})], ids=["reasoning", "code block"])
def test_endless_calls_that_the_parser_holds_back_are_ended(parser, before, options):
    outcome = ask(in_pieces(before + written(*[LONG] * 400, parser=parser)), "?", parser=parser, **options)
    assert (outcome.calls, outcome.intervention_records) == ([LONG], [("call_flood", "helped")])


def test_endless_malformed_calls_are_ended_and_show_no_markup():
    outcome = ask(in_pieces(written(*[SHOW] * 8000, parser="hermes").replace('"path":', '"path"')), parser="hermes")
    assert (outcome.calls, outcome.answer.content, outcome.answer.finish.reason) == ([], "", "length")
    assert len(outcome.completions) == 1
    assert outcome.stats.repairs["malformed_call"] == 1


@pytest.mark.parametrize("parser", ["qwen3_xml", "hermes", "gemma4", "minimax_m3", "gpt_oss"])
@pytest.mark.parametrize("options", [{}, THINKING])
def test_a_value_that_runs_away_is_cut_and_never_written_again(parser, options):
    looping = in_pieces(written(SHOW, save(body=LINE * 5000), parser=parser))
    outcome = ask(looping, written(save(), parser=parser), parser=parser, **options)
    assert (outcome.calls, outcome.answer.finish.reason, len(outcome.completions)) == ([SHOW], "length", 1)
    assert outcome.intervention_records == [("value_loop", "helped")]


def test_a_retry_that_runs_away_is_given_up():
    outcome = ask(written(save()).partition(" there")[0], [LINE * 10] * 5000)
    assert outcome.error == "malformed_tool_call"
    assert outcome.stats.intervention_records[0].tokens < 1000


@pytest.mark.parametrize("unit", [LINE, "0, ", "    " + "0, " * 16 + "\n"], ids=["long", "short", "rows"])
def test_content_that_runs_away_is_cut_after_its_first_copy_unless_it_was_sent(unit):
    def play(characters, **options):
        return ask(in_pieces("So:" + unit * (characters // len(unit))), **options)

    assert (play(63_900).answer.finish.reason, play(63_900).intervention_records) == ("stop", [])
    streamed, whole = play(200_000), play(200_000, stream=False)
    for outcome in (streamed, whole):
        assert (outcome.answer.finish.reason, outcome.intervention_records) == ("length", [("content_loop", "helped")])
    assert 64_000 <= len(streamed.answer.content) <= 66_000
    assert whole.answer.content == "So:" + unit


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
@pytest.mark.slow
def test_real_files_arrive_exact_and_in_one_generation(parser):
    format = CATALOGUE.find(parser)
    markers = [fill(marker).strip().rstrip(">") for marker in format.markers()]
    files = [text for text in real_files() if not any(marker in text for marker in markers)]
    assert len(files) >= 500
    for text in files:
        outcome = ask(in_pieces(written(save(body=text), parser=parser)), "?", parser=parser)
        assert (outcome.calls, outcome.intervention_records) == ([save(body=text)], []), text[:300]
        if parser == "hermes":
            content = f"It holds:\n{text}\nThat is all."
            outcome = ask(in_pieces(content), "?", parser=parser)
            assert (outcome.answer.content, outcome.intervention_records) == (content, []), text[:300]


@pytest.mark.parametrize(
    ("start", "cause"), [("", "content_loop"), ("<tool_call>\n<function=save>\n<parameter=body>\n", "value_loop")]
)
def test_a_runaway_is_reported_by_where_it_stands(start, cause):
    outcome = ask([start, *["again " * 1000] * 20])
    assert (outcome.intervention_records, outcome.answer.finish.reason) == ([(cause, "helped")], "length")
