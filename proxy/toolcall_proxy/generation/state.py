"""What a rule sees of a turn."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from msgspec import Struct

from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.completion import Support
from toolcall_proxy.core.events import Cause
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.generation.actions import Action, Transcript
from toolcall_proxy.generation.holdback import Delivery
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.library.prompt import Prompt

MAX_RETRIES = 2  # for one fault, after its first writing
_NO_LIMIT = 2**63


class Limits(Struct, frozen=True):
    support: Support
    max_held: int  # characters in the parser
    constrained_tokens: int | None = None  # for which the backend keeps to a schema


@dataclass(slots=True)
class TurnState:
    prompt: Prompt
    limits: Limits
    text: TurnOutput
    transcript: Transcript
    delivery: Delivery
    rejected: TurnOutput | None = None  # What the last retry wrote, if it was not accepted.

    @property
    def chat(self) -> Chat:
        return self.prompt.chat

    @property
    def format(self) -> Format:
        return self.prompt.capabilities.format

    @property
    def verified(self) -> bool:
        return self.chat.delivery == "verified"

    @property
    def tokens_left(self) -> int:
        return int(self.prompt.completion.sampling.get("max_tokens", _NO_LIMIT)) - self.transcript.tokens

    def attempts(self, cause: Cause, fault: Hashable = None) -> int:
        """How many interventions this fault has had."""
        return sum((one.action.cause, one.action.fault) == (cause, fault) for one in self.transcript)


Rule = Callable[[TurnState], Action | None]
