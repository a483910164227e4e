"""The session id, by which a router sends all turns of a conversation to the engine that has it cached."""

import hashlib
import itertools
from collections.abc import Mapping

from proxy.core.chat import Chat

_HEADERS = ("x-session-id", "session-id", "session_id", "x-session-affinity", "x-claude-code-session-id")


def session_id(owner: str, headers: Mapping[str, str], cache_key: object, chat: Chat) -> str:
    """The id is a hash, to keep the client's text out of headers. It omits system text, which may hold the time."""
    named = next(filter(None, map(headers.get, _HEADERS)), None) or cache_key
    if isinstance(named, str) and named:
        texts = [named]
    else:
        opening = [*itertools.takewhile(lambda message: message.role != "assistant", chat.messages)]
        texts = [one.content for one in opening if one.role != "system"] or [one.content for one in opening]
    return hashlib.blake2b("\0".join([owner, *texts]).encode(), digest_size=16).hexdigest()
