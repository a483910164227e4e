"""The values that pass between a worker and its validating processes."""

from dataclasses import dataclass

Path = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class SchemaViolation:
    """One place where a value breaks its schema. The path of a missing or forbidden key ends in that key."""

    path: Path
    keyword: str
    message: str


class Uncheckable(Exception):
    """`lasting` means that the schema itself is at fault, and not the cost of checking this value."""

    def __init__(self, message: str, lasting: bool) -> None:
        super().__init__(message, lasting)
        self.message, self.lasting = message, lasting

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True)
class Method:
    """How to validate. With `left_out`, those keywords are skipped, and so is any that cannot be checked."""

    linear_patterns: bool = False
    left_out: frozenset[str] | None = None
