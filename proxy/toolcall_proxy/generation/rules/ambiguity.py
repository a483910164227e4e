"""Retries an ambiguous value once. The new text counts only if it is the old one with other markers or backslashes.

A file that really holds a marker is written the same way again, so its retry is stopped after a few tokens.
"""

import functools
import re
from collections.abc import Iterator
from difflib import get_close_matches
from os.path import commonprefix

from toolcall_proxy.formats.definition import HOLE, fill
from toolcall_proxy.generation.actions import Retry, TurnState
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.rules.rewinding import skip_space
from toolcall_proxy.parsing.arguments.coercion import Shapes
from toolcall_proxy.parsing.emitter import Ambiguity

_TAG = re.compile(r"(<[^<>\n]{1,300}>?)")
_PLAIN_KEY = re.compile(r"[\w$@.-]+")
_JSON_KEY = re.compile(r'"([\w$@.-]+)": ')
_BREAK = "\0"  # Stands for any marker.
_NEAR_MISS = 0.8  # How like a marker a tag must be, to count as that marker misspelt.
_MARKER_CHARACTERS = 160  # More than a closer and the next opener take together.


def retry_ambiguous_value(state: TurnState, index: int) -> Retry | None:
    old, call = state.output, state.output.calls[index]
    untried = (one for one in _ambiguities(old, index) if not state.attempts("doubtful_value", one.value_start))
    if not call.complete or not (place := next(untried, None)):
        return None
    keep = max(place.value_start, old.raw.rfind("\n", 0, place.position) + 1)
    before = old.raw[keep : old.open_length]
    repeated = before[: place.position - keep + _MARKER_CHARACTERS]
    respelling = _Respelling(before, {*_markers(state, index)})

    def is_futile(new: TurnOutput) -> bool:
        written = new.raw[keep:]  # Its end may be half a marker, so a little of it may be left over.
        return written.startswith(repeated) or (respelling.surplus(written) or 0) > _MARKER_CHARACTERS

    def accepts(new: TurnOutput) -> bool:
        if len(new.calls) <= index or not _keeps_names_and_keys(old, new, index):
            return False
        nearby = range(keep, place.position + _MARKER_CHARACTERS)
        remains = (one.position in nearby and one.value_start <= place.position for one in _ambiguities(new, index))
        return not any(remains) and respelling.surplus(new.raw[keep : new.open_length]) is None

    return Retry(
        cause="doubtful_value",
        fault=place.value_start,
        keep=keep,
        accepts=accepts,
        is_futile=is_futile,
        overrides_sent=True,
    )


def _ambiguities(output: TurnOutput, index: int) -> list[Ambiguity]:
    return output.calls[index].parsed.ambiguities


def _keeps_names_and_keys(old: TurnOutput, new: TurnOutput, index: int) -> bool:
    """Markers hold names and keys, and those must not change. A call with no ambiguous place must not change at all."""
    later = iter(new.calls[index:])
    for call in old.calls[index:]:
        if not call.complete:
            continue
        if not (again := next((one for one in later if one.complete and one.name == call.name), None)):
            return False
        keys = {argument.key for argument in again.parsed.arguments}
        in_markers = call.parsed.arguments if call.parsed.format.call[0].has_tags else ()
        meant = (one.key for one in in_markers if _PLAIN_KEY.fullmatch(one.key))
        if not keys.issuperset(meant) or (not call.parsed.ambiguities and again.meaning != call.meaning):
            return False
    return sum(not call.complete for call in new.calls) <= sum(not call.complete for call in old.calls)


class _Respelling:
    """Compares texts with the old one, apart from backslashes, or from markers and the whitespace around them."""

    def __init__(self, old: str, markers: set[str]) -> None:
        self._old = old
        self._tags = {tag for marker in markers for tag in _TAG.findall(marker)}
        self._whole = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        self._is_marker = functools.cache(lambda tag: bool(get_close_matches(tag, self._tags, 1, _NEAR_MISS)))

    def surplus(self, new: str) -> int | None:
        """How much of the new text is left once it departs from the old. None if it is a complete respelling."""
        old_plain, new_plain = self._old.replace("\\", "").rstrip(), new.replace("\\", "").rstrip()
        # A marker of several tags may have been lost whole, or may have lost one of its tags.
        surpluses = (
            None if old_plain == new_plain else len(new_plain) - _shared(old_plain, new_plain),
            self._surplus_between_markers(self._old, new),
            self._surplus_between_markers(self._whole.sub(_BREAK, self._old), self._whole.sub(_BREAK, new)),
        )
        return None if None in surpluses else min(one or 0 for one in surpluses)

    def _surplus_between_markers(self, old: str, new: str) -> int | None:
        """The new text may put a marker where the old had none. It may not join two texts by dropping a marker."""
        parts = self._between_markers(new)
        for piece in self._between_markers(old):
            at = 0
            while at < len(piece):
                part = next(parts, "")
                if not part or not piece.startswith(part, at):
                    return len(part) - _shared(piece[at:], part) + sum(map(len, parts))
                at = skip_space(piece, at + len(part))
        return sum(map(len, parts)) or None

    def _between_markers(self, text: str) -> Iterator[str]:
        marked = _TAG.sub(lambda tag: _BREAK if self._is_marker(tag[0]) else tag[0], text)
        return filter(None, map(str.strip, marked.split(_BREAK)))


def _shared(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071


def _markers(state: TurnState, index: int) -> Iterator[str]:
    """The markers that hold tags, as they are written for this call. Only its own and declared keys count."""
    call = state.output.calls[index]
    shape = Shapes({tool.name: tool.parameters for tool in state.chat.offered_tools})[call.name]
    keys = {"item", *shape.keys, *_JSON_KEY.findall(call.arguments)}
    for marker in filter(_TAG.search, call.parsed.family.markers()):
        for key in keys if "key" in HOLE.findall(marker) else [""]:
            yield fill(marker, name=call.name, key=key, is_string="true", type="string").strip()
