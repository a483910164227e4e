"""What the mends share: the structure round a part of a call, and knowing when the model has written that part."""

import re
from collections.abc import Collection

from msgspec.structs import replace

from proxy.core.schemas import Schema
from proxy.formats.schema import ABSENT, Format, lead
from proxy.formats.writing import ANY_NAME, Frame, call_frame, turn_frame
from proxy.generation.intervention import MISSED, Until
from proxy.generation.state import TurnState
from proxy.generation.text import TurnText
from proxy.parsing.shapes import Shape
from proxy.parsing.spans import CallSpan, Path, ValueSpan

_SPACE = re.compile(r"\s*")


def schema_of(state: TurnState, name: str) -> Schema:
    return next((tool.parameters for tool in state.chat.offered_tools if tool.name == name), {})


def shape_at(shape: Shape, path: Path) -> Shape:
    for step in path:
        shape = shape.item() if isinstance(step, int) else shape.member(step)
    return shape


def is_partly_sent(state: TurnState, index: int) -> bool:
    """Whether the client already has the beginning of this call."""
    return state.delivery.partly_sent and index == state.delivery.calls_passed


def past_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def has_escapes(format: Format) -> bool:
    return format.call[0].body in ("json", "python")


def lost_first_opener(call: CallSpan, text: str) -> bool:
    """Whether what was read as a JSON body is followed by a value's closer, and so may be a value."""
    argument = call.format.argument
    if not (argument and call.arguments and call.format.call[0].named) or call.format.call[0].has_tags:
        return False
    return lead(argument.close[0]) in text


def own_frame(call: CallSpan, name: str) -> Frame:
    """What stands round the call's arguments, within its wrapper or section."""
    format = replace(call.format, wrapper=None, section=None)
    frame = turn_frame(format).around(call_frame(format, name))
    return Frame(call_frame(format, name).before, frame.after) if call.continues_list and format.call[0].list else frame


def closing_text(call: CallSpan, *, last: bool) -> str:
    """What follows the call's arguments. That of the `last` call also closes its wrapper or section."""
    format = call.format
    text = space_after_value(format) + own_frame(call, call.name).after
    return (text + "".join((format.group or ABSENT).close[:1]) if last else text).rstrip()


def space_after_value(format: Format) -> str:
    closer = format.argument.close[0] if format.call[0].has_tags and format.argument else ""
    return closer[len(closer.rstrip()) :]


def all_values(arguments: ValueSpan | None) -> list[ValueSpan]:
    values = [arguments] if arguments else []
    for value in values:
        values += value.members
    return values


def last_values(value: ValueSpan) -> list[ValueSpan]:
    """This value, its last member, that one's last member, and so on."""
    chain = [value]
    while chain[-1].members:
        chain.append(chain[-1].members[-1])
    return chain


def names_in(format: Format, names: Collection[str], text: str) -> list[str]:
    """The tools that the text names in the way of a call's header."""
    before, _, after = call_frame(format, ANY_NAME).before.partition(ANY_NAME)
    left = re.escape(before[-1:]) or r"\b"
    right = re.escape(after[:1] or {"python": "(", "bare_keys": "{"}.get(format.call[0].body, "")) or r"\b"
    return re.findall(f"{left}({'|'.join(map(re.escape, names))}){right}", text)


def until_value_ends(index: int, path: Path, start: int, *, confirmed: bool) -> Until:
    """A stray quote before a comma or a brace looks like a string's end. It is `confirmed` by what follows it."""

    def until(text: TurnText) -> int | None:
        call = text.spans.call(index)
        arguments = call and call.arguments
        value = arguments and arguments.find(path)
        ended = value.end if value and value.end and value.end >= start else None
        if call and arguments and ended and (not confirmed or call.end or last_values(arguments)[-1].start >= ended):
            return ended
        return MISSED if len(text.calls) > index else None

    return until


def still_whole(old: TurnText, new: TurnText, index: int, name: str) -> bool:
    """Whether the mended call is complete and of this tool, with no new doubt, and the turn has as many calls."""
    if len(new.calls) != len(old.calls):
        return False
    call = new.calls[index]
    return call.complete and call.name == name and call.doubtful <= old.calls[index].doubtful
