"""Folds a stream of events into a non-streaming answer."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from toolcall_proxy.core.events import (
    PIECES,
    Arguments,
    CallAborted,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Logprobs,
    Reasoning,
    Repair,
    RepairKind,
    Text,
)


class CompleteCall(NamedTuple):
    name: str
    arguments: str
    id: str = ""

    def events(self) -> list[Event]:
        return [CallStart(self.name, self.id), Arguments(self.arguments), CallEnd()]


class OpenCall:
    """Gathers the events of each call, and returns the complete call at its end."""

    def __init__(self) -> None:
        self.start = CallStart("")
        self.pieces: list[str] = []
        self._repeats = False

    def add(self, event: Event) -> CompleteCall | None:
        match event:
            case Arguments():
                self.pieces.append(event.text)
            case CallStart():
                self.start, self.pieces = event, []
            case Repair("repeated_key"):  # This comes before the CallStart if the name follows the arguments.
                self._repeats = True
            case CallAborted() | Repair("malformed_call" | "cut_call"):
                self._repeats = False
            case CallEnd():
                arguments, repeats, self._repeats = "".join(self.pieces), self._repeats, False
                return CompleteCall(self.start.name, _last_keys(arguments) if repeats else arguments, self.start.id)
        return None


class Answer(NamedTuple):
    reasoning: str
    content: str
    calls: list[CompleteCall]
    repairs: list[RepairKind]
    logprobs: list[dict[str, Any]]
    finish: Finish


def fold(events: Iterable[Event]) -> Answer:
    reasoning, content = list[str](), list[str]()
    calls, repairs, logprobs = list[CompleteCall](), list[RepairKind](), list[dict[str, Any]]()
    open_call, finish = OpenCall(), Finish("stop")
    for event in events:
        if call := open_call.add(event):
            calls.append(call)
        match event:
            case Text():
                content.append(event.text)
            case Reasoning():
                reasoning.append(event.text)
            case Repair():
                repairs.append(event.kind)
            case Logprobs():
                logprobs += event.entries
            case Finish():
                finish = event
    return Answer("".join(reasoning), "".join(content), calls, repairs, logprobs, finish)


def joined(events: Iterable[Event]) -> list[Event]:
    """The events, with adjacent pieces of the same kind joined into one."""
    result: list[Event] = []
    for kind, run in itertools.groupby(events, type):
        if kind in PIECES:
            result.append(kind("".join(piece.text for piece in run)))  # type: ignore[union-attr]
        else:
            result += run
    return result


def _last_keys(arguments: str) -> str:
    """The same JSON object with only the last value of each repeated key. The values keep their bytes."""
    return msgspec.json.encode(msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])).decode()
