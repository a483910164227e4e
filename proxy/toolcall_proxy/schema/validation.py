"""Validates JSON against a client's schema, which may be hostile, without blocking the event loop.

A check that is certain to be cheap runs at once. Any other check runs in a separate process, which is killed if it
exceeds its limits on time and memory.
"""

import contextlib
import re

import anyio
import anyio.to_process
import msgspec
from anyio.lowlevel import RunVar

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.schema.violations import SchemaViolation, Strategy, Uncheckable

__all__ = ["SchemaViolation", "Uncheckable", "find_violations"]

_PROCESSES = 4  # Each worker has up to this many validation processes, which start when they are needed.
# This is wall-clock time. A process also has a much lower limit on CPU time, which the machine's load does not affect.
_TIMEOUT_SECONDS = 30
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
_QUICK_WORK = 50_000  # The limit for a check on the event loop, as the schema's bytes times the number of values.
_CHARACTERS_PER_VALUE = 1_000  # Each error holds a copy of its value, so a long value counts as several.
_limiters = RunVar[tuple[anyio.Semaphore, anyio.CapacityLimiter]]("validators")


async def find_violations(text: str, schema: Schema, *, partial: bool = False) -> list[SchemaViolation]:
    """Return the first places where the JSON text violates the schema. The list is empty if the text is valid.

    Raise `Uncheckable` unless every keyword was checked. With `partial`, never raise, and skip the keywords that
    cannot be checked.
    """
    encoded = msgspec.json.encode(schema)
    strategy: Strategy | None = Strategy()
    while strategy:
        try:
            if _is_quick(text, encoded):
                return _validate(text, schema, strategy, limited=False)
            return await _validate_in_a_process(text, schema, strategy)
        except Uncheckable as error:
            strategy = _fallback(strategy, error, has_patterns=bool(_USES_PATTERN.search(encoded)))
            if not partial and (not strategy or strategy.left_out is not None):
                raise
    return []


def _fallback(failed: Strategy, error: Uncheckable, *, has_patterns: bool) -> Strategy | None:
    """Return the strategy to fall back on, or None if none is left. Each fallback gives up more than the last."""
    if error.schema_at_fault and failed.left_out is None:
        return Strategy(failed.linear_patterns, frozenset())
    if not error.schema_at_fault and has_patterns and not failed.linear_patterns:
        return Strategy(True, failed.left_out)
    if has_patterns and not failed.left_out:
        return Strategy(True, _PATTERNS)
    return Strategy(True, _COSTLY) if failed.left_out != _COSTLY else None


def _is_quick(text: str, schema: bytes) -> bool:
    """Return whether the check is cheap enough to run on the event loop, as it is for most tool calls.

    That saves a round trip to a process, which takes several iterations of the event loop.
    """
    values = 1 + sum(map(text.count, ",[{")) + len(text) // _CHARACTERS_PER_VALUE
    return values * len(schema) <= _QUICK_WORK and not _USES_COSTLY.search(schema)


async def _validate_in_a_process(text: str, schema: Schema, strategy: Strategy) -> list[SchemaViolation]:
    queue, limiter = _limiters.get((anyio.Semaphore(_PROCESSES), anyio.CapacityLimiter(_PROCESSES)))
    _limiters.set((queue, limiter))
    try:
        async with queue:  # Queueing is outside the time limit, so that load never makes a value uncheckable.
            with anyio.fail_after(_TIMEOUT_SECONDS):
                run = anyio.to_process.run_sync
                return await run(_validate, text, schema, strategy, True, cancellable=True, limiter=limiter)
    except (anyio.BrokenWorkerProcess, OSError, RecursionError):
        raise Uncheckable("checking this value takes too much time or memory", schema_at_fault=False) from None


def _validate(text: str, schema: Schema, strategy: Strategy, limited: bool) -> list[SchemaViolation]:
    # The validator costs start-up time and memory that many deployments never need, so it is imported late.
    from toolcall_proxy.schema import validator

    try:
        with validator.limits() if limited else contextlib.nullcontext():
            return validator.violations_in(text, schema, strategy)
    except (ValueError, RecursionError, MemoryError):
        raise Uncheckable("this value is too large or too deeply nested to check", schema_at_fault=False) from None
