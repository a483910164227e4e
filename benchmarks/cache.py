"""How much prompt the engine reads while an agent waits, through the proxy and with the engine's own rendering.

The engine is scripted. It writes each turn exactly as the template would render it, which is the best case for the
engine's own rendering, and its prefix cache counts characters.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.workloads import SOURCE, repeated
from examples.local import processes
from tests.support.backend import FakeBackend
from tests.support.prefix_cache import PrefixCache
from tests.support.prompting import capabilities
from toolcall_proxy import Model

LOOPS = 7, 3, 10, 1, 5  # The number of requests to which each message of the user leads.
_RESULT_CHARACTERS = 900, 3500, 200, 6000
_TYPING_SECONDS = 0.5
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads a file.", "parameters": _SCHEMA}}]
_OPTIONS = {"tools": _TOOLS, "chat_template_kwargs": {"enable_thinking": True}}


class Reading(NamedTuple):
    """Characters read, as multiples of the characters that the client added."""

    engine: float
    proxy: float
    warming: float  # The proxy's engine reads these in the background.


def measure(template: Path, *, returns_reasoning: bool) -> Reading:
    model, ends = Model.load(str(template)), capabilities(template.read_text(encoding="utf-8")).format.end
    own_cache, proxy_cache = PrefixCache(), PrefixCache()
    own = proxied = warmed = new = 0
    messages = [{"role": "system", "content": repeated("Work carefully. ", 8000)}]
    with (
        FakeBackend(context=10**7) as backend,
        processes.proxy("--backend-url", backend.url, "--chat-template", template) as proxy,
        httpx.Client(base_url=f"{proxy.url}/agent/v1", timeout=60, trust_env=False) as client,
    ):
        for number, (added, turn) in enumerate(_session()):
            call_id = messages[-1].get("tool_calls", [{}])[0].get("id")
            messages.append(added | ({"tool_call_id": call_id} if call_id else {}))
            own_prompt = model.render(messages, **_OPTIONS).text
            answered = model.render([*messages, turn], add_generation_prompt=False, **_OPTIONS).text
            raw = answered[len(os.path.commonprefix([own_prompt, answered])) :].rstrip()  # noqa: RUF071
            raw = next((raw.removesuffix(end) for end in ends if raw.endswith(end)), raw)

            backend.reset()
            backend.say([raw])
            answer = client.post("chat/completions", json={"messages": messages} | _OPTIONS).raise_for_status().json()
            message = answer["choices"][0]["message"]
            messages.append(message if returns_reasoning else message | {"reasoning_content": None})
            time.sleep(0 if "tool_calls" in turn else _TYPING_SECONDS)

            prompt, *warming = (request["prompt"] for request in backend.requests)
            own_read, proxy_read = own_cache.read(own_prompt, raw), proxy_cache.read(prompt, raw)
            warmed += sum(map(proxy_cache.read, warming))
            if number:  # The first request finds an empty cache on both sides.
                own, proxied = own + own_read, proxied + proxy_read
                new += len(prompt) - prompt.rindex(f"[{number}]")
    return Reading(own / new, proxied / new, warmed / new)


def _session() -> Iterator[tuple[dict, dict]]:
    """Yield the message that the client adds for each request, which begins with its number, and the model's turn."""
    steps = ((step, length) for length in LOOPS for step in range(length))
    for number, (step, length) in enumerate(steps):
        result = repeated(SOURCE, _RESULT_CHARACTERS[number % len(_RESULT_CHARACTERS)]).strip()
        added = {"role": "tool", "content": f"[{number}] {result}"}
        if not step:
            added = {"role": "user", "content": f"[{number}] Now find out why the build fails, and fix it."}
        thought = " ".join(f"Point {point} of step {number} needs a look." for point in range(12))
        turn = {"role": "assistant", "reasoning_content": thought, "content": ""}
        if step == length - 1:
            turn["content"] = " ".join(f"Change {change} is done." for change in range(25))
        else:
            function = {"name": "read", "arguments": f'{{"path": "file_{number}.py"}}'}
            turn["tool_calls"] = [{"id": f"call{number:05}", "type": "function", "function": function}]
        yield added, turn
