"""Finds a format's own markers in raw values. Nothing escapes such a value, so a marker in it is ambiguous."""

import re
from collections.abc import Iterable
from functools import cached_property

import regex

from proxy.formats.schema import HOLE, Format, lead
from proxy.parsing.markers import escape_any_bars

_SHORTEST_PIECE = 4  # Anything shorter, such as `/>`, is common in ordinary text.
_TAG = re.compile(r"<[^<>\n]+>?")
_EDGE = 100


class MarkerDetector:
    """Looks for the tags that stand around calls and values, and for misspellings of them."""

    def __init__(self, format: Format) -> None:
        quotes = [format.strings.quote] if format.strings else []
        self._of_values = _pieces([*(format.argument.open + format.argument.close if format.argument else ()), *quotes])
        frames = (marker for pair in (format.group, *format.call) if pair for marker in pair.open + pair.close)
        self.pieces = sorted(self._of_values | _pieces(frames))
        self._search = re.compile("|".join(map(escape_any_bars, self.pieces)) or "(?!)").search

    def finds_call(self, text: str) -> bool:
        """Whether text between calls holds both a marker and what could be an argument."""
        return bool(self._search(text)) and ("{" in text or any(piece in text for piece in self._of_values))

    def find_misspelt(self, value: str) -> int | None:
        """The offset of a misspelt marker. One counts only at either end of the value, since XML is full of them."""
        first, last = value[:_EDGE].lstrip(), value[-_EDGE:].rstrip()
        if first.startswith("<") and self._misspelt.match(first):
            return 0
        tag = max(last.rfind("<"), 0)
        if last.endswith(">") and self._misspelt.fullmatch(last, tag):
            return max(0, len(value) - _EDGE) + tag
        return None

    @cached_property
    def _misspelt(self) -> "regex.Pattern[str]":
        tags = (piece for piece in self._of_values if piece.endswith(">"))
        return regex.compile("|".join(f"(?:{regex.escape(tag)}){{e<={1 + (len(tag) > 10)}}}" for tag in tags) or "(?!)")


def _pieces(markers: Iterable[str]) -> set[str]:
    pieces = (piece for marker in markers for piece in (lead(marker), *_TAG.findall(HOLE.sub("\n", marker))))
    return {piece for piece in pieces if len(piece) >= _SHORTEST_PIECE}
