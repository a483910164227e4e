"""GBNF for numbers and strings. No length is bounded unless the schema bounds it."""

import math
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from typing import NamedTuple

from proxy.constraints.gbnf import APART, MAX_REPEAT, RELEASE, Alternative, Rules, characters, literal, none_of
from proxy.core.schemas import Schema
from proxy.formats.schema import lead

_INTEGER = '"-"? ("0" | [1-9] [0-9]*)'
NUMBER = f'{_INTEGER} ("." [0-9]+)? ([eE] [+-]? [0-9]+)?'
# The patterns for a range grow with the square of its digits. A bound beyond this one is left to validation.
_LARGEST_BOUND = 10**20

ESCAPED = "\\" + "".join(map(chr, range(32)))
_HEX = "[0-9a-fA-F]"
# Half a surrogate pair is no character, and the parser refuses it. A pair counts as one character in a length.
_UNICODE_ESCAPES = (
    rf'"\\" "u" ([0-9a-cA-Ce-fE-F] {_HEX} | [dD] [0-7]) {_HEX}{{2}}',
    rf'"\\" "u" [dD] [89abAB] {_HEX}{{2}} "\\" "u" [dD] [c-fC-F] {_HEX}{{2}}',
)
JSON_ESCAPES = (r'"\\" ["\\/bfnrt]', *_UNICODE_ESCAPES)
PYTHON_ESCAPES = (
    r""""\\" ["'\\abfnrtv]""",
    rf'"\\" "x" {_HEX}{{2}}',
    rf'"\\" "U" "0" "0" ("0" [1-9a-fA-F] | "1" "0") {_HEX}{{4}}',
    *_UNICODE_ESCAPES,
)
_WHITESPACE = " \t\r\n"


def integers(plain: Schema) -> list[Alternative]:
    def bounds(key: str, rounded: Callable[[Decimal], int], step: int) -> list[int]:
        value = plain.get(key)
        return [rounded(Decimal(str(value))) + step] if type(value) in (int, float) else []

    # In OpenAPI 3.0 an exclusive bound is a boolean beside the plain one.
    above = "minimum" if plain.get("exclusiveMinimum") is True else "exclusiveMinimum"
    below = "maximum" if plain.get("exclusiveMaximum") is True else "exclusiveMaximum"
    low = max([-_LARGEST_BOUND, *bounds("minimum", math.ceil, 0), *bounds(above, math.floor, 1)])
    high = min([_LARGEST_BOUND, *bounds("maximum", math.floor, 0), *bounds(below, math.ceil, -1)])
    if (low, high) == (-_LARGEST_BOUND, _LARGEST_BOUND):
        return [[_INTEGER]]
    negative = (['"-"', span] for span in _spans(max(1, -high), -low))
    return [*negative, *([span] for span in _spans(max(0, low), high))]


def _spans(low: int, high: int) -> Iterator[str]:
    """Digit patterns that together match the whole numbers from `low`, which is not negative, to `high`."""
    if high >= _LARGEST_BOUND:
        digits = len(str(min(low, _LARGEST_BOUND) or 1))
        yield f"[1-9] [0-9]{{{digits},}}"
        low, high = min(low, _LARGEST_BOUND), 10**digits - 1
    while low <= high:
        size = 1
        while low and low % (size * 10) == 0 and low + size * 10 - 1 <= high:
            size *= 10
        prefix, digit = divmod(low // size, 10)
        count = min(10 - digit, (high - low + 1) // size)
        start = f"{characters(str(prefix))} " if prefix else ""
        yield start + f"[{digit}-{digit + count - 1}]" + " [0-9]" * (len(str(size)) - 1)
        low += count * size


class Delimiters(NamedTuple):
    """What surrounds a string in a notation that has no escapes."""

    closer: str
    followers: Collection[str]  # The characters with which the text after a value may begin.
    markers: Collection[str] = ()  # The format's other markers that a string may show.
    before: str = '""'  # This symbol and the next match padding, which does not count as part of the string.
    after: str = '""'
    tail: str = ""  # The whitespace that the format writes after the closer.


def raw_string(rules: Rules, ends: Delimiters, longest: int | None, spell: Callable[[str], str]) -> str:
    """An unescaped string and its closer. `spell` gives the symbol for a piece of the closer.

    The string ends at its first closer, if whitespace and then a follower come next. Any other marker, or a closer
    that is followed by something else, may be the string's text or the model's error. Only the rest of the turn shows
    which, so the grammar is released there. Masking the marker would change the string, and treating it as text would
    keep a model that has ended its call from stopping.

    One character of what follows decides. If the grammar waited for a complete marker, it would mask only the last
    token of a call that closes too early, and the model would write the rest of that marker into the string.
    """
    stop = lead(ends.closer)
    spaces = rules.repeat([r"[ \t\r\n]", APART])
    rest = rules.either([spaces], [spaces, none_of({*_WHITESPACE, *ends.followers}), RELEASE])
    for character in reversed(ends.closer.removeprefix(stop)):
        symbol = spell(character)  # It is no literal where an element's closer repeats a free key.
        rest = rules.either([symbol, rest], *([[none_of(character), RELEASE]] if symbol == literal(character) else []))
    if longest is None or longest > MAX_REPEAT:
        return rules.either([rules.text_until(stop, releases=ends.markers), rest])
    # Counting characters inside the automaton would multiply its states, so the count stops where a marker may begin.
    ordinary = [none_of({marker[0] for marker in (stop, *ends.markers)}), APART]
    uncounted = rules.text_until(stop, releases=ends.markers, at_marker=True)
    return rules.either(
        [ends.before, rules.repeat(ordinary, longest, longest), ends.after, spell(ends.closer + ends.tail), APART],
        [ends.before, rules.repeat(ordinary, 0, longest - 1), uncounted, rest],
    )
