"""Replays malformed calls that a model really wrote as a turn's first generation. The live model writes the retries.

The turn runs in this process, so that a recorded text can take the place of any backend's first stream.
"""

import itertools
import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.evaluation import tasks
from benchmarks.evaluation.world import Json, Task, World, read_tasks
from benchmarks.tables import table
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.comparison.routes import Reply
from toolcall_proxy.core.answers import CompleteCall, fold
from toolcall_proxy.core.completion import Delta
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.generation.actions import Limits, RequestStats
from toolcall_proxy.generation.loop import Turn
from toolcall_proxy.models.served import ServedModel
from toolcall_proxy.settings import Settings

RECORDED = Path(__file__).with_name("malformed_calls.jsonl")  # Written by granite-4.0-350m.
_WANTED, _MAX_ROUNDS = 24, 12
_OUTCOMES = ("right", "wrong", "another tool", "invalid", "no call")
_WAYS = {"No interventions": {"interventions": []}, "`/v1`": {}, "`/agent/v1`": {"tool_call_delivery": "verified"}}


class Recorded:
    """A backend stream that yields one recorded text."""

    def __init__(self, text: str) -> None:
        self._deltas = [Delta(text, finish="stop")]

    async def read(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    async def aclose(self) -> None:
        pass


async def _answer(model: ServedModel, body: Json, first: str | None = None) -> tuple[list[CompleteCall], Turn]:
    """Return the calls that the client would get, and the turn. `first` replaces the first generation.

    If the turn fails on a malformed call, the list is empty.
    """
    ready, chat = await model.resolve(model.with_defaults(CHAT.read(body)[0]))
    compute, backend = model.compute(ready, large=False), ready.backend
    limits = Limits(backend.support, Settings().max_call_characters, backend.info.constrained_tokens)
    turn = Turn(await compute(partial(ready.render, chat)), limits, RequestStats("eval"), compute)
    recorded = [Recorded(first)] if first else []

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


async def run(model: ServedModel, file: Path, options) -> None:
    if not file.exists():
        await _record(model, file, options)
    cases = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()][: options.malformed_calls]
    by_id, totals = {task.id: task for task in read_tasks()}, {name: Counter() for name in _WAYS}
    for case, seed, name in itertools.product(cases, range(options.seed, options.seed + options.rounds), _WAYS):
        task = by_id[case["task"]]
        body = {"messages": case["messages"], "tools": task.tools, "max_tokens": options.max_tokens}
        body |= {"temperature": tasks.TEMPERATURE, "seed": tasks.seed_for(seed, case["raw"])}
        calls, turn = await _answer(model, body | _WAYS[name], case["raw"])
        outcome, tokens = _judge(task, case, calls), sum(retry.tokens for retry in turn.state.transcript[1:])
        totals[name].update({outcome: 1, "tokens": tokens})
        print(f"{task.id}, seed {seed}, {name}: {outcome} {[call.arguments for call in calls]}", file=sys.stderr)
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


async def _record(model: ServedModel, file: Path, options) -> None:
    """Run the tasks with no interventions, and save each distinct turn that has a malformed call."""
    cases: dict[str, Json] = {}
    format = (await model.ready()).capabilities.format

    async def ask(task: Task, body: Json) -> Reply:
        calls, turn = await _answer(model, body | {"tool_call_delivery": "verified", "interventions": []})
        text, offered = turn.state.output, [tool["function"]["name"] for tool in task.tools]
        for call in text.calls:
            if call.unreadable:
                case = {"task": task.id, "tool": call.name if call.name in offered else "", "raw": text.raw}
                cases.setdefault(text.raw, case | {"messages": body["messages"]})
                return Reply(error="a malformed call")
        return Reply(text.content, calls=dict(enumerate(calls)))

    for seed in range(-1, -1 - _MAX_ROUNDS, -1):  # Negative seeds, which the measurement never uses.
        for task in read_tasks():
            if len(cases) < _WANTED:
                await tasks.attempt(task, partial(ask, task), format, seed, options.max_tokens)
        print(f"{len(cases)} malformed calls are recorded", file=sys.stderr)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(case) + "\n" for case in cases.values()), encoding="utf-8")
