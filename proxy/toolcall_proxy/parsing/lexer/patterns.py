"""Sets of markers, compiled to regular expressions for the scanner.

A marker is a delimiter such as `<tool_call>`, and a hole is a variable part of a marker, such as `{name}`. Every marker
has a bounded length. Text that is held back as a possible marker can therefore be matched again with each delta, and
parsing still takes linear time.
"""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

import regex

from toolcall_proxy.formats.definition import HOLE, Format, lead

Hit = regex.Match[str]
Finder = Callable[..., re.Match[str] | None]

SPACE = r"[ \t\r\n]{0,1000}+"
NAME = r"[\w$@-][^\s<>\[\]{}()\"'`,;=]{0,255}"
_HOLES = {
    "id": r"[\w-]{1,64}+",
    "index": r"\d{1,9}+",
    "ordinal": r"\d{1,9}+",
    "type": r"(?P<type>[^\n<>\"]{1,64}+)",
    "is_string": r"(?P<is_string>true|false)",
    "any": r"[^\n<>]{0,64}",
}
_TOKEN = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]|`+|\w+|\S")
# Models sometimes double a marker's bars, or write the full-width bar in ASCII. A pattern "with any bars" accepts both.
_BARS = {"|": r"\|{1,2}", "｜": "[|｜]{1,2}"}
# Searching for this many of a marker's first characters is enough to keep HTML and source code on the fast path.
_TRIGGER_LENGTH = 4
_SHORTEST_PIECE = 4  # A shorter piece of a marker, such as `/>`, is common in ordinary text.
_TAG = re.compile(r"<[^<>\n]+>?")
_MAX_CACHED_TAG_LENGTH = 80
_MAX_CACHED_DECISIONS = 256
_CONCURRENT = False  # Otherwise `regex` releases the GIL for each match, which makes a short match a quarter slower.


class Pattern(NamedTuple):
    """A marker given as a regular expression, with the fixed text that all its matches begin with."""

    source: str
    start: str = ""


END = Pattern(r"\Z")
ANY_TAG = Pattern(r"<[^\s<>/][^\s<>]{0,63}+(?: \w{1,32}+)?+>", "<")
ANY_CLOSING_TAG = Pattern(r"</[^<>\n]{1,64}+>", "</")


def exactly(text: str) -> Pattern:
    return Pattern(regex.escape(text), text)


def with_any_bars(text: str) -> Pattern:
    return Pattern(escape_any_bars(text), text)


def escape_any_bars(text: str) -> str:
    """Escapes text for a regular expression in which its bars may be doubled or in ASCII."""
    return "".join(_BARS.get(character) or re.escape(character) for character in text)


def with_holes_and_any_bars(spelling: str) -> Pattern:
    return _pattern(spelling, escape_any_bars)


def source_of(spelling: str) -> str:
    """The regular expression for a marker's spelling, with its holes and with any bars."""
    return with_holes_and_any_bars(spelling).source


def in_sequence(*choices: Iterable[str]) -> Pattern:
    """A pattern for one marker from each list in turn, with any bars, and any whitespace between the markers."""
    sources = ("|".join(map(source_of, markers)) or "(*FAIL)" for markers in choices)
    return Pattern(SPACE.join(f"(?:{source})" for source in sources))


def tokens_of(*markers: str) -> list[str]:
    """The distinct tokens of the markers, longest first."""
    found = (text for marker in markers for text in split_tokens(marker))
    return sorted(dict.fromkeys(found), key=len, reverse=True)


def split_tokens(marker: str) -> list[str]:
    """Splits a marker into its tags, words and punctuation marks, and leaves out its holes."""
    return _TOKEN.findall(HOLE.sub("\n", marker))


def token(text: str) -> Pattern:
    """A pattern for one token of a marker. A word must not be the beginning of a longer word."""
    return Pattern(regex.escape(text) + (r"(?!\w)" if text[-1].isalnum() else ""))


def endings(marker: str) -> list[Pattern]:
    """Patterns for what is left of a marker's first tag if its beginning is lost, longest first.

    The tag is cut before a word or a punctuation mark.
    """
    tag = lead(marker)
    cuts = [cut.start() for cut in re.finditer(r"\w+|\S", tag)][1:] if tag.startswith("<") else []
    return [Pattern(r"[|｜]?" + regex.escape(tag[cut:])) for cut in cuts]


def loosely(text: str) -> str:
    """A regular expression for the text with any of its tokens left out."""
    return SPACE.join(f"(?:{token(piece).source})?" for piece in split_tokens(text))


def value_marker_pieces(format: Format) -> set[str]:
    """The fixed pieces, mostly tags, of the markers around a value."""
    quotes = [format.strings.quote] if format.strings else []
    return _pieces([*(format.argument.open + format.argument.close if format.argument else ()), *quotes])


def marker_pieces(format: Format) -> list[str]:
    """The fixed pieces, mostly tags, of the markers around values, calls and groups of calls."""
    around_calls = (marker for pair in (format.group, *format.call) if pair for marker in pair.open + pair.close)
    return sorted(value_marker_pieces(format) | _pieces(around_calls))


class Markers:
    """A set of markers, grouped by kind.

    A hit's `lastgroup` is the name of its kind, and where two kinds match, the earlier kind wins. A set is compiled at
    its first use, since a format has many sets and most answers need few of them.
    """

    # Subclasses turn these on. See `Next` and `CallMarkers`.
    after_space = False
    any_bars = False

    def __init__(self, **kinds: Iterable[str | Pattern]) -> None:
        escape = _escape_noting_bars if self.any_bars else regex.escape
        self._kinds = {
            kind: [_pattern(marker, escape) for marker in _longest_first(markers)] for kind, markers in kinds.items()
        }

    def decide(self, text: str, at: int) -> tuple[bool, Hit | None]:
        """Returns whether no further text can change the match at this offset, and if so, the match."""
        # A tag usually ends a delta, so the same short texts come again and again. In a format with long tags, such as
        # DeepSeek's, caching their matches halves the cost of a short call, by about 6 µs a delta.
        if len(text) <= _MAX_CACHED_TAG_LENGTH and text.endswith(">"):
            return self._decide_cached(text, at)
        return self._decide(text, at)

    @cached_property
    def match(self) -> Callable[[str, int, None, bool], Hit | None]:
        """Matches at an offset, as if the text were complete."""
        return regex.compile(self._source(END.source)).match

    @cached_property
    def trigger(self) -> Finder:
        """Finds, as group 1, the next place where a marker may begin.

        It uses `re`, which takes 0.1 µs for this search, where `regex` takes ten times as long.
        """
        starts = {pattern.start[:_TRIGGER_LENGTH] for patterns in self._kinds.values() for pattern in patterns}
        return re.compile(f"({'|'.join(map(_or_prefix_at_end, sorted(starts))) or '(?!)'})").search

    def last(self, text: str) -> str | None:
        """The kind of the marker that the text ends in, ignoring trailing whitespace."""
        hit = self._search_last(text)
        return hit.lastgroup if hit else None

    def _decide(self, text: str, at: int) -> tuple[bool, Hit | None]:
        if self._undecided(text, at, None, _CONCURRENT, True):
            return False, None
        return True, self.match(text, at, None, _CONCURRENT)

    @cached_property
    def _decide_cached(self) -> Callable[[str, int], tuple[bool, Hit | None]]:
        return lru_cache(_MAX_CACHED_DECISIONS)(self._decide)

    @cached_property
    def _undecided(self) -> Callable[[str, int, None, bool, bool], Hit | None]:
        """Gives a partial match wherever more text could change what `match` finds, and no match elsewhere."""
        return regex.compile(self._source(r"[\s\S]") + "(*FAIL)").match

    @cached_property
    def _search_last(self) -> Callable[[str], Hit | None]:
        return regex.compile(self._source(END.source) + r"\s*\Z").search

    def _source(self, end: str) -> str:
        kinds = (
            f"(?P<{kind}>{'|'.join(end if pattern is END else pattern.source for pattern in patterns)})"
            for kind, patterns in self._kinds.items()
            if patterns
        )
        # `lastgroup` ranks a repeated group name by its last place, so the kinds are named again after the holes.
        names = "".join(f"(?P<{name}>)" for name in ("name", "key", "type", "is_string", "damaged", *self._kinds))
        space = f"({SPACE})" if self.after_space else ""
        return f"{space}(?:{'|'.join(kinds) or '(*FAIL)'})(?:{names}){{0}}"


NO_MARKERS = Markers()


class Next(Markers):
    """Markers that may stand next, after any whitespace. A hit includes that whitespace, as its group 1."""

    after_space = True


class CallMarkers(Markers):
    """Markers of a call, which also match with damaged bars. The group `damaged` of such a hit is set."""

    any_bars = True


class NextInCall(Next):
    """Markers of a call that may stand next, after any whitespace."""

    any_bars = True


def _pieces(markers: Iterable[str]) -> set[str]:
    pieces = (piece for marker in markers for piece in (lead(marker), *_TAG.findall(HOLE.sub("\n", marker))))
    return {piece for piece in pieces if len(piece) >= _SHORTEST_PIECE}


def _longest_first(markers: Iterable[str | Pattern]) -> list[str | Pattern]:
    """Keeps the order, but puts a spelling after the longer spellings that begin with it."""
    listed = [*markers]
    spellings = [marker.strip() for marker in listed if isinstance(marker, str)]

    def rank(marker: str | Pattern) -> int:
        return sum(other.startswith(marker.strip()) for other in spellings) if isinstance(marker, str) else 1

    return sorted(listed, key=rank)


def _escape_noting_bars(text: str) -> str:
    """Like `escape_any_bars`, but a damaged bar sets the group `damaged`."""
    bars = {bar: f"(?:[{bar}](?![|｜])|(?P<damaged>{source}))" for bar, source in _BARS.items()}
    return "".join(bars.get(character) or re.escape(character) for character in text)


def _or_prefix_at_end(start: str) -> str:
    """A regular expression for the text, or for any beginning of it at the end of the input."""
    rest = f"(?:{_or_prefix_at_end(start[1:])}|\\Z)" if start[1:] else ""
    return escape_any_bars(start[:1]) + rest


def _pattern(marker: str | Pattern, escape: Callable[[str], str]) -> Pattern:
    """Compiles a spelling, so that any whitespace matches in place of its own and before each tag.

    Whitespace at the ends of the spelling is left to the readers.
    """
    if isinstance(marker, Pattern):
        return marker
    parts = HOLE.split(marker.strip())
    source = _literal(parts[0], escape, first=True)
    for hole, text in zip(parts[1::2], parts[2::2], strict=True):
        source += _hole(hole, text[:1]) + _literal(text, escape, first=False)
    if marker.endswith(" ") and source:
        source += " ?+"
    return Pattern(source, re.split(r"\s|(?<=.)<", parts[0])[0])


def _literal(text: str, escape: Callable[[str], str], *, first: bool) -> str:
    pieces = re.split(r"\s+|(?<=.)(?=<)" if first else r"\s+|(?=<)", text)
    return SPACE.join(map(escape, pieces)).replace(SPACE * 2, SPACE)


def _hole(hole: str, follower: str) -> str:
    """The regular expression for a hole. `follower` is the character after the hole in the marker."""
    if hole == "key" or (hole == "name" and follower in ('"', "'", ">")):
        quote = follower if follower in "\"'" else ""
        padding = r"\s{0,16}+" if hole == "key" else ""
        return rf"(?P<{hole}>{padding}[^\s<>/\"'][^\n<>{quote}]{{0,255}}+)"
    if hole == "name":
        may_backtrack = follower and re.fullmatch(NAME, "a" + follower)
        return f"(?P<name>{NAME}{'' if may_backtrack else '+'})"
    return _HOLES.get(hole, "")
