"""Replays malformed calls that a model really wrote as a turn's first generation. The live model writes the retries.

The turn runs in this process, so that a recorded text can take the place of any backend's first stream.
"""

import asyncio
import itertools
import json
import sys
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from benchmarks.evaluation import tasks
from benchmarks.evaluation.routes import seed_for
from benchmarks.evaluation.world import Json, Task, World, read_tasks
from benchmarks.tables import table
from toolcall_proxy import config
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.core.answers import CompleteCall, fold
from toolcall_proxy.core.completion import Delta
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.generation.actions import RequestStats
from toolcall_proxy.generation.loop import Turn
from toolcall_proxy.generation.state import Limits
from toolcall_proxy.models.registry import ServedModels

RECORDED = Path(__file__).with_name("slips.jsonl")  # Written by granite-4.0-350m.
_WANTED, _MAX_ROUNDS = 24, 12
_OUTCOMES = ("right", "wrong", "another tool", "invalid", "no call")


class Recorded:
    """A backend stream that yields one recorded text."""

    def __init__(self, text: str) -> None:
        self._deltas = [Delta(text, finish="stop")]

    async def read(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    async def aclose(self) -> None:
        pass


class InProcess:
    """A served model that is driven without the HTTP server."""

    def __init__(self, flags: Mapping[str, object]) -> None:
        self._settings, self._runner = config.load(flags), asyncio.Runner()
        self._model = self._runner.run(self._served())

    async def _served(self):
        return ServedModels(self._settings).all[0]

    def close(self) -> None:
        self._runner.run(self._model.http.close())
        self._runner.close()

    def answer(self, body: Json, first: str | None = None) -> tuple[list[CompleteCall], Turn]:
        """Return the calls that the client would get, and the turn. `first` replaces the first generation.

        If the turn fails on a malformed call, the list is empty.
        """
        return self._runner.run(self._answer(body, [Recorded(first)] if first else []))

    async def _answer(self, body: Json, recorded: list[Recorded]) -> tuple[list[CompleteCall], Turn]:
        ready, chat = await self._model.resolve(self._model.with_defaults(CHAT.read(body)[0]))
        compute, backend = self._model.compute(ready, large=False), ready.backend
        limits = Limits(backend.support, self._settings.max_call_characters, backend.info.constrained_tokens)
        turn = Turn(await compute(partial(ready.render, chat)), limits, RequestStats("eval"), compute)

        async def open_stream(completion):
            return recorded.pop() if recorded else await backend.open(completion, {})

        async def finish(state):
            return state.output.finish

        try:
            return fold([event async for _, batch in turn.run(open_stream, finish) for event in batch]).calls, turn
        except RequestError as error:
            if error.code != "malformed_tool_call":
                raise
            return [], turn


def run(flags: Mapping[str, object], file: Path, options) -> None:
    model, by_id = InProcess(flags), {task.id: task for task in read_tasks()}
    try:
        if not file.exists():
            _record(model, file, options)
        cases = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()][: options.slips]
        ways = {
            "No interventions": {"interventions": []},
            "`/v1`": {},
            "`/agent/v1`": {"tool_call_delivery": "verified"},
        }
        totals = {name: Counter() for name in ways}
        for case, seed, name in itertools.product(cases, range(options.seed, options.seed + options.rounds), ways):
            sampling = {
                "temperature": tasks.TEMPERATURE,
                "seed": seed_for(seed, case["raw"]),
                "max_tokens": options.max_tokens,
            }
            body = {"messages": case["messages"], "tools": by_id[case["task"]].tools} | sampling | ways[name]
            calls, turn = model.answer(body, case["raw"])
            outcome, tokens = (
                _judge(by_id[case["task"]], case, calls),
                sum(generation.tokens for generation in turn.state.transcript[1:]),
            )
            totals[name].update({outcome: 1, "tokens": tokens})
            print(
                f"{case['task']}, seed {seed}, {name}: {outcome} {[call.arguments for call in calls]}", file=sys.stderr
            )
    finally:
        model.close()
    plays = max(1, len(cases) * options.rounds)
    table(
        f"{len(cases)} recorded malformed calls with {options.rounds} seeds each",
        ["Way", "Right", "Valid but wrong", "Another tool", "Invalid", "No call", "Tokens a case"],
        ([name, *(total[key] for key in _OUTCOMES), total["tokens"] // plays] for name, total in totals.items()),
    )


def _judge(task: Task, case: Json, calls: list[CompleteCall]) -> str:
    world = World(task)
    for call in (call["function"] for message in case["messages"] for call in message.get("tool_calls", ())):
        world.run(call["name"], call["arguments"])
    verdicts = {world.run(call.name, call.arguments)[0] for call in calls}
    if not calls or "invalid" in verdicts:
        return "invalid" if calls else "no call"
    if case["tool"] and all(call.name != case["tool"] for call in calls):
        return "another tool"
    return "wrong" if "wrong" in verdicts else "right"


def _record(model: InProcess, file: Path, options) -> None:
    """Run the tasks with no interventions, and save each distinct turn that has a malformed call."""
    cases: dict[str, Json] = {}

    def ask(task: Task, **body) -> Json | None:
        calls, turn = model.answer(body | {"tool_call_delivery": "verified", "interventions": []})
        text, offered = turn.state.output, [tool["function"]["name"] for tool in task.tools]
        for call in text.calls:
            if call.unreadable:
                case = {"task": task.id, "tool": call.name if call.name in offered else "", "raw": text.raw}
                cases.setdefault(text.raw, case | {"messages": body["messages"]})
                return None
        made = [
            {
                "id": f"call_{len(body['messages'])}_{at}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for at, (name, arguments, _) in enumerate(calls)
        ]
        return {"role": "assistant", "content": text.content} | ({"tool_calls": made} if made else {})

    for seed in range(-1, -1 - _MAX_ROUNDS, -1):  # Negative seeds, which the measurement never uses.
        for task in read_tasks():
            if len(cases) < _WANTED:
                tasks.attempt(task, partial(ask, task), seed, options.max_tokens)
        print(f"{len(cases)} malformed calls are recorded", file=sys.stderr)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(case) + "\n" for case in cases.values()), encoding="utf-8")
