"""A model that is ready to generate, and where a request gets one."""

from dataclasses import dataclass, field, replace
from typing import Protocol

from msgspec import structs

from proxy.backends.base import Backend
from proxy.backends.fields import engine_options
from proxy.core.chat import Chat
from proxy.core.pacing import Compute
from proxy.core.wire import Json
from proxy.library.model import Model
from proxy.library.prompt import Prompt
from proxy.templates.profile import Profile


@dataclass(frozen=True)
class ReadyModel:
    """A model together with its backend. A request keeps the one that it began with."""

    backend: Backend
    model: Model
    obstacle: str = ""  # why images cannot reach the model, although it reads them
    sampling: Json = field(default_factory=dict)  # the model's defaults

    @property
    def profile(self) -> Profile:
        return self.model.profile

    @property
    def sees(self) -> bool:
        return self.model.vision is not None

    def adapt(self, chat: Chat) -> None:
        """Add the sampling defaults that the backend would not apply by itself, and the fields that only it knows."""
        images = self.sees and any(one.kind == "image" for message in chat.messages for one in message.attachments)
        ignored = {} if self.backend.applies_defaults(images=images) else self.sampling
        chat.sampling = ignored | self.backend.facts.sampling | chat.sampling
        if chat.other_fields:
            chat.sampling |= engine_options(self.backend, chat.other_fields)

    def render(self, chat: Chat) -> Prompt:
        prompt = self.model.render_chat(chat, self.backend.support)
        self.backend.check(prompt.plan)
        return replace(prompt, plan=structs.replace(prompt.plan, adapter=chat.adapter)) if chat.adapter else prompt

    def warnings(self) -> list[str]:
        found = self.model.warnings
        drops = (
            self.backend.facts.drops_special_tokens and self.backend.extra_body.get("skip_special_tokens") is not False
        )
        if drops and (self.profile.thinks or not self.profile.describes_tools):
            found.append(
                f"this {self.backend.name} backend cannot be asked to keep special tokens, "
                f"so calls and reasoning are lost if the markers of {self.profile.format.name} are such tokens"
            )
        return found


class Served(Protocol):
    async def ready(self) -> ReadyModel:
        """Raises Outage while the model is not ready."""

    async def choose_adapter(self, chat: Chat) -> None:
        """Set `chat.adapter` to the LoRA adapter that is to answer, or to None."""

    def compute(self, loaded: ReadyModel, *, large: bool) -> Compute:
        """Where to render a prompt. `large` says that the request is too large to render on the event loop."""
