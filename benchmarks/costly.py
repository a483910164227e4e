"""What the costliest requests within the limits do to another stream, and to their worker's memory. Needs Linux."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx

from examples.local import processes
from tests.support.backend import FakeBackend, Script

HELLO = [{"role": "user", "content": "Hi"}]
LOOP = "{% if loops %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"


def _said(text: str) -> dict:
    return {"messages": [{"role": "user", "content": text}]}


def _tool(schema: dict) -> dict:
    return {"messages": HELLO, "tools": [{"function": {"name": "f", "parameters": schema}}]}


BODIES = {
    "Nothing": lambda: {"messages": HELLO},
    "32 MB of text": lambda: _said("x" * 33_000_000),
    "32 MB with 2.7 million escapes": lambda: _said("0123456789\n" * 2_700_000),
    "9.9 million characters, with an emoji": lambda: _said("😀" + "x" * 9_900_000),
    "Half a million brackets to escape": lambda: _said("< " * 500_000),
    "1 MiB of empty arrays": lambda: {"messages": HELLO, "metadata": [[]] * 349_000},
    "149,000 keys": lambda: {"messages": HELLO, "metadata": {f"key{n}": "value" for n in range(149_000)}},
    "49,000 messages": lambda: {"messages": [{"role": "user", "content": "a"}] * 49_000},
    "A schema of 74,000 properties": lambda: _tool(
        {"properties": {f"p{n}": {"type": "string"} for n in range(74_000)}}
    ),
    "1 MiB of numbers in a schema": lambda: _tool({"enum": [0] * 520_000}),
    "A grammar of 20,000 properties": lambda: (
        _tool({"properties": {f"p{n}": {"maxLength": n % 200} for n in range(20_000)}})
        | {"tool_choice": {"type": "function", "function": {"name": "f"}}}
    ),
    "A template that loops": lambda: {"messages": HELLO, "chat_template_kwargs": {"loops": True}},
}


def measure(body: dict, template: str) -> tuple[int, float, float]:
    """The status, the longest gap in a stream of 100 tokens a second in ms, and the worker's peak in MB."""
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    with (
        FakeBackend(template=LOOP + template, context=1 << 30) as paced,
        processes.proxy("--backend-url", paced.url) as server,
        httpx.Client(base_url=f"{server.url}/v1", timeout=60, trust_env=False) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        paced.scripts = [Script(["a"] * 6000, pause=0.01), Script(["Fine."])]
        with client.stream("POST", "/chat/completions", json={"messages": HELLO, "stream": True}) as stream:
            costly, times = pool.submit(client.post, "/chat/completions", content=content), []
            for _ in stream.iter_raw():
                times.append(time.monotonic())
                if costly.done() and len(times) > 100:
                    break
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
        return costly.result().status_code, max(b - a for a, b in pairwise(times)) * 1000, int(peak[1]) / 1024
