"""What a request came to, for its log line, the metrics and a capture."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from proxy.core.events import FinishReason, Receipt, Usage
from proxy.generation.actions import Stop
from proxy.generation.transcript import Transcript


@dataclass(slots=True)
class RequestStats:
    request_id: str
    first_token_at: float | None = None
    finish: FinishReason | None = None
    calls: int = 0
    repairs: Counter[str] = field(default_factory=Counter)
    turns: list[Transcript] = field(default_factory=list)  # one for each choice

    @property
    def usage(self) -> Usage:
        """Of all choices, also of one that failed. The prompt counts once."""
        usages = [turn.usage for turn in self.turns if turn]
        most = max(usages, key=lambda usage: usage.prompt, default=Usage())
        return replace(most, completion=sum(usage.completion for usage in usages))

    @property
    def receipts(self) -> list[Receipt]:
        return [receipt for turn in self.turns for receipt in turn.receipts]

    @property
    def causes(self) -> list[str]:
        """Of the generations beyond each choice's first."""
        actions = (generation.action for turn in self.turns for generation in turn)
        return [action.cause for action in actions if action.cause and not isinstance(action, Stop)]

    @property
    def cached_share(self) -> float | None:
        """Of the prompt's tokens, where the backend tells."""
        usage = self.usage
        return usage.cached / usage.prompt if usage.cached is not None and usage.prompt else None
