"""A model that is ready to generate, and where a request gets one."""

from dataclasses import dataclass, field
from typing import Protocol

from proxy.backends.base import Backend
from proxy.core.chat import Chat
from proxy.core.pacing import Compute
from proxy.core.wire import Json
from proxy.library.prompt import Prompt
from proxy.prompting.planning import make_plan
from proxy.prompting.sight import VisionSupport
from proxy.settings import Thinking
from proxy.templates.profile import Profile


@dataclass(frozen=True)
class ReadyModel:
    """A model that is ready. A request keeps the one it began with."""

    backend: Backend
    profile: Profile
    thinking: Thinking = "auto"
    sight: VisionSupport | None = None
    obstacle: str = ""  # why it gets no images, though it sees or was said to
    sampling: Json = field(default_factory=dict)  # the model's defaults

    @property
    def sees(self) -> bool:
        return self.sight is not None

    def adapt(self, chat: Chat) -> None:
        """Apply the settings that depend on the model."""
        fix_thinking(chat, self.profile, self.thinking)
        images = self.sees and any(one.kind == "image" for message in chat.messages for one in message.attachments)
        ignored = {} if self.backend.applies_defaults(images=images) else self.sampling
        chat.sampling = ignored | self.backend.facts.sampling | chat.sampling

    def render(self, chat: Chat) -> Prompt:
        plan = make_plan(chat, self.profile, self.backend.support, self.sight)
        self.backend.check(plan)
        return Prompt(chat, self.profile, plan)

    def warnings(self) -> list[str]:
        source, found = self.profile.template.source, [self.profile.choice.warning]
        if self.backend.facts.drops_special_tokens and (self.profile.thinks or not self.profile.describes_tools):
            found.append(
                f"this {self.backend.name} backend cannot be asked to keep special tokens, "
                f"so calls and reasoning are lost if the markers of {self.profile.format.name} are such tokens"
            )
        if source.lacks_eos:
            found.append(
                "the template writes eos_token, whose text is unknown; give --chat-template the model's folder"
            )
        return [*filter(None, found)]


def fix_thinking(chat: Chat, profile: Profile, thinking: Thinking) -> None:
    if thinking != "auto":
        chat.effort = "none" if thinking == "off" else "medium" if chat.effort in (None, "none") else chat.effort
        switches = profile.efforts[chat.effort]
        chat.template_variables = {key: value for key, value in chat.template_variables.items() if key not in switches}


class Served(Protocol):
    async def ready(self) -> ReadyModel:
        """Raises Outage while there is none."""

    def compute(self, loaded: ReadyModel, *, large: bool) -> Compute:
        """Where to render for it. `large` says that the request's mere size is too much for the event loop."""
