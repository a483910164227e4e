"""Compiles a JSON Schema to a regular expression for its JSON texts, which is the constraint that TGI gets.

TGI can compile a schema itself, but its compiler forbids most escapes in strings, refuses common schemas, and overflows
the router's stack on a recursive one. The expression made here allows every valid value, with the same two exceptions
as in `values.py`. Lengths, ranges and patterns are left to validation, because TGI builds an automaton over the whole
vocabulary while all its other requests wait.
"""

import re

from toolcall_proxy.constraints.values import (
    has_undeclared_keys,
    kinds_of,
    plain_alternatives,
    undeclared_values,
    without_rebased_references,
)
from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.cpu_budget import checkpoint
from toolcall_proxy.formats.writing import write_json
from toolcall_proxy.schema.alternatives import TooComplex, properties_of, required_of

_MAX_CHARACTERS = 2500  # With a vocabulary of 49,000 tokens, TGI needs up to about 10 s for this many.
_MAX_VALUES = 1000
_MAX_DEPTH = 16

_INTEGER = "-?(0|[1-9][0-9]*)"
_STRING = r'"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_SCALARS = {"string": _STRING, "integer": _INTEGER, "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"}
_NOT_ASCII = r"[^\x00-\x7f]"
_COMMA = ", ?"
_METACHARACTER = re.compile(r"[\\^$.|?*+()\[\]{}]")


def schema_regex(schema: Schema) -> str:
    """Return the expression, or an empty string if it would be too large.

    That is always so if the schema is recursive or has a value of any type, since such values nest without limit.
    """
    root = without_rebased_references(schema)
    try:
        expression = _Compiler(root).value(root, 0) or ""
    except TooComplex:
        return ""
    # Once an expression names a character of several bytes, outlines-core keeps others that begin with the same byte
    # out of every free string. Any such character may therefore stand for another, and validation checks which it is.
    return re.sub(_NOT_ASCII, lambda _: _NOT_ASCII, expression) if _STRING in expression else expression


class _Compiler:
    """Each method returns None if no value can match."""

    def __init__(self, root: Schema) -> None:
        self._root, self._values = root, 0

    def value(self, schema: object, depth: int) -> str | None:
        checkpoint()
        self._values += 1
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES:
            raise TooComplex
        kinds = (kind for plain in plain_alternatives(schema, self._root) for kind in kinds_of(plain))
        return _either([self._of_type(type, plain, depth + 1) for type, plain in kinds])

    def _of_type(self, type: str, plain: Schema, depth: int) -> str | None:
        if type == "array":
            return self._array(plain, depth)
        if type == "object":
            return self._object(plain, depth)
        return _literal(plain["const"]) if "const" in plain else _SCALARS[type]

    def _array(self, plain: Schema, depth: int) -> str:
        if "const" in plain:
            items = _COMMA.join(self.value({"const": item}, depth) or "" for item in plain["const"])
        else:
            item = self.value(True if plain.get("prefixItems") else plain.get("items", True), depth)
            items = f"({item}({_COMMA}{item})*)?" if item else ""
        return rf"\[ ?{items} ?\]"

    def _object(self, plain: Schema, depth: int) -> str | None:
        """The declared keys come in order, and then any undeclared keys."""
        required, declared, others = required_of(plain), properties_of(plain), undeclared_values(plain)
        schemas = {key: [schema] for key, schema in declared.items()}
        schemas |= {key: others for key in required if key not in declared}
        # The expression is built from the last key backwards. `rest` matches the remaining members after an earlier
        # member, so each has a comma before it. `first` matches the remaining members when no member came before.
        other = self._member(_STRING, others, depth) if has_undeclared_keys(plain) else None
        rest = f"({_COMMA}{other})*" if other else ""
        first = other and other + rest
        for key, options in reversed(schemas.items()):
            member = self._member(_literal(key), options, depth)
            if key in required:
                if not member:
                    return None
                first, rest = _either([member + rest]), _COMMA + member + rest
            elif member:
                first, rest = _either([member + rest, first]), f"({_COMMA}{member})?{rest}"
        members = first if required else first and f"({first})?"
        return rf"\{{ ?{members or ''} ?\}}"

    def _member(self, key: str, schemas: list[object], depth: int) -> str | None:
        value = _either([self.value(schema, depth) for schema in schemas])
        return value and f"{key}: ?{value}"


def _either(options: list[str | None]) -> str | None:
    """Join the options that can match. Every part of the expression passes through here, so this limits its size."""
    possible = [*dict.fromkeys(filter(None, options))]
    if sum(map(len, possible)) > _MAX_CHARACTERS:
        raise TooComplex
    return f"({'|'.join(possible)})" if len(possible) > 1 else next(iter(possible), None)


def _literal(value: object) -> str:
    return _METACHARACTER.sub(r"\\\g<0>", write_json(value))
