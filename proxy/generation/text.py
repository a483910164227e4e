"""One version of a turn's text, and what the parser reads from it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from proxy.constraints.validation import Misfit, Uncheckable
from proxy.core.answers import OpenCall
from proxy.core.events import PIECES, CallEnd, Event, Finish, FinishReason, Repair, Text
from proxy.core.pacing import checkpoint
from proxy.core.plan import Constraint
from proxy.formats.schema import fill
from proxy.generation.filters import filters_for
from proxy.library.parser import TurnParser
from proxy.library.prompt import Prompt
from proxy.parsing.spans import CallSpan, Spans

_CHECKPOINT_CHARACTERS = 250  # a broken call takes about a millisecond to read, and may be only its opener
_CALL_ENDS = (CallEnd(), Repair("malformed_call"), Repair("cut_call"))


@dataclass(slots=True)
class WrittenCall:
    """A call that has ended, in whatever way."""

    state: Literal["complete", "malformed", "cut"]
    name: str = ""
    arguments: str = ""
    doubtful: bool = False
    misfits: list[Misfit] = field(default_factory=list)
    unchecked: Uncheckable | None = None  # why a strict tool's arguments could not be validated

    @property
    def complete(self) -> bool:
        return self.state == "complete"


class TurnText:
    """`guarded` says that a prompt held a broken control token. With `locate`, the spans grow as the text does."""

    def __init__(self, prompt: Prompt, *, guarded: bool, locate: bool = False) -> None:
        self._prompt, self._guarded, self._locates = prompt, guarded, locate
        plan = replace(prompt.plan, constraint=Constraint(), guarded=guarded)  # a prefill is a part of this text
        tools = {tool.name: tool.parameters for tool in prompt.chat.offered_tools}
        self._parser = TurnParser(prompt.profile, tools, plan, locate=locate)
        self.parser = self._parser.state
        self._located: TurnText | None = None
        self._filters = filters_for(prompt.chat)
        self._chunks: list[str] = []
        self._pieces: list[str] = []  # the latest ones, until they are joined into a chunk
        self.length = 0
        self.events: list[Event] = []  # all but the Finish
        self.calls: list[WrittenCall] = []
        self.calls_checked = 0  # how many of them have been validated
        self.last_call_end = 0  # the length at which a call was last complete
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

    def version(self, raw: str, *, locate: bool = False) -> "TurnText":
        """Another version of the same turn, which begins with this text."""
        text = TurnText(self._prompt, guarded=self._guarded, locate=locate)
        for at in range(0, len(raw), _CHECKPOINT_CHARACTERS):
            checkpoint()
            text.feed(raw[at : at + _CHECKPOINT_CHARACTERS])
        return text

    def finished_version(self, raw: str, reason: FinishReason = "stop") -> "TurnText":
        (text := self.version(raw, locate=True)).end(reason)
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

    @property
    def spans(self) -> Spans:
        """Most turns never need them, so they are found by parsing the text again."""
        if self._locates:
            return self.parser.spans
        if not self._located or (self._located.length, self._located.reason) != (self.length, self.reason):
            self._located = self.version(self.raw, locate=True)
            if self.reason:
                self._located.end(self.reason)
        return self._located.spans

    def calls_after(self, index: int) -> Iterator[CallSpan]:
        """In a section, the pieces of one malformed call may be reported as further calls, which have no name."""
        ended = self.spans.ended
        return (ended[at] for at in range(index + 1, len(ended)) if ended[at].name)

    def extent(self, index: int) -> tuple[int, int]:
        """Where a malformed call's closer begins and ends. With none, both are at the next call or the text's end."""
        call, following = self.spans.ended[index], itertools.islice(self.calls_after(index), 1)
        # Calls in one section share its opening.
        starts = (at for one in following for at in (one.opening, one.start) if at > call.start)
        limit = next(starts, self.open_length)
        closers = (fill(marker).strip() for marker in call.format.call[0].close)
        found = [(at, at + len(one)) for one in closers if (at := self.raw.rfind(one, _sound_end(call), limit)) >= 0]
        return max(found, default=(limit, limit))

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
        if call:
            doubtful = Repair("doubtful_value") in events
            self.calls.append(WrittenCall("complete", call.name, call.arguments, doubtful))
            self.last_call_end = self.length
        else:
            self.calls.append(WrittenCall("cut" if event == Repair("cut_call") else "malformed"))


def _sound_end(call: CallSpan) -> int:
    """How far the call was read without a fault. A closer before that stood inside a value."""
    members = call.arguments.members if call.arguments else []
    return members[-1].start if members else call.start + 1
