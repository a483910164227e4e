"""What frames calls: sections and wrappers. And what becomes of text that only looked like a call."""

from msgspec.structs import replace

from proxy.parsing.elements import read_elements
from proxy.parsing.headers import Header, read_header
from proxy.parsing.literals import Malformed
from proxy.parsing.markers import Markers
from proxy.parsing.mentions import name_after_marker
from proxy.parsing.objects import read_bracketed
from proxy.parsing.scanner import Reader
from proxy.parsing.state import CallContext, ParseState
from proxy.parsing.tagged import read_tagged

_NO_MARKERS = Markers()


def read_calls(turn: ParseState, *, bare: bool) -> Reader[bool]:
    """Read the calls that begin here; True if all were complete, or cut by the length limit.

    After a malformed one the scanner goes back to the end of the last complete call, and the caller reads on as
    text. No call may open in what was given back, so no text is read over and over, and none is found in a value.
    """
    scan, out, syntax = turn.scan, turn.out, turn.syntax
    context = CallContext.of(turn, bare=bare)
    malformed: list[str] = []  # malformed calls in a section that holds good ones too
    with scan.recording():
        scan.ran_out = False
        context.begin_header()
        try:
            if syntax.format.group and (opener := (yield from scan.accept(syntax.group_open))):
                context.bare = False
                yield from _read_section(context, malformed) if syntax.format.section else _read_wrapper(context)
                if opener.lastgroup == "sibling":
                    out.repair("sibling_section")
            else:
                yield from _read_ungrouped(context)
        except Malformed:
            meant = out.in_call or not context.bare  # unmarked text was not surely meant as a call
            if meant and scan.cut:
                out.abort_call(cut=True)
            elif meant and not malformed:
                yield from _report_malformed(context)
            if not (meant and scan.cut):
                turn.barrier = scan.position - (0 if scan.ran_out else syntax.look_back)
                scan.rewind(context.after_last_call)
                return False
            out.skip_calls()
            yield from scan.until(_NO_MARKERS, lambda _: None)
    if malformed:
        out.write("".join(malformed))
    return not malformed


def _report_malformed(context: CallContext) -> Reader[None]:
    """Abort the call in hand, unless it is only a marker that the prose mentions."""
    out = context.out
    name = "" if out.in_call else (yield from name_after_marker(context))
    if name:
        out.spans.set_name(name)
    if name is not None or context.after_last_call > context.opening:
        out.abort_call(cut=False)


def _read_call(context: CallContext, header: Header) -> Reader[None]:
    form, name, body, regular = header
    slip, kind = form.slip, body and body.lastgroup
    holds_json = form.tags and kind in ("bracket", "fence")
    context.out.spans.set_syntax(replace(form.call, body="json") if holds_json else form.call)
    if name and body and kind in ("argument", "keyless"):
        yield from (read_tagged if form.call.body == "tagged" else read_elements)(context, form, name, body)
    elif name and kind not in ("bracket", "fence") and (form.tags or (yield from context.scan.peek(form.after_value))):
        yield from context.empty_call(form, name)
    else:
        yield from read_bracketed(context, form, name, fenced=kind == "fence")
        slip = "json_body" if form.tags else slip
    if slip:
        context.out.repair(slip)
    if not regular:
        context.out.repair("irregular_header")


def _read_grouped(context: CallContext) -> Reader[None]:
    context.begin_header()
    yield from _read_call(context, (yield from read_header(context, context.syntax.call_open)))


def _read_ungrouped(context: CallContext) -> Reader[None]:
    scan, syntax = context.scan, context.syntax
    header = yield from read_header(context, syntax.ungrouped_call_open)
    context.bare = header.form.call.bare or bool(syntax.format.group)
    if header.form.slip == "bare_call":  # prose may begin the same way, so it is held until it is known to be whole
        start, lookahead = scan.position, context.lookahead()
        try:
            yield from _read_call(lookahead, header)
        except Malformed:
            if not (lookahead.out.in_call and scan.cut):
                raise
        scan.rewind(start)
    yield from _read_call(context, header)
    if syntax.format.group:
        context.out.repair("bare_call")
        yield from _close_group(context)


def _read_wrapper(context: CallContext) -> Reader[None]:
    yield from _read_grouped(context)
    while not (yield from _close_group(context)) and (yield from context.scan.peek(context.syntax.call_header)):
        yield from _read_grouped(context)


def _close_group(context: CallContext) -> Reader[bool]:
    closed = yield from context.scan.accept(context.syntax.group_close)
    if closed:
        yield from context.turn.skip_repeats(context.syntax.group_close)
    return bool(closed)


def _read_section(context: CallContext, malformed: list[str]) -> Reader[None]:
    """Calls, with noise between them. A section with no call in it is text, unless it is empty."""
    scan, out, syntax = context.scan, context.out, context.syntax
    calls_before, has_noise, goes_on = out.calls, False, True
    while goes_on and not (yield from scan.peek(syntax.group_close)):
        start, scan.ran_out = scan.position, False
        try:
            yield from _read_grouped(context)
            continue
        except Malformed:
            if scan.cut:
                raise
        if meant := out.in_call or (yield from _has_lead(context, start)):
            yield from _report_malformed(context)
        start = max(start, context.after_last_call)
        goes_on = yield from _skip_noise(context, start)
        skipped = scan.text_since(start)
        if not meant and goes_on and (meant := syntax.detector.finds_call(skipped)):  # it lost its opener
            out.abort_call(cut=False)
        if meant:
            malformed.append(skipped)
        elif goes_on:
            has_noise |= bool(skipped.strip())
        elif out.calls > calls_before:  # the section never closes, so what follows its calls is ordinary text
            scan.rewind(start)
    if out.calls == calls_before and (malformed or has_noise or not goes_on):
        scan.ran_out = False
        raise Malformed
    yield from _close_group(context)
    if has_noise:
        out.repair("dropped_noise")


def _has_lead(context: CallContext, start: int) -> Reader[bool]:
    """Whether the text at `start`, which turned out to be no call, began like one."""
    scan, end = context.scan, context.scan.position
    scan.rewind(start)
    lead = yield from scan.peek(context.syntax.call_lead)
    scan.rewind(end)
    return bool(lead)


def _skip_noise(context: CallContext, start: int) -> Reader[bool]:
    """Pass over text up to the next call or the section's closer. False means that the section has neither."""
    scan = context.scan
    while hit := (yield from scan.until(context.syntax.in_section, lambda _: None)):
        if hit.lastgroup != "call" or scan.position > start:
            return hit.lastgroup != "other"
        scan.take(hit)
    return False
