"""Decides which events go to the client as the text is written, and which wait for the end of the turn.

A stream follows the turn's first output up to the first place that may have to be retried. Every later event is held.
At the end, the client gets the events of the final output, less those that it already has.
Logprobs and token ids that are still to be sent follow the text when a retry replaces its end.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from toolcall_proxy.core.answers import OpenCall, joined
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import Delta
from toolcall_proxy.core.errors import RequestError, half_call_error
from toolcall_proxy.core.events import (
    PIECES,
    Arguments,
    CallAborted,
    CallEnd,
    CallStart,
    Event,
    Logprobs,
    Piece,
    Repair,
    Text,
    TokenIds,
)
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.validation import broken_guarantee, is_forbidden

# After these events the parser returns markup as text: a malformed call and all after it, or the remains of a call.
_MARKUP_FOLLOWS = (Repair("malformed_call"), Repair("call_remains"))
_RETRIED = ("malformed_call", "broken_json", "doubtful_value")


class Holdback:
    def __init__(self, chat: Chat, output: TurnOutput) -> None:
        self._chat, self._output = chat, output
        self._incremental = chat.delivery == "incremental" and chat.stream
        self._holding = not chat.stream
        self._awaits_call = chat.choice.mode == "required"  # Prose is held until the required call begins.
        self._seen = 0  # The events before this index need not be held.
        self._sent = 0  # The events before this index have been sent. It lags behind while an atomic call is open.
        self._in_call = False
        self._open_id = ""
        self.calls_passed = 0  # How many calls, malformed or not, lie before the held events.
        self.call_ids: list[str] = []  # The ids of the complete calls that have been sent.

    @property
    def partly_sent(self) -> bool:
        """Whether the client already has the beginning of the call at the index `calls_passed`."""
        return self._in_call and self._incremental

    @property
    def answer_begun(self) -> bool:
        """Whether the client has received anything but reasoning."""
        return any(isinstance(event, Text | CallStart) for event in self._output.events[: self._sent])

    def release(self) -> list[Event]:
        """The events that may be sent now. Those from the parser's final flush are held until the rules have run."""
        if self._holding or self._output.finish:
            return []
        events, start = self._output.events, self._sent
        streams_pieces = not self._awaits_call and (self._incremental or not self._in_call)
        if start + 1 == len(events) and type(events[start]) in PIECES and streams_pieces:  # Most tokens are like this.
            self._seen = self._sent = start + 1
            return events[start:]
        while self._seen < len(events) and not self._holds(events[self._seen]):
            self._seen += 1
            if self._incremental or not self._in_call:
                self._sent = self._seen
        self._holding = self._seen < len(events)
        if self._holding and self._incremental and type(events[self._seen]) is CallEnd:
            self._sent -= 1  # The closing brace is held too, since it would let the client run the call.
        released = events[start : self._sent]
        return self._outgoing(released if self._incremental else _complete_calls(released))

    def unsent(self, output: TurnOutput) -> list[Event] | None:
        """The events of this output that are still to be sent. None if the output contradicts what was sent."""
        if output is self._output:
            return output.events[self._sent :]
        left = output.events[::-1]
        for sent in joined(event for event in self._output.events[: self._sent] if type(event) is not Repair):
            if not _take(left, sent):
                return None
        return left[::-1]

    def follow(self, output: TurnOutput) -> None:
        """Stream this output from now on. It must have no call.

        If it has not yet reached all that was sent, the stream is held until the end of the turn instead.
        """
        if (unsent := self.unsent(output)) is None:
            self._holding = True
        else:
            output.events[:] = self._output.events[: self._sent] + unsent
            self._output, self._seen = output, self._sent

    def settle(self, output: TurnOutput) -> tuple[list[Event], RequestError | None]:
        """The remaining events of the answer, or the error that takes their place."""
        events, begun = self.unsent(output), list[Event]()
        if events is not None and self.partly_sent:
            end = next(at for at, event in enumerate(events) if isinstance(event, CallEnd | CallAborted))
            begun, events = events[: end + 1], events[end + 1 :]
        if events is None or (begun and isinstance(begun[-1], CallAborted)):
            return [], half_call_error(cut=begun[-1:] == [CallAborted(cut=True)], after_a_call=bool(self.call_ids))
        if failure := broken_guarantee(self._chat, output):
            return [], failure
        if self._chat.delivery == "verified":
            events = [*itertools.takewhile(lambda event: event not in _MARKUP_FOLLOWS, events)]
        return self._outgoing(begun + _complete_calls(events)), None

    def _holds(self, event: Event) -> bool:
        """Whether holding begins at this event. If it does not, note whether the event opens or ends a call."""
        chat = self._chat
        match event:
            case Text():
                return self._awaits_call
            case CallStart() if chat.delivery == "verified" or is_forbidden(chat, event.name):
                return True
            case CallStart():
                self._in_call, self._awaits_call = True, False
            case CallEnd() if (call := self._output.calls[self.calls_passed]).violations or call.unchecked:
                return True
            case CallAborted() if self._incremental or chat.allows("mend"):
                return True
            case Repair(kind) if kind in _RETRIED and (chat.allows("mend") or chat.delivery == "verified"):
                return True
            case CallEnd() | Repair("malformed_call" | "cut_call"):
                self._in_call, self.calls_passed = False, self.calls_passed + 1
        return False

    def _outgoing(self, events: list[Event]) -> list[Event]:
        for event in events:
            if type(event) is CallStart:
                self._open_id = event.id
            elif type(event) is CallEnd:
                self.call_ids.append(self._open_id)
        return joined(event for event in events if type(event) is not Repair)


def _take(stack: list[Event], sent: Event) -> bool:
    """Pop the events that together equal the event that was sent. Return False if they differ from it."""
    at = 0
    while stack:
        event = stack.pop()
        if type(event) is Repair:
            continue
        if type(event) is not type(sent) or not (isinstance(event, Piece) and isinstance(sent, Piece)):
            return type(event) is type(sent) and getattr(event, "name", "") == getattr(sent, "name", "")
        shared = event.text[: len(sent.text) - at]
        if not sent.text.startswith(shared, at):
            return False
        if len(shared) < len(event.text):
            stack.append(type(event)(event.text[len(shared) :]))
        if (at := at + len(shared)) == len(sent.text):
            return True
    return False


def _complete_calls(events: Iterable[Event]) -> list[Event]:
    """The events with each complete call in one piece, and with every incomplete call left out."""
    passed, open_call = list[Event](), OpenCall()
    for event in events:
        if call := open_call.add(event):
            passed += call.events()
        elif not isinstance(event, CallStart | Arguments | CallAborted):
            passed.append(event)
    return passed


class _Entry(NamedTuple):
    start: int  # Where the token stands in the text.
    end: int
    logprob: Json


class PendingLogprobs:
    def __init__(self, alternatives: int | None, *, hide_reasoning: bool = False, hide_calls: bool = False) -> None:
        self._alternatives, self._hide_reasoning, self._hide_calls = alternatives, hide_reasoning, hide_calls
        self.pending = False  # Whether the backend has sent any logprobs or ids.
        self._entries: list[_Entry] = []
        self._ids: list[TokenIds] = []  # A request for ids turns retries off, so ids are never replaced.

    def add(self, offset: int, delta: Delta) -> None:
        self.pending = True
        if delta.ids:
            self._ids.append(delta.ids)
        if self._alternatives is None:
            return
        # A token that holds part of a character has no exact place, so it is taken to cover its whole delta.
        exact = "".join(logprob.token for logprob in delta.logprobs) == delta.text
        for logprob in delta.logprobs:
            end = offset + len(logprob.token if exact else delta.text)
            self._entries.append(_Entry(offset, end, logprob.entry(self._alternatives)))
            offset = end if exact else offset

    def rewind(self, keep: int, rewritten: "PendingLogprobs | None" = None) -> None:
        """The text after `keep` has been dropped, and `rewritten` has the tokens that take its place."""
        self.pending = self.pending or bool(rewritten and rewritten.pending)
        kept = [entry for entry in self._entries if entry.start < keep]
        self._entries = kept + rewritten._entries if rewritten else kept

    def take(self, output: TurnOutput) -> list[Event]:
        events: list[Event] = []
        if self._ids:
            events.append(TokenIds([id for ids in self._ids for id in ids.output], self._ids[0].prompt))
            self._ids = []
        if self._entries and (entries := self._take_entries(output)):
            events.append(Logprobs([entry.logprob for entry in entries]))
        return events

    def _take_entries(self, output: TurnOutput) -> list[_Entry]:
        """Tokens spell out their text, so those of hidden reasoning are dropped, and undecided ones have to wait."""
        entries, self._entries = self._entries, []
        if not self._hide_reasoning and not self._hide_calls:
            return entries
        decided = output.length - (0 if output.reason else output.parser.undecided)
        self._entries = [entry for entry in entries if entry.end > decided]
        hidden = output.parser.reasoning_spans if self._hide_reasoning else []
        spans = [(start, output.length + 1 if end is None else end) for start, end in hidden]
        return [
            entry
            for entry in entries
            if entry.end <= decided
            and not any(max(entry.end, entry.start + 1) > start and entry.start < end for start, end in spans)
        ]
