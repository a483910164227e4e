"""Tasks of several steps, through a plain agent loop."""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial

import openai

from benchmarks.evaluation.routes import Route, seed_for
from benchmarks.evaluation.world import Json, Task, World, read_tasks
from benchmarks.tables import table

TEMPERATURE = 0.8
MAX_STEPS = 5

Ask = Callable[..., Json | None]  # from a request's fields to the answer's message; None after an error


def run(routes: dict[str, Route], options) -> None:
    tasks, totals = read_tasks()[: options.tasks], {name: Counter() for name in routes}
    for seed in range(options.seed, options.seed + options.rounds):
        for task in tasks:
            for name, route in routes.items():
                before = route.tokens
                counts = attempt(task, partial(_ask, route), seed, options.max_tokens)
                totals[name].update(counts, tokens=route.tokens - before)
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


def attempt(task: Task, ask: Ask, seed: int, max_tokens: int) -> Counter[str]:
    world, messages, counts, answer = World(task), task.messages, Counter[str](), ""
    for step in range(MAX_STEPS):
        sampling = {"temperature": TEMPERATURE, "seed": seed_for(seed, task.id, step), "max_tokens": max_tokens}
        if not (message := ask(messages=messages, tools=task.tools, **sampling)):
            counts["errors"] += 1
            break
        if not message.get("tool_calls"):
            answer = message.get("content") or ""
            counts["invalid"] += any(f'"{tool["function"]["name"]}"' in answer for tool in task.tools)  # markup as text
            break
        messages = [*messages, message]
        for call in message["tool_calls"]:
            verdict, result = world.run(call["function"]["name"], call["function"]["arguments"])
            counts[verdict] += 1
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    counts["solved"] = int(world.is_solved(answer))
    return counts


def _ask(route: Route, **request) -> Json | None:
    try:
        return route.ask(**request).model_dump(include={"role", "content", "tool_calls"}, exclude_none=True)
    except openai.APIStatusError as error:
        print(error.message[:300], file=sys.stderr)
        return None
