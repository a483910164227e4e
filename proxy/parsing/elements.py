"""Reads a body of nested elements. One with children is an object or an array, and the schema types the leaves."""

from json.encoder import encode_basestring

from proxy.parsing.forms import CallForm
from proxy.parsing.literals import MAX_DEPTH, Malformed
from proxy.parsing.markers import Hit, key_span
from proxy.parsing.scanner import Reader
from proxy.parsing.shapes import Shape
from proxy.parsing.state import CallContext
from proxy.parsing.values import Value


def read_elements(context: CallContext, form: CallForm, name: str, opener: Hit) -> Reader[None]:
    """`opener` is the first element's opener, still unread."""
    scan, spans = context.scan, context.out.spans
    context.start_call(name)
    spans.begin_arguments(scan.position)
    spans.begin_members()
    arguments = context.arguments
    hit: Hit | None = opener
    while hit and not (yield from scan.peek(context.syntax.call_header)):  # The call may lack its closer.
        comma = ", " if arguments.used else ""
        key = arguments.key(hit["key"])
        spans.begin_member(key, scan.position, key_span(hit, scan.position))
        scan.take(hit)
        arguments.write(f"{comma}{encode_basestring(key)}: ")
        yield from _read_element(context, form, key, arguments.member(key), 1)
        hit = yield from scan.peek(form.child)
    spans.end_value(scan.position)
    yield from context.close_call(form)


def _read_children(context: CallContext, form: CallForm, shape: Shape, depth: int, *, array: bool) -> Reader[None]:
    scan, spans, used = context.scan, context.out.spans, set[str]()
    spans.begin_members()
    while hit := (yield from scan.peek(form.child)):
        key = hit["key"].strip()
        spans.begin_member(None if array else key, scan.position, key_span(hit, scan.position))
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
    context.out.spans.begin_value(scan.position)
    containers = expected.types & {"array", "object"}
    child = yield from scan.peek(form.child)
    if child or (containers and "string" not in expected.types and (yield from scan.peek(form.value_close))):
        array = containers == {"array"} or (containers != {"object"} and (not child or child["key"] == "item"))
        write("[" if array else "{")
        yield from _read_children(context, form, shape, depth, array=array)
        write("]" if array else "}")
        closer = yield from scan.accept(form.value_close)
    else:
        value, start = Value(write, expected), scan.position
        while (closer := (yield from scan.until(form.in_leaf, value.write))) and not _closes(closer, key):
            context.doubt(closer[0])
            value.write(scan.take(closer))
        if closer:
            context.doubt(text := scan.text_since(start))
            scan.take(closer)
            if text.lstrip().startswith(f"<{key}>") and f"</{key}>" not in text:  # This is half of a doubled opener.
                context.out.repair("doubtful_value")
            value.close(owns_newline=True)
    if not closer or not _closes(closer, key):
        raise Malformed
    context.out.spans.end_value(scan.position)


def _closes(closer: Hit, key: str) -> bool:
    return closer.lastgroup == "value" and (closer["key"] or key).strip() == key.strip()
