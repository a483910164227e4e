"""Cache warming: the engine reads a conversation's next prompt while the user is still reading or typing.

Many templates leave out past reasoning once the user writes again. The engine's cached prefix then ends where the last
tool loop began. After a final answer, the next prompt is known up to the user's words, so it is sent at once, for one
token. Warming always gives way to real requests.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from msgspec.structs import replace

from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.chat import Message
from toolcall_proxy.core.completion import CompletionRequest, Constraint
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.core.events import Usage
from toolcall_proxy.generation.actions import TurnState
from toolcall_proxy.generation.prefix_breaks import Conversation, PrefixTracker
from toolcall_proxy.generation.request import RequestRunner
from toolcall_proxy.prompting.incremental import NEXT_QUESTION

log = logging.getLogger(__name__)

Outcome = Literal["completed", "cancelled", "failed"]
# This receives the model's name, the outcome, and the usage of each warming request that was sent.
Report = Callable[[str, Outcome, Usage], None]

_MIN_CHARACTERS = 2000  # Reading less than this again is not worth a request.
_DELAY_SECONDS = 0.05  # A program that asks again at once cancels the warming before any work is done for it.
_MAX_WAITING = 4  # The conversations that may wait for a busy backend. The oldest is dropped first.
_WAIT_SECONDS = 60.0  # How long a conversation may wait for a busy backend.


@dataclass
class _Warming:
    """A conversation whose next prompt is still to be read."""

    runner: RequestRunner  # The request that gave the final answer.
    answer: TurnState
    expires_at: float
    # This is set once the prompt has been rendered and found worth sending.
    completion: CompletionRequest | None = None
    in_flight: bool = False

    @property
    def slot(self) -> int | None:
        return self.answer.transcript[-1].slot


@dataclass
class _BackendQueue:
    open_requests: int = 0
    waiting: dict[Conversation, _Warming] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None


class CacheWarmer:
    """One worker's warming. Every real request runs inside `serving` or `occupying`."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._prefixes = PrefixTracker()
        self._queues = defaultdict[str, _BackendQueue](_BackendQueue)  # The key is the backend's address.
        self._closed = False

    @contextmanager
    def serving(self, runner: RequestRunner, session: str) -> Iterator[None]:
        """Run a conversation's request. At its end, note any break in the prefix, and queue the next prompt."""
        address = runner.model.http.address
        waiting = self._queues[address].waiting
        conversation = Conversation.of((session, address, runner.chat.model), runner.chat)
        # llama.cpp keeps a slot busy until it notices the cancellation, and would give this request an empty slot.
        if (warming := waiting.pop(conversation, None)) and warming.in_flight and runner.chat.n == 1:
            runner.slot = warming.slot
        with self.occupying(address):
            try:
                yield
            finally:
                waiting.pop(conversation, None)  # The previous request may have ended after this request began.
                if runner.stats.first_token_at:
                    runner.stats.prefix_break = self._prefixes.observe(conversation, runner.chat, runner.prompt.text)
                if (answer := runner.final_answer) and not self._closed and _may_warm(runner, answer):
                    waiting[conversation] = _Warming(runner, answer, time.monotonic() + _WAIT_SECONDS)

    @contextmanager
    def occupying(self, address: str) -> Iterator[None]:
        """Stop warming on this backend while a request runs there. Warming continues when the request has ended."""
        queue = self._queues[address]
        self._cancel(queue)
        # The request may take or clear any of llama.cpp's slots, and naming a slot bypasses its cache of evicted slots.
        _drop(queue.waiting, lambda warming: warming.slot is not None)
        queue.open_requests += 1
        try:
            yield
        finally:
            queue.open_requests -= 1
            now = time.monotonic()
            _drop(queue.waiting, lambda warming: warming.expires_at < now)
            while len(queue.waiting) > _MAX_WAITING:
                del queue.waiting[next(iter(queue.waiting))]
            if not queue.task and _next_due(queue):
                queue.task = asyncio.create_task(self._work_through(queue))

    def cancel_all(self) -> None:
        for queue in self._queues.values():
            self._cancel(queue)
            queue.waiting.clear()

    def close(self) -> None:
        """Cancel all warming, and start none for the requests that are still open."""
        self._closed = True
        self.cancel_all()

    def _cancel(self, queue: _BackendQueue) -> None:
        if queue.task:
            queue.task.cancel()
            queue.task = None

    async def _work_through(self, queue: _BackendQueue) -> None:
        await asyncio.sleep(_DELAY_SECONDS)
        while conversation := _next_due(queue):
            warming = queue.waiting[conversation]
            try:
                await self._warm(conversation, warming)
            except Exception as error:
                self._report(warming.runner.model.name, "failed", Usage())
                if not isinstance(error, RequestError):
                    log.exception("cache warming failed on a bug in the proxy")
            if queue.waiting.get(conversation) is warming:
                del queue.waiting[conversation]
        queue.task = None

    async def _warm(self, conversation: Conversation, warming: _Warming) -> None:
        runner, model = warming.runner, warming.runner.model
        # Rendering in a thread keeps the event loop free, and stops at the next checkpoint if the task is cancelled.
        compute = model.compute(runner.loaded, large=True)
        warming.completion = warming.completion or await compute(partial(_next_completion, warming))
        if not warming.completion or not model.loaded or model.loaded.capabilities is not runner.loaded.capabilities:
            return
        if not await model.is_in_memory():  # Loading it again could evict the model that is now in use.
            return
        warming.in_flight = True
        try:
            usage = await _read_prompt(runner, warming.completion)
        except asyncio.CancelledError:
            self._report(model.name, "cancelled", Usage())
            raise
        finally:
            warming.in_flight = False
        self._prefixes.note_warmed(conversation, warming.completion.prompt)
        self._report(model.name, "completed", usage)


def _may_warm(runner: RequestRunner, answer: TurnState) -> bool:
    setting, chat = runner.model.settings.cache_warming, runner.chat
    if setting == "off" or (setting == "auto" and not runner.loaded.backend.warms_by_default):
        return False
    is_conversation = chat.n == 1 and chat.add_generation_prompt and not chat.continue_final_message
    return is_conversation and len(runner.prompt.text) + answer.output.length > _MIN_CHARACTERS


def _next_due(queue: _BackendQueue) -> Conversation | None:
    """Return the oldest conversation that may be warmed now.

    The setting `on` does not wait for an idle backend, unless an open request may be about to displace the model.
    """
    for conversation, warming in queue.waiting.items():
        model = warming.runner.model
        if not queue.open_requests or (model.settings.cache_warming == "on" and not model.may_be_swapped):
            return conversation
    return None


def _drop(waiting: dict[Conversation, _Warming], condition: Callable[[_Warming], bool]) -> None:
    for conversation in [conversation for conversation, warming in waiting.items() if condition(warming)]:
        del waiting[conversation]


def _next_completion(warming: _Warming) -> CompletionRequest | None:
    """Render the next prompt up to the user's words. Return None if the engine already holds nearly all of it."""
    runner, output = warming.runner, warming.answer.output
    chat, answer = runner.chat, fold(output.events)
    reasoning = answer.reasoning if _returns_reasoning(chat.messages) else ""
    messages = [*chat.messages, Message("assistant", answer.content, reasoning), NEXT_QUESTION]
    completion = runner.loaded.render(replace(chat, messages=messages)).completion
    prompt, found, _ = completion.prompt.partition(NEXT_QUESTION.content)
    first = runner.prompt.completion
    held = first.prompt.removesuffix(first.constraint.assistant_prefix) + output.raw
    if not found or held.startswith(prompt[:-_MIN_CHARACTERS]):
        return None
    # The other options stay, because some of them choose the cache, such as `cache_salt` and llama.cpp's `lora`.
    sampling = {name: value for name, value in completion.sampling.items() if name != "min_tokens"} | {"max_tokens": 1}
    return replace(
        completion, prompt=prompt, constraint=Constraint(), sampling=sampling, top_logprobs=None, slot=warming.slot
    )


def _returns_reasoning(history: list[Message]) -> bool:
    """Guess from the client's earlier turns whether it will send the answer's reasoning back.

    Some clients return reasoning only beside calls, so earlier final answers are the better evidence. Without any
    evidence the guess is yes, because warming then cannot evict reasoning that the next prompt needs.
    """
    turns = [message for message in history if message.role == "assistant"]
    evidence = [turn for turn in turns if not turn.calls] or turns
    return not evidence or any(turn.reasoning for turn in evidence)


async def _read_prompt(runner: RequestRunner, completion: CompletionRequest) -> Usage:
    """Have the engine read the prompt. The request is a stream, so closing the stream stops the engine."""
    usage, tokens = Usage(), 0
    async with aclosing(await runner.loaded.backend.open(completion, runner.headers)) as stream:
        # An engine that ignores the token limit is not left to write a whole answer.
        while tokens <= 1 and (deltas := await stream.read()):
            tokens += sum(bool(delta.text) for delta in deltas)
            usage = next((delta.usage for delta in deltas if delta.usage), usage)
    return usage
