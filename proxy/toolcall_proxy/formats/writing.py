"""Writes calls in a format's own syntax, as its model would."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from toolcall_proxy.formats.definition import DEFAULT_OBJECT, Format, fill
from toolcall_proxy.schema.alternatives import type_name

ANY_NAME = "\ue000"  # A placeholder for a tool's name, which shows where the name stands in a frame.


class Frame(NamedTuple):
    """The fixed text before and after some inner text."""

    before: str = ""
    after: str = ""

    def around(self, inner: "Frame") -> "Frame":
        return Frame(self.before + inner.before, inner.after + self.after)

    def holding(self, text: str) -> str:
        return self.before + text + self.after


def write_calls(format: Format, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
    """Writes a turn's calls, each given as a name and its arguments."""
    written = (
        call_frame(format, name, index).holding(write_arguments(format, arguments))
        for index, (name, arguments) in enumerate(calls)
    )
    return turn_frame(format).holding(format.call[0].separator.join(written))


def turn_frame(format: Format) -> Frame:
    """The text around all the calls of a turn."""
    call = format.call[0]
    frame = _frame(format.section.open, format.section.close) if format.section else Frame()
    if call.list:
        before, _, after = call.list.partition("{calls}")
        frame = frame.around(_frame(call.open, call.close)).around(Frame(before, after))
    return frame


def call_frame(format: Format, name: str, index: int | str = 0) -> Frame:
    """The text around one call's arguments. If `index` is a string, it fills every hole that varies between calls."""
    call = format.call[0]
    holes = {"name": _escape(format, name), "index": index, "ordinal": index, "id": index}
    if isinstance(index, int):
        holes |= {"ordinal": index + 1, "id": f"{index:0{format.id_length}}"}
    frame = _frame(format.wrapper.open, format.wrapper.close, **holes) if format.wrapper else Frame()
    if not call.list:
        frame = frame.around(_frame(call.open, call.close, **holes))
    if call.body == "python":
        return frame.around(Frame(name))
    if call.named:
        return frame
    before, _, after = (call.object or DEFAULT_OBJECT).partition("{arguments}")
    holes["name"] = write_json(name)[1:-1]
    return frame.around(Frame(fill(before, **holes), fill(after, **holes)))


def withheld_closer(format: Format) -> str:
    """The call's closer if that also ends the turn, as in a channel format. Backends withhold such a token."""
    return format.call[0].close[0] if format.channels and not format.group and format.call[0].close else ""


def after_reasoning(format: Format) -> str:
    """The text between the reasoning's closer and the answer or the calls."""
    return format.message_start


def answer_header(format: Format) -> str:
    """The text that an answer must begin with. It is empty except in a channel format, since a wrapper is optional."""
    return format.content.open[0] if format.content and format.channels else ""


def argument_frame(format: Format, key: str, type: str) -> Frame:
    """The tags around one argument's value, which has the given JSON type."""
    assert format.argument
    stated = {"type": "number" if type == "integer" else type, "is_string": write_json(type == "string")}
    return _frame(format.argument.open, format.argument.close, key=_escape(format, key), **stated)


def write_arguments(format: Format, arguments: dict[str, Any]) -> str:
    match format.call[0].body:
        case "python":
            return f"({', '.join(f'{key}={write_value(format, value)}' for key, value in arguments.items())})"
        case "tagged" | "elements":
            return "".join(_write_argument(format, key, value) for key, value in arguments.items())
    return write_value(format, arguments)


def write_value(format: Format, value: Any) -> str:
    match format.call[0].body, value:
        case "python", _:
            return repr(value)
        case "tagged" | "elements", str():
            return value
        case "elements", list():
            return "".join(_write_argument(format, "item", item) for item in value)
        case "elements", dict():
            return write_arguments(format, value)
        case "bare_keys", str() if format.strings:
            return format.strings.quote + value + format.strings.quote
        case "bare_keys", list():
            return f"[{','.join(write_value(format, item) for item in value)}]"
        case "bare_keys", dict():
            return "{" + ",".join(f"{key}:{write_value(format, item)}" for key, item in value.items()) + "}"
    return write_json(value)


def write_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_argument(format: Format, key: str, value: object) -> str:
    assert format.argument
    frame, text = argument_frame(format, key, type_name(value)), write_value(format, value)
    # If the format's newlines around a value are optional, the parser would strip the value's own first or last
    # newline, so they are written in that case.
    if format.argument.padded and not frame.before.endswith("\n") and text != text.strip("\n"):
        text = f"\n{text}\n"
    return frame.holding(text)


def _frame(openers: Sequence[str], closers: Sequence[str], **holes: object) -> Frame:
    return Frame(fill(openers[0], **holes), fill(closers[0], **holes) if closers else "")


def _escape(format: Format, name: str) -> str:
    return name.replace("&", "&amp;").replace('"', "&quot;") if format.escaped_names else name
