"""A tool loop's next prompt, made from its last one by rendering only what is new.

A short window of the history is rendered without the new turns and with them. If the first ends as the last prompt did,
and the new turns changed nothing before that end, then the second's end takes its place. Else all is rendered.
A new message of the user's always has all rendered, since templates then write the earlier turns otherwise.
"""

import datetime
import itertools
import sys
import threading
from typing import NamedTuple

import msgspec
from cachetools import TTLCache
from msgspec.structs import replace

from proxy.core.chat import Call, Chat, Message, ToolChoice
from proxy.core.errors import RequestError
from proxy.prompting.rendering import PROBE_TOOL, cached_probe, sample, variables_of
from proxy.prompting.replay import replayed
from proxy.templates import probes
from proxy.templates.guard import MAX_CHARACTERS, new_mark
from proxy.templates.profile import Profile

MIN_MESSAGES = 12  # a shorter history costs less than two windows
_KEPT_BYTES = 64 << 20
_KEPT_SECONDS = 1800
_MESSAGE_BYTES = 400
_SEAM = new_mark()


class _Last(NamedTuple):
    setting: bytes  # all else that the prompt depends on
    messages: list[Message]
    text: str
    size: int


_kept: TTLCache[object, _Last] = TTLCache(_KEPT_BYTES, _KEPT_SECONDS, getsizeof=lambda last: last.size)
_lock = threading.Lock()


def grown(profile: Profile, chat: Chat) -> str:
    messages = chat.messages
    open_ended = chat.add_generation_prompt and not chat.continue_final_message
    if len(messages) < MIN_MESSAGES or messages[-1].role != "tool" or not open_ended or profile.template.remote:
        return replayed(profile, chat)
    key = profile, hash(tuple((one.content, one.call_id) for one in messages[:MIN_MESSAGES]))
    others = chat.tools, chat.choice.mode == "none", chat.documents, chat.answer_schema, variables_of(profile, chat)
    setting = msgspec.json.encode([*others, datetime.date.today()])
    with _lock:
        last = _kept.get(key)
    text = None
    if (
        last
        and last.setting == setting
        and last.messages == messages[: len(last.messages)]
        and _is_local(profile, chat)
    ):
        text = _extended(profile, chat, len(last.messages), last.text)
    if text is None or len(text) > MAX_CHARACTERS:
        text = replayed(profile, chat)
    # The messages hold the text once more, and reasoning that the template may have left out.
    size = len(setting) + 2 * sys.getsizeof(text) + sum([_MESSAGE_BYTES + len(one.reasoning) for one in messages])
    if size < _KEPT_BYTES / 4:
        with _lock:
            _kept[key] = _Last(setting, messages, text, size)
    return text


def _extended(profile: Profile, chat: Chat, known: int, text: str) -> str | None:
    """`text` is the prompt of the first `known` messages."""
    old, new = chat.messages[:known], chat.messages[known:]
    if not new:
        return text
    backwards = range(known - 1, -1, -1)
    asked = next((at for at in backwards if old[at].role == "user"), None)
    turns = [*itertools.islice((at for at in backwards if old[at].role == "assistant"), 2)]
    if asked is None or len(turns) < 2 or new[0].role != "assistant" or old[turns[0] - 1].role != "tool":
        return None
    if not all(one.role == "tool" or one.calls for one in old[turns[1] :] + new):
        return None
    earlier = old[turns[1] : turns[0]]
    earlier[1:] = (replace(result, content=_SEAM) for result in earlier[1:])
    window = [*itertools.takewhile(lambda one: one.role == "system", old), old[asked], *earlier, *old[turns[0] :]]
    called = {call.name for one in window + new for call in one.calls}
    tools = [tool for at, tool in enumerate(chat.tools) if tool.name in called or not at]
    choice = ToolChoice("auto" if chat.offered_tools else "none")
    try:
        (head, seam, before), (new_head, _, after) = (
            replayed(profile, replace(chat, messages=messages, tools=tools, choice=choice)).rpartition(_SEAM)
            for messages in (window, window + new)
        )
    except RequestError:
        return None
    if not (seam and head == new_head and text.endswith(before)):
        return None
    # Nearly always the last prompt stays whole, which spares one of two copies.
    return text + after[len(before) :] if after.startswith(before) else text.removesuffix(before) + after


@cached_probe
def _is_local(profile: Profile, chat: Chat) -> bool:
    """Whether new turns leave alone those that lie further back than the window."""
    messages = [Message("user", probes.QUESTION)]
    for number in range(MIN_MESSAGES + 1):
        call = Call(f"probe{number:04}", probes.TOOL, f'{{"first": "{number}"}}')
        messages += (
            Message("assistant", probes.ANSWER, probes.THOUGHT, [call]),
            Message("tool", probes.RESULT, call_id=call.id),
        )
    shorter, longer = (sample(profile, chat, some, [PROBE_TOOL]) for some in (messages[:-2], messages))
    try:
        return _extended(profile, longer, len(shorter.messages), replayed(profile, shorter)) == replayed(
            profile, longer
        )
    except RequestError:
        return False
