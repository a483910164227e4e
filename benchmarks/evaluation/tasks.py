"""Tasks of several steps, through a plain agent loop."""

import sys
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable

from benchmarks.evaluation.world import Json, Task, World, read_tasks
from benchmarks.tables import table
from toolcall_proxy.comparison.conversations import has_markup
from toolcall_proxy.comparison.routes import Reply, Route
from toolcall_proxy.formats.definition import Format

TEMPERATURE = 0.8
MAX_STEPS = 5


async def run(routes: dict[str, Route], format: Format, options) -> None:
    tasks, totals = read_tasks()[: options.tasks], {name: Counter() for name in routes}
    for seed in range(options.seed, options.seed + options.rounds):
        for task in tasks:
            for name, route in routes.items():
                totals[name].update(counts := await attempt(task, route.ask, format, seed, options.max_tokens))
                print(f"{task.id}, seed {seed}, {name}: {dict(counts)}", file=sys.stderr)
    table(
        f"{len(tasks)} tasks with {options.rounds} seeds each, at temperature {TEMPERATURE}",
        ["Route", "Solved", "Invalid calls", "Valid but wrong calls", "Errors", "Tokens for each task solved"],
        (
            [
                name,
                *(one[key] for key in ("solved", "invalid", "wrong", "errors")),
                one["tokens"] // max(1, one["solved"]),
            ]
            for name, one in totals.items()
        ),
    )


async def attempt(
    task: Task, ask: Callable[[Json], Awaitable[Reply]], format: Format, seed: int, max_tokens: int
) -> Counter[str]:
    """Run the agent loop once, and count its calls by verdict. Markup in the answer counts as an invalid call."""
    world, messages, counts, answer = World(task), task.messages, Counter[str](), ""
    for step in range(MAX_STEPS):
        sampling = {"temperature": TEMPERATURE, "seed": seed_for(seed, task.id, step), "max_tokens": max_tokens}
        reply = await ask({"messages": messages, "tools": task.tools} | sampling)
        counts["tokens"] += reply.usage.completion if reply.usage else 0
        if reply.error:
            print(reply.error[:300], file=sys.stderr)
            counts["errors"] += 1
            break
        if not reply.calls:
            answer = reply.content
            counts["invalid"] += has_markup(answer, format, task.tools)
            break
        messages = [*messages, reply.message]
        for call in reply.calls.values():
            verdict, result = world.run(call.name, call.arguments)
            counts[verdict] += 1
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    counts["solved"] = int(world.is_solved(answer))
    return counts


def seed_for(*parts: object) -> int:
    """Each request has its own seed, or all would draw their unlikely tokens at the same places."""
    return zlib.crc32(" ".join(map(str, parts)).encode()) >> 1
