"""Building and printing GBNF, in the subset that llama.cpp, xgrammar and llguidance all read.

llama.cpp aborts on a grammar that leaves no legal token, so rules that can match nothing are pruned before printing.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

# llama.cpp expands a counted repetition into that many rules. A larger bound is left to validation.
MAX_REPEAT = 256
MAX_SIZE = 200_000  # symbols, with repetitions expanded and 16 characters of text counted as one
NEVER = "never"

Alternative = Sequence[str]


class Unsatisfiable(Exception):
    pass


class TooLarge(Exception):
    pass


def literal(text: str) -> str:
    """No token can hold NUL."""
    return NEVER if "\0" in text else '"' + "".join(_escape(character, '"\\') for character in text) + '"'


def none_of(characters: Iterable[str]) -> str:
    return "[^" + "".join(_escape(character, "[]^-\\") for character in sorted(characters)) + "]"


def _escape(character: str, special: str) -> str:
    if character in '\\"' and character in special:
        return "\\" + character
    return f"\\u{ord(character):04X}" if character in special or character < " " or character == "\x7f" else character


class Rules:
    """A symbol is a rule's name, or GBNF that names no rule."""

    def __init__(self) -> None:
        self._rules: dict[str, list[Alternative]] = {NEVER: []}
        self._names: dict[object, str] = {}
        self._size = 0

    def reserve(self) -> str:
        name = f"r{len(self._rules)}"
        self._rules[name] = []
        return name

    def define(self, name: str, alternatives: Iterable[Alternative]) -> None:
        self._rules[name] = listed = list(alternatives)
        self._grow(1 + sum(1 + len(symbol) // 16 for alternative in listed for symbol in alternative))

    def either(self, *alternatives: Alternative) -> str:
        key = tuple(map(tuple, alternatives))
        if key not in self._names:
            self._names[key] = self.reserve()
            self.define(self._names[key], alternatives)
        return self._names[key]

    def optional(self, *symbols: str) -> str:
        return self.either(symbols, [])

    def repeat(self, symbols: Alternative, low: int = 0, high: int | None = None) -> str:
        if high is not None and high < max(low, 1):
            return NEVER if high < low else '""'
        least, most = min(max(low, 1), MAX_REPEAT), high if high and high <= MAX_REPEAT else None
        self._grow(most or least)
        repeated = [self.either(symbols), f"{{{least},{most or ''}}}"]
        return self.either(repeated) if low else self.either(repeated, [])

    def text_until(
        self, marker: str, *, without: Iterable[str] = (), then: Alternative = (), may_end: bool = False
    ) -> str:
        """Any text up to and including the first `marker`, as an automaton whose states are the markers' prefixes."""
        banned = {text for text in without if text and text not in marker}
        key = marker, frozenset(banned), tuple(then), may_end
        if key not in self._names:
            states = {
                prefix: self.reserve()
                for prefix in sorted({text[:end] for text in (marker, *banned) for end in range(len(text))})
            }
            for state, name in states.items():
                moves: dict[str, Alternative | None] = {}
                for character in sorted({*marker, *"".join(banned)}):
                    seen = state + character
                    after = next(seen[start:] for start in range(len(seen) + 1) if seen[start:] in states)
                    if seen.endswith((marker, *banned)) or after:
                        moves[character] = (
                            then if seen.endswith(marker) else None if seen.endswith((*banned,)) else [states[after]]
                        )
                onward = [[literal(character), *rest] for character, rest in moves.items() if rest is not None]
                self.define(name, [[none_of(moves), states[""]], *onward, *([[]] if may_end else [])])
            self._names[key] = states[""]
        return self._names[key]

    def print(self, root: Alternative) -> str:
        self._rules["root"] = [root]
        productive = self._productive()
        if "root" not in productive:
            raise Unsatisfiable
        lines, pending, seen = [], ["root"], {"root"}
        for name in pending:
            kept = [one for one in self._rules[name] if all(symbol in productive for symbol in self._references(one))]
            lines.append(f"{name} ::= " + " | ".join(map(_sequence, kept)))
            for reference in (symbol for one in kept for symbol in self._references(one)):
                if reference not in seen:
                    seen.add(reference)
                    pending.append(reference)
        return "\n".join(lines) + "\n"

    def _references(self, alternative: Alternative) -> list[str]:
        return [symbol for symbol in alternative if symbol in self._rules]

    def _productive(self) -> set[str]:
        """The rules that match some finite text."""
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
        self._size += size
        if self._size > MAX_SIZE:
            raise TooLarge


def _sequence(symbols: Alternative) -> str:
    return "".join(symbol if symbol[0] == "{" else " " + symbol for symbol in symbols if symbol != '""').strip() or '""'
