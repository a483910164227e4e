"""Compiles a JSON Schema to grammar rules, in the notation of a format's arguments: JSON, Python or tags.

The rules must allow every value that the schema allows. If a valid value were masked, the model would write a different
value, which would pass validation unnoticed. There are two exceptions: declared keys must come in the schema's order,
and an object that lists its keys gets no key that the schema does not mention. A keyword that is not read here is left
to validation.
"""

import re
import string
from collections.abc import Callable, Iterator

from toolcall_proxy.constraints.gbnf import (
    APART,
    ESCAPED,
    JSON_ESCAPES,
    NEVER,
    NUMBER,
    PYTHON_ESCAPES,
    Alternative,
    Delimiters,
    Rules,
    characters,
    integers,
    literal,
    none_of,
    raw_string,
)
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.formats.definition import CallSyntax, Format, lead
from toolcall_proxy.formats.writing import argument_frame, write_arguments, write_json, write_value
from toolcall_proxy.schema.alternatives import (
    TYPES,
    alternatives,
    constants_of,
    properties_of,
    required_of,
    stated_types,
    type_name,
)
from toolcall_proxy.schema.rewriting import Location, rewritten

PLAIN_JSON = Format(call=(CallSyntax(open=("",)),))

_ANY_KEY = "\ue000"  # This placeholder stands for any key that the schema does not declare.
# Each of these may allow or demand a key that `properties` does not list.
_MENTION_OTHER_KEYS = (
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "if", "not", "$dynamicRef", "$recursiveRef"),
)
_PUNCTUATION = {*map(chr, range(128))} - {*string.ascii_letters, *string.digits, *"_$@.-"}
# For each notation with unquoted keys: the characters that cannot begin a key, and those that cannot occur later in it.
_NOT_IN_KEY = {
    "python": (_PUNCTUATION, _PUNCTUATION),
    "bare_keys": ({*" \t\r\n:,{}[]<\"'"}, {*"\n:,{}<"}),
    "tags": ({*" \t\r\n<>/\"'"}, {*"\n<>"}),
}

# Returns the rule for one member of an object, given the member's key and schema.
Member = Callable[[str, object], str]


class ValueRules:
    """Adds the rules for one root schema to a grammar.

    `in_tag` is set for the inner compiler that writes arrays and objects as JSON inside an argument's tags.
    """

    def __init__(self, rules: Rules, format: Format, root: Schema, *, in_tag: bool = False) -> None:
        self._rules, self._format, self._root = rules, format, root if in_tag else without_rebased_references(root)
        self._body = format.call[0].body
        self._tags = format.call[0].has_tags
        self._json = ValueRules(rules, PLAIN_JSON, self._root, in_tag=True) if self._body == "tagged" else self
        # An unescaped string is matched one character at a time, so every value that may take its place must be too.
        # Elsewhere each key, string and number is one lexeme for llguidance, which is far faster.
        self._by_characters = in_tag or self._body not in ("json", "python")
        self._spell = characters if self._by_characters else literal
        # Whitespace is bounded, because a model that is allowed to write it forever sometimes does.
        self._space = rules.either([APART], ['" "'], [r'"\n" [ \t]{0,24}'])
        # Each entry keeps its schema alive, so that no other object can reuse the id in the entry's key.
        self._made: dict[tuple[str, int], tuple[object, str]] = {}

    def answer(self) -> str:
        """Return the rule for any value that the root schema allows."""
        return self._value(self._root)

    def arguments(self) -> str:
        """Return the rule for a call's arguments, which are the objects that the root schema allows."""
        objects = [plain for type, plain in self._kinds(self._root) if type == "object"]
        if self._body == "python":
            return self._rules.either(*(['"("', self._members(plain, self._keyword), '")"'] for plain in objects))
        return self._rules.either(*map(self._object, objects))

    def _value(self, schema: object) -> str:
        return self._once("", schema, lambda: [self._symbols(*kind) for kind in self._kinds(schema)])

    def _once(self, key: str, schema: object, make: Callable[[], list[Alternative]]) -> str:
        """Make only one rule for each key and schema. A recursive schema then refers back to its own rule."""
        if (key, id(schema)) not in self._made:
            name = self._rules.reserve()
            self._made[key, id(schema)] = schema, name
            self._rules.define(name, make())
        return self._made[key, id(schema)][1]

    def _kinds(self, schema: object) -> list[tuple[str, Schema]]:
        return [kind for plain in plain_alternatives(schema, self._root) for kind in kinds_of(plain)]

    def _symbols(self, type: str, plain: Schema) -> Alternative:
        """Return the symbols for a value of this type that matches the plain schema."""
        if type in ("array", "object"):
            return self._json._array(plain) if type == "array" else self._json._object(plain)
        if "const" in plain:
            return [self._lexeme([self._spell(write_value(self._format, plain["const"]))])]
        if type != "string":
            return [self._lexeme(*integers(plain)) if type == "integer" else self._lexeme([NUMBER])]
        if self._body == "bare_keys" and self._format.strings:
            quote = self._format.strings.quote
            return [self._spell(quote), self._raw_string(plain, Delimiters(quote, followers=",]}"))]
        return [self._quoted_string(plain)]

    def _lexeme(self, *options: Alternative) -> str:
        """Return a rule that llguidance compiles into one lexeme, unless values are matched by characters."""
        return self._rules.either(*([*symbols, APART] if self._by_characters else symbols for symbols in options))

    def _text(self, text: str) -> str:
        """Return the symbol for fixed text, in which `_ANY_KEY` stands for any key that the notation can hold."""
        before, free, after = text.partition(_ANY_KEY)
        if not free:
            return self._spell(text)
        not_first, nowhere = _NOT_IN_KEY["tags" if self._tags else self._body]
        key = f"{none_of(not_first)} {none_of({*nowhere, *after[:1]})}*"
        return self._lexeme([self._spell(before), key, self._spell(after)])

    def _quoted_string(self, plain: Schema) -> str:
        low, high = _count(plain, "minLength") or 0, _count(plain, "maxLength")
        quotes, escapes = ('"', JSON_ESCAPES) if self._body == "json" else ("\"'", PYTHON_ESCAPES)
        quoted = []
        for quote in quotes:
            character = self._lexeme([none_of({quote, *ESCAPED})], *([escape] for escape in escapes))
            quoted.append([literal(quote), self._rules.repeat([character], low, high), literal(quote)])
        return self._rules.either(*quoted)

    def _raw_string(self, plain: Schema, ends: Delimiters) -> str:
        """`minLength` is left to validation: a closer cannot be masked without masking text that begins like it."""
        return raw_string(self._rules, ends, _count(plain, "maxLength"), self._text)

    def _array(self, plain: Schema) -> Alternative:
        def item(schema: object) -> str:
            return self._tag("item", schema) if self._tags else self._value(schema)

        rules, comma = self._rules, [] if self._tags else ['","', self._space]
        if "const" in plain:
            items = [symbol for value in plain["const"] for symbol in (*comma, item({"const": value}))][len(comma) :]
            low = len(items)
        else:
            low, high = _count(plain, "minItems") or 0, _count(plain, "maxItems")
            any_item = item(True if plain.get("prefixItems") else plain.get("items", True))
            items = [any_item, rules.repeat([*comma, any_item], max(low - 1, 0), None if high is None else high - 1)]
        inside = self._padded(items or [NEVER], may_be_empty=not low)
        return [inside] if self._tags else ['"["', inside, '"]"']

    def _object(self, plain: Schema) -> Alternative:
        return [self._members(plain, self._tag)] if self._tags else ['"{"', self._members(plain, self._pair), '"}"']

    def _members(self, plain: Schema, member: Member) -> str:
        """Return the rule for an object's members: the declared keys in order, and then any undeclared keys."""
        rules, required, others = self._rules, set(required_of(plain)), undeclared_values(plain)
        comma = [] if self._tags else ['","', self._space]
        declared = properties_of(plain)
        schemas = {key: [schema] for key, schema in declared.items()}
        schemas |= {key: others for key in required_of(plain) if key not in declared}

        def any_of(key: str, options: list[object]) -> str:
            members = [member(key, schema) for schema in options]
            return members[0] if len(members) == 1 else rules.either(*([symbol] for symbol in members))

        # The pattern for undeclared keys also matches declared keys. If it excluded them, a model that writes a key out
        # of order would be forced to misspell that key.
        other = any_of(_ANY_KEY, others) if has_undeclared_keys(plain) else NEVER
        # The rules are built from the last key backwards. `rest` matches the remaining members after an earlier member,
        # so each has a comma before it. `first` matches the remaining members when no member came before.
        rest = rules.repeat([*comma, other])
        first = rules.either([other, rest])
        for key, options in reversed(schemas.items()):
            current = any_of(key, options)
            first = rules.either([current, rest], *([] if key in required else [[first]]))
            rest = rules.either([*comma, current, rest], *([] if key in required else [[rest]]))
        return self._padded([first], may_be_empty=not required)

    def _padded(self, inside: Alternative, *, may_be_empty: bool) -> str:
        space = APART if self._tags else self._space
        return self._rules.either([space, *inside, space], *([[space]] if may_be_empty else []))

    def _pair(self, key: str, schema: object) -> str:
        """Return the rule for a member written as `key: value`."""
        bare = self._body == "bare_keys"
        if key == _ANY_KEY:
            written = self._rules.either([self._quoted_string({})], [self._text(key) if bare else NEVER])
        elif bare and re.fullmatch(r"""[^\s:,{}\[\]<"'=][^\n:,{}<=]*(?<!\s)""", key):
            written = self._spell(key)
        else:
            written = self._spell(repr(key) if self._body == "python" else write_json(key))
        return self._rules.either([written, '":"', '" "?', APART, self._value(schema)])

    def _keyword(self, key: str, schema: object) -> str:
        """Return the rule for a Python keyword argument."""
        return self._rules.either([self._text(key), '"="', APART, self._value(schema)])

    def _tag(self, key: str, schema: object) -> str:
        """Return the rule for a member written between an opening and a closing tag."""

        def make() -> list[Alternative]:
            kinds = self._kinds(schema)
            # An unrestricted string also matches nested elements, since their first opener ends the grammar. Keeping
            # the other alternatives would double the engine's stacks at each `item` tag, because that tag may be either
            # an array's item or an object's key.
            if self._body == "elements" and any(map(_is_unrestricted_string, kinds)):
                kinds = [("string", {})]
            return [self._tagged(key, *kind) for kind in kinds]

        return self._once(f"<{key}>", schema, make)

    def _tagged(self, key: str, type: str, plain: Schema) -> Alternative:
        format, frame = self._format, argument_frame(self._format, key, type)
        if type != "string":
            return [self._text(frame.before), *self._symbols(type, plain), self._text(frame.after)]
        if "const" in plain:  # The writer knows when a string's own newlines need padding.
            written = write_arguments(format, {key: plain["const"]}).removeprefix(frame.before)
            value = characters(written.removesuffix(frame.after))
            return [self._text(frame.before), value, self._text(frame.after), APART]
        assert format.argument
        group = format.group.close if format.group else ()
        markers = [*filter(None, map(lead, format.argument.open + format.call[0].close + group))]
        closer, pad = frame.after.strip(), r'"\n"?' if format.argument.padded else '""'
        ends = Delimiters(
            closer,
            followers={marker[0] for marker in markers},
            markers=markers,
            before='""' if frame.before.endswith("\n") else pad,
            after=pad,
            tail=frame.after.partition(closer)[2],
        )
        return [self._text(frame.before), self._raw_string(plain, ends)]


def plain_alternatives(schema: object, root: Schema) -> list[Schema]:
    """Return the schema's alternatives. An alternative may have undeclared keys if another mentions more keys."""
    plains = alternatives(schema, root)
    mentioned = [{*properties_of(plain), *required_of(plain)} for plain in plains]
    total = len(set[str]().union(*mentioned))
    return [
        plain | {"propertyNames": True} if len(keys) < total else plain
        for plain, keys in zip(plains, mentioned, strict=True)
    ]


def kinds_of(plain: Schema) -> Iterator[tuple[str, Schema]]:
    """Yield each allowed type with its schema. A listed value, a boolean or null gets a schema of its own."""
    constants = constants_of(plain)
    if constants is None:
        types = stated_types(plain) or set(TYPES)
        words: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
        constants = [word for type in words if type in types for word in words[type]]
        skipped = {*words, "integer"} if "number" in types else words
        yield from ((type, plain) for type in TYPES if type in types and type not in skipped)
    for value in constants:
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            yield "object", {"properties": properties, "required": [*value]}
        else:
            yield type_name(value), {"const": value}


def _is_unrestricted_string(kind: tuple[str, Schema]) -> bool:
    type, plain = kind
    return type == "string" and "const" not in plain and _count(plain, "maxLength") is None


def has_undeclared_keys(plain: Schema) -> bool:
    mentioned = any(plain.get(keyword) not in (None, False) for keyword in _MENTION_OTHER_KEYS)
    return mentioned or not isinstance(plain.get("properties"), dict)


def undeclared_values(plain: Schema) -> list[object]:
    """Return the schemas that an undeclared key's value may match. Patterns are not matched against the keys."""
    others, patterns = plain.get("additionalProperties"), plain.get("patternProperties")
    if others is not False and not isinstance(others, dict):
        return [True]
    return [others, *patterns.values()] if isinstance(patterns, dict) else [others]


def without_rebased_references(root: Schema) -> Schema:
    """Rename each `$ref` below a nested `$id` to `$dynamicRef`, which the compiler does not follow.

    Such a reference is relative to the schema with that `$id`, whereas `resolve` would look it up from the root.
    """

    def unfollowed(schema: Schema, _: Location) -> Schema:
        return {"$dynamicRef" if key == "$ref" else key: value for key, value in schema.items()}

    def transform(schema: Schema, _: Location) -> Schema:
        identifier = schema.get("$id")
        rebased = isinstance(identifier, str) and identifier.partition("#")[0]
        return rewritten(schema, unfollowed) if rebased else schema

    result: Schema = rewritten(root | {"$id": None}, transform)
    return result


def _count(plain: Schema, keyword: str) -> int | None:
    """Return the value of a keyword such as `maxLength`, or None if it is absent or malformed."""
    value = plain.get(keyword)
    return value if type(value) is int and value >= 0 else None
