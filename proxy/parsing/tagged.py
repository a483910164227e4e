"""Reads a body of key/value tags. Values are not escaped, so only what follows a marker shows whether it is real."""

import contextlib
from json.encoder import encode_basestring

from proxy.core.schemas import LOOSE_TYPES, TYPES
from proxy.parsing.forms import CallForm
from proxy.parsing.literals import AT_END, PYTHON, Literals, Malformed
from proxy.parsing.markers import Hit, Next, key_span
from proxy.parsing.scanner import Reader, Scanner, Sink
from proxy.parsing.state import CallContext
from proxy.parsing.values import ANY_JSON, STRING, Value

_CDATA = Next(open=["<![CDATA["])
_STATED = dict.fromkeys(("false", *TYPES, *LOOSE_TYPES), ANY_JSON) | dict.fromkeys(("true", "string", "str"), STRING)


def read_tagged(context: CallContext, form: CallForm, name: str, opener: Hit) -> Reader[None]:
    """`opener` is the first argument's opener, still unread."""
    scan, spans = context.scan, context.out.spans
    context.start_call(name)
    spans.begin_arguments(scan.position)
    spans.begin_members()
    hit: Hit | None = opener
    while hit and hit.lastgroup in ("argument", "keyless"):
        yield from _read_argument(context, form, hit)
        hit = yield from _after_value(context, form)
    spans.end_value(scan.position)
    yield from context.close_call(form)


def _read_argument(context: CallContext, form: CallForm, opener: Hit) -> Reader[None]:
    scan, out, arguments = context.scan, context.out, context.arguments
    start = scan.position
    scan.take(opener)
    comma = ", " if arguments.used else ""
    key = arguments.key(context.name_in(opener, "key"))
    if out.spans.recording:
        out.spans.begin_member(key, start, key_span(opener, start))
        out.spans.begin_value(scan.position)
    if opener.lastgroup == "keyless":
        out.repair("missing_key_opener")
    if opener.lastgroup == "keyless" or _stops_short(opener, form) or arguments.resembles(key):
        out.repair("doubtful_value")
    arguments.write(f"{comma}{encode_basestring(key)}: ")
    expected = _STATED.get(opener["is_string"] or opener["type"]) or arguments.member(key).expected
    value = Value(arguments.write, expected, padded=form.padded)
    if form.cdata and (yield from scan.accept(_CDATA)):
        yield from _read_cdata(context, form, value)
    elif (yield from _read_value(context, form, value, opener)):
        value.close(owns_newline=not form.padded)
    else:
        out.repair("missing_value_closer")
        out.repair("doubtful_value")
        value.close(owns_newline=False)
    out.spans.end_value(scan.position)


def _after_value(context: CallContext, form: CallForm) -> Reader[Hit | None]:
    """The next argument's opener, even a damaged one, or the marker that ends the call."""
    hit = yield from context.scan.peek(form.after_value)
    if hit and hit.lastgroup != "next":
        return hit
    keyless = yield from context.scan.peek(form.keyless)
    return keyless if keyless and context.arguments.expects(keyless["key"]) else hit


def _stops_short(opener: Hit, form: CallForm) -> bool:
    return bool(form.short_opener) and opener[0].rstrip().endswith(form.short_opener)


def _read_cdata(context: CallContext, form: CallForm, value: Value) -> Reader[None]:
    scan, start = context.scan, context.scan.position
    hit = yield from scan.until(form.in_cdata, value.write)
    if not hit:
        raise Malformed
    if "<![CDATA[" in scan.text_since(start):
        context.out.repair("doubtful_value")
    scan.take(hit)
    value.close(owns_newline=True)


def _read_value(context: CallContext, form: CallForm, value: Value, opener: Hit) -> Reader[bool]:
    """Reads to the value's end. False means that its closer is missing."""
    scan = context.scan
    one_line = "\n" not in opener[0]
    first, sound_opener = scan.position, not opener["damaged"]
    write = _locating(context, value.write) if context.out.spans.recording and not value.streams else value.write
    while hit := (yield from scan.until(form.in_value, write)):
        start = scan.position
        scan.take(hit)
        if sound_opener and hit["damaged"]:  # Such a marker is text if the sound closer is still to come.
            if (yield from _closer_follows(context, form)):
                context.doubt(text := scan.text_since(start))
                write(text)
                continue
            sound_opener = False
            scan.rewind(start + len(hit[0]))
        if hit.lastgroup == "value":
            if (yield from _closes_value(context, form, value)):
                context.doubt(scan.text_since(first)[: start - first])
                context.damaged_bars = context.damaged_bars or opener["damaged"] or hit["damaged"]
                return True
        elif hit.lastgroup == "argument":
            if context.arguments.expects(context.name_in(hit, "key").strip()):
                one_line = form.one_line or (one_line and "\n" not in scan.text_since(first))
                if value.at_line_start or (one_line and not _stops_short(hit, form)):
                    scan.rewind(start)
                    return False
        elif hit.lastgroup != "marker" and (yield from _closes_call(context, form, value, hit)):
            scan.rewind(start)
            return False
        context.doubt(text := scan.text_since(start))
        write(text)
    raise Malformed


def _locating(context: CallContext, write: Sink) -> Sink:
    """A value may be an object or an array. Its members are located by reading its text a second time, as a literal."""
    scan = Scanner(context.scan.position)
    literals = Literals(scan, PYTHON, len, len, spans=context.out.spans.within(scan))

    def read() -> Reader[None]:
        with contextlib.suppress(Malformed), scan.recording():
            yield from literals.value()

    def write_both(text: str) -> None:
        scan.feed(text)
        write(text)

    scan.start(read())
    return write_both


def _closes_value(context: CallContext, form: CallForm, value: Value) -> Reader[bool]:
    scan, start = context.scan, context.scan.position
    hit = yield from _after_value(context, form)
    if hit:
        return hit.lastgroup != "keyless" or value.at_line_start or not form.closer_begins_line
    # Of several closers the last is the real one, unless the first stands on its own line or no string can hold it.
    if (form.padded and value.at_line_start) or not value.may_be_string:
        while (yield from scan.accept(form.value_close)):
            if (yield from _after_value(context, form)):
                context.out.repair("repeated_closer")
                context.out.repair("doubtful_value")  # It may end an empty value that lost its opener.
                return True
        if scan.position > start:
            return False
    strays = yield from context.skip_strays(form)
    closed = strays == {"other"} and (hit := (yield from scan.peek(form.after_value))) and hit.lastgroup != "end"
    scan.rewind(start)
    return bool(closed)


def _closer_follows(context: CallContext, form: CallForm) -> Reader[bool]:
    """Moves to the next opener or value closer, and tells whether it is the closer."""
    later = yield from context.scan.until(form.closer_or_opener, lambda _: None)
    return bool(later and later.lastgroup == "value")


def _closes_call(context: CallContext, form: CallForm, value: Value, hit: Hit) -> Reader[bool]:
    """Whether a closer of the call, met inside a value, is real."""
    scan, syntax = context.scan, context.syntax
    if value.at_line_start:
        return not (yield from _closer_follows(context, form))
    last = hit.lastgroup == "group" or not syntax.format.group or (yield from scan.accept(syntax.group_close))
    return bool(last and (yield from scan.peek(AT_END)) and not scan.truncated)
