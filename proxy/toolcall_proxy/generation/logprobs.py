"""The logprobs and token ids that are still to be sent. They follow the text when a retry replaces its end."""

from typing import NamedTuple

from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import Delta
from toolcall_proxy.core.events import Event, Logprobs, TokenIds
from toolcall_proxy.generation.output import TurnOutput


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
