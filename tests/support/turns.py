"""Runs a `Turn` over a scripted model, without a socket."""

import asyncio
import functools
from dataclasses import dataclass

from msgspec.structs import replace

from tests.support import templates
from tests.support.backend import tokens
from tests.support.parsing import calls_of
from tests.support.prompting import capabilities
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.completion import Delta, Logprob
from toolcall_proxy.core.errors import RequestError, StreamBroken
from toolcall_proxy.core.events import Usage
from toolcall_proxy.generation.actions import Limits, RequestStats
from toolcall_proxy.generation.loop import Turn
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.prompting.prompt import build_completion_request

RUNNER = asyncio.Runner()  # All tests share one event loop, and therefore one validation process.


class Breaks(str):
    """The stream breaks after this text."""


class Cut(str):
    """The engine's own length limit ends the stream after this text."""


class Meant(str):
    """The turn as the model means it. A generation continues this text from wherever the prompt ends in it."""

    def after(self, written):
        if self.startswith(written):
            return self[len(written) :]
        begun = next((written[-n:] for n in range(min(len(written), 200), 3, -1) if written[-n:] in self), "")
        return self.partition(begun)[2] if begun else str(self)


class ScriptedStream:
    def __init__(self, answer, completion, written, per_read):
        text = answer.after(written) if isinstance(answer, Meant) else answer
        pieces = text if isinstance(text, list) else tokens(text.removeprefix(completion.constraint.assistant_prefix))
        kept = pieces[: completion.sampling.get("max_tokens")]
        reason = "length" if len(kept) < len(pieces) or isinstance(answer, Cut) else "stop"
        self.breaks, self.closed = isinstance(answer, Breaks), False
        deltas = [Delta(piece, (Logprob(piece, -1),) if completion.top_logprobs is not None else ()) for piece in kept]
        deltas += [] if self.breaks else [Delta(finish=reason, usage=Usage(len(completion.prompt), len(kept)))]
        self._reads = (deltas[at : at + per_read] for at in range(0, len(deltas), per_read))

    async def read(self):
        if not (deltas := next(self._reads, [])) and self.breaks:
            raise StreamBroken("", status=502, code="backend_stream_broken")
        return deltas

    async def aclose(self):
        self.closed = True


@dataclass
class Outcome:
    batches: list  # The events that were sent after each read, then those that were held, then the Finish.
    failure: RequestError | None
    completions: list
    stats: RequestStats

    @property
    def events(self):
        return [event for batch in self.batches for event in batch]

    @functools.cached_property
    def answer(self):
        return fold(self.events)

    @property
    def error(self):
        return self.failure and self.failure.code

    @property
    def calls(self):
        return calls_of(self.answer)

    @property
    def causes(self):
        return self.stats.causes

    @property
    def intervention_records(self):
        return [(one.cause, one.outcome) for one in self.stats.intervention_records]

    @property
    def delivered(self):
        """Everything by which a client could tell two answers apart."""
        calls = [(call.name, call.arguments) for call in self.answer.calls]
        return self.answer.reasoning, self.answer.content, calls, self.answer.finish.reason, self.error

    def added(self, number):
        """What a later generation's prompt adds to the first one's."""
        assert self.completions[number].prompt.startswith(self.completions[0].prompt), "the cached prefix was lost"
        return self.completions[number].prompt.removeprefix(self.completions[0].prompt)


@functools.cache
def model(parser):
    return capabilities(templates.TOOLS, parser)


async def inline(work):
    return work()


def new_turn(parser="qwen3_xml", support="grammar", constrained_tokens=None, max_held=1 << 22, **body):
    body = {"messages": [{"role": "user", "content": "Go."}], "stream": True, "tool_call_delivery": "verified"} | body
    chat, stats = CHAT.read(body)[0], RequestStats("test")
    prompt = Prompt(chat, model(parser), build_completion_request(chat, model(parser), support))
    return Turn(prompt, Limits(support, max_held, constrained_tokens), stats, inline), stats


async def finish(state):
    return replace(
        state.output.finish, usage=state.transcript.usage, interventions=state.transcript.intervention_records
    )


def play(*answers, per_read=1, **options):
    """Each generation gets the next answer, and the last is given for ever. An exception is raised on opening."""
    (turn, stats), batches, completions, streams = new_turn(**options), [], [], []

    async def open_stream(completion):
        answer = answers[min(len(completions), len(answers) - 1)]
        completions.append(completion)
        if isinstance(answer, Exception):
            raise answer
        written = completion.prompt.removeprefix(
            completions[0].prompt.removesuffix(completions[0].constraint.assistant_prefix)
        )
        streams.append(ScriptedStream(answer, completion, written, per_read))
        return streams[-1]

    async def run():
        async for _, batch in turn.run(open_stream, finish):
            batches.append([*batch])

    failure = None
    try:
        RUNNER.run(run())
    except RequestError as error:
        failure = error
    assert all(stream.closed for stream in streams)
    return Outcome(batches, failure, completions, stats)
