"""Runs a Chat through its template once: escapes its text, repairs its history, adds instructions and renders it."""

import hashlib
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

import msgspec
from cachetools import LRUCache, cached

from toolcall_proxy.core import caches
from toolcall_proxy.core.chat import Call, Chat, Message, Tool
from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.formats.writing import write_calls, write_json
from toolcall_proxy.prompting import history
from toolcall_proxy.prompting.tool_schemas import with_complete_schema
from toolcall_proxy.templates import probes, schema_probes
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.control_tokens import NOTE_CLOSER, NOTE_OPENER
from toolcall_proxy.templates.escaping import RequestEscaper, new_mark
from toolcall_proxy.templates.template import TemplateError
from toolcall_proxy.templates.traits import Traits

P = ParamSpec("P")
T = TypeVar("T")

PROBE_TOOL = Tool(**probes.tool()["function"])
# This is appended to a message that the model is to continue. The rendered prompt is cut off where it appears.
_CUT_HERE = "\ue000CONTINUE\ue000"
# This mark, followed by a number, shows where to put back content that the template would have dropped.
_TEXT_HERE = new_mark()
_TEXT_MARKS = re.compile(rf"{_TEXT_HERE}(\d{{7}})")
# The cache must hold all the tools of the largest request. A request reads its tools in order, so in a smaller cache
# each tool would evict the next one that is needed.
_TOOL_CACHE_BYTES = 32 << 20
_TOOL_ENTRY_BYTES = 400  # The size of an entry's key and bookkeeping.


def render_once(capabilities: TemplateCapabilities, chat: Chat) -> str:
    """Render every message of the chat from its fields, without replaying raw text or reusing an earlier prompt."""
    traits, escaper = capabilities.traits, RequestEscaper(capabilities.escaper)
    messages = [
        _escaped_message(capabilities, message, escaper)
        for message in history.to_messages(chat.messages, traits, capabilities.format)
    ]
    tools = _template_tools(capabilities, chat, chat.offered_tools, escaper)
    for message in messages:
        if "tools" in message:
            message["tools"] = _template_tools(capabilities, chat, message["tools"], escaper)
    documents, answer_schema = escaper([chat.documents, chat.answer_schema])

    instructions = tool_instructions(capabilities, tools)
    if answer_schema is not None:
        instructions.append(_describe_answer(answer_schema))
    if chat.continue_final_message:
        _mark_cut(messages[-1], traits)
    messages = history.repair(messages, instructions, traits, capabilities.format)
    dropped_texts = [] if traits.text_beside_calls else _mark_texts_beside_calls(messages)

    variables = variables_of(capabilities, chat)
    variables["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message
    if documents:
        variables["documents"] = documents
    listed = tools if tools and not capabilities.describes_tools else [] if traits.needs_tool_list else None
    try:
        text = capabilities.template.render([*map(traits.shape.apply, messages)], listed, variables)
    except TemplateError as refusal:
        raise RequestError(f"The chat template refused the request: {refusal}", code="template_error") from refusal
    if dropped_texts:
        text = _with_texts_before_calls(text, dropped_texts, capabilities.format)
    if chat.continue_final_message:
        text, found, _ = text.rpartition(_CUT_HERE)
        if not found:
            raise RequestError("The chat template leaves the last message out", param="continue_final_message")
    return capabilities.result_escaper.finish(capabilities.escaper.finish(text))


def variables_of(capabilities: TemplateCapabilities, chat: Chat) -> Json:
    """Return the template variables: the model's defaults, overridden by the effort's and then by the request's.

    An agent's past reasoning is kept if the template has a switch for that, so that each prompt extends the last.
    """
    switch = capabilities.reasoning_switch if chat.agent_mode else {}
    effort = capabilities.efforts[chat.effort] if chat.effort else {}
    return switch | chat.default_variables | effort | chat.template_variables


def internal_chat(
    capabilities: TemplateCapabilities, chat: Chat, messages: list[Message], tools: Sequence[Tool] = ()
) -> Chat:
    """Return a chat of the proxy's own messages, with the template variables of `chat`. It is escaped as usual."""
    return Chat(messages=messages, tools=[*tools], default_variables=variables_of(capabilities, chat))


def probe_loop(steps: int) -> list[Message]:
    """Return a question, followed by this many calls with their reasoning and results."""
    messages = [Message("user", probes.QUESTION)]
    for number in range(steps):
        call = Call(f"probe{number:04}", probes.TOOL, f'{{"first": "{number}"}}')
        messages += (
            Message("assistant", probes.ANSWER, probes.THOUGHT, [call]),
            Message("tool", probes.RESULT, call_id=call.id),
        )
    return messages


def cached_probe(
    probe: Callable[Concatenate[TemplateCapabilities, Chat, P], T],
) -> Callable[Concatenate[TemplateCapabilities, Chat, P], T]:
    """Cache a probe's result for each template, set of template variables and further arguments."""
    return cached(LRUCache(256), _cache_key, threading.Lock())(probe)


def hidden_schema_kinds(capabilities: TemplateCapabilities, chat: Chat) -> list[str]:
    """Return the kinds of schema of which the template would hide a part, if the proxy did not rewrite them."""
    return (
        [] if capabilities.describes_tools else schema_probes.hidden_samples(partial(_render_tools, capabilities, chat))
    )


def tool_instructions(capabilities: TemplateCapabilities, tools: list[Json]) -> list[str]:
    """Return the instructions about these tools that the proxy must add, because the template does not give them."""
    if tools and capabilities.describes_tools:
        listing = "\n".join(write_json(tool["function"]) for tool in tools)
        return [f"You can call these tools:\n{listing}\n\n{_describe_calls(capabilities.format)}"]
    return [_describe_calls(capabilities.format)] if tools and not capabilities.choice.explained else []


def _describe_calls(format: Format) -> str:
    example = write_calls(format, [("tool_name", {"parameter_name": "value"})]).strip()
    return (
        f"To call a tool, write exactly this, with the tool's name and parameters:\n{example}\n\n"
        "Call a tool when the request needs one. Once you have its result, answer the user in plain words."
    )


def _describe_answer(schema: Schema) -> str:
    if schema == {"type": "object"}:
        return "Give your answer as one JSON object, and nothing else."
    return f"Give your answer as JSON that follows this schema, and nothing else:\n{write_json(schema)}"


def _cache_key(capabilities: TemplateCapabilities, chat: Chat, *others: object) -> Hashable:
    return capabilities, hashlib.blake2b(msgspec.json.encode([variables_of(capabilities, chat), others])).digest()


def _escaped_message(capabilities: TemplateCapabilities, message: Json, escaper: RequestEscaper) -> Json:
    """Mark the client's text in one message. Its `tools` are left to the caller.

    The role and the keys come from the proxy. They stay unmarked, because a template may build a token from them.
    """
    not_marked_here = ("role", "content", "notes", "tool_calls", "tools")
    escaped = {key: value if key in not_marked_here else escaper(value) for key, value in message.items()}
    content_escaper = capabilities.result_escaper if message["role"] == "tool" else capabilities.escaper
    escaped["content"] = escaper.mark_with(content_escaper, message["content"])
    if notes := escaped.pop("notes", ()):  # These tags are escaped in the result, so it cannot forge a note.
        marked = (escaper.mark_with(content_escaper, note) for note in notes)
        escaped["content"] += "".join(f"\n\n{NOTE_OPENER}\n{note}\n{NOTE_CLOSER}" for note in marked)
    for call in escaped.get("tool_calls", ()):
        call["id"], call["function"] = (
            escaper(call["id"]),
            {key: escaper(value) for key, value in call["function"].items()},
        )
    return escaped


def _template_tools(
    capabilities: TemplateCapabilities, chat: Chat, tools: list[Tool], escaper: RequestEscaper
) -> list[Json]:
    """Return the tool definitions for the template. A schema is rewritten if the template would hide a part of it."""
    if not tools or capabilities.describes_tools or _prints_json(capabilities, chat):
        return [_escaped_tool(tool, escaper) for tool in tools]
    rewritten = ((_rewritten_tool(capabilities, chat, tool), tool) for tool in tools)
    return [_escaped_tool(msgspec.json.decode(new, type=Tool) if new else old, escaper) for new, old in rewritten]


def _escaped_tool(tool: Tool, escaper: RequestEscaper) -> Json:
    function = {
        "name": escaper(tool.name),
        "description": escaper(tool.description),
        "parameters": escaper(tool.parameters),
    }
    return {"type": "function", "function": function}


@cached_probe
def _prints_json(capabilities: TemplateCapabilities, chat: Chat) -> bool:
    return schema_probes.prints_json(partial(_render_tools, capabilities, chat))


def _size_in_memory(encoded_tool: bytes) -> int:
    return _TOOL_ENTRY_BYTES + len(encoded_tool)


@cached(caches.text_cache(_TOOL_CACHE_BYTES, _size_in_memory), _cache_key, caches.lock)
def _rewritten_tool(capabilities: TemplateCapabilities, chat: Chat, tool: Tool) -> bytes:
    """Return the tool with a schema that the template shows completely, or nothing if it needs no change.

    The result is cached, because each request of a conversation brings the same tools. It is kept as JSON, which takes
    a tenth of the memory of Python objects.
    """
    shown = with_complete_schema(tool, partial(_render_tools, capabilities, chat))
    return b"" if shown is tool else msgspec.json.encode(shown)


def _render_tools(capabilities: TemplateCapabilities, chat: Chat, tools: list[Tool]) -> str | None:
    """Render a probe question with these tools. Return None if the template raises an error."""
    escaper = RequestEscaper(capabilities.escaper)
    question = capabilities.traits.shape.apply(probes.say("user", probes.QUESTION))
    variables = variables_of(capabilities, chat) | {"add_generation_prompt": True}
    try:
        prompt = capabilities.template.render([question], [_escaped_tool(tool, escaper) for tool in tools], variables)
    except TemplateError:
        return None
    return capabilities.escaper.finish(prompt)


def _mark_cut(message: Json, traits: Traits) -> None:
    field = traits.reasoning_field
    message[field if field in message and not message["content"] else "content"] += _CUT_HERE


def _mark_texts_beside_calls(messages: list[Json]) -> list[str]:
    """Remove and return the content that the template would drop from messages with calls.

    A numbered mark before the first call's name records where each text belongs. History repair leaves such content in
    place only if roles must alternate, because then it cannot become a message of its own.
    """
    texts: list[str] = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            function = message["tool_calls"][0]["function"]
            function["name"] = f"{_TEXT_HERE}{len(texts):07}{function['name']}"
            texts.append(message["content"])
            message["content"] = ""
    return texts


def _with_texts_before_calls(prompt: str, texts: list[str], format: Format) -> str:
    """Put each removed text back where the model wrote it, before the marker that opens its turn's calls."""
    opener = re.match(r"[^\s{]*", write_calls(format, [probes.CALL]).partition(probes.TOOL)[0].lstrip())
    first, *rest = _TEXT_MARKS.split(prompt)
    pieces = [first]
    for number, after in zip(rest[::2], rest[1::2], strict=True):
        head, found, tail = pieces[-1].rpartition(opener[0] if opener and opener[0] else "{")
        pieces[-1] = head + texts[int(number)] + found + tail if found else pieces[-1]
        pieces.append(after)
    return "".join(pieces)
