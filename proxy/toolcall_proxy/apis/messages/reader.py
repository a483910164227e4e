"""Reads a request to POST /v1/messages, Anthropic's API."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from toolcall_proxy.apis.base import (
    Api,
    WriterFactory,
    allowed_interventions,
    convert,
    forget_reasoning,
    other_fields,
    unsupported,
)
from toolcall_proxy.apis.messages.blocks import Block, read_blocks
from toolcall_proxy.apis.messages.tools import AnthropicTool, MessagesToolbox
from toolcall_proxy.apis.messages.writer import MessagesWriter, anthropic_error
from toolcall_proxy.core.chat import Budget, Chat, Delivery, Effort, InterventionName, Message, Sampling, ToolChoice
from toolcall_proxy.core.client_json import Json, Schema

_NO_SHORTENING = "the proxy shortens no history; it answers 'prompt is too long', so that the client can"
_REFUSED = dict.fromkeys(("mcp_servers", "container"), "the proxy runs no tools of its own") | {
    "thread": "the proxy keeps no threads; send the whole history in messages",
    "compaction": _NO_SHORTENING,
}
_IGNORED = {
    *("metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics", "billing_policy"),
    *("fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"),
}
# Claude Code's first line changes with every request, which would defeat the backend's prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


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
    max_tokens: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None  # 0 only fills the backend's cache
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
    output = request.output_config or OutputConfig()
    if output.task_budget:
        raise unsupported("output_config.task_budget", "the proxy counts no tokens across requests; use max_tokens")
    toolbox = MessagesToolbox(request.tools or [])
    system, *_ = read_blocks("system", request.system or "", "system", toolbox)
    system.content = _BILLING_LINE.sub("", system.content)
    messages = _messages(request.messages, toolbox)
    _edit(messages, request.context_management or ContextManagement())
    efforts = (one.output_config.effort for one in reversed(request.messages) if one.output_config)
    format, wanted = output.format or request.output_format, request.tool_choice or AnthropicToolChoice("auto")
    choice = (
        ToolChoice.named(wanted.name)
        if wanted.type == "tool"
        else ToolChoice("required" if wanted.type == "any" else wanted.type)
    )
    budget = request.thinking.budget_tokens if request.thinking else None
    chat = Chat(
        model=request.model,
        lora_path=request.lora_path,
        messages=[system, *messages] if messages and system != Message("system") else messages,
        tools=toolbox.available(choice),
        hosted_tools=toolbox.hosted,
        choice=choice,
        parallel=not wanted.disable_parallel_tool_use,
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
        for read in read_blocks(message.role, message.content, f"messages[{index}].content", toolbox):
            if read.role == "system" and message.clear_at == "next_user_message" and index < last_user:
                read = Message("system", loads=read.loads)
            if read.role != "system" or read != Message("system"):  # it may have carried only a setting
                messages.append(read)
    return messages


def _edit(messages: list[Message], management: ContextManagement) -> None:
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
    if not thinking:
        return effort
    if thinking.type == "disabled":
        return "none"
    budget = thinking.budget_tokens or 8192
    return effort or ("low" if budget < 4096 else "medium" if budget < 16384 else "high")


MESSAGES = Api("messages", MessagesRequest, read, anthropic_error)
