"""Validates against a client's schema, which may be hostile. Costly work runs in a process that can be killed."""

import contextlib
import re

import anyio
import anyio.to_process
import msgspec
from anyio.lowlevel import RunVar

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.schema.violations import Method, SchemaViolation, Uncheckable

__all__ = ["SchemaViolation", "Uncheckable", "find_violations"]

_PROCESSES = 4  # For each worker. They start when needed.
_SECONDS = 30  # The process also has a much lower limit on CPU time, which does not depend on the machine's load.
_PATTERNS = frozenset({"pattern", "patternProperties"})
# Without these keywords, each part of a schema is compared with each value at most once, and cheaply.
_COSTLY = _PATTERNS | {
    "$ref",
    "$dynamicRef",
    "$recursiveRef",
    "multipleOf",
    "unevaluatedItems",
    "unevaluatedProperties",
}
_USES_PATTERN = re.compile(rb'"pattern":"|"patternProperties":')
_USES_COSTLY = re.compile(
    b"|".join([_USES_PATTERN.pattern, *(re.escape(f'"{key}":').encode() for key in _COSTLY - _PATTERNS)])
)
_QUICK_WORK = 50_000  # The schema's bytes times the number of values.
_CHARACTERS_PER_VALUE = 1_000  # Each error holds a copy of its value, so a long one counts as several.
_limiters = RunVar[tuple[anyio.Semaphore, anyio.CapacityLimiter]]("validators")


async def find_violations(text: str, schema: Schema, *, partial: bool = False) -> list[SchemaViolation]:
    """The first places where the JSON text breaks the schema; none if it is valid.

    Raises `Uncheckable` unless the whole schema was checked. With `partial` it never raises, and leaves out the
    keywords that it cannot check.
    """
    encoded = msgspec.json.encode(schema)
    method: Method | None = Method()
    while method:
        try:
            if _is_quick(text, encoded):
                return _validate(text, schema, method, False)
            return await _validate_in_a_process(text, schema, method)
        except Uncheckable as error:
            method = _next_method(method, error, has_patterns=bool(_USES_PATTERN.search(encoded)))
            if not partial and (not method or method.left_out is not None):
                raise
    return []


def _next_method(failed: Method, error: Uncheckable, *, has_patterns: bool) -> Method | None:
    """The method to try next. Each gives up more than the one before."""
    if error.lasting and failed.left_out is None:
        return Method(failed.linear_patterns, frozenset())
    if not error.lasting and has_patterns and not failed.linear_patterns:
        return Method(True, failed.left_out)
    if has_patterns and not failed.left_out:
        return Method(True, _PATTERNS)
    return Method(True, _COSTLY) if failed.left_out != _COSTLY else None


def _is_quick(text: str, schema: bytes) -> bool:
    """Most calls are. They are checked at once, since a trip to a process takes several turns of the event loop."""
    values = 1 + sum(map(text.count, ",[{")) + len(text) // _CHARACTERS_PER_VALUE
    return values * len(schema) <= _QUICK_WORK and not _USES_COSTLY.search(schema)


async def _validate_in_a_process(text: str, schema: Schema, method: Method) -> list[SchemaViolation]:
    queue, limiter = _limiters.get((anyio.Semaphore(_PROCESSES), anyio.CapacityLimiter(_PROCESSES)))
    _limiters.set((queue, limiter))
    try:
        async with queue:  # Waiting is outside the time limit, so that load never makes a value uncheckable.
            with anyio.fail_after(_SECONDS):
                run = anyio.to_process.run_sync
                return await run(_validate, text, schema, method, True, cancellable=True, limiter=limiter)
    except (anyio.BrokenWorkerProcess, OSError, RecursionError):
        raise Uncheckable("checking this value takes too much time or memory", lasting=False) from None


def _validate(text: str, schema: Schema, method: Method, limited: bool) -> list[SchemaViolation]:
    # The validator costs start-up time and memory that many deployments never need, so it is imported late.
    from toolcall_proxy.schema import validator

    try:
        with validator.limits() if limited else contextlib.nullcontext():
            return validator.violations_in(text, schema, method)
    except (ValueError, RecursionError, MemoryError):
        raise Uncheckable("this value is too large or too deeply nested to check", lasting=False) from None
