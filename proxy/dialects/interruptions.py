"""Keeping an agent at work that would end its task at an overflow or a cut answer.

Codex and opencode do, but both ask again after an answer that is "interrupted", and compact first if its usage fills
their context. The proxy keeps no count, so the history alone must keep that from going on for ever.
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
    """With nothing of the assistant's in the history, there is nothing left to compact."""
    compactable = any(message.role == "assistant" for message in chat.messages)
    return _at_work(chat) and error.code == OVERFLOW and compactable


def should_go_on(chat: Chat, finish: Finish) -> bool:
    """If so, the writer adds CUT_NOTE to the answer, and it comes back as a system message."""
    if not _at_work(chat) or finish.reason != "length" or not finish.usage.completion:
        return False
    since_progress = itertools.takewhile(lambda one: one.role in ("assistant", "system"), reversed(chat.messages))
    return sum(message.content == CUT_NOTE for message in since_progress) < MAX_CUTS


def _at_work(chat: Chat) -> bool:
    """A request for a summary has no tools. It needs the plain error, on which Codex drops its oldest items."""
    return chat.agent_mode and bool(chat.tools)
