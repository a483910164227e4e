"""From a Chat to its prompt.

`incremental` renders only what is new. It does so by `replay`, which puts the model's own text back into a `rendering`.
"""

from typing import NamedTuple

from proxy.core.chat import Chat
from proxy.core.plan import Start
from proxy.parsing.turn import start_of
from proxy.prompting.incremental import grown
from proxy.templates.guard import JOINER, Guarding
from proxy.templates.profile import Profile


class Prompt(NamedTuple):
    text: str
    start: Start
    guarded: bool  # a control token may have been broken, so the output may hold that spelling


def render(profile: Profile, chat: Chat) -> Prompt:
    text, last = grown(profile, chat), chat.messages[-1]
    continued = (last.content or last.reasoning) if chat.continue_final_message else ""
    continued = continued and profile.guard.sealed(Guarding(profile.guard)(continued))
    return Prompt(text, start_of(profile.format, text, continued), JOINER in text)
