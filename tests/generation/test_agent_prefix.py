"""Answers of several generations, through real sockets and clients."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from examples.local import processes
from tests.support import templates
from tests.support.backend import FakeBackend, Script, tokens
from tests.support.proxy import HELLO, TOOLS, WEATHER, Clients, call, eventually, serving
from toolcall_proxy.cli.main import main

CHAT = "/agent/v1/chat/completions"
ABANDONED, REST = call("Wrong").partition("ong")[0], call().partition('"city":')[2]


def cities(url, stream):
    """Of the calls that each API's own SDK gets."""
    client = openai.OpenAI(base_url=f"{url}/agent/v1", api_key="unused", max_retries=0)
    claude = anthropic.Anthropic(base_url=f"{url}/agent", api_key="unused", max_retries=0).messages
    chat = {"model": "any", "messages": HELLO, "tools": TOOLS}
    asked = {"model": "any", "input": "Hi", "tools": [{"type": "function", "name": "weather", "parameters": WEATHER}]}
    told = chat | {"max_tokens": 500, "tools": [{"name": "weather", "input_schema": WEATHER}]}
    if stream:
        with client.chat.completions.stream(**chat) as events:
            completion = events.get_final_completion()
        with client.responses.stream(**asked) as events:
            response = events.get_final_response()
        with claude.stream(**told) as events:
            message = events.get_final_message()
    else:
        completion, response = client.chat.completions.create(**chat), client.responses.create(**asked)
        message = claude.create(**told)
    calls = [*(one.function for one in completion.choices[0].message.tool_calls), *response.output]
    return [json.loads(one.arguments)["city"] for one in calls] + [block.input["city"] for block in message.content]


@pytest.mark.parametrize("engine", ["vllm", "llamacpp", "tgi", "sglang", "ollama", "openai"])
def test_a_turn_survives_a_malformed_call_and_a_broken_stream_on_every_engine_and_api(engine, template_file):
    with FakeBackend(engine) as backend, serving(backend, chat_template=template_file) as proxy:
        for stream in (False, True):
            # The text is cut so that no piece is a special token, which the `openai` engine would drop.
            scripts = [Script([*ABANDONED]), Script([*REST[:4]], finish=None), Script([*REST])]
            backend.scripts = scripts * 3
            assert cities(proxy.url, stream) == ["Oslo"] * 3


def test_reasoning_tokens_and_the_budget_are_in_every_api(proxy, backend):
    backend.say(*[["<think>", *["hm."] * 50], ["Done."]] * 3)
    budget = {"thinking_token_budget": 5}
    chat = proxy.openai.chat.completions.create(model="any", messages=HELLO, extra_body=budget)
    response = proxy.openai.responses.create(model="any", input="Hi", extra_body=budget)
    thinking = {"type": "enabled", "budget_tokens": 5}
    message = proxy.anthropic.messages.create(model="any", messages=HELLO, max_tokens=99, thinking=thinking)
    assert [chat.choices[0].message.content, response.output_text, message.content[-1].text] == ["Done."] * 3
    assert chat.usage.completion_tokens_details.reasoning_tokens == 5
    assert (
        response.usage.output_tokens_details.reasoning_tokens
        == message.usage.output_tokens_details.thinking_tokens
        == 5
    )
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (len(backend.requests[0]["prompt"]), 6)


def test_an_operator_sets_a_budget_or_fixes_thinking(backend):
    backend.say(["<think>", *["hm."] * 50], ["Done."])
    with serving(backend, thinking_budget=3, thinking="off") as proxy:
        message = proxy.choice(reasoning_effort="high", chat_template_kwargs={"enable_thinking": True})["message"]
    assert (message["reasoning_content"], message["content"]) == ("hm.hm.", "Done.")
    assert backend.requests[0]["prompt"].endswith("assistant\n")
    with serving(backend, thinking="on") as proxy:
        proxy.choice(reasoning_effort="none")
    assert backend.prompt.endswith("<think>\n")


def test_a_request_waits_with_keep_alives_takes_a_stream_and_ends_with_its_client():
    port = processes.free_port()
    flags = {"backend_url": f"http://127.0.0.1:{port}", "max_streams": 1, "keep_alive_interval": 0.05}
    with serving(ready=False, **flags) as proxy:
        assert proxy.error() == (503, "model_not_ready")
        with pytest.raises(httpx.ReadTimeout):
            proxy.http.post(CHAT, json={"messages": HELLO}, timeout=0.3)
        eventually(lambda: "open_streams 0" in proxy.http.get("/metrics").text)
        with proxy.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as response:
            lines = response.iter_lines()
            next(line for line in lines if '"delta":{}' in line)
            assert proxy.error() == (503, "too_many_streams")
            with FakeBackend(port=port):
                assert "Fine." in "".join(lines)


@pytest.mark.parametrize(("template", "status"), [(templates.TOOLS, 200), ("other" + templates.TOOLS, 503)])
@pytest.mark.slow
def test_an_answer_continues_after_a_restart_unless_the_model_is_another(template, status):
    port = processes.free_port()
    with serving(backend_url=f"http://127.0.0.1:{port}", ready=False) as proxy, ThreadPoolExecutor(1) as pool:
        with FakeBackend(port=port) as backend:
            backend.say(["word "] * 1000, pause=0.02)
            asked = pool.submit(proxy.http.post, CHAT, json={"messages": HELLO})
            eventually(lambda: backend.scripts[0].sent > 2)
        proxy.until_ready(503)
        with FakeBackend(port=port, template=template) as backend:
            assert asked.result().status_code == status
    if status == 200:
        content = asked.result().json()["choices"][0]["message"]["content"]
        assert content == backend.requests[0]["prompt"].rpartition("assistant\n")[2] + "Fine."


@pytest.mark.slow
def test_a_backend_that_is_loading_is_waited_for_as_long_as_the_setting_says(backend):
    with serving(backend, backend_wait=1) as proxy:
        backend.scripts = [Script([], status=503), Script([], status=502), Script(["Fine."])]
        assert proxy.choice()["message"]["content"] == "Fine."
        backend.say("", status=503)
        assert proxy.http.post(CHAT, json={"messages": HELLO}).json()["error"]["code"] == "backend_busy"


def test_an_agent_is_told_when_the_context_length_truncates_its_answer():
    with FakeBackend(context=300) as backend, serving(backend) as proxy:
        backend.say(["a"] * 1000)
        body = {"messages": HELLO, "max_tokens": 32_000}
        assert proxy.http.post(CHAT, json=body).json()["error"]["code"] == "context_length_exceeded"
        assert proxy.events(CHAT, **body)[-1]["error"]["code"] == "context_length_exceeded"
        assert proxy.choice(**body)["finish_reason"] == "length"
        assert proxy.events(CHAT, max_tokens=50)[-1]["choices"][0]["finish_reason"] == "length"
        backend.say(["a"] * 5, finish="length")  # the engine's own limit
        assert proxy.events(CHAT, **body)[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.slow
def test_each_further_generation_is_in_the_metrics_the_log_and_the_capture(backend, tmp_path, capsys):
    backend.scripts = [Script(tokens(ABANDONED)), Script([REST[:4]], finish=None), Script([REST])]
    with processes.proxy("--backend-url", backend.url, "--capture-dir", tmp_path) as server:
        proxy = Clients(server.url)
        proxy.events(CHAT, tools=TOOLS)
        (capture,) = eventually(lambda: [*tmp_path.glob("*.json")])
        assert "again=malformed_call,malformed_call" in server.log
        assert 'extra_generations_total{cause="malformed_call",model="fake"} 2' in proxy.http.get("/metrics").text
    saved = json.loads(capture.read_text())
    assert (saved["version"], saved["model"], saved["raw"]) == (3, "fake", ABANDONED)
    assert saved["time"]
    assert saved["prompt"] + ABANDONED[: saved["rewinds"][1]["keep"]] == backend.requests[2]["prompt"]
    assert main(["parse", str(capture), "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert replayed["tool_calls"] == [{"name": "weather", "arguments": '{"city": "Oslo"}'}]
    assert [one["outcome"] for one in replayed["rewinds"]] == ["failed", "helped"]


def test_a_retried_turn_is_remembered_as_its_final_text(proxy, backend):
    backend.say("<think>A plan.</think>" + ABANDONED.replace(": ", ":"), REST, "Fine.")
    message = proxy.http.post(CHAT, json={"messages": HELLO, "tools": TOOLS}).json()["choices"][0]["message"]
    (made,), first = message["tool_calls"], backend.requests[0]["prompt"]
    turn = [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "tool_call_id": made["id"], "content": "ok"}]
    proxy.choice(messages=[*HELLO, *turn], tools=TOOLS)
    assert backend.prompt.startswith(backend.requests[1]["prompt"] + REST)
    assert "A plan." in backend.prompt[len(first) :]


def test_a_capture_of_version_1_replays_with_its_retries(tmp_path, capsys):
    retry = {"cause": "malformed_call", "bridge": "Again.", "start": "turn", "finish": None, "raw": call()[:20]}
    later = [retry, {"cause": "resume", "bridge": "", "start": None, "finish": "stop", "raw": call()[20:]}]
    capture = {"capture": "toolcall-proxy", "version": 1, "format": "hermes", "tools": {"weather": WEATHER}}
    (tmp_path / "c.json").write_text(json.dumps(capture | {"finish": "stop", "raw": ABANDONED, "later": later}))
    assert main(["parse", str(tmp_path / "c.json"), "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert (replayed["content"], [(one["cause"], one["tool_calls"]) for one in replayed["tries"]]) == (
        ABANDONED,
        [("malformed_call", [{"name": "weather", "arguments": '{"city": "Oslo"}'}])],
    )


def test_a_capture_of_one_generation_replays(tmp_path, capsys):
    capture = {"capture": "toolcall-proxy", "version": 1, "format": "hermes", "reasoning_parser": "auto"}
    capture |= {"end_tokens": ["<|im_end|>"], "start": "reasoning", "tools": {"weather": WEATHER}, "finish": "stop"}
    (tmp_path / "c.json").write_text(json.dumps(capture | {"raw": f"Hm.</think>{call()}", "prompt": "Hi"}))
    assert main(["parse", str(tmp_path / "c.json"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "format": "hermes",
        "reasoning": "Hm.",
        "content": "",
        "tool_calls": [{"name": "weather", "arguments": '{"city": "Oslo"}'}],
        "repairs": [],
        "finish_reason": "tool_calls",
    }


def test_an_overflow_on_resuming_is_an_error_for_an_agent_and_a_cut_for_others(proxy, backend):
    overflow = Script([], status=400, error="This model's maximum context length is 9 tokens.")
    backend.scripts = [Script(["Half"], finish=None), overflow]
    assert proxy.http.post(CHAT, json={"messages": HELLO}).json()["error"]["code"] == "context_length_exceeded"
    backend.scripts = [Script(["Half"], finish=None), overflow]
    choice = proxy.choice()
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Half", "length")
