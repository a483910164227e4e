"""Reads a request to POST /v1/chat/completions."""

from collections.abc import Container, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from toolcall_proxy.apis.base import (
    Api,
    InputFormat,
    Toolbox,
    WriterFactory,
    allowed_interventions,
    answer_schema,
    convert,
    custom_arguments,
    custom_function,
    encode,
    openai_error,
    other_fields,
    refuse_foreign_fields,
    unsupported,
)
from toolcall_proxy.apis.chat.writer import ChatWriter
from toolcall_proxy.apis.content import Part, compose, pieces_of
from toolcall_proxy.core.chat import (
    MAX_CHOICES,
    Budget,
    Call,
    Chat,
    Delivery,
    Effort,
    InterventionName,
    Message,
    Role,
    Sampling,
    TokenLimit,
    Tool,
    ToolChoice,
    ToolName,
)
from toolcall_proxy.core.client_json import Json, Schema, read_body
from toolcall_proxy.core.errors import RequestError

# These fields would change the answer, so they are rejected with this reason.
_REFUSED = {
    "functions": "use tools instead",
    "function_call": "use tool_choice instead",
    "audio": "only text is supported",
    "web_search_options": "the proxy runs no tools of its own",
    "moderation": "the proxy moderates nothing",
    "chat_template": "the template is set with --chat-template",
} | dict.fromkeys(("echo", "use_beam_search", "prompt_logprobs", "truncate_prompt_tokens"), "not supported")
# These fields are accepted, but have no effect on generation and are not passed to the engine.
_IGNORED = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("skip_special_tokens", "add_special_tokens", "spaces_between_special_tokens"),
}
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")
# LangChain sends an assistant's calls as content parts too, in its own shape or in that of the model's vendor.
_CALL_PARTS = ("tool_call", "invalid_tool_call", "tool_call_chunk", "tool_use", "function_call")
_HOSTED_PARTS = ("server_tool_call", "server_tool_call_chunk", "server_tool_result")
_NOT_CONTENT = frozenset({*_REASONING_PARTS, *_CALL_PARTS, *_HOSTED_PARTS})


class CalledFunction(Struct, gc=False):
    name: str
    arguments: str | Json | None = None


class CalledCustomTool(Struct, gc=False):
    name: str
    input: str = ""


class PastCall(Struct, gc=False):
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None
    id: str | None = None


class ChatPart(Part):
    """A content part, with the fields under which clients send reasoning and calls."""

    thinking: str | list[Part] | None = None
    reasoning: str | list[Part] | None = None
    summary: str | list[Part] | None = None
    id: str | int | None = None
    call_id: str | None = None
    name: str | None = None
    args: Any = None
    input: Any = None
    arguments: Any = None


class ReasoningDetail(Struct):
    text: str | None = None
    summary: str | None = None


class ChatMessage(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ChatPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[ReasoningDetail] | None = None
    tool_calls: list[PastCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    name: str | None = None
    prefix: bool | None = None
    tools: "list[ChatTool] | None" = None  # In a system message, this adds tools for the rest of the conversation.


class Definition(Struct):
    """A function, or a custom tool."""

    name: ToolName | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: InputFormat | None = None


class ChatTool(Definition):
    """The API nests a definition under its type. Cursor puts the fields beside the type, as in Responses."""

    type: str = "function"
    function: Definition | None = None
    custom: Definition | None = None

    @property
    def definition(self) -> Definition:
        return (self.custom if self.type == "custom" else self.function) or self


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class ChatToolChoice(ChatTool):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    allowed_tools: AllowedTools | None = None


class JsonSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's field. Only its two JSON options are accepted, since the others do not allow for reasoning and calls."""

    json: Schema | str | None = None
    json_object: bool | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class ReasoningSwitch(Struct):
    """OpenRouter's `reasoning` field."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None


class ThinkingSwitch(Struct):
    """Anthropic's `thinking` field, which DeepSeek, Moonshot and Z.ai also accept in chat completions."""

    type: Literal["enabled", "adaptive", "auto", "disabled"] = "auto"
    budget_tokens: Budget | None = None


class Interruptions(Struct):
    """The proxy's own field, with which a client asks for interrupted answers. See `agents.interruptions`."""

    context_window: TokenLimit | None = None  # The token usage at which the client compacts its history.


class ChatRequest(Sampling, kw_only=True):
    messages: list[ChatMessage]
    model: str | None = None
    lora_path: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    tool_call_delivery: Delivery | None = None
    interventions: list[InterventionName] | None = None
    interruptions: Interruptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    json_schema: Schema | str | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    return_token_ids: bool | None = None
    modalities: list[Literal["text"]] | None = None
    reasoning_effort: Effort | None = None
    reasoning: bool | ReasoningSwitch | None = None
    thinking: bool | ThinkingSwitch | None = None
    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: Json | None = None
    documents: list[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


def read(body: Any) -> tuple[Chat, WriterFactory]:
    request = convert(body, ChatRequest, refused=_REFUSED)
    refuse_foreign_fields(body, request, "chat")
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs: needs logprobs to be true", param="top_logprobs")
    if request.continue_final_message and request.add_generation_prompt:
        raise RequestError(
            "add_generation_prompt: cannot be true beside continue_final_message", param="add_generation_prompt"
        )
    custom_tools = _custom_tools(request)
    messages = [_message(message, index, custom_tools) for index, message in enumerate(request.messages)]
    tools, choice = _tools(request.tools or [], "tools"), _choice(request.tool_choice or "auto")
    if loading := [message for message in messages if message.loads]:
        toolbox = Toolbox()
        toolbox.offer(tools)
        for message in loading:
            message.loads = tuple(map(toolbox.add, message.loads))
        tools = toolbox.available(choice)
    stop = [request.stop] if isinstance(request.stop, str) else request.stop or []
    effort, budget, include_reasoning = _thinking(request)
    chat = Chat(
        model=request.model,
        lora_path=request.lora_path,
        messages=messages,
        tools=tools,
        custom_tools=custom_tools,
        choice=choice,
        parallel=request.parallel_tool_calls is not False,
        answer_schema=_answer_schema(request),
        sampling=_sampling(request),
        other_fields=other_fields(body, request, _IGNORED),
        stop=[*filter(None, stop)],
        include_stop=bool(request.include_stop_str_in_output),
        n=request.n or 1,
        top_logprobs=request.top_logprobs or 0 if request.logprobs else None,
        effort=effort,
        thinking_budget=budget,
        include_reasoning=include_reasoning,
        template_variables=request.chat_template_kwargs or {},
        documents=request.documents,
        add_generation_prompt=request.add_generation_prompt is not False,
        continue_final_message=bool(
            request.continue_final_message or (request.messages and request.messages[-1].prefix)
        ),
        stream=bool(request.stream),
        wants_usage=not request.stream or bool(request.stream_options and request.stream_options.include_usage),
        delivery=request.tool_call_delivery,
        interventions=_interventions(request, budget),
    )
    return chat, ChatWriter


def _sampling(request: ChatRequest) -> Json:
    further = {"max_tokens": request.max_completion_tokens, "return_token_ids": request.return_token_ids}
    return request.options() | {name: value for name, value in further.items() if value}


def _interventions(request: ChatRequest, budget: int | None) -> frozenset[InterventionName] | None:
    """Return the interventions that may run.

    With `return_token_ids` none may, since the ids must be the model's own.
    """
    if not request.return_token_ids:
        return allowed_interventions(request.interventions, budget)
    if request.interventions or budget not in (None, -1):
        other = "interventions" if request.interventions else "a thinking budget"
        reason = f"the ids are of what the model itself wrote, so they cannot be asked for together with {other}"
        raise unsupported("return_token_ids", reason)
    return frozenset()


def _thinking(request: ChatRequest) -> tuple[Effort | None, int | None, bool]:
    """Return the effort, the budget, and whether reasoning is shown.

    Every vendor has its own switch for thinking. If any of them is off, thinking is off.
    """
    reasoning, thinking = request.reasoning, request.thinking
    switches = [reasoning, thinking, request.enable_thinking, request.think]
    reasoning = reasoning if isinstance(reasoning, ReasoningSwitch) else ReasoningSwitch()
    thinking = thinking if isinstance(thinking, ThinkingSwitch) else ThinkingSwitch()
    switches += reasoning.enabled, {"enabled": True, "disabled": False}.get(thinking.type)
    level = request.reasoning_effort or reasoning.effort or (request.think if isinstance(request.think, str) else None)
    effort = "none" if False in switches else level or ("medium" if True in switches else None)
    budgets = request.thinking_token_budget, request.thinking_budget, reasoning.max_tokens, thinking.budget_tokens
    budget = next((budget for budget in budgets if budget is not None), None)
    return effort, budget, request.include_reasoning is not False and not reasoning.exclude


def _message(message: ChatMessage, index: int, custom_tools: Container[str]) -> Message:
    role, content = _ROLES[message.role], message.content or ""
    if isinstance(content, str):
        converted = Message(role, content)
    else:
        pieces = pieces_of(content, f"messages[{index}].content", without=_NOT_CONTENT if role == "assistant" else ())
        converted = compose(role, pieces)
    if role == "tool":
        converted.call_id = message.tool_call_id or ""
        return converted
    converted.name = message.name or ""
    if role == "system" and message.tools:
        converted.loads = tuple(_tools(message.tools, f"messages[{index}].tools"))
    if role == "assistant":
        past = message.tool_calls or [PastCall(function) for function in filter(None, [message.function_call])]
        converted.calls = [_call(call, custom_tools, index) for call in past]
        if not isinstance(content, str):
            converted.calls += [*_calls_in_parts(content, converted.calls)]
        converted.content = converted.content or message.refusal or ""
        converted.reasoning = message.reasoning_content or message.reasoning or _reasoning_in_parts(message)
    return converted


def _call(call: PastCall, custom_tools: Container[str], message_index: int) -> Call:
    if custom := call.custom:
        return Call(call.id or "", custom.name, custom_arguments(custom.input))
    if not (function := call.function):
        place = f"messages[{message_index}].tool_calls"
        raise RequestError(f"{place}: a call needs the field 'function' or 'custom'", param=place)
    is_free_text = function.name in custom_tools and isinstance(function.arguments, str)
    return Call(call.id or "", function.name, (custom_arguments if is_free_text else _arguments)(function.arguments))


def _calls_in_parts(parts: list[ChatPart], listed: list[Call]) -> Iterator[Call]:
    """Yield the calls that are content parts, except those that repeat a listed call. Without an id, the name tells."""
    ids, names = {call.id for call in listed}, {call.name for call in listed}
    for part in parts:
        id = str(part.call_id or part.id or "")
        if part.type in _CALL_PARTS and part.name and not (id in ids if id else part.name in names):
            ids.add(id)
            yield Call(id, part.name, _arguments(part.args or part.input or part.arguments or {}))


def _reasoning_in_parts(message: ChatMessage) -> str:
    """Return the reasoning that was sent as content parts, or as OpenRouter's `reasoning_details`."""
    if not message.reasoning_details and not isinstance(message.content, list):
        return ""
    texts: list[str | None] = []
    for part in message.content if isinstance(message.content, list) else ():
        if part.type in _REASONING_PARTS:
            thought = part.thinking or part.reasoning or part.text or part.summary or ()
            texts += [thought] if isinstance(thought, str) else [inner.text for inner in thought]
    details = message.reasoning_details or ()
    texts = texts or [detail.text for detail in details if detail.text] or [detail.summary for detail in details]
    return "".join(filter(None, texts))


def _arguments(arguments: str | Json | None) -> str:
    return arguments if isinstance(arguments, str) else encode(arguments).decode()


def _tools(tools: list[ChatTool], place: str) -> list[Tool]:
    converted = []
    for index, tool in enumerate(tools):
        if tool.type not in ("function", "custom"):
            problem = f"type {tool.type!r} is not supported on this route"
            raise RequestError(f"{place}[{index}]: {problem}", param=f"{place}[{index}]")
        definition = tool.definition
        if not definition.name:
            problem = f"needs the field {tool.type!r}, with a name"
            raise RequestError(f"{place}[{index}]: {problem}", param=f"{place}[{index}]")
        description, parameters = definition.description, definition.parameters
        if tool.type == "custom":
            description, parameters = custom_function(description, definition.format)
        converted.append(Tool.of(definition.name, description, parameters, definition.strict))
    return converted


def _custom_tools(request: ChatRequest) -> dict[str, Literal["custom", "function"]]:
    """Map each custom tool to the type of its calls.

    Cursor, which does not nest its definitions, reads only function calls, and takes their arguments as the input.
    """
    added = (tool for message in request.messages if message.tools for tool in message.tools)
    return {
        tool.definition.name or "": "custom" if tool.custom else "function"
        for tool in (*(request.tools or ()), *added)
        if tool.type == "custom"
    }


def _choice(choice: Literal["auto", "none", "required"] | ChatToolChoice) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice)
    if choice.type != "allowed_tools" and choice.definition.name:
        return ToolChoice.named(choice.definition.name)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        return ToolChoice(
            allowed.mode, tuple(tool.name for tool in _tools(allowed.tools, "tool_choice.allowed_tools.tools"))
        )
    raise RequestError(f"tool_choice: needs the field {choice.type!r}", param="tool_choice")


def _answer_schema(request: ChatRequest) -> Schema | None:
    """Return the schema from `response_format`, or from one of the engines' own fields for a schema."""
    format, structured = request.response_format, request.structured_outputs or StructuredOutputs()
    schema = format.json_schema.schema if format and format.json_schema else None
    schemas = {
        "response_format": answer_schema(format.type, schema, "response_format") if format else None,
        "structured_outputs": {"type": "object"} if structured.json_object else structured.json,
        "guided_json": request.guided_json,
        "json_schema": request.json_schema,
    }
    given = [(name, value) for name, value in schemas.items() if value not in (None, "")]
    if len(given) > 1:
        raise RequestError(f"{given[1][0]}: cannot be set beside {given[0][0]}", param=given[1][0])
    return _schema(*given[0]) if given else None


def _schema(place: str, value: Any) -> Schema:
    """Read a schema that is an object or JSON text, since engines accept both."""
    try:
        schema = read_body(value.encode()) if isinstance(value, str) else value
    except RequestError as error:
        raise RequestError(f"{place}: {error.message.removeprefix('body: ')}", param=place) from error
    if not isinstance(schema, dict):
        raise RequestError(f"{place}: a schema is a JSON object", param=place)
    return schema


CHAT = Api("chat", ChatRequest, read, openai_error)
