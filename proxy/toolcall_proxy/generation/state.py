"""The state of a turn, which is all that a rule may look at."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from msgspec import Struct

from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.completion import Support
from toolcall_proxy.core.events import Cause
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.generation.actions import Action, Transcript
from toolcall_proxy.generation.holdback import Holdback
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.library.prompt import Prompt

MAX_RETRIES = 2  # For each fault, after the generation that caused it.
_NO_LIMIT = 2**63


class Limits(Struct, frozen=True):
    support: Support
    max_held: int  # The most characters that the parser may hold back.
    constrained_tokens: int | None = None  # The backend enforces a schema only for this many tokens.


@dataclass(slots=True)
class TurnState:
    prompt: Prompt
    limits: Limits
    output: TurnOutput
    transcript: Transcript
    holdback: Holdback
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
        """How many actions have been taken for this fault."""
        return sum((past.action.cause, past.action.fault) == (cause, fault) for past in self.transcript)


Rule = Callable[[TurnState], Action | None]
