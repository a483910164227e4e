"""Adds cases up: in all, by model, by tool and cause, by prefix break, and over time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from toolcall_proxy.captures.cases import Case, Fault

_MAX_BARS = 48
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_STEPS = {
    **{count: f"{count} seconds" for count in (2, 5, 10, 30)},
    _MINUTE: "minute",
    **{count * _MINUTE: f"{count} minutes" for count in (2, 5, 10, 30)},
    _HOUR: "hour",
    **{count * _HOUR: f"{count} hours" for count in (2, 6, 12)},
    _DAY: "day",
}


@dataclass
class FaultTotals:
    outcomes: Counter[str] = field(default_factory=Counter)
    tokens: int = 0

    def add(self, fault: Fault) -> None:
        self.outcomes[fault.outcome] += fault.count
        self.tokens += fault.tokens

    @property
    def fixed(self) -> int:
        return self.outcomes["helped"] + self.outcomes["repaired"]

    @property
    def unfixed(self) -> int:
        return self.known - self.fixed

    @property
    def known(self) -> int:
        """The faults whose outcome was recorded."""
        return self.outcomes.total() - self.outcomes["unknown"]


class Totals:
    def __init__(self, cases: Sequence[Case]) -> None:
        self.answers = len(cases)
        self.faulty = sum(bool(case.faults) for case in cases)
        self.recorded = sum(case.version > 1 for case in cases)  # Version 1 recorded no costs or errors.
        self.tokens = sum(case.tokens for case in cases)
        self.statuses = Counter(case.status for case in cases)
        self.faults = FaultTotals()
        for case in cases:
            for fault in case.faults:
                self.faults.add(fault)


class PromptTotals:
    """The prompts of some requests, newest first. Tokens count only where the engine said how many it had cached."""

    def __init__(self, cases: Iterable[Case]) -> None:
        self.cases = [case for case in cases if case.reading]
        readings = [case.reading for case in self.cases if case.reading and case.reading.cached is not None]
        self.measured = len(readings)
        self.tokens = sum(reading.tokens for reading in readings)
        self.uncached = self.tokens - sum(reading.cached or 0 for reading in readings)
        self.read_again = sum(reading.tokens - (reading.cached or 0) for reading in readings if reading.prefix_break)


@dataclass
class Timeline:
    step: str
    bars: list[tuple[datetime, Totals]]  # Each bar has the time at which it begins.


def by_model(cases: Iterable[Case]) -> dict[str, Totals]:
    groups = defaultdict[str, list[Case]](list)
    for case in cases:
        groups[case.model].append(case)
    return {model: Totals(groups[model]) for model in sorted(groups)}


def by_tool_and_cause(cases: Iterable[Case]) -> dict[tuple[str, str], FaultTotals]:
    """The rows with the most faults come first."""
    rows = defaultdict[tuple[str, str], FaultTotals](FaultTotals)
    for case in cases:
        for fault in case.faults:
            rows[fault.tool, fault.cause].add(fault)
    return dict(sorted(rows.items(), key=lambda row: (-row[1].outcomes.total(), row[0])))


def by_prefix_break(cases: Iterable[Case]) -> dict[str, PromptTotals]:
    """The costliest cause comes first. The requests with no break come last, under an empty name."""
    groups = defaultdict[str, list[Case]](list)
    for case in cases:
        if case.reading:
            groups[case.reading.prefix_break or ""].append(case)
    rows = ((cause, PromptTotals(group)) for cause, group in groups.items())
    return dict(sorted(rows, key=lambda row: (not row[0], -row[1].uncached, row[0])))


def timeline(cases: Sequence[Case]) -> Timeline:
    """Divide the time into bars of the shortest round duration that needs at most `_MAX_BARS` of them."""
    times = [max(0, int(case.time.timestamp())) for case in cases]
    shortest = (max(times) - min(times)) / (_MAX_BARS - 1)
    step = next((step for step in _STEPS if step >= shortest), math.ceil(shortest / _DAY) * _DAY)
    groups: dict[int, list[Case]] = {bar: [] for bar in range(min(times) // step, max(times) // step + 1)}
    for time, case in zip(times, cases, strict=True):
        groups[time // step].append(case)
    bars = [(datetime.fromtimestamp(bar * step, UTC), Totals(group)) for bar, group in groups.items()]
    return Timeline(_STEPS.get(step, f"{step // _DAY} days"), bars)
