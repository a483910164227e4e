"""The events that the parser reports and the APIs' writers turn into an answer, in the order of the model's text."""

from typing import Any, Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls"]
RepairKind = Literal[
    "bare_call",
    "broken_json",
    "call_in_reasoning",
    "call_remains",
    "cut_call",
    "damaged_bars",
    "damaged_reasoning_opener",
    "decorated_name",
    "doubtful_value",
    "dropped_noise",
    "encoded_arguments",
    "fenced_call",
    "foreign_call",
    "garbled_opener",
    "hidden_message",
    "invalid_arguments",
    "irregular_header",
    "json_body",
    "loose_punctuation",
    "malformed_call",
    "missing_call_closer",
    "missing_key_opener",
    "missing_quote",
    "missing_value_closer",
    "padded_key",
    "python_literal",
    "raw_control_character",
    "repeated_closer",
    "repeated_key",
    "respelled_name",
    "sibling_section",
    "standard_keys",
    "stray_closer",
    "trailing_comma",
    "unchecked_arguments",
    "unknown_escape",
    "unknown_message",
    "wrapped_arguments",
]


# Why the proxy intervened in a turn.
Cause = Literal[
    "resume",
    "thinking_budget",
    "thinking_loop",
    "malformed_call",
    "unknown_tool",
    "invalid_arguments",
    "doubtful_value",
    "no_call",
    "forbidden_call",
    "invalid_answer",
    "value_loop",
    "content_loop",
    "call_flood",
    "unfinished_thought",
    "empty_answer",
]


class Reasoning(Struct, gc=False):
    text: str


class Text(Struct, gc=False):
    text: str


class CallStart(Struct, gc=False):
    name: str
    id: str = ""  # The parser makes the id, and each API puts its own prefix before it.


class Arguments(Struct, gc=False):
    """A piece of the open call's JSON object. The closing brace comes only together with CallEnd."""

    text: str


class CallEnd(Struct, gc=False):
    pass


class CallAborted(Struct, gc=False):
    """The open call will never complete: the length limit cut it, or it turned out malformed."""

    cut: bool


class Repair(Struct, gc=False):
    """Malformed output that was repaired, dropped or let through. This event is counted, but never sent to a client."""

    kind: RepairKind


class Logprobs(Struct):
    """Entries in the chat API's shape, one for each generated token."""

    entries: list[dict[str, Any]]


class TokenIds(Struct, frozen=True):
    """The ids of the next tokens that the model wrote. The first such event also has the prompt's ids."""

    output: list[int]
    prompt: list[int] | None = None


class Usage(Struct, frozen=True, gc=False):
    prompt: int = 0
    completion: int = 0
    cached: int | None = None
    reasoning: int = 0  # These tokens are also counted in `completion`.


class InterventionRecord(Struct, frozen=True):
    """What the proxy did about one fault, and how many tokens that cost."""

    cause: Cause
    outcome: Literal["helped", "failed"]
    tokens: int


class Finish(Struct):
    reason: FinishReason
    usage: Usage = Usage()
    stop_string: str | None = None
    interventions: tuple[InterventionRecord, ...] = ()
    context_full: bool = False  # The reason is `length`, and the limit was the context and not `max_tokens`.


Piece = Text | Reasoning | Arguments
PIECES = (Text, Reasoning, Arguments)  # `type(event) in PIECES` is quicker than `isinstance`.
Event = Reasoning | Text | CallStart | Arguments | CallEnd | CallAborted | Repair | Logprobs | TokenIds | Finish
