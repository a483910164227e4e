"""Building and printing GBNF, in the subset that llama.cpp, xgrammar and llguidance all read.

llama.cpp aborts on a grammar that leaves no legal token, so rules that can match nothing are pruned before printing.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from proxy.core.pacing import checkpoint

# llama.cpp expands a counted repetition into that many rules. A larger bound is left to validation.
MAX_REPEAT = 256
MAX_SIZE = 200_000  # symbols, with repetitions expanded and 16 characters of text counted as one
NEVER = "never"

Alternative = Sequence[str]

_NOT_IN_STRING = re.compile(r'["\\\x00-\x1f\x7f]')
ESCAPED = "\\" + "".join(map(chr, range(32)))
_NAMED = {'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}


class Unsatisfiable(Exception):
    pass


class GrammarTooLarge(Exception):
    pass


def literal(text: str) -> str:
    """No token can hold NUL. xgrammar reads on after a hex escape's two digits, so the string ends there."""
    escaped = _NOT_IN_STRING.sub(lambda found: _NAMED.get(found[0]) or _hex(found[0]) + '" "', text)
    return NEVER if "\0" in text else f'"{escaped}"'


def none_of(characters: Collection[str]) -> str:
    plain = sorted(character for character in characters if character.isalnum() or character > "\x7f")
    return f"[^{''.join(plain)}{''.join(map(_hex, sorted(set(characters).difference(plain))))}]"


def _hex(character: str) -> str:
    return f"\\x{ord(character):02X}"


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
        self,
        marker: str,
        *,
        without: Iterable[str] = (),
        then: Alternative = (),
        may_end: bool = False,
        escape: str = "",
    ) -> str:
        """Any text up to and including the first `marker`, as an automaton whose states are the markers' prefixes.

        With an `escape` rule, backslashes and control characters stand only as that rule spells them.
        """
        banned = tuple(sorted({text for text in without if text and text not in marker}))
        key = marker, banned, tuple(then), may_end, escape
        if key in self._names:
            return self._names[key]
        prefixes = sorted({text[:end] for text in (marker, *banned) for end in range(len(text))})
        states = {prefix: self.reserve() for prefix in prefixes}
        for state, name in states.items():
            moves: list[Alternative] = [[]] if may_end else []
            taken = {*ESCAPED} if escape else set()
            for character in sorted({*marker, *"".join(banned)} - taken):
                seen = state + character
                longest = next(seen[start:] for start in range(len(seen) + 1) if seen[start:] in states)
                if seen.endswith(marker):
                    moves.append([literal(character), *then])
                elif longest and not seen.endswith(banned):
                    moves.append([literal(character), states[longest]])
                elif not seen.endswith(banned):
                    continue
                taken.add(character)
            self.define(name, [[none_of(taken), states[""]], [escape or NEVER, states[""]], *moves])
        self._names[key] = states[""]
        return states[""]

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
        checkpoint()
        self._size += size
        if self._size > MAX_SIZE:
            raise GrammarTooLarge


def _sequence(symbols: Alternative) -> str:
    return "".join(symbol if symbol[0] == "{" else " " + symbol for symbol in symbols if symbol != '""').strip() or '""'
