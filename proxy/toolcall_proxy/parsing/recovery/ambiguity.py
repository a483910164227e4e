"""Decides where values end in a turn in which an unescaped value may hold the format's own markers.

Such a marker is either real markup or a part of the value, as when the model writes a file that documents the format.
A reading is one way of deciding that for every marker in the rest of the turn. The best reading is found by a beam
search, in one pass over the markers:

1. `_read_marker` collects what may follow a marker (see `arguments.gaps`).
2. `_Chooser.advance` extends each reading in every possible way: the marker ends the value, begins a call, or is text.
3. `_cheapest` keeps a fixed number of the resulting readings, so the pass takes linear time.

A reading's cost grows with each marker that pairs with nothing and with each repair, and the cheapest reading wins.
A complete example inside a value is cheap to read as text, because its openers and closers pair with each other.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from toolcall_proxy.parsing.arguments.coercion import Shape, stated_type
from toolcall_proxy.parsing.arguments.gaps import Gap, gap_to_tagged_value, read_call_end, read_gaps
from toolcall_proxy.parsing.context import CallContext, ValueEnd
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import Hit
from toolcall_proxy.parsing.lexer.scanner import Reader, discard

_MAX_READINGS = 24

# The costs of a reading.
_AS_TEXT = 1  # For each marker that is read as text. Of two otherwise equal readings, the one with more arguments wins.
_UNPAIRED = 100  # For a marker that is read as text, and pairs with no other marker in the same value or prose.
_REPAIR = 45  # Even two repairs are likelier than one marker that pairs with nothing.
_REPEATED_KEY = 60
_LEFT_OVER = 140  # For an unpaired closer after the call, where the turn continues as if that closer were the real one.
_NEVER_CLOSED = 10**12  # A reading with this cost loses to any reading without it.

# A reading pays only once for each kind of anomaly. Otherwise, in a turn with many such calls, it would be cheaper to
# read all of them as the text of one value.
_Anomaly = Literal["undeclared_key", "prose_after_call", "prose_after_missing_closer"]
_ANOMALY_COSTS: dict[_Anomaly, int] = {"undeclared_key": 60, "prose_after_call": 50, "prose_after_missing_closer": 150}

# There are three pairs of markers: around a value, a call, and a group of calls. These are their indexes in
# `_State.unclosed`.
_VALUE, _CALL, _GROUP = range(3)
# For each kind of marker in `CallForm.any_marker`: its pair, and whether it is the opener of that pair.
_PAIR_OF_KIND = {
    "argument": (_VALUE, True),
    "value_tag": (_VALUE, True),
    "value": (_VALUE, False),
    "header": (_CALL, True),
    "call_tag": (_CALL, True),
    "close": (_CALL, False),
    "group_open": (_GROUP, True),
    "group": (_GROUP, False),
}
# In bare-key notation a quote that follows this punctuation may open a string.
_BEFORE_OPENING_QUOTE = re.compile(r"(?:,\s*(?P<key>[\w$@.-]+)\s*[:=]|[:=,\[])\s*\Z")
_LOOK_BEHIND = 80


class OpenValue(NamedTuple):
    """The value that the parser is reading."""

    opened_at: int  # Where the value's opener begins, including the whitespace before it.
    start: int
    key: str  # The value's key if the format repeats it in the closer, and otherwise empty.
    level: int  # How many objects and arrays enclose the value, not counting the arguments themselves.
    may_be_string: bool


class _State(NamedTuple):
    """Everything that the rest of a reading depends on.

    Of the readings that share a state, only the cheapest is kept.
    """

    anomalies: frozenset[_Anomaly] = frozenset()  # The anomalies that the reading has paid for.
    tool: Shape | None = None  # The shape of the open call's arguments, or None in prose.
    used: frozenset[str] = frozenset()  # The declared keys that the call has used.
    swallowed: frozenset[str] = frozenset()  # The required keys whose openers were read as text.
    has_unpaired: bool = False  # A value of the call holds a value's opener or closer that pairs with nothing.
    # The next three fields describe the open value, as in OpenValue.
    key: str = ""
    level: int = 0
    may_be_string: bool = True
    # For each pair, the number of openers that were read as text and still await a closer.
    unclosed: tuple[int, ...] = (0, 0, 0)
    may_have_ended: bool = False  # The value holds a closer that pairs with nothing.
    # Where a complete call header after that closer ends, if no marker of a value has followed the header.
    header_end: int = 0
    gap_end: int = 0  # The markers before this position belong to a gap that has been read.


class _EndedValue(NamedTuple):
    """A value that a reading has ended. These form a linked list, so that readings share their common history."""

    start: int
    end: ValueEnd
    earlier: "_EndedValue | None"


class _Reading(NamedTuple):
    """One interpretation of the markers so far. `opened_at` and `start` describe the open value, as in OpenValue."""

    cost: int
    state: _State
    opened_at: int = 0
    start: int = 0
    ends: _EndedValue | None = None

    def cost_if_ended(self) -> int:
        """The cost if the current value or prose ended here, which would leave its unclosed openers unpaired."""
        return self.cost + _UNPAIRED * sum(self.state.unclosed)


class _Marker(NamedTuple):
    """One marker in the text, and everything that it could be as markup."""

    start: int
    line_start: int
    pair: int
    opens: bool
    key: str
    gaps: list[Gap]  # The gaps that may follow the marker, if it is a value's closer.
    without_closer: Gap | None  # The gap that begins with the marker, if the value before it lacks its closer.
    gaps_after_repeats: list[Gap]  # The gaps that may follow if the repetitions of this closer are skipped.
    # If a call begins with the marker: the tool's shape, and the gap up to its first unescaped value.
    header: tuple[Shape, Gap] | None

    @property
    def starts_line(self) -> bool:
        return self.start == self.line_start


def choose_reading(context: CallContext, form: CallForm, value: OpenValue, text: str) -> Reader[dict[int, ValueEnd]]:
    """Returns where this value and each later value ends, keyed by the position at which the value starts.

    `text` runs from the value's start to the end of the turn, and the scanner stands at that start.
    """
    scan, shape, chooser = context.scan, context.arguments.shape, _Chooser(context, form)
    used = frozenset(filter(shape.declares, context.arguments.used))
    state = _State(tool=shape, used=used, key=value.key, level=value.level, may_be_string=value.may_be_string)
    readings = [_Reading(0, state, value.opened_at, value.start)]
    line_start = value.opened_at
    searched = 0  # How much of `text` has been searched for newlines.
    closer_end = 0  # Where the previous marker ended, if it was a value's closer or a closer directly after one.
    while hit := (yield from scan.until(form.any_marker, discard)):
        offset, marker_end = scan.position - value.start, scan.position + len(hit[0])
        if (newline := text.rfind("\n", searched, offset)) >= 0:
            line_start = value.start + newline + 1
        searched, before = offset, text[max(0, offset - _LOOK_BEHIND) : offset]
        marker = yield from _read_marker(context, form, hit, line_start, before)
        if follows_closer := bool(closer_end) and not text[closer_end - value.start : offset].strip():
            marker = marker._replace(without_closer=None)  # The value's closer is not missing if it has just come.
        closer_end = marker_end if hit.lastgroup == "value" or (follows_closer and not marker.opens) else 0
        readings = _cheapest(chooser.advance(readings, marker), marker_end)
        scan.rewind(marker_end)

    best = min(readings, key=lambda reading: _final_cost(reading, truncated=scan.truncated))
    ends = {best.start: ValueEnd(scan.position, "runs_to_end")} if best.state.tool else {}
    link = best.ends
    while link:
        ends[link.start], link = link.end, link.earlier
    return ends


def _read_marker(context: CallContext, form: CallForm, hit: Hit, line_start: int, before: str) -> Reader[_Marker]:
    """Reads ahead once for all the readings, to find everything that the marker could be as markup.

    `before` is the text directly before the marker. The scanner is left at no particular position.
    """
    scan, start = context.scan, context.scan.position
    end, (pair, opens) = start + len(hit[0]), _PAIR_OF_KIND[str(hit.lastgroup)]
    key = context.name_in(hit, "key").strip() if hit["key"] else ""
    gaps, gaps_after_repeats, without_closer, header = list[Gap](), list[Gap](), None, None
    if hit.lastgroup == "value":
        scan.take(hit)
        with scan.attempt():
            gaps = yield from read_gaps(context, form)
        if form.call.body == "tagged" and (yield from context.skip_value_closers(form)):
            gaps_after_repeats = [
                gap._replace(repairs=gap.repairs + 1) for gap in (yield from read_gaps(context, form))
            ]
        # In bare-key notation the same token both opens and closes a string.
        if not form.has_tags and (opener := _BEFORE_OPENING_QUOTE.search(before)):
            opens, key = True, opener["key"] or ""
            without_closer = Gap(end, ((0, key),))
    elif hit.lastgroup == "argument":
        without_closer = gap_to_tagged_value(context, hit, end)
    elif hit.lastgroup in ("group_open", "header"):
        yield from scan.accept(context.compiled.group_open)
        if (opener_hit := (yield from scan.accept(context.compiled.call_header))) and opener_hit["name"]:
            tool = context.shape_of(context.name_in(opener_hit, "name").rstrip())
            first = yield from read_gaps(context, form, after_header=True)
            header = next(((tool, gap) for gap in first if gap.keys and not gap.ends_call), None)
    elif not opens:  # The marker is the closer of a call or a group.
        without_closer = yield from read_call_end(context, form)
    return _Marker(start, line_start, pair, opens, key, gaps, without_closer, gaps_after_repeats, header)


class _Chooser:
    """Extends readings by one marker. A method returns None for a reading that is impossible."""

    def __init__(self, context: CallContext, form: CallForm) -> None:
        self._form, self._truncated = form, context.scan.truncated
        self._has_group, self._has_section = bool(context.compiled.format.group), bool(context.compiled.format.section)

    def advance(self, readings: list[_Reading], marker: _Marker) -> Iterator[_Reading]:
        """Yields every way in which each of the readings can continue at the marker."""
        for reading in readings:
            if marker.start < reading.state.gap_end:
                yield reading
                continue
            if reading.state.tool:
                yield from filter(None, self._ending_at_closer(reading, marker))
                if ended := self._ending_without_closer(reading, marker):
                    yield ended
            elif marker.header and (in_call := self._beginning_a_call(reading, marker.start, *marker.header)):
                yield in_call
            yield self._as_text(reading, marker)

    def _beginning_a_call(self, reading: _Reading, start: int, tool: Shape, gap: Gap) -> _Reading | None:
        """The reading in which a header in prose begins a real call."""
        in_section = self._has_section and reading.state.unclosed[_GROUP] > 0
        cost = reading.cost_if_ended() - _UNPAIRED * in_section  # The section's opener is real, so it is not unpaired.
        return self._after_gap(_Reading(cost, _State(reading.state.anomalies, tool), ends=reading.ends), gap, start)

    def _as_text(self, reading: _Reading, marker: _Marker) -> _Reading:
        """The reading in which the marker is a part of the value or prose."""
        state, cost, unclosed = reading.state, reading.cost + _AS_TEXT, [*reading.state.unclosed]
        # A value's closer in prose, with well-formed markup after it, suggests that the call was ended too early.
        if not state.tool and (gap := next((gap for gap in marker.gaps if _follows_a_real_closer(gap)), None)):
            if "prose_after_missing_closer" in state.anomalies:  # This is the closer that seemed to be missing.
                cost += _NEVER_CLOSED
            cost += _LEFT_OVER * sum(not unclosed[_PAIR_OF_KIND[kind][0]] for kind in {"value", *(gap.closers or ())})
        # Pair the marker with the earlier markers that were read as text.
        closes_quote = not self._form.has_tags and marker.pair == _VALUE and unclosed[_VALUE]
        if marker.opens and not closes_quote:
            unclosed[marker.pair] += 1
            if state.tool and marker.key in state.tool.required and not state.level:
                state = state._replace(swallowed=state.swallowed | {marker.key})
        elif unclosed[marker.pair]:
            unclosed[marker.pair] -= 1
        else:
            cost += _UNPAIRED
            if state.tool:
                state = state._replace(may_have_ended=True, has_unpaired=state.has_unpaired or marker.pair == _VALUE)
        # Track whether the value seems to have ended and then to have begun another call. See `_ended`.
        if state.may_have_ended and (marker.header or (marker.pair == _VALUE and marker.start >= state.header_end)):
            state = state._replace(header_end=marker.header[1].end if marker.header else 0)
        return reading._replace(cost=cost, state=state._replace(unclosed=tuple(unclosed)))

    def _ending_at_closer(self, reading: _Reading, marker: _Marker) -> Iterator[_Reading | None]:
        """The readings in which the marker is the value's real closer, one for each gap that may follow it."""
        form, state = self._form, reading.state
        if state.key and state.key != marker.key:
            return
        # Of several closers in a row, the last is the real closer, and the others are text. The first may be real only
        # if it starts a line in a format that puts closers there, or if the value cannot be a string.
        first_may_be_real = (form.padded and marker.starts_line) or not state.may_be_string
        is_in_place = marker.starts_line or not form.closer_begins_line
        for gap in marker.gaps + (marker.gaps_after_repeats if first_may_be_real else []):
            has_damaged_opener = gap.opener and gap.opener.lastgroup == "damaged_argument"
            if not has_damaged_opener or (self._expects(state, gap) and is_in_place):
                yield self._ended(reading, ValueEnd(marker.start, "closed"), gap)

    def _ending_without_closer(self, reading: _Reading, marker: _Marker) -> _Reading | None:
        """The reading in which the value lost its closer, and the marker opens the next argument or ends the call."""
        form, state, gap = self._form, reading.state, marker.without_closer
        if not gap:
            return None
        if gap.closers is None:  # The marker opens the next argument.
            on_one_line = form.one_line or marker.line_start <= reading.opened_at
            complete_opener = not (gap.opener and form.stops_short(gap.opener))
            if not (self._expects(state, gap) and (marker.starts_line or (on_one_line and complete_opener))):
                return None
            repairs, repairable = 1, True
        elif state.unclosed[marker.pair] or "value" in gap.closers:
            return None  # The marker pairs with an opener in the value, or the value's closer is still to come.
        else:
            closes_all = "group" in gap.closers or not self._has_group
            ends_turn = closes_all and gap.followed_by == "end_of_turn" and not self._truncated
            if gap.followed_by == "prose":
                anomalies: frozenset[_Anomaly] = state.anomalies | {"prose_after_missing_closer"}
                cost = reading.cost + _cost_of(anomalies - state.anomalies)
                reading = reading._replace(cost=cost, state=state._replace(anomalies=anomalies))
            repairs, repairable = 2, marker.starts_line or ends_turn
        # Where no closer may be supplied, the reading still competes, and if it wins the call is malformed.
        end = ValueEnd(marker.start, "closer_missing" if repairable and form.call.body == "tagged" else "malformed")
        return self._ended(reading, end, gap._replace(repairs=repairs))

    def _expects(self, state: _State, gap: Gap) -> bool:
        """Whether the gap's first key is declared and unused.

        Only top-level keys are tracked, so inside a nested value any key is expected.
        """
        key = gap.keys[0][1] or ""
        return bool(state.level or (state.tool and state.tool.declares(key) and key not in state.used))

    def _ended(self, reading: _Reading, end: ValueEnd, gap: Gap) -> _Reading | None:
        """The reading in which the open value ends at `end`, and `gap` follows it."""
        state = reading.state
        if gap.followed_by == "prose" and state.unclosed[_VALUE] and state.unclosed[_CALL]:
            return None  # These closers complete an example, after which the value continues.
        has_unpaired = state.has_unpaired or bool(state.unclosed[_VALUE])
        # A repair is safe only if the value markers in the call all pair up. And a value that seems to end, and then to
        # begin another call, has most likely run on into that call.
        if (gap.repairs and has_unpaired) or state.header_end:
            end = ValueEnd(end.position, "malformed")
        cost, ends = reading.cost_if_ended(), _EndedValue(reading.start, end, reading.ends)
        state = _State(state.anomalies, state.tool, state.used, state.swallowed, has_unpaired, level=state.level)
        return self._after_gap(_Reading(cost, state, ends=ends), gap, end.position)

    def _after_gap(self, reading: _Reading, gap: Gap, gap_start: int) -> _Reading | None:
        """Charges for the gap's repairs and keys, and moves the reading into the next value, or out of the call."""
        state, cost, tool = reading.state, reading.cost + _REPAIR * gap.repairs, reading.state.tool
        assert tool
        used, anomalies, may_be_string = state.used, state.anomalies, True
        for level, key in gap.keys:
            # Only top-level keys are checked.
            if state.level + level > 0:
                continue
            if state.level + level < 0:  # The arguments have ended, so the parser will find the call malformed here.
                break
            # The arguments are an object, so they cannot hold an item without a key.
            if key is None:
                return None
            cost += _REPEATED_KEY * (key in used)
            if tool.declares(key):
                used |= {key}
            elif tool.lists_keys:
                anomalies |= {"undeclared_key"}
            if gap.opener:
                may_be_string = "string" in (stated_type(gap.opener) or tool.member(key).expected).types
        if gap.followed_by == "prose":
            anomalies |= {"prose_after_call"}
        cost += _cost_of(anomalies - state.anomalies)
        if gap.closers is not None:
            # A required key is missing because a value swallowed its opener.
            if not state.swallowed <= used:
                return None
            in_section = self._has_section and "group" not in gap.closers
            return _Reading(cost, _State(anomalies, unclosed=(0, 0, in_section), gap_end=gap.end), ends=reading.ends)
        key = (gap.keys[-1][1] or "") if self._form.call.body == "elements" and gap.keys else ""
        level = max(0, state.level + gap.level)
        state = state._replace(
            anomalies=anomalies, used=used, key=key, level=level, may_be_string=may_be_string, gap_end=gap.end
        )
        return _Reading(cost, state, gap_start, gap.end, reading.ends)


def _cheapest(readings: Iterable[_Reading], position: int) -> list[_Reading]:
    """Keeps the cheapest reading for each state, and at most `_MAX_READINGS` in all."""
    by_state: dict[_State, _Reading] = {}
    for reading in sorted(readings, key=_Reading.cost_if_ended):
        # A gap that lies behind no longer matters, so it must not keep two states apart.
        if 0 < reading.state.gap_end <= position:
            reading = reading._replace(state=reading.state._replace(gap_end=0))
        by_state.setdefault(reading.state, reading)
    return [*by_state.values()][:_MAX_READINGS]


def _final_cost(reading: _Reading, *, truncated: bool) -> int:
    """The cost of a reading at the end of the turn."""
    if reading.state.tool:
        # The reading is still inside a value. At the length limit, the missing closers may have been about to come.
        return reading.cost + (0 if truncated else _NEVER_CLOSED)
    return reading.cost_if_ended()


def _cost_of(anomalies: frozenset[_Anomaly]) -> int:
    return sum(_ANOMALY_COSTS[anomaly] for anomaly in anomalies)


def _follows_a_real_closer(gap: Gap) -> bool:
    """Whether the gap is what follows a real closer. After a closer that is only mentioned, the prose continues."""
    return not gap.repairs and gap.followed_by != "prose"
