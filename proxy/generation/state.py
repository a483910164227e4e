"""What a rule sees of a turn."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from msgspec import Struct

from proxy.core.chat import Chat
from proxy.core.events import Cause
from proxy.core.plan import Support
from proxy.formats.schema import Format
from proxy.generation.delivery import Delivery
from proxy.generation.intervention import Intervention
from proxy.generation.text import TurnText
from proxy.generation.transcript import Transcript
from proxy.library.prompt import Prompt

MAX_TRIES = 2  # for one fault, after its first writing
_NO_LIMIT = 2**63


class Limits(Struct, frozen=True):
    support: Support
    max_held: int  # characters in the parser
    constrained_tokens: int | None = None  # for which the backend keeps to a schema


@dataclass(slots=True)
class TurnState:
    prompt: Prompt
    limits: Limits
    text: TurnText
    transcript: Transcript
    delivery: Delivery

    @property
    def chat(self) -> Chat:
        return self.prompt.chat

    @property
    def format(self) -> Format:
        return self.prompt.profile.format

    @property
    def verified(self) -> bool:
        return self.chat.delivery == "verified"

    @property
    def tokens_left(self) -> int:
        return int(self.prompt.plan.sampling.get("max_tokens", _NO_LIMIT)) - self.transcript.tokens

    def tries(self, cause: Cause, fault: Hashable = None) -> int:
        """How many interventions this fault has had."""
        return sum((one.step.cause, one.step.fault) == (cause, fault) for one in self.transcript)


Rule = Callable[[TurnState], Intervention | None]
