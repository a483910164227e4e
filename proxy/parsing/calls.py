"""What frames calls: sections and wrappers. And what becomes of text that only looked like a call."""

from msgspec.structs import replace

from proxy.parsing.elements import read_elements
from proxy.parsing.headers import Header, read_header
from proxy.parsing.literals import Malformed
from proxy.parsing.markers import Markers
from proxy.parsing.mentions import name_after_marker
from proxy.parsing.objects import read_bracketed
from proxy.parsing.reading import ParseState, Reading
from proxy.parsing.scanner import Reader
from proxy.parsing.tagged import read_tagged

_NO_MARKERS = Markers()


def read_calls(turn: ParseState, *, bare: bool) -> Reader[bool]:
    """Read the calls that begin here; True if all were complete, or cut by the length limit.

    After a malformed one the scanner goes back to the end of the last complete call, and the caller reads on as
    text. No call may open in what was given back, so no text is read over and over, and none is found in a value.
    """
    scan, out, syntax = turn.scan, turn.out, turn.syntax
    reading = Reading.of(turn, bare=bare)
    broken: list[str] = []  # malformed calls in a section that holds good ones too
    with scan.recording():
        scan.ran_out = False
        reading.begin_header()
        try:
            if syntax.format.group and (opener := (yield from scan.accept(syntax.group_open))):
                reading.bare = False
                yield from _read_section(reading, broken) if syntax.format.section else _read_wrapper(reading)
                if opener.lastgroup == "sibling":
                    out.repair("sibling_section")
            else:
                yield from _read_ungrouped(reading)
        except Malformed:
            meant = out.in_call or not reading.bare  # unmarked text was not surely meant as a call
            if meant and scan.cut:
                out.abort_call(cut=True)
            elif meant and not broken:
                yield from _report_malformed(reading)
            if not (meant and scan.cut):
                turn.barrier = scan.position - (0 if scan.ran_out else syntax.look_back)
                scan.rewind(reading.settled)
                return False
            out.skip_calls()
            yield from scan.until(_NO_MARKERS, lambda _: None)
    if broken:
        out.write("".join(broken))
    return not broken


def _report_malformed(reading: Reading) -> Reader[None]:
    """Abort the call in hand, unless it is only a marker that the prose mentions."""
    out = reading.out
    name = "" if out.in_call else (yield from name_after_marker(reading))
    if name:
        out.spans.set_name(name)
    if name is not None or reading.settled > reading.opening:
        out.abort_call(cut=False)


def _read_call(reading: Reading, header: Header) -> Reader[None]:
    form, name, body, regular = header
    slip, kind = form.slip, body and body.lastgroup
    holds_json = form.tags and kind in ("bracket", "fence")
    reading.out.spans.set_syntax(replace(form.call, body="json") if holds_json else form.call)
    if name and body and kind in ("argument", "keyless"):
        yield from (read_tagged if form.call.body == "tagged" else read_elements)(reading, form, name, body)
    elif name and kind not in ("bracket", "fence") and (form.tags or (yield from reading.scan.peek(form.after_value))):
        yield from reading.empty_call(form, name)
    else:
        yield from read_bracketed(reading, form, name, fenced=kind == "fence")
        slip = "json_body" if form.tags else slip
    if slip:
        reading.out.repair(slip)
    if not regular:
        reading.out.repair("irregular_header")


def _read_grouped(reading: Reading) -> Reader[None]:
    reading.begin_header()
    yield from _read_call(reading, (yield from read_header(reading, reading.syntax.call_open)))


def _read_ungrouped(reading: Reading) -> Reader[None]:
    scan, syntax = reading.scan, reading.syntax
    header = yield from read_header(reading, syntax.ungrouped_call_open)
    reading.bare = header.form.call.bare or bool(syntax.format.group)
    if header.form.slip == "bare_call":  # prose may begin the same way, so it is held until it is known to be whole
        start, rehearsal = scan.position, reading.rehearsal()
        try:
            yield from _read_call(rehearsal, header)
        except Malformed:
            if not (rehearsal.out.in_call and scan.cut):
                raise
        scan.rewind(start)
    yield from _read_call(reading, header)
    if syntax.format.group:
        reading.out.repair("bare_call")
        yield from _close_group(reading)


def _read_wrapper(reading: Reading) -> Reader[None]:
    yield from _read_grouped(reading)
    while not (yield from _close_group(reading)) and (yield from reading.scan.peek(reading.syntax.call_header)):
        yield from _read_grouped(reading)


def _close_group(reading: Reading) -> Reader[bool]:
    closed = yield from reading.scan.accept(reading.syntax.group_close)
    if closed:
        yield from reading.turn.skip_repeats(reading.syntax.group_close)
    return bool(closed)


def _read_section(reading: Reading, broken: list[str]) -> Reader[None]:
    """Calls, with noise between them. A section with no call in it is text, unless it is empty."""
    scan, out, syntax = reading.scan, reading.out, reading.syntax
    calls_before, noisy, goes_on = out.calls, False, True
    while goes_on and not (yield from scan.peek(syntax.group_close)):
        start, scan.ran_out = scan.position, False
        try:
            yield from _read_grouped(reading)
            continue
        except Malformed:
            if scan.cut:
                raise
        if meant := out.in_call or (yield from _has_lead(reading, start)):
            yield from _report_malformed(reading)
        start = max(start, reading.settled)
        goes_on = yield from _skip_noise(reading, start)
        skipped = scan.text_since(start)
        if not meant and goes_on and (meant := syntax.traces.of_a_call_in(skipped)):  # it lost its opener
            out.abort_call(cut=False)
        if meant:
            broken.append(skipped)
        elif goes_on:
            noisy |= bool(skipped.strip())
        elif out.calls > calls_before:  # the section never closes, so what follows its calls is ordinary text
            scan.rewind(start)
    if out.calls == calls_before and (broken or noisy or not goes_on):
        scan.ran_out = False
        raise Malformed
    yield from _close_group(reading)
    if noisy:
        out.repair("dropped_noise")


def _has_lead(reading: Reading, start: int) -> Reader[bool]:
    """Whether the text at `start`, which turned out to be no call, began like one."""
    scan, end = reading.scan, reading.scan.position
    scan.rewind(start)
    lead = yield from scan.peek(reading.syntax.call_lead)
    scan.rewind(end)
    return bool(lead)


def _skip_noise(reading: Reading, start: int) -> Reader[bool]:
    """Pass over text up to the next call or the section's closer. False means that the section has neither."""
    scan = reading.scan
    while hit := (yield from scan.until(reading.syntax.in_section, lambda _: None)):
        if hit.lastgroup != "call" or scan.position > start:
            return hit.lastgroup != "other"
        scan.take(hit)
    return False
