"""Finds signs that a value was not written as the model meant it, although it could be read.

There are two signs: the format's own markers in a value that nothing escapes, and backslashes that a quoted string
should have doubled. These checks only look at a string, so any reader can use them.
"""

import functools
import re
from typing import Literal

import regex

from toolcall_proxy.formats.definition import Format
from toolcall_proxy.parsing.lexer.patterns import escape_any_bars, marker_pieces, value_marker_pieces

_EDGE = 100  # How many characters at each end of a value are searched for a misspelt marker.
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_DRIVE = re.compile(r"[A-Za-z]:\\(?!\\)")
_ONLY_A_PATH = re.compile(r"[A-Za-z]:(?:\\[\\abfnrtv]\w[\w.$-]*(?: [\w.$-]+)?)+")
# This matches a regular expression's word boundary, or a LaTeX command such as \frac. Neither is meant as a control
# character.
_BOUNDARY_OR_COMMAND = re.compile(r"\\(?:b|[afv][a-z]{2})")
_UNUSUAL_ESCAPE = re.compile(r"""\\[^"'/nrtu]""")


class MarkerDetector:
    """Looks for the tags that stand around calls and values, and for misspellings of them."""

    def __init__(self, format: Format) -> None:
        self._value_pieces = value_marker_pieces(format)
        self._search = re.compile("|".join(map(escape_any_bars, marker_pieces(format))) or "(?!)").search

    def finds_call(self, text: str) -> bool:
        """Whether text between calls holds both a marker and what could be an argument."""
        return bool(self._search(text)) and ("{" in text or any(piece in text for piece in self._value_pieces))

    def find_misspelt(self, value: str) -> int | None:
        """Returns the offset of a misspelt value marker, or None.

        Such a marker counts only at either end of the value, since XML is full of similar tags.
        """
        first, last = value[:_EDGE].lstrip(), value[-_EDGE:].rstrip()
        if first.startswith("<") and self._misspelt.match(first):
            return 0
        tag = max(last.rfind("<"), 0)
        if last.endswith(">") and self._misspelt.fullmatch(last, tag):
            return max(0, len(value) - _EDGE) + tag
        return None

    @functools.cached_property
    def _misspelt(self) -> "regex.Pattern[str]":
        """Matches a value's tag with at most one edit, or two edits if the tag is longer than ten characters."""
        tags = (piece for piece in self._value_pieces if piece.endswith(">"))
        return regex.compile("|".join(f"(?:{regex.escape(tag)}){{e<={1 + (len(tag) > 10)}}}" for tag in tags) or "(?!)")


@functools.lru_cache(maxsize=256)
def marker_detector(format: Format) -> MarkerDetector:
    return MarkerDetector(format)


def judge_escapes(written: str, *, unknown: bool, python: bool) -> Literal["clear", "ambiguous", "malformed"]:
    """Decides whether a string's backslashes may have been meant literally, as in a Windows path or in LaTeX.

    `written` is the text between the quotes, and `unknown` says that it holds an escape which its notation lacks. Such
    an escape shows that the model did not double a backslash, so each known escape in the string could be meant in two
    ways.
    """
    if not unknown:
        single = written.replace("\\\\", "")
        plausible = _BOUNDARY_OR_COMMAND.search(single) or ("\\" in single and _ONLY_A_PATH.fullmatch(written))
        return "ambiguous" if plausible else "clear"
    letters = set(_ESCAPE.findall(written))
    rare = letters.intersection("abfv" if python else "bf")
    control = rare or letters.intersection("nrt01234567" if python else "nrt")
    if rare or (control and _DRIVE.match(written)):
        return "malformed"
    return "ambiguous" if control or letters.intersection("\\" if python else "\\'") else "clear"


def first_unusual_escape(written: str) -> int:
    """The offset of the first escape that ordinary text does not need, or 0 if there is none."""
    found = _UNUSUAL_ESCAPE.search(written.replace("\\\\", "  "))
    return found.start() if found else 0
