"""The proxy may fix how a call is spelled, never what it means, and a retry that fails costs the client nothing."""

import asyncio
import functools
import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.calls import REMOVE, SAVE, SHOW, TOOLS, ask, every_parser, save, written
from tests.support.parsing import CATALOGUE
from tests.support.prompting import result, say
from tests.support.schemas import record
from tests.support.turns import RUNNER, Breaks, Cut, Meant, ScriptedStream, finish, new_turn
from toolcall_proxy.core.errors import OVERFLOW, Outage, RequestError
from toolcall_proxy.core.events import Arguments, CallStart, InterventionRecord, Text
from toolcall_proxy.formats.definition import fill

DELIVERIES = ["incremental", "atomic", "verified"]
FEW = settings(max_examples=max(6, settings().max_examples // 4))
VALUES = st.text("abc \n\t\"'\\{}[](),:é🙂", max_size=30).filter(lambda text: text == text.strip())
SENTENCES = ["The tag {} opens it.", "Write `{}` there.", "模型用{}标签。", "It ends with {}", "See “{}”, save it."]


@every_parser
@FEW
@given(st.lists(VALUES, max_size=3), st.sampled_from(DELIVERIES), st.integers(1, 9), st.data())
def test_a_well_formed_turn_costs_one_generation_and_equals_the_atomic_answer(parser, bodies, delivery, per_read, data):
    format = CATALOGUE.find(parser)
    markers = [fill(marker).strip() for marker in format.markers() if marker.strip()]
    prose = data.draw(st.sampled_from(SENTENCES)).format(data.draw(st.sampled_from(markers)))
    text = written(*(save(body=body) for body in bodies), parser=parser) if bodies else f"Well. {prose}"
    outcome = ask(text, "Harm.", parser=parser, tool_call_delivery=delivery, per_read=per_read)
    plain = ask(text, parser=parser, tool_call_delivery="atomic", interventions=[])
    assert (outcome.delivered, outcome.intervention_records) == (plain.delivered, [])
    assert plain.calls == [save(body=body) for body in bodies]


INVALID = [
    save(mode="fresh"),
    save(mode=None),
    save(lines=5000),
    save(lines="many"),
    save(force="yes"),
    ("save", {"path": "a.txt", "mode": "new", "Body": "Hello"}),
    save(edits=[{"text": "one"}]),
]


@every_parser
def test_an_invalid_call_goes_out_as_written_after_one_generation_and_is_reported(parser):
    outcome = ask(written(*INVALID, parser=parser), written(save(), parser=parser), parser=parser)
    assert (outcome.calls, len(outcome.completions)) == (INVALID, 1)
    assert outcome.stats.intervention_records == [InterventionRecord("invalid_arguments", "failed", 0)] * len(INVALID)


@pytest.mark.parametrize("text", ["Shall I delete it? Reply yes or no:", "Now I will save it:\n", "现在保存："])
def test_a_finished_answer_is_final(text):
    outcome = ask(text, written(REMOVE))
    assert (outcome.answer.content, outcome.calls, len(outcome.completions)) == (text, [], 1)


def test_a_call_goes_out_however_often_it_has_had_the_same_result():
    past = {"id": "1", "function": {"name": "show", "arguments": json.dumps(SHOW[1])}}
    turn = [say("assistant", None, tool_calls=[past]), result("1", "No such file")]
    for turns in range(6):
        outcome = ask(written(SHOW), "I give up.", messages=[say("user", "Go."), *turn * turns])
        assert (outcome.calls, len(outcome.completions)) == ([SHOW], 1)


FAILURES = [
    RequestError("busy", status=429),
    RequestError("full", code=OVERFLOW),
    Outage("down", status=503),
    Breaks("ne"),
    Cut("ne"),
    "",
]


STRICT = ("note", {"level": "high"})
WITH_STRICT = [*TOOLS, {"function": {"name": "note", "parameters": record(level={"enum": ["low"]}), "strict": True}}]


def without_spelling(format, calls):
    """Names, and all of the arguments that is not a marker, a backslash or whitespace."""
    tags = {tag for marker in format.markers() for tag in re.findall(r"<[^<>]*>", fill(marker, name="x", key="y"))}
    spelling = re.compile("|".join([*map(re.escape, tags), r"\\|\s"]))
    plain = functools.partial(spelling.sub, "")
    return [(name, {key: plain(str(value).replace("\b", "b")) for key, value in one.items()}) for name, one in calls]


@every_parser
@pytest.mark.parametrize("delivery", DELIVERIES)
def test_whatever_a_later_generation_writes_a_readable_call_keeps_its_name_and_values(parser, delivery):
    """Each turn has a reason for a retry: an ambiguous value, an invalid strict call, or a malformed last call."""
    format, dice, retries = CATALOGUE.find(parser), random.Random(parser + delivery), 0
    marker = fill(dice.choice([*format.markers()]), name="x", key="y").strip()
    ambiguous = save(body="a\bword\b" if format.call[0].body == "json" else f"A {marker} b")
    for _ in range(16):
        calls = [*dice.sample([*INVALID, SHOW, REMOVE], 2), dice.choice([ambiguous, STRICT, save(path="last")])]
        dice.shuffle(calls)
        first = written(*calls, parser=parser)
        first = first[: first.index("last") + 2] if calls[-1] == save(path="last") else first
        changed = [dice.choice([call, save(), SHOW, ("note", {"level": "low"})]) for call in calls]
        fixed = [("note", {"level": "low"}) if call == STRICT else call for call in calls]
        others = [written(*some, parser=parser) for some in (changed, fixed, [*fixed[:-1], REMOVE], [REMOVE])]
        pieces = re.findall(r"<[^<>]*>|\w+|\W", others[0])
        later = [*FAILURES, *others, *map(Meant, others * 3), "".join(dice.choices(pieces, k=12))]
        options = {"parser": parser, "tool_call_delivery": delivery, "stream": dice.random() < 0.5}
        readable = ask(first, parser=parser, tool_call_delivery="atomic", interventions=[]).calls
        outcome = ask(first, *dice.choices(later, k=4), tools=WITH_STRICT, **options)
        retries += len(outcome.completions) - 1
        kept, got = (
            without_spelling(format, [c for c in some if c[0] != "note"]) for some in (readable, outcome.calls)
        )
        if outcome.error:
            assert got == kept[: len(got)]
        else:
            remaining = iter(got)
            assert all(call in remaining for call in kept), first
    assert retries


@pytest.mark.parametrize("failure", FAILURES, ids=range(len(FAILURES)))
@pytest.mark.parametrize("call", [save(edits='[{"text": "a"}}]'), save(body="Tags end in </parameter> here")])
def test_a_retry_that_fails_leaves_the_answer_as_it_was(call, failure):
    outcome = ask("Saving.\n" + written(call), failure)
    assert outcome.delivered == ask("Saving.\n" + written(call), interventions=[]).delivered
    assert outcome.calls == [call]
    assert {verdict for _, verdict in outcome.intervention_records} == {"failed"}


@pytest.mark.parametrize(
    "change", [("=mode>", "=path>"), ("=remove>", "=show>"), ("d.txt", "d\n</parameter>\n<parameter=path>\n.txt")]
)
def test_the_retry_of_an_ambiguous_value_changes_no_name_no_key_and_no_other_call(change):
    meant = written(("save", {"lines": 1, "body": "Hello", "mode": "new"}), REMOVE)
    first = meant.replace("1\n</parameter>", "1")
    outcome = ask(first, Meant(meant.replace(*change)))
    assert (outcome.calls, outcome.intervention_records[0]) == (ask(meant).calls, ("doubtful_value", "failed"))


@pytest.mark.parametrize(
    "again", ["Tags end in </parameter> here", "Tags end in here", "Tags end in", "Tags end in <b> here"]
)
def test_a_file_that_holds_a_marker_arrives_as_it_was_written(again):
    call = save(body="Tags end in </parameter> here")
    outcome = ask(written(call), Meant(written(save(body=again))))
    assert (outcome.calls, outcome.causes) == ([call], ["doubtful_value"])


def test_a_key_that_an_ambiguous_value_may_have_swallowed_is_not_made_up():
    first = written(save(body=None)).replace("<parameter=mode>\n", "")
    outcome = ask(first, "?", Meant(first.replace("</function>", "<parameter=mode>\nadd\n</parameter>\n</function>")))
    assert "mode" not in outcome.calls[0][1]
    assert outcome.causes == ["doubtful_value"]


def damaged(text, dice):
    """Each marker dropped, doubled, and misspelt at a random letter."""
    for marker in re.finditer(r"<[^<>\n]{1,70}>|\[/?[A-Z_]{4,}\]", text):
        key = re.search("path|body|lines", marker[0])  # A misspelt key goes out as it was written.
        at = dice.choice([at for at in range(1, len(marker[0]) - 1) if not (key and at in range(*key.span()))] or [0])
        before, after = text[: marker.start()], text[marker.end() :]
        for spelling in ("", marker[0] * 2, marker[0][:at] + dice.choice(["", "x"]) + marker[0][at + 1 :]):
            yield before + spelling + after


@every_parser
@pytest.mark.parametrize("delivery", ["incremental", "verified"])
def test_with_any_one_marker_damaged_the_call_is_right_or_there_is_none(parser, delivery):
    """No argument is required, so that the schema catches nothing. A name that is no tool's runs nothing."""
    call = ("save", {"path": "a b.txt", "body": "one\ntwo", "lines": 2})
    tools = [{"function": {"name": "save", "parameters": {"properties": SAVE["properties"]}}}]
    well_formed = written(call, parser=parser)
    for text in damaged(well_formed, random.Random(parser)):
        outcome = ask(text, Meant(well_formed), parser=parser, tools=tools, per_read=7, tool_call_delivery=delivery)
        assert [one for one in outcome.calls if one[0] == "save"] in ([], [call]), text


def test_a_stream_holds_only_from_the_fault_on_and_keeps_its_calls_id():
    meant = written(save(body='Say "hi" twice'), parser="hermes")
    outcome = ask(
        "Saving.\n" + meant.replace('\\"', '"'), Meant(meant), parser="hermes", tool_call_delivery="incremental"
    )
    assert (outcome.answer.content, outcome.calls) == ("Saving.", [save(body='Say "hi" twice')])
    kinds = [type(event) for event in outcome.events]
    assert kinds.count(CallStart) == 1
    assert kinds.count(Arguments) > 8
    assert kinds.count(Text) > 1


@pytest.mark.parametrize(
    ("first", "code"),
    [
        (written(save()).partition(" there")[0], "malformed_tool_call"),
        (Cut(written(save()).partition(" there")[0]), "tool_call_cut"),
        (written(save()).replace("a.txt\n</parameter>", "a.txt\n</paramter>"), "malformed_tool_call"),
    ],
    ids=["abandoned", "cut", "taken back"],
)
def test_a_stream_that_cannot_complete_what_it_began_ends_with_an_error_after_its_whole_calls(first, code):
    before = written(SHOW) + "\n"
    outcome = ask(
        type(first)(before + first), Meant(before + written(save(body="Bye"))), tool_call_delivery="incremental"
    )
    assert (outcome.calls, outcome.error) == ([SHOW], code)


def test_cancelling_at_any_point_closes_every_stream():
    answers = [Breaks(written(save())[:40]), Meant(written(save()).partition(" there")[0]), Meant(written(save()))]

    async def cancelled_after(reads):
        (turn, _), completions, streams = new_turn(tools=TOOLS), [], []

        async def open_stream(completion):
            completions.append(completion)
            stream = ScriptedStream(
                answers[len(streams)], completion, completion.prompt.removeprefix(completions[0].prompt), 3
            )
            streams.append(stream)
            read = stream.read

            async def counted():
                nonlocal reads
                if (reads := reads - 1) < 0:
                    asyncio.current_task().cancel()
                await asyncio.sleep(0)
                return await read()

            stream.read = counted
            return stream

        async def consume():
            return [batch async for batch in turn.run(open_stream, finish)]

        await asyncio.wait([task := asyncio.create_task(consume())])
        assert all(stream.closed for stream in streams)
        return task.cancelled() and len(streams)

    assert {RUNNER.run(cancelled_after(reads)) for reads in range(30)} == {1, 2, 3, False}
