import json

import pytest

from tests.support import templates
from tests.support.backend import FakeBackend
from tests.support.proxy import TOOLS, call, eventually, serving

ENGINES = ["vllm", "llamacpp", "tgi", "sglang", "ollama", "openai"]


@pytest.fixture(scope="module", params=ENGINES)
def pair(request, tmp_path_factory):
    """The engine is detected. Its tokenizer adds a BOS, and so does the template."""
    file = tmp_path_factory.mktemp("model") / "tokenizer_config.json"
    file.write_text(json.dumps({"chat_template": "{{ bos_token }}" + templates.TOOLS, "bos_token": "<s>"}))
    with (
        FakeBackend(request.param, context=5000, adds_bos=True) as backend,
        serving(backend, chat_template=str(file)) as proxy,
    ):
        yield backend, proxy


def test_a_call_comes_through_with_its_special_tokens(pair):
    backend, proxy = pair
    backend.say("<think>Hm.</think>" + "word " * 20 + call())
    answer = proxy.post(tools=TOOLS, temperature=0, top_p=1).json()
    message, usage = answer["choices"][0]["message"], answer["usage"]
    assert message["content"].count("word") == 20
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(backend.prompt), len(backend.scripts[0].pieces))
    assert usage.get("prompt_tokens_details") == (None if backend.engine in ("tgi", "ollama") else {"cached_tokens": 3})
    if backend.engine != "openai":  # A plain server has no switch to keep them.
        assert (message["reasoning_content"], message["tool_calls"][0]["function"]["arguments"]) == (
            "Hm.",
            '{"city": "Oslo"}',
        )


def test_the_prompt_gets_one_bos(pair):
    backend, proxy = pair
    backend.say("Fine.")
    proxy.choice()
    assert backend.prompt.count("<s>") + backend.requests[-1].get("add_special_tokens", True) == 1


def test_the_length_limit_is_honoured_and_shrunk_to_fit(pair):
    backend, proxy = pair
    backend.say(["a"] * 9)
    assert proxy.choice(max_tokens=4)["finish_reason"] == "length"
    if backend.engine != "openai":  # A plain server does not report its context length.
        assert proxy.choice(max_tokens=10**6)["message"]["content"] == "a" * 9


def test_a_prompt_that_is_too_long_is_an_overflow(pair):
    backend, proxy = pair
    if backend.engine in ("llamacpp", "vllm"):
        backend.say("", status=400, error="the request exceeds the available context size")
    assert proxy.error(messages=[{"role": "user", "content": "x" * 6000}]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("fault", [{"finish": None}, {"error": "engine died"}, {"garbage": b"data: {nonsense\n\n"}])
def test_a_failure_is_never_a_clean_end(pair, fault):
    backend, proxy = pair
    backend.say("Half an", pause=0.01, **fault)
    assert proxy.post().status_code == 502
    stream = proxy.post(stream=True).text
    assert '"error":' in stream
    assert "[DONE]" not in stream
    assert '"finish_reason":"' not in stream


def test_logprobs_have_the_chat_shape(pair):
    backend, proxy = pair
    backend.say(["é"])
    chosen = {"token": "é", "logprob": -0.5, "bytes": [195, 169]}
    assert proxy.choice(logprobs=True, top_logprobs=1)["logprobs"]["content"][0] == chosen | {"top_logprobs": [chosen]}


def test_an_option_is_renamed_or_refused_by_name(pair):
    backend, proxy = pair
    backend.say("Fine.")
    assert proxy.post(presence_penalty=0, logit_bias={}, repetition_penalty=1).status_code == 200
    response = proxy.post(repetition_penalty=1.25)
    if backend.engine == "openai":
        assert (response.status_code, response.json()["error"]["param"]) == (400, "repetition_penalty")
    else:
        name = "repeat_penalty" if backend.engine in ("llamacpp", "ollama") else "repetition_penalty"
        assert f'"{name}": 1.25' in json.dumps(backend.requests[-1])


def test_a_client_that_leaves_stops_the_generation(pair):
    backend, proxy = pair
    script = backend.say(["word "] * 1000, pause=0.02)
    with proxy.http.stream(
        "POST", "/v1/chat/completions", json={"messages": [{"role": "user"}], "stream": True}
    ) as response:
        next(response.iter_lines())
    assert script.abandoned.wait(10)


def test_a_bos_that_the_backend_does_not_add_is_kept():
    with FakeBackend("llamacpp", template="{{ bos_token }}" + templates.PLAIN) as backend, serving(backend) as proxy:
        proxy.choice()
        assert backend.prompt.startswith("<s><|im_start|>")


def test_an_older_vllm_is_asked_to_count_and_that_is_remembered():
    with FakeBackend(trims_limit=False) as backend, serving(backend) as proxy:
        assert proxy.choice()["message"]["content"] == proxy.choice()["message"]["content"] == "Fine."
        assert len(backend.requests) == 3


def test_the_usual_request_is_one_round_trip(proxy, backend):
    proxy.choice(tools=TOOLS, parallel_tool_calls=False, stop="END")
    assert [path for path in backend.paths if path not in ("/v1/models", "/health")] == ["/v1/completions"]


def test_tgi_is_never_sent_a_markdown_image(template_file):
    with FakeBackend("tgi") as backend, serving(backend, chat_template=template_file) as proxy:
        backend.say("It was !\u2060[](x.png)")
        assert (
            proxy.choice(messages=[{"role": "user", "content": "![](x.png)"}])["message"]["content"]
            == "It was ![](x.png)"
        )
        assert "![](" not in backend.prompt


@pytest.mark.parametrize(("engine", "flags"), [("vllm", {}), ("llamacpp", {"chat_template": "backend"})])
def test_the_backend_renders_when_asked_or_when_no_template_is_found(engine, flags):
    with FakeBackend(engine, template="") as backend, serving(backend, **flags) as proxy:
        backend.say(call())
        assert (
            proxy.choice(tools=TOOLS, messages=[{"role": "user", "content": "<|assistant|>"}])["finish_reason"]
            == "tool_calls"
        )
        assert backend.prompt.startswith("ENGINE[")
        assert backend.prompt.count("<|assistant|>") == 1


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"models": ()}, "lists no models"),
        ({"engine": "ollama"}, "set --chat-template"),
        ({"engine": "tgi"}, "cannot render tools with its own; set --chat-template"),
        ({"key": "secret"}, "none was given; set --backend-api-key"),
    ],
)
def test_ready_says_what_is_missing(options, problem):
    with FakeBackend(**options) as backend, serving(backend, ready=False) as proxy:
        eventually(lambda: problem in proxy.http.get("/ready").text)
        assert proxy.error() == (503, "model_not_ready")


@pytest.mark.parametrize(("status", "seen"), [(400, 400), (429, 429), (503, 503), (401, 502), (500, 502), (307, 502)])
def test_a_refusal_gets_the_status_that_a_client_should_act_on(proxy, backend, status, seen):
    backend.say("", status=status, error="no")
    assert proxy.post(stream=True).status_code == seen
    assert "/elsewhere" not in backend.paths


def test_the_end_of_turn_token_is_a_stop_string(pair):
    backend, proxy = pair
    backend.say("Fine.")
    proxy.choice(stop="END")
    request = backend.requests[-1]
    told_of_eos = backend.engine in ("vllm", "llamacpp")  # These report the EOS token, and stop at it.
    stops = (request.get("parameters") or request.get("options") or request).get("stop", [])
    assert stops == ([] if told_of_eos else ["<|im_end|>"])


UNCLOSED_CALL = call().removesuffix("\n</tool_call>")  # A model that stops here has made the call.


@pytest.mark.parametrize("reason", ["abort", "error", "cancelled"])
def test_an_aborted_generation_is_a_failure(pair, reason):
    backend, proxy = pair
    backend.say(UNCLOSED_CALL, finish=reason)
    assert proxy.error(tools=TOOLS, interventions=[]) == (502, "backend_error")


@pytest.mark.parametrize("reason", ["max_tokens", "content_filter", "repetition", "none"])
def test_only_a_natural_end_completes_an_open_call(pair, reason):
    backend, proxy = pair
    backend.say(UNCLOSED_CALL, finish=reason)
    choice = proxy.choice(tools=TOOLS)
    assert choice["finish_reason"] == "length"
    assert not choice["message"].get("tool_calls")
    backend.say(UNCLOSED_CALL)
    assert proxy.choice(tools=TOOLS)["finish_reason"] == "tool_calls"


def test_ollamas_last_event_without_a_reason_is_a_failure(tmp_path):
    (file := tmp_path / "chat.jinja").write_text(templates.TOOLS)
    with FakeBackend("ollama") as backend, serving(backend, chat_template=str(file)) as proxy:
        backend.say(UNCLOSED_CALL, garbage=b'{"response": "", "done": true}\n', finish=None)
        assert proxy.error(tools=TOOLS, interventions=[]) == (502, "backend_error")


@pytest.mark.parametrize(("limit", "expected"), [("true", "length"), ("false", "tool_calls")])
def test_an_older_llamacpp_reports_its_limit_by_a_flag(limit, expected):
    with FakeBackend("llamacpp") as backend, serving(backend) as proxy:
        backend.say(
            UNCLOSED_CALL, garbage=f'data: {{"stop": true, "stopped_limit": {limit}}}\n\n'.encode(), finish=None
        )
        assert proxy.choice(tools=TOOLS)["finish_reason"] == expected
