"""A request, independent of the API in which it came."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, json

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.errors import RequestError

Delivery = Literal["incremental", "atomic", "verified"]
InterventionName = Literal["mend", "resume", "budget", "loop", "nudge"]
Role = Literal["system", "user", "assistant", "tool"]
AttachmentKind = Literal["image", "file", "audio", "video"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_OWN_ID = re.compile("[0-9a-f]{24}")

MAX_CHOICES = 16
MAX_TOOLS = 2048
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000

Temperature = Annotated[float, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TokenLimit = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Budget = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # As in vLLM, -1 means no limit.
ToolName = Annotated[str, Meta(min_length=1, max_length=256)]


class Sampling(Struct, omit_defaults=True, kw_only=True):
    """Options for the backend, under vLLM's names. Only those that are set are sent."""

    max_tokens: TokenLimit | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Integer | None = None
    min_p: Probability | None = None
    seed: Integer | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}$")], float] | None = None
    min_tokens: Integer | None = None
    stop_token_ids: list[Integer] | None = None
    ignore_eos: bool | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[Integer] | None = None
    priority: Integer | None = None
    cache_salt: str | None = None
    repetition_detection: dict[str, Any] | None = None
    vllm_xargs: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        return {name: value for name in Sampling.__struct_fields__ if (value := getattr(self, name)) is not None}


class Tool(Struct):
    name: str
    description: str
    parameters: Schema
    strict: bool = False
    deferred: bool = False  # The model is not shown the tool until a message loads it.

    @classmethod
    def of(
        cls,
        name: str,
        description: str | None,
        parameters: Schema | None,
        strict: bool | None,
        deferred: bool | None = None,
    ) -> "Tool":
        parameters = parameters or {"type": "object", "properties": {}}
        return cls(name, description or "", parameters, bool(strict), bool(deferred))

    @property
    def size_in_memory(self) -> int:
        """An estimate in bytes, for caches. As Python objects, a schema is many times its JSON."""
        return 10 * len(json.encode(self))


class Call(Struct, gc=False):
    id: str
    name: str
    arguments: str  # As the client sent them, so they need not be valid JSON.
    own_id: str = ""  # The id without the API's prefix. It is empty unless the proxy made the id.

    def __post_init__(self) -> None:
        self.own_id = found[0] if (found := _OWN_ID.fullmatch(self.id[-24:])) else ""


class Attachment(Struct, frozen=True):
    """A part of a message that is not text."""

    kind: AttachmentKind
    place: str  # The part's JSON path in the request, for error messages.
    media_type: str = ""
    data: str | None = None  # In base64, as it came. None if the client gave only a URL or a file's id.
    name: str = ""
    offset: int = 0  # The part's position in the message's text.


class RawTurn(Struct, frozen=True):
    """A turn that made calls, as the model wrote it."""

    raw: str
    start: Start
    ids: tuple[str, ...]  # The calls' ids, in the order of the text and without an API's prefix.
    # False if the text was truncated, or holds a call that was not delivered. Stores know this field as `whole`.
    fully_delivered: bool = field(default=True, name="whole")


class Message(Struct, gc=False):
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = []
    call_id: str = ""
    name: str = ""
    attachments: tuple[Attachment, ...] = ()  # In the order of their offsets.
    loads: tuple[Tool, ...] = ()  # The tools that a tool search found here, or that the client added here.
    written: RawTurn | None = None  # The raw turn that the proxy remembers under the ids of these calls.
    forgotten: bool = False  # The client asked for this message's reasoning to be left out.


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # The tools that may be called. None allows all of them.
    single: bool = False

    @classmethod
    def named(cls, name: str) -> "ToolChoice":
        return cls("required", (name,), single=True)


class Chat(Struct, kw_only=True, frozen=True):
    """A request as an API's reader gives it. The served model resolves it into a second one, with its own defaults."""

    model: str | None = None
    lora_path: str | None = None
    adapter: str | None = None  # The LoRA adapter that answers. It is known once the request is resolved.
    messages: list[Message]
    tools: list[Tool] = []  # A deferred tool is listed only once a message has loaded it.
    hosted_tools: list[str] = []  # The client offered these too, but only their vendor's servers can run them.
    choice: ToolChoice = ToolChoice()
    parallel: bool = True
    answer_schema: Schema | None = None
    sampling: dict[str, Any] = {}
    other_fields: dict[str, Any] = {}  # The fields that the API does not define, but an engine may know.
    stop: list[str] = []
    include_stop: bool = False  # The stop string that ended the answer stays in the answer.
    n: int = 1
    top_logprobs: int | None = None  # None asks for no logprobs, 0 for the chosen token's alone.
    effort: Effort | None = None
    thinking_budget: int | None = None
    include_reasoning: bool = True
    template_variables: dict[str, Any] = {}
    default_variables: dict[str, Any] = {}  # The model's settings, which `effort` and `template_variables` override.
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    stream: bool = False
    wants_usage: bool = True
    delivery: Delivery | None = None
    interventions: frozenset[InterventionName] | None = None  # The interventions that may run. None allows all.
    agent_mode: bool = False  # The request came under /agent.

    def __post_init__(self) -> None:
        if not self.messages:
            raise RequestError("messages: at least one message is needed", param="messages")
        if self.continue_final_message and (self.messages[-1].role != "assistant" or self.messages[-1].calls):
            message = "continue_final_message: the last message must be the assistant's, with no tool calls"
            raise RequestError(message, param="continue_final_message")
        if len(self.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop):
            raise RequestError(f"stop: at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters", param="stop")
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"tools: at most {MAX_TOOLS} tools", param="tools")
        offered = {tool.name for tool in self.tools}
        for name in self.choice.names or ():
            if name not in offered:
                raise RequestError(f"tool_choice: {name!r} is not among the tools", param="tool_choice")
        if self.choice.mode == "required" and not self.callable_tools:
            raise RequestError("tool_choice: a call is required, but no tool may be called", param="tool_choice")

    @property
    def offered_tools(self) -> list[Tool]:
        """The tools that the model is shown."""
        return [] if self.choice.mode == "none" else self.tools

    @property
    def callable_tools(self) -> list[Tool]:
        names = self.choice.names
        return [tool for tool in self.offered_tools if names is None or tool.name in names]

    def allows(self, intervention: InterventionName) -> bool:
        return self.interventions is None or intervention in self.interventions

    @property
    def one_call(self) -> bool:
        return self.choice.single or not self.parallel
