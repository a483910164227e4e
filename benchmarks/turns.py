"""What a worker spends on one more turn of a long tool loop, from the client's first byte to its last."""

import json
import statistics
import time
from pathlib import Path

import httpx

from benchmarks.history import request
from benchmarks.load import Load
from benchmarks.workloads import SOURCE, repeated
from examples.local import processes
from tests.support.backend import FakeBackend
from tests.support.prompting import capabilities
from toolcall_proxy.core.chat import Chat, Message, Tool
from toolcall_proxy.core.completion import Start
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.generation.continuation import reasoning_closer
from toolcall_proxy.prompting.prompt import render

TURNS, MEASURED = 400, 20
APIS = ("chat/completions", "responses", "messages")
_FUNCTIONS = [tool["function"] for tool in request(0)["tools"]]
_RESULT = repeated(SOURCE, 800)


def measure(api: str, template: Path) -> tuple[float, float]:
    """CPU ms, and their ratio to what Python's json module needs to read and write the request."""
    with (
        FakeBackend(context=10**7) as backend,
        processes.proxy("--backend-url", backend.url, "--chat-template", template) as proxy,
        httpx.Client(base_url=f"{proxy.url}/v1", timeout=60, trust_env=False) as client,
    ):
        backend.say([_raw_call(template)])
        load, history, costs = Load(proxy, proxy), [{"role": "user", "content": "Fix the build."}], []
        for _ in range(TURNS + MEASURED):
            body, before = json.dumps(_body(api, history)), load.cpu()
            history += _exchange(api, client.post(api, content=body).raise_for_status().json())
            spent, began = load.cpu() - before, time.thread_time()
            json.dumps(json.loads(body))
            costs.append((spent * 1000, spent / (time.thread_time() - began)))
            backend.requests.clear()
    milliseconds, ratios = zip(*costs[TURNS:], strict=True)
    return statistics.median(milliseconds), statistics.median(ratios)


def _raw_call(template: Path) -> str:
    model = capabilities(template.read_text(encoding="utf-8"))
    prompt = render(model, Chat(messages=[Message("user", "Go.")], tools=[Tool(**_FUNCTIONS[0])]))
    thought = f"Hm.{reasoning_closer(model.format, prompt.text + 'Hm.')}" if prompt.start is Start.REASONING else ""
    return thought + write_calls(model.format, [("tool_0", {"option_0": "src/main.py"})])


def _body(api: str, history: list[dict]) -> dict:
    if api == "responses":
        return {"input": history, "store": False, "tools": [{"type": "function"} | one for one in _FUNCTIONS]}
    if api == "messages":
        tools = [{**one, "input_schema": one["parameters"], "parameters": None} for one in _FUNCTIONS]
        return {"messages": history, "tools": tools}
    return {"messages": history, "tools": [{"type": "function", "function": one} for one in _FUNCTIONS]}


def _exchange(api: str, answer: dict) -> list[dict]:
    """The model's turn and its call's result, as a client sends them back."""
    if api == "responses":
        call = answer["output"][-1]
        return [*answer["output"], {"type": "function_call_output", "call_id": call["call_id"], "output": _RESULT}]
    if api == "messages":
        result = {"type": "tool_result", "tool_use_id": answer["content"][-1]["id"], "content": _RESULT}
        return [{"role": "assistant", "content": answer["content"]}, {"role": "user", "content": [result]}]
    message = answer["choices"][0]["message"]
    return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": _RESULT}]
