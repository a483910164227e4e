"""What a request came to, for its log line, the metrics and a capture."""

from collections import Counter
from dataclasses import dataclass, field

from proxy.core.events import FinishReason, Usage
from proxy.generation.transcript import Transcript


@dataclass(slots=True)
class RequestStats:
    request_id: str
    first_token_at: float | None = None
    finish: FinishReason | None = None
    calls: int = 0
    repairs: Counter[str] = field(default_factory=Counter)
    usage: Usage = field(default_factory=Usage)
    turns: list[Transcript] = field(default_factory=list)  # one for each choice

    @property
    def causes(self) -> list[str]:
        """Of the generations beyond each choice's first."""
        return [one.segment.cause for turn in self.turns for one in turn if one.segment.cause]

    @property
    def cached_share(self) -> float | None:
        """Of the prompt's tokens, where the backend tells."""
        return self.usage.cached / self.usage.prompt if self.usage.cached is not None and self.usage.prompt else None
