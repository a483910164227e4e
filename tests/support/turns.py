"""A Turn with no socket: a scripted model whose later answers go on from where the proxy has begun them."""

import asyncio
import functools
from dataclasses import dataclass

from proxy.core.answers import Answer, fold
from proxy.core.delta import Delta
from proxy.core.errors import RequestError
from proxy.core.events import Usage
from proxy.dialects.chat.reader import CHAT
from proxy.generation.stats import RequestStats
from proxy.generation.turn import Bounds, Turn
from proxy.prompting.planning import make_plan
from tests.support import templates
from tests.support.backend import tokens
from tests.support.prompting import profile

_RUNNER = asyncio.Runner()  # one loop, and so one validating process, for all tests


class Breaks(str):
    """The stream breaks after this text."""


@dataclass
class Outcome:
    answer: Answer
    error: str | None
    plans: list
    causes: list


@functools.cache
def model(parser):
    return profile(templates.TOOLS, parser)


def play(*answers, parser="qwen3_xml", support="grammar", per_read=1, constrained_tokens=None, **body):
    """The last answer is given for ever."""
    body = {"messages": [{"role": "user", "content": "Go."}], "stream": True, "tool_call_delivery": "verified"} | body
    chat, stats = CHAT.read(body)[0], RequestStats("test")
    bounds = Bounds(support, 1 << 20, constrained_tokens)
    turn, events, plans = Turn(chat, make_plan(chat, model(parser), support), model(parser), bounds, stats), [], []

    async def inline(work):
        return work()

    async def run():
        while not turn.finish:
            answer = answers[min(len(plans), len(answers) - 1)]
            plans.append(turn.plan)
            deltas = _deltas(answer, turn.plan)
            reads = [deltas[at : at + per_read] for at in range(0, len(deltas), per_read)]
            for read in reads if isinstance(answer, Breaks) else [*reads, []]:
                events.extend([] if turn.over else await turn.feed(read))
            if not turn.over and not turn.resumes():
                raise RequestError("", code="backend_stream_broken")
            if not turn.finish:
                events.extend(await turn.advance(inline))
        turn.finish.usage = turn.transcript.usage(0)
        events.append(turn.finish)

    try:
        _RUNNER.run(run())
    except RequestError as error:
        return Outcome(fold(events), error.code, plans, stats.causes)
    return Outcome(fold(events), None, plans, stats.causes)


def _deltas(answer, plan):
    pieces = answer if isinstance(answer, list) else tokens(answer.removeprefix(plan.constraint.prefill))
    kept = pieces[: plan.sampling.get("max_tokens")]
    ending = Delta(finish="length" if len(kept) < len(pieces) else "stop", usage=Usage(len(plan.prompt), len(kept)))
    return [*map(Delta, kept), *([] if isinstance(answer, Breaks) else [ending])]
