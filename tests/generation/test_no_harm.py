"""A sound answer is never changed, and a try that fails costs the client nothing."""

import asyncio
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.core.errors import OVERFLOW, Outage, RequestError
from proxy.core.events import Arguments, CallStart, Text
from proxy.formats.schema import fill
from tests.support.mending import REMOVE, SAVE, SHOW, TOOLS, ask, every_parser, save, written
from tests.support.parsing import CATALOGUE
from tests.support.turns import RUNNER, Breaks, Cut, Meant, ScriptedStream, finish, new_turn

DELIVERIES = ["incremental", "atomic", "verified"]
FEW = settings(max_examples=max(6, settings().max_examples // 4))
VALUES = st.text("abc \n\t\"'\\{}[](),:é🙂", max_size=30).filter(lambda text: text == text.strip())
SENTENCES = ["The tag {} opens it.", "Write `{}` there.", "模型用{}标签。", "It ends with {}", "See “{}”, save it."]


@every_parser
@FEW
@given(st.lists(VALUES, max_size=3), st.sampled_from(DELIVERIES), st.integers(1, 9), st.data())
def test_a_sound_turn_costs_one_generation_and_equals_the_atomic_answer(parser, bodies, delivery, per_read, data):
    format = CATALOGUE.find(parser)
    markers = [fill(marker).strip() for marker in format.markers() if marker.strip()]
    prose = data.draw(st.sampled_from(SENTENCES)).format(data.draw(st.sampled_from(markers)))
    text = written(*(save(body=body) for body in bodies), parser=parser) if bodies else f"Well. {prose}"
    outcome = ask(text, "Harm.", parser=parser, tool_call_delivery=delivery, per_read=per_read)
    plain = ask(text, parser=parser, tool_call_delivery="atomic", interventions=[])
    assert (outcome.delivered, outcome.receipts) == (plain.delivered, [])
    assert plain.calls == [save(body=body) for body in bodies]


def faulty_turns(parser):
    """Each with the arguments of its second call that must stay."""
    marker = fill(next(iter(CATALOGUE.find(parser).markers())), name="x", key="y").strip()
    for call in (save(mode="fresh"), save(mode=None), ("Save", save()[1]), save(body=f"A {marker} b")):
        yield written(SHOW, call, REMOVE, parser=parser), {"path": "a.txt", "body": call[1]["body"]}
    yield written(SHOW, save(), parser=parser).partition(" there")[0], {"path": "a.txt", "mode": "new"}


FAILURES = [
    RequestError("busy", status=429),
    RequestError("full", code=OVERFLOW),
    Outage("down", status=503),
    Breaks("ne"),
    Cut("ne"),
    "",
]


@every_parser
@FEW
@given(st.data(), st.sampled_from(DELIVERIES), st.booleans())
def test_whatever_a_try_brings_the_call_is_mended_or_as_it_was(parser, data, delivery, stream):
    first, sound = data.draw(st.sampled_from([*faulty_turns(parser)]))
    others = [written(*calls, parser=parser) for calls in ([REMOVE], [SHOW, save(path="b", body="other"), SHOW, SHOW])]
    fragments = st.sampled_from([*re.findall(r"<[^<>]*>|\w+|\W", others[1]), *others])
    later = st.sampled_from([*FAILURES, *others, *map(Meant, others)]) | st.lists(fragments, max_size=12).map("".join)
    options = {"parser": parser, "tool_call_delivery": delivery, "stream": stream}
    outcome, without = (
        ask(first, data.draw(later), data.draw(later), **options),
        ask(first, interventions=[], **options),
    )
    if outcome.delivered != without.delivered:
        assert "helped" in dict(outcome.receipts).values() and not outcome.error
        shown, (name, arguments), *rest = outcome.calls
        assert (shown, name, rest) == (SHOW, "save", [REMOVE] if "d.txt" in first else [])
        assert sound.items() <= arguments.items()


@pytest.mark.parametrize("failure", FAILURES, ids=range(len(FAILURES)))
@pytest.mark.parametrize("call", [save(mode="fresh"), save(body="Tags end in </parameter> here")])
def test_a_try_that_fails_leaves_the_answer_as_it_was(call, failure):
    outcome = ask("Saving.\n" + written(call), failure)
    assert outcome.delivered == ask("Saving.\n" + written(call), interventions=[]).delivered
    assert outcome.calls == [call] and [result for _, result in outcome.receipts] == ["failed"]


@pytest.mark.parametrize(
    "again", ["Tags end in </parameter> here", "Tags end in here", "Tags end in", "Tags end in <b> here"]
)
def test_a_file_that_holds_a_marker_arrives_as_it_was_written(again):
    call = save(body="Tags end in </parameter> here")
    outcome = ask(written(call), Meant(written(save(body=again))))
    assert (outcome.calls, outcome.causes) == ([call], ["doubtful_value"])


def test_a_key_that_a_doubtful_value_may_have_swallowed_is_not_made_up():
    first = written(save(body=None)).replace("<parameter=mode>\n", "")
    outcome = ask(first, "?", Meant(first.replace("</function>", "<parameter=mode>\nadd\n</parameter>\n</function>")))
    assert "mode" not in outcome.calls[0][1] and outcome.causes == ["doubtful_value"]


def damaged(text, dice):
    """Each marker dropped, doubled, and misspelt at a random letter."""
    for marker in re.finditer(r"<[^<>\n]{1,70}>|\[/?[A-Z_]{4,}\]", text):
        before, after, at = text[: marker.start()], text[marker.end() :], dice.randrange(1, len(marker[0]) - 1)
        for spelling in ("", marker[0] * 2, marker[0][:at] + dice.choice(["", "x"]) + marker[0][at + 1 :]):
            yield before + spelling + after


@every_parser
@pytest.mark.parametrize("delivery", ["incremental", "verified"])
def test_with_any_one_marker_damaged_the_call_is_right_or_there_is_none(parser, delivery):
    """No argument is required, so that the schema catches nothing. A name that is no tool's runs nothing."""
    call = ("save", {"path": "a b.txt", "body": "one\ntwo", "lines": 2})
    tools = [{"function": {"name": "save", "parameters": {"properties": SAVE["properties"]}}}]
    sound = written(call, parser=parser)
    for text in damaged(sound, random.Random(parser)):
        outcome = ask(text, Meant(sound), parser=parser, tools=tools, per_read=7, tool_call_delivery=delivery)
        assert [one for one in outcome.calls if one[0] == "save"] in ([], [call]), text


def test_a_stream_holds_only_from_the_fault_on_and_keeps_its_calls_id():
    meant = written(save(body='Say "hi" twice'), parser="hermes")
    outcome = ask(
        "Saving.\n" + meant.replace('\\"', '"'), Meant(meant), parser="hermes", tool_call_delivery="incremental"
    )
    assert (outcome.answer.content, outcome.calls) == ("Saving.", [save(body='Say "hi" twice')])
    kinds = [type(event) for event in outcome.events]
    assert kinds.count(CallStart) == 1 and kinds.count(Arguments) > 8 and kinds.count(Text) > 1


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
    answers = [Breaks(written(save(mode="fresh"))[:40]), Meant(written(save(mode="fresh"))), Meant(written(save()))]

    async def cancelled_after(reads):
        (turn, _), plans, streams = new_turn(tools=TOOLS), [], []

        async def open_stream(plan):
            plans.append(plan)
            stream = ScriptedStream(answers[len(streams)], plan, plan.prompt.removeprefix(plans[0].prompt), 3)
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
