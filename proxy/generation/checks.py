"""What a request demands of the model's output, whatever the backend enforced. A check gives a verdict."""

import logging

from proxy.constraints.validation import Uncheckable, fault_in
from proxy.core.answers import CompleteCall
from proxy.core.chat import Chat
from proxy.core.schemas import Schema
from proxy.generation.drafts import Fault
from proxy.generation.stats import RequestStats

log = logging.getLogger(__name__)

MALFORMED = Fault("malformed_call", "The tool call was incomplete, or not in the right syntax", "malformed_tool_call")
_NO_CALL = Fault("no_call", "tool_choice demands a call, but no complete one was made", "tool_choice_not_honored")
_EMPTY = Fault("empty_answer", "The turn ended with neither an answer nor a tool call")


class Checks:
    def __init__(self, chat: Chat, stats: RequestStats) -> None:
        self._chat, self._stats = chat, stats
        self._tools = {tool.name: tool for tool in chat.callable_tools}
        self.verified, self.forced = chat.delivery == "verified", chat.choice.mode == "required"

    @staticmethod
    def needed(chat: Chat) -> bool:
        demands = chat.choice.mode == "required" or chat.choice.names is not None or chat.answer_schema is not None
        return demands or chat.delivery == "verified" or any(tool.strict for tool in chat.offered_tools)

    def name(self, name: str) -> Fault | None:
        if name in self._tools:
            return None
        if self.forced or self._chat.choice.names is not None:
            message = f"{name!r} was called, which tool_choice does not allow"
            return Fault("no_call" if self.forced else "unknown_tool", message, "tool_choice_not_honored")
        return Fault("unknown_tool", f"There is no tool named {name!r}") if self.verified else None

    async def call(self, call: CompleteCall, *, doubtful: bool) -> Fault | None:
        tool = self._tools.get(call.name)
        if not tool:
            return self.name(call.name)
        if (self.verified or tool.strict) and (misfit := await self._misfit(call.arguments, tool.parameters)):
            code = "invalid_tool_arguments" if tool.strict and self.forced else ""
            return Fault("invalid_arguments", f"The arguments for {tool.name!r} break the schema: {misfit}", code)
        if self.verified and doubtful:
            return Fault(
                "doubtful_value", f"In the call to {tool.name!r}, a value's markers may be missing or misplaced"
            )
        return None

    async def answer(self, text: str) -> Fault | None:
        """For a turn that ended by itself, with no call."""
        if self.forced:
            return _NO_CALL
        if (schema := self._chat.answer_schema) is not None and (misfit := await self._misfit(text, schema)):
            return Fault("invalid_answer", f"The answer breaks response_format: {misfit}", "invalid_structured_output")
        return _EMPTY if self.verified and not text.strip() and not self._chat.continue_final_message else None

    async def _misfit(self, text: str, schema: Schema) -> str:
        try:
            fault = await fault_in(text, schema)
        except Uncheckable as error:
            log.warning("request %s: the schema could not be checked (%s)", self._stats.request_id, error)
            self._stats.repairs["unchecked_arguments"] += 1
            return ""
        if not fault:
            return ""
        log.warning(
            "request %s: the model's output breaks its schema at the keyword %r", self._stats.request_id, fault[0]
        )
        self._stats.repairs["invalid_arguments"] += 1
        return fault[1]
