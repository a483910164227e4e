"""Reads the calls that begin at one marker, with their section or wrappers, and gives back what is not a call."""

from toolcall_proxy.parsing.arguments.body import read_call
from toolcall_proxy.parsing.arguments.literals import Malformed
from toolcall_proxy.parsing.context import CallContext, ParseState
from toolcall_proxy.parsing.lexer.patterns import NO_MARKERS, Markers
from toolcall_proxy.parsing.lexer.scanner import Reader
from toolcall_proxy.parsing.recovery.headers import Header, name_after_marker, read_header
from toolcall_proxy.parsing.recovery.other_formats import recover_in_prose, recover_in_tags


def read_calls(turn: ParseState, kind: str) -> Reader[bool]:
    """Reads the calls that begin at a marker of this kind. True if all were complete, or cut by the length limit.

    After a malformed call the scanner goes back to the end of the last complete one, and the caller reads on as text.
    No call may open in the text that was given back. That keeps parsing linear, and finds no call inside a value.
    """
    scan, out, syntax = turn.scan, turn.out, turn.syntax
    context = CallContext.of(turn, bare=kind != "call")
    with scan.recording():
        scan.ran_out = False
        try:
            if kind == "guess":
                return not turn.after_malformed and (yield from recover_in_prose(context, read_calls))
            if syntax.format.group and (opener := (yield from scan.accept(syntax.group_open))):
                context.bare, context.damaged_bars = False, opener["damaged"]
                yield from _read_section(context) if syntax.format.section else _read_wrapper(context)
                if opener.lastgroup == "sibling":
                    out.repair("sibling_section")
            else:
                yield from _read_ungrouped(context)
        except Malformed:
            meant = out.in_call or not context.bare  # Text with no marker may never have been a call.
            if not (meant and scan.cut):
                if meant:
                    yield from _report_malformed(context)
                turn.barrier = scan.position - (0 if scan.ran_out else syntax.look_back)
                turn.after_malformed |= meant
                scan.rewind(context.after_last_call)
                return False
            out.abort_call(cut=True)
            out.skip_calls()
            yield from scan.until(NO_MARKERS, len)
    if context.damaged_bars:
        out.repair("damaged_bars")
    turn.after_malformed = False
    return True


def _report_malformed(context: CallContext) -> Reader[None]:
    """Aborts the current call, unless it is only a marker that the prose mentions."""
    out, call = context.out, context.out.call
    call.fault = context.scan.position
    meant = out.in_call or context.surely_meant or context.after_last_call > context.opening
    if not out.in_call:
        name = yield from name_after_marker(context)
        meant |= name is not None or bool(call.name and context.begins_line)
        call.name = call.name or name or ""
    if meant:
        out.abort_call(cut=False)


def _read_header(context: CallContext, openers: Markers) -> Reader[Header | None]:
    """The next call's header, or None if the call had another opener and has already been read."""
    scan, syntax, start = context.scan, context.syntax, context.scan.position
    header = yield from read_header(context, openers)
    if not (header and header.body):
        end, ran_out = scan.position, scan.ran_out
        scan.rewind(start)
        in_tags = not context.bare or (not syntax.format.channels and (yield from scan.peek(syntax.call_tag)))
        if in_tags and (yield from recover_in_tags(context, read_calls)):
            return None
        scan.rewind(end)
        scan.ran_out = ran_out
    if not header:
        raise Malformed
    return header


def _read_grouped(context: CallContext) -> Reader[None]:
    context.begin_header()
    if header := (yield from _read_header(context, context.syntax.call_open)):
        yield from read_call(context, header)


def _read_ungrouped(context: CallContext) -> Reader[None]:
    scan, syntax = context.scan, context.syntax
    if not (header := (yield from _read_header(context, syntax.ungrouped_call_open))):
        yield from context.close_group()
        return
    context.bare = header.form.call.bare or bool(syntax.format.group)
    if header.form.slip == "bare_call":  # Prose may begin the same way, so the call is checked before it is sent.
        start, lookahead = scan.position, context.lookahead()
        try:
            yield from read_call(lookahead, header)
        except Malformed:
            if not (lookahead.out.in_call and scan.cut):
                raise
        scan.rewind(start)
    yield from read_call(context, header)
    if syntax.format.group:
        context.out.repair("bare_call")
        yield from context.close_group()


def _read_wrapper(context: CallContext) -> Reader[None]:
    yield from _read_grouped(context)
    while not (yield from context.close_group()) and (yield from context.scan.peek(context.syntax.call_header)):
        yield from _read_grouped(context)


def _read_section(context: CallContext) -> Reader[None]:
    """Reads calls, and drops the noise between them. A section with no call in it is text, unless it is empty."""
    scan, out, syntax = context.scan, context.out, context.syntax
    calls_before, has_noise, goes_on = out.calls, False, True
    while goes_on and not (yield from scan.peek(syntax.group_close)):
        start, scan.ran_out = scan.position, False
        try:
            yield from _read_grouped(context)
            if has_noise:
                out.repair("dropped_noise")
            has_noise = False
            continue
        except Malformed:
            if scan.cut or out.in_call:
                raise
            if (yield from _has_lead(context, start)):
                context.surely_meant = context.begins_line
                raise
        start = max(start, context.after_last_call)
        goes_on = yield from _skip_noise(context, start)
        skipped = scan.text_since(start)
        if goes_on and syntax.detector.finds_call(skipped):  # The call lost its opener.
            context.surely_meant = True
            raise Malformed
        if goes_on:
            has_noise |= bool(skipped.strip())
        elif out.calls > calls_before:  # The section never closes, so the rest is ordinary text.
            scan.rewind(start)
    if out.calls == calls_before and (has_noise or not goes_on):
        scan.ran_out = False
        raise Malformed
    yield from context.close_group()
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
    """Skips text up to the next call or the section's closer. False means that the section has neither."""
    scan = context.scan
    while hit := (yield from scan.until(context.syntax.in_section, lambda _: None)):
        if hit.lastgroup != "call" or scan.position > start:
            return hit.lastgroup != "other"
        scan.take(hit)
    return False
