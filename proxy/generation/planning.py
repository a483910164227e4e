"""The request to the backend for each generation. A later prompt extends the first, so the engine's cache serves it."""

import secrets
import zlib
from functools import partial

from msgspec.structs import replace

from proxy.core.chat import Message
from proxy.core.plan import Plan, Start
from proxy.core.wire import Json
from proxy.formats.schema import fill
from proxy.formats.writing import answer_header
from proxy.generation.actions import Continue, Retry
from proxy.generation.reasoning import reasoning_closer
from proxy.generation.state import TurnState
from proxy.generation.transcript import Generation
from proxy.prompting.prompt import render
from proxy.prompting.rendering import sample
from proxy.prompting.replay import own_markers
from proxy.templates.probes import ANSWER, QUESTION

_GREEDY = 0.1  # up to this temperature, a new seed would change next to nothing
_RETRY_TEMPERATURE = 0.6


def plan_for(state: TurnState, action: Continue | Retry, generation: Generation) -> Plan:
    first, sampling = state.prompt.plan, _sampling(state, generation)
    if not action.cause:
        return replace(first, sampling=sampling)
    # The model's own text must not forge a turn either.
    quote = partial(state.prompt.profile.guard.quote, markers=own_markers(state.format))
    text, prefix = state.text.raw[: action.keep] + action.add, action.constraint.prefill
    if isinstance(action, Retry) and action.note:
        text = quote(text) + _as_user_message(state, action.note) + quote(prefix)
    else:
        text = quote(text + prefix)
    prompt = first.prompt.removesuffix(first.constraint.prefill) + text
    return replace(first, prompt=prompt, constraint=action.constraint, sampling=sampling)


def _sampling(state: TurnState, generation: Generation) -> Json:
    sampling, action = dict(state.prompt.plan.sampling), generation.action
    if generation.capped or "max_tokens" in sampling:
        sampling["max_tokens"] = max(1, generation.room)  # with 0, the prompt is still read and cached
    if action.cause:
        sampling.pop("min_tokens", None)
    if isinstance(action, Retry):  # the same question with the same random numbers would bring the same fault
        seed = sampling.get("seed", -1)
        seed = secrets.randbits(31) if seed == -1 else seed
        sampling["seed"] = zlib.crc32(f"{seed} {len(state.transcript)}".encode()) >> 1  # llama.cpp has 32 bits
        if sampling.get("temperature", 1) <= _GREEDY or sampling.get("top_k") == 1:
            sampling = {name: value for name, value in sampling.items() if name != "top_k"}
            sampling["temperature"] = _RETRY_TEMPERATURE
    return sampling


def _as_user_message(state: TurnState, note: str) -> str:
    """What the template writes from the end of an answer, over a user's message, to the next answer past reasoning."""
    profile, format = state.prompt.profile, state.format
    messages = [Message("user", QUESTION), Message("assistant", ANSWER), Message("user", note)]
    prompt = render(profile, sample(profile, state.chat, messages))
    text = prompt.text.partition(ANSWER)[2]
    if format.channels:
        return answer_header(format) + text
    if format.content:  # the model has closed its own answer, or never opened one
        text = text.lstrip().removeprefix(fill(format.content.close[0]).strip())
    if prompt.start is Start.TURN and profile.thinks:
        text += fill(format.reasoning[0].open[0])
    elif prompt.start is not Start.REASONING:
        return text
    return text + reasoning_closer(format, text)
