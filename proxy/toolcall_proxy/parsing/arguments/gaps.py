"""Reads the gap after an unescaped value: the markup that leads to the next such value, or to the end of the call.

A value's closer can be real only if a gap follows it. These readers send no events, and they leave the scanner
anywhere, so the caller must move it back.
"""

from typing import NamedTuple

from toolcall_proxy.parsing.arguments.literals import LINE_END, MAX_DEPTH
from toolcall_proxy.parsing.context import CallContext
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import Hit
from toolcall_proxy.parsing.lexer.scanner import Reader

_MAX_CLOSERS = 16


class Gap(NamedTuple):
    """Levels count the objects and arrays that the gap has opened so far, less those that it has closed."""

    end: int  # Where the next value begins, or where the call's closers end.
    keys: tuple[tuple[int, str | None], ...] = ()  # Each key with its level. An array's item has no key.
    level: int = 0
    repairs: int = 0
    opener: Hit | None = None  # The next value's opener, in a body of tags.
    closers: frozenset[str] | None = None  # The kinds of closer that end the call. None if another value follows.
    followed_by: str = ""  # After the call comes "prose", the "next" call or the "end" of the turn.


def read_gaps(context: CallContext, form: CallForm, *, after_header: bool = False) -> Reader[list[Gap]]:
    """The ways in which the text at the scanner's position can be read as a gap."""
    if form.call.body == "tagged":
        return (yield from _between_tags(context, form))
    if form.call.body == "elements":
        return [(yield from _between_elements(context, form))]
    gap = yield from _between_strings(context, form, after_header=after_header)
    return [gap] if gap else []


def read_call_end(context: CallContext, form: CallForm) -> Reader[Gap | None]:
    """The gap that ends the call. It takes in any closers that the model repeated."""
    scan = context.scan
    hit = yield from scan.peek(form.after_value)
    has_strays = not hit and (yield from context.skip_strays(form)) == {"other"}
    if has_strays:
        hit = yield from scan.peek(form.after_value)
    if not hit or hit.lastgroup == "argument" or (has_strays and hit.lastgroup == "end"):
        return None
    repairs = has_strays or (hit.lastgroup != "close" and form.expects_closer)
    closers = set[str]()
    for _ in range(_MAX_CLOSERS):
        if not (closer := (yield from scan.accept(form.any_closer))):
            break
        closers.add(str(closer.lastgroup))
    after = yield from scan.peek(form.after_call)
    followed_by = str(after.lastgroup) if after else "prose"
    return Gap(scan.position, repairs=repairs, closers=frozenset(closers), followed_by=followed_by)


def _unreadable(end: int) -> Gap:
    """A gap that is surely markup, though no repair can read it. If it is chosen, the call is malformed there."""
    return Gap(end, repairs=2)


def _between_tags(context: CallContext, form: CallForm) -> Reader[list[Gap]]:
    scan, start = context.scan, context.scan.position
    hit = yield from scan.peek(form.after_value)
    if hit and hit.lastgroup == "argument":
        return [to_tagged_value(context, hit, start + len(hit[0]))]
    gaps = []
    if not hit or hit.lastgroup == "next":
        if keyless := (yield from scan.peek(form.keyless)):
            gaps.append(to_tagged_value(context, keyless, start + len(keyless[0]))._replace(repairs=1))
        if not hit and (lead := (yield from scan.peek(form.argument_lead))):
            gaps.append(_unreadable(start + len(lead[0])))
    end = yield from read_call_end(context, form)
    return [*gaps, end] if end else gaps


def to_tagged_value(context: CallContext, opener: Hit, end: int) -> Gap:
    return Gap(end, ((0, context.name_in(opener, "key").strip()),), opener=opener)


def _between_elements(context: CallContext, form: CallForm) -> Reader[Gap]:
    """The call's own markers have the shape of elements too, so they are looked for first."""
    scan, level = context.scan, 0
    while level > -MAX_DEPTH and not (yield from scan.peek(form.after_value)):
        if not (yield from scan.accept(form.value_close)):
            break
        level -= 1
    keys: list[tuple[int, str | None]] = []
    while len(keys) <= MAX_DEPTH and not (yield from scan.peek(context.syntax.call_header)):
        if not (opener := (yield from scan.accept(form.child))):
            break
        keys.append((level + len(keys), opener["key"].strip()))
    if keys:
        return Gap(scan.position, tuple(keys), keys[-1][0])
    if (yield from scan.peek(context.syntax.call_header)):
        return Gap(scan.position, repairs=1, closers=frozenset(), followed_by="next")
    position = scan.position
    return (yield from read_call_end(context, form)) or _unreadable(position)


def _between_strings(context: CallContext, form: CallForm, *, after_header: bool) -> Reader[Gap | None]:
    """In bare-key notation a gap holds brackets, commas, keys and every value that is not a string."""
    scan, keys = context.scan, list[tuple[int, str | None]]()
    level, repairs, previous = -after_header, 0, "key" if after_header else "value"
    while True:
        start = scan.position
        if previous == "close":
            end = yield from read_call_end(context, form)
            scan.rewind(start)
            if not end and form.slip == "bare_call" and (yield from scan.peek(LINE_END)):
                end = Gap(start, closers=frozenset(), followed_by="prose")
            if end:
                return end._replace(keys=tuple(keys), repairs=repairs + end.repairs)
        piece = yield from scan.accept(form.punctuation)
        kind = str(piece.lastgroup) if piece else "unquoted"
        follows_a_value = previous in ("value", "close")
        if kind == "unquoted" and (follows_a_value or (after_header and level < 0)):
            return _unreadable(start) if previous == "close" else None
        repairs += follows_a_value and kind not in ("comma", "close")
        if piece and kind == "member":
            keys.append((level, piece["key"].strip()))
        elif kind not in ("comma", "close") and previous != "key":
            keys.append((level, None))
        if kind in ("quote", "unquoted"):
            return Gap(scan.position, tuple(keys), level, repairs + (kind == "unquoted"))
        level += (kind == "open") - (kind == "close")
        previous = "key" if kind == "member" else kind
