"""Decides when to report a context overflow or a cut answer as "interrupted".

Codex and opencode end their task at either. But both ask again after an interrupted answer, and compact their history
first if its usage fills their context. The proxy keeps no count, so the history alone must stop an endless loop.
"""

import itertools

from proxy.core.chat import Chat
from proxy.core.errors import OVERFLOW, RequestError
from proxy.core.events import Finish

INTERRUPTED = "interrupted"
CUT_NOTE = (
    "Your last answer was cut by the length limit, and a call that it left open was not run. Go on in smaller steps."
)
MAX_CUTS = 2  # in a row


def should_compact(chat: Chat, error: RequestError) -> bool:
    """Whether the error is an overflow that compacting can help. That needs an assistant message in the history."""
    compactable = any(message.role == "assistant" for message in chat.messages)
    return _is_agent_step(chat) and error.code == OVERFLOW and compactable


def should_continue(chat: Chat, finish: Finish) -> bool:
    """Whether to go on after a cut. The writer then adds CUT_NOTE, which comes back as a system message."""
    if not _is_agent_step(chat) or finish.reason != "length" or not finish.usage.completion:
        return False
    since_progress = itertools.takewhile(lambda one: one.role in ("assistant", "system"), reversed(chat.messages))
    return sum(message.content == CUT_NOTE for message in since_progress) < MAX_CUTS


def _is_agent_step(chat: Chat) -> bool:
    """False for a request for a summary, which has no tools. It needs the plain error, so that Codex trims it."""
    return chat.agent_mode and bool(chat.tools)
