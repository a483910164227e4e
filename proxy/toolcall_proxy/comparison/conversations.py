"""The built-in conversations, the judges of an answer, and the player that holds them with both sides."""

import itertools
import json
import re
import secrets
from asyncio import sleep
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolcall_proxy.comparison.routes import Reply, Route, Routes
from toolcall_proxy.core.answers import CompleteCall
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.events import Usage
from toolcall_proxy.formats.definition import Format, lead
from toolcall_proxy.generation.warming import Outcome

Call = tuple[str, Any]  # A tool's name, and the decoded arguments.

SYSTEM = "Use the tools when the user's request needs them. Think briefly, and answer briefly."
_SHORTEST_MARKER = 4  # A shorter marker, such as a bracket, also occurs in prose.
_STRING = {"type": "string"}
LOOP = "tool loop"
_SAMPLING = {"temperature": 0, "max_tokens": 1024}  # The setting `sampling` overrides these.

# This receives what is being asked, and the number of chunks that have arrived for it.
Progress = Callable[[str, int], None]


def tool(name: str, description: str, /, **properties: Json) -> Json:
    """Describe a tool whose parameters are all required."""
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class Question(NamedTuple):
    """A request that has one right answer."""

    name: str
    text: str
    tool: Json
    wanted: list[Call]


_AWKWARD = 'if a < b: print("Zoë", r"C:\\dir")'
QUESTIONS = (
    Question(
        "awkward strings",
        f"Save a note with exactly this text, without the backticks: `{_AWKWARD}`",
        tool("save_note", "Save a note.", text=_STRING),
        [("save_note", {"text": _AWKWARD})],
    ),
    Question(
        "types",
        "Send a parcel to the postcode 10115. It weighs 2.5 kg, is not fragile, and holds the items 7 and 12.",
        tool(
            "send_parcel",
            "Send a parcel.",
            postcode=_STRING,
            kg={"type": "number"},
            fragile={"type": "boolean"},
            items={"type": "array", "items": {"type": "integer"}},
        ),
        [("send_parcel", {"postcode": "10115", "kg": 2.5, "fragile": False, "items": [7, 12]})],
    ),
    Question(
        "parallel calls",
        "Get the weather in Oslo and in Lima. Make both calls at once.",
        tool("get_weather", "Get the current weather in one city.", city=_STRING),
        [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})],
    ),
)


def _log(first_hour: int, ending: str) -> str:
    lines = (
        f"At {hour} o'clock the night crew walked through the station, and found that all of the pumps were running."
        for hour in range(first_hour, first_hour + 12)
    )
    return "\n".join([*lines, ending])


# The tool loop. Its results are far shorter than a coding agent's, so that a slow engine reads them in a minute.
LOOP_QUESTION = "Read monday.log. If it names another file, read that too. Then tell me which pump failed."
LOOP_FILES = {
    "monday.log": _log(1, "The log goes on in tuesday.log. Read that file next."),
    "tuesday.log": _log(2, "Then the east pump failed. This is the end of the log."),
}
LOOP_ANSWER = "The east pump failed."
SECOND_QUESTION = "Thank you. Who walked through the station?"
_REQUESTS = 2 * (len(LOOP_FILES) + 2 + 2 * len(QUESTIONS))


def loop_opening(mark: str) -> tuple[list[Json], list[Json]]:
    """Return the loop's first messages and its tools. `mark` keeps the engine from using another loop's cache.

    Some templates begin with the tools and some with the system message, so both hold the mark.
    """
    messages = [{"role": "system", "content": f"Session {mark}. {SYSTEM}"}, {"role": "user", "content": LOOP_QUESTION}]
    return messages, [tool("read_file", f"Return the text of any file. Version {mark}.", path=_STRING)]


def same_calls(calls: list[Call], others: list[Call]) -> bool:
    """Whether both lists hold the same calls, in any order."""
    left, right = ([(name, _typed(arguments)) for name, arguments in side] for side in (calls, others))
    return len(left) == len(right) and all(left.count(call) == right.count(call) for call in left)


def _typed(value: Any) -> Any:
    """Python takes False for 0, which JSON does not."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    return [*map(_typed, value)] if isinstance(value, list) else (isinstance(value, bool), value)


def has_markup(text: str, format: Format, tools: list[Json]) -> bool:
    """Whether the text holds one of the format's markers, or a call to one of the tools in JSON or Python."""
    names = "|".join(re.escape(offered["function"]["name"]) for offered in tools)
    if re.search(rf'"name"\s*:\s*"({names})"|\b({names})\(\w+=', text):
        return True
    return any(len(start) >= _SHORTEST_MARKER and start in text for start in map(lead, format.markers()))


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
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question.text}]
        self._progress(f"{side.name}: {question.name}, reading the prompt", 0)
        await side.route.ask({"messages": messages, "tools": [question.tool], "max_tokens": 1})
        for step, stream in (("streamed", True), ("not streamed", False)):
            await self._ask(side, question.name, step, messages, [question.tool], question.wanted, stream=stream)

    async def _play_loop(self, side: Side) -> None:
        """A wrong answer is replaced by the right one, so that both sides go through the same steps and results."""
        messages, tools = loop_opening(str(100_000 + secrets.randbelow(900_000)))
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
            reply = Reply(LOOP_ANSWER, reply.reasoning)
        messages += [reply.message, {"role": "user", "content": SECOND_QUESTION}]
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
