"""Single questions of the Berkeley Function Calling Leaderboard."""

import sys
from collections import Counter

from benchmarks.evaluation import leaderboard
from benchmarks.tables import table
from toolcall_proxy.comparison.routes import Route

COLUMNS = ("Valid", "Right", "Errors", "Tokens written")


async def run(routes: dict[str, Route], options) -> None:
    questions = leaderboard.sample(options.sample, options.seed)
    totals = {(temperature, name): Counter() for temperature in options.temperature for name in routes}
    for number, question in enumerate(questions):
        for (temperature, name), total in totals.items():  # The routes alternate, so the engine has the prompt cached.
            sampling = {"temperature": temperature, "seed": options.seed + number, "max_tokens": options.max_tokens}
            total.update(outcome := await _ask(routes[name], question, sampling))
            print(f"{number + 1}/{len(questions)} {question.id} at {temperature:g}, {name}: {outcome}", file=sys.stderr)
    table(
        f"{len(questions)} questions of the Berkeley Function Calling Leaderboard, seed {options.seed}",
        ["Temperature", "Route", *COLUMNS],
        ([f"{heat:g}", name, *(total[column] for column in COLUMNS)] for (heat, name), total in totals.items()),
    )


async def _ask(route: Route, question: leaderboard.Question, sampling: dict) -> dict[str, int]:
    tools = [{"type": "function", "function": function} for function in question.functions]
    reply = await route.ask({"messages": question.messages, "tools": tools} | sampling)
    if reply.error:
        print(f"{question.id}: {reply.error[:300]}", file=sys.stderr)
        return {"Errors": 1}
    return {
        "Valid": int(question.is_valid(reply.decoded_calls)),
        "Right": int(question.is_right(reply.decoded_calls)),
        "Tokens written": reply.usage.completion if reply.usage else 0,
    }
