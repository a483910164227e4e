"""A format file as a frozen value. docs/format-files.md describes the keys, which are public."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

# A hole is a variable part of a marker, such as the tool's name in `<function={name}>`.
HOLE = re.compile(r"\{(name|key|id|index|ordinal|type|is_string|any|arguments|calls)\}")
DEFAULT_OBJECT = '{"name": "{name}", "arguments": {arguments}}'

Spellings = Annotated[tuple[str, ...], Meta(min_length=1)]


class Table(Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    """A table of a format file."""


class Pair(Table, frozen=True):
    """An opening and a closing marker.

    Each has one or more spellings. The first spelling is the one that is written, and the others are accepted on
    reading.
    """

    open: Spellings
    close: tuple[str, ...] = ()


# This stands in for a table that the format lacks, so that its markers can be listed without a check for None.
ABSENT = Pair(open=())


class CallSyntax(Pair, frozen=True):
    """A `[call]` table: one way in which a call is written."""

    body: Literal["json", "tagged", "elements", "python", "bare_keys"] = "json"
    object: str = ""
    list: str = ""
    separator: str = ""
    bare: bool = False

    @property
    def named(self) -> bool:
        """Whether the opener names the tool, so that the body holds only arguments."""
        return not self.object and "{name}" in self.open[0]

    @property
    def has_tags(self) -> bool:
        """Whether each argument stands between tags of its own."""
        return self.body in ("tagged", "elements")

    @property
    def unmarked(self) -> bool:
        """Whether the opener may be empty, so that no marker announces the call."""
        return not all(map(str.strip, self.open))


class Argument(Pair, frozen=True):
    """The `[argument]` table: the markers around one value in a body of tags."""

    cdata: bool = False  # MiniCPM5 may wrap a value in a CDATA section.

    @property
    def padded(self) -> bool:
        """Whether a newline at each end of a value belongs to the markers."""
        return any(spelling.endswith("\n") for spelling in self.open)


class Strings(Table, frozen=True):
    """The `[strings]` table: the token that quotes strings in bare-key notation."""

    quote: str
    typed: bool = True  # FunctionGemma quotes numbers too, so its quotes do not show a value's type.


class Format(Table, frozen=True):
    """How one family of models writes reasoning, answers and tool calls."""

    version: int = 1
    names: tuple[str, ...] = ()
    reasoning_names: tuple[str, ...] = ()
    models: str = ""
    checked: Literal["example", "template", "fixtures"] = "example"
    examples: tuple[str, ...] = ()

    reasoning: tuple[Pair, ...] = ()
    content: Pair | None = None
    hidden: Pair | None = None
    section: Pair | None = None
    wrapper: Pair | None = None
    sibling: Pair | None = None
    call: tuple[CallSyntax, ...] = ()
    argument: Argument | None = None
    strings: Strings | None = None
    message_start: str = ""
    end: tuple[str, ...] = ()
    call_id: str = ""
    id_length: Annotated[int, Meta(ge=1, le=64)] = 9
    decorated_name: str = ""  # Muse's template lists the tool `read` as `read.*`, so the model writes `read.read`.
    escaped_names: bool = False  # Kimi K3 writes & and " in names and keys as HTML entities.
    trim_spaces: bool = False

    @property
    def name(self) -> str:
        return (self.names or self.reasoning_names)[0]

    @property
    def group(self) -> Pair | None:
        """The markers around calls. A section holds all the calls of a turn, and a wrapper holds one call."""
        return self.section or self.wrapper

    @property
    def any_group(self) -> Pair | None:
        """The group, with the spellings that other generations of the model have for it."""
        group, sibling = self.group, self.sibling or ABSENT
        return group and Pair(group.open + sibling.open, group.close + sibling.close)

    @property
    def channels(self) -> bool:
        """Whether a turn is a series of messages, each with a header that gives the kind of message."""
        return bool(self.message_start)

    def markers(self) -> Iterator[str]:
        """Every spelling of every marker."""
        for pair in (*self.reasoning, self.content, self.hidden, self.any_group, *self.call, self.argument):
            if pair:
                yield from pair.open + pair.close
        yield from filter(None, (self.message_start, self.strings and self.strings.quote, *self.end))


def fill(marker: str, **holes: object) -> str:
    """Writes a marker with its holes filled in. A hole with no value stays empty."""
    return HOLE.sub(lambda hole: str(holes.get(hole[1], "")), marker)


def lead(marker: str) -> str:
    """The fixed text that a marker begins with: up to its first hole, or to the end of its first tag."""
    head, bracket, _ = HOLE.split(marker.strip())[0].partition(">")
    return head + bracket
