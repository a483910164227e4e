"""Properties that hold for any text and any arguments, checked on generated input."""

import functools

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.parsing import (
    FORMATS,
    assert_well_formed,
    calls_of,
    events_of,
    fragments,
    parse,
    records_of,
    remains_of,
)
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.completion import Start
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.schema.alternatives import type_name

every_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


@functools.cache
def near_calls(format):
    pieces = st.sampled_from(fragments(format))
    halves = st.tuples(pieces, st.integers(1, 90)).map(lambda pair: pair[0][: pair[1]])
    return st.lists(pieces | halves | st.text(max_size=4), max_size=14)


@every_format
@given(
    data=st.data(), start=st.sampled_from(Start), finish=st.sampled_from(["stop", "length"]), size=st.integers(1, 12)
)
def test_any_split_into_deltas_gives_the_same_events(format, data, start, finish, size):
    pieces = data.draw(near_calls(format))
    text = "".join(pieces)
    in_one_piece = events_of(format, [text], start=start, finish=finish)
    assert_well_formed(in_one_piece)
    records_of(format, text, start=start, finish=finish)
    for deltas in (pieces, [text[at : at + size] for at in range(0, len(text), size)]):
        assert events_of(format, deltas, start=start, finish=finish) == in_one_piece


@every_format
@given(data=st.data(), start=st.sampled_from(Start))
def test_no_word_vanishes_uncounted(format, data, start):
    pieces = data.draw(st.lists(st.sampled_from(fragments(format)) | st.none(), max_size=14))
    words = {at: f"§{at}§" for at, piece in enumerate(pieces) if piece is None}
    text = "".join(f"<{words[at]}>" if piece is None else piece for at, piece in enumerate(pieces))
    answer = fold(events_of(format, [text], start=start))
    if not {"dropped_noise", "hidden_message", "repeated_key"} & {*answer.repairs}:
        returned = answer.reasoning + answer.content + "".join(call.name + call.arguments for call in answer.calls)
        assert [word for word in words.values() if word not in returned] == []


KEYS = st.sampled_from(["a", "name", "arguments", "größe", "_x1", "type"])
STRINGS = st.text(max_size=20) | st.sampled_from(
    ["007", "null", '{"a": 1}', "\n x \n\n", "a < b && </p>", '"q"', "\\n"]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=5
)


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(item) for key, item in value.items()}}
    return (
        {"type": "array", "items": schema_of(value[0]) if value else {}}
        if isinstance(value, list)
        else {"type": "number" if isinstance(value, float) else type_name(value)}
    )


def one_kind_of_item(value):
    """Nested elements say nothing of an item's type, so only the schema's one `items` can."""
    if isinstance(value, dict):
        return {key: one_kind_of_item(item) for key, item in value.items()}
    return [one_kind_of_item(value[0])] * len(value) if isinstance(value, list) and value else value


@every_format
@given(calls=st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=3))
@example(calls=[{"a": "\n", "name": "\nx", "type": "x\n"}])
def test_written_calls_parse_back(format, calls):
    if format.call[0].body == "elements":
        calls = [*map(one_kind_of_item, calls)]
    named = [(f"tool-{at}.run", arguments) for at, arguments in enumerate(calls)]
    answer = parse(format, write_calls(format, named), tools={name: schema_of(arguments) for name, arguments in named})
    assert calls_of(answer) == named
    may_be_a_word_boundary = {"doubtful_value"} if "\\b" in write_calls(format, named) else set()
    assert (answer.content, {*answer.repairs} - may_be_a_word_boundary) == ("", set())


@every_format
def test_a_cut_call_is_never_complete_with_other_arguments(format):
    text = write_calls(format, [("forecast", {"city": "Oslo", "days": 25})])
    for end in range(len(text)):
        answer = fold(events_of(format, [text[:end]], finish="length"))
        assert calls_of(answer) in ([], [("forecast", {"city": "Oslo", "days": 25})])
        assert "Oslo" not in answer.content


@pytest.mark.parametrize("format", [*filter(remains_of, FORMATS)], ids=lambda format: format.name)
@given(data=st.data(), before=st.sampled_from(["", "Now."]), after=st.sampled_from(["", "Done."]))
def test_remains_beside_calls_change_neither_the_calls_nor_the_content(format, data, before, after):
    lines = st.lists(st.sampled_from(remains_of(format)), max_size=3)
    calls = [("forecast", {"days": 2}), ("clock", {})]
    first, second = (write_calls(format, [call]) for call in calls)
    parts = [before, *data.draw(lines), first, *data.draw(lines), second, *data.draw(lines), after]
    answer = parse(format, "\n".join(parts))
    assert calls_of(answer) == calls
    assert answer.content.split() == f"{before} {after}".split()
