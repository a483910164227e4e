"""One pass of a Chat through the template: guarded, repaired, rendered and sealed."""

import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import msgspec
from cachetools import LRUCache, cached

from proxy.core.chat import Chat, Message, Tool
from proxy.core.errors import RequestError
from proxy.core.schemas import Schema, rewritten
from proxy.core.wire import Json
from proxy.prompting import history
from proxy.prompting.instructions import describe_answer, tool_instructions
from proxy.templates import probes
from proxy.templates.guard import Guarding
from proxy.templates.profile import Profile
from proxy.templates.template import Refusal
from proxy.templates.traits import Traits

P = ParamSpec("P")
T = TypeVar("T")

PROBE_TOOL = Tool(**probes.tool()["function"])
# Put at the end of a message that is to be continued, to show where to cut the prompt.
_CUT_HERE = "\ue000CONTINUE\ue000"


def rendered(profile: Profile, chat: Chat) -> str:
    traits = profile.traits
    guarding = Guarding(profile.guard)
    messages = [_guarded(one, guarding) for one in history.to_messages(chat.messages, traits, profile.format)]
    tools = [_tool(tool, traits, guarding) for tool in chat.offered_tools]
    documents, answer_schema = guarding([chat.documents, chat.answer_schema])

    instructions = tool_instructions(profile, tools)
    if answer_schema is not None:
        instructions.append(describe_answer(answer_schema))
    if chat.continue_final_message:
        _mark_cut(messages[-1], traits)
    messages = history.repair(messages, instructions, traits, profile.format)

    variables = variables_of(profile, chat)
    variables["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message
    if documents:
        variables["documents"] = documents
    listed = tools if tools and not profile.describes_tools else [] if traits.needs_tool_list else None
    try:
        text = profile.template.render(messages, listed, variables)
    except Refusal as refusal:
        raise RequestError(f"The chat template refused the request: {refusal}", code="template_error") from refusal
    if chat.continue_final_message:
        text, found, _ = text.rpartition(_CUT_HERE)
        if not found:
            raise RequestError("The chat template leaves the last message out", param="continue_final_message")
    return profile.guard.sealed(text)


def variables_of(profile: Profile, chat: Chat) -> Json:
    return chat.default_variables | (profile.efforts[chat.effort] if chat.effort else {}) | chat.template_variables


def sample(profile: Profile, chat: Chat, messages: list[Message], tools: Sequence[Tool] = ()) -> Chat:
    """A conversation of the proxy's own, to be rendered as `chat` is."""
    return Chat(messages=messages, tools=[*tools], default_variables=variables_of(profile, chat))


def cached_probe(probe: Callable[Concatenate[Profile, Chat, P], T]) -> Callable[Concatenate[Profile, Chat, P], T]:
    """Remembers what a probe has shown of a template, under a request's variables."""

    def key(profile: Profile, chat: Chat, *others: object) -> Hashable:
        return profile, hashlib.blake2b(msgspec.json.encode(variables_of(profile, chat))).digest(), *others

    return cached(LRUCache(256), key, threading.Lock())(probe)


def _guarded(message: Json, guarding: Guarding) -> Json:
    """The role and the keys are the proxy's own, and a template may well make a token of them."""
    guarded = {key: value if key in ("role", "tool_calls") else guarding(value) for key, value in message.items()}
    for call in guarded.get("tool_calls", ()):
        call["id"], call["function"] = (
            guarding(call["id"]),
            {key: guarding(one) for key, one in call["function"].items()},
        )
    return guarded


def _mark_cut(message: Json, traits: Traits) -> None:
    field = traits.reasoning_field
    message[field if field in message and not message["content"] else "content"] += _CUT_HERE


def _tool(tool: Tool, traits: Traits, guarding: Guarding) -> Json:
    parameters = tool.parameters if traits.takes_type_lists else rewritten(tool.parameters, _single_type)
    name, description, parameters = guarding([tool.name, tool.description, parameters])
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _single_type(schema: Schema) -> Schema:
    """With a list of types cut down to its first that is not null."""
    if isinstance(names := schema.get("type"), list):
        return schema | {"type": next((name for name in names if name != "null"), "null")}
    return schema
