"""The building blocks of a GBNF grammar: a set of rules that can be printed, and rules for numbers and strings.

The output keeps to the subset of GBNF that llama.cpp, xgrammar and llguidance all read. The length of a number or a
string is never limited unless the schema limits it.

llama.cpp aborts on a grammar that leaves no legal token, so rules that can match nothing are pruned before printing.

llguidance compiles each literal, and each rule that reaches no recursion, into one lexeme. Its lexer takes the longest
match and never backtracks, so where two alternatives begin alike, they must be split into lexemes at the same places.
`APART` and `characters` force those splits. They change nothing for the other two engines.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.cpu_budget import checkpoint
from toolcall_proxy.formats.definition import lead

# llama.cpp expands a counted repetition into that many rules. A larger bound is left to validation.
MAX_REPEAT = 256
# The size of a grammar is its number of symbols, with repetitions expanded. 16 characters of text count as a symbol.
MAX_SIZE = 200_000
# This rule matches nothing, so every alternative that uses it is pruned.
NEVER = "never"
# The grammar ends at this symbol, however deeply it is nested, and any text may follow.
RELEASE = "release"
# This rule keeps lexemes apart. It matches the empty text, but is also recursive, through a NUL that no model writes.
# So llguidance does not compile a rule that uses it into a single lexeme.
APART = "apart"

Alternative = Sequence[str]  # The symbols of one alternative of a rule.

_NOT_IN_STRING = re.compile(r'["\\\x00-\x1f\x7f]')
_NAMED_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}

_INTEGER = '"-"? ("0" | [1-9] [0-9]*)'
NUMBER = f'{_INTEGER} ("." [0-9]+)? ([eE] [+-]? [0-9]+)?'
# The patterns for a range grow with the square of its digits. A larger bound is left to validation.
_LARGEST_BOUND = 10**20

# A quoted string can hold these characters only as escapes.
ESCAPED = "\\" + "".join(map(chr, range(32)))
_HEX = "[0-9a-fA-F]"
# A lone surrogate is not allowed, since the parser refuses it. A pair counts as one character of a string's length.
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


class Unsatisfiable(Exception):
    """The grammar matches no text."""


class GrammarTooLarge(Exception):
    """The grammar has grown beyond `MAX_SIZE`."""


class Delimiters(NamedTuple):
    """What surrounds a string in a notation that has no escapes."""

    closer: str
    followers: Collection[str]  # The characters with which the text after a value may begin.
    markers: Collection[str] = ()  # The format's other markers, which a string's text may also contain.
    before: str = '""'  # This symbol and the next match padding, which does not count as part of the string.
    after: str = '""'
    tail: str = ""  # The whitespace that the format writes after the closer.


def literal(text: str) -> str:
    """Return the symbol for this exact text, or `NEVER` if the text holds a NUL, which no token can.

    xgrammar reads past the two digits of a hex escape, so a new quoted string is started after each such escape.
    """
    escaped = _NOT_IN_STRING.sub(lambda found: _NAMED_ESCAPES.get(found[0]) or _hex(found[0]) + '" "', text)
    return NEVER if "\0" in text else f'"{escaped}"'


def characters(text: str) -> str:
    """Like `literal`, but with a separate literal, and so a separate lexeme, for each character."""
    return NEVER if "\0" in text else " ".join(map(literal, text)) or '""'


def none_of(excluded: Collection[str]) -> str:
    """Return a character class that matches any character except these."""
    plain = sorted(character for character in excluded if character.isalnum() or character > "\x7f")
    return f"[^{''.join(plain)}{''.join(map(_hex, sorted(set(excluded).difference(plain))))}]"


class Rules:
    """A grammar under construction. The methods that add a rule return a symbol for it.

    A symbol is either a rule's name, or a piece of GBNF that refers to no rule.
    """

    def __init__(self) -> None:
        self._rules: dict[str, list[Alternative]] = {NEVER: [], RELEASE: [], APART: [[], [r'"\x00"', APART]]}
        self._names: dict[object, str] = {}
        self._size = 0

    def reserve(self) -> str:
        """Return the name of a new rule, to be given to `define` later, so that the rule can refer to itself."""
        name = f"r{len(self._rules)}"
        self._rules[name] = []
        return name

    def define(self, name: str, alternatives: Iterable[Alternative]) -> None:
        self._rules[name] = listed = list(alternatives)
        self._grow(1 + sum(1 + len(symbol) // 16 for alternative in listed for symbol in alternative))

    def either(self, *alternatives: Alternative) -> str:
        """Return a rule with these alternatives. An identical rule is reused."""
        key = tuple(map(tuple, alternatives))
        if key not in self._names:
            self._names[key] = self.reserve()
            self.define(self._names[key], alternatives)
        return self._names[key]

    def optional(self, *symbols: str) -> str:
        return self.either(symbols, [])

    def repeat(self, symbols: Alternative, low: int = 0, high: int | None = None) -> str:
        """Return a rule for `low` to `high` repetitions. A bound above `MAX_REPEAT` is loosened."""
        if high is not None and high < max(low, 1):
            return NEVER if high < low else '""'
        least, most = min(max(low, 1), MAX_REPEAT), high if high and high <= MAX_REPEAT else None
        self._grow(most or least)
        repeated = [self.either(symbols), f"{{{least},{most or ''}}}"]
        return self.either(repeated) if low else self.either(repeated, [])

    def text_until(
        self,
        marker: str,
        *,
        releases: Iterable[str] = (),
        then: Alternative = (),
        may_end: bool = False,
        at_marker: bool = False,
    ) -> str:
        """Return a rule for any text up to and including the first `marker`, followed by the symbols `then`.

        The rule is an automaton whose states are the markers' prefixes. If one of `releases` comes first, the grammar
        ends there. With `may_end`, the text may end before any marker. With `at_marker`, the text must begin with the
        first character of one of these markers.
        """
        others = tuple(sorted({text for text in releases if text and text not in marker}))
        key = marker, others, tuple(then), may_end
        if key not in self._names:
            prefixes = sorted({text[:end] for text in (marker, *others) for end in range(len(text))})
            states = {prefix: self.reserve() for prefix in prefixes}
            for state, name in states.items():
                moves: dict[str, Alternative] = {}
                for character in sorted({*marker, *"".join(others)}):
                    seen = state + character
                    if seen.endswith(marker):
                        moves[character] = then
                    elif seen.endswith(others):
                        moves[character] = [RELEASE]
                    elif longest := next(seen[start:] for start in range(len(seen) + 1) if seen[start:] in states):
                        moves[character] = [states[longest]]
                steps = [[literal(character), *rest] for character, rest in moves.items()]
                self.define(name, [[none_of(moves), states[""]], *steps, *([[]] if may_end else [])])
            self._names[key] = states[""]
        return self.either(*self._rules[self._names[key]][1:]) if at_marker else self._names[key]

    def print(self, root: Alternative) -> str:
        """Return the GBNF of the rules that `root` reaches. Raise `Unsatisfiable` if `root` matches no text."""
        complete = self.either(root)
        self._rules["root"] = [[complete], [self._up_to_release(complete), r"[^\x00]*"]]
        productive = self._productive()
        if "root" not in productive:
            raise Unsatisfiable
        lines, pending, seen = [], ["root"], {"root"}
        for name in pending:
            kept = [symbols for symbols in self._rules[name] if productive.issuperset(self._references(symbols))]
            lines.append(f"{name} ::= " + " | ".join(map(_sequence, kept)))
            for reference in (symbol for symbols in kept for symbol in self._references(symbols)):
                if reference not in seen:
                    seen.add(reference)
                    pending.append(reference)
        return "\n".join(lines) + "\n"

    def _up_to_release(self, start: str) -> str:
        """Return a rule that matches every prefix of the rule `start` that ends at a `RELEASE`.

        GBNF cannot leave several rules at once. So each rule that leads to a release gets a copy that stops there, and
        the engine follows both. The copies add a few stacks for each level of nesting, whatever the text's length.
        """
        usable = self._productive() | {RELEASE}
        users: defaultdict[str, list[tuple[str, Alternative, int]]] = defaultdict(list)
        for name, alternatives in self._rules.items():
            for symbols in alternatives:
                if usable.issuperset(self._references(symbols)):
                    for index, symbol in enumerate(symbols):
                        users[symbol].append((name, symbols, index))
        copies, pending = {RELEASE: '""'}, [RELEASE]
        for symbol in pending:
            for name, symbols, index in users[symbol]:
                if name not in copies:
                    copies[name] = self.reserve()
                    pending.append(name)
                before = [*symbols[:index], *_all_but_last(symbols[index : index + 2])]
                self._rules[copies[name]].append([*before, copies[symbol]])
                self._grow(1 + index)
        return copies.get(start, NEVER)

    def _references(self, alternative: Alternative) -> list[str]:
        return [symbol for symbol in alternative if symbol in self._rules]

    def _productive(self) -> set[str]:
        """Return the names of the rules that match some finite text."""
        waiting: defaultdict[str, list[tuple[str, set[str]]]] = defaultdict(list)
        found: list[str] = []
        for name, alternatives in self._rules.items():
            for needed in map(set, map(self._references, alternatives)):
                found += [] if needed else [name]
                for reference in needed:
                    waiting[reference].append((name, needed))
        for reference in found:
            for name, needed in waiting.pop(reference, ()):
                needed.discard(reference)
                found += [] if needed else [name]
        return set(found)

    def _grow(self, size: int) -> None:
        checkpoint()
        self._size += size
        if self._size > MAX_SIZE:
            raise GrammarTooLarge


def integers(plain: Schema) -> list[Alternative]:
    """Return the alternatives that match the integers in a plain schema's range."""

    def bounds(key: str, rounded: Callable[[Decimal], int], step: int) -> list[int]:
        value = plain.get(key)
        return [rounded(Decimal(str(value))) + step] if type(value) in (int, float) else []

    # In OpenAPI 3.0 an exclusive bound is a boolean beside the inclusive bound.
    above = "minimum" if plain.get("exclusiveMinimum") is True else "exclusiveMinimum"
    below = "maximum" if plain.get("exclusiveMaximum") is True else "exclusiveMaximum"
    low = max([-_LARGEST_BOUND, *bounds("minimum", math.ceil, 0), *bounds(above, math.floor, 1)])
    high = min([_LARGEST_BOUND, *bounds("maximum", math.floor, 0), *bounds(below, math.ceil, -1)])
    if (low, high) == (-_LARGEST_BOUND, _LARGEST_BOUND):
        return [[_INTEGER]]
    negative = (['"-"', span] for span in _spans(max(1, -high), -low))
    return [*negative, *([span] for span in _spans(max(0, low), high))]


def raw_string(rules: Rules, ends: Delimiters, longest: int | None, spell: Callable[[str], str]) -> str:
    """Return a rule for an unescaped string and its closer. `spell` gives the symbol for a piece of the closer.

    The string ends at its first closer, if whitespace and then one of `followers` come next. Any other marker, or a
    closer that is followed by something else, may be the string's text or the model's error. Only the rest of the turn
    shows which, so the grammar stops constraining there (`RELEASE`). Masking the marker would change the string, and
    treating it as text would keep a model that has ended its call from stopping.

    The first character after the closer and its whitespace decides. If the grammar waited for a complete marker, it
    would mask only the last token of a call that closes too early, and the model would write the rest of that marker
    into the string.
    """
    stop = lead(ends.closer)
    spaces = rules.repeat([r"[ \t\r\n]", APART])
    rest = rules.either([spaces], [spaces, none_of({*_WHITESPACE, *ends.followers}), RELEASE])
    for character in reversed(ends.closer.removeprefix(stop)):
        symbol = spell(character)  # This is not a literal where an element's closer repeats an undeclared key.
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


def _hex(character: str) -> str:
    return f"\\x{ord(character):02X}"


def _all_but_last(symbols: Alternative) -> Alternative:
    """Given a rule and its repetition count, return the repetitions before the last. Otherwise return nothing."""
    if not (count := re.fullmatch(r"\{\d+,(\d*)\}", symbols[-1])) or count[1] == "1":
        return []
    return [symbols[0], f"{{0,{int(count[1]) - 1 if count[1] else ''}}}"]


def _sequence(symbols: Alternative) -> str:
    return "".join(symbol if symbol[0] == "{" else " " + symbol for symbol in symbols if symbol != '""').strip() or '""'


def _spans(low: int, high: int) -> Iterator[str]:
    """Yield digit patterns that together match the integers from `low`, which is not negative, to `high`."""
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
