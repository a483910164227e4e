"""One pass of a Chat through the template: its texts are guarded, its history is repaired, and it is rendered."""

import hashlib
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

import msgspec
from cachetools import LRUCache, cached

from proxy.core.chat import Chat, Message, Tool
from proxy.core.errors import RequestError
from proxy.core.wire import Json
from proxy.formats.schema import Format
from proxy.formats.writing import write_calls
from proxy.prompting import caches, history
from proxy.prompting.instructions import describe_answer, tool_instructions
from proxy.prompting.whole_schemas import shown_whole
from proxy.templates import probes, schemas
from proxy.templates.guard import RequestGuard, new_mark
from proxy.templates.profile import Profile
from proxy.templates.template import Refusal
from proxy.templates.traits import Traits

P = ParamSpec("P")
T = TypeVar("T")

PROBE_TOOL = Tool(**probes.tool()["function"])
# Put at the end of a message that is to be continued, to show where to cut the prompt.
_CUT_HERE = "\ue000CONTINUE\ue000"
_TEXT_HERE = new_mark()
_TEXT_MARKS = re.compile(rf"{_TEXT_HERE}(\d{{7}})")
_TOOL_CACHE_BYTES = 8 << 20


def render_once(profile: Profile, chat: Chat) -> str:
    traits, guard = profile.traits, RequestGuard(profile.guard)
    messages = [_guarded(profile, one, guard) for one in history.to_messages(chat.messages, traits, profile.format)]
    tools = _tools(profile, chat, chat.offered_tools, guard)
    for message in messages:
        if "tools" in message:
            message["tools"] = _tools(profile, chat, message["tools"], guard)
    documents, answer_schema = guard([chat.documents, chat.answer_schema])

    instructions = tool_instructions(profile, tools)
    if answer_schema is not None:
        instructions.append(describe_answer(answer_schema))
    if chat.continue_final_message:
        _mark_cut(messages[-1], traits)
    messages = history.repair(messages, instructions, traits, profile.format)
    dropped_texts = [] if traits.text_beside_calls else _mark_texts_beside_calls(messages)

    variables = variables_of(profile, chat)
    variables["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message
    if documents:
        variables["documents"] = documents
    listed = tools if tools and not profile.describes_tools else [] if traits.needs_tool_list else None
    try:
        text = profile.template.render([*map(traits.shape.given, messages)], listed, variables)
    except Refusal as refusal:
        raise RequestError(f"The chat template refused the request: {refusal}", code="template_error") from refusal
    if dropped_texts:
        text = _with_texts_before_calls(text, dropped_texts, profile.format)
    if chat.continue_final_message:
        text, found, _ = text.rpartition(_CUT_HERE)
        if not found:
            raise RequestError("The chat template leaves the last message out", param="continue_final_message")
    return profile.result_guard.sealed(profile.guard.sealed(text))


def variables_of(profile: Profile, chat: Chat) -> Json:
    return chat.default_variables | (profile.efforts[chat.effort] if chat.effort else {}) | chat.template_variables


def sample(profile: Profile, chat: Chat, messages: list[Message], tools: Sequence[Tool] = ()) -> Chat:
    """A conversation of the proxy's own, with the template variables of `chat`. It is guarded like any other."""
    return Chat(messages=messages, tools=[*tools], default_variables=variables_of(profile, chat))


def cached_probe(probe: Callable[Concatenate[Profile, Chat, P], T]) -> Callable[Concatenate[Profile, Chat, P], T]:
    """Caches what a probe has shown of a template, under a request's template variables."""
    return cached(LRUCache(256), _cache_key, threading.Lock())(probe)


def hidden_schema_kinds(profile: Profile, chat: Chat) -> list[str]:
    """The kinds of schema that the template alone would not show whole."""
    return [] if profile.describes_tools else schemas.hidden_samples(partial(_render_tools, profile, chat))


def _cache_key(profile: Profile, chat: Chat, *others: object) -> Hashable:
    return profile, hashlib.blake2b(msgspec.json.encode([variables_of(profile, chat), others])).digest()


def _guarded(profile: Profile, message: Json, guard: RequestGuard) -> Json:
    """The role and the keys are the proxy's own, and stay unmarked because a template may make a token of them."""
    apart = ("role", "content", "tool_calls", "tools")
    guarded = {key: value if key in apart else guard(value) for key, value in message.items()}
    content_guard = profile.result_guard if message["role"] == "tool" else profile.guard
    guarded["content"] = guard.marked_by(content_guard, message["content"])
    for call in guarded.get("tool_calls", ()):
        call["id"], call["function"] = guard(call["id"]), {key: guard(one) for key, one in call["function"].items()}
    return guarded


def _tools(profile: Profile, chat: Chat, tools: list[Tool], guard: RequestGuard) -> list[Json]:
    if not tools or profile.describes_tools or _prints_json(profile, chat):
        return [_guarded_tool(tool, guard) for tool in tools]
    return [_guarded_tool(_replacement(profile, chat, tool) or tool, guard) for tool in tools]


def _guarded_tool(tool: Tool, guard: RequestGuard) -> Json:
    function = {"name": guard(tool.name), "description": guard(tool.description), "parameters": guard(tool.parameters)}
    return {"type": "function", "function": function}


@cached_probe
def _prints_json(profile: Profile, chat: Chat) -> bool:
    return schemas.prints_json(partial(_render_tools, profile, chat))


def _size_in_memory(tool: Tool | None) -> int:
    return 400 + (tool.size_in_memory if tool else 0)


@cached(caches.text_cache(_TOOL_CACHE_BYTES, _size_in_memory), _cache_key, caches.lock)
def _replacement(profile: Profile, chat: Chat, tool: Tool) -> Tool | None:
    """None if the template shows the tool whole as it is. Cached, since each request brings the same tools."""
    shown = shown_whole(tool, partial(_render_tools, profile, chat))
    return None if shown is tool else shown


def _render_tools(profile: Profile, chat: Chat, tools: list[Tool]) -> str | None:
    guard, question = RequestGuard(profile.guard), profile.traits.shape.given(probes.say("user", probes.QUESTION))
    variables = variables_of(profile, chat) | {"add_generation_prompt": True}
    try:
        prompt = profile.template.render([question], [_guarded_tool(tool, guard) for tool in tools], variables)
    except Refusal:
        return None
    return profile.guard.sealed(prompt)


def _mark_cut(message: Json, traits: Traits) -> None:
    field = traits.reasoning_field
    message[field if field in message and not message["content"] else "content"] += _CUT_HERE


def _mark_texts_beside_calls(messages: list[Json]) -> list[str]:
    """Takes out the texts that the template would drop, and puts each one's number before its first call's name.

    Repair leaves such a text in place only where roles must alternate, so that it cannot be a message of its own.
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
    """Puts each text where the model wrote it, before the marker that opens its turn's calls."""
    opener = re.match(r"[^\s{]*", write_calls(format, [probes.CALL]).partition(probes.TOOL)[0].lstrip())
    first, *rest = _TEXT_MARKS.split(prompt)
    pieces = [first]
    for number, after in zip(rest[::2], rest[1::2], strict=True):
        head, found, tail = pieces[-1].rpartition(opener[0] if opener and opener[0] else "{")
        pieces[-1] = head + texts[int(number)] + found + tail if found else pieces[-1]
        pieces.append(after)
    return "".join(pieces)
