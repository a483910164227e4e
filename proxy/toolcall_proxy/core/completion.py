"""Everything that a generation needs, as a pure value."""

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct

from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.events import FinishReason, TokenIds, Usage

# What a backend can enforce while decoding. "properties" is a schema that has that keyword at its top.
Support = Literal["grammar", "schema", "properties", "nothing"]


class Start(StrEnum):
    """Where the prompt leaves the model."""

    TURN = "turn"
    REASONING = "reasoning"
    AFTER_REASONING = "after_reasoning"
    WRAPPED = "wrapped"  # just inside the answer's wrapper
    MIDWAY = "midway"  # in an answer that the client began


class Constraint(Struct, frozen=True):
    grammar: str = ""
    triggers: tuple[str, ...] = ()  # if any, the grammar asks nothing of the text before the first of them
    schema: Schema | None = None
    assistant_prefix: str = ""  # written into the prompt for the model, and read by the parser as the model's
    suffix: str = ""  # read by the parser after the model's text, where the schema ends that too soon


class Image(Struct, frozen=True):
    media_type: str
    data: str  # base64
    start: int = 0  # of its placeholder in the prompt, which later generations only add to
    end: int = 0

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class CompletionRequest(Struct, frozen=True, kw_only=True):
    prompt: str  # ends with the constraint's prefill
    images: tuple[Image, ...] = ()
    start: Start = Start.TURN
    escaped: bool = False
    constraint: Constraint = Constraint()
    preserved: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    sampling: dict[str, Any] = {}
    top_logprobs: int | None = None
    adapter: str | None = None  # the LoRA adapter that is to write, in place of the served model


# MERGED core.delta: What a backend's stream yields, in no engine's shape.


# The names that engines and hosted APIs have for a model that ended its turn, or wrote a stop string.
_NATURAL_ENDS = frozenset({"stop", "eos", "eos_token", "end_turn", "stop_sequence", "word", "tool_calls", "tool_use"})


def finish_reason(reported: str | None) -> FinishReason:
    """Translate an engine's reason. An unknown one counts as `length`, since `stop` would complete an open call."""
    return "stop" if reported and reported.lower() in _NATURAL_ENDS else "length"


class Logprob(Struct, frozen=True):
    """The chat API's shape, which llama.cpp and Ollama give too."""

    token: str = ""
    logprob: float | None = None
    bytes: tuple[int, ...] | None = None
    top_logprobs: tuple["Logprob", ...] = ()

    def entry(self, alternatives: int | None = None) -> Json:
        """-9999 stands for a probability of zero. Backends may list more alternatives than were asked for."""
        entry = {
            "token": self.token,
            "logprob": -9999.0 if self.logprob is None else self.logprob,
            "bytes": [*(self.token.encode() if self.bytes is None else self.bytes)],
        }
        if alternatives is None:
            return entry
        ranked = sorted((one.entry() for one in self.top_logprobs), key=lambda one: -one["logprob"])
        return entry | {"top_logprobs": ranked[:alternatives]}


class Delta(Struct, frozen=True, gc=False):
    """One event. Until usage comes, each that has text counts as a token."""

    text: str = ""
    logprobs: tuple[Logprob, ...] = ()
    finish: FinishReason | None = None
    usage: Usage | None = None
    ids: TokenIds | None = None
