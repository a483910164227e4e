"""Behaviour that is specific to one engine: loading, health routes, token limits and sampling defaults."""

import json

import httpx
import huggingface_hub
import pytest

from tests.support import templates
from tests.support.backend import EOS, TGI_ROUND, FakeBackend, tokens
from tests.support.prompting import result, say
from tests.support.proxy import HELLO, TOOLS, WEATHER, call, eventually, serving

DEFAULTS = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.1, "do_sample": True, "eos_token_id": [1, 2]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates.TOOLS}))
    (tmp_path / "generation_config.json").write_text(json.dumps(DEFAULTS))
    return str(tmp_path)


def card(proxy):
    return proxy.http.get("/v1/models").json()["data"][0]


def sampling(backend):
    body = backend.requests[-1]
    return {name: value for name, value in body.get("parameters", body).items() if name in [*DEFAULTS][:4]}


def wait_for_health_check(backend):
    """Wait until one health check has run from start to end."""
    backend.paths.clear()
    eventually(lambda: backend.paths.count("/v1/models") >= 2)


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr("toolcall_proxy.models.served._POLL_SECONDS", 0.05)


def test_a_router_loads_its_model_for_a_request_and_never_for_a_health_check():
    with FakeBackend("llamacpp", server={"router": True}) as backend, serving(backend) as proxy:
        for loads in (0, 1):
            wait_for_health_check(backend)
            assert (backend.loads, proxy.http.get("/ready").status_code, card(proxy)["id"]) == (loads, 200, "fake")
            assert proxy.choice()["message"]["content"] == "Fine."
            backend.unload()  # A router does this to make room for another model.
        assert backend.loads == 2


def test_a_router_that_loads_nothing_on_request_is_ready_once_its_model_is_loaded():
    server = {"router": True, "models_autoload": False}
    with FakeBackend("llamacpp", server=server) as backend, serving(backend, ready=False) as proxy:
        assert "has not loaded fake" in proxy.post().json()["error"]["message"]
        assert proxy.http.get("/ready").status_code == 503
        backend.loaded = True
        proxy.until_ready()


@pytest.mark.parametrize(("parameters", "before"), [("", None), ('stop "x"\nnum_ctx        4000', 4000)])
def test_ollama_reports_its_context_in_the_modelfile_or_once_it_has_loaded(folder, parameters, before):
    with (
        FakeBackend("ollama", context=4000, server={"parameters": parameters}) as backend,
        serving(backend, chat_template=folder) as proxy,
    ):
        wait_for_health_check(backend)
        assert (backend.loads, card(proxy).get("context_window")) == (0, before)
        proxy.choice()
        eventually(lambda: card(proxy).get("context_window") == 4000)


@pytest.mark.parametrize(
    ("engine", "route"), [("vllm", "/health"), ("llamacpp", "/health"), ("tgi", "/health"), ("sglang", "/ready")]
)
def test_health_is_asked_where_that_costs_the_engine_nothing(folder, engine, route):
    with FakeBackend(engine) as backend, serving(backend, chat_template=folder) as proxy:
        wait_for_health_check(backend)
        assert set(backend.paths) == {"/v1/models", route}
        backend.well = False
        proxy.until_ready(503)


def test_a_plain_server_is_asked_for_its_models_alone(folder):
    with FakeBackend("openai") as backend, serving(backend, chat_template=folder):
        wait_for_health_check(backend)
        assert set(backend.paths) == {"/v1/models"}


@pytest.mark.parametrize("server", [{"draft_tokens": 64}, {"max_total_tokens": 900}])
def test_sglang_gets_a_limit_within_its_real_capacity(folder, server):
    with FakeBackend("sglang", server=server) as backend, serving(backend, chat_template=folder) as proxy:
        assert proxy.choice()["message"]["content"] == proxy.choice(max_tokens=10**6)["message"]["content"] == "Fine."
        assert len(backend.requests) == 2


@pytest.mark.parametrize(("server", "sent"), [({}, -5), ({"schedule_low_priority_values_first": True}, 5)])
def test_a_lower_priority_is_sooner_on_sglang_too(folder, server, sent):
    with FakeBackend("sglang", server=server) as backend, serving(backend, chat_template=folder) as proxy:
        proxy.choice(priority=5)
        assert backend.requests[-1]["priority"] == sent


@pytest.mark.parametrize(("engine", "name"), [("vllm", "tuned"), ("sglang", "fake:tuned")])
def test_an_adapter_has_the_length_and_the_template_of_its_base(folder, engine, name):
    with (
        FakeBackend(engine, adapters=["tuned"], root=folder, template="") as backend,
        serving(backend, backend_model=["tuned"]) as proxy,
    ):
        backend.say(["a"] * 4200)
        assert proxy.choice()["message"]["content"] == "a" * 4200
        assert backend.requests[-1]["model"] == name
        assert backend.prompt.startswith("<|im_start|>")


@pytest.mark.parametrize(
    ("engine", "server", "expected"),
    [
        ("sglang", {}, {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.1}),
        ("sglang", {"sampling_defaults": "openai"}, {}),
        ("sglang", {"sampling_defaults": "openai", "preferred_sampling_params": {"top_k": 7}}, {"top_k": 7}),
        ("tgi", {}, {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
        ("vllm", {}, {}),
    ],
)
def test_the_models_defaults_are_sent_where_the_engine_would_ignore_them(folder, engine, server, expected):
    with FakeBackend(engine, root=folder, server=server) as backend, serving(backend) as proxy:
        proxy.choice()
        assert sampling(backend) == expected


def test_the_request_and_the_setting_win_over_the_models_defaults(folder):
    flags = {"chat_template": folder, "sampling": '{"top_k": 5, "top_p": 0.5}'}
    with FakeBackend("sglang") as backend, serving(backend, **flags) as proxy:
        proxy.choice(top_p=0.1, temperature=0)
        assert sampling(backend) == {"temperature": 0, "top_p": 0.1, "top_k": 5, "min_p": 0.1}


def test_a_broken_generation_config_is_named_and_left_out(folder, tmp_path, caplog):
    (tmp_path / "generation_config.json").write_text('{"top_p": 7}')
    with FakeBackend("sglang", root=folder) as backend, serving(backend) as proxy:
        proxy.choice()
    assert sampling(backend) == {}
    assert "generation_config.json: top_p" in caplog.text


@pytest.mark.parametrize("engine", ["tgi", "sglang"])
def test_the_hub_is_asked_for_the_revision_that_is_served(folder, tmp_path, monkeypatch, engine):
    not_found = httpx.Response(404, request=httpx.Request("GET", "/"))

    def download(model, name, revision):
        if (model, revision) != ("maker/model", "abc123") or not (tmp_path / name).exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError(name, response=not_found)
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with FakeBackend(engine, root="maker/model", server={"revision": "abc123"}) as backend, serving(backend) as proxy:
        proxy.choice()
        assert backend.prompt.startswith("<|im_start|>")
        assert sampling(backend)["top_k"] == 20


@pytest.fixture
def tgi(folder):
    with FakeBackend("tgi") as backend, serving(backend, chat_template=folder) as proxy:
        yield backend, proxy


def forced_arguments(proxy, parameters):
    tool = {"type": "function", "function": {"name": "note", "parameters": parameters}}
    message = proxy.choice(tools=[tool], tool_choice=tool, interventions=[])["message"]
    assert message["content"] is None
    return message["tool_calls"][0]["function"]["arguments"]


@pytest.mark.parametrize(
    "text", [{"type": "string"}, {"type": ["string", "null"]}, {"type": "string", "format": "uri"}]
)
def test_tgi_is_constrained_to_strings_that_may_hold_any_escape(tgi, text):
    backend, proxy = tgi
    backend.say(written := r'{"text": "a\n\tb\u00e9"}')
    assert forced_arguments(proxy, {"properties": {"text": text}}) == written
    assert "grammar" in backend.requests[-1]["parameters"]


def test_on_tgi_a_key_with_an_umlaut_keeps_no_character_out_of_a_string(tgi):
    backend, proxy = tgi
    backend.say(written := '{"größe": "für"}')
    assert forced_arguments(proxy, {"properties": {"größe": {"type": "string"}}}) == written


@pytest.mark.parametrize(
    "parameters", [{"type": "object"}, {"properties": {"any": {}}}, {"properties": {"any": {"$ref": "#"}}}]
)
def test_tgi_gets_no_constraint_for_values_that_nest_without_limit(tgi, parameters):
    backend, proxy = tgi
    backend.say('{"any": {}}}\n</tool_call>')
    assert forced_arguments(proxy, parameters) == '{"any": {}}'
    assert "grammar" not in backend.requests[-1]["parameters"]


def test_tgi_without_grammar_support_still_makes_a_forced_call(folder):
    with (
        FakeBackend("tgi", server={"disable_grammar_support": True}) as backend,
        serving(backend, chat_template=folder) as proxy,
    ):
        backend.say('{"city": "Oslo"}}\n</tool_call>')
        assert forced_arguments(proxy, WEATHER) == '{"city": "Oslo"}'


def test_tgis_limit_for_prompts_is_the_context_and_an_answer_may_pass_it(folder):
    with (
        FakeBackend("tgi", context=900, server={"max_input_tokens": 299}) as backend,
        serving(backend, chat_template=folder) as proxy,
    ):
        assert proxy.http.get("/v1/models").json()["data"][0]["max_model_len"] == 300
        assert "length is 300 tokens" in proxy.post(messages=[say("user", "a" * 400)]).text
        backend.say(["a"] * 1000)
        assert len(proxy.choice(max_tokens=500)["message"]["content"]) == 500
        assert proxy.post(max_tokens=1000).json()["usage"]["total_tokens"] == 899


def test_tgi_renders_only_text_and_the_proxy_writes_the_tools_and_calls():
    with FakeBackend("tgi") as backend, serving(backend, chat_template="backend") as proxy:
        backend.say(call())
        made = proxy.choice(tools=TOOLS)["message"]
        proxy.choice(tools=TOOLS, messages=[*HELLO, made, result(made["tool_calls"][0]["id"], "Sunny")])
        assert backend.prompt.startswith("ENGINE")
        assert all(text in backend.prompt for text in ("The weather.", call(), "Sunny"))


@pytest.mark.parametrize(
    ("server", "forms"),
    [
        ({}, ["structural_tag"]),
        ({"rust_frontend": True}, ["structural_tag"]),
        ({"version": "0.33.0rc1"}, ["structural_tag"]),
        ({"pages": {"/version": None}}, ["structural_tag"]),
        ({"version": "0.32.0"}, ["grammar"]),
        ({"version": "0.11.0"}, ["grammar"]),
        ({"guidance": True}, ["structural_tag", "grammar"]),
    ],
)
def test_vllm_gets_a_grammar_in_the_form_that_allows_special_tokens(server, forms):
    with FakeBackend(server=server) as backend, serving(backend) as proxy:
        backend.say(["<tool_call>", call().removeprefix("<tool_call>")])
        assert proxy.choice(tools=TOOLS, tool_choice="required")["finish_reason"] == "tool_calls"
        assert [form for body in backend.requests for form in body["structured_outputs"]] == forms


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_thinking_budget_is_in_the_engines_tokens(engine, template_file):
    with FakeBackend(engine) as backend, serving(backend, chat_template=template_file) as proxy:
        backend.say(["Hm, so. "] * 200, ["Done."], tokens_per_piece=4)
        answer = proxy.post(reasoning_effort="high", thinking_token_budget=100).json()
        assert answer["choices"][0]["message"]["reasoning_content"].count("Hm") == 25
        assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == 100
        proxy.choice(reasoning_effort="high")
        assert backend.requests[-1]["stream_options"] == {"include_usage": True}


def test_a_long_value_outlasts_tgis_round(tgi):
    backend, proxy = tgi
    pieces = ['{"city": "', *["a"] * 1500, '"}']
    backend.say(pieces, pieces[TGI_ROUND:] + tokens("}\n</tool_call>"))
    message = proxy.choice(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "a" * 1500}
    assert ["grammar" in body["parameters"] for body in backend.requests] == [True, False]


def test_tgis_overshoot_is_cut(tgi):
    backend, proxy = tgi
    backend.say(["a"] * 3000)
    answer = proxy.post(max_tokens=1100).json()
    (choice,) = answer["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("a" * 1100, "length")
    assert answer["usage"]["completion_tokens"] == 1100


@pytest.mark.parametrize("limit", [TGI_ROUND, None])
def test_tgis_answer_ends_at_an_eos_that_is_the_last_token_of_a_round(tmp_path, limit):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates.TOOLS, "eos_token": EOS}))
    with FakeBackend("tgi") as backend, serving(backend, chat_template=str(tmp_path)) as proxy:
        backend.say([*["a"] * (TGI_ROUND - 1), EOS, "The next round."])
        choice = proxy.choice(max_tokens=limit)
        assert (choice["message"]["content"], choice["finish_reason"]) == ("a" * (TGI_ROUND - 1), "stop")


def test_tgis_payload_limit_is_named(tgi):
    _, proxy = tgi
    response = proxy.post(messages=[{"role": "user", "content": "x" * 2_100_000}])
    assert response.status_code == 400
    assert "--payload-limit" in response.text


def test_tgi_reaches_a_limit_where_a_further_full_round_would_not_fit(folder):
    with FakeBackend("tgi", context=2000) as backend, serving(backend, chat_template=folder) as proxy:
        backend.say(["a"] * 3000)
        assert proxy.choice(max_tokens=1500)["message"]["content"] == "a" * 1500


def test_tgi_gets_no_more_stop_strings_than_it_takes(tmp_path):
    (tmp_path / "t.jinja").write_text(templates.TOOLS)  # with no EOS token named, <|im_end|> is a stop string
    with (
        FakeBackend("tgi", server={"max_stop_sequences": 0}) as backend,
        serving(backend, chat_template=str(tmp_path / "t.jinja")) as proxy,
    ):
        script = backend.say(["Fine.", "<|im_", "end|>", *["More."] * 500], pause=0.01)
        answer = proxy.post().json()
        assert (answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]) == ("Fine.", 3)
        assert script.abandoned.wait(10)
