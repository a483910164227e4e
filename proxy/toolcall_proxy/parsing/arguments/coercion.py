"""Gives a type, from the tool's schema, to values that a format writes as plain text.

A Shape says what the schema allows at one place in the arguments. An UntypedValue converts the text at that place.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from json.encoder import encode_basestring
from typing import Literal, NamedTuple

import msgspec
import regex

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.parsing.arguments.literals import PYTHON, to_json
from toolcall_proxy.parsing.lexer.patterns import Hit
from toolcall_proxy.parsing.lexer.scanner import Sink
from toolcall_proxy.schema.alternatives import (
    LOOSE_TYPES,
    TYPES,
    Budget,
    TooComplex,
    alternatives,
    constants_of,
    properties_of,
    required_of,
    type_name,
    types_of,
)

# What a value of each type looks like. A partial match means that the text so far may still become that type.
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
# Parsing runs on the event loop, so a turn's total work on schemas is limited. Each Shape is computed only once.
_WORK_PER_TURN = 300_000


Constants = dict[str, frozenset[object]]  # The values that each key is limited to.


class Expected(NamedTuple):
    """What a value may be."""

    types: frozenset[str]
    words: frozenset[str] = frozenset()  # Strings that the schema lists, even if they look like numbers.
    quoted: bool = False  # The format says that the value is JSON, so a string comes in quotes.


STRING = Expected(frozenset({"string"}))
ANY_JSON = Expected(frozenset(TYPES) - {"string"}, quoted=True)
_STATED = dict.fromkeys(("false", *TYPES, *LOOSE_TYPES), ANY_JSON) | dict.fromkeys(("true", "string", "str"), STRING)
_ONLY = {type: Expected(frozenset({type})) for type in TYPES}
_UNDESCRIBED = Expected(frozenset({"string", "array", "object"}))


class Shapes(dict[str, "Shape"]):
    """The shape of each tool's arguments, keyed by the tool's name. A tool that was not offered has an empty schema."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        self._tools = tools
        self._budget = Budget(_WORK_PER_TURN)

    def __missing__(self, name: str) -> "Shape":
        schema = self._tools.get(name, {})
        self[name] = shape = Shape([schema], schema, self._budget)
        return shape


class Shape:
    """What a tool's schema allows at one place in the arguments.

    If expanding the schema costs more than is left of the budget, the place is treated as if it had no schema.
    """

    __slots__ = ("_alternatives", "_branches", "_budget", "_children", "_declared", "_required", "_root", "expected")

    def __init__(self, schemas: list[object], root: Schema, budget: Budget) -> None:
        self._root, self._budget = root, budget
        self._children: dict[str | tuple[str | int, ...], Shape] = {}
        self._branches: list[tuple[Schema, Constants]] | None = None
        self._required: frozenset[str] | None = None
        only = schemas[0] if len(schemas) == 1 else None
        # Most parameters have just a type, and need none of the budget.
        if isinstance(only, dict) and only.get("type") in TYPES and _has_only_a_type(only):
            self._alternatives, self.expected, self._declared = [only], _ONLY[only["type"]], properties_of(only)
            return
        try:
            self._alternatives = [
                alternative for schema in schemas for alternative in alternatives(schema, root, budget)
            ]
            self.expected = _expected(self._alternatives, budget)
            self._declared = _declared(self._alternatives, budget)
        except TooComplex:
            self._alternatives, self.expected, self._declared = [], _UNDESCRIBED, {}

    def member(self, key: str) -> "Shape":
        """The shape of the value under this key."""
        if key not in self._declared:
            return self._under("additionalProperties")
        if key not in self._children:
            self._children[key] = Shape([self._declared[key]], self._root, self._budget)
        return self._children[key]

    def item(self) -> "Shape":
        """The shape of an array's items."""
        return self._under("items")

    def declares(self, key: str) -> bool:
        return key in self._declared

    @property
    def keys(self) -> Collection[str]:
        return self._declared

    @property
    def required(self) -> frozenset[str]:
        """The keys that every alternative requires."""
        if self._required is None:
            lists = [
                frozenset(required_of(alternative)) for alternative in _distinct(self._alternatives, ("required",))
            ]
            self._required = frozenset.intersection(*lists) if lists else frozenset()
        return self._required

    @property
    def lists_keys(self) -> bool:
        """Whether the schema lists the object's keys, even if that list is empty."""
        return bool(self._declared) or (len(self._alternatives) == 1 and "properties" in self._alternatives[0])

    @property
    def has_branches(self) -> bool:
        """Whether this is a union of objects in which constants decide the type of some other key."""
        if self._branches is None:
            try:
                self._branches = self._find_branches() if len(self._alternatives) > 1 else []
            except TooComplex:
                self._branches = []
        return bool(self._branches)

    def branch_for(self, arguments: Mapping[str, object]) -> "Shape":
        """The shape of those branches whose constants the arguments match."""
        matching = tuple(
            index
            for index, (_, constants) in enumerate(self._branches or ())
            if all(_comparable(arguments[key]) in allowed for key, allowed in constants.items() if key in arguments)
        )
        if matching not in self._children:
            schemas: list[object] = [(self._branches or [])[index][0] for index in matching]
            self._children[matching] = Shape(schemas, self._root, self._budget)
        return self._children[matching]

    def _find_branches(self) -> list[tuple[Schema, Constants]]:
        branches, types = [], dict[str, set[frozenset[str]]]()
        for alternative in self._alternatives:
            constants: Constants = {}
            for key, schema in properties_of(alternative).items():
                options = alternatives(schema, self._root, self._budget)
                types.setdefault(key, set()).add(_expected(options, self._budget).types)
                listed = [constants_of(option) for option in options]
                if None not in listed:
                    constants[key] = frozenset(_comparable(value) for values in listed for value in values or ())
            branches.append((alternative, constants))
        differ = any(len(kinds) > 1 for kinds in types.values())
        return branches if differ and any(constants for _, constants in branches) else []

    def _under(self, keyword: str) -> "Shape":
        if (keyword,) not in self._children:
            schemas = [alternative[keyword] for alternative in self._alternatives if keyword in alternative]
            self._children[keyword,] = Shape(schemas, self._root, self._budget)
        return self._children[keyword,]


class UntypedValue:
    """Takes one value's text in pieces, and writes it as JSON.

    The value streams as soon as it is certain to be a string. Any other value is held until its end.
    """

    def __init__(self, write: Sink, expected: Expected, *, padded: bool = False) -> None:
        self._write = write
        self._expected = expected
        self._held: list[str] | None = []  # This becomes None once the value streams.
        self._deciding = "string" in expected.types
        self._leading_newline = padded  # A leading newline is still to be skipped.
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

    def close(self, *, owns_newline: bool) -> tuple[str, Literal["expected_type", "broken_json", "unexpected_type"]]:
        """Returns the rest of the value's JSON, which the caller must write, and whether its type is as expected.

        `owns_newline` says that a final newline belongs to the value, and not to the closer.
        """
        newline = "\n" if self._newline and owns_newline else ""
        if self._held is None:
            return encode_basestring(newline)[1:], "expected_type"
        text = "".join(self._held) + newline
        if (json := decode(text, self._expected)) or self.may_be_string:
            return json or encode_basestring(text), "expected_type"
        begun = _TYPE_BY_FIRST_CHARACTER.get(text.lstrip()[:1])
        is_broken = begun in ("array", "object") and begun in self._expected.types
        return encode_basestring(text), "broken_json" if is_broken else "unexpected_type"

    def _decide(self, text: str) -> None:
        self._deciding = len(text) < _DECIDING_LENGTH
        others = self._expected.types - STRING.types
        if not any(_MAY_BECOME[type](text[:_DECIDING_LENGTH], partial=True) for type in others):
            self._stream(text)

    def _stream(self, text: str) -> None:
        self._held = None
        self._write(encode_basestring(text)[:-1])


def stated_type(opener: Hit) -> Expected | None:
    """The type that a value's opener states, if any. It takes precedence over the schema."""
    return _STATED.get(opener["is_string"] or opener["type"])


def decode(text: str, expected: Expected) -> str | None:
    """Converts text to JSON of an expected type, reading it as JSON or else as a Python literal.

    Returns None if the text should stay a string.
    """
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
    """The number written as an integer, such as 25 for `25.0`, or None if it is not an integer."""
    if re.fullmatch(r"-?[0-9]+", number):
        return number
    try:
        exact = Decimal(number)
    except InvalidOperation:  # The exponent is beyond what Decimal holds.
        return None
    return str(int(exact)) if abs(exact.adjusted()) < _MAX_DIGITS and exact == exact.to_integral_value() else None


def _comparable(value: object) -> object:
    """Makes a JSON value fit for a set.

    Python takes `True` for 1, so the type is included. Containers cannot be hashed, so only their type is compared.
    """
    return type_name(value), None if isinstance(value, list | dict) else value


def _has_only_a_type(schema: Schema) -> bool:
    """Whether a schema's one `type` settles how its values are read."""
    keywords = (
        "$ref",
        "allOf",
        "anyOf",
        "oneOf",
        "nullable",
        *(() if schema["type"] == "string" else ("const", "enum")),
    )
    return schema.keys().isdisjoint(keywords)


def _expected(expanded: list[Schema], budget: Budget) -> Expected:
    types, words = set[str](), set[str]()
    for alternative in _distinct(expanded, ("type", "enum", "const", "nullable", "properties", "items")):
        budget.spend_on(alternative.get("type"), alternative.get("enum"), each=8)
        types |= types_of(alternative) or _UNDESCRIBED.types
        if "string" in types:
            words.update(word for word in constants_of(alternative) or () if isinstance(word, str))
    return Expected(frozenset(types), frozenset(words)) if types else _UNDESCRIBED


def _declared(expanded: list[Schema], budget: Budget) -> dict[str, object]:
    """Maps each key that some alternative declares to a schema for everything that the alternatives allow there."""
    found: dict[str, list[object]] = {}
    for properties in map(properties_of, _distinct(expanded, ("properties",))):
        budget.spend_on(properties, each=8)
        for key, schema in properties.items():
            found.setdefault(key, []).append(schema)
    return {key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for key, schemas in found.items()}


def _distinct(expanded: list[Schema], keywords: tuple[str, ...]) -> Iterable[Schema]:
    """Drops duplicates, so that many references to one definition count once."""
    return {
        tuple(id(alternative.get(keyword, ...)) for keyword in keywords): alternative for alternative in expanded
    }.values()
