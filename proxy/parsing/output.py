"""Collects the events, and decides which whitespace is the template's and not the model's."""

from proxy.core.events import Arguments, CallAborted, CallEnd, CallStart, Event, Reasoning, Repair, RepairKind, Text
from proxy.parsing.spans import NO_SPANS, Spans

_CODE_INDENTS = ("    ", "\t")


class Output:
    """Prose comes in segments. Reasoning markers, content wrappers and calls separate them."""

    def __init__(self, *, trim_spaces: bool = False, spans: Spans = NO_SPANS) -> None:
        self.events: list[Event] = []
        self.spans = spans
        self._doubted = False  # The open call has a doubtful value.
        self.calls = 0
        self.in_call = False
        self.blank = True  # The segment holds nothing but whitespace so far.
        self._trim_spaces = trim_spaces
        self.reasoning = False
        self._kind: type[Text | Reasoning] = Text
        self._space: list[str] = []  # Trailing whitespace, held until the next text shows whether it is the template's.
        self.held = 0  # The length of that whitespace.
        self._line_indented = False
        self._first_segment = True
        self._trim_newlines = False
        self._answered = False

    def write(self, text: str) -> None:
        words = text.rstrip()
        if words:
            sent = self._after_space(words) if self._space or self.blank else words
            if "\n" in sent:
                self._line_indented = sent.startswith(_CODE_INDENTS, sent.rindex("\n") + 1)
            self.events.append(self._kind(sent))
        if len(words) < len(text):
            self._space.append(text[len(words) :])
            self.held += len(text) - len(words)

    @property
    def indent(self) -> str | None:
        """The whitespace that the current line holds so far, or None if it holds more than that."""
        _, newline, indent = "".join(self._space).rpartition("\n")
        return "" if self.blank else indent if newline else None

    @property
    def indented(self) -> bool:
        """Whether the current line is indented like a Markdown code block. Directly after a call, none is."""
        if self.blank and self.calls:
            return False
        _, newline, indent = "".join(self._space).rpartition("\n")
        return indent.startswith(_CODE_INDENTS) if newline or self.blank else self._line_indented

    def begin(self, kind: type[Text | Reasoning]) -> None:
        """Ends the segment, and begins one of reasoning or of answer."""
        self._flush(keep_spaces=True)
        self._kind, self.reasoning = kind, kind is Reasoning
        self._new_segment(trim_newlines=True)

    def skip_calls(self) -> None:
        """Ends the segment at a place where calls stood."""
        self._flush(keep_spaces=not self._trim_spaces)
        self._new_segment(trim_newlines=not self._answered)

    def start_call(self, name: str) -> None:
        self._flush(keep_spaces=not self._trim_spaces)
        self.events += CallStart(name), Arguments("{")
        self.in_call = True
        self.spans.set_name(name)

    def arguments(self, text: str) -> None:
        self.events.append(Arguments(text))

    def end_call(self) -> None:
        self.events += Arguments("}"), CallEnd()
        self.in_call = self._doubted = False
        self.spans.end_call(complete=True)
        self.calls += 1
        self.skip_calls()

    def abort_call(self, *, cut: bool) -> None:
        if self.in_call:
            self.events.append(CallAborted(cut))
        self.in_call = self._doubted = False
        self.spans.end_call(complete=False)
        self.repair("cut_call" if cut else "malformed_call")

    def repair(self, kind: RepairKind) -> None:
        if kind == "doubtful_value":  # It is reported once a call, before the first text that may be wrong.
            self.spans.doubt()
            if self._doubted:
                return
            self._doubted = True
        self.events.append(Repair(kind))

    def finish(self) -> None:
        if self.reasoning:
            self._flush(keep_spaces=True)
        elif self._space and (self._first_segment or not self.blank):
            self.events.append(Text("".join(self._space)))

    def _after_space(self, words: str) -> str:
        words = "".join(self._space) + words
        self._space.clear()
        self.held = 0
        if self.blank:
            words = words.lstrip("\n") if self._trim_newlines else words
            self._line_indented = words.startswith(_CODE_INDENTS)
        self.blank = False
        self._answered |= self._kind is Text
        return words

    def _flush(self, *, keep_spaces: bool) -> None:
        """Sends the held spaces. The newlines after them stay held, since a call that breaks becomes text again."""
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
        self._trim_newlines = trim_newlines
