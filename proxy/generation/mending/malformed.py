"""Calls that cannot be read: a value that broke, arguments that are not an object, a damaged header, an early stop."""

import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from msgspec import structs

from proxy.constraints.parts import opening_quote
from proxy.core.events import Cause
from proxy.core.schemas import required_of
from proxy.formats.schema import fill
from proxy.formats.writing import ANY_NAME, write_value
from proxy.generation.intervention import MISSED, Intervention
from proxy.generation.mending.encoded import copied_beginning
from proxy.generation.mending.parts import (
    all_values,
    closing_text,
    has_escapes,
    is_partly_sent,
    last_values,
    lost_first_opener,
    names_in,
    own_frame,
    past_space,
    schema_of,
    shape_at,
    until_value_ends,
)
from proxy.generation.state import MAX_TRIES, TurnState
from proxy.generation.text import TurnText
from proxy.parsing.shapes import Shapes
from proxy.parsing.spans import CallSpan, Path, ValueSpan

_MAX_TRIALS = 16  # places at which the old text may go on after a broken value; each costs a parse
# A part that a stream has sent must be written again to the letter, which a model does only if it is short.
_MAX_SENT_CHARACTERS = 500
_QUOTES = ('"', "'", ">")  # the last character of any notation's quote
_GOES_ON = r"(?= *(?:[,;}\])<\[`\n]|\Z))"  # what may follow a closing bracket
_PUNCTUATION = re.compile(r"[\s,;)\]}]*")


def rewrite_malformed(state: TurnState, index: int) -> Intervention | None:
    if state.tries("malformed_call", index) >= MAX_TRIES:
        return None
    text = state.text
    closer, end = text.extent(index)
    call = text.spans.ended[index]
    offered = [tool.name for tool in state.chat.offered_tools]
    name = call.name or next(iter(names_in(call.format, offered, text.raw[call.start : closer])), "")
    foreign = not call.arguments and call.format.call[0] not in state.format.call
    if foreign or lost_first_opener(call, text.raw[call.start : closer]):
        call = replace(call, arguments=None, format=structs.replace(state.format, call=state.format.call[:1]))
    if not name:
        return _write_on(state, index, call) if _is_lone_opener(text, index, closer) else None
    step = _Rewrite(state, index, replace(call, name=name), closer, end, "malformed_call").intervention()
    step = _after_failed_try(state, index, step)
    return None if is_partly_sent(state, index) and closer - step.keep > _MAX_SENT_CHARACTERS else step


def rewrite_looping_value(state: TurnState) -> Intervention | None:
    """For the open call of a text that is still growing."""
    text = state.text
    call = text.spans.call(index := len(text.calls))
    if not (call and call.arguments and call.arguments.members and call.arguments.end is None):
        return None
    return _Rewrite(state, index, call, text.length, text.length, "value_loop").intervention()


def _after_failed_try(state: TurnState, index: int, step: Intervention) -> Intervention:
    """A try that broke further on is itself rewound only to its faulty part, so that the arguments before it stay."""
    failed = state.transcript[-1]
    if (failed.step.cause, failed.step.fault) != (step.cause, index) or not step.close:
        return step
    text = state.text.finished_version(state.text.raw[: step.keep] + failed.written)
    if len(text.calls) != index + 1 or text.calls[index].complete:
        return step
    call = text.spans.ended[index]
    again = _Rewrite(replace(state, text=text), index, call, *text.extent(index), "malformed_call").intervention()
    further = again.keep >= step.keep + len(step.add)
    return replace(step, add=text.raw[step.keep : again.keep] + again.add) if further else step


def _is_lone_opener(text: TurnText, index: int, closer: int) -> bool:
    after_a_break = index and not text.calls[index - 1].complete
    return closer == text.open_length and index + 1 == len(text.calls) and not after_a_break


def _write_on(state: TurnState, index: int, call: CallSpan) -> Intervention | None:
    """The turn ends before the call has a name. In a channel format that header may not have been a call's."""
    if call.format.channels:
        return None
    keep = state.text.open_length
    lead, written = own_frame(call, ANY_NAME).before.partition(ANY_NAME)[0], state.text.raw[call.start : keep].lstrip()
    add = lead.removeprefix(written) if lead.startswith(written) else ""

    def until(text: TurnText) -> int | None:
        return text.spans.ended[index].end or MISSED if len(text.calls) > index else None

    def accepts(text: TurnText) -> bool:
        return len(text.calls) == index + 1 and text.calls[index].complete and not text.calls[index].doubtful

    return Intervention(cause="malformed_call", fault=index, keep=keep, add=add, until=until, accepts=accepts)


class _Rewrite:
    """Finds the faulty part of one call. `closer` and `end` are where the call's closer begins and ends."""

    def __init__(self, state: TurnState, index: int, call: CallSpan, closer: int, end: int, cause: Cause) -> None:
        self._state, self._text, self._raw = state, state.text, state.text.raw
        self._index, self._call, self._closer, self._end, self._cause = index, call, closer, end, cause
        self._later_calls = len([*state.text.calls_after(index)])
        self._schema = schema_of(state, call.name)
        self._shape = Shapes({call.name: self._schema})[call.name]

    def intervention(self) -> Intervention:
        call, raw, arguments = self._call, self._raw, self._call.arguments
        if not arguments:
            header = own_frame(call, call.name).before
            return self._rest_of_call(past_space(raw, call.start), header + self._bracket())
        if not arguments.members:
            start = past_space(raw, arguments.start)
            return self._rest_of_call(start, self._copied_members(start) or self._bracket())
        value = self._faulty_value(arguments)
        if value is None:  # all that was read is sound
            last = last_values(arguments)[-1] if not call.format.call[0].has_tags else arguments.members[-1]
            return self._rest_of_call(last.end or last.inside or last.start, confirmed=arguments.end is None)
        if value.value is None:
            return self._rest_of_call(value.start)
        if call.format.call[0].has_tags:
            padded = call.format.argument and call.format.argument.padded and raw.startswith("\n", value.value)
            return self._rest_of_call(value.value + bool(padded), value=value)
        resume = self._resumption(arguments, value) if self._cause == "malformed_call" else None
        if resume is None:
            return self._rest_of_call(value.value, self._quote(value), value=value)
        until = until_value_ends(self._index, value.path, value.value, confirmed=True)

        def accepts(text: TurnText) -> bool:
            return self._is_sound(text) and not self._is_cut_short(text, value, resume)

        return Intervention(
            cause=self._cause,
            fault=self._index,
            keep=value.value,
            add=self._quote(value),
            until=until,
            resume=resume,
            accepts=accepts,
        )

    def _rest_of_call(
        self, keep: int, add: str = "", *, value: ValueSpan | None = None, confirmed: bool = True
    ) -> Intervention:
        """The model writes to the end of the arguments, and of any calls that the fault has swallowed."""
        call, index, looped = self._call, self._index, self._cause == "value_loop"
        dropped = "" if looped else self._raw[keep : self._closer]
        swallowed = self._calls_in(dropped)
        if not call.arguments and call.name in swallowed:
            swallowed.remove(call.name)
        keys = set() if swallowed else {key for key in self._shape.keys if re.search(_next_key([key]), dropped)}

        def until(text: TurnText) -> int | None:
            if not all(one.complete for one in text.calls[index:]):
                return MISSED
            last = text.spans.call(min(index + len(swallowed), len(text.calls) - 1 if text.finish else 2**63))
            if not (last and last.arguments and (last.end or not confirmed)):
                return None
            return last.arguments.end

        def accepts(text: TurnText) -> bool:
            later = [*text.calls_after(index)]
            added = later[: len(later) - self._later_calls]
            if not self._is_sound(text) or any(call.doubtful or call.name not in swallowed for call in added):
                return False
            arguments = text.spans.ended[index].arguments
            shortened = value and not looped and not swallowed and self._is_cut_short(text, value, self._closer)
            return not shortened and bool(arguments) and all(arguments and arguments.find((key,)) for key in keys)

        hidden = self._closer == self._end and not self._later_calls
        return Intervention(
            cause=self._cause,
            fault=index,
            keep=keep,
            add=add,
            until=until,
            close=closing_text(call, last=hidden),
            resume=None if hidden else self._end,
            accepts=accepts,
        )

    def _copied_members(self, start: int) -> str:
        if self._call.format.call[0].body != "json" or not self._raw.startswith('"', start):
            return ""
        return copied_beginning(self._raw[start + 1 : self._closer], self._shape.keys, self._state.prompt.text)

    def _bracket(self) -> str:
        """The beginning of the arguments. Without the first key's quote, a model tends to encode them again."""
        body = self._call.format.call[0].body
        if body == "json":
            written = self._raw[self._call.start : self._closer]
            has_key = required_of(self._schema) or any(key in written for key in self._shape.keys)
            return '{"' if has_key else "{"
        return {"python": "(", "bare_keys": "{"}.get(body, "")

    def _quote(self, value: ValueSpan) -> str:
        """The opening quote of a string that began without one."""
        if self._is_string(value) or shape_at(self._shape, value.path).expected.types != {"string"}:
            return ""
        return opening_quote(self._call.format)

    def _faulty_value(self, arguments: ValueSpan) -> ValueSpan | None:
        """A syntax error after a string is that string's fault, and so is an undeclared key that follows one."""
        if self._call.format.call[0].has_tags:
            return arguments.members[-1] if arguments.members[-1].end is None else None
        chain = last_values(arguments)
        for parent, member in itertools.pairwise(chain):
            shape = shape_at(self._shape, parent.path)
            declared = [one for one in parent.members if not shape.lists_keys or shape.declares(str(one.path[-1]))]
            if declared and declared[-1] is not member and self._is_string(last := last_values(declared[-1])[-1]):
                return last
        last = chain[-1]
        if last.end is None:
            return last
        rest = self._raw[last.end : self._closer]
        word = re.match(r"""["']?(\w*)""", rest.lstrip(", \t\r\n"))
        keys = shape_at(self._shape, last.path[:-1]).keys
        begins_key = word and rest.lstrip().startswith(",") and any(key.startswith(word[1]) for key in keys)
        return None if _PUNCTUATION.fullmatch(rest) or begins_key or not self._is_string(last) else last

    def _resumption(self, arguments: ValueSpan, value: ValueSpan) -> int | None:
        """Where the old text is sound again: the first place from which the rest of the call can be read."""
        parent = arguments.find(value.path[:-1])
        assert parent and parent.inside and value.value is not None
        used = {one.path[-1] for one in parent.members if one.start <= value.start}
        after_quote = f"(?<=[{''.join(_QUOTES)}])" if self._is_string(value) else ""
        if isinstance(value.path[-1], int):
            following = after_quote + r"\s*,"
        else:
            shape = shape_at(self._shape, parent.path)
            following = _next_key([key for key in shape.keys if key not in used] if shape.lists_keys else None)
        bracket = {"{": "}", "[": "]", "(": ")"}.get(self._raw[parent.inside - 1], "}")
        places = re.compile(rf"(?P<member>{following})|{after_quote}\s*{re.escape(bracket)}{_GOES_ON}")
        start, kept = past_space(self._raw, value.value) + 1, self._raw[: value.value]
        for place in itertools.islice(places.finditer(self._raw, start, self._closer), _MAX_TRIALS):
            if self._calls_in(self._raw[start : place.start()]):
                break
            trial = kept + write_value(self._call.format, "") + self._raw[place.start() :]
            if self._is_sound(self._text.finished_version(trial)):
                return place.start()
            if place["member"]:  # to pass over it could lose an argument
                break
        return None

    def _calls_in(self, text: str) -> list[str]:
        return names_in(self._call.format, [tool.name for tool in self._state.chat.offered_tools], text)

    def _is_sound(self, text: TurnText) -> bool:
        """Whether the call is now complete, with no marker made up and no key repeated, and no other call is lost."""
        if len(text.calls) <= self._index or len([*text.calls_after(self._index)]) < self._later_calls:
            return False
        call = text.calls[self._index]
        doubtful = call.doubtful and not has_escapes(self._call.format)
        repeats = _repeated_keys(text.spans.ended[self._index].arguments) - _repeated_keys(self._call.arguments)
        return call.complete and call.name == self._call.name and not doubtful and not repeats

    def _is_cut_short(self, text: TurnText, old: ValueSpan, end: int) -> bool:
        """Whether the new value is only the beginning of the old one, as when it ends at a stray quote."""
        arguments = text.spans.ended[self._index].arguments
        if not arguments or not (new := arguments.find(old.path)):
            return True
        written, format = text.raw[new.value : new.end].strip(), self._call.format
        closers = format.argument.close if format.call[0].has_tags and format.argument else ()
        for closer in (*closers, format.strings.quote if format.strings else ""):
            written = written.removesuffix(fill(closer, key=old.path[-1]).strip())
        written, before = written.rstrip("\"'\n"), self._raw[old.value : end].strip()
        return before.startswith(written) and bool(re.search(r"\w", before[len(written) :]))

    def _is_string(self, value: ValueSpan) -> bool:
        return value.value is not None and self._raw.startswith(('"', "'", "<"), past_space(self._raw, value.value))


def _repeated_keys(arguments: ValueSpan | None) -> set[Path]:
    """A key that comes again would replace a sound value."""
    paths = Counter(value.path for value in all_values(arguments))
    return {path for path, count in paths.items() if count > 1}


def _next_key(keys: Collection[str] | None) -> str:
    """A pattern for a comma and one of these keys, or any key, in any bracket notation."""
    key = r"[\w$@.-]+" if keys is None else "|".join(map(re.escape, keys)) or "(?!)"
    return rf""",\s*["']?(?:{key})["']?\s*[:=]"""
