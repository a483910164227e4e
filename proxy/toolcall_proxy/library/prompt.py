"""A rendered prompt, and the parser for the text that the model generates after it."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.completion import CompletionRequest, finish_reason
from toolcall_proxy.core.events import Arguments, CallStart, Event, Piece, Repair
from toolcall_proxy.parsing.lexer.scanner import Reader, Scanner
from toolcall_proxy.parsing.parser import FormatParser
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.escaping import TokenEscaper, restore
from toolcall_proxy.templates.traits import VisionSupport


@dataclass(frozen=True, repr=False)
class Prompt:
    """What an engine needs to answer a request, and the parser for its answer. Get one from `Model.render`."""

    # These fields are for the server, and are not part of the public interface.
    chat: Chat
    capabilities: TemplateCapabilities
    completion: CompletionRequest
    vision: VisionSupport | None = None

    @property
    def text(self) -> str:
        """The complete prompt. It holds the BOS token if the model wants one, so the engine must add none."""
        return self.completion.prompt

    @property
    def stop(self) -> list[str]:
        """The strings that end the turn, besides the tokenizer's EOS token."""
        return [*self.completion.stops]

    @property
    def keep_tokens(self) -> list[str]:
        """The markers that must stay in the engine's output, even if they are special tokens."""
        return [*self.completion.preserved]

    @property
    def grammar(self) -> str | None:
        """A GBNF grammar for the answer, if `render` was called with `grammar=True` and the request needs one."""
        return self.completion.constraint.grammar or None

    def parser(self) -> "Parser":
        """Create a parser for one answer."""
        return Parser(
            self.capabilities, {tool.name: tool.parameters for tool in self.chat.offered_tools}, self.completion
        )


class Parser:
    """Turns the text that the model writes after a prompt into events. Get one from `Prompt.parser()`."""

    def __init__(
        self,
        capabilities: TemplateCapabilities,
        tools: Mapping[str, Schema],
        completion: CompletionRequest,
        *,
        respell_names: bool = False,
        stop_at_malformed: bool = False,
    ) -> None:
        self._parser = FormatParser(
            capabilities.format,
            tools,
            completion.start,
            respell_names=respell_names,
            stop_at_malformed=stop_at_malformed,
        )
        self._escaper = capabilities.escaper
        self._restore = TokenRestorer(capabilities.escaper) if completion.escaped else None
        self._assistant_prefix, self._suffix = completion.constraint.assistant_prefix, completion.constraint.suffix

    def feed(self, text: str) -> list[Event]:
        """Return the events that this piece of text completes. How the text is split does not change the result."""
        text, self._assistant_prefix = self._assistant_prefix + text, ""
        return self._postprocess(self._parser.feed(text))

    def finish(self, reason: str | None = "stop") -> list[Event]:
        """Return the last events, ending in a Finish. An open call is aborted unless the model stopped by itself."""
        reason = finish_reason(reason)
        return self.feed(self._suffix if reason == "stop" else "") + self._postprocess(self._parser.finish(reason))

    def _postprocess(self, events: list[Event]) -> list[Event]:
        """Give each call an id, and restore any escaped special tokens."""
        for event in events:
            if type(event) is CallStart:
                event.id = secrets.token_hex(12)
        return self._restore(events) if self._restore else events


class TurnParser(Parser):
    """The server's parser. It exposes its state, from which the server decides whether to retry or continue."""

    @property
    def state(self) -> FormatParser:
        return self._parser

    def restore_tokens(self) -> None:
        """Start restoring special tokens. Call this if a later generation's prompt holds an escaped token."""
        self._restore = self._restore or TokenRestorer(self._escaper)


class TokenRestorer:
    """Undoes the escaping of special tokens that the model copied from its prompt.

    Such a token may be split across events, so each run of text events of one type goes through a scanner.
    """

    def __init__(self, escaper: TokenEscaper) -> None:
        self._markers = escaper.escaped
        self._passed: list[Event] = []
        self._kind: type[Piece] | None = None  # The event type of the current run.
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
