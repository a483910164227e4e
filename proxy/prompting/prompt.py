"""From a Chat to its prompt.

Three steps wrap each other. `incremental` picks the messages that need rendering, `replay` puts the model's own text
back for remembered turns, and `rendering` runs the template.
"""

from typing import NamedTuple

from proxy.core.chat import Chat
from proxy.core.plan import Start
from proxy.parsing.turn import start_of
from proxy.prompting.incremental import render_incrementally
from proxy.templates.guard import JOINER, RequestGuard
from proxy.templates.profile import Profile


class RenderedChat(NamedTuple):
    text: str
    start: Start
    guarded: bool  # the guard may have escaped a control token, which the model may then copy


def render(profile: Profile, chat: Chat) -> RenderedChat:
    text, last = render_incrementally(profile, chat), chat.messages[-1]
    continued = (last.content or last.reasoning) if chat.continue_final_message else ""
    continued = continued and profile.guard.sealed(RequestGuard(profile.guard)(continued))
    return RenderedChat(text, start_of(profile.format, text, continued), JOINER in text)
