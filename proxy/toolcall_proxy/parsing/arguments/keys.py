"""Tracks the keys of one call in any notation, and repairs padded keys and needlessly wrapped arguments."""

import re

import msgspec

from toolcall_proxy.parsing.arguments.coercion import Shape
from toolcall_proxy.parsing.arguments.literals import Malformed
from toolcall_proxy.parsing.emitter import Output
from toolcall_proxy.parsing.lexer.scanner import Sink

MAX_NAME = 256  # The longest name of a tool or of an argument.
_WRAPPER = "arguments"
_WORD_AND_MORE = re.compile(r"([\w$@.-]++).")
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ArgumentKeys:
    """A reader passes each key to `key`, and then the JSON of the key and its value to `write`."""

    __slots__ = ("_branch", "_held", "_name", "_out", "shape", "used", "write")

    def __init__(self, out: Output, name: str, shape: Shape, branch: Shape | None) -> None:
        self._out, self._name, self.shape, self._branch = out, name, shape, branch
        self._held: list[str] | None = None
        self.used: set[str] = set()
        self.write: Sink = out.arguments

    def key(self, written: str, *, quoted: bool = False) -> str:
        """The key that was meant. Within quotes, spaces are taken for a slip only around a declared key."""
        key, shape = written, self.shape
        if not shape.declares(key):
            if key != key.strip() and (not quoted or shape.declares(key.strip())):
                key = key.strip()
                self._out.repair("padded_key")
            if not self.used and key in ("name", _WRAPPER) and not shape.declares(key):
                self._hold()
        if len(key) > MAX_NAME:
            raise Malformed
        if key in self.used:
            self._out.repair("repeated_key")
        self.used.add(key)
        return key

    def member(self, key: str) -> Shape:
        if self._held is not None and key == _WRAPPER:
            return self._branch or self.shape
        return (self._branch if self._branch and self._branch.declares(key) else self.shape).member(key)

    def write_whole(self, arguments: str) -> None:
        """Takes all the arguments at once, as one JSON object."""
        if any(len(key) > MAX_NAME for key in _members(arguments)):
            raise Malformed
        self._hold()
        if arguments[1:-1]:
            self.write(arguments[1:-1])

    def expects(self, key: str) -> bool:
        return key not in self.used and self.shape.declares(key)

    def runs_into_value(self, key: str) -> bool:
        """Whether a key that stands in a marker has lost its end, and so holds the beginning of its value."""
        if self.shape.declares(key):
            return False
        word = _WORD_AND_MORE.match(key)
        return '"' in key or bool(word and any(self.expects(word[1][:end]) for end in range(1, len(word[1]) + 1)))

    def _hold(self) -> None:
        """Sends nothing until the call's end shows whether the real arguments stand inside a wrapper."""
        if self.shape.lists_keys and not self.shape.declares(_WRAPPER):
            self._held = []
            self.write = self._held.append

    def close(self) -> None:
        if self._held:
            text = "".join(self._held)
            if (inner := self._unwrapped(text)) is not None:
                self._out.repair("wrapped_arguments")
                text = inner
            if text:
                self._out.arguments(text)

    def _unwrapped(self, text: str) -> str | None:
        try:
            outer = _members(f"{{{text}}}")
            if "name" in outer and msgspec.json.decode(outer["name"]) == self._name:
                del outer["name"]
            if outer.keys() != {_WRAPPER}:
                return None
            inner = bytes(outer[_WRAPPER]).decode()
            inner = msgspec.json.decode(inner, type=str).strip() if inner[0] == '"' else inner
            keys = _members(inner)
        except (msgspec.DecodeError, RecursionError):
            return None
        return inner[1:-1] if not keys or any(map(self.shape.declares, keys)) else None


def one_edit_apart(a: str, b: str) -> bool:
    """Whether one character was changed, added or lost, or two were swapped."""
    if abs(len(a) - len(b)) > 1:
        return False
    at = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[at:], b[at:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]
