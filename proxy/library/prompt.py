"""A rendered request."""

from dataclasses import dataclass

from proxy.core.chat import Chat
from proxy.core.plan import Plan
from proxy.library.parser import Parser
from proxy.templates.profile import Profile


@dataclass(frozen=True)
class Prompt:
    """What an engine needs to answer a request, and the parser for its answer."""

    chat: Chat
    profile: Profile
    plan: Plan

    def parser(self) -> Parser:
        """A new parser, for one answer."""
        return Parser(self.profile, {tool.name: tool.parameters for tool in self.chat.offered_tools}, self.plan)
