"""One try at an answer: its parser, filters and gate. A resumed stream reads on in the same try."""

from proxy.core.chat import Chat
from proxy.core.events import Event
from proxy.core.plan import Start
from proxy.generation import filters
from proxy.generation.checks import Checks
from proxy.generation.gate import Gate
from proxy.parsing.parser import Parser
from proxy.templates.profile import Profile


class Attempt:
    """Of a `quiet` one only the calls are wanted."""

    def __init__(
        self, chat: Chat, profile: Profile, start: Start, checks: Checks | None, *, retry: bool, quiet: bool
    ) -> None:
        self.parser = Parser(profile.format, {tool.name: tool.parameters for tool in chat.offered_tools}, start)
        self.gate = Gate(chat, profile.format, checks, retry=retry, quiet=quiet) if checks else None
        self._guard, self._restores = profile.guard, False
        self._filters: list[filters.Filter] = []
        if chat.stop and not quiet:
            self._filters.append(filters.Stop(chat.stop, keep=chat.include_stop))
        if chat.one_call:
            self._filters.append(filters.OneCall())
        if quiet or not chat.include_reasoning:
            self._filters.append(filters.without_reasoning)
        if chat.offered_tools and not checks and (chat.delivery == "atomic" or not chat.stream):
            self._filters.append(filters.Atomic())
        self.plain = not self._filters and not self.gate  # the parser's events are the client's

    def restore_tokens(self) -> None:
        """For a prompt in which the guard broke a control token, whose spelling the model may copy."""
        if not self._restores:
            self._filters.insert(0, filters.Restore(self._guard.guarded))
        self._restores, self.plain = True, False

    async def filtered(self, events: list[Event]) -> list[Event]:
        for step in self._filters:
            events = step(events)
        return await self.gate(events) if self.gate else events
