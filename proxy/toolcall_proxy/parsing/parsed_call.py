"""The parser's record of one attempt at a call. All positions are offsets in the text that the parser was fed."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from toolcall_proxy.formats.definition import CallSyntax, Format


@dataclass(slots=True)
class ArgumentSpan:
    """Where the value of one top-level argument stands."""

    key: str
    start: int  # Directly after the key's colon or opener.
    end: int | None = None  # After the value and its closer. None while the value is open, or if the call broke in it.
    broken_json: bool = False  # The value began as the array or object that the schema demands, and then broke.


class Ambiguity(NamedTuple):
    """A place that has more than one reading, such as a marker inside a value."""

    value_start: int  # The text before this position has only one reading.
    position: int


@dataclass(slots=True)
class ParsedCall:
    family: Format  # The format whose markers the call was written with.
    start: int  # Where its header begins, inside any wrapper or section.
    syntax: CallSyntax | None = None  # None until the header has been read.
    continues_list: bool = False  # It shares its opener with the call before it.
    status: Literal["open", "complete", "malformed", "cut"] = "open"
    name: str = ""
    respelled: bool = False  # The model wrote the name with other case or separators, or with a prefix.
    body: int | None = None  # Where its arguments begin.
    arguments: list[ArgumentSpan] = field(default_factory=list)
    ambiguities: list[Ambiguity] = field(default_factory=list)  # At most one for each value.
    end: int | None = None  # After its closer. None unless the call is complete.
    fault: int = 0  # How far a malformed call was read.

    @property
    def format(self) -> Format:
        """The call's family, with only the syntax that the call was written in."""
        return replace(self.family, call=(self.syntax or self.family.call[0],))
