"""Chooses among the readings of a turn in which an unescaped value may hold the format's own markers.

Such a marker is either markup or a part of the value, as in a file that documents the format. One pass over the
markers follows the readings side by side. A reading pays for each marker that pairs with nothing and for each repair,
and the cheapest one wins. Only a fixed number of readings are kept, so the pass takes linear time.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from toolcall_proxy.parsing.arguments.coercion import Shape, stated_type
from toolcall_proxy.parsing.arguments.gaps import Gap, read_call_end, read_gaps, to_tagged_value
from toolcall_proxy.parsing.context import CallContext, ValueEnd
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import Hit
from toolcall_proxy.parsing.lexer.scanner import Reader

_MAX_READINGS = 24

_AS_TEXT = 1  # For each marker that is read as text. Of two equal readings, the one with more arguments wins.
_UNPAIRED = 100  # For a marker that is read as text and pairs with no other in the same value or prose.
_REPAIR = 45  # Even a repair that counts twice is likelier than a marker that pairs with nothing.
_REPEATED_KEY = 60
# A reading pays once for each of these. Otherwise, in a turn of many such calls, one value would swallow them all.
_HABITS = {"undeclared key": 60, "prose after a call": 50, "prose after a made-up closer": 150}
_LEFT_OVER = 140  # For an unpaired closer after the call, where the turn ends as if that closer had been the real one.
_NEVER_CLOSED = 10**12

# The three pairs of markers, as indexes. Each kind of marker has its pair, and says whether it is the opener.
_VALUE, _CALL, _GROUP = range(3)
_KINDS = {
    "argument": (_VALUE, True),
    "value_tag": (_VALUE, True),
    "value": (_VALUE, False),
    "header": (_CALL, True),
    "call_tag": (_CALL, True),
    "close": (_CALL, False),
    "group_open": (_GROUP, True),
    "group": (_GROUP, False),
}
_BEFORE_OPENING_QUOTE = re.compile(r"(?:,\s*(?P<key>[\w$@.-]+)\s*[:=]|[:=,\[])\s*\Z")
_LOOK_BEHIND = 80


class OpenValue(NamedTuple):
    """The value that the parser is reading."""

    opened_at: int  # Where its opener begins, with the whitespace before that.
    start: int
    key: str  # Only if the format repeats the key in the closer.
    level: int  # How many objects and arrays stand around it, inside the arguments.
    may_be_string: bool


class _State(NamedTuple):
    """All that the rest of a reading depends on. Of the readings that share a state, only the cheapest is kept."""

    habits: frozenset[str] = frozenset()  # Those that the reading has paid for.
    tool: Shape | None = None  # None outside a call.
    used: frozenset[str] = frozenset()  # The declared keys that the call has.
    swallowed: frozenset[str] = frozenset()  # The required keys whose openers were read as text.
    has_unpaired: bool = False  # A value of the call holds a value's opener or closer that pairs with nothing.
    key: str = ""
    level: int = 0
    may_be_string: bool = True
    open: tuple[int, ...] = (0, 0, 0)  # For each pair, the openers that were read as text and await a closer.
    may_have_ended: bool = False  # The value holds a closer that pairs with nothing.
    header_end: int = 0  # The end of a whole header after that closer, if no value's marker has followed it.
    gap_end: int = 0  # The markers before this position belong to a gap that has been read.


class _Ends(NamedTuple):
    """A linked list, so that readings share what they have in common."""

    start: int
    end: ValueEnd
    earlier: "_Ends | None"


class _Reading(NamedTuple):
    cost: int
    state: _State
    opened_at: int = 0
    start: int = 0
    ends: _Ends | None = None

    def cost_if_ended(self) -> int:
        return self.cost + _UNPAIRED * sum(self.state.open)


class _Marker(NamedTuple):
    start: int
    line_start: int
    pair: int
    opens: bool
    key: str
    gaps: list[Gap]  # What follows the marker, if it is a value's closer.
    without_closer: Gap | None  # The gap that begins with the marker, if the value before it lacks its closer.
    repeats: list[Gap]  # What follows the closers that directly repeat this one.
    header: tuple[Shape, Gap] | None  # The call that begins with the marker, up to its first unescaped value.


def choose_reading(context: CallContext, form: CallForm, value: OpenValue, text: str) -> Reader[dict[int, ValueEnd]]:
    """Where this value and each later one ends, by the position at which it starts.

    `text` runs from the value's start to the end of the turn, and the scanner stands at that start.
    """
    scan, shape, chooser = context.scan, context.arguments.shape, _Chooser(context, form)
    used = frozenset(filter(shape.declares, context.arguments.used))
    state = _State(frozenset(), shape, used, key=value.key, level=value.level, may_be_string=value.may_be_string)
    readings, line_start, searched = [_Reading(0, state, value.opened_at, value.start)], value.opened_at, 0
    closer_end = 0
    while hit := (yield from scan.until(form.any_marker, len)):
        start, offset = scan.position, scan.position - value.start
        if (newline := text.rfind("\n", searched, offset)) >= 0:
            line_start = value.start + newline + 1
        searched, before = offset, text[max(0, offset - _LOOK_BEHIND) : offset]
        marker = yield from _read_marker(context, form, hit, line_start, before)
        if follows_closer := bool(closer_end) and not text[closer_end - value.start : offset].strip():
            marker = marker._replace(without_closer=None)  # The value's closer is not missing if it has just come.
        closer_end = start + len(hit[0]) if hit.lastgroup == "value" or (follows_closer and not marker.opens) else 0
        readings = _cheapest(chooser.advance(readings, marker), start + len(hit[0]))
        scan.rewind(start + len(hit[0]))

    def final_cost(reading: _Reading) -> int:
        """The closers that a value still awaits may have been about to come."""
        if reading.state.tool:
            return reading.cost + (0 if scan.truncated else _NEVER_CLOSED)
        return reading.cost_if_ended()

    best = min(readings, key=final_cost)
    ends, link = {best.start: ValueEnd(scan.position, "open")} if best.state.tool else {}, best.ends
    while link:
        ends[link.start], link = link.end, link.earlier
    return ends


def _read_marker(context: CallContext, form: CallForm, hit: Hit, line_start: int, before: str) -> Reader[_Marker]:
    """Looks once at all that may follow a marker, for every reading to use."""
    scan, start = context.scan, context.scan.position
    end, (pair, opens) = start + len(hit[0]), _KINDS[str(hit.lastgroup)]
    key = context.name_in(hit, "key").strip() if hit["key"] else ""
    gaps, repeats, without_closer, header = list[Gap](), list[Gap](), None, None
    if hit.lastgroup == "value":
        scan.take(hit)
        gaps = yield from read_gaps(context, form)
        scan.rewind(end)
        if form.call.body == "tagged" and (yield from context.skip_value_closers(form)):
            repeats = [gap._replace(repairs=gap.repairs + 1) for gap in (yield from read_gaps(context, form))]
        if not form.tags and (opener := _BEFORE_OPENING_QUOTE.search(before)):  # One token both opens and closes.
            opens, key = True, opener["key"] or ""
            without_closer = Gap(end, ((0, key),))
    elif hit.lastgroup == "argument":
        without_closer = to_tagged_value(context, hit, end)
    elif hit.lastgroup in ("group_open", "header"):
        yield from scan.accept(context.syntax.group_open)
        if (opener_hit := (yield from scan.accept(context.syntax.call_header))) and opener_hit["name"]:
            tool = context.shape_of(context.name_in(opener_hit, "name").rstrip())
            first = yield from read_gaps(context, form, after_header=True)
            header = next(((tool, gap) for gap in first if gap.keys and gap.closers is None), None)
    elif not opens:
        without_closer = yield from read_call_end(context, form)
    return _Marker(start, line_start, pair, opens, key, gaps, without_closer, repeats, header)


def _cost_of(habits: frozenset[str]) -> int:
    return sum(_HABITS[habit] for habit in habits)


def _is_structure(gap: Gap) -> bool:
    """Whether the gap is what follows a real closer. Prose that only mentions a closer goes on after it."""
    return not gap.repairs and gap.followed_by != "prose"


def _cheapest(readings: Iterable[_Reading], position: int) -> list[_Reading]:
    by_state: dict[_State, _Reading] = {}
    for reading in sorted(readings, key=_Reading.cost_if_ended):
        if 0 < reading.state.gap_end <= position:
            reading = reading._replace(state=reading.state._replace(gap_end=0))
        by_state.setdefault(reading.state, reading)
    return [*by_state.values()][:_MAX_READINGS]


class _Chooser:
    """Gives the ways in which each reading can go on at a marker."""

    def __init__(self, context: CallContext, form: CallForm) -> None:
        self._form, self._truncated = form, context.scan.truncated
        self._has_group, self._has_section = bool(context.syntax.format.group), bool(context.syntax.format.section)

    def advance(self, readings: list[_Reading], marker: _Marker) -> Iterator[_Reading]:
        for reading in readings:
            if marker.start < reading.state.gap_end:
                yield reading
                continue
            if reading.state.tool:
                yield from filter(None, self._ending_the_value(reading, marker))
            elif marker.header:
                tool, gap = marker.header
                in_section = self._has_section and reading.state.open[_GROUP] > 0
                entered = _Reading(
                    reading.cost_if_ended() - _UNPAIRED * in_section,
                    _State(reading.state.habits, tool),
                    ends=reading.ends,
                )
                yield from filter(None, [self._after_gap(entered, gap, marker.start)])
            yield self._as_text(reading, marker)

    def _as_text(self, reading: _Reading, marker: _Marker) -> _Reading:
        state, cost, open = reading.state, reading.cost + _AS_TEXT, [*reading.state.open]
        if not state.tool and (gap := next((gap for gap in marker.gaps if _is_structure(gap)), None)):
            if "prose after a made-up closer" in state.habits:  # Here is the closer that seemed to be missing.
                cost += _NEVER_CLOSED
            cost += _LEFT_OVER * sum(not open[_KINDS[kind][0]] for kind in {"value", *(gap.closers or ())})
        closes_quote = not self._form.tags and marker.pair == _VALUE and open[_VALUE]
        if marker.opens and not closes_quote:
            open[marker.pair] += 1
            if state.tool and marker.key in state.tool.required and not state.level:
                state = state._replace(swallowed=state.swallowed | {marker.key})
        elif open[marker.pair]:
            open[marker.pair] -= 1
        else:
            cost += _UNPAIRED
            if state.tool:
                state = state._replace(may_have_ended=True, has_unpaired=state.has_unpaired or marker.pair == _VALUE)
        if state.may_have_ended and (marker.header or (marker.pair == _VALUE and marker.start >= state.header_end)):
            state = state._replace(header_end=marker.header[1].end if marker.header else 0)
        return reading._replace(cost=cost, state=state._replace(open=tuple(open)))

    def _ending_the_value(self, reading: _Reading, marker: _Marker) -> Iterator[_Reading | None]:
        form, state = self._form, reading.state
        starts_line = marker.start == marker.line_start
        if not state.key or state.key == marker.key:
            # Of several closers the last is the real one, unless the first has its own line or no string can hold it.
            first_is_real = (form.padded and starts_line) or not state.may_be_string
            for gap in marker.gaps + (marker.repeats if first_is_real else []):
                lost_opener = gap.opener and gap.opener.lastgroup == "keyless"
                if not lost_opener or (self._expects(state, gap) and (starts_line or not form.closer_begins_line)):
                    yield self._ended(reading, ValueEnd(marker.start, "closed"), gap)
        if not (gap_here := marker.without_closer):
            return
        if gap_here.closers is None:
            on_one_line = form.one_line or marker.line_start <= reading.opened_at
            whole_opener = not (gap_here.opener and form.stops_short(gap_here.opener))
            if self._expects(state, gap_here) and (starts_line or (on_one_line and whole_opener)):
                yield self._without_closer(reading, marker, gap_here._replace(repairs=1), repairable=True)
        elif not state.open[marker.pair] and "value" not in gap_here.closers:
            closes_all = "group" in gap_here.closers or not self._has_group
            ends_turn = closes_all and gap_here.followed_by == "end" and not self._truncated
            if gap_here.followed_by == "prose":
                habits = state.habits | {"prose after a made-up closer"}
                cost = reading.cost + _cost_of(habits - state.habits)
                reading = reading._replace(cost=cost, state=state._replace(habits=habits))
            yield self._without_closer(
                reading, marker, gap_here._replace(repairs=2), repairable=starts_line or ends_turn
            )

    def _expects(self, state: _State, gap: Gap) -> bool:
        """Only the keys of the arguments themselves are tracked, so inside one of them any key is expected."""
        key = gap.keys[0][1] or ""
        return bool(state.level or (state.tool and state.tool.declares(key) and key not in state.used))

    def _without_closer(self, reading: _Reading, marker: _Marker, gap: Gap, *, repairable: bool) -> _Reading | None:
        """Where no closer may be made up, this reading still competes, and if it wins the call is malformed."""
        repairable &= self._form.call.body == "tagged"
        return self._ended(reading, ValueEnd(marker.start, "unclosed" if repairable else "malformed"), gap)

    def _ended(self, reading: _Reading, end: ValueEnd, gap: Gap) -> _Reading | None:
        state = reading.state
        if gap.followed_by == "prose" and state.open[_VALUE] and state.open[_CALL]:
            return None  # These closers complete an example, after which the value goes on.
        has_unpaired = state.has_unpaired or bool(state.open[_VALUE])
        # A repair is safe only where the rest is certain. A value that seems to end, and then to begin another call,
        # has most likely run on into that call.
        if (gap.repairs and has_unpaired) or state.header_end:
            end = ValueEnd(end.position, "malformed")
        cost, ends = reading.cost_if_ended(), _Ends(reading.start, end, reading.ends)
        state = _State(state.habits, state.tool, state.used, state.swallowed, has_unpaired, level=state.level)
        return self._after_gap(_Reading(cost, state, ends=ends), gap, end.position)

    def _after_gap(self, reading: _Reading, gap: Gap, gap_start: int) -> _Reading | None:
        state, cost, tool = reading.state, reading.cost + _REPAIR * gap.repairs, reading.state.tool
        assert tool
        used, habits, may_be_string = state.used, state.habits, True
        for level, key in gap.keys:
            if state.level + level > 0:
                continue
            if state.level + level < 0:  # The arguments have ended, so the parser will find the call malformed here.
                break
            if key is None:
                return None
            cost += _REPEATED_KEY * (key in used)
            if tool.declares(key):
                used |= {key}
            elif tool.lists_keys:
                habits |= {"undeclared key"}
            if gap.opener:
                may_be_string = "string" in (stated_type(gap.opener) or tool.member(key).expected).types
        if gap.followed_by == "prose":
            habits |= {"prose after a call"}
        cost += _cost_of(habits - state.habits)
        if gap.closers is not None:
            if not state.swallowed <= used:
                return None
            in_section = self._has_section and "group" not in gap.closers
            return _Reading(cost, _State(habits, open=(0, 0, in_section), gap_end=gap.end), ends=reading.ends)
        key = (gap.keys[-1][1] or "") if self._form.call.body == "elements" and gap.keys else ""
        level = max(0, state.level + gap.level)
        state = state._replace(
            habits=habits, used=used, key=key, level=level, may_be_string=may_be_string, gap_end=gap.end
        )
        return _Reading(cost, state, gap_start, gap.end, reading.ends)
