"""Gives a type, from the tool's schema, to values that a format writes as plain text."""

import re
from decimal import Decimal, InvalidOperation
from json.encoder import encode_basestring
from typing import Literal, NamedTuple

import msgspec
import regex

from proxy.core.schemas import LOOSE_TYPES, TYPES
from proxy.parsing.literals import PYTHON, to_json
from proxy.parsing.markers import Hit
from proxy.parsing.scanner import Sink

_BEGINNINGS = {
    "null": r"(?:null|None)\s*",
    "boolean": r"(?:[tT]rue|[fF]alse)\s*",
    "number": r"[-+.0-9][-+.\w]*\s*",
    "integer": r"[-+.0-9][-+.\w]*\s*",
    "array": r"[\[(][\s\S]*",
    "object": r"\{[\s\S]*",
}
_MAY_BECOME = {type: regex.compile(rf"\s*{pattern}").fullmatch for type, pattern in _BEGINNINGS.items()}
# A value that could still be of another type after this many characters is held to its end.
_DECIDING_LENGTH = 64
_TYPE_BY_FIRST_CHARACTER = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_MAX_DIGITS = 1000
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class Expected(NamedTuple):
    types: frozenset[str]
    words: frozenset[str] = frozenset()  # Strings that the schema lists, even if they look like numbers.
    quoted: bool = False  # The format says that the value is JSON, so a string comes in quotes.


STRING = Expected(frozenset({"string"}))
ANY_JSON = Expected(frozenset(TYPES) - {"string"}, quoted=True)
_STATED = dict.fromkeys(("false", *TYPES, *LOOSE_TYPES), ANY_JSON) | dict.fromkeys(("true", "string", "str"), STRING)


def stated_type(opener: Hit) -> Expected | None:
    """The type that a value's opener states, which counts for more than the schema."""
    return _STATED.get(opener["is_string"] or opener["type"])


class Value:
    """Takes one value's text in pieces and writes it as JSON: at once when it is surely a string, else at its end."""

    def __init__(self, write: Sink, expected: Expected, *, padded: bool = False) -> None:
        self._write = write
        self._expected = expected
        self._held: list[str] | None = []  # None once the value streams.
        self._deciding = "string" in expected.types
        self._leading_newline = padded  # It is still to be skipped.
        self._newline = False  # A final newline is held, since it may belong to the closer.
        if expected.types == STRING.types:
            self._stream("")

    @property
    def may_be_string(self) -> bool:
        return "string" in self._expected.types

    def write(self, text: str) -> None:
        if text and self._leading_newline:
            text, self._leading_newline = text.removeprefix("\n"), False
        if not text:
            return
        if self._newline:
            text = "\n" + text
        self._newline = text[-1] == "\n"
        if self._newline:
            text = text[:-1]
        if self._held is None:
            if text:
                self._write(encode_basestring(text)[1:-1])
        else:
            self._held.append(text)
            if self._deciding:
                self._decide("".join(self._held))

    def close(self, *, owns_newline: bool) -> tuple[str, Literal["fits", "broken_json", "other_text"]]:
        """The rest of the value's JSON, still to be written, and whether the value has an expected type.

        `owns_newline` says that a final newline is the value's, and not the closer's.
        """
        newline = "\n" if self._newline and owns_newline else ""
        if self._held is None:
            return encode_basestring(newline)[1:], "fits"
        text = "".join(self._held) + newline
        if (json := decode(text, self._expected)) or self.may_be_string:
            return json or encode_basestring(text), "fits"
        begun = _TYPE_BY_FIRST_CHARACTER.get(text.lstrip()[:1])
        is_broken = begun in ("array", "object") and begun in self._expected.types
        return encode_basestring(text), "broken_json" if is_broken else "other_text"

    def _decide(self, text: str) -> None:
        self._deciding = len(text) < _DECIDING_LENGTH
        others = self._expected.types - STRING.types
        if not any(_MAY_BECOME[type](text[:_DECIDING_LENGTH], partial=True) for type in others):
            self._stream(text)

    def _stream(self, text: str) -> None:
        self._held = None
        self._write(encode_basestring(text)[:-1])


def decode(text: str, expected: Expected) -> str | None:
    """The text as JSON of an expected type, read as JSON or else as a Python literal. None leaves it a string."""
    if text in expected.words:
        return None
    json: str | None = text.strip(" \t\r\n")
    try:
        _check_json(text)
    except (msgspec.DecodeError, RecursionError):
        json = to_json(text, PYTHON)
    if not json:
        return None
    type = _TYPE_BY_FIRST_CHARACTER.get(json[0], "number")
    if type == "string":
        return json if expected.quoted else None
    if type == "number" and len(json) > _MAX_DIGITS:
        return None
    if type in expected.types:
        return json
    return _integer(json) if type == "number" and "integer" in expected.types else None


def _integer(number: str) -> str | None:
    if re.fullmatch(r"-?[0-9]+", number):
        return number
    try:
        exact = Decimal(number)
    except InvalidOperation:  # The exponent is beyond what Decimal holds.
        return None
    return str(int(exact)) if abs(exact.adjusted()) < _MAX_DIGITS and exact == exact.to_integral_value() else None
