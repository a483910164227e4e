"""One version of a turn's text, and what the parser reads from it."""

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
from toolcall_proxy.parsing.parsed_call import ParsedCall
from toolcall_proxy.schema.validation import SchemaViolation, Uncheckable

# MERGED generation.filters: Filters over batches of events. One that ends the answer early puts a Finish last in its batch.


Filter = Callable[[list[Event]], list[Event]]


def filters_for(chat: Chat) -> list[Filter]:
    filters: list[Filter] = [Stop(chat.stop, keep=chat.include_stop)] if chat.stop else []
    filters += [OneCall()] if chat.one_call else []
    return filters if chat.include_reasoning else [*filters, without_reasoning]


def without_reasoning(events: list[Event]) -> list[Event]:
    return [event for event in events if type(event) is not Reasoning]


class OneCall:
    """Ends the answer where a second call begins. Most answers hold one, and end by themselves with their usage."""

    def __init__(self) -> None:
        self._called = False

    def __call__(self, events: list[Event]) -> list[Event]:
        for position, event in enumerate(events):
            if type(event) is CallStart and self._called:
                return [*events[:position], Finish("tool_calls")]
            self._called |= type(event) is CallEnd
        return events


class Stop:
    """The client's stop strings, which end the content and never cut reasoning or a call. The earliest counts."""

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
        at, stop = min(((at, one) for one in self._strings if (at := text.find(one)) >= 0), default=(len(text), ""))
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


_CHECKPOINT_CHARACTERS = 250  # a broken call takes about a millisecond to read, and may be only its opener
_CALL_ENDS = (CallEnd(), Repair("malformed_call"), Repair("cut_call"))


@dataclass(slots=True)
class WrittenCall:
    """A call that has ended, in whatever way. Only a complete one has arguments."""

    parsed: ParsedCall
    arguments: str = ""
    violations: list[SchemaViolation] = field(default_factory=list)
    unchecked: Uncheckable | None = None  # why a strict tool's arguments could not be validated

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
    """`guarded` says that a prompt held a broken control token."""

    def __init__(self, prompt: Prompt, *, escaped: bool) -> None:
        self._prompt, self._escaped, chat = prompt, escaped, prompt.chat
        completion = replace(
            prompt.completion, constraint=Constraint(), escaped=escaped
        )  # a prefill is a part of this text
        tools = {tool.name: tool.parameters for tool in chat.offered_tools}
        respell_names = chat.delivery == "verified" and chat.allows("mend")
        self._parser = TurnParser(
            prompt.capabilities, tools, completion, respell_names=respell_names, stop_at_malformed=True
        )
        self.parser = self._parser.state
        self._filters = filters_for(prompt.chat)
        self._chunks: list[str] = []
        self._pieces: list[str] = []  # the latest ones, until they are joined into a chunk
        self.length = 0
        self.events: list[Event] = []  # all but the Finish
        self.calls: list[WrittenCall] = []
        self.calls_checked = 0  # how many of them have been validated
        self.finish: Finish | None = None
        self.reason: FinishReason | None = None  # how the text itself ended; None if a filter ended the answer
        self.answer_violations: list[SchemaViolation] = []  # against the request's response format
        self.answer_unchecked: Uncheckable | None = None
        self._call_events = 0  # where the events of the call in hand begin

    def feed(self, piece: str) -> None:
        if not self.finish:
            self._pieces.append(piece)
            self.length += len(piece)
            self._add(self._parser.feed(piece))

    def end(self, reason: FinishReason) -> None:
        if not self.finish:
            self.reason = reason
            self._add(self._parser.finish(reason))

    def version(self, raw: str) -> "TurnOutput":
        """Another version of the same turn, which begins with this text."""
        text = TurnOutput(self._prompt, escaped=self._escaped)
        for at in range(0, len(raw), _CHECKPOINT_CHARACTERS):
            checkpoint()
            text.feed(raw[at : at + _CHECKPOINT_CHARACTERS])
        return text

    def finished_version(self, raw: str, reason: FinishReason) -> "TurnOutput":
        (text := self.version(raw)).end(reason)
        return text

    def restore_tokens(self) -> None:
        """From now on the model may copy a broken control token, since a later prompt has one."""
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
        """The length without the end-of-turn tokens that some engines send, after which no model goes on."""
        raw = self.raw
        while end := next((end for end in self._prompt.capabilities.format.end if raw.rstrip().endswith(end)), None):
            raw = raw.rstrip().removesuffix(end)
        return len(raw)

    @property
    def content(self) -> str:
        return "".join(event.text for event in self.events if type(event) is Text)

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
                self._note(event)

    def _note(self, event: Event) -> None:
        if event not in _CALL_ENDS:
            return
        events, self._call_events = self.events[self._call_events :], len(self.events)
        *_, call = map(OpenCall().add, events)
        self.calls.append(WrittenCall(self.parser.calls[len(self.calls)], call.arguments if call else ""))
