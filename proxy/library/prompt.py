"""A rendered request."""

from dataclasses import dataclass

from proxy.core.chat import Chat
from proxy.core.plan import Plan
from proxy.library.parser import Parser
from proxy.templates.profile import Profile


@dataclass(frozen=True, repr=False)
class Prompt:
    """What an engine needs to answer a request, and the parser for its answer. Get one from `Model.render`."""

    # These three are the server's, and no part of the public interface.
    chat: Chat
    profile: Profile
    plan: Plan

    @property
    def text(self) -> str:
        """The whole prompt. It holds the BOS token if the model wants one, so the engine must add none."""
        return self.plan.prompt

    @property
    def stop(self) -> list[str]:
        """The strings that end the turn, besides the tokenizer's EOS token."""
        return [*self.plan.stops]

    @property
    def keep_tokens(self) -> list[str]:
        """The markers that must stay in the engine's output, even if they are special tokens."""
        return [*self.plan.preserved]

    @property
    def grammar(self) -> str | None:
        """A GBNF grammar for the answer, if one was asked for and the request makes a demand that needs it."""
        return self.plan.constraint.grammar or None

    def parser(self) -> Parser:
        """A new parser, for one answer."""
        return Parser(self.profile, {tool.name: tool.parameters for tool in self.chat.offered_tools}, self.plan)
