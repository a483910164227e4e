"""Filters over batches of events. One that ends the answer early puts a Finish last in its batch."""

import bisect
from collections.abc import Callable

from proxy.core.chat import Chat
from proxy.core.events import (
    CallEnd,
    CallStart,
    Event,
    Finish,
    Reasoning,
    Repair,
    Text,
)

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
