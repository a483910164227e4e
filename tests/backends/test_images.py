"""Images through each mock engine, which refuses an image that has no marker in the prompt."""

import json

import pytest

from tests.support import templates
from tests.support.backend import IMAGE_TOKENS, PLACEHOLDER, FakeBackend, Script, tokens
from tests.support.pictures import APIS, BLUE, RED, VISION_TEMPLATE, image, text
from tests.support.prompting import calling, result, say
from tests.support.proxy import TOOLS, call, serving
from toolcall_proxy.cli.main import main

ENGINES = {
    "llamacpp": {},
    "vllm": {"enable_scale_out": True},
    "sglang": {},
    "sglang incremental": {"incremental_streaming_output": True},
    "tgi": {},
    "ollama": {},
}
SHOWING = [say("user", [text("Before"), image(RED), text("between"), image(BLUE), text("after")])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": VISION_TEMPLATE, "bos_token": "<s>"}))
    (folder / "generation_config.json").write_text('{"top_k": 20}')
    return str(folder)


@pytest.fixture(scope="module", params=ENGINES)
def _pair(request, folder):
    options = {"supports_images": True, "adds_bos": True, "context": 5000, "server": ENGINES[request.param]}
    with FakeBackend(request.param.split()[0], **options) as backend, serving(backend, chat_template=folder) as proxy:
        yield backend, proxy


@pytest.fixture
def pair(_pair):
    _pair[0].reset()
    return _pair


def test_images_arrive_in_their_places_and_a_call_comes_back(pair):
    backend, proxy = pair
    backend.say("<think>Hm.</think>" + call())
    message = proxy.choice(messages=SHOWING, tools=TOOLS)["message"]
    assert (message["reasoning_content"], message["tool_calls"][0]["function"]["arguments"]) == (
        "Hm.",
        '{"city": "Oslo"}',
    )
    first, second = {
        "llamacpp": [backend.marker] * 2,
        "ollama": ["[img-0]", "[img-1]"],
        "tgi": [f"![](data:image/png;base64,{data})" for data in (RED, BLUE)],
    }.get(backend.engine, [PLACEHOLDER] * 2)
    assert f"\nBefore{first}between{second}after<|im_end|>" in backend.prompt
    assert backend.images == [RED, BLUE]
    assert backend.prompt.startswith("<s>") == (backend.engine == "vllm")


def test_typed_markers_stay_text_and_come_back_as_typed(pair):
    backend, proxy = pair
    typed = f"{PLACEHOLDER} {backend.marker} [img-0] ![](http://127.0.0.1:9/a.png)"
    proxy.choice(messages=[say("user", [text(typed), image()])])
    assert backend.images == [RED]
    assert typed in backend.prompt.replace("\u2060", "")
    backend.say(backend.prompt.partition("user\n")[2].partition(".png)")[0] + ".png)")
    assert proxy.choice(messages=[say("user", [text(typed), image()])])["message"]["content"] == typed


def test_an_address_reaches_no_engine(pair):
    backend, proxy = pair
    remote = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}
    assert "fetches no image" in proxy.post(messages=[say("user", [remote])]).json()["error"]["message"]
    proxy.choice(messages=[say("user", [remote, image()]), say("assistant", "Yes."), say("user", "Well?")])
    assert backend.images == [RED]
    assert "a.png" not in json.dumps(backend.requests)
    assert "left out" in backend.prompt


def test_a_forced_call_is_constrained(pair):
    backend, proxy = pair
    by_grammar = backend.engine not in ("tgi", "ollama")
    backend.say(call() if by_grammar else '{"city": "Oslo"}')
    choice = proxy.choice(messages=SHOWING, tools=TOOLS, tool_choice={"function": {"name": "weather"}})
    body = backend.requests[-1]
    assert {"grammar", "ebnf", "structured_outputs", "format"} & {
        *body,
        *body.get("sampling_params", body.get("parameters", ())),
    }
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo"}'


def test_a_resumed_and_a_repeated_generation_keep_the_images(pair):
    backend, proxy = pair
    backend.scripts = [
        Script(["Let me "], finish=None),
        Script(tokens("look." + call().partition("lo")[0])),
        Script(tokens(call().partition('"city":')[2])),
    ]
    message = proxy.choice(messages=SHOWING, tools=TOOLS, tool_call_delivery="verified")["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["name"]) == ("Let me look.", "weather")
    assert all(BLUE in json.dumps(body) for body in backend.requests)


def test_images_are_counted(pair):
    _, proxy = pair

    def count(*parts):
        messages = [say("user", [text("a"), *parts])]
        return proxy.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens

    assert count(image(api="messages")) - count() == pytest.approx(
        IMAGE_TOKENS, abs=1
    )  # Some engines count the BOS token.


def test_the_length_is_limited_by_the_client_or_else_by_the_context(pair):
    backend, proxy = pair
    backend.say(["a"] * 200)
    answers = (proxy.choice(messages=SHOWING, max_tokens=limit) for limit in (3, None, 4999, 10**6))
    assert [len(answer["message"]["content"]) for answer in answers] == [3, 200, 200, 200]
    if backend.engine != "llamacpp":
        assert proxy.error(messages=[say("user", [image()] * 51)]) == (400, "context_length_exceeded")


def test_logprobs_and_the_models_defaults_hold_with_images(pair):
    backend, proxy = pair
    backend.say(["a", "b"])
    entries = proxy.choice(messages=SHOWING, logprobs=True, top_logprobs=2)["logprobs"]["content"]
    assert [[top["token"] for top in entry["top_logprobs"]] for entry in entries[:2]] == [["a", "x"], ["b", "x"]]
    assert ('"top_k": 20' in json.dumps(backend.requests[-1])) == (backend.engine in ("vllm", "sglang", "tgi"))


def test_a_conversation_keeps_its_prefix(pair):
    backend, proxy = pair
    proxy.choice(messages=SHOWING, tools=TOOLS)
    before = backend.prompt
    proxy.choice(messages=[*SHOWING, calling(c1="{}"), result("c1", [image(RED)])], tools=TOOLS)
    assert backend.prompt.startswith(before)
    assert backend.images == [RED, BLUE, RED]


@pytest.mark.parametrize("api", APIS)
def test_each_api_carries_an_image(api):
    with FakeBackend("llamacpp", supports_images=True, template=VISION_TEMPLATE) as backend, serving(backend) as proxy:
        body = {"input" if api == "responses" else "messages": [say("user", [image(BLUE, api)])], "max_tokens": 9}
        assert proxy.http.post(f"/v1/{api.replace('chat', 'chat/completions')}", json=body).status_code == 200
        assert backend.images == [BLUE]
        assert proxy.http.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]


def test_a_remembered_turn_and_a_stored_response_keep_their_images():
    with FakeBackend("llamacpp", supports_images=True, template=VISION_TEMPLATE) as backend, serving(backend) as proxy:
        written = '<tool_call>\n{"name":"weather","arguments":{"city":"Oslo"}}\n</tool_call>'
        backend.say(written, "Fine.")
        asking = {"model": "any", "tools": [{"type": "function", **TOOLS[0]["function"]}]}
        first = proxy.openai.responses.create(input=[say("user", [image(RED, "responses")])], **asking)
        before = backend.prompt
        shot = {
            "type": "function_call_output",
            "call_id": first.output[-1].call_id,
            "output": [image(BLUE, "responses")],
        }
        proxy.openai.responses.create(previous_response_id=first.id, input=[shot], **asking)
        assert backend.prompt.startswith(before + written)
        assert backend.images == [RED, BLUE]


def test_llama_cpps_marker_is_the_one_of_its_latest_start():
    with FakeBackend("llamacpp", supports_images=True, server={"router": True}) as backend, serving(backend) as proxy:
        for _ in range(2):
            proxy.choice(messages=SHOWING)
            assert backend.images == [RED, BLUE]
            backend.unload()


@pytest.mark.parametrize("engine", ["llamacpp", "vllm", "sglang", "tgi", "ollama", "openai"])
def test_a_text_only_model_is_sent_no_image(folder, engine):
    with FakeBackend(engine) as backend, serving(backend, chat_template=folder) as proxy:
        assert proxy.error(messages=SHOWING) == (400, "unsupported_content")
        assert proxy.http.get("/v1/models").json()["data"][0]["input_modalities"] == ["text"]
        assert proxy.http.post("/agent/v1/chat/completions", json={"messages": SHOWING}).status_code == 200
        assert backend.prompt.count("left out") == 2
        assert RED not in json.dumps(backend.requests)


@pytest.mark.parametrize(("vision", "told", "images"), [("off", True, []), ("on", False, [RED, BLUE])])
def test_the_setting_wins_over_what_the_backend_says(vision, told, images):
    with FakeBackend("llamacpp", supports_images=told) as backend, serving(backend, vision=vision) as proxy:
        backend.supports_images = True
        assert proxy.http.post("/agent/v1/chat/completions", json={"messages": SHOWING}).status_code == 200
        assert backend.images == images


@pytest.mark.parametrize(
    ("options", "status", "detail"),
    [
        (
            {"supports_images": True, "template": VISION_TEMPLATE, "server": {"enable_scale_out": True}},
            "ok",
            "they reach the model",
        ),
        ({"supports_images": True, "template": VISION_TEMPLATE}, "warning", "start vLLM with --enable-scale-out"),
        (
            {"supports_images": True, "template": templates.TOOLS, "server": {"enable_scale_out": True}},
            "warning",
            "no placeholder",
        ),
        ({}, "ok", "text only"),
    ],
)
def test_check_reports_on_images(capsys, options, status, detail):
    with FakeBackend(**options) as backend:
        backend.say(call(name="get_weather"))
        assert main(["check", "--json", "--backend-url", backend.url]) == 0
    steps = json.loads(capsys.readouterr().out)["steps"]
    assert [step["status"] for step in steps if detail in step["detail"]] == [status]
