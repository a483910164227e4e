"""Turns a Chat into the CompletionRequest that is sent to the backend.

First, attachments and deferred tools are turned into text, and `keep_prefix` adjusts the history for the cache.
Then three layers, each calling the next, render the prompt: `incremental` picks the messages that need rendering,
`replay` puts the model's raw text back for remembered turns, and `rendering` runs the template.
"""

import itertools
from typing import NamedTuple

from msgspec.structs import replace

from toolcall_proxy.constraints.constraint import constrain
from toolcall_proxy.core.chat import Chat, Message, Tool, ToolChoice
from toolcall_proxy.core.completion import CompletionRequest, Start, Support
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.formats.writing import write_json
from toolcall_proxy.parsing.parser import start_of
from toolcall_proxy.prompting.attachments import ImageSlots, place_attachments
from toolcall_proxy.prompting.incremental import render_incrementally
from toolcall_proxy.prompting.rendering import PROBE_TOOL, cached_probe, internal_chat, probe_loop, render_once
from toolcall_proxy.templates import probes
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.escaping import JOINER, RequestEscaper
from toolcall_proxy.templates.traits import VisionSupport

_NO_CALLS = "Do not call any tool now. Answer in text only."


class RenderedChat(NamedTuple):
    """A prompt, and the state in which the parser starts reading the model's output."""

    text: str
    start: Start
    escaped: bool  # A control token may have been escaped, and the model may copy it in that form.


def build_completion_request(
    chat: Chat, capabilities: TemplateCapabilities, support: Support, vision: VisionSupport | None = None
) -> CompletionRequest:
    """Render the prompt, and add its images, constraint and sampling options. Without `vision`, no image is sent."""
    if chat.agent_mode and chat.hosted_tools and not chat.tools:
        # An agent sends such a request to run a web search, and would mistake the model's answer for search results.
        names = ", ".join(dict.fromkeys(chat.hosted_tools))[:500]
        message = f"tools: the proxy runs no tools of its own, and so cannot serve {names}"
        raise RequestError(message, code="unsupported_parameter", param="tools")
    slots = ImageSlots(vision) if vision and any(message.attachments for message in chat.messages) else None
    placed = _place_deferred_tools(
        place_attachments(chat, slots), in_system_messages=capabilities.traits.tools_in_system
    )
    prompt = render(capabilities, placed)
    text, images = slots.fill(prompt.text, capabilities.escaper) if slots else (prompt.text, ())
    constraint = constrain(chat, capabilities.format, prompt.start, capabilities.thinks, support)
    return CompletionRequest(
        prompt=text + constraint.assistant_prefix,
        images=images,
        start=prompt.start,
        escaped=prompt.escaped,
        constraint=constraint,
        preserved=capabilities.preserved,
        stops=capabilities.stops,
        message_delimiters=capabilities.message_delimiters,
        sampling=chat.sampling,
        top_logprobs=chat.top_logprobs,
        counts_tokens=chat.thinking_budget is not None and chat.thinking_budget >= 0,
    )


def render(capabilities: TemplateCapabilities, chat: Chat) -> RenderedChat:
    """Render a chat whose attachments and deferred tools have already been turned into text."""
    chat = keep_prefix(capabilities, chat)
    text, last = render_incrementally(capabilities, chat), chat.messages[-1]
    continued = (last.content or last.reasoning) if chat.continue_final_message else ""
    continued = continued and capabilities.escaper.finish(RequestEscaper(capabilities.escaper)(continued))
    return RenderedChat(text, start_of(capabilities.format, text, continued), JOINER in text)


def _place_deferred_tools(chat: Chat, *, in_system_messages: bool) -> Chat:
    """Describe each tool that is loaded in the middle of a conversation in the message that loaded it.

    Templates list tools at the top of the prompt, where a change would invalidate the backend's prefix cache. In the
    returned chat, `tools` is only that list, which therefore stays the same from turn to turn.

    `in_system_messages` says that the template can render a system message's own tools. Only such tools stay in a
    message's `loads`.
    """
    if not any(message.loads for message in chat.messages):
        return chat

    def rendered_in_place(message: Message) -> bool:
        return in_system_messages and message.role == "system"

    listed = _top_level_tools(
        chat, [replace(message, loads=()) if rendered_in_place(message) else message for message in chat.messages]
    )
    offered = {tool.name for tool in chat.offered_tools}
    described = {tool.name: tool for tool in listed}
    messages: list[Message] = []
    for message in chat.messages:
        if not message.loads:
            messages.append(message)
            continue
        loads = {tool.name: tool for tool in message.loads}
        new = [tool for tool in loads.values() if tool.name in offered and described.get(tool.name) != tool]
        described |= loads
        # A tool search needs a result, even if it found no new tool.
        known = [*loads] if message.role == "tool" and not new else []
        if content := "\n".join(
            filter(None, [message.content, "" if rendered_in_place(message) else _announcement(new, known)])
        ):
            messages.append(replace(message, content=content, loads=()))
        # The tools get a message of their own, because templates drop any text beside them.
        if new and rendered_in_place(message):
            messages.append(Message("system", loads=tuple(new)))
    choice = ToolChoice("none" if chat.forbids_calls else "auto")
    return replace(chat, messages=messages or [Message("system")], tools=listed, choice=choice)


def _top_level_tools(chat: Chat, messages: list[Message]) -> list[Tool]:
    """Return the tools for the top of the prompt: those not deferred, and those loaded before the first answer.

    If there are none, return the first tools that were loaded, because a template explains the call syntax only when it
    has tools to list.
    """
    opening = itertools.takewhile(lambda message: message.role != "assistant", messages)
    early = {tool.name for message in opening for tool in message.loads}
    offered = {tool.name: tool for tool in chat.offered_tools}
    listed = [tool for tool in offered.values() if not tool.deferred or tool.name in early]
    loaded_together = (
        {tool.name: offered[tool.name] for tool in message.loads if tool.name in offered} for message in messages
    )
    return listed or [*next(filter(None, loaded_together), {}).values()]


def _announcement(new: list[Tool], known: list[str]) -> str:
    """Return the text that describes newly loaded tools, or else names the tools that a search found again."""
    if not new:
        return f"Tools found: {', '.join(known)}" if known else ""
    definitions = ({"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in new)
    return "\n".join(
        ["You can now call these tools too, in the same way as the others:", *map(write_json, definitions)]
    )


def keep_prefix(capabilities: TemplateCapabilities, chat: Chat) -> Chat:
    """Adjust a history so that its prompt extends the previous one. Its attachments must already be text.

    What an adjustment does to a message depends only on the messages before it. The one exception is the note that
    forbids calls, which belongs to a single request and stands at its end.
    """
    messages = chat.messages
    if capabilities.traits.shape.thinking_part and not chat.agent_mode:
        messages = _without_early_reasoning(chat)
    if _has_system_after_result(messages) and _system_breaks_prefix(capabilities, chat, bool(chat.offered_tools)):
        messages = _with_system_in_results(messages)
    if chat.forbids_calls:
        return replace(chat, messages=_with_final_note(messages, _NO_CALLS), choice=ToolChoice())
    return chat if messages is chat.messages else replace(chat, messages=messages)


def _without_early_reasoning(chat: Chat) -> list[Message]:
    """Remove the reasoning before the first remembered turn, for a template that takes it as a part of the content.

    With transformers, such a template never sees a message's reasoning field, and `/v1` renders a history as
    transformers does. From a remembered turn on, it matters more that the engine has cached the reasoning.
    """
    last = chat.messages[-1]
    continues_reasoning = chat.continue_final_message and not last.content
    history = chat.messages[:-1] if continues_reasoning else chat.messages
    early = itertools.takewhile(lambda message: not message.written, history)
    messages = [replace(message, reasoning="") if message.reasoning else message for message in early]
    return messages + chat.messages[len(messages) :]


def _has_system_after_result(messages: list[Message]) -> bool:
    return any(after.role == "system" and before.role == "tool" for before, after in itertools.pairwise(messages))


@cached_probe
def _system_breaks_prefix(capabilities: TemplateCapabilities, chat: Chat, has_tools: bool) -> bool:
    """Probe whether a system message in a tool loop changes how the template renders the loop before it.

    The message may count as a new question, or have to be rendered as one. Most thinking models' templates then leave
    out the loop's reasoning, and some others move the tools down to that question.
    """
    loop = probe_loop(1)
    loop[1].content = ""  # Some templates write a call's reasoning only if there is no text beside the call.

    def before_result(messages: list[Message]) -> str:
        probe = internal_chat(capabilities, chat, messages, [PROBE_TOOL] if has_tools else [])
        return render_once(capabilities, probe).partition(probes.RESULT)[0]

    try:
        return before_result(loop) != before_result([*loop, Message("system", probes.SYSTEM)])
    except RequestError:
        return False


def _with_system_in_results(history: list[Message]) -> list[Message]:
    """Turn the system messages that follow a tool result into notes of that result. One that loads tools stays."""
    messages: list[Message] = []
    for is_system, run in itertools.groupby(history, lambda message: message.role == "system" and not message.loads):
        if is_system and messages and messages[-1].role == "tool":
            messages[-1] = replace(messages[-1], notes=tuple(message.content for message in run if message.content))
        else:
            messages += run
    return messages


def _with_final_note(history: list[Message], note: str) -> list[Message]:
    """Add the note to the last user message or tool result.

    A message of its own could make the template drop the loop's reasoning, or move the tools down to that message.
    """
    messages = [*history]
    for at, message in reversed([*enumerate(messages)]):
        if message.role == "tool":
            messages[at] = replace(message, notes=(*message.notes, note))
            break
        if message.role == "user":
            messages[at] = replace(message, content=f"{message.content}\n\n{note}")
            break
    return messages
