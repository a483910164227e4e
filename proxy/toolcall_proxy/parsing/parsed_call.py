"""The parser's record of one attempt at a call. All positions are offsets in the text that the parser was fed."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from toolcall_proxy.formats.definition import CallSyntax, Format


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
