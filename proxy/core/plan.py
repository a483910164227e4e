"""Everything that a generation needs, as a pure value."""

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct

from proxy.core.schemas import Schema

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
    prefill: str = ""  # written into the prompt for the model, and read by the parser as the model's
    suffix: str = ""  # read by the parser after the model's text, where the schema ends that too soon


class Image(Struct, frozen=True):
    media_type: str
    data: str  # base64
    start: int = 0  # of its placeholder in the prompt, which later generations only add to
    end: int = 0

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class Plan(Struct, frozen=True, kw_only=True):
    prompt: str  # ends with the constraint's prefill
    images: tuple[Image, ...] = ()
    start: Start = Start.TURN
    guarded: bool = False
    constraint: Constraint = Constraint()
    preserved: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    sampling: dict[str, Any] = {}
    top_logprobs: int | None = None
    adapter: str | None = None  # the LoRA adapter that is to write, in place of the served model
