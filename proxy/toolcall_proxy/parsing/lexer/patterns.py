"""Sets of markers, compiled for the scanner.

Every marker has a bounded length. So text that is held back as a possible marker can be matched again with each
delta, and parsing still takes linear time.
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import regex

from toolcall_proxy.formats.definition import HOLE, lead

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
# Models double a marker's bars, and write the full-width bar in ASCII.
_BARS = {"|": r"\|{1,2}", "｜": "[|｜]{1,2}"}
# This much of a marker's start is enough to keep HTML and source code on the fast path.
_TRIGGER_LENGTH = 4
_MAX_SEEN = 256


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


def source_of(spelling: str) -> str:
    """The regular expression for a spelling, with any bars."""
    return _pattern(spelling, escape_any_bars).source


def in_sequence(*choices: Iterable[str]) -> Pattern:
    """One marker of each list, with any bars, and any whitespace between them."""
    sources = ("|".join(map(source_of, markers)) or "(*FAIL)" for markers in choices)
    return Pattern(SPACE.join(f"(?:{source})" for source in sources))


def tokens_of(*markers: str) -> list[str]:
    """The distinct tokens of the markers, longest first."""
    found = (text for marker in markers for text in split_tokens(marker))
    return sorted(dict.fromkeys(found), key=len, reverse=True)


def split_tokens(marker: str) -> list[str]:
    """The marker's whole tags, words and signs, in order and without its holes."""
    return _TOKEN.findall(HOLE.sub("\n", marker))


def token(text: str) -> Pattern:
    return Pattern(regex.escape(text) + (r"(?!\w)" if text[-1].isalnum() else ""))


def endings(marker: str) -> list[Pattern]:
    """What is left of a marker's first tag if its beginning is lost, cut at a word or a sign. Longest first."""
    tag = lead(marker)
    cuts = [cut.start() for cut in re.finditer(r"\w+|\S", tag)][1:] if tag.startswith("<") else []
    return [Pattern(r"[|｜]?" + regex.escape(tag[cut:])) for cut in cuts]


def loosely(text: str) -> str:
    """A regular expression for the text with any of its tokens left out."""
    return SPACE.join(f"(?:{token(one).source})?" for one in split_tokens(text))


class Markers:
    """Markers by kind; a hit's `lastgroup` is its kind, and earlier kinds win.

    A set is compiled at its first use, since a format has many sets and most answers need few.
    """

    after_space = False
    any_bars = False
    final: Collection[str] = ()  # Kinds of hit that no further text can change, so `undecided` need not be asked.
    whole: Collection[str] = ()  # Characters that are a whole marker, for the same purpose.

    def __init__(self, **kinds: Iterable[str | Pattern]) -> None:
        escape = _escape_noting_bars if self.any_bars else regex.escape
        self._kinds = {kind: [_pattern(one, escape) for one in _longest_first(ones)] for kind, ones in kinds.items()}
        self.seen: dict[tuple[str, int], tuple[Hit | None]] = {}  # The scanner's cache of matches on short texts.

    @cached_property
    def match(self) -> Callable[[str, int, None, bool], Hit | None]:
        return regex.compile(self._source(END.source)).match

    @cached_property
    def undecided(self) -> Callable[[str, int, None, bool, bool], Hit | None]:
        """Gives a partial match wherever more text could change what `match` finds, and no match elsewhere."""
        return regex.compile(self._source(r"[\s\S]") + "(*FAIL)").match

    @cached_property
    def trigger(self) -> Finder:
        """Finds, as group 1, where a marker may begin. `re` takes 0.1 µs for this, `regex` ten times that."""
        starts = {pattern.start[:_TRIGGER_LENGTH] for patterns in self._kinds.values() for pattern in patterns}
        return re.compile(f"({'|'.join(map(_or_prefix_at_end, sorted(starts))) or '(?!)'})").search

    def remember(self, text: str, at: int, hit: Hit | None) -> None:
        if len(self.seen) >= _MAX_SEEN:
            self.seen.clear()
        self.seen[text, at] = (hit,)

    def last(self, text: str) -> str | None:
        """The kind of the marker that the text ends in, ignoring trailing whitespace."""
        hit = self._search_last(text)
        return hit.lastgroup if hit else None

    @cached_property
    def _search_last(self) -> Callable[[str], Hit | None]:
        return regex.compile(self._source(END.source) + r"\s*\Z").search

    def _source(self, end: str) -> str:
        kinds = (
            f"(?P<{kind}>{'|'.join(end if pattern is END else pattern.source for pattern in patterns)})"
            for kind, patterns in self._kinds.items()
            if patterns
        )
        # `lastgroup` ranks a repeated name by its last place, so the kinds are named again after the holes.
        names = "".join(f"(?P<{name}>)" for name in ("name", "key", "type", "is_string", "damaged", *self._kinds))
        space = f"({SPACE})" if self.after_space else ""
        return f"{space}(?:{'|'.join(kinds) or '(*FAIL)'})(?:{names}){{0}}"


class Next(Markers):
    """Markers that may stand next, after any whitespace. A hit includes that whitespace, as its group 1."""

    after_space = True


class CallMarkers(Markers):
    """Markers of a call, which also match with damaged bars. The group `damaged` of such a hit is set."""

    any_bars = True


class NextInCall(Next):
    any_bars = True


def single_characters(**kinds: Iterable[str | Pattern]) -> Next:
    """Markers of one character each, which are decided as soon as they are seen."""
    markers = Next(**kinds)
    markers.final = kinds.keys()
    return markers


def _longest_first(markers: Iterable[str | Pattern]) -> list[str | Pattern]:
    """Keeps the order, but puts a spelling after the longer ones that begin with it."""
    listed = [*markers]
    spellings = [marker.strip() for marker in listed if isinstance(marker, str)]
    return sorted(
        listed, key=lambda one: sum(other.startswith(one.strip()) for other in spellings) if isinstance(one, str) else 1
    )


def escape_any_bars(text: str) -> str:
    return "".join(_BARS.get(character) or re.escape(character) for character in text)


def _escape_noting_bars(text: str) -> str:
    """Like `escape_any_bars`, but a damaged bar sets the group `damaged`."""
    bars = {bar: f"(?:[{bar}](?![|｜])|(?P<damaged>{source}))" for bar, source in _BARS.items()}
    return "".join(bars.get(character) or re.escape(character) for character in text)


def _or_prefix_at_end(start: str) -> str:
    """A regular expression for the text, or for any beginning of it at the end of the input."""
    rest = f"(?:{_or_prefix_at_end(start[1:])}|\\Z)" if start[1:] else ""
    return escape_any_bars(start[:1]) + rest


def _pattern(marker: str | Pattern, escape: Callable[[str], str]) -> Pattern:
    """Any whitespace matches inside a spelling and before a tag. Whitespace at its ends is left to the readers."""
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
    if hole == "key" or (hole == "name" and follower in ('"', "'", ">")):
        quote = follower if follower in "\"'" else ""
        padding = r"\s{0,16}+" if hole == "key" else ""
        return rf"(?P<{hole}>{padding}[^\s<>/\"'][^\n<>{quote}]{{0,255}}+)"
    if hole == "name":
        may_backtrack = follower and re.fullmatch(NAME, "a" + follower)
        return f"(?P<name>{NAME}{'' if may_backtrack else '+'})"
    return _HOLES.get(hole, "")


NO_MARKERS = Markers()
