"""Filters over batches of events. One that ends the answer early puts a Finish last in its batch."""

import bisect
from collections.abc import Callable

from proxy.core.answers import OpenCall
from proxy.core.events import (
    Arguments,
    CallAborted,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Logprobs,
    Reasoning,
    Repair,
    Text,
)
from proxy.parsing.markers import Markers
from proxy.parsing.scanner import Reader, Scanner
from proxy.templates.guard import restore

Filter = Callable[[list[Event]], list[Event]]
Piece = Text | Reasoning | Arguments


def without_reasoning(events: list[Event]) -> list[Event]:
    return [event for event in events if type(event) is not Reasoning]


class Atomic:
    """A call goes out whole, or never."""

    def __init__(self) -> None:
        self._open = OpenCall()

    def __call__(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if call := self._open.add(event):
                passed += call.events()
            elif not isinstance(event, CallStart | Arguments | CallAborted):
                passed.append(event)
        return passed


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
            elif self._held and not isinstance(event, Repair | Logprobs):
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


class Restore:
    """Control tokens that the guard broke on their way in, as they were typed, however the text is cut."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._passed: list[Event] = []
        self._kind: type[Piece] | None = None  # of the run of pieces that is being read
        self._scan = Scanner()

    def __call__(self, events: list[Event]) -> list[Event]:
        self._passed = passed = list[Event]()
        for event in events:
            if self._kind and type(event) not in (self._kind, Repair, Logprobs):
                self._scan.finish()
                self._kind = None
            if isinstance(event, Piece):
                if not self._kind:
                    self._kind, self._scan = type(event), Scanner()
                    self._scan.start(self._read(self._kind))
                self._scan.feed(event.text)
            else:
                passed.append(event)
        return passed

    def _read(self, kind: type[Piece]) -> Reader[None]:
        while hit := (yield from self._scan.until(self._markers, lambda text: self._passed.append(kind(text)))):
            token = self._scan.take(hit)
            self._passed.append(kind(restore(token) if kind is Arguments or token[1] != "\\" else token))
