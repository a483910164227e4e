"""From a Chat to a Plan."""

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
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.escaping import JOINER, RequestGuard
from toolcall_proxy.templates.traits import VisionSupport


class RenderedChat(NamedTuple):
    text: str
    start: Start
    escaped: bool  # the guard may have escaped a control token, which the model may then copy


def build_completion_request(
    chat: Chat, capabilities: TemplateCapabilities, support: Support, vision: VisionSupport | None = None
) -> CompletionRequest:
    if chat.agent_mode and chat.hosted_tools and not chat.tools:
        # An agent sends such a request to run a web search, and would take the model's prose for search results.
        names = ", ".join(dict.fromkeys(chat.hosted_tools))[:500]
        message = f"tools: the proxy runs no tools of its own, and so cannot serve {names}"
        raise RequestError(message, code="unsupported_parameter", param="tools")
    slots = ImageSlots(vision) if vision and any(message.attachments for message in chat.messages) else None
    placed = place_tools(place_attachments(chat, slots), in_system_messages=capabilities.traits.tools_in_system)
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
        sampling=chat.sampling,
        top_logprobs=chat.top_logprobs,
    )


def render(capabilities: TemplateCapabilities, chat: Chat) -> RenderedChat:
    text, last = render_incrementally(capabilities, chat), chat.messages[-1]
    continued = (last.content or last.reasoning) if chat.continue_final_message else ""
    continued = continued and capabilities.escaper.sealed(RequestGuard(capabilities.escaper)(continued))
    return RenderedChat(text, start_of(capabilities.format, text, continued), JOINER in text)


def place_tools(chat: Chat, *, in_system_messages: bool) -> Chat:
    """The chat as the template is to see it, in which `tools` is only the list at the top.

    `in_system_messages` says that the template renders a system message's own tools. Only those stay in `loads`.
    """
    if not any(message.loads for message in chat.messages):
        return chat

    def stays(message: Message) -> bool:
        return in_system_messages and message.role == "system"

    listed = _listed(chat, [replace(one, loads=()) if stays(one) else one for one in chat.messages])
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
        # A search must have a result, even if it found nothing new.
        known = [*loads] if message.role == "tool" and not new else []
        if content := "\n".join(filter(None, [message.content, "" if stays(message) else _announcement(new, known)])):
            messages.append(replace(message, content=content, loads=()))
        if new and stays(message):  # a message of their own, since templates drop the text beside them
            messages.append(Message("system", loads=tuple(new)))
    return replace(chat, messages=messages or [Message("system")], tools=listed, choice=ToolChoice())


def _listed(chat: Chat, messages: list[Message]) -> list[Tool]:
    """The tools for the list at the top: those that are not deferred, and those loaded before the first answer.

    If that leaves none, the first that were loaded are listed, since a template explains calls only beside its list.
    """
    opening = itertools.takewhile(lambda message: message.role != "assistant", messages)
    early = {tool.name for message in opening for tool in message.loads}
    offered = {tool.name: tool for tool in chat.offered_tools}
    listed = [tool for tool in offered.values() if not tool.deferred or tool.name in early]
    batches = ({tool.name: offered[tool.name] for tool in one.loads if tool.name in offered} for one in messages)
    return listed or [*next(filter(None, batches), {}).values()]


def _announcement(new: list[Tool], known: list[str]) -> str:
    if not new:
        return f"Tools found: {', '.join(known)}" if known else ""
    definitions = ({"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in new)
    return "\n".join(
        ["You can now call these tools too, in the same way as the others:", *map(write_json, definitions)]
    )
