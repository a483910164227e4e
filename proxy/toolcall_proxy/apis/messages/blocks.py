"""Reads the content blocks of one Anthropic message."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from toolcall_proxy.apis.base import encode
from toolcall_proxy.apis.content import Piece, compose, paragraphs, unknown_part
from toolcall_proxy.apis.messages.tools import AnthropicTool, MessagesToolbox
from toolcall_proxy.core.chat import Attachment, Call, Message, Tool
from toolcall_proxy.core.errors import RequestError


class Source(Struct):
    type: str = ""
    media_type: str = ""
    data: str | None = None
    content: "str | list[Block] | None" = None


class ChangedTool(Struct):
    name: str = ""
    definition: AnthropicTool | None = None


class Block(Struct):
    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[Block] | Block | None" = None  # a hosted tool's result is one block
    is_error: bool | None = None
    source: str | Source | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str = ""
    tool: ChangedTool | None = None


def read_blocks(
    role: Literal["user", "assistant", "system"], content: str | list[Block], place: str, toolbox: MessagesToolbox
) -> list[Message]:
    """Each tool result becomes a message of its own, ahead of the message with the other blocks."""
    if isinstance(content, str):
        return [Message(role, content)]
    runs: list[list[Piece]] = [[]]  # the assistant's text, split where a hosted tool ran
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
                results.append(_result(block, f"{where}.content", toolbox))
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


def _result(block: Block, place: str, toolbox: MessagesToolbox) -> Message:
    pieces: list[Piece] = []
    loads = []
    for index, part in enumerate(_parts(block.content)):
        if part.type != "tool_reference":
            pieces += _pieces(part, f"{place}[{index}]")
        elif tool := toolbox.load(part.tool_name):
            loads.append(tool)
        else:
            pieces.append(f"The tool {part.tool_name} is no longer available.")
    if block.is_error:
        pieces[:1] = [f"Error: {pieces[0]}"] if pieces and isinstance(pieces[0], str) else ["Error: ", *pieces[:1]]
    result = compose("tool", pieces)
    result.call_id, result.loads = block.tool_use_id or "", tuple(loads)
    return result


def _pieces(block: Block, place: str) -> Iterator[Piece]:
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
