"""The values that pass between a worker and its validation processes, and how the library's errors become violations.

Every worker imports this module, so it must not import jsonschema-rs at run time.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

Path = tuple[str | int, ...]

_INDEX = re.compile(r"\+?0*[0-9]{1,19}")  # The library reports an object key of this form as a number.
_KEYWORD_OF_ERROR = {"oneOfNotValid": "oneOf", "falseSchema": "false"}


@dataclass(frozen=True, slots=True)
class SchemaViolation:
    """One place where a value breaks its schema. The path of a missing or forbidden key ends in that key."""

    path: Path
    keyword: str
    message: str


class Uncheckable(Exception):
    """Validation could not decide whether a value is valid.

    `schema_at_fault` is true if the schema itself is at fault, and false if only this value was too costly to check.
    """

    def __init__(self, message: str, schema_at_fault: bool) -> None:
        super().__init__(message, schema_at_fault)
        self.message, self.schema_at_fault = message, schema_at_fault

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True)
class Strategy:
    """How one attempt at validation is made.

    `linear_patterns` selects the linear-time regex engine. If `left_out` is None, every keyword is checked. Otherwise
    the keywords in it are skipped, and so is any keyword that cannot be checked.
    """

    linear_patterns: bool = False
    left_out: frozenset[str] | None = None


def violations_of(error: ValidationError, value: object) -> Iterator[SchemaViolation]:
    """Convert one of the library's errors to violations, each with the deepest path in `value` that is at fault."""
    details: dict[str, Any] = error.kind.as_dict()
    path = next(_paths(error.instance_path, value, error.instance), tuple(error.instance_path))
    keyword = details.get("keyword") or _KEYWORD_OF_ERROR.get(error.kind.name, error.kind.name)
    if keyword == "required":
        yield _violation((*path, details["property"]), keyword, "this key is required")
    elif keyword in ("additionalProperties", "unevaluatedProperties", "propertyNames"):
        for key in details.get("unexpected") or [details["error"].instance]:
            yield _violation((*path, key), "additionalProperties", "this key is not allowed")
    elif keyword == "false" and path and isinstance(path[-1], str):
        yield _violation(path, "additionalProperties", "this key is not allowed")
    elif keyword in ("anyOf", "oneOf") and len(branches := _plausible(details["context"], error)) == 1 and branches[0]:
        for inner in branches[0]:
            yield from violations_of(inner, value)
    else:
        yield _violation(path, keyword, error.message)


def shortened(message: str) -> str:
    """Cut the middle out of a long message. The library quotes the value first and states the problem last."""
    return message if len(message) <= 300 else f"{message[:100]} ... {message[-200:]}"


def _plausible(branches: list[list[ValidationError]], union: ValidationError) -> list[list[ValidationError]]:
    """Return the union's branches that the value may have been meant for, by its type and then by a discriminator."""
    depth = len(union.instance_path)
    filters: list[tuple[int, Callable[[Any], bool]]] = [
        (depth, lambda kind: kind.name in ("type", "falseSchema")),
        (depth + 1, lambda kind: kind.name == "const" or (kind.name == "enum" and len(kind.options) == 1)),
        (depth + 1, lambda kind: kind.name == "enum"),
    ]
    for deepest, rules_out in filters:
        if len(branches) > 1:
            branches = [
                errors
                for errors in branches
                if not any(len(error.instance_path) <= deepest and rules_out(error.kind) for error in errors)
            ]
    return branches


def _paths(steps: list[str | int], value: object, target: object) -> Iterator[Path]:
    """Yield the paths to the target that the library's steps can stand for.

    The steps are ambiguous, because the library reports the key "007" as 7 and omits the key "".
    """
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
    return SchemaViolation(path, keyword, f"${shortened(place)}: {shortened(message)}")
