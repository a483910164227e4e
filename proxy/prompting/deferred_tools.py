"""Tools that arrive in the middle of a conversation.

Templates list tools at the top, where a change would cost the backend its whole cached prefix. So a tool that is
loaded later is described in the message that loaded it, and the list stays as it was.
"""

import itertools

from msgspec.structs import replace

from proxy.core.chat import Chat, Message, Tool, ToolChoice
from proxy.formats.writing import write_json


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
