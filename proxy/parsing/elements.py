"""Reads a body of nested elements. One with children is an object or an array, and the schema types the leaves."""

from json.encoder import encode_basestring

from proxy.parsing.forms import CallForm
from proxy.parsing.literals import MAX_DEPTH, Malformed
from proxy.parsing.markers import Hit
from proxy.parsing.raw_values import read_raw_value
from proxy.parsing.readings import OpenValue
from proxy.parsing.scanner import Reader
from proxy.parsing.shapes import Shape
from proxy.parsing.state import CallContext
from proxy.parsing.values import Value


def read_elements(context: CallContext, form: CallForm, name: str, opener: Hit) -> Reader[None]:
    """`opener` is the first element's opener, still unread."""
    scan = context.scan
    context.start_call(name, body=scan.position)
    arguments = context.arguments
    hit: Hit | None = opener
    while hit and not (yield from scan.peek(context.syntax.call_header)):  # The call may lack its closer.
        comma = ", " if arguments.used else ""
        key = arguments.key(hit["key"])
        scan.take(hit)
        span = context.out.begin_argument(key, scan.position)
        arguments.write(f"{comma}{encode_basestring(key)}: ")
        yield from _read_element(context, form, key, arguments.member(key), 1)
        span.end = scan.position
        hit = yield from scan.peek(form.child)
    yield from context.close_call(form)


def _read_children(context: CallContext, form: CallForm, shape: Shape, depth: int, *, array: bool) -> Reader[None]:
    scan, used = context.scan, set[str]()
    while hit := (yield from scan.peek(form.child)):
        key = hit["key"].strip()
        scan.take(hit)
        if key in used and not array:
            context.out.repair("repeated_key")
        if label := (", " if used else "") + ("" if array else f"{encode_basestring(key)}: "):
            context.arguments.write(label)
        used.add(key)
        yield from _read_element(context, form, key, shape.item() if array else shape.member(key), depth + 1)


def _read_element(context: CallContext, form: CallForm, key: str, shape: Shape, depth: int) -> Reader[None]:
    scan, write, expected = context.scan, context.arguments.write, shape.expected
    if depth > MAX_DEPTH:
        raise Malformed
    containers = expected.types & {"array", "object"}
    child = yield from scan.peek(form.child)
    if child or (containers and "string" not in expected.types and (yield from scan.peek(form.value_close))):
        array = containers == {"array"} or (containers != {"object"} and (not child or child["key"] == "item"))
        write("[" if array else "{")
        yield from _read_children(context, form, shape, depth, array=array)
        write("]" if array else "}")
        closer = yield from scan.accept(form.value_close)
        if not closer or (closer["key"] or key).strip() != key.strip():
            raise Malformed
        return
    value, start = Value(write, expected), scan.position
    open_value = OpenValue(start, start, key.strip(), depth - 1, value.may_be_string)
    _, holds_markers = yield from read_raw_value(context, form, open_value, value.write)
    text = scan.text_since(start)
    if text.lstrip().startswith(f"<{key}>") and text.count(f"</{key}>") < 2:  # This is half of a doubled opener.
        context.out.ambiguous(start, start)
    context.close_value(value, owns_newline=True, holds_markers=holds_markers)
