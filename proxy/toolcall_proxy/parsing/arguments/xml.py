"""Reads the two kinds of body that are made of tags.

A `tagged` body is a flat series of keys and values, as in `<parameter=city>Oslo</parameter>`. An `elements` body nests,
as in `<city>Oslo</city>`, and an element with children is an object or an array. In both kinds a value is plain text,
which gets its type from the tool's schema unless its opener states a type.
"""

from collections.abc import Container
from json.encoder import encode_basestring

from toolcall_proxy.parsing.arguments.coercion import Shape, UntypedValue, stated_type
from toolcall_proxy.parsing.arguments.literals import MAX_DEPTH, Malformed
from toolcall_proxy.parsing.arguments.raw_values import read_raw_value
from toolcall_proxy.parsing.context import CallContext
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import Hit, Next
from toolcall_proxy.parsing.lexer.scanner import Reader
from toolcall_proxy.parsing.recovery.ambiguity import OpenValue

_CDATA = Next(open=["<![CDATA["])


def read_tagged(context: CallContext, form: CallForm, name: str, opener: Hit) -> Reader[None]:
    """Reads a `tagged` body and the call's closer. `opener` is the first argument's opener, still unread."""
    context.start_call(name, body=context.scan.position)
    hit: Hit | None = opener
    while hit and hit.lastgroup in ("argument", "damaged_argument"):
        yield from _read_argument(context, form, hit)
        hit = yield from _after_value(context, form)
    yield from context.close_call(form)


def read_elements(context: CallContext, form: CallForm, name: str, opener: Hit) -> Reader[None]:
    """Reads an `elements` body and the call's closer. `opener` is the first element's opener, still unread."""
    scan = context.scan
    context.start_call(name, body=scan.position)
    arguments = context.arguments
    hit: Hit | None = opener
    while hit and not (yield from scan.peek(context.compiled.call_header)):  # The call may lack its closer.
        comma = ", " if arguments.used else ""
        key = arguments.key(hit["key"])
        opener_length = len(hit[0]) if hit.lastgroup == "argument" else 0
        span = context.emitter.begin_argument(key, scan.position + opener_length)
        arguments.write(f"{comma}{encode_basestring(key)}: ")
        yield from _read_element(context, form, hit, key, arguments.member(key), 1)
        span.end = scan.position
        hit = yield from _peek_child(context, form, arguments.shape, arguments.used)
    yield from context.close_call(form)


def _read_argument(context: CallContext, form: CallForm, opener: Hit) -> Reader[None]:
    scan, emitter, arguments = context.scan, context.emitter, context.arguments
    opened_at = scan.position
    scan.take(opener)
    context.damaged_bars = context.damaged_bars or opener["damaged"]
    comma = ", " if arguments.used else ""
    key = arguments.key(context.name_in(opener, "key"))
    if opener.lastgroup == "damaged_argument":
        emitter.repair("missing_key_opener")
    if opener.lastgroup == "damaged_argument" or form.stops_short(opener) or arguments.runs_into_value(key):
        emitter.ambiguous(opened_at, opened_at)
    span = emitter.begin_argument(key, scan.position)
    arguments.write(f"{comma}{encode_basestring(key)}: ")
    value = UntypedValue(arguments.write, stated_type(opener) or arguments.member(key).expected, padded=form.padded)
    if form.cdata and (yield from scan.accept(_CDATA)):
        yield from _read_cdata(context, form, value)
        context.close_value(value, owns_newline=True)
    else:
        open_value = OpenValue(opened_at, span.start, key="", level=0, may_be_string=value.may_be_string)
        closed, holds_markers = yield from read_raw_value(context, form, open_value, value.write)
        if not closed:
            emitter.repair("missing_value_closer")
        context.close_value(value, owns_newline=closed and not form.padded, holds_markers=holds_markers)
    span.end = scan.position


def _after_value(context: CallContext, form: CallForm) -> Reader[Hit | None]:
    """Returns the next argument's opener, even if it is damaged, or else the marker that ends the call."""
    scan, start = context.scan, context.scan.position
    hit = yield from scan.peek(form.after_value)
    if not hit and (yield from context.skip_value_closers(form)):
        context.emitter.repair("repeated_closer")
        context.emitter.ambiguous(start, start)  # The closer may end an empty value that lost its opener.
        hit = yield from scan.peek(form.after_value)
    if hit and hit.lastgroup != "next_call":
        return hit
    damaged = yield from scan.peek(form.damaged_argument)
    return damaged if damaged and context.arguments.expects(damaged["key"]) else hit


def _read_cdata(context: CallContext, form: CallForm, value: UntypedValue) -> Reader[None]:
    scan, start = context.scan, context.scan.position
    hit = yield from scan.until(form.in_cdata, value.write)
    if not hit:
        raise Malformed
    if (nested := scan.text_since(start).find("<![CDATA[")) >= 0:
        context.emitter.ambiguous(start, start + nested)
    scan.take(hit)


def _peek_child(context: CallContext, form: CallForm, parent: Shape, used: Container[str]) -> Reader[Hit | None]:
    """Returns the next element's opener, or a complete element whose declared, unused key stands only in its closer."""
    if opener := (yield from context.scan.peek(form.child)):
        return opener
    element = (yield from context.scan.peek(form.damaged_argument)) if parent.keys else None
    return element if element and parent.declares(element["key"]) and element["key"] not in used else None


def _read_children(context: CallContext, form: CallForm, shape: Shape, depth: int, *, array: bool) -> Reader[None]:
    used = set[str]()
    while hit := (yield from _peek_child(context, form, shape, used)):
        key = hit["key"].strip()
        if key in used and not array:
            context.emitter.repair("repeated_key")
        if label := (", " if used else "") + ("" if array else f"{encode_basestring(key)}: "):
            context.arguments.write(label)
        used.add(key)
        yield from _read_element(context, form, hit, key, shape.item() if array else shape.member(key), depth + 1)


def _read_element_without_opener(context: CallContext, element: Hit, shape: Shape) -> None:
    if f"{element['key']}>" in element["text"]:  # The opener is damaged, and not missing.
        raise Malformed
    context.emitter.repair("missing_key_opener")
    context.emitter.ambiguous(context.scan.position, context.scan.position)
    context.scan.take(element)
    value = UntypedValue(context.arguments.write, shape.expected)
    value.write(element["text"])
    context.close_value(value, owns_newline=True)


def _read_element(context: CallContext, form: CallForm, hit: Hit, key: str, shape: Shape, depth: int) -> Reader[None]:
    """Reads the element that `_peek_child` found, up to and including its closer."""
    scan, write, expected = context.scan, context.arguments.write, shape.expected
    if depth > MAX_DEPTH:
        raise Malformed
    if hit.lastgroup == "damaged_argument":
        _read_element_without_opener(context, hit, shape)
        return
    scan.take(hit)
    containers = expected.types & {"array", "object"}
    may_be_string = "string" in expected.types
    child = yield from scan.peek(form.child) if may_be_string else _peek_child(context, form, shape, ())
    if child or (containers and not may_be_string and (yield from scan.peek(form.value_close))):
        array = containers == {"array"} or (containers != {"object"} and (not child or child["key"] == "item"))
        write("[" if array else "{")
        yield from _read_children(context, form, shape, depth, array=array)
        write("]" if array else "}")
        closer = yield from scan.accept(form.value_close)
        if not closer or (closer["key"] or key).strip() != key.strip():
            raise Malformed
        return
    value, start = UntypedValue(write, expected), scan.position
    open_value = OpenValue(start, start, key=key.strip(), level=depth - 1, may_be_string=value.may_be_string)
    _, holds_markers = yield from read_raw_value(context, form, open_value, value.write)
    text = scan.text_since(start)
    # The value begins with what may be a repetition of its own opener.
    if text.lstrip().startswith(f"<{key}>") and text.count(f"</{key}>") < 2:
        context.emitter.ambiguous(start, start)
    context.close_value(value, owns_newline=True, holds_markers=holds_markers)
