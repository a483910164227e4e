"""JSON Schema to grammar rules, in a format's own notation. A keyword that is not read here is left to validation."""

import math
import re
from collections.abc import Callable, Iterator

from proxy.constraints.gbnf import ESCAPED, MAX_REPEAT, NEVER, Alternative, Rules, literal, none_of
from proxy.core.schemas import (
    TYPES,
    Schema,
    alternatives,
    constants_of,
    properties_of,
    required_of,
    type_name,
    types_of,
)
from proxy.formats.schema import CallSyntax, Format, lead
from proxy.formats.writing import argument_frame, write_json, write_value

PLAIN_JSON = Format(call=(CallSyntax(open=("",)),))

_HEX = "[0-9a-fA-F]"
_UNICODE = rf'"\\u" ([0-9a-cA-Ce-fE-F] {_HEX} | [dD] [0-7]) {_HEX} {_HEX}'
_DIGITS = '("0" | [1-9] [0-9]{0,17})'
_NUMBER = f'"-"? {_DIGITS} ("." [0-9]{{1,17}})? ([eE] [+-]? [0-9]{{1,2}})?'
_LARGEST = 10**18 - 1
_ANY_KEY = "\ue000"

Member = Callable[[str, object], str]


class ValueRules:
    def __init__(self, rules: Rules, format: Format, root: Schema, tag_closer: str = "") -> None:
        self._tag_closer = tag_closer  # where JSON stands in a tag, no string of it may hold this
        self._rules, self._format, self._root = rules, format, root
        self._body = format.call[0].body
        self._tags = format.call[0].has_tags
        self._json = self
        if self._body == "tagged" and format.argument:
            self._json = ValueRules(rules, PLAIN_JSON, root, lead(format.argument.close[0]))
        # Bounded, since a model that may pad forever sometimes does.
        self._space = rules.either([], ['" "'], [r'"\n" [ \t]{0,24}'])
        self._made: dict[tuple[str, int], tuple[object, str]] = {}  # holds each schema, so that its id stays its own

    def arguments(self, *, loose: bool) -> str:
        """A call's arguments. Loose ones are the declared keys in any order, with any values."""
        objects = [plain for plain in alternatives(self._root, self._root) if "object" in (types_of(plain) or TYPES)]
        if self._body == "python":
            return self._rules.either(
                *(['"("', self._members(plain, self._keyword, loose), '")"'] for plain in objects)
            )
        return self._rules.either(*(self._object(plain, loose) for plain in objects))

    def value(self, schema: object) -> str:
        return self._once(
            "", schema, lambda: [symbols for plain in self._plain(schema) for _, symbols in self._kinds(plain)]
        )

    def _once(self, key: str, schema: object, make: Callable[[], list[Alternative]]) -> str:
        """One rule for each schema under a key, which is how a recursive one ends."""
        if (key, id(schema)) not in self._made:
            name = self._rules.reserve()
            self._made[key, id(schema)] = schema, name
            self._rules.define(name, make())
        return self._made[key, id(schema)][1]

    def _plain(self, schema: object) -> list[Schema]:
        return alternatives(schema, self._root)

    def _kinds(self, plain: Schema) -> Iterator[tuple[str, Alternative]]:
        """Each type that fits, with its symbols. In tags a string has no quotes, and is left to the caller."""
        constants = constants_of(plain)
        if constants is not None:
            yield from ((type_name(value), [literal(write_value(self._format, value))]) for value in constants)
            return
        types = types_of(plain) or ({"string"} if self._body == "elements" else TYPES)
        for type in (type for type in TYPES if type in types):
            if type in ("boolean", "null"):
                words = (True, False) if type == "boolean" else (None,)
                yield from ((type, [literal(write_value(self._format, word))]) for word in words)
            elif type in ("integer", "number"):
                yield type, [self._integer(plain) if type == "integer" else self._rules.either([_NUMBER])]
            elif type == "string":
                yield type, [] if self._tags else self._string(plain)
            else:
                yield type, self._json._array(plain) if type == "array" else self._json._object(plain, False)

    def _string(self, plain: Schema) -> Alternative:
        low, high = _count(plain, "minLength") or 0, _count(plain, "maxLength")
        if self._body == "bare_keys" and self._format.strings:
            quote = self._format.strings.quote
            return [literal(quote), *self._raw_text(plain, quote, "", ())]
        letters = r"""["'\\nrt]""" if self._body == "python" else r'["\\/bfnrt]'
        escape = self._rules.either([rf'"\\" {letters}'], [_UNICODE])
        quoted = []
        for quote in "\"'" if self._body == "python" else '"':
            character = self._rules.either([none_of({quote, *ESCAPED, *self._tag_closer[:1]})], [escape])
            if self._tag_closer and (high is None or high > MAX_REPEAT):
                rest = self._rules.text_until(quote, without=[self._tag_closer], escape=escape)
                quoted.append([literal(quote), self._rules.repeat([character], low, low), rest])
            else:
                quoted.append([literal(quote), self._rules.repeat([character], low, high), literal(quote)])
        return [self._rules.either(*quoted)]

    def _raw_text(self, plain: Schema, closer: str, pad: str, banned: tuple[str, ...]) -> Alternative:
        """Unescaped text and its closer. A string with a bound holds no marker's first character."""
        low, high = _count(plain, "minLength") or 0, _count(plain, "maxLength")
        character = none_of({text[0] for text in (closer, *banned)})
        if high is not None and high <= MAX_REPEAT:
            return [self._rules.repeat([character], low, high), literal(pad + closer)]
        stop = lead(closer)
        start = self._rules.repeat([character], low + len(pad), low + len(pad)) if low else '""'
        return [start, self._rules.text_until(stop, without=banned), literal(closer.removeprefix(stop))]

    def _integer(self, plain: Schema) -> str:
        def bounds(key: str, rounded: Callable[[float], int], step: int) -> list[int]:
            value = plain.get(key)
            return [rounded(value) + step] if isinstance(value, int | float) and not isinstance(value, bool) else []

        # In OpenAPI 3.0 an exclusive bound is a boolean beside the plain one.
        above = "minimum" if plain.get("exclusiveMinimum") is True else "exclusiveMinimum"
        below = "maximum" if plain.get("exclusiveMaximum") is True else "exclusiveMaximum"
        lows = bounds("minimum", math.ceil, 0) + bounds(above, math.floor, 1)
        highs = bounds("maximum", math.floor, 0) + bounds(below, math.ceil, -1)
        low, high = max([-_LARGEST, *lows]), min([_LARGEST, *highs])
        if (low, high) == (-_LARGEST, _LARGEST) or low > _LARGEST or high < -_LARGEST:
            return self._rules.either([f'"-"? {_DIGITS}'])
        negative = (['"-"', span] for span in _spans(max(1, -high), -low))
        return self._rules.either(*negative, *([span] for span in _spans(max(0, low), high)))

    def _array(self, plain: Schema) -> Alternative:
        low, high = _count(plain, "minItems") or 0, _count(plain, "maxItems")
        schema = True if "prefixItems" in plain else plain.get("items", True)
        if self._tags:
            return [self._rules.repeat([self._tag("item", schema)], low, high)]
        item = self.value(schema)
        rest = self._rules.repeat(['","', self._space, item], max(low - 1, 0), None if high is None else high - 1)
        items = [self._space, item, rest, self._space]
        return ['"["', self._rules.either(items) if low else self._rules.optional(*items), '"]"']

    def _object(self, plain: Schema, loose: bool) -> Alternative:
        if self._tags:
            return [self._members(plain, self._tag, loose)]
        return ['"{"', self._members(plain, self._pair, loose), '"}"']

    def _members(self, plain: Schema, member: Member, loose: bool) -> str:
        rules, required = self._rules, set(required_of(plain))
        comma, space = ([], []) if self._tags else (['","', self._space], [self._space])
        others = plain.get("additionalProperties", "properties" not in plain)
        properties = properties_of(plain)
        properties = properties | {
            key: others or "additionalProperties" not in plain for key in required_of(plain) if key not in properties
        }
        if loose or not properties:
            choices = [
                [member(key, True if self._body != "elements" else schema)] for key, schema in properties.items()
            ]
            one = rules.either(*choices or [[member(_ANY_KEY, others) if self._body != "elements" else NEVER]])
            return rules.optional(*space, one, rules.repeat([*comma, one]), *space)
        # From the last key back: `rest` is what may follow a key, `first` the members when none came before.
        rest, first = '""', NEVER
        for key, schema in reversed(properties.items()):
            one = member(key, schema)
            first = rules.either([one, rest], *([] if key in required else [[first]]))
            rest = rules.either([*comma, one, rest], *([] if key in required else [[rest]]))
        return rules.either([*space, first, *space], *([] if required else [[]]))

    def _pair(self, key: str, schema: object) -> str:
        if self._body == "bare_keys" and (key == _ANY_KEY or re.fullmatch(r"\w[\w .-]*(?<! )", key)):
            written = _spelled(key)
        elif key == _ANY_KEY:
            written = list(self._string({}))
        else:
            written = [literal(repr(key) if self._body == "python" else write_json(key))]
        return self._rules.either([*written, '":"', '" "?', self.value(schema)])

    def _keyword(self, key: str, schema: object) -> str:
        return self._rules.either([*_spelled(key), '"="', self.value(schema)])

    def _tag(self, key: str, schema: object) -> str:
        return self._once(f"<{key}>", schema, lambda: list(self.tags_for(key, schema)))

    def tags_for(self, key: str, schema: object, written: str = "") -> Iterator[Alternative]:
        """Each way to write the value in its tags, less the text at their start that is already `written`."""
        format = self._format
        assert format.argument
        group = format.group.close if format.group else ()
        banned = tuple(map(lead, format.argument.open + format.call[0].close + group))
        for plain in self._plain(schema):
            for type, symbols in self._kinds(plain):
                before, after = argument_frame(format, key, type)
                closer = after.strip()
                pad, _, tail = after.partition(closer)
                value = [*symbols, literal(pad + closer)] if symbols else self._raw_text(plain, closer, pad, banned)
                yield [*_spelled(before.removeprefix(written)), *value, literal(tail)]


def _spelled(text: str) -> list[str]:
    before, free, after = text.partition(_ANY_KEY)
    return [literal(before), "[a-zA-Z_] [a-zA-Z0-9_]{0,63}", literal(after)] if free else [literal(text)]


def _count(plain: Schema, keyword: str) -> int | None:
    value = plain.get(keyword)
    return value if type(value) is int and value >= 0 else None


def _spans(low: int, high: int) -> Iterator[str]:
    """Digit patterns that together match the whole numbers from `low`, which is not negative, to `high`."""
    while low <= high:
        size = 1
        while low and low % (size * 10) == 0 and low + size * 10 - 1 <= high:
            size *= 10
        prefix, digit = divmod(low // size, 10)
        count = min(10 - digit, (high - low + 1) // size)
        yield (f'"{prefix}" ' if prefix else "") + f"[{digit}-{digit + count - 1}]" + " [0-9]" * (len(str(size)) - 1)
        low += count * size
