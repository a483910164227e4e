"""Collects the parser's events and call records, and drops the whitespace that belongs to the chat template.

All positions in a call's record are offsets in the text that the parser was fed.
"""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from toolcall_proxy.core.events import (
    Arguments,
    CallAborted,
    CallEnd,
    CallStart,
    Event,
    Reasoning,
    Repair,
    RepairKind,
    Text,
)
from toolcall_proxy.formats.definition import CallSyntax, Format

_CODE_INDENTS = ("    ", "\t")
_BLANK_LINE = re.compile(r"\n[ \t\r]*\n")
_BACKTICKS = re.compile(r"`{1,64}")
_CLOSING_QUOTES = {'"': '"', "“": "”", "„": "“", "«": "»", "「": "」", "『": "』"}
# These marks are also apostrophes, so they open a quotation only directly before the call.
_CLOSING_SINGLE_QUOTES = {"'": "'", "‘": "’"}
_QUOTE = re.compile(f"[{''.join({*_CLOSING_QUOTES, *_CLOSING_QUOTES.values()})}]")


@dataclass(slots=True)
class ArgumentSpan:
    """The place of one top-level argument's value in the text."""

    key: str
    start: int  # The value starts directly after the key's colon or opener.
    # The position after the value and its closer. It is None while the value is open, or if the call broke in it.
    end: int | None = None
    broken_json: bool = False  # The value began as the array or object that the schema demands, and then broke.


class Ambiguity(NamedTuple):
    """A place that can be read in more than one way, such as a marker inside a value."""

    value_start: int  # The text before this position can be read in only one way.
    position: int


@dataclass(slots=True)
class ParsedCall:
    """What the parser knows about one call, whether it is complete, malformed or cut by the length limit."""

    family: Format  # The format whose markers the call was written with.
    start: int  # Where the header begins, inside any wrapper or section.
    syntax: CallSyntax | None = None  # This is None until the header has been read.
    continues_list: bool = False  # The call shares its opener with the previous call.
    status: Literal["open", "complete", "malformed", "cut"] = "open"
    name: str = ""
    respelled: bool = False  # The model wrote the name with other case or separators, or with a prefix.
    body: int | None = None  # Where the arguments begin.
    arguments: list[ArgumentSpan] = field(default_factory=list)
    ambiguities: list[Ambiguity] = field(default_factory=list)  # There is at most one for each value.
    end: int | None = None  # The position after the closer. It is None unless the call is complete.
    fault: int = 0  # The position up to which a malformed call was read.

    @property
    def format(self) -> Format:
        """The format that the call was written in, reduced to the one call syntax that the call used."""
        return replace(self.family, call=(self.syntax or self.family.call[0],))


class Emitter:
    """Receives everything that the readers find.

    Prose comes in segments, which are separated by reasoning markers, content wrappers and calls. Whitespace at the
    edge of a segment may be the template's and not the model's, so it is held until the next text or marker decides
    that.
    """

    call: ParsedCall  # The call that is being read.

    def __init__(self, *, trim_spaces: bool = False) -> None:
        self.events: list[Event] = []
        # There is one record for each call that was completed, cut or found malformed.
        self.calls: list[ParsedCall] = []
        self.complete_calls = 0
        self.calls_start = 0  # Where the first call's markup begins, with its wrapper or section.
        # Whether the last aborted call was malformed, and not merely cut.
        self.malformed = False
        # The start and end of each block of reasoning, without its markers. An open block has no end.
        self.reasoning_spans: list[tuple[int, int | None]] = []
        self.remains_start: int | None = None  # See `FormatParser.remains_start`.
        self.in_call = False
        self.blank = True  # The segment holds nothing but whitespace so far.
        self._trim_spaces = trim_spaces
        self.reasoning = False
        self._kind: type[Text | Reasoning] = Text
        self._space: list[str] = []  # The trailing whitespace that is being held.
        self.held = 0  # The length of that whitespace.
        self._paragraph = Paragraph()
        # The prose that `_paragraph` does not reflect yet. It is brought up to date only when it is needed.
        self._untracked: list[str] = []
        self._first_segment = True
        self._trim_newlines = False
        self._has_content = False

    def write(self, text: str) -> None:
        """Emits prose as reasoning or as content, and holds back its trailing whitespace."""
        words = text.rstrip()
        if words:
            sent = self._with_held_space(words) if self._space or self.blank else words
            self._untracked.append(sent)
            self.events.append(self._kind(sent))
        if len(words) < len(text):
            self._space.append(text[len(words) :])
            self.held += len(text) - len(words)

    @property
    def indent(self) -> str | None:
        """The whitespace that the current line holds so far, or None if the line holds any other text."""
        _, newline, indent = "".join(self._space).rpartition("\n")
        return "" if self.blank else indent if newline else None

    @property
    def paragraph(self) -> "Paragraph":
        """The Markdown state at the place that the prose has reached. Directly after a call the state is empty."""
        if self.blank and self.complete_calls:
            return Paragraph()
        self._paragraph = self._paragraph.after("".join(self._untracked))
        self._untracked.clear()
        return self._paragraph.after("".join(self._space))

    def begin(self, kind: type[Text | Reasoning]) -> None:
        """Ends the current segment, and begins a segment of reasoning or of content."""
        self._flush(keep_spaces=True)
        self._kind, self.reasoning = kind, kind is Reasoning
        self._new_segment(trim_newlines=True)

    def skip_calls(self) -> None:
        """Ends the segment at a place where calls stood."""
        self._flush(keep_spaces=not self._trim_spaces)
        self._new_segment(trim_newlines=not self._has_content)

    def start_call(self, name: str) -> None:
        self._flush(keep_spaces=not self._trim_spaces)
        self.events += CallStart(name), Arguments("{")
        self.in_call = True

    def begin_argument(self, key: str, position: int) -> ArgumentSpan:
        self.call.arguments.append(span := ArgumentSpan(key, position))
        return span

    def arguments(self, text: str) -> None:
        self.events.append(Arguments(text))

    def end_call(self, position: int) -> None:
        self.events += Arguments("}"), CallEnd()
        self.in_call = False
        call = self.call
        call.status, call.end = "complete", position
        self.calls.append(call)
        self.call = ParsedCall(call.family, position, call.syntax, continues_list=True)
        self.complete_calls += 1
        self.skip_calls()

    def abort_call(self, *, cut: bool) -> None:
        if self.in_call:
            self.events.append(CallAborted(cut))
        self.in_call, self.malformed = False, not cut
        self.call.status = "cut" if cut else "malformed"
        self.calls.append(self.call)
        self.repair("cut_call" if cut else "malformed_call")

    def repair(self, kind: RepairKind) -> None:
        self.events.append(Repair(kind))

    def ambiguous(self, value_start: int, position: int) -> None:
        """Records an ambiguous place.

        The repair event is emitted once for each call, before the first text that may be wrong.
        """
        places = self.call.ambiguities
        if not places:
            self.repair("doubtful_value")
        if not places or places[-1].value_start != value_start:
            places.append(Ambiguity(value_start, position))

    def finish(self) -> None:
        if self.reasoning:
            self._flush(keep_spaces=True)
        elif self._space and (self._first_segment or not self.blank):
            self.events.append(Text("".join(self._space)))

    def _with_held_space(self, words: str) -> str:
        words = "".join(self._space) + words
        self._space.clear()
        self.held = 0
        if self.blank:
            words = words.lstrip("\n") if self._trim_newlines else words
        self.blank = False
        self._has_content |= self._kind is Text
        return words

    def _flush(self, *, keep_spaces: bool) -> None:
        """Emits the held spaces.

        The newlines after them stay held, since a call that turns out malformed becomes text again.
        """
        if keep_spaces and self._space and not self.blank:
            space = "".join(self._space)
            if kept := space.rstrip("\n"):
                self.events.append(self._kind(kept))
                self._space[:] = [space[len(kept) :]]
                self.held -= len(kept)

    def _new_segment(self, *, trim_newlines: bool) -> None:
        self._space.clear()
        self.held = 0
        self.blank = True
        self._first_segment = False
        self._paragraph = Paragraph()
        self._untracked.clear()
        self._trim_newlines = trim_newlines


class Paragraph(NamedTuple):
    """Tracks the Markdown that makes a marker an example: an indented block, a blockquote, a quotation or a span."""

    line: str = ""  # The first characters of the current line.
    last: str = ""  # The last character of the prose.
    last_visible: str = ""  # The last character that is not whitespace.
    awaited_quote: str = ""
    backticks: str = ""  # The run of backticks that was opened on the current line, and is not closed yet.

    def after(self, text: str) -> "Paragraph":
        """Returns the state after more prose. A run of whitespace must come in one piece."""
        _, newline, line = text.rpartition("\n")
        *earlier, paragraph = _BLANK_LINE.split(text)
        awaited = "" if earlier else self.awaited_quote
        for quote in _QUOTE.findall(paragraph):
            awaited = "" if quote == awaited else awaited or _CLOSING_QUOTES.get(quote, "")
        backticks = "" if newline else self.backticks
        for run in _BACKTICKS.findall(line):
            backticks = "" if run == backticks else backticks or run
        last, last_visible = text[-1:] or self.last, text.rstrip()[-1:] or self.last_visible
        return Paragraph((line if newline else self.line + line)[:4], last, last_visible, awaited, backticks)

    @property
    def code_span(self) -> str:
        """The backticks that would close a code span begun on this line. A code block's fence begins no span."""
        return "" if len(self.backticks) >= 3 and self.line.lstrip(" ").startswith("`") else self.backticks

    @property
    def indented(self) -> bool:
        return self.line.startswith(_CODE_INDENTS)

    @property
    def in_blockquote(self) -> bool:
        return self.line.lstrip(" ").startswith(">")

    @property
    def closing_quote(self) -> str:
        """The mark that would end the open quotation, or an empty string if no quotation is open."""
        return self.awaited_quote or _CLOSING_SINGLE_QUOTES.get(self.last, "")

    @property
    def begins_quotation(self) -> bool:
        return bool(self.closing_quote) and self.last in _CLOSING_QUOTES | _CLOSING_SINGLE_QUOTES
