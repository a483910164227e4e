"""Builds the completion request of each generation.

A later prompt extends the first, so the prefix cache serves it. Only a forbidden call leads to another prompt.
"""

import secrets
import zlib
from functools import partial

from msgspec.structs import replace

from toolcall_proxy.core.chat import Message
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.completion import CompletionRequest, Start
from toolcall_proxy.formats.definition import Format, fill
from toolcall_proxy.formats.writing import after_reasoning, answer_header
from toolcall_proxy.generation.actions import Continue, Generation, Retry, TurnState
from toolcall_proxy.prompting.prompt import build_completion_request, render
from toolcall_proxy.prompting.rendering import internal_chat
from toolcall_proxy.prompting.replay import own_markers
from toolcall_proxy.templates.escaping import JOINER
from toolcall_proxy.templates.probes import ANSWER, QUESTION

_GREEDY = 0.1  # Up to this temperature, a new seed would change next to nothing.
_RETRY_TEMPERATURE = 0.6


def completion_for(state: TurnState, action: Continue | Retry, generation: Generation) -> CompletionRequest:
    first, sampling = state.prompt.completion, _sampling(state, generation)
    if not action.cause:
        return replace(first, sampling=sampling)
    if state.attempts("forbidden_call"):
        first = _without_tools(state)
    # Special tokens in the model's own text are escaped too, so that they cannot forge a turn.
    quote = partial(state.prompt.capabilities.escaper.quote, markers=own_markers(state.format))
    text, prefix = state.output.raw[: action.keep] + action.add, action.constraint.assistant_prefix
    if isinstance(action, Retry) and action.note:
        text = quote(text) + _as_user_message(state, action.note) + quote(prefix)
    else:
        text = quote(text + prefix)
    prompt = first.prompt.removesuffix(first.constraint.assistant_prefix) + text
    return replace(first, prompt=prompt, escaped=JOINER in prompt, constraint=action.constraint, sampling=sampling)


def _without_tools(state: TurnState) -> CompletionRequest:
    """The turn's first request, with the prompt that it would have had if no call could be retried."""
    prompt, chat = state.prompt, replace(state.chat, interventions=frozenset())
    other = build_completion_request(chat, prompt.capabilities, state.limits.support, prompt.vision)
    return replace(prompt.completion, prompt=other.prompt, images=other.images, constraint=other.constraint)


def _sampling(state: TurnState, generation: Generation) -> Json:
    sampling, action = dict(state.prompt.completion.sampling), generation.action
    if generation.capped or "max_tokens" in sampling:
        sampling["max_tokens"] = max(1, generation.max_tokens)  # A request for 0 tokens still caches its prompt.
    if action.cause:
        sampling.pop("min_tokens", None)
    # The same prompt with the same seed would bring the same fault.
    if isinstance(action, Retry) or (action.cause == "forbidden_call" and state.attempts(action.cause) > 1):
        seed = sampling.get("seed", -1)
        seed = secrets.randbits(31) if seed == -1 else seed
        sampling["seed"] = zlib.crc32(f"{seed} {len(state.transcript)}".encode()) >> 1  # llama.cpp has 32 bits.
        if sampling.get("temperature", 1) <= _GREEDY or sampling.get("top_k") == 1:
            sampling = {name: value for name, value in sampling.items() if name != "top_k"}
            sampling["temperature"] = _RETRY_TEMPERATURE
    return sampling


def _as_user_message(state: TurnState, note: str) -> str:
    """The template's text that ends the model's turn, shows the note, and opens an answer with no reasoning."""
    capabilities, format = state.prompt.capabilities, state.format
    messages = [Message("user", QUESTION), Message("assistant", ANSWER), Message("user", note)]
    prompt = render(capabilities, internal_chat(capabilities, state.chat, messages))
    text = prompt.text.partition(ANSWER)[2]
    if format.channels:
        return answer_header(format) + text
    if format.content:  # The model has closed its answer's wrapper itself, or never opened one.
        text = text.lstrip().removeprefix(fill(format.content.close[0]).strip())
    if prompt.start is Start.TURN and capabilities.thinks:
        text += fill(format.reasoning[0].open[0])
    elif prompt.start is not Start.REASONING:
        return text
    return text + reasoning_closer(format, text)


def reasoning_closer(format: Format, text: str) -> str:
    """The closer for the reasoning that `text` leaves open, with newlines if its opener had one."""
    opened = {text.rfind(fill(marker).strip()): (pair, marker) for pair in format.reasoning for marker in pair.open}
    pair, opener = opened[at := max(opened)]
    closer = fill(pair.close[0])
    if text.startswith("\n", at + len(fill(opener).strip())) and closer == closer.strip() and not format.channels:
        closer = ("" if text.endswith("\n") else "\n") + closer + "\n\n"
    # In a code span that the answer happens to close, the closer would be text. A new line ends the span.
    if "`" in text[at:].rpartition("\n")[2] and not closer.startswith("\n"):
        closer = "\n" + closer
    return closer + after_reasoning(format)


def closer_after(state: TurnState, text: str) -> str:
    """The reasoning closer to write after `text`, which begins the turn. The prompt may hold the opener."""
    completion = state.prompt.completion
    return reasoning_closer(state.format, completion.prompt.removesuffix(completion.constraint.assistant_prefix) + text)


def open_reasoning_closer(state: TurnState, keep: int) -> str:
    """The reasoning closer to write at the position `keep`. It is empty if no reasoning is open there."""
    kept = state.output.raw[:keep]
    return closer_after(state, kept) if state.output.version(kept).parser.reasoning else ""
