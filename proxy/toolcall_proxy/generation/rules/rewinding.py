"""Finds the place in an unreadable call from which the model writes again.

Shown its own broken text, a model copies it. So the prompt goes back to the start of the broken value, whose key
stays, and the proxy adds only the punctuation that leads up to that place.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from toolcall_proxy.formats.definition import Format, fill, lead
from toolcall_proxy.formats.writing import ANY_NAME, call_frame, turn_frame, write_value
from toolcall_proxy.generation.actions import TurnState
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.parsing.arguments.coercion import Shape, Shapes
from toolcall_proxy.parsing.emitter import ArgumentSpan, ParsedCall

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w$@.-]+")
_PUNCTUATION = re.compile(r"[\s,;)\]}]*")
_NEXT_KEY = re.compile(r"""\s*,\s*["']?(\w*)""")
_EMPTY = re.compile(r"""\s*(?:""|''|\[\]|\{\})""")
_QUOTES = ('"', "'", "<")  # The first character of any notation's quote.
_ENCODED_SPACE = r"(?:\s|\\[nrt])*"
_PLAIN = r'[^"\\\x00-\x1f]*'  # A string with no escape in it.
_ENCODED_MEMBER = re.compile(
    rf'{_ENCODED_SPACE}[{{,]{_ENCODED_SPACE}\\"(?P<key>{_PLAIN})\\"{_ENCODED_SPACE}:'
    rf'(?:{_ENCODED_SPACE}\\"(?P<value>{_PLAIN})\\")?'
)


class RewindPoint(NamedTuple):
    name: str  # The call's tool. It is empty only if the turn ended before the name.
    keep: int
    add: str = ""
    key: str | None = None  # The argument that broke, if it was one.
    may_be_empty: bool = False  # That argument may come back empty, since it is not known to have held anything.
    needs_arguments: bool = False  # No argument could be read, but there was at least one.


def rewind_point(state: TurnState, output: TurnOutput, index: int) -> RewindPoint | None:
    """None if the call names no tool, since the model would then be free to call any."""
    call, raw = output.calls[index].parsed, output.raw[: output.open_length]
    schemas = {tool.name: tool.parameters for tool in state.chat.offered_tools}
    own_text = raw[call.start : _end_of_call(call, raw)]
    if not (name := call.name or _named_in(call.format, schemas, own_text)):
        return _after_lone_opener(state.format, call, raw)
    shape, syntax = Shapes(schemas)[name], call.format.call[0]
    body = own_text.partition(name)[2] if call.body is None else own_text[call.body - call.start :]
    names_a_key = any(map(shape.declares, _WORD.findall(body)))
    has_keys = names_a_key or bool(shape.required)

    if call.body is None or _lost_first_opener(call, own_text):
        add = header_of(state.format, call, name, index) + _bracket(state.format, has_keys=has_keys)
        return RewindPoint(name, skip_space(raw, call.start), add, needs_arguments=names_a_key)
    if not call.arguments:
        start = skip_space(raw, call.body)
        is_encoded = syntax.body == "json" and raw.startswith('"', start)
        copied = _copied_members(raw[start + 1 :], shape.keys, state.prompt.text) if is_encoded else ""
        return RewindPoint(name, start, copied or _bracket(call.format, has_keys=has_keys), needs_arguments=names_a_key)
    if not (broken := _broken_argument(call, raw, shape)):
        return RewindPoint(name, call.arguments[-1].end or 0)

    keep, add, first = broken.start, "", skip_space(raw, broken.start)
    if syntax.has_tags:
        keep += bool(call.format.argument and call.format.argument.padded and raw.startswith("\n", keep))
    elif shape.member(broken.key).expected.types == {"string"} and not raw.startswith(_QUOTES, first):
        quotes = write_value(call.format, "")  # A string that began without its quote would do so again.
        add = " " * (syntax.body == "json") + quotes[: len(quotes) // 2]
    return RewindPoint(name, keep, add, broken.key, may_be_empty=bool(_EMPTY.match(raw, broken.start)))


def header_of(format: Format, call: ParsedCall, name: str, index: int) -> str:
    """What the format writes from the call's start to its arguments."""
    format = replace(format, wrapper=None, section=None)
    header = call_frame(format, name, index).before
    shares_opener = call.continues_list and format.call[0].list
    return (header if shares_opener else turn_frame(format).before + header).lstrip()


def skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _end_of_call(call: ParsedCall, raw: str) -> int:
    """Where the broken call's closer or the next call's opener stands, or else the end of the text."""
    syntax, after = call.format.call[0], max(call.fault, skip_space(raw, call.start) + 1)
    markers = (*(fill(marker).strip() for marker in syntax.close), *map(lead, syntax.open))
    return min((at for marker in markers if marker and (at := raw.find(marker, after)) >= 0), default=len(raw))


def _named_in(format: Format, names: Collection[str], text: str) -> str:
    """The first tool that the text names in the way of a call's header."""
    before, _, after = call_frame(format, ANY_NAME).before.partition(ANY_NAME)
    left, right = re.escape(before[-1:]) or r"\b", re.escape(after[:1] or _bracket(format, has_keys=False)) or r"\b"
    found = re.search(f"{left}({'|'.join(map(re.escape, names))}){right}", text)
    return found[1] if found else ""


def _after_lone_opener(format: Format, call: ParsedCall, raw: str) -> RewindPoint | None:
    """The turn ends before the call has a name. In a channel format that header may not have been a call's."""
    if format.channels or _end_of_call(call, raw) < len(raw):
        return None
    header, written = header_of(format, call, ANY_NAME, 0).partition(ANY_NAME)[0], raw[call.start :].lstrip()
    if format.group and any(fill(closer).strip().startswith(written) for closer in format.group.close if written):
        return None  # This may as well be the beginning of the section's closer.
    return RewindPoint("", len(raw), header.removeprefix(written) if header.startswith(written) else "")


def _lost_first_opener(call: ParsedCall, text: str) -> bool:
    """Whether what was read as a JSON body is followed by a value's closer, and so may be a value."""
    syntax, argument = call.format.call[0], call.format.argument
    return bool(argument and syntax.named and not syntax.has_tags and lead(argument.close[0]) in text)


def _bracket(format: Format, *, has_keys: bool) -> str:
    """The beginning of the arguments. Without the first key's quote, a model tends to encode them as a string again."""
    return {"json": '{"' if has_keys else "{", "python": "(", "bare_keys": "{"}.get(format.call[0].body, "")


def _broken_argument(call: ParsedCall, raw: str, shape: Shape) -> ArgumentSpan | None:
    """None if the fault lies after the last value, in the punctuation or in the next key."""
    last = call.arguments[-1]
    if broken_json := next((argument for argument in call.arguments if argument.broken_json), None):
        return broken_json
    if call.format.call[0].has_tags:
        return last if last.end is None else None
    # After a stray quote, the rest of a string reads as further keys or as a syntax error.
    declared = [argument for argument in call.arguments if not shape.lists_keys or shape.declares(argument.key)]
    if declared and declared[-1] is not last and raw.startswith(_QUOTES, skip_space(raw, declared[-1].start)):
        return declared[-1]
    if last.end is None:
        return last
    rest = raw[last.end : _end_of_call(call, raw)]
    word = _NEXT_KEY.match(rest)
    begins_key = word and any(key.startswith(word[1]) for key in shape.keys)
    return None if begins_key or (rest and _PUNCTUATION.fullmatch(rest)) else last


def _copied_members(encoded: str, keys: Collection[str], prompt: str) -> str:
    """The first members of arguments that were encoded as a string, if their values stand in the prompt.

    Such a value, a path for one, is seldom wrong. The others are wrong so often here that it pays to write them again.
    """
    copied: dict[str, str] = {}
    member = _ENCODED_MEMBER.match(encoded)
    while member and member["value"] and member["value"] in prompt:
        following = _ENCODED_MEMBER.match(encoded, member.end())  # Without one, the value may end at a stray quote.
        if not following or following["key"] not in keys or following["key"] in (*copied, member["key"]):
            break
        copied[member["key"]], member = member["value"], following
    if not (copied and member):
        return ""
    return "{" + "".join(f'"{key}": "{value}", ' for key, value in copied.items()) + f'"{member["key"]}":'
