"""Runs jsonschema-rs on one value, with ECMA-262 regular expressions. No remote reference is ever fetched.

Patterns are matched by `regress`, not by the library's own backtracking engine (`FancyRegexOptions`). As of version
0.60, the library lets the digit and word classes match all of Unicode in any pattern that has a look-around or a
back-reference, which lets invalid values pass. It also refuses patterns that JavaScript allows, such as a bare `{`.
"""

import contextlib
import itertools
import re
import signal
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import jsonschema_rs
import msgspec
import regress

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.schema.alternatives import resolve
from toolcall_proxy.schema.rewriting import in_draft_2020_12, without
from toolcall_proxy.schema.violations import SchemaViolation, Strategy, Uncheckable, shortened, violations_of

Matcher = Callable[[str], bool]

_MAX_VIOLATIONS = 32
_CPU_SECONDS = 2.0
_MEMORY_BYTES = 256 << 20
_LEFT_OUT = "x-left-out"  # This key marks a subschema from which keywords were removed.
# A keyword on the left changes its meaning when a keyword on the right is removed, so it must be removed too.
_DEPENDS_ON = {"additionalProperties": {"properties", "patternProperties"}, "items": {"prefixItems"}}

# Schemas generated from Python and Go code use this regex syntax. It is unambiguous, so it is translated, not refused.
_FOREIGN_SYNTAX = {r"\A": r"(?<![^])", r"\Z": r"(?![^])", r"\z": r"(?![^])", "(?P<": "(?<"}
_TOKEN = re.compile(r"\\.|\(\?P<", re.DOTALL)
_LEADING_FLAGS = re.compile(r"\(\?([ims]+)\)")


class BadPattern(ValueError):
    """A schema's pattern is not a regular expression."""


def violations_in(text: str, schema: Schema, strategy: Strategy) -> list[SchemaViolation]:
    """Return the first violations in the JSON text. Raise `Uncheckable` if the schema does not compile."""
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as cause:
        return [SchemaViolation((), "json", f"it is not valid JSON ({cause})")]
    try:
        validator = _compile(schema, value, strategy)
    except (ValueError, RecursionError) as cause:
        raise Uncheckable(shortened(getattr(cause, "message", str(cause))), schema_at_fault=True) from None
    violations = (violation for error in validator.iter_errors(value) for violation in violations_of(error, value))
    return list(dict.fromkeys(itertools.islice(violations, _MAX_VIOLATIONS)))


@contextlib.contextmanager
def limits() -> Iterator[None]:
    """Kill this process if it takes too much CPU time or memory, even in native code. Windows has no such limits."""
    # Ctrl-C reaches this process too, but the requests that the server is still finishing need it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, ValueError):
            import resource

            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
            stack.callback(signal.setitimer, signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        yield


def _compile(root: Schema, value: object, strategy: Strategy) -> jsonschema_rs.Validator:
    """Build a validator for this value only, since `patternProperties` is matched against its keys in advance."""
    matcher = cache(_linear_matcher if strategy.linear_patterns else _ecma_matcher)
    keys = cache(lambda: set(_keys_in(value)))

    class Pattern:
        """Replaces the library's `pattern` keyword."""

        def __init__(self, parent_schema: Schema, value: Any, schema_path: list[str | int]) -> None:
            self._pattern, self._matches = value, matcher(value)

        def validate(self, instance: object) -> None:
            if isinstance(instance, str) and not self._matches(instance):
                raise ValueError(f"{instance!r} does not match {self._pattern!r}")

    def adapt(schema: Schema) -> Schema:
        if strategy.left_out is not None:
            schema = _checkable_part(schema, root, strategy.left_out)
        # The library's error names the forbidden keys only if these two keywords are written in the longer way.
        if schema.get("additionalProperties") is False:
            schema.setdefault("properties", {})
        if schema.get("propertyNames") is False:
            schema["propertyNames"] = {"not": {}}
        if isinstance(by_pattern := schema.get("patternProperties"), dict):
            schema["patternProperties"] = {
                _pattern_for_keys(list(filter(matcher(pattern), keys())), number): subschema
                for number, (pattern, subschema) in enumerate(by_pattern.items())
            }
        return schema

    converted = in_draft_2020_12(root, adapt)
    return jsonschema_rs.Draft202012Validator(converted, keywords={"pattern": Pattern}, offline=True)


def _keys_in(value: object) -> Iterator[str]:
    """Yield the keys of every object in a JSON value, at any depth."""
    if isinstance(value, dict):
        yield from value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _keys_in(child)


def _pattern_for_keys(keys: list[str], number: int) -> str:
    """Return a pattern that matches only these keys.

    The library matches keys with its own regex engine, for `patternProperties`, `additionalProperties` and
    `unevaluatedProperties`, so it is given the keys that our engine matched. The last branch holds `number` and matches
    nothing. It keeps two patterns distinct when they matched the same keys.
    """
    return f"^(?:{'|'.join([*map(_escaped, keys), f'${number}'])})$"


def _checkable_part(schema: Schema, root: Schema, left_out: frozenset[str]) -> Schema:
    """Remove the keywords that cannot be checked. The result allows every value that the original schema allows."""
    removed = {key for key, value in schema.items() if key in left_out or not _is_checkable(key, value, root)}
    removed |= {key for key, others in _DEPENDS_ON.items() if removed & others}
    part = without(schema, *removed)
    if removed:
        part[_LEFT_OUT] = True

    def may_be_looser(subschema: object) -> bool:
        return any(key in (_LEFT_OUT, "$ref") for key in _keys_in(subschema))

    # Under these keywords, a looser subschema would make the enclosing schema stricter.
    for key, basis in (("not", "not"), ("if", "if"), ("maxContains", "contains")):
        if key in part and may_be_looser(part.get(basis)):
            del part[key]
    if may_be_looser(part.get("oneOf")):
        part["allOf"] = [*part.get("allOf", []), {"anyOf": part.pop("oneOf")}]
    for key in ("unevaluatedProperties", "unevaluatedItems"):
        if key in part and may_be_looser(part):
            del part[key]
    return part


def _is_checkable(keyword: str, value: Any, root: Schema) -> bool:
    if keyword in ("$ref", "$dynamicRef"):
        return isinstance(resolve(value, root), dict | bool)
    if keyword == "$id" or not jsonschema_rs.meta.is_valid({keyword: value}):
        return False
    try:
        for pattern in [value] if keyword == "pattern" else value if keyword == "patternProperties" else ():
            _ecma_matcher(pattern)
    except BadPattern:
        return False
    return True


def _ecma_matcher(pattern: str) -> Matcher:
    """Compile a pattern as ECMA-262 defines it. The engine backtracks, so the caller must limit its time."""
    flags = _LEADING_FLAGS.match(pattern)
    source = _TOKEN.sub(_respelled, pattern[flags.end() if flags else 0 :])
    # Unicode mode refuses syntax that JavaScript otherwise allows, such as a bare `{` or `[\w-.]`, so legacy mode is
    # the fallback. But only Unicode mode knows `\p{...}`.
    for mode in ("u",) if r"\p{" in source.lower() else ("u", ""):
        try:
            regex = regress.Regex(source, mode + (flags[1] if flags else ""))
        except regress.RegressError:
            continue
        return lambda text: regex.find(text) is not None
    raise BadPattern(f"{pattern!r} is not a regular expression")


def _linear_matcher(pattern: str) -> Matcher:
    """Compile a pattern for Rust's linear-time engine, unless it needs backtracking, as a look-ahead does."""
    try:
        return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=jsonschema_rs.RegexOptions()).is_valid
    except jsonschema_rs.ValidationError:
        return _ecma_matcher(pattern)


def _escaped(text: str) -> str:
    """Return a pattern for exactly this text, in a spelling that every regex engine reads alike."""
    return "".join(f"\\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char for char in text)


def _respelled(match: re.Match[str]) -> str:
    """Translate foreign syntax, and rewrite escaped punctuation, which Unicode mode may refuse, as a hex escape."""
    token = match[0]
    return _FOREIGN_SYNTAX.get(token) or (token if token[1].isascii() and token[1].isalnum() else _escaped(token[1]))
