"""The request for one raw-text completion and the deltas that answer it, in one form for all engines."""

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct

from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.events import FinishReason, TokenIds, Usage

# What a backend can enforce while decoding.
Support = Literal["grammar", "schema", "regex", "nothing"]


class Start(StrEnum):
    """The state in which the end of the prompt leaves the model, which is the parser's first state."""

    TURN = "turn"
    REASONING = "reasoning"
    AFTER_REASONING = "after_reasoning"
    WRAPPED = "wrapped"  # Directly after the opener of the answer's wrapper.
    MIDWAY = "midway"  # Inside an answer that the client began.


class Constraint(Struct, frozen=True):
    """How a request's demands are enforced while decoding."""

    grammar: str = ""
    triggers: tuple[str, ...] = ()  # If there are any, the grammar is lazy, and binds only from the first trigger on.
    schema: Schema | None = None
    regex: str = ""  # The same schema as a regular expression, for a backend that takes one.
    assistant_prefix: str = ""  # The proxy writes this into the prompt, and parses it as the model's own text.
    suffix: str = ""  # Parsed after the model's text, because a schema ends the text before the call's closers.


class Image(Struct, frozen=True):
    media_type: str
    data: str  # In base64.
    start: int = 0  # The position of the image's placeholder in the prompt. Later generations only append to that.
    end: int = 0

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class CompletionRequest(Struct, frozen=True, kw_only=True):
    prompt: str  # Ends with the constraint's assistant prefix.
    images: tuple[Image, ...] = ()
    start: Start = Start.TURN
    escaped: bool = False  # The prompt may hold an escaped special token, which the model may copy.
    constraint: Constraint = Constraint()
    preserved: tuple[str, ...] = ()  # The special tokens that the engine must keep in its output.
    stops: tuple[str, ...] = ()
    sampling: dict[str, Any] = {}
    top_logprobs: int | None = None
    counts_tokens: bool = False  # Ask for the usage in every event, since one event may hold several tokens.
    adapter: str | None = None  # The LoRA adapter that answers in place of the served model.
    # Each role with the text that begins its messages. llama.cpp puts its context checkpoints at user messages.
    message_delimiters: tuple[tuple[str, str], ...] = ()
    slot: int | None = None  # The llama.cpp slot that must serve the request. None leaves the choice to the engine.


# The names that engines and hosted APIs have for a model that ended its turn, or wrote a stop string.
_NATURAL_ENDS = frozenset({"stop", "eos", "eos_token", "end_turn", "stop_sequence", "word", "tool_calls", "tool_use"})


def finish_reason(reported: str | None) -> FinishReason:
    """Translate an engine's reason. An unknown one counts as `length`, since `stop` would complete an open call."""
    return "stop" if reported and reported.lower() in _NATURAL_ENDS else "length"


class Logprob(Struct, frozen=True):
    """A token's logprob in the shape of the chat API, which llama.cpp and Ollama use too."""

    token: str = ""
    logprob: float | None = None
    bytes: tuple[int, ...] | None = None
    top_logprobs: tuple["Logprob", ...] = ()

    def entry(self, alternatives: int | None = None) -> Json:
        """The JSON entry, in which -9999 means a probability of zero. Surplus alternatives are dropped."""
        entry = {
            "token": self.token,
            "logprob": -9999.0 if self.logprob is None else self.logprob,
            "bytes": [*(self.token.encode() if self.bytes is None else self.bytes)],
        }
        if alternatives is None:
            return entry
        ranked = sorted((other.entry() for other in self.top_logprobs), key=lambda other: -other["logprob"])
        return entry | {"top_logprobs": ranked[:alternatives]}


class Delta(Struct, frozen=True, gc=False):
    """One event of a backend's stream. Until usage arrives, each event that has text counts as one token."""

    text: str = ""
    logprobs: tuple[Logprob, ...] = ()
    finish: FinishReason | None = None
    usage: Usage | None = None
    ids: TokenIds | None = None
    slot: int | None = None  # The last event names the slot that holds the text, if the engine has several.
