"""Reads the calls that begin at one marker, with their section or wrappers, and gives back what is not a call."""

from toolcall_proxy.parsing.arguments.literals import Malformed
from toolcall_proxy.parsing.context import CallContext, ParseState
from toolcall_proxy.parsing.lexer.compiled_format import CallLead
from toolcall_proxy.parsing.lexer.patterns import NO_MARKERS, Markers
from toolcall_proxy.parsing.lexer.scanner import Reader, discard
from toolcall_proxy.parsing.recovery.openers import name_after_marker, recover_in_prose, recover_in_tags, repair_header
from toolcall_proxy.parsing.recovery.value_checks import marker_detector
from toolcall_proxy.parsing.single_call import Header, is_well_formed, read_call, read_header


def read_calls(turn: ParseState, lead: CallLead) -> Reader[bool]:
    """Reads the calls that begin here. Returns True if all were complete, or were cut by the length limit.

    After a malformed call the scanner goes back to the end of the last complete call, and the caller reads on as text.
    No call may open in the text that was given back. That keeps parsing linear, and prevents a call from being found
    inside a value.
    """
    if not turn.emitter.calls:
        turn.emitter.calls_start = turn.scan.position
    return _read_calls(turn, lead)


def _read_calls(turn: ParseState, lead: CallLead) -> Reader[bool]:
    """Error recovery calls this too, for calls that stand inside other markup."""
    scan, emitter, compiled = turn.scan, turn.emitter, turn.compiled
    context = CallContext.of(turn, bare=lead is not CallLead.OPENER)
    with scan.recording():
        scan.ran_out = False
        try:
            if lead is CallLead.SUSPECTED:
                return not turn.after_malformed and (yield from recover_in_prose(context, _read_calls))
            if compiled.format.group and (opener := (yield from scan.accept(compiled.group_open))):
                context.bare, context.damaged_bars = False, opener["damaged"]
                yield from _read_section(context) if compiled.format.section else _read_wrapper(context)
                if opener.lastgroup == "sibling":
                    emitter.repair("sibling_section")
            else:
                yield from _read_ungrouped(context)
        except Malformed:
            was_a_call = emitter.in_call or not context.bare  # Text with no marker may never have been a call.
            if not (was_a_call and scan.cut):
                if was_a_call:
                    yield from _report_malformed(context)
                look_back = 0 if scan.ran_out else compiled.look_back
                turn.no_calls_before = max(turn.no_calls_before, scan.position - look_back)
                turn.after_malformed |= was_a_call
                scan.rewind(context.after_last_call)
                return False
            emitter.abort_call(cut=True)
            emitter.skip_calls()
            yield from scan.until(NO_MARKERS, discard)
    if context.damaged_bars:
        emitter.repair("damaged_bars")
    turn.after_malformed = False
    return True


def _read_grouped(context: CallContext) -> Reader[None]:
    context.begin_header()
    if header := (yield from _read_header(context, context.compiled.call_open)):
        yield from read_call(context, header)


def _read_ungrouped(context: CallContext) -> Reader[None]:
    """Reads a call that no section or wrapper has opened, whether or not the format has those."""
    scan, compiled = context.scan, context.compiled
    if not (header := (yield from _read_header(context, compiled.ungrouped_call_open))):
        yield from context.close_group()
        return
    context.bare = header.form.call.bare or bool(compiled.format.group)
    if header.form.repair == "bare_call":  # Prose may begin the same way, so the call is checked before it is sent.
        lookahead = context.lookahead()
        with scan.attempt(keep_ran_out=True):
            try:
                yield from read_call(lookahead, header)
            except Malformed:
                if not (lookahead.emitter.in_call and scan.cut):
                    raise
    elif header.form.is_bare_json:
        yield from _refuse_json_in_prose(context, header)
    yield from read_call(context, header)
    if compiled.format.group:
        context.emitter.repair("bare_call")
        yield from context.close_group()


def _refuse_json_in_prose(context: CallContext, header: Header) -> Reader[None]:
    """Raises Malformed if prose follows the calls on their line, because they are then an example."""
    scan = context.scan
    with scan.attempt():
        try:
            yield from read_call(context.lookahead(), header)
        except Malformed:  # The caller reads the text again, to keep the complete calls and to report the broken one.
            return
        if not (yield from scan.peek(header.form.after_bare_json)):
            context.turn.no_calls_before = scan.position
            raise Malformed


def _read_wrapper(context: CallContext) -> Reader[None]:
    """Reads the call in a wrapper, and any further calls that the model wrote before the wrapper's closer."""
    yield from _read_grouped(context)
    while not (yield from context.close_group()) and (yield from context.scan.peek(context.compiled.call_header)):
        yield from _read_grouped(context)


def _read_section(context: CallContext) -> Reader[None]:
    """Reads a section's calls, and drops the noise between them. A section with no call is text, unless it is empty."""
    scan, emitter, compiled = context.scan, context.emitter, context.compiled
    calls_before, has_noise, section_continues = emitter.complete_calls, False, True
    while section_continues and not (yield from scan.peek(compiled.group_close)):
        start, scan.ran_out = scan.position, False
        try:
            yield from _read_grouped(context)
            if has_noise:
                emitter.repair("dropped_noise")
            has_noise = False
            continue
        except Malformed:
            if scan.cut or emitter.in_call:
                raise
            if (yield from _began_like_a_call(context, start)):
                context.certainly_a_call = context.begins_line
                raise
        start = max(start, context.after_last_call)
        section_continues = yield from _skip_noise(context, start)
        skipped = scan.text_since(start)
        if section_continues and marker_detector(compiled.format).finds_call(skipped):  # The call lost its opener.
            context.certainly_a_call = True
            raise Malformed
        if section_continues:
            has_noise |= bool(skipped.strip())
        elif emitter.complete_calls > calls_before:  # The section never closes, so the rest is ordinary text.
            scan.rewind(start)
    if emitter.complete_calls == calls_before and (has_noise or not section_continues):
        scan.ran_out = False
        raise Malformed
    yield from context.close_group()
    if has_noise:
        emitter.repair("dropped_noise")


def _began_like_a_call(context: CallContext, start: int) -> Reader[bool]:
    """Whether the text at `start`, which could not be read as a call, began like a call."""
    with context.scan.attempt(at=start, keep_ran_out=True):
        return bool((yield from context.scan.peek(context.compiled.call_beginning)))


def _skip_noise(context: CallContext, start: int) -> Reader[bool]:
    """Skips text up to the next call or the section's closer. Returns False if the section has neither."""
    scan = context.scan
    while hit := (yield from scan.until(context.compiled.in_section, discard)):
        if hit.lastgroup != "call" or scan.position > start:
            return hit.lastgroup != "other"
        scan.take(hit)
    return False


def _read_header(context: CallContext, openers: Markers) -> Reader[Header | None]:
    """Reads the next call's header, strictly at first, and then with error recovery.

    Returns None if error recovery has already read the complete call, because it had a garbled or foreign opener.
    """
    scan, compiled, start = context.scan, context.compiled, context.scan.position
    header = yield from read_header(context, openers)
    if not is_well_formed(context, header):
        header = (yield from repair_header(context, start)) or header
    if not (header and header.body):
        with scan.attempt(at=start) as attempt:
            in_tags = not context.bare or (not compiled.format.channels and (yield from scan.peek(compiled.call_tag)))
            if in_tags and (yield from recover_in_tags(context, _read_calls)):
                attempt.commit()
                return None
    if not header:
        raise Malformed
    return header


def _report_malformed(context: CallContext) -> Reader[None]:
    """Aborts the current call, unless the text is only prose that mentions a marker."""
    emitter, call = context.emitter, context.emitter.call
    call.fault = context.scan.position
    was_a_call = emitter.in_call or context.certainly_a_call or context.after_last_call > context.opening
    if not emitter.in_call:
        name = yield from name_after_marker(context)
        was_a_call |= name is not None or bool(call.name and context.begins_line)
        call.name = call.name or name or ""
    if was_a_call:
        emitter.abort_call(cut=False)
