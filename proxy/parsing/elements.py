"""Bodies of nested elements: one with children is an object or an array, and the schema types the leaves."""

from json.encoder import encode_basestring

from proxy.parsing.forms import Form
from proxy.parsing.literals import MAX_DEPTH, Malformed
from proxy.parsing.markers import Hit, key_span
from proxy.parsing.reading import Reading
from proxy.parsing.scanner import Reader
from proxy.parsing.shapes import Shape
from proxy.parsing.values import Value


def read_elements(reading: Reading, form: Form, name: str, opener: Hit) -> Reader[None]:
    """`opener` is the first element's, and still unread."""
    scan, spans = reading.scan, reading.out.spans
    reading.start_call(name)
    spans.begin_arguments(scan.position)
    spans.begin_members()
    arguments = reading.arguments
    hit: Hit | None = opener
    while hit and not (yield from scan.peek(reading.syntax.call_header)):  # else this call lacks its closer
        comma = ", " if arguments.used else ""
        key = arguments.key(hit["key"])
        spans.begin_member(key, scan.position, key_span(hit, scan.position))
        scan.take(hit)
        arguments.write(f"{comma}{encode_basestring(key)}: ")
        yield from _read_element(reading, form, key, arguments.member(key), 1)
        hit = yield from scan.peek(form.child)
    spans.end_value(scan.position)
    yield from reading.close_call(form)


def _read_children(reading: Reading, form: Form, shape: Shape, depth: int, *, array: bool) -> Reader[None]:
    scan, spans, used = reading.scan, reading.out.spans, set[str]()
    spans.begin_members()
    while hit := (yield from scan.peek(form.child)):
        key = hit["key"].strip()
        spans.begin_member(None if array else key, scan.position, key_span(hit, scan.position))
        scan.take(hit)
        if key in used and not array:
            reading.out.repair("repeated_key")
        if label := (", " if used else "") + ("" if array else f"{encode_basestring(key)}: "):
            reading.arguments.write(label)
        used.add(key)
        yield from _read_element(reading, form, key, shape.item() if array else shape.member(key), depth + 1)


def _read_element(reading: Reading, form: Form, key: str, shape: Shape, depth: int) -> Reader[None]:
    scan, write, expected = reading.scan, reading.arguments.write, shape.expected
    if depth > MAX_DEPTH:
        raise Malformed
    reading.out.spans.begin_value(scan.position)
    containers = expected.types & {"array", "object"}
    child = yield from scan.peek(form.child)
    if child or (containers and "string" not in expected.types and (yield from scan.peek(form.value_close))):
        array = containers == {"array"} or (containers != {"object"} and (not child or child["key"] == "item"))
        write("[" if array else "{")
        yield from _read_children(reading, form, shape, depth, array=array)
        write("]" if array else "}")
        closer = yield from scan.accept(form.value_close)
    else:
        value, start = Value(write, expected), scan.position
        while (closer := (yield from scan.until(form.in_leaf, value.write))) and not _closes(closer, key):
            reading.doubt(closer[0])
            value.write(scan.take(closer))
        if closer:
            reading.doubt(text := scan.text_since(start))
            scan.take(closer)
            if text.lstrip().startswith(f"<{key}>") and f"</{key}>" not in text:  # half of a doubled opener
                reading.out.repair("doubtful_value")
            value.close(owns_newline=True)
    if not closer or not _closes(closer, key):
        raise Malformed
    reading.out.spans.end_value(scan.position)


def _closes(closer: Hit, key: str) -> bool:
    return closer.lastgroup == "value" and (closer["key"] or key).strip() == key.strip()
