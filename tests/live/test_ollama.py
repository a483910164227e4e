"""Run by `make test-ollama`."""

import json

import pytest

from examples.local import downloads, processes
from tests.live.servers import ollama, ollama_create
from tests.live.test_llamacpp import CITY, QUESTION, TOOLS
from tests.support import templates
from tests.support.proxy import TOOLS as WEATHER_TOOLS
from tests.support.proxy import Clients, eventually

# Ollama takes a model with such a template for one that thinks.
THINKING = "{{ range .Messages }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}{{ end }}"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    source = f"FROM {downloads.smollm2()}\n"
    models = {"smol": source + "PARAMETER num_ctx 1024", "thinker": source + f'TEMPLATE "{THINKING}"'}
    with ollama(tmp_path_factory.mktemp("ollama"), **models) as server:
        yield server


@pytest.fixture(scope="module")
def live(engine):
    with processes.proxy("--backend-url", engine.url, "--backend-model", "smol") as server:
        assert "backend ollama" in server.log
        yield Clients(server.url)


def context(proxy):
    return proxy.http.get("/v1/models").json()["data"][0].get("context_window")


def test_a_thinking_model_is_loaded_only_by_a_request_and_keeps_its_reasoning(engine, tmp_path):
    (tmp_path / "t.jinja").write_text(templates.TOOLS)
    flags = "--backend-model", "thinker", "--chat-template", tmp_path / "t.jinja"
    with processes.proxy("--backend-url", engine.url, *flags) as server:
        proxy = Clients(server.url)
        assert (Clients(engine.url).http.get("/api/ps").json()["models"], context(proxy)) == ([], None)
        choice = proxy.choice(messages=QUESTION, reasoning_effort="high", temperature=0, max_tokens=4)
        assert choice["message"]["reasoning_content"]
        assert eventually(lambda: context(proxy)) == 4096


def test_two_models_need_only_the_address_and_follow_their_files(tmp_path):
    smol, granite = (f"FROM {file}\nPARAMETER num_ctx 1024" for file in (downloads.smollm2(), downloads.granite()))
    with (
        ollama(tmp_path, smol=smol, granite=granite) as engine,
        processes.proxy("--backend-url", engine.url) as server,
    ):
        proxy = Clients(server.url)

        def prompt_tokens(name):
            messages = [{"role": "system", "content": "Answer within 1000 words."}, *QUESTION]
            return proxy.post(model=name, messages=messages, max_tokens=1).json()["usage"]["prompt_tokens"]

        cards = proxy.http.get("/v1/models").json()["data"]
        assert {card["id"]: card["context_window"] for card in cards} == {"granite:latest": 1024, "smol:latest": 1024}
        assert proxy.error(model="other") == (404, "model_not_found")
        assert Clients(engine.url).http.get("/api/ps").json()["models"] == []

        question = [{"role": "user", "content": "What is the weather in Paris?"}]
        message = proxy.choice(model="granite", messages=question, tools=WEATHER_TOOLS, temperature=0)["message"]
        (call,) = (call["function"] for call in message["tool_calls"])
        assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Paris"})
        # With the other model's template, the special tokens would count as text.
        assert proxy.post(model="smol", messages=QUESTION, max_tokens=1).json()["usage"]["prompt_tokens"] == 37
        assert prompt_tokens("granite") != prompt_tokens("smol")

        ollama_create(engine, tmp_path, "granite", smol)
        eventually(lambda: prompt_tokens("granite") == prompt_tokens("smol"))


def test_the_context_is_the_modelfiles(live):
    assert context(live) == 1024


def test_a_stream_ends_with_usage(live):
    *chunks, last = live.events(messages=QUESTION, max_tokens=3, stream_options={"include_usage": True})
    assert (chunks[-1]["choices"][0]["finish_reason"], last["usage"]["completion_tokens"]) == ("length", 3)
    assert last["usage"]["prompt_tokens"] == 37  # the template is applied once


@pytest.mark.parametrize("others", [[], [{"function": {"name": "time", "parameters": CITY, "strict": True}}]])
def test_a_forced_call(live, others):
    (call,) = live.choice(messages=QUESTION, tools=TOOLS + others, tool_choice="required", max_tokens=200)["message"][
        "tool_calls"
    ]
    assert json.loads(call["function"]["arguments"])["city"] in ("Paris", "Oslo")


def test_a_json_answer(live):
    format = {"type": "json_schema", "json_schema": {"schema": CITY}}
    assert json.loads(live.choice(messages=QUESTION, response_format=format)["message"]["content"])["city"] in (
        "Paris",
        "Oslo",
    )


def test_a_long_prompt_is_refused_and_not_cut(live):
    assert live.error(messages=[{"role": "user", "content": "word " * 3000}]) == (400, "context_length_exceeded")
