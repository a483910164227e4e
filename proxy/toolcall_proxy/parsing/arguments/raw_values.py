"""Reads a value that the format does not escape: one in tags, or between the quotes of bare-key notation.

The value streams up to its first marker. Nearly always that is its closer, followed by an expected key or by the end
of the call. Anything else is ambiguous, so the rest of the turn is held, and `readings` decides where the value ends.
"""

from toolcall_proxy.parsing.arguments.gaps import Gap, read_gaps
from toolcall_proxy.parsing.arguments.literals import Malformed
from toolcall_proxy.parsing.context import CallContext, ValueEnd
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import NO_MARKERS, Hit
from toolcall_proxy.parsing.lexer.scanner import Reader, Sink
from toolcall_proxy.parsing.recovery.ambiguity import OpenValue, choose_reading

# One choice covers the rest of the turn, except for calls with a garbled header. The limit keeps parsing linear.
_MAX_CHOICES = 16


def read_raw_value(context: CallContext, form: CallForm, value: OpenValue, write: Sink) -> Reader[tuple[bool, bool]]:
    """Reads the value and its closer. Returns whether the closer was there, and whether the value holds a marker."""
    scan = context.scan
    if not (hit := (yield from scan.until(form.in_value, write))):
        raise Malformed
    place = scan.position
    end = context.turn.value_ends.get(value.start) or (yield from _find_end(context, form, value, hit))
    scan.rewind(end.position)
    if end.kind in ("open", "malformed"):
        scan.ran_out = end.kind == "open"
        raise Malformed
    text, closed = scan.text_since(value.start), end.kind == "closed"
    if form.call.body != "tagged" and hit.lastgroup == "value" and (text.startswith(hit[0]) or text.endswith(hit[0])):
        raise Malformed  # The model doubled a marker. In tags, `readings` has dealt with that.
    misspelt = context.syntax.detector.find_misspelt(text)
    if misspelt is not None and not closed:  # The closer was not missing, but misspelt.
        raise Malformed
    if misspelt is not None or end.position > place or not closed:
        # A missing closer may have belonged on the line before the marker.
        first = place if end.position > place else value.start + len(text.rstrip())
        context.out.ambiguous(value.start, first if misspelt is None else min(first, value.start + misspelt))
    if end.position > place:
        write(text[place - value.start :])
        hit = yield from scan.until(form.in_value, len)
    if closed and hit:
        scan.take(hit)
        context.damaged_bars = context.damaged_bars or hit["damaged"]
    return closed, end.position > place


def _find_end(context: CallContext, form: CallForm, value: OpenValue, hit: Hit) -> Reader[ValueEnd]:
    scan, turn = context.scan, context.turn
    place, ran_out, reread = scan.position, scan.ran_out, scan.reread
    end, gaps = ValueEnd(place, "closed"), list[Gap]()
    if hit.lastgroup == "value" and (hit["key"] or value.key).strip() == value.key:
        scan.take(hit)
        gaps = yield from read_gaps(context, form)
    if len(gaps) != 1 or not _is_ordinary(context, value, gaps[0]):
        if turn.choices[turn.tentative] < _MAX_CHOICES:
            turn.choices[turn.tentative] += 1
            yield from scan.until(NO_MARKERS, len)
            text = scan.text_since(value.start)
            scan.rewind(value.start)
            turn.value_ends.update((yield from choose_reading(context, form, value, text)))
            end = turn.value_ends[value.start]
        elif not any(gap.closers for gap in gaps):
            end = ValueEnd(place, "malformed")
    scan.rewind(place)
    scan.ran_out, scan.reread = ran_out, reread
    return end


def _is_ordinary(context: CallContext, value: OpenValue, gap: Gap) -> bool:
    """Whether the gap leaves no reason to look further. Prose after the call may be the rest of the value."""
    used, shape = context.arguments.used, context.arguments.shape
    for level, key in gap.keys:
        is_expected = key is not None and key not in used and (shape.declares(key) or not shape.lists_keys)
        if value.level + level < 0 or (value.level + level == 0 and not is_expected):
            return False
    if gap.closers is None:
        return not gap.repairs
    return gap.followed_by != "prose" or context.turn.tentative
