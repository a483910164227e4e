"""What the client gets as the text is written, and what waits for the end of the turn.

A stream follows the turn's first text up to the first place that may have to be written again. All from there on is
held. At the end, the client gets the final text's events, less those that it already has.
"""

import itertools
from collections.abc import Iterable

from toolcall_proxy.core.answers import OpenCall, joined
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.errors import RequestError, half_call_error
from toolcall_proxy.core.events import PIECES, Arguments, CallAborted, CallEnd, CallStart, Event, Piece, Repair, Text
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.validation import broken_guarantee, is_forbidden

_MALFORMED = Repair("malformed_call")
_RETRIED = ("malformed_call", "broken_json", "doubtful_value")


class Delivery:
    def __init__(self, chat: Chat, text: TurnOutput) -> None:
        self._chat, self._text = chat, text
        self._incremental = chat.delivery == "incremental" and chat.stream
        self._holding = not chat.stream
        self._awaits_call = chat.choice.mode == "required"  # until it comes, prose is no answer
        self._seen = 0  # the events before this one need not be held
        self._sent = 0  # those before this one have gone out. It lags behind while an atomic call is open
        self._in_call = False
        self._open_id = ""
        self.calls_passed = 0  # the calls that lie before the held events, malformed ones included
        self.call_ids: list[str] = []  # of the calls that went out whole

    @property
    def partly_sent(self) -> bool:
        """Whether the client has the beginning of the first call that has not passed."""
        return self._in_call and self._incremental

    @property
    def answer_begun(self) -> bool:
        """Whether the client has more than reasoning."""
        return any(isinstance(event, Text | CallStart) for event in self._text.events[: self._sent])

    def release(self) -> list[Event]:
        """The new events that may go out now. Those that only the text's end brought wait for the rules."""
        if self._holding or self._text.finish:
            return []
        events, start = self._text.events, self._sent
        streams_pieces = not self._awaits_call and (self._incremental or not self._in_call)
        if start + 1 == len(events) and type(events[start]) in PIECES and streams_pieces:  # as for most tokens
            self._seen = self._sent = start + 1
            return events[start:]
        while self._seen < len(events) and not self._holds(events[self._seen]):
            self._seen += 1
            if self._incremental or not self._in_call:
                self._sent = self._seen
        self._holding = self._seen < len(events)
        if self._holding and self._incremental and type(events[self._seen]) is CallEnd:
            self._sent -= 1  # the closing brace would let the client run the call
        released = events[start : self._sent]
        return self._outgoing(released if self._incremental else _whole_calls(released))

    def unsent(self, text: TurnOutput) -> list[Event] | None:
        """The events of a version of the text that follow those sent. None if it does not begin as they did."""
        if text is self._text:
            return text.events[self._sent :]
        left = text.events[::-1]
        for sent in joined(event for event in self._text.events[: self._sent] if type(event) is not Repair):
            if not _take(left, sent):
                return None
        return left[::-1]

    def settle(self, text: TurnOutput) -> tuple[list[Event], RequestError | None]:
        """The last events of the answer, and the error that ends it, if one does."""
        events, begun = self.unsent(text), list[Event]()
        if events is not None and self.partly_sent:
            end = next(at for at, event in enumerate(events) if isinstance(event, CallEnd | CallAborted))
            begun, events = events[: end + 1], events[end + 1 :]
        if events is None or (begun and isinstance(begun[-1], CallAborted)):
            return [], half_call_error(cut=begun[-1:] == [CallAborted(cut=True)], after_a_call=bool(self.call_ids))
        if failure := broken_guarantee(self._chat, text):
            return [], failure
        if self._chat.delivery == "verified":  # The parser gives all from a malformed call on back as text.
            events = [*itertools.takewhile(lambda event: event != _MALFORMED, events)]
        return self._outgoing(begun + _whole_calls(events)), None

    def _holds(self, event: Event) -> bool:
        """Whether the hold begins at this event. If not, its effect on the open call is noted."""
        chat = self._chat
        match event:
            case Text():
                return self._awaits_call
            case CallStart() if chat.delivery == "verified" or is_forbidden(chat, event.name):
                return True
            case CallStart():
                self._in_call, self._awaits_call = True, False
            case CallEnd() if (call := self._text.calls[self.calls_passed]).violations or call.unchecked:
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
    """Takes from the stack's top the events that make up one that was sent."""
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


def _whole_calls(events: Iterable[Event]) -> list[Event]:
    """With each complete call in one piece, and no part of any other."""
    passed, open_call = list[Event](), OpenCall()
    for event in events:
        if call := open_call.add(event):
            passed += call.events()
        elif not isinstance(event, CallStart | Arguments | CallAborted):
            passed.append(event)
    return passed
