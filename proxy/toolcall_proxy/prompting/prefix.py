"""Adjusts a history so that its prompt extends the previous one, which the engine's prefix cache holds.

Each adjustment depends only on the request, and what it does to a message depends only on the messages before it.
The one exception is the note that forbids calls, which belongs to a single request and stands at its end.
"""

import itertools

from msgspec.structs import replace

from toolcall_proxy.core.chat import Chat, Message, ToolChoice
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.prompting.rendering import PROBE_TOOL, cached_probe, internal_chat, probe_loop, render_once
from toolcall_proxy.templates import probes
from toolcall_proxy.templates.capabilities import TemplateCapabilities

_NO_CALLS = "Do not call any tool now. Answer in text only."


def keep_prefix(capabilities: TemplateCapabilities, chat: Chat) -> Chat:
    """Return the chat with its history adjusted. Its attachments must already have been turned into text."""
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
