"""Single questions of the Berkeley Function Calling Leaderboard."""

import json
import sys
from collections import Counter

import openai

from benchmarks.evaluation import leaderboard
from benchmarks.evaluation.routes import Route
from benchmarks.tables import table

COLUMNS = ("Valid", "Right", "Errors", "Tokens written")


def run(routes: dict[str, Route], options) -> None:
    questions = leaderboard.sample(options.sample, options.seed)
    totals = {(temperature, name): Counter() for temperature in options.temperature for name in routes}
    for number, question in enumerate(questions):
        for (temperature, name), total in totals.items():  # in turns, so that the engine has the prompt cached
            sampling = {"temperature": temperature, "seed": options.seed + number, "max_tokens": options.max_tokens}
            before = routes[name].tokens
            total.update(outcome := _ask(routes[name], question, sampling))
            total["Tokens written"] += routes[name].tokens - before
            print(f"{number + 1}/{len(questions)} {question.id} at {temperature:g}, {name}: {outcome}", file=sys.stderr)
    table(
        f"{len(questions)} questions of the Berkeley Function Calling Leaderboard, seed {options.seed}",
        ["Temperature", "Route", *COLUMNS],
        ([f"{heat:g}", name, *(total[column] for column in COLUMNS)] for (heat, name), total in totals.items()),
    )


def _ask(route: Route, question: leaderboard.Question, sampling: dict) -> dict[str, int]:
    tools = [{"type": "function", "function": function} for function in question.functions]
    try:
        message = route.ask(messages=question.messages, tools=tools, **sampling)
    except openai.APIError as error:
        print(f"{question.id}: {error.message[:300]}", file=sys.stderr)
        return {"Errors": 1}
    try:
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    except ValueError:
        calls = []
    return {"Valid": int(question.is_valid(calls)), "Right": int(question.is_right(calls))}
