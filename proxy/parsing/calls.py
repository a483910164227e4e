"""What frames calls: sections, wrappers and openers. And what becomes of text that only looked like a call."""

from proxy.parsing.elements import read_elements
from proxy.parsing.literals import Malformed
from proxy.parsing.markers import Hit, Markers
from proxy.parsing.objects import read_bracketed
from proxy.parsing.reading import Reading
from proxy.parsing.scanner import Reader
from proxy.parsing.tagged import read_tagged

_NO_MARKERS = Markers()


def read_calls(reading: Reading, *, bare: bool = False) -> Reader[bool]:
    """Read the calls that begin here; True if they were complete, or cut by the length limit.

    Otherwise the scanner goes back to the end of the last complete call, and the caller reads on as text. No
    call may open in what was given back, so no text is read more than twice, and none is found inside a value.
    """
    scan, out, syntax = reading.scan, reading.out, reading.syntax
    with scan.recording() as reading.settled:
        scan.ran_out = False
        reading.bare, reading.broken = bare, []
        try:
            if syntax.format.group and (yield from scan.accept(syntax.group_open)):
                reading.bare = False
                yield from _read_section(reading) if syntax.format.section else _read_wrapper(reading)
            else:
                yield from _read_ungrouped(reading)
        except Malformed:
            meant = out.in_call or not reading.bare  # unmarked text was not surely meant as a call
            if meant:
                out.abort_call(cut=reading.cut)
            if not (meant and reading.cut):
                reading.barrier = scan.position - (0 if scan.ran_out else syntax.look_back)
                scan.rewind(reading.settled)
                return False
            out.skip_calls()
            yield from scan.until(_NO_MARKERS, lambda _: None)
    if reading.broken:
        out.write("".join(reading.broken))
    return True


def _read_call(reading: Reading, opener: Hit | None) -> Reader[None]:
    if not opener:
        raise Malformed
    form = reading.syntax.forms[str(opener.lastgroup)]
    name = reading.name_in(opener, "name") if form.call.named else None
    if name and form.call.body == "tagged":
        yield from read_tagged(reading, form, name)
    elif name and form.call.body == "elements":
        yield from read_elements(reading, form, name)
    else:
        yield from read_bracketed(reading, form, name)


def _read_ungrouped(reading: Reading) -> Reader[None]:
    syntax = reading.syntax
    opener = yield from reading.scan.accept(syntax.call_open)
    if opener:
        reading.bare = syntax.forms[str(opener.lastgroup)].call.bare or bool(syntax.format.group)
    yield from _read_call(reading, opener)
    if syntax.format.group:
        reading.out.repair("bare_call")
        yield from _close_group(reading)


def _read_wrapper(reading: Reading) -> Reader[None]:
    scan, syntax = reading.scan, reading.syntax
    yield from _read_call(reading, (yield from scan.accept(syntax.call_open)))
    while not (yield from _close_group(reading)) and (opener := (yield from scan.accept(syntax.call_open))):
        yield from _read_call(reading, opener)


def _close_group(reading: Reading) -> Reader[bool]:
    closed = yield from reading.scan.accept(reading.syntax.group_close)
    if closed:
        yield from reading.skip_repeats(reading.syntax.group_close)
    return bool(closed)


def _read_section(reading: Reading) -> Reader[None]:
    """Calls, with noise between them. A section with no call in it is text, unless it is empty."""
    scan, out = reading.scan, reading.out
    calls_before, noisy = out.calls, False
    while not (closed := (yield from scan.peek(reading.syntax.group_close))):
        start = scan.position
        is_call = yield from _try_call(reading)
        if is_call:
            continue
        start = max(start, reading.settled)
        goes_on = yield from _skip_noise(reading, start)
        if is_call is False:
            reading.broken.append(scan.text_since(start))
        elif goes_on:
            noisy |= bool(scan.text_since(start).strip())
        elif out.calls > calls_before:  # the section never closes, so what follows its calls is ordinary text
            scan.rewind(start)
        if not goes_on:
            break
    if out.calls == calls_before and (reading.broken or noisy or not closed):
        reading.broken.clear()
        scan.ran_out = False
        raise Malformed
    yield from _close_group(reading)
    out.skip_calls()
    if noisy:
        out.repair("dropped_noise")


def _try_call(reading: Reading) -> Reader[bool | None]:
    """True for a call, False for a malformed one, None if none begins here."""
    scan, out = reading.scan, reading.out
    scan.ran_out = False
    began = yield from scan.peek(reading.syntax.call_lead)
    try:
        yield from _read_call(reading, (yield from scan.accept(reading.syntax.call_open)))
    except Malformed:
        if reading.cut:
            raise
        if not began and not out.in_call:
            return None
        out.abort_call(cut=False)
        return False
    return True


def _skip_noise(reading: Reading, start: int) -> Reader[bool]:
    """Pass over text up to the next call or the section's closer. False means that the section has neither."""
    scan = reading.scan
    while hit := (yield from scan.until(reading.syntax.in_section, lambda _: None)):
        if hit.lastgroup != "call" or scan.position > start:
            return hit.lastgroup != "other"
        scan.take(hit)
    return False
