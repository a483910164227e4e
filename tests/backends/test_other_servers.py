"""Routers, llama-cpp-python, mlx-lm, KoboldCpp and hosted APIs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.backend import FakeBackend
from tests.support.proxy import TOOLS, call, eventually, serving
from toolcall_proxy.core.errors import SetupError


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr("toolcall_proxy.models.served._POLL_SECONDS", 0.02)


@pytest.fixture
def plain(template_file):
    with FakeBackend("openai") as backend, serving(backend, chat_template=template_file) as proxy:
        yield backend, proxy


@pytest.fixture
def llama_cpp_python(template_file):
    with (
        FakeBackend("llama-cpp-python", context=5000) as backend,
        serving(backend, chat_template=template_file) as proxy,
    ):
        yield backend, proxy


def test_a_router_with_one_engine_down_is_ready():
    with (
        FakeBackend(server={"pages": {"/readiness": lambda: {"status": "ready"}}}) as backend,
        serving(backend) as proxy,
    ):
        backend.well = False
        eventually(lambda: backend.paths.count("/readiness") > 3)
        assert proxy.http.get("/ready").status_code == 200
        backend.server["pages"].clear()
        proxy.until_ready(503)


def test_llama_cpp_python_gets_one_request_at_a_time(llama_cpp_python):
    backend, proxy = llama_cpp_python
    backend.say(["a"] * 20, pause=0.01)
    with ThreadPoolExecutor() as pool:
        answers = [*pool.map(lambda _: proxy.post(interventions=[]).json(), range(3))]
    assert [answer["choices"][0]["message"]["content"] for answer in answers] == ["a" * 20] * 3
    assert {answer["usage"]["prompt_tokens"] for answer in answers} == {len(backend.prompt)}
    assert "/extras/tokenize/count" not in backend.paths[-backend.paths[::-1].index("/v1/completions") - 1 :]


def test_llama_cpp_python_is_free_again_after_a_client_leaves(llama_cpp_python):
    backend, proxy = llama_cpp_python
    script = backend.say(["a"] * 2000, "Fine.", pause=0.01)
    with proxy.openai.chat.completions.create(model="any", messages=[{"role": "user"}], stream=True) as stream:
        next(stream)
    assert script.abandoned.wait(10)
    assert proxy.choice()["message"]["content"] == "Fine."


def test_llama_cpp_pythons_overflow_is_named(llama_cpp_python):
    _, proxy = llama_cpp_python
    assert proxy.error(messages=[{"role": "user", "content": "x" * 6000}]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("path", ["models/m.gguf", "{folder}/models/m.gguf"])
def test_a_gguf_file_is_not_read_as_a_template(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/m.gguf").write_bytes(b"GGUF\xff")
    with (
        FakeBackend("llama-cpp-python", models=[path.format(folder=tmp_path)]) as backend,
        serving(backend, ready=False) as proxy,
    ):
        eventually(lambda: "chat template; set --chat-template" in proxy.http.get("/ready").text)


@pytest.mark.parametrize(
    ("pieces", "finish"), [([], "tool_calls"), ([""] * 20, "length"), ([""] * 20 + ["Yes."], "stop")]
)
def test_text_that_the_server_withholds_is_an_error(plain, pieces, finish):
    backend, proxy = plain
    backend.say(pieces, finish=finish)
    assert proxy.error(tools=TOOLS) == (502, "backend_withheld_text")
    assert len(backend.requests) == 1


def test_a_few_empty_events_are_no_error(plain):
    backend, proxy = plain
    backend.say(["", "", "", "🙂"] * 20)
    assert proxy.choice()["message"]["content"] == "🙂" * 20


def test_a_context_length_that_is_set_is_shown_and_filled(template_file):
    flags = {"chat_template": template_file, "context_length": 9000}
    with FakeBackend("openai", context=9000) as backend, serving(backend, **flags) as proxy:
        assert proxy.http.get("/v1/models").json()["data"][0]["context_window"] == 9000
        backend.say(["a"] * 4200)
        assert proxy.choice()["finish_reason"] == "stop"
        assert len(backend.requests) == 1
        backend.say("Fine.")
        assert proxy.choice(messages=[{"role": "user", "content": "x" * 8000}])["message"]["content"] == "Fine."


def test_extra_fields_are_sent_and_a_request_changes_only_the_options_among_them(template_file):
    extra = '{"skip_special_tokens": false, "top_k": 20, "min_p": null, "typical_p": null, "provider": {"only": "a"}}'
    with (
        FakeBackend("openai") as backend,
        serving(backend, chat_template=template_file, backend_extra_body=extra) as proxy,
    ):
        backend.say(call())
        assert proxy.choice(tools=TOOLS)["finish_reason"] == "tool_calls"
        assert backend.requests[-1]["top_k"] == 20
        assert "min_p" not in backend.requests[-1]
        proxy.choice(top_k=5, min_p=0.1, typical_p=0.9, provider="b", skip_special_tokens=True)
        sent = {"top_k": 5, "min_p": 0.1, "typical_p": 0.9, "provider": {"only": "a"}, "skip_special_tokens": False}
        assert sent.items() <= backend.requests[-1].items()


def test_extra_fields_add_to_ollamas_options(template_file):
    flags = {"chat_template": template_file, "backend_extra_body": '{"options": {"num_ctx": 8192, "seed": 1}}'}
    with FakeBackend("ollama") as backend, serving(backend, **flags) as proxy:
        proxy.choice(seed=2)
        assert {"num_ctx": 8192, "seed": 2, "num_predict": -1}.items() <= backend.requests[-1]["options"].items()


def test_an_extra_field_that_the_proxy_sets_stops_the_start(backend):
    with (
        pytest.raises(SetupError, match="sets stream itself"),
        serving(backend, backend_extra_body='{"stream": false}'),
    ):
        pass


@pytest.mark.parametrize(
    ("path", "base"), [("/v1/openai/", "/v1/openai"), ("/api/v3", "/api/v3"), ("/v2/a", "/v2/a/v1")]
)
def test_a_hosted_api_is_asked_under_its_base_url(template_file, path, base):
    with (
        FakeBackend("openai", server={"base": base}) as backend,
        serving(backend_url=backend.url + path, chat_template=template_file, backend_model=["fake"]) as proxy,
    ):
        assert proxy.choice()["message"]["content"] == "Fine."
        assert f"{base}/completions" in backend.paths


def test_a_server_that_only_reports_ollamas_version_is_a_plain_one(template_file):
    server = {"pages": {"/api/version": lambda: {"version": "0.7.0"}}}
    with FakeBackend("openai", server=server) as backend, serving(backend, chat_template=template_file) as proxy:
        assert proxy.choice()["message"]["content"] == "Fine."
