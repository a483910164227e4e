"""Plays the built-in conversations on both sides, and keeps every exchange."""

import itertools
import json
import secrets
from asyncio import sleep
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from toolcall_proxy.comparison import conversations
from toolcall_proxy.comparison.conversations import LOOP_FILES, QUESTIONS, Call, Question, same_calls
from toolcall_proxy.comparison.routes import Reply, Route, Routes
from toolcall_proxy.core.answers import CompleteCall
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.events import Usage
from toolcall_proxy.generation.warming import Outcome

LOOP = "tool loop"
_SAMPLING = {"temperature": 0, "max_tokens": 1024}  # The setting `sampling` overrides these.
_REQUESTS = 2 * (len(LOOP_FILES) + 2 + 2 * len(QUESTIONS))

# This receives what is being asked, and the number of chunks that have arrived for it.
Progress = Callable[[str, int], None]


class Exchange(NamedTuple):
    conversation: str
    step: str
    tools: list[Json]
    wanted: list[Call]  # It is empty if the answer is to be text.
    reply: Reply

    @property
    def is_right(self) -> bool:
        return same_calls(self.reply.decoded_calls, self.wanted)


@dataclass
class Side:
    """The engine's chat route or the proxy, with all that it has answered."""

    name: str
    route: Route
    exchanges: list[Exchange] = field(default_factory=list)
    warmings: list[tuple[Outcome, Usage]] = field(default_factory=list)  # Those in the pause of its tool loop.

    def replies(self, conversation: str) -> list[Reply]:
        return [exchange.reply for exchange in self.exchanges if exchange.conversation == conversation]


class Player:
    """Sends one request at a time, so that the sides never compete for the engine."""

    def __init__(self, routes: Routes, pause: float, progress: Progress) -> None:
        self._routes, self._pause, self._progress = routes, pause, progress
        self._numbers = itertools.count(1)

    async def play(self) -> tuple[Side, Side]:
        """Return the engine's side and the proxy's."""
        sides = Side("engine", self._routes.engine), Side("proxy", self._routes.proxy)
        # Only the loops are timed. The engine's comes first, so no cache warming of the proxy can run beside it.
        for side in sides:
            await self._play_loop(side)
        for question, side in itertools.product(QUESTIONS, sides):
            await self._play_question(side, question)
        return sides

    async def _play_question(self, side: Side, question: Question) -> None:
        """Both sides send the very same request, since any difference could change what a small model writes.

        Even at temperature 0, an engine's rounding depends on how much of the prompt it has cached. So the prompt is
        read once beforehand, or the side that asked first would seem to answer differently when it streams.
        """
        messages = [{"role": "system", "content": conversations.SYSTEM}, {"role": "user", "content": question.text}]
        self._progress(f"{side.name}: {question.name}, reading the prompt", 0)
        await side.route.ask({"messages": messages, "tools": [question.tool], "max_tokens": 1})
        for step, stream in (("streamed", True), ("not streamed", False)):
            await self._ask(side, question.name, step, messages, [question.tool], question.wanted, stream=stream)

    async def _play_loop(self, side: Side) -> None:
        """A wrong answer is replaced by the right one, so that both sides go through the same steps and results."""
        messages, tools = conversations.loop_opening(str(100_000 + secrets.randbelow(900_000)))
        for number, (path, text) in enumerate(LOOP_FILES.items(), 1):
            exchange = await self._ask(side, LOOP, f"call {number}", messages, tools, [("read_file", {"path": path})])
            reply = exchange.reply
            if not exchange.is_right:
                call = CompleteCall("read_file", json.dumps({"path": path}), f"call{number:05}")
                reply = Reply(reasoning=reply.reasoning, calls={0: call})
            (call,) = reply.calls.values()
            messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": text}]
        reply = (await self._ask(side, LOOP, "answer", messages, tools, [])).reply
        if reply.calls or reply.error or not reply.content:
            reply = Reply(conversations.LOOP_ANSWER, reply.reasoning)
        messages += [reply.message, {"role": "user", "content": conversations.SECOND_QUESTION}]
        self._routes.warmings.clear()
        self._progress(f"{side.name}: pausing for {self._pause:g} s, as a user would", 0)
        await sleep(self._pause)
        await self._ask(side, LOOP, "second question", messages, tools, [])
        side.warmings = [*self._routes.warmings]

    async def _ask(
        self,
        side: Side,
        conversation: str,
        step: str,
        messages: list[Json],
        tools: list[Json],
        wanted: list[Call],
        *,
        stream: bool = True,
    ) -> Exchange:
        label, chunks = f"{next(self._numbers)}/{_REQUESTS} {side.name}: {conversation}, {step}", itertools.count(1)
        self._progress(label, 0)
        request = _SAMPLING | side.route.fields | {"messages": messages, "tools": tools}
        reply = await side.route.ask(request, stream=stream, on_chunk=lambda: self._progress(label, next(chunks)))
        side.exchanges.append(exchange := Exchange(conversation, step, tools, wanted, reply))
        return exchange
