"""Reads a value that the format does not escape: a value in tags, or between the quotes of bare-key notation.

The value streams up to the first marker in it. That marker is nearly always the value's closer, followed by an expected
key or by the end of the call. Anything else is ambiguous, so the rest of the turn is held back, and
`recovery.ambiguity` decides where the value ends.
"""

from toolcall_proxy.parsing.arguments.gaps import Gap, read_gaps
from toolcall_proxy.parsing.arguments.literals import Malformed
from toolcall_proxy.parsing.context import CallContext, ValueEnd
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import NO_MARKERS, Hit
from toolcall_proxy.parsing.lexer.scanner import Reader, Sink, discard
from toolcall_proxy.parsing.recovery.ambiguity import OpenValue, choose_reading
from toolcall_proxy.parsing.recovery.value_checks import marker_detector

# One run of `choose_reading` covers the rest of the turn, except for calls with a garbled header, which need another
# run. Limiting the runs keeps parsing linear.
_MAX_CHOICES = 16


def read_raw_value(context: CallContext, form: CallForm, value: OpenValue, write: Sink) -> Reader[tuple[bool, bool]]:
    """Reads the value and its closer. Returns whether the closer was there, and whether the value holds a marker."""
    scan = context.scan
    if not (hit := (yield from scan.until(form.in_value, write))):
        raise Malformed
    first_marker = scan.position
    end = context.turn.value_ends.get(value.start) or (yield from _find_end(context, form, value, hit))
    scan.rewind(end.position)
    if end.kind in ("runs_to_end", "malformed"):
        # The text that the length limit cut off might have given a better reading, so the call then counts as cut.
        scan.ran_out = end.kind == "runs_to_end" or scan.truncated
        raise Malformed

    text, closed, holds_marker = scan.text_since(value.start), end.kind == "closed", end.position > first_marker
    if form.call.body != "tagged" and hit.lastgroup == "value" and (text.startswith(hit[0]) or text.endswith(hit[0])):
        raise Malformed  # The model doubled a marker. In a tagged body, `choose_reading` has allowed for that.
    misspelt = marker_detector(context.compiled.format).find_misspelt(text)
    if misspelt is not None and not closed:  # The closer was not missing, but misspelt.
        raise Malformed
    if misspelt is not None or holds_marker or not closed:
        # A missing closer may have belonged before the whitespace at the value's end.
        position = first_marker if holds_marker else value.start + len(text.rstrip())
        context.emitter.ambiguous(value.start, position if misspelt is None else min(position, value.start + misspelt))

    if holds_marker:  # Only the text before the first marker has been written so far.
        write(text[first_marker - value.start :])
        hit = yield from scan.until(form.in_value, discard)
    if closed and hit:
        scan.take(hit)
        context.damaged_bars = context.damaged_bars or hit["damaged"]
    return closed, holds_marker


def _find_end(context: CallContext, form: CallForm, value: OpenValue, marker: Hit) -> Reader[ValueEnd]:
    """Decides where the value ends. The scanner stands at the value's first marker, and is left there."""
    scan, turn, reread = context.scan, context.turn, context.scan.reread
    with scan.attempt() as attempt:
        gaps: list[Gap] = []
        if marker.lastgroup == "value" and (marker["key"] or value.key).strip() == value.key:
            scan.take(marker)
            gaps = yield from read_gaps(context, form)
        if len(gaps) == 1 and _is_ordinary(context, value, gaps[0]):
            end = ValueEnd(attempt.start, "closed")
        elif turn.choices[turn.is_lookahead] < _MAX_CHOICES:
            end = yield from _compare_readings(context, form, value)
        else:  # Past the limit, the first marker counts as the closer only if the call's closers follow it.
            end = ValueEnd(attempt.start, "closed" if any(gap.closers for gap in gaps) else "malformed")
    scan.reread = reread  # This lookahead has its own limit, so it does not use up the scanner's budget.
    return end


def _compare_readings(context: CallContext, form: CallForm, value: OpenValue) -> Reader[ValueEnd]:
    """Waits for the end of the turn, and then settles where this value and all later values end."""
    scan, turn = context.scan, context.turn
    turn.choices[turn.is_lookahead] += 1
    yield from scan.until(NO_MARKERS, discard)
    text = scan.text_since(value.start)
    scan.rewind(value.start)
    turn.value_ends.update((yield from choose_reading(context, form, value, text)))
    return turn.value_ends[value.start]


def _is_ordinary(context: CallContext, value: OpenValue, gap: Gap) -> bool:
    """Whether the gap after a closer is what a well-formed call would have, so that the closer is taken as real.

    Prose after the call is not ordinary, because it may be the rest of the value. A lookahead accepts it all the same.
    """
    used, shape = context.arguments.used, context.arguments.shape
    for level, key in gap.keys:
        is_expected = key is not None and key not in used and (shape.declares(key) or not shape.lists_keys)
        if value.level + level < 0 or (value.level + level == 0 and not is_expected):
            return False
    if gap.closers is None:
        return not gap.repairs
    return gap.followed_by != "prose" or context.turn.is_lookahead
