"""What a rule may look at, the three actions that it may return, and the record of what each action cost.

Old text is only ever kept as a prefix. The answer's `interventions` field, the log line, the metrics and the capture
are all views of one list of Generations.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.completion import Constraint, Support
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.core.events import Cause, FinishReason, InterventionRecord, Usage
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.generation.holdback import Holdback
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.prefix_breaks import PrefixBreak
from toolcall_proxy.library.prompt import Prompt

MAX_RETRIES = 2  # For each fault, after the generation that caused it.
_NO_LIMIT = 2**63


@dataclass(frozen=True, kw_only=True)
class _Action:
    cause: Cause | None  # None for a turn's first generation.
    fault: Hashable = None  # Tells apart the faults that have the same cause.
    keep: int  # How many characters of the turn's text stay.


@dataclass(frozen=True, kw_only=True)
class Continue(_Action):
    """Let the model write on after the kept text. What it writes streams to the client.

    `keep` must cover all the text that the client may have received.
    """

    add: str = ""  # What the proxy writes first. The constraint's own prefix follows it.
    constraint: Constraint = field(default_factory=Constraint)


@dataclass(frozen=True, kw_only=True)
class Retry(_Action):
    """Let the model write the rest of the turn into a copy, which replaces the text only if `accepts` says so."""

    accepts: Callable[[TurnOutput], bool]
    add: str = ""
    constraint: Constraint = field(default_factory=Constraint)
    is_futile: Callable[[TurnOutput], bool] | None = None  # Whether the unfinished copy can no longer be accepted.
    note: str = ""  # A user message that only the prompt gets, after `add`.
    overrides_sent: bool = False  # If the new text contradicts what a stream has sent, the stream is to fail.


@dataclass(frozen=True, kw_only=True)
class Stop(_Action):
    """End the turn without asking the model."""

    reason: FinishReason
    gives_up: bool = False  # The fault could not be fixed, so the action is reported as failed.


Action = Continue | Retry | Stop


@dataclass(slots=True)
class Generation:
    """The record of one action, and of the backend stream that it opened. A Stop opens no stream."""

    action: Action
    max_tokens: int
    capped: bool = False  # `max_tokens` is only the backend's limit for constrained decoding, so the turn goes on.
    streamed_tokens: int = 0  # An event that holds text counts as one token, unless it reports the usage so far.
    reasoning_tokens: int = 0
    finish: FinishReason | None = None  # None if the stream was not read to its end.
    ran_away: bool = False  # The stream was closed because its text repeats endlessly.
    usage: Usage | None = None
    slot: int | None = None  # The llama.cpp slot that now holds the text, if the engine has several.
    error: RequestError | None = None
    written: str = ""  # The text that replaces the old text after the action's `keep`.
    kept: bool = True  # False for a retry until it is accepted.

    @property
    def tokens(self) -> int:
        return self.usage.completion if self.usage else self.streamed_tokens

    @property
    def helped(self) -> bool:
        return self.kept and not self.error and not (isinstance(self.action, Stop) and self.action.gives_up)


class Transcript(list[Generation]):
    """The generations of one turn, in order. The attributes are set when the turn's loop is over."""

    raw = ""  # The turn's final text.
    reason: FinishReason | None = None  # How that text ended. None if it was not read to its end.
    # The names that were respelled, and the invalid calls that went out as written.
    without_generation: tuple[InterventionRecord, ...] = ()
    prompt_tokens = 0  # Used if the first generation reported no usage.

    @property
    def tokens(self) -> int:
        return sum(generation.tokens for generation in self)

    @property
    def usage(self) -> Usage:
        first = self[0].usage or Usage(self.prompt_tokens)
        # An event may hold several tokens, so reasoning gets its share of the backend's own count.
        streamed = (generation for generation in self if generation.streamed_tokens)
        reasoning = sum(one.tokens * one.reasoning_tokens // one.streamed_tokens for one in streamed)
        return Usage(first.prompt, self.tokens, first.cached, reasoning)

    @property
    def intervention_records(self) -> tuple[InterventionRecord, ...]:
        """One record for each fault, with the outcome of its last action and the tokens of all its actions."""
        records: dict[tuple[Cause, Hashable], InterventionRecord] = {}
        for generation in self:
            if cause := generation.action.cause:
                fault = cause, generation.action.fault
                tokens = generation.tokens + (records[fault].tokens if fault in records else 0)
                records[fault] = InterventionRecord(cause, "helped" if generation.helped else "failed", tokens)
        return *records.values(), *self.without_generation


@dataclass(slots=True)
class RequestStats:
    """The totals of a request over all its choices, for its log line, the metrics and its captures."""

    request_id: str
    first_token_at: float | None = None
    finish: FinishReason | None = None
    prefix_break: PrefixBreak | None = None
    calls: int = 0
    repairs: Counter[str] = field(default_factory=Counter)
    turns: list[Transcript] = field(default_factory=list)  # One for each choice.

    @property
    def usage(self) -> Usage:
        """The usage of all choices, including those that failed. The prompt counts once."""
        usages = [turn.usage for turn in self.turns if turn]
        longest_prompt = max(usages, key=lambda usage: usage.prompt, default=Usage())
        return replace(longest_prompt, completion=sum(usage.completion for usage in usages))

    @property
    def intervention_records(self) -> list[InterventionRecord]:
        return [record for turn in self.turns for record in turn.intervention_records]

    @property
    def causes(self) -> list[str]:
        """The cause of each generation after a choice's first."""
        actions = (generation.action for turn in self.turns for generation in turn)
        return [action.cause for action in actions if action.cause and not isinstance(action, Stop)]

    @property
    def cached_share(self) -> float | None:
        """The share of the prompt's tokens that the backend had cached, if it reports that."""
        usage = self.usage
        return usage.cached / usage.prompt if usage.cached is not None and usage.prompt else None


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
