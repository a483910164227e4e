"""Request fields that only an engine knows, token ids among them."""

import json

import pytest

from tests.support.backend import END_TOKEN, PLACEHOLDER, FakeBackend
from tests.support.pictures import VISION_TEMPLATE, image
from tests.support.proxy import HELLO, TOOLS, WEATHER, call, serving

RAW = "<think>Hm.</think>On it.\n" + call("Tromsø")


def spelled(ids):
    """The mock backend's token ids are code points."""
    return "".join(map(chr, ids))


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        ("llamacpp", {"repeat_penalty": 1.25, "cache_prompt": False, "lora": [{"id": 0, "scale": 0.5}]}),
        ("sglang", {"stop_regex": "x+", "extra_key": "a"}),
        ("vllm", {"stream_interval": 4}),
    ],
)
def test_a_field_reaches_the_engine_that_knows_it(template_file, engine, fields):
    flags = {"chat_template": template_file, "sampling": '{"repetition_penalty": 1.1}'}
    with FakeBackend(engine) as backend, serving(backend, **flags) as proxy:
        for path, body in (("/v1/chat/completions", {"messages": HELLO}), ("/v1/responses", {"input": "Hi"})):
            others = {"unheard_of": 1, "prompt_embeds": "x", "n_predict": 1}
            assert proxy.http.post(path, json=body | fields | others).status_code == 200
            assert fields.items() <= backend.requests[-1].items()
            assert all(backend.requests[-1].get(name) != value for name, value in others.items())


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize(
    "field",
    [{"regex": "a"}, {"ebnf": "a"}, {"guided_choice": ["a"]}, {"structured_outputs": {"regex": "a"}}, {"lora": [{}]}],
)
def test_a_constraint_or_an_adapter_is_never_ignored(proxy, backend, path, field):
    response = proxy.http.post(path, json={"messages": HELLO} | field)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(*field)
    assert not backend.requests


@pytest.mark.parametrize(
    "field", [{"structured_outputs": {"json": WEATHER}}, {"guided_json": json.dumps(WEATHER)}, {"json_schema": WEATHER}]
)
def test_an_engines_field_for_a_schema_is_a_response_format(proxy, backend, field):
    backend.say('{"city": "Oslo"}')
    assert proxy.choice(**field)["message"]["content"] == '{"city": "Oslo"}'
    assert "city" in backend.requests[-1]["structured_outputs"]["structural_tag"]
    assert proxy.post(**field, response_format={"type": "json_object"}).status_code == 400


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_token_ids_spell_the_prompt_and_the_raw_text(template_file, engine):
    ask = {"tools": TOOLS, "return_token_ids": True, "n": 2}
    with FakeBackend(engine) as backend, serving(backend, chat_template=template_file) as proxy:
        backend.say(RAW)
        unstreamed = proxy.post(**ask).json()
        assert [spelled(choice["token_ids"]) for choice in unstreamed["choices"]] == [RAW + END_TOKEN] * 2
        assert spelled(unstreamed["prompt_token_ids"]) == backend.prompt
        chunks = proxy.events(**ask, tool_call_delivery="atomic")
        for index in (0, 1):
            first, *rest = (chunk for chunk in chunks if chunk["choices"][0]["index"] == index)
            assert first["choices"][0]["delta"]["role"]
            assert spelled(first["prompt_token_ids"]) == backend.prompt
            assert spelled(id for chunk in rest for id in chunk["choices"][0].get("token_ids", ())) == RAW + END_TOKEN
        assert "token_ids" not in proxy.post(return_token_ids=False).text


def test_the_first_chunk_has_the_prompts_ids_however_long_it_takes(backend):
    with serving(backend, keep_alive_interval=0.05) as proxy:
        backend.say(call(), pause=0.02)
        assert spelled(proxy.events(tools=TOOLS, return_token_ids=True)[0]["prompt_token_ids"]) == backend.prompt


def test_token_ids_turn_interventions_off(proxy, backend):
    backend.say(bad := call(7), call())
    choice = proxy.choice(tools=TOOLS, tool_call_delivery="verified", return_token_ids=True, interventions=[])
    assert (spelled(choice["token_ids"]), len(backend.requests)) == (bad + END_TOKEN, 1)
    for field in ({"interventions": ["mend"]}, {"thinking_token_budget": 5}):
        assert proxy.post(return_token_ids=True, **field).json()["error"]["param"] == "return_token_ids"


@pytest.mark.parametrize(
    ("engine", "server", "path"),
    [
        ("llamacpp", {}, "/v1/chat/completions"),
        ("vllm", {"ignores_token_ids": True}, "/v1/chat/completions"),
        ("vllm", {}, "/v1/messages"),
    ],
)
def test_token_ids_are_refused_where_there_are_no_true_ones(engine, server, path):
    with FakeBackend(engine, server=server) as backend, serving(backend) as proxy:
        response = proxy.http.post(path, json={"messages": HELLO, "return_token_ids": True, "stream": True})
        assert response.status_code == 400
        assert "return_token_ids" in response.text


@pytest.mark.parametrize(("engine", "penalty"), [("vllm", 0.5), ("sglang", None)])
def test_a_turn_with_an_image_has_the_models_penalties_and_no_token_ids(tmp_path, engine, penalty):
    (tmp_path / "chat_template.jinja").write_text(VISION_TEMPLATE)
    (tmp_path / "generation_config.json").write_text('{"presence_penalty": 0.5}')
    with (
        FakeBackend(engine, supports_images=True, server={"enable_scale_out": True}) as backend,
        serving(backend, chat_template=str(tmp_path)) as proxy,
    ):
        messages = [{"role": "user", "content": [image()]}]
        proxy.choice(messages=messages)
        assert PLACEHOLDER in backend.prompt
        assert backend.requests[-1]["sampling_params"].get("presence_penalty") == penalty
        assert proxy.error(messages=messages, return_token_ids=True) == (400, "unsupported_parameter")
