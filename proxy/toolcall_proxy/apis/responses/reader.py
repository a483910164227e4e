"""Reads a request to POST /v1/responses. Its item references have already been resolved by `store.py`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from toolcall_proxy.apis.base import (
    Api,
    WriterFactory,
    allowed_interventions,
    answer_schema,
    convert,
    custom_arguments,
    encode,
    forget_reasoning,
    openai_error,
    other_fields,
    refuse_foreign_fields,
)
from toolcall_proxy.apis.content import Part, compose, labelled, paragraphs, pieces_of
from toolcall_proxy.apis.responses.tools import BUILT_IN, ResponsesTool, ResponsesToolbox, ToolUpdate
from toolcall_proxy.apis.responses.writer import ResponsesWriter
from toolcall_proxy.core.chat import (
    Budget,
    Call,
    Chat,
    Delivery,
    Effort,
    InterventionName,
    Message,
    Sampling,
    TokenLimit,
    ToolChoice,
)
from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.errors import RequestError

_NO_SHORTENING = "the proxy shortens no history; it answers context_length_exceeded, so that the client can"
_REFUSED = {
    "conversation": "use previous_response_id, or send the whole history in input",
    "background": "an answer ends when its client leaves; use stream",
    "prompt": "the proxy stores no prompts; use instructions",
    "moderation": "the proxy moderates nothing",
    "context_management": _NO_SHORTENING,
    "personality": "say it in instructions",
}
_RESULT_LABELS = {"failed": "Error: ", "incomplete": "Incomplete: "}  # These begin a tool result of that `status`.
_IGNORED = {
    *("user", "safety_identifier", "service_tier", "stream_options", "max_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "access_programs", "background_options", "storage_routing"),
}


class ResponsesToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools", "apply_patch", "shell", "local_shell", "tool_search"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponsesTool] = []


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    experimental: None = None
    summary: str | None = None
    generate_summary: str | None = None  # The former name of `summary`.


class MultiAgent(Struct):
    enabled: Literal[False] = False  # The proxy runs no agents of its own.


class CacheOptions(Struct):
    prewarm: bool | None = None


class Outcome(Struct):
    exit_code: int | None = None  # None if the command timed out


class OutputPart(Part):
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome | None = None


class Item(Struct):
    """An input item of any type. Each type uses only a few of these fields."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    operation: Any = None
    execution: str | None = None
    output: str | list[OutputPart] | Json | None = None
    tools: list[ResponsesTool] | ToolUpdate | None = None
    reasoning: ReasoningOptions | None = None
    text: str | TextOptions | None = None
    current_time: str | None = None
    author: str | None = None


class ResponsesRequest(Sampling, kw_only=True):
    input: str | list[Item]
    model: str | None = None
    lora_path: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    tool_call_delivery: Delivery | None = None
    interventions: list[InterventionName] | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    thinking_token_budget: Budget | None = None
    max_output_tokens: TokenLimit | None = None
    truncation: Literal["auto", "disabled"] | None = None  # With either, a prompt that does not fit is an error.
    multi_agent: MultiAgent | None = None
    prompt_cache_options: CacheOptions | None = None
    top_logprobs: Literal[0] | None = None
    include: list[str] | None = None
    metadata: Json | None = None
    client_metadata: Json | None = None
    chat_template_kwargs: Json | None = None


class StoredItems(Struct):
    history: list[Item]


def read(
    body: Any, history: Sequence[Json] = (), writer: type[ResponsesWriter] = ResponsesWriter
) -> tuple[Chat, WriterFactory]:
    """Read a request. `history` holds the stored items of `previous_response_id`, which come before the input."""
    request = convert(body, ResponsesRequest, refused=_REFUSED)
    if "message.output_text.logprobs" in (request.include or ()):
        raise RequestError("include: logprobs are served on /v1/chat/completions only", param="include")
    refuse_foreign_fields(body, request, "responses")
    toolbox = ResponsesToolbox(request.tools or [])
    items = [Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    earlier = convert({"history": history}, StoredItems, refused={}).history
    messages = _messages([*_with_places(earlier, "history"), *_with_places(items, "input")], toolbox)
    if request.reasoning and request.reasoning.context == "current_turn":
        last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        forget_reasoning(messages[:last_user], turns_kept=0)
    effort, format = _configuration(request, earlier + items)
    choice = _choice(request.tool_choice or "auto", toolbox)
    prewarm = request.prompt_cache_options and request.prompt_cache_options.prewarm
    limit = 0 if prewarm else request.max_output_tokens
    chat = Chat(
        model=request.model,
        lora_path=request.lora_path,
        messages=([Message("system", request.instructions)] if request.instructions else []) + messages,
        tools=toolbox.available(choice),
        hosted_tools=toolbox.hosted,
        choice=choice,
        parallel=request.parallel_tool_calls is not False,
        answer_schema=answer_schema(format.type, format.schema, "text.format") if format else None,
        sampling=request.options() | ({} if limit is None else {"max_tokens": limit}),
        other_fields=other_fields(body, request, _IGNORED),
        effort=effort,
        thinking_budget=request.thinking_token_budget,
        template_variables=request.chat_template_kwargs or {},
        stream=bool(request.stream),
        delivery=request.tool_call_delivery,
        interventions=allowed_interventions(request.interventions, request.thinking_token_budget),
    )
    echoed = {
        key: body.get(key)
        for key in ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
    }
    echoed |= {
        "tools": body.get("tools") or [],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": chat.parallel,
        "previous_response_id": request.previous_response_id,
    }
    reasoning = request.reasoning or ReasoningOptions()
    wants_summary = (reasoning.summary or reasoning.generate_summary or "none") != "none"
    return chat, partial(writer, echoed, toolbox.origins, wants_summary)


def _configuration(request: ResponsesRequest, items: list[Item]) -> tuple[Effort | None, TextFormat | None]:
    """Return the request's reasoning effort and text format, after any configuration updates among its items."""
    effort, format = None, None
    sources: list[ResponsesRequest | Item] = [request, *(item for item in items if item.type == "configuration_update")]
    for source in sources:
        effort = source.reasoning.effort if source.reasoning else effort
        format = source.text.format if isinstance(source.text, TextOptions) else format
    return effort, format


def _with_places(items: list[Item], name: str) -> Iterator[tuple[Item, str]]:
    """Pair each item with its place in the request, such as `input[3]`, for error messages."""
    return ((item, f"{name}[{index}]") for index, item in enumerate(items))


def _messages(items: list[tuple[Item, str]], toolbox: ResponsesToolbox) -> list[Message]:
    """Convert the items to messages. Consecutive reasoning, text and call items become one assistant message."""
    messages: list[Message] = []
    turn: list[Message] = []
    for item, place in items:
        message = _message(item, place, toolbox)
        if message and message.role == "assistant":
            turn.append(message)
        elif message:
            messages += [*_merged_turn(turn), message]
            turn = []
    return messages + _merged_turn(turn)


def _merged_turn(parts: list[Message]) -> list[Message]:
    if len(parts) < 2:
        return parts
    turn = paragraphs(parts)
    turn.reasoning = paragraphs([Message("assistant", part.reasoning) for part in parts]).content
    turn.calls = [call for part in parts for call in part.calls]
    return [turn]


def _message(item: Item, place: str, toolbox: ResponsesToolbox) -> Message | None:
    """Convert one item. None means that the model is not shown it, as with the call of a hosted tool."""
    match item.type or "message":
        case "message" if item.role == "assistant":
            return compose("assistant", pieces_of(item.content, f"{place}.content"))
        case "message" if item.role:
            return compose("user" if item.role == "user" else "system", pieces_of(item.content, f"{place}.content"))
        case "agent_message":
            heading = f"Message from the agent {item.author}:" if item.author else "Message from another agent:"
            return compose("user", [heading, *pieces_of(item.content, f"{place}.content")])
        case "reasoning":
            thoughts = compose("system", pieces_of(item.content or item.summary, f"{place}.content"))
            return Message("assistant", reasoning=thoughts.content)
        case "function_call" | "custom_tool_call" if item.name:
            arguments = item.arguments if item.type == "function_call" else custom_arguments(item.input)
            return _call(item, toolbox.flat_name(item.namespace, item.name), arguments)
        case "message" | "function_call" | "custom_tool_call":
            raise RequestError(
                f"{place}: needs a {'name' if item.type and 'call' in item.type else 'role'}", param=place
            )
        case "tool_search_call" if item.execution == "server":
            return None
        case type if (name := type.removesuffix("_call")) in BUILT_IN:
            return _call(item, name, BUILT_IN[name].arguments(getattr(item, BUILT_IN[name].field)))
        case type if type.removesuffix("_call_output") in ("function", "custom_tool", *BUILT_IN):
            return _result(item, f"{place}.output")
        case "tool_search_output" if item.execution != "server":
            loads = toolbox.change(item.tools, f"{place}.tools")
            return Message("tool", "" if loads else "No tools were found.", call_id=item.call_id or "", loads=loads)
        case "tool_search_output" | "additional_tools" | "configuration_update":
            loads = toolbox.change(item.tools, f"{place}.tools")
            return Message("system", loads=loads) if loads else None
        case "current_time_reminder":
            return Message("system", f"The time is {item.current_time}.")
        case "item_reference":
            raise RequestError(f"{place}: needs an id", param=place)
        case hosted if hosted.endswith(("_call", "_output")) or hosted.startswith("mcp_"):
            return None
    raise RequestError(f"{place}: an item of type {item.type!r} is not supported", param=place)


def _call(item: Item, name: str, arguments: object) -> Message:
    text = arguments if isinstance(arguments, str) else encode(arguments).decode()
    return Message("assistant", calls=[Call(item.call_id or "", name, text)])


def _result(item: Item, place: str) -> Message:
    output = encode(item.output).decode() if isinstance(item.output, dict) else item.output
    if item.type == "shell_call_output" and isinstance(output, list):
        output = "\n\n".join(map(_command_result, output))
    elif item.type == "apply_patch_call_output" and not isinstance(output, list):
        output = output or ("the patch failed" if item.status == "failed" else "Done.")
    result = compose("tool", labelled(_RESULT_LABELS.get(item.status or "", ""), [*pieces_of(output, place)]))
    result.call_id = item.call_id or item.id or ""  # The result of local_shell names its call in `id`.
    return result


def _command_result(part: OutputPart) -> str:
    code = part.outcome.exit_code if part.outcome else 0
    streams = (f"{name}:\n{text}" for name, text in (("stdout", part.stdout), ("stderr", part.stderr)) if text)
    return "\n".join(["Timed out" if code is None else f"Exit code: {code}", *streams])


def _choice(choice: Literal["auto", "none", "required"] | ResponsesToolChoice, toolbox: ResponsesToolbox) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice)
    if choice.type == "allowed_tools":
        return ToolChoice(choice.mode, toolbox.names(choice.tools))
    return ToolChoice.named(
        choice.type if choice.type in BUILT_IN else toolbox.flat_name(choice.namespace, choice.name)
    )


RESPONSES = Api("responses", ResponsesRequest, read, openai_error)
