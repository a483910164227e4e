"""Reads a request to POST /v1/messages, Anthropic's API."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from toolcall_proxy.apis.base import (
    Api,
    WriterFactory,
    allowed_interventions,
    convert,
    encode,
    forget_reasoning,
    other_fields,
    refuse_foreign_fields,
    unsupported,
)
from toolcall_proxy.apis.content import Piece, compose, labelled, paragraphs, unknown_part
from toolcall_proxy.apis.messages.tools import AnthropicTool, MessagesToolbox
from toolcall_proxy.apis.messages.writer import MessagesWriter, anthropic_error
from toolcall_proxy.core.chat import (
    Attachment,
    Budget,
    Call,
    Chat,
    Delivery,
    Effort,
    InterventionName,
    Message,
    Sampling,
    Tool,
    ToolChoice,
)
from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.errors import RequestError

_NO_SHORTENING = "the proxy shortens no history; it answers 'prompt is too long', so that the client can"
# These fields would change the answer, so they are rejected with this reason.
_REFUSED = dict.fromkeys(("mcp_servers", "container"), "the proxy runs no tools of its own") | {
    "thread": "the proxy keeps no threads; send the whole history in messages",
    "compaction": _NO_SHORTENING,
}
# These fields are accepted, but have no effect on generation and are not passed to the engine.
_IGNORED = {
    *("metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics", "billing_policy"),
    *("fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"),
}
# The text that begins a tool result of each `status`. "success" and "error" are the words of Bedrock and LangChain.
_RESULT_LABELS = {"completed": "", "success": "", "failed": "Error: ", "error": "Error: ", "running": "Still running: "}
# The first line of Claude Code's system prompt changes with every request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


class Source(Struct):
    """The `source` of an image or document block."""

    type: str = ""
    media_type: str = ""
    data: str | None = None
    content: "str | list[Block] | None" = None


class ChangedTool(Struct):
    """The tool of a `tool_addition` or `tool_removal` block."""

    name: str = ""
    definition: AnthropicTool | None = None


class Block(Struct):
    """A content block of any type. Each type uses only some of the fields."""

    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[Block] | Block | None" = None  # A hosted tool's result is a single block.
    is_error: bool | None = None
    status: str | None = None
    source: str | Source | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str = ""
    tool: ChangedTool | None = None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Budget | None = None


class OutputFormat(Struct):
    schema: Schema


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Json | None = None


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] = ""
    output_config: OutputConfig | None = None
    clear_at: Literal["next_user_message", "never"] | None = None


class Kept(Struct):
    type: str
    value: int = 1


class Edit(Struct):
    type: str
    keep: Literal["all"] | Kept | None = None


class ContextManagement(Struct):
    edits: list[Edit] = []


class MessagesRequest(Sampling, kw_only=True):
    messages: list[AnthropicMessage]
    model: str | None = None
    lora_path: str | None = None
    # A request with 0 only fills the backend's prefix cache.
    max_tokens: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    system: str | list[Block] | None = None
    stream: bool | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    tool_call_delivery: Delivery | None = None
    interventions: list[InterventionName] | None = None
    stop_sequences: list[str] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None


def read(body: Any) -> tuple[Chat, WriterFactory]:
    request = convert(body, MessagesRequest, refused=_REFUSED)
    refuse_foreign_fields(body, request, "messages")
    output = request.output_config or OutputConfig()
    if output.task_budget:
        raise unsupported("output_config.task_budget", "the proxy counts no tokens across requests; use max_tokens")
    toolbox = MessagesToolbox(request.tools or [])
    system, *_ = _read_blocks("system", request.system or "", "system", toolbox)
    system.content = _BILLING_LINE.sub("", system.content)
    messages = _messages(request.messages, toolbox)
    _apply_context_edits(messages, request.context_management or ContextManagement())
    efforts = (message.output_config.effort for message in reversed(request.messages) if message.output_config)
    format, requested_choice = (
        output.format or request.output_format,
        request.tool_choice or AnthropicToolChoice("auto"),
    )
    choice = (
        ToolChoice.named(requested_choice.name)
        if requested_choice.type == "tool"
        else ToolChoice("required" if requested_choice.type == "any" else requested_choice.type)
    )
    budget = request.thinking.budget_tokens if request.thinking else None
    chat = Chat(
        model=request.model,
        lora_path=request.lora_path,
        messages=[system, *messages] if messages and system != Message("system") else messages,
        tools=toolbox.available(choice),
        hosted_tools=toolbox.hosted,
        choice=choice,
        parallel=not requested_choice.disable_parallel_tool_use,
        answer_schema=format.schema if format else None,
        sampling=request.options(),
        other_fields=other_fields(body, request, _IGNORED),
        stop=[*filter(None, request.stop_sequences or ())],
        effort=_effort(request.thinking, next(filter(None, efforts), output.effort)),
        thinking_budget=budget,
        template_variables=request.chat_template_kwargs or {},
        continue_final_message=bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls,
        stream=bool(request.stream),
        delivery=request.tool_call_delivery,
        interventions=allowed_interventions(request.interventions, budget),
    )
    return chat, MessagesWriter


def _messages(history: list[AnthropicMessage], toolbox: MessagesToolbox) -> list[Message]:
    last_user = max((index for index, message in enumerate(history) if message.role == "user"), default=0)
    messages: list[Message] = []
    for index, message in enumerate(history):
        for converted in _read_blocks(message.role, message.content, f"messages[{index}].content", toolbox):
            if converted.role == "system" and message.clear_at == "next_user_message" and index < last_user:
                converted = Message("system", loads=converted.loads)
            # An empty system message is dropped. It may have carried only a setting.
            if converted.role != "system" or converted != Message("system"):
                messages.append(converted)
    return messages


def _apply_context_edits(messages: list[Message], management: ContextManagement) -> None:
    """Apply the edits that clear old reasoning. Any other edit would shorten the history, and is rejected."""
    limits = []
    for index, edit in enumerate(management.edits):
        if not edit.type.startswith("clear_thinking"):
            raise unsupported(f"context_management.edits[{index}]", _NO_SHORTENING)
        keep = edit.keep or Kept("thinking_turns")
        if isinstance(keep, Kept) and keep.type != "all":
            limits.append(keep.value)
    if limits:
        forget_reasoning(messages, min(limits))


def _effort(thinking: Thinking | None, effort: Effort | None) -> Effort | None:
    """Return the named effort, or else one that matches the thinking budget. Disabled thinking overrides both."""
    if not thinking:
        return effort
    if thinking.type == "disabled":
        return "none"
    budget = thinking.budget_tokens or 8192
    return effort or ("low" if budget < 4096 else "medium" if budget < 16384 else "high")


def _read_blocks(
    role: Literal["user", "assistant", "system"], content: str | list[Block], place: str, toolbox: MessagesToolbox
) -> list[Message]:
    """Read one message's content. Each tool result becomes a message of its own, before the one for other blocks."""
    if isinstance(content, str):
        return [Message(role, content)]
    runs: list[list[Piece]] = [[]]  # The content, which is split wherever a hosted tool ran.
    thoughts, calls, results = [], [], []
    loads: list[Tool] = []
    for index, block in enumerate(content):
        where = f"{place}[{index}]"
        match block.type, role:
            case "thinking" | "redacted_thinking", "assistant":
                thoughts.append(block.thinking or "")
            case "tool_use", "assistant" if block.name:
                calls.append(Call(block.id or "", block.name, encode(block.input).decode()))
            case "tool_result", "user" if not isinstance(block.content, Block):
                results.append(_tool_result(block, where, toolbox))
            case "tool_addition", "system" if block.tool and block.tool.definition:
                loads += map(toolbox.add, toolbox.read(block.tool.definition, where))
            case "tool_addition", "system" if block.tool:
                loads += filter(None, [toolbox.load(block.tool.name)])
            case "tool_removal", "system" if block.tool:
                toolbox.remove([block.tool.name])
            case "tool_use" | "tool_result" | "thinking" | "tool_addition" | "tool_removal", _:
                raise RequestError(f"{where}: not a valid {block.type} block for a {role} message", param=where)
            case hosted, "assistant" if hosted.endswith(("_tool_use", "_tool_result", "_tool_listing", "fallback")):
                runs.append([])
            case _:
                runs[-1] += _pieces(block, where)
    if results and not runs[0]:
        return results
    message = compose(role, runs[0]) if len(runs) == 1 else paragraphs(compose(role, run) for run in runs)
    message.reasoning, message.calls, message.loads = "".join(thoughts), calls, tuple(loads)
    return [*results, message]


def _tool_result(block: Block, place: str, toolbox: MessagesToolbox) -> Message:
    """Read a `tool_result` block. A `tool_reference` in it loads that deferred tool."""
    pieces: list[Piece] = []
    loads = []
    for index, part in enumerate(_parts(block.content)):
        if part.type != "tool_reference":
            pieces += _pieces(part, f"{place}.content[{index}]")
        elif tool := toolbox.load(part.tool_name):
            loads.append(tool)
        else:
            pieces.append(f"The tool {part.tool_name} is no longer available.")
    status = "failed" if block.is_error else block.status or "completed"
    if status not in _RESULT_LABELS:
        raise unsupported(f"{place}.status", f"{status!r} is not one of {', '.join(_RESULT_LABELS)}")
    result = compose("tool", labelled(_RESULT_LABELS[status], pieces))
    result.call_id, result.loads = block.tool_use_id or "", tuple(loads)
    return result


def _pieces(block: Block, place: str) -> Iterator[Piece]:
    """Yield the text and attachments of a text, image, document or search result block."""
    source = block.source if isinstance(block.source, Source) else Source()
    match block.type, source.type:
        case "text", _:
            yield block.text or ""
        case ("search_result", _) | ("document", "text" | "content"):
            address = block.source if isinstance(block.source, str) else None
            labels = {"Title": block.title, "Source": address, "Context": block.context}
            yield from (f"{label}: {text}" for label, text in labels.items() if text)
            inner = f"{place}.content" if block.content else f"{place}.source.content"
            for index, part in enumerate(_parts(block.content or source.content or source.data)):
                yield from _pieces(part, f"{inner}[{index}]")
        case "image" | "document" | "container_upload", _:
            kind: Literal["image", "file"] = "image" if block.type == "image" else "file"
            data = source.data if source.type == "base64" else None
            yield Attachment(kind, place, source.media_type, data, block.title or "")
        case _:
            raise unknown_part(block.type, place)


def _parts(content: str | list[Block] | Block | None) -> list[Block]:
    if isinstance(content, str):
        return [Block(text=content)]
    return [content] if isinstance(content, Block) else content or []


MESSAGES = Api("messages", MessagesRequest, read, anthropic_error, call_prefix="toolu_")
