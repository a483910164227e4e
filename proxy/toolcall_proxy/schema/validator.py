"""Runs jsonschema-rs with our own patterns, and turns its errors into misfits. Nothing is fetched."""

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
from jsonschema_rs import ValidationError

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.schema.alternatives import resolve
from toolcall_proxy.schema.normalising import modernised
from toolcall_proxy.schema.violations import Method, Path, SchemaViolation, Uncheckable

# MERGED constraints.patterns: Regular expressions as JSON Schema means them: ECMA-262's, in which `\\d`, `\\w` and `\\b` are ASCII.


Matcher = Callable[[str], bool]

# Schemas made from Python and Go code use these spellings. Each has one meaning, so it is read and not refused.
_FOREIGN = {r"\A": r"(?<![^])", r"\Z": r"(?![^])", r"\z": r"(?![^])", "(?P<": "(?<"}
_TOKEN = re.compile(r"\\.|\(\?P<", re.DOTALL)
_LEADING_FLAGS = re.compile(r"\(\?([ims]+)\)")


class BadPattern(ValueError):
    pass


def exact_matcher(pattern: str) -> Matcher:
    """This engine backtracks, so the caller must limit its time."""
    flags = _LEADING_FLAGS.match(pattern)
    source = _TOKEN.sub(_respelled, pattern[flags.end() if flags else 0 :])
    # Unicode mode refuses what JavaScript otherwise allows, such as a bare `{` or `[\w-.]`. Only it knows `\p{...}`.
    for mode in ("u",) if r"\p{" in source.lower() else ("u", ""):
        try:
            regex = regress.Regex(source, mode + (flags[1] if flags else ""))
        except regress.RegressError:
            continue
        return lambda text: regex.find(text) is not None
    raise BadPattern(f"{pattern!r} is not a regular expression")


def linear_matcher(pattern: str) -> Matcher:
    """Matches in linear time, unless the pattern has what only backtracking can do, such as a look-ahead."""
    try:
        return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=jsonschema_rs.RegexOptions()).is_valid
    except jsonschema_rs.ValidationError:
        return exact_matcher(pattern)


def escaped(text: str) -> str:
    """A pattern for exactly this text, which every engine reads alike."""
    return "".join(f"\\x{ord(one):02x}" if one.isascii() and not one.isalnum() else one for one in text)


def _respelled(match: re.Match[str]) -> str:
    token = match[0]
    return _FOREIGN.get(token) or (token if token[1].isascii() and token[1].isalnum() else escaped(token[1]))


_MAX_VIOLATIONS = 32
_CPU_SECONDS = 2.0
_MEMORY_BYTES = 256 << 20
_INDEX = re.compile(r"\+?0*[0-9]{1,19}")
_LEFT_OUT = "x-left-out"
_KEYWORDS = {"oneOfNotValid": "oneOf", "falseSchema": "false"}
# A keyword on the left means something else once one on the right is gone.
_DEPENDS_ON = {"additionalProperties": {"properties", "patternProperties"}, "items": {"prefixItems"}}


def violations_in(text: str, schema: Schema, method: Method) -> list[SchemaViolation]:
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as cause:
        return [SchemaViolation((), "json", f"it is not valid JSON ({cause})")]
    try:
        validator = _compile(schema, value, method)
    except (ValueError, RecursionError) as cause:
        raise Uncheckable(_shortened(getattr(cause, "message", str(cause))), lasting=True) from None
    violations = (violation for error in validator.iter_errors(value) for violation in _violations(error, value))
    return list(dict.fromkeys(itertools.islice(violations, _MAX_VIOLATIONS)))


@contextlib.contextmanager
def limits() -> Iterator[None]:
    """Kills this process if it takes too much CPU time or memory, even in native code. Windows has no such limits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches this process too, but open answers still need it.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, ValueError):
            import resource

            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
            stack.callback(signal.setitimer, signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        yield


def _compile(root: Schema, value: object, method: Method) -> jsonschema_rs.Validator:
    """A validator for this one value."""
    matcher = cache(linear_matcher if method.linear_patterns else exact_matcher)
    keys = cache(lambda: set(_keys_in(value)))

    class Pattern:
        def __init__(self, parent_schema: Schema, value: Any, schema_path: list[str | int]) -> None:
            self._pattern, self._matches = value, matcher(value)

        def validate(self, instance: object) -> None:
            if isinstance(instance, str) and not self._matches(instance):
                raise ValueError(f"{instance!r} does not match {self._pattern!r}")

    def adapt(schema: Schema) -> Schema:
        if method.left_out is not None:
            schema = _checkable_part(schema, root, method.left_out)
        if schema.get("additionalProperties") is False:
            schema.setdefault("properties", {})  # Without it the library does not name the forbidden keys.
        if schema.get("propertyNames") is False:
            schema["propertyNames"] = {"not": {}}  # The same holds here.
        if isinstance(by_pattern := schema.get("patternProperties"), dict):
            schema["patternProperties"] = {
                _exactly(list(filter(matcher(pattern), keys())), number): subschema
                for number, (pattern, subschema) in enumerate(by_pattern.items())
            }
        return schema

    return jsonschema_rs.Draft202012Validator(modernised(root, adapt), keywords={"pattern": Pattern}, offline=True)


def _keys_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _keys_in(child)


def _exactly(keys: list[str], number: int) -> str:
    """A pattern for these keys alone. The last branch matches nothing, and keeps equal patterns apart.

    The library matches keys with its own engine, in three keywords, so it is given the result of ours.
    """
    return f"^(?:{'|'.join([*map(escaped, keys), f'${number}'])})$"


def _checkable_part(schema: Schema, root: Schema, left_out: frozenset[str]) -> Schema:
    """The schema without the keywords that cannot be checked. It allows every value that the whole one does."""
    gone = {key for key, value in schema.items() if key in left_out or not _is_checkable(key, value, root)}
    gone |= {key for key, others in _DEPENDS_ON.items() if gone & others}
    part: Schema = {key: value for key, value in schema.items() if key not in gone} | (
        {_LEFT_OUT: True} if gone else {}
    )

    def may_be_looser(subschema: object) -> bool:
        return any(key in (_LEFT_OUT, "$ref") for key in _keys_in(subschema))

    # Under these keywords, a looser subschema would make the whole schema stricter.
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
            exact_matcher(pattern)
    except BadPattern:
        return False
    return True


def _violations(error: ValidationError, value: object) -> Iterator[SchemaViolation]:
    details: dict[str, Any] = error.kind.as_dict()
    path = next(_paths(error.instance_path, value, error.instance), tuple(error.instance_path))
    keyword = details.get("keyword") or _KEYWORDS.get(error.kind.name, error.kind.name)
    if keyword == "required":
        yield _violation((*path, details["property"]), keyword, "this key is required")
    elif keyword in ("additionalProperties", "unevaluatedProperties", "propertyNames"):
        for key in details.get("unexpected") or [details["error"].instance]:
            yield _violation((*path, key), "additionalProperties", "this key is not allowed")
    elif keyword == "false" and path and isinstance(path[-1], str):
        yield _violation(path, "additionalProperties", "this key is not allowed")
    elif keyword in ("anyOf", "oneOf") and len(branches := _plausible(details["context"], error)) == 1 and branches[0]:
        for inner in branches[0]:
            yield from _violations(inner, value)
    else:
        yield _violation(path, keyword, error.message)


def _plausible(branches: list[list[ValidationError]], union: ValidationError) -> list[list[ValidationError]]:
    """The branches that the value may have been meant for: first by its type, then by a discriminating key."""
    depth = len(union.instance_path)
    signs: list[tuple[int, Callable[[Any], bool]]] = [
        (depth, lambda kind: kind.name in ("type", "falseSchema")),
        (depth + 1, lambda kind: kind.name == "const" or (kind.name == "enum" and len(kind.options) == 1)),
        (depth + 1, lambda kind: kind.name == "enum"),
    ]
    for deepest, rules_out in signs:
        if len(branches) > 1:
            branches = [
                errors
                for errors in branches
                if not any(len(error.instance_path) <= deepest and rules_out(error.kind) for error in errors)
            ]
    return branches


def _paths(steps: list[str | int], value: object, target: object) -> Iterator[Path]:
    """The paths to the target that the library's steps can mean. It gives the key "007" as 7, and omits the key ""."""
    if not steps and value == target:
        yield ()
    elif isinstance(value, list) and steps and isinstance(index := steps[0], int) and index < len(value):
        yield from ((index, *rest) for rest in _paths(steps[1:], value[index], target))
    elif isinstance(value, dict):
        for key, child in value.items():
            if not key or steps[:1] == [int(key) if _INDEX.fullmatch(key) else key]:
                yield from ((key, *rest) for rest in _paths(steps[1:] if key else steps, child, target))


def _violation(path: Path, keyword: str, message: str) -> SchemaViolation:
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return SchemaViolation(path, keyword, f"${_shortened(place)}: {_shortened(message)}")


def _shortened(message: str) -> str:
    """A message begins with the value, however long, and ends with what is wrong with it."""
    return message if len(message) <= 300 else f"{message[:100]} ... {message[-200:]}"
