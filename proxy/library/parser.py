"""The parser of one prompt's answer."""

import secrets
from collections.abc import Mapping

from proxy.core.delta import finish_reason
from proxy.core.events import Arguments, CallStart, Event, Piece, Repair
from proxy.core.plan import Plan
from proxy.core.schemas import Schema
from proxy.parsing.parser import FormatParser
from proxy.parsing.scanner import Reader, Scanner
from proxy.templates.guard import Guard, restore
from proxy.templates.profile import Profile


class Parser:
    """Turns the text that the model writes after a prompt into events. Get one from `Prompt.parser()`."""

    def __init__(
        self, profile: Profile, tools: Mapping[str, Schema], plan: Plan, *, respell_names: bool = False
    ) -> None:
        self._parser = FormatParser(profile.format, tools, plan.start, respell_names=respell_names)
        self._guard = profile.guard
        self._restore = TokenRestorer(profile.guard) if plan.guarded else None
        self._prefill, self._suffix = plan.constraint.prefill, plan.constraint.suffix

    def feed(self, text: str) -> list[Event]:
        """The events that this piece of text completes. The result is the same however the text is cut."""
        text, self._prefill = self._prefill + text, ""
        return self._finished(self._parser.feed(text))

    def finish(self, reason: str | None = "stop") -> list[Event]:
        """The last events, ending in a Finish. Unless the model itself ended the text, an open call is aborted."""
        reason = finish_reason(reason)
        return self.feed(self._suffix if reason == "stop" else "") + self._finished(self._parser.finish(reason))

    def _finished(self, events: list[Event]) -> list[Event]:
        for event in events:
            if type(event) is CallStart:
                event.id = secrets.token_hex(12)
        return self._restore(events) if self._restore else events


class TurnParser(Parser):
    """For the server, which looks at the parser's state to decide whether to intervene."""

    @property
    def state(self) -> FormatParser:
        return self._parser

    def restore_tokens(self) -> None:
        """A later generation's prompt has a broken control token, which the model may copy."""
        self._restore = self._restore or TokenRestorer(self._guard)


class TokenRestorer:
    """Takes the guard's joiner out of the control tokens that the model copied from its prompt."""

    def __init__(self, guard: Guard) -> None:
        self._markers = guard.guarded
        self._passed: list[Event] = []
        self._kind: type[Piece] | None = None  # of the run of pieces that is being read
        self._scan = Scanner()

    def __call__(self, events: list[Event]) -> list[Event]:
        self._passed = passed = list[Event]()
        for event in events:
            if self._kind and type(event) not in (self._kind, Repair):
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
