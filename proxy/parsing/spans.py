"""Where each call and each of its values stands in the raw text, so that a faulty part can be written again.

All positions are offsets in the text that the parser was fed. Spans are recorded only on request.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from proxy.formats.schema import CallSyntax, Format
from proxy.parsing.scanner import Scanner

Path = tuple[str | int, ...]


@dataclass(slots=True, eq=False)
class ValueSpan:
    """A call's arguments, a member of an object, or an item of an array."""

    path: Path
    start: int  # Where its key begins, with the whitespace before that.
    key: tuple[int, int] | None = None  # The key's own characters.
    value: int | None = None  # Where the value begins, with the whitespace before it.
    inside: int | None = None  # Where its members begin, if it is an object or an array.
    end: int | None = None  # After the value and its closer. None while it is open, or if it broke.
    members: list["ValueSpan"] = field(default_factory=list)

    def find(self, path: Path) -> "ValueSpan | None":
        """The value at a path within these arguments. Of a repeated key, it is the last."""
        if path == self.path:
            return self
        step = path[: len(self.path) + 1]
        member = next((one for one in reversed(self.members) if one.path == step), None)
        return member.find(path) if member else None


@dataclass(slots=True, eq=False)
class CallSpan:
    opening: int  # Where its wrapper or section begins, if it is the first call in that. Otherwise its `start`.
    start: int
    format: Format  # Its only call syntax is the one that this call was written in.
    continues_list: bool = False  # It shares its opener with the call before it.
    name: str = ""
    arguments: ValueSpan | None = None
    doubtful: list[Path] = field(default_factory=list)
    end: int | None = None  # After its closer. None unless the call is complete.


class Spans:
    """The readers report each step as they reach it. Made with no scanner, it records nothing."""

    def __init__(self, scan: Scanner | None = None) -> None:
        self._scan = scan
        self.ended: list[CallSpan] = []  # One for each call that was completed, cut or found malformed.
        self.current: CallSpan | None = None
        self.reasoning_end: int | None = None  # Where the last reasoning ends, before its closer.
        self._open: list[ValueSpan] = []

    def call(self, index: int) -> CallSpan | None:
        """The call at this index, which may still be open."""
        return self.ended[index] if index < len(self.ended) else self.current if index == len(self.ended) else None

    @property
    def recording(self) -> bool:
        return bool(self._open)

    def within(self, scan: Scanner) -> "Spans":
        """For a second reader of the open value's text, which adds the members that it finds there."""
        inner = Spans(scan)
        inner._open = self._open[-1:]
        return inner

    def end_reasoning(self) -> None:
        if self._scan:
            self.reasoning_end = self._scan.position

    def begin_call(self, format: Format, opening: int) -> None:
        if self._scan:
            self.current, self._open = CallSpan(opening, self._scan.position, replace(format, call=format.call[:1])), []

    def set_syntax(self, syntax: CallSyntax) -> None:
        if self.current:
            self.current.format = replace(self.current.format, call=(syntax,))

    def set_name(self, name: str) -> None:
        if self.current:
            self.current.name = name

    def begin_arguments(self, at: int) -> None:
        if self.current:
            self.current.arguments = ValueSpan((), at, value=at)
            self._open = [self.current.arguments]

    def begin_members(self) -> None:
        if self._open and self._scan:
            self._open[-1].inside = self._scan.position

    def begin_member(self, key: str | None, start: int, key_span: tuple[int, int] | None = None) -> None:
        """An item of an array has no key."""
        if self._open:
            parent = self._open[-1]
            parent.members.append(
                ValueSpan((*parent.path, len(parent.members) if key is None else key), start, key_span)
            )
            self._open.append(parent.members[-1])

    def begin_value(self, at: int) -> None:
        if self._open:
            self._open[-1].value = at

    def end_value(self, at: int) -> None:
        if self._open:
            self._open.pop().end = at

    def doubt(self) -> None:
        """Notes the value that was begun last."""
        if self.current:
            value = self.current.arguments
            while value and value.members:
                value = value.members[-1]
            self.current.doubtful.append(value.path if value else ())

    def end_call(self, *, complete: bool) -> None:
        if self._scan and (call := self.current):
            at = self._scan.position
            call.end = at if complete else None
            self.ended.append(call)
            self.current, self._open = CallSpan(at, at, call.format, continues_list=True), []


NO_SPANS = Spans()
