"""One version of a turn's text, and what the parser reads from it."""

import json
from dataclasses import dataclass, field

from msgspec.structs import replace

from proxy.constraints.validation import Misfit, Uncheckable
from proxy.core.answers import OpenCall
from proxy.core.events import PIECES, CallEnd, Event, Finish, FinishReason, Repair, Text
from proxy.core.pacing import checkpoint
from proxy.core.plan import Constraint
from proxy.generation.filters import filters_for
from proxy.library.parser import TurnParser
from proxy.library.prompt import Prompt
from proxy.parsing.parsed_call import ParsedCall

_CHECKPOINT_CHARACTERS = 250  # a broken call takes about a millisecond to read, and may be only its opener
_CALL_ENDS = (CallEnd(), Repair("malformed_call"), Repair("cut_call"))


@dataclass(slots=True)
class WrittenCall:
    """A call that has ended, in whatever way. Only a complete one has arguments."""

    parsed: ParsedCall
    arguments: str = ""
    misfits: list[Misfit] = field(default_factory=list)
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


class TurnText:
    """`guarded` says that a prompt held a broken control token."""

    def __init__(self, prompt: Prompt, *, guarded: bool) -> None:
        self._prompt, self._guarded, chat = prompt, guarded, prompt.chat
        plan = replace(prompt.plan, constraint=Constraint(), guarded=guarded)  # a prefill is a part of this text
        tools = {tool.name: tool.parameters for tool in chat.offered_tools}
        respell_names = chat.delivery == "verified" and chat.allows("mend")
        self._parser = TurnParser(prompt.profile, tools, plan, respell_names=respell_names)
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
        self.answer_misfits: list[Misfit] = []  # against the request's response format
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

    def version(self, raw: str) -> "TurnText":
        """Another version of the same turn, which begins with this text."""
        text = TurnText(self._prompt, guarded=self._guarded)
        for at in range(0, len(raw), _CHECKPOINT_CHARACTERS):
            checkpoint()
            text.feed(raw[at : at + _CHECKPOINT_CHARACTERS])
        return text

    def finished_version(self, raw: str, reason: FinishReason) -> "TurnText":
        (text := self.version(raw)).end(reason)
        return text

    def restore_tokens(self) -> None:
        """From now on the model may copy a broken control token, since a later prompt has one."""
        self._guarded = True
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
        while end := next((end for end in self._prompt.profile.format.end if raw.rstrip().endswith(end)), None):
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
