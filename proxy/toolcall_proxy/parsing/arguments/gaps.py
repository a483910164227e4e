"""Reads the gap after an unescaped value: the markup that leads to the next such value, or to the end of the call.

In `<parameter=a>1</parameter><parameter=b>2</parameter></function>`, the gap after the first value's closer is
`<parameter=b>`, and the gap after the second is `</function>`. A closer can be real only if a gap follows it.

These readers emit no events. They leave the scanner at no particular position, so the caller must move it back.
"""

from typing import Literal, NamedTuple

from toolcall_proxy.parsing.arguments.literals import LINE_END, MAX_DEPTH
from toolcall_proxy.parsing.context import CallContext
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import Hit
from toolcall_proxy.parsing.lexer.scanner import Reader

_MAX_CLOSERS = 16


class Gap(NamedTuple):
    """One way to read the markup after a value.

    A level is a depth of nesting relative to that value: the objects and arrays that the gap has opened so far, less
    those that it has closed.
    """

    end: int  # Where the next value begins, or where the call's closers end.
    keys: tuple[tuple[int, str | None], ...] = ()  # The level and text of each key. An array's item has the key None.
    level: int = 0  # The level of the next value.
    repairs: int = 0  # How many repairs it takes to read the gap in this way.
    opener: Hit | None = None  # The next value's opener, in a tagged body.
    closers: frozenset[str] | None = None  # The kinds of closer that end the call, or None if another value follows.
    followed_by: Literal["prose", "next_call", "end_of_turn"] | None = None  # What comes after the call's end.

    @property
    def ends_call(self) -> bool:
        return self.closers is not None


def read_gaps(context: CallContext, form: CallForm, *, after_header: bool = False) -> Reader[list[Gap]]:
    """Returns each way in which the text at the scanner's position can be read as a gap.

    With `after_header`, the gap is the markup between a call's header and its first unescaped value.
    """
    if form.call.body == "tagged":
        return (yield from _between_tags(context, form))
    if form.call.body == "elements":
        return [(yield from _between_elements(context, form))]
    gap = yield from _between_strings(context, form, after_header=after_header)
    return [gap] if gap else []


def read_call_end(context: CallContext, form: CallForm) -> Reader[Gap | None]:
    """Reads the gap that ends the call, if that comes next. The gap includes repeated closers and empty wrappers."""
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
        if closer := (yield from scan.accept(form.any_closer)):
            closers.add(str(closer.lastgroup))
        elif closers and (hit := (yield from scan.peek(context.compiled.remains))) and hit.lastgroup == "empty_wrapper":
            scan.take(hit)
        else:
            break
    after = yield from scan.peek(form.after_call)
    gap = Gap(scan.position, repairs=repairs, closers=frozenset(closers), followed_by="prose")
    return gap._replace(followed_by="end_of_turn" if after.lastgroup == "end" else "next_call") if after else gap


def gap_to_tagged_value(context: CallContext, opener: Hit, end: int) -> Gap:
    """The gap that consists of just one argument's opener."""
    return Gap(end, ((0, context.name_in(opener, "key").strip()),), opener=opener)


def _unreadable(end: int) -> Gap:
    """A gap that is certainly markup, although no repair can read it. If it is chosen, the call is malformed there."""
    return Gap(end, repairs=2)


def _between_tags(context: CallContext, form: CallForm) -> Reader[list[Gap]]:
    """In a tagged body a gap is the next argument's opener, which may be damaged, or the end of the call."""
    scan, start = context.scan, context.scan.position
    hit = yield from scan.peek(form.after_value)
    if hit and hit.lastgroup == "argument":
        return [gap_to_tagged_value(context, hit, start + len(hit[0]))]
    gaps = []
    if not hit or hit.lastgroup == "next_call":
        if damaged := (yield from scan.peek(form.damaged_argument)):
            gaps.append(gap_to_tagged_value(context, damaged, start + len(damaged[0]))._replace(repairs=1))
        if not hit and (lead := (yield from scan.peek(form.argument_lead))):
            gaps.append(_unreadable(start + len(lead[0])))
    end = yield from read_call_end(context, form)
    return [*gaps, end] if end else gaps


def _between_elements(context: CallContext, form: CallForm) -> Reader[Gap]:
    """In a body of elements a gap is any closing tags, and then opening tags or the end of the call.

    The call's own markers have the same shape as an element's tags, so they are looked for first.
    """
    scan, level = context.scan, 0
    while level > -MAX_DEPTH and not (yield from scan.peek(form.after_value)):
        if not (yield from scan.accept(form.value_close)):
            break
        level -= 1
    keys: list[tuple[int, str | None]] = []
    while len(keys) <= MAX_DEPTH and not (yield from scan.peek(context.compiled.call_header)):
        if not (opener := (yield from scan.accept(form.child))):
            break
        keys.append((level + len(keys), opener["key"].strip()))
    if keys:
        return Gap(scan.position, tuple(keys), keys[-1][0])
    if (yield from scan.peek(context.compiled.call_header)):
        return Gap(scan.position, repairs=1, closers=frozenset(), followed_by="next_call")
    position = scan.position
    return (yield from read_call_end(context, form)) or _unreadable(position)


def _between_strings(context: CallContext, form: CallForm, *, after_header: bool) -> Reader[Gap | None]:
    """In bare-key notation a gap holds brackets, commas, keys and every value that is not a string."""
    scan, keys = context.scan, list[tuple[int, str | None]]()
    level = -1 if after_header else 0  # After a header, the bracket around the arguments is still to come.
    previous = "member" if after_header else "value"  # The kind of the previous token in `form.punctuation`.
    repairs = 0
    while True:
        start = scan.position
        # Any closing bracket may be the last bracket of the call.
        if previous == "close":
            with scan.attempt():
                end = yield from read_call_end(context, form)
            if not end and form.repair == "bare_call" and (yield from scan.peek(LINE_END)):
                end = Gap(start, closers=frozenset(), followed_by="prose")
            if end:
                return end._replace(keys=tuple(keys), repairs=repairs + end.repairs)
        piece = yield from scan.accept(form.punctuation)
        # Text that is not punctuation may be a string that lost its opening quote.
        kind = str(piece.lastgroup) if piece else "unquoted"
        follows_a_value = previous in ("value", "close")
        if kind == "unquoted" and (follows_a_value or (after_header and level < 0)):
            return _unreadable(start) if previous == "close" else None
        if follows_a_value and kind not in ("comma", "close"):  # A comma is missing.
            repairs += 1
        if piece and kind == "member":
            keys.append((level, piece["key"].strip()))
        elif kind not in ("comma", "close") and previous != "member":
            keys.append((level, None))
        # The next string begins here, which ends the gap.
        if kind in ("quote", "unquoted"):
            return Gap(scan.position, tuple(keys), level, repairs + (kind == "unquoted"))
        level += (kind == "open") - (kind == "close")
        previous = kind
