"""One version of a turn's text, with the events and calls that the parser and the request's filters make of it."""

import bisect
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from toolcall_proxy.core.answers import OpenCall
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.completion import Constraint
from toolcall_proxy.core.cpu_budget import checkpoint
from toolcall_proxy.core.events import (
    PIECES,
    CallEnd,
    CallStart,
    Event,
    Finish,
    FinishReason,
    Reasoning,
    Repair,
    Text,
)
from toolcall_proxy.library.prompt import Prompt, TurnParser
from toolcall_proxy.parsing.emitter import ParsedCall
from toolcall_proxy.schema.validation import SchemaViolation, Uncheckable

_CHECKPOINT_CHARACTERS = 250  # A malformed call takes about a millisecond to read, and may be only an opener.
_CALL_ENDS = (CallEnd(), Repair("malformed_call"), Repair("cut_call"))

# A filter that ends the answer early puts a Finish last in its list.
Filter = Callable[[list[Event]], list[Event]]


@dataclass(slots=True)
class WrittenCall:
    """The parser's record of a call, with its validation. Only a complete call has arguments."""

    parsed: ParsedCall
    arguments: str = ""
    violations: list[SchemaViolation] = field(default_factory=list)
    unchecked: Uncheckable | None = None  # Why a strict tool's arguments could not be validated.

    @property
    def name(self) -> str:
        return self.parsed.name

    @property
    def meaning(self) -> tuple[str, str]:
        return self.parsed.name, self.arguments

    @property
    def complete(self) -> bool:
        return self.parsed.status == "complete"

    @property
    def unreadable(self) -> bool:
        """Whether the call is malformed, or holds JSON that broke inside a tag."""
        return self.parsed.status == "malformed" or any(argument.broken_json for argument in self.parsed.arguments)

    def has_value(self, key: str, *, may_be_empty: bool) -> bool:
        values = json.loads(self.arguments, parse_int=str)
        return key in values and (may_be_empty or values[key] not in ("", [], {}))


class TurnOutput:
    """`escaped` says that a prompt held an escaped special token, which the model may copy."""

    def __init__(self, prompt: Prompt, *, escaped: bool) -> None:
        self._prompt, self._escaped, chat = prompt, escaped, prompt.chat
        # The assistant prefix is fed like any other text, so the parser must not add it again.
        completion = replace(prompt.completion, constraint=Constraint(), escaped=escaped)
        tools = {tool.name: tool.parameters for tool in chat.offered_tools}
        respell_names = chat.delivery == "verified" and chat.allows("mend")
        self._parser = TurnParser(
            prompt.capabilities, tools, completion, respell_names=respell_names, stop_at_malformed=True
        )
        self.parser = self._parser.state
        self._no_calls = NoCalls() if chat.forbids_calls else None
        self._filters = _filters_for(chat, self._no_calls)
        self._chunks: list[str] = []
        self._pieces: list[str] = []  # The latest deltas, which have not been joined into a chunk yet.
        self.length = 0
        self.events: list[Event] = []  # Every event but the Finish.
        self.calls: list[WrittenCall] = []
        self.calls_checked = 0  # How many of the calls have been validated.
        self.finish: Finish | None = None
        self.reason: FinishReason | None = None  # How the text itself ended. None if a filter ended the answer.
        self.answer_violations: list[SchemaViolation] = []  # Against `response_format`.
        self.answer_unchecked: Uncheckable | None = None
        self._call_events = 0  # The index of the first event after the last call.

    def feed(self, piece: str) -> None:
        if not self.finish:
            self._pieces.append(piece)
            self.length += len(piece)
            events = self._parser.feed(piece)
            if len(events) == 1 and type(events[0]) in PIECES and not self._filters:  # Most tokens are like this.
                self.events += events
            else:
                self._add(events)

    def end(self, reason: FinishReason) -> None:
        if not self.finish:
            self.reason = reason
            self._add(self._parser.finish(reason))

    def version(self, raw: str) -> "TurnOutput":
        """A new, unfinished output of the same turn, whose text is `raw`."""
        output = TurnOutput(self._prompt, escaped=self._escaped)
        for at in range(0, len(raw), _CHECKPOINT_CHARACTERS):
            checkpoint()
            output.feed(raw[at : at + _CHECKPOINT_CHARACTERS])
        return output

    def finished_version(self, raw: str, reason: FinishReason) -> "TurnOutput":
        (output := self.version(raw)).end(reason)
        return output

    def restore_tokens(self) -> None:
        """Restore escaped special tokens from now on, because a later generation's prompt holds one."""
        self._escaped = True
        self._parser.restore_tokens()

    def tail(self, length: int) -> str:
        if self._pieces:
            self._chunks.append("".join(self._pieces))
            self._pieces.clear()
        first, total = len(self._chunks), 0
        while first and total < length:
            first -= 1
            total += len(self._chunks[first])
        return "".join(self._chunks[first:])[-length:]

    @property
    def raw(self) -> str:
        self._chunks = [self.tail(self.length)]
        return self._chunks[0]

    @property
    def open_length(self) -> int:
        """The length without any end-of-turn tokens, which some engines send. A model cannot go on after them."""
        raw = self.raw
        while end := next((end for end in self._prompt.capabilities.format.end if raw.rstrip().endswith(end)), None):
            raw = raw.rstrip().removesuffix(end)
        return len(raw)

    @property
    def content(self) -> str:
        return "".join(event.text for event in self.events if type(event) is Text)

    @property
    def forbidden_call_at(self) -> int | None:
        """Where a call begins, if the request forbids calls. The output ends before that call."""
        return self.parser.calls_start if self._no_calls and self._no_calls.found else None

    def _add(self, events: list[Event]) -> None:
        for apply in self._filters:
            events = apply(events)
        for event in events:
            if type(event) in PIECES:
                self.events.append(event)
            elif type(event) is Finish:
                self.finish = event
            else:
                self.events.append(event)
                self._record_call(event)

    def _record_call(self, event: Event) -> None:
        if event not in _CALL_ENDS:
            return
        events, self._call_events = self.events[self._call_events :], len(self.events)
        *_, call = map(OpenCall().add, events)
        self.calls.append(WrittenCall(self.parser.calls[len(self.calls)], call.arguments if call else ""))


def _filters_for(chat: Chat, no_calls: "NoCalls | None") -> list[Filter]:
    filters: list[Filter] = [StopStrings(chat.stop, keep=chat.include_stop)] if chat.stop else []
    filters += [no_calls] if no_calls else [OneCall()] if chat.one_call else []
    return filters if chat.include_reasoning else [*filters, _without_reasoning]


def _without_reasoning(events: list[Event]) -> list[Event]:
    return [event for event in events if type(event) is not Reasoning]


class NoCalls:
    """Ends the answer where a call begins, readable or not, so that no part of it can reach the client."""

    def __init__(self) -> None:
        self.found = False

    def __call__(self, events: list[Event]) -> list[Event]:
        for position, event in enumerate(events):
            if type(event) is CallStart or event in _CALL_ENDS:
                self.found = True
                return [*events[:position], Finish("stop")]
        return events


class OneCall:
    """Ends the answer where a second call begins. Ending it after the first call would lose the usage event."""

    def __init__(self) -> None:
        self._called = False

    def __call__(self, events: list[Event]) -> list[Event]:
        for position, event in enumerate(events):
            if type(event) is CallStart and self._called:
                return [*events[:position], Finish("tool_calls")]
            self._called |= type(event) is CallEnd
        return events


class StopStrings:
    """Ends the answer at the earliest stop string in its content. Reasoning and calls are never cut."""

    def __init__(self, strings: list[str], *, keep: bool) -> None:
        self._strings, self._keep = sorted(strings), keep
        self._longest = max(map(len, strings))
        self._held = ""
        self._called = False

    def __call__(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if type(event) is Text:
                passed += self._read(self._held + event.text, ended=False)
            elif self._held and type(event) is not Repair:
                passed += self._read(self._held, ended=True)
            if passed and type(passed[-1]) is Finish:
                break
            if type(event) is not Text:
                self._called |= type(event) is CallEnd
                passed.append(event)
        return passed

    def _read(self, text: str, *, ended: bool) -> list[Event]:
        """Pass the text on up to a stop string, and hold back an end that may be the beginning of one."""
        found = ((at, string) for string in self._strings if (at := text.find(string)) >= 0)
        at, stop = min(found, default=(len(text), ""))
        last = () if ended else range(max(0, len(text) - self._longest), at)
        undecided = next((start for start in last if self._may_begin(text[start:])), at)
        if undecided < at or not stop:
            self._held = text[undecided:]
            return [Text(text[:undecided])] if undecided else []
        content = text[:at] + stop * self._keep
        finish = Finish("tool_calls" if self._called else "stop", stop_string=stop)
        return [Text(content), finish] if content else [finish]

    def _may_begin(self, text: str) -> bool:
        following = bisect.bisect_left(self._strings, text)
        return following < len(self._strings) and self._strings[following].startswith(text)
