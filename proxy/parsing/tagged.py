"""Reads a body of key/value tags."""

from json.encoder import encode_basestring

from proxy.parsing.forms import CallForm
from proxy.parsing.literals import Malformed
from proxy.parsing.markers import Hit, Next
from proxy.parsing.raw_values import read_raw_value
from proxy.parsing.readings import OpenValue
from proxy.parsing.scanner import Reader
from proxy.parsing.state import CallContext
from proxy.parsing.values import Value, stated_type

_CDATA = Next(open=["<![CDATA["])


def read_tagged(context: CallContext, form: CallForm, name: str, opener: Hit) -> Reader[None]:
    """`opener` is the first argument's opener, still unread."""
    context.start_call(name, body=context.scan.position)
    hit: Hit | None = opener
    while hit and hit.lastgroup in ("argument", "keyless"):
        yield from _read_argument(context, form, hit)
        hit = yield from _after_value(context, form)
    yield from context.close_call(form)


def _read_argument(context: CallContext, form: CallForm, opener: Hit) -> Reader[None]:
    scan, out, arguments = context.scan, context.out, context.arguments
    opened_at = scan.position
    scan.take(opener)
    context.damaged_bars = context.damaged_bars or opener["damaged"]
    comma = ", " if arguments.used else ""
    key = arguments.key(context.name_in(opener, "key"))
    if opener.lastgroup == "keyless":
        out.repair("missing_key_opener")
    if opener.lastgroup == "keyless" or form.stops_short(opener) or arguments.runs_into_value(key):
        out.ambiguous(opened_at, opened_at)
    span = out.begin_argument(key, scan.position)
    arguments.write(f"{comma}{encode_basestring(key)}: ")
    value = Value(arguments.write, stated_type(opener) or arguments.member(key).expected, padded=form.padded)
    if form.cdata and (yield from scan.accept(_CDATA)):
        yield from _read_cdata(context, form, value)
        context.close_value(value, owns_newline=True)
    else:
        open_value = OpenValue(opened_at, span.start, "", 0, value.may_be_string)
        closed, holds_markers = yield from read_raw_value(context, form, open_value, value.write)
        if not closed:
            out.repair("missing_value_closer")
        context.close_value(value, owns_newline=closed and not form.padded, holds_markers=holds_markers)
    span.end = scan.position


def _after_value(context: CallContext, form: CallForm) -> Reader[Hit | None]:
    """The next argument's opener, even a damaged one, or the marker that ends the call."""
    scan, start = context.scan, context.scan.position
    hit = yield from scan.peek(form.after_value)
    if not hit and (yield from context.skip_value_closers(form)):
        context.out.repair("repeated_closer")
        context.out.ambiguous(start, start)  # The closer may end an empty value that lost its opener.
        hit = yield from scan.peek(form.after_value)
    if hit and hit.lastgroup != "next":
        return hit
    keyless = yield from scan.peek(form.keyless)
    return keyless if keyless and context.arguments.expects(keyless["key"]) else hit


def _read_cdata(context: CallContext, form: CallForm, value: Value) -> Reader[None]:
    scan, start = context.scan, context.scan.position
    hit = yield from scan.until(form.in_cdata, value.write)
    if not hit:
        raise Malformed
    if (nested := scan.text_since(start).find("<![CDATA[")) >= 0:
        context.out.ambiguous(start, start + nested)
    scan.take(hit)
