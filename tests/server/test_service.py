"""The service as a client sees it: keys, request ids, limits, keep-alive events, models and metrics."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from examples.local import processes
from examples.local.processes import free_port
from tests.support import templates
from tests.support.backend import FakeBackend
from tests.support.proxy import HELLO, TOOLS, call, eventually, serving

CHAT = "/v1/chat/completions"


def test_client_keys_are_required_and_kept_apart_from_the_backends_key():
    with FakeBackend(key="back") as backend, serving(backend, api_key=["one", "two"], backend_api_key="back") as proxy:
        wrong = [{}, {"Authorization": "Bearer back"}, {"Authorization": b"Bearer \xe9"}]
        assert {proxy.http.post(CHAT, json={}, headers=headers).status_code for headers in wrong} == {401}
        assert (proxy.http.get("/v1/models").status_code, proxy.http.get("/health").status_code) == (401, 200)
        for headers in ({"Authorization": "Bearer one"}, {"X-Api-Key": "two"}):
            assert proxy.http.post(CHAT, json={"messages": HELLO}, headers=headers).status_code == 200
        assert not any("X-Api-Key" in headers for headers in backend.headers)
        backend.say("", status=500, error="bad key: back")
        assert "key: [key]" in proxy.http.post(CHAT, json={"messages": HELLO}, headers={"X-Api-Key": "two"}).text


def test_the_request_id_is_returned_and_passed_on(proxy, backend):
    for given, kept in (("trace-1", True), ("../not an id", False)):
        id = proxy.http.post(CHAT, json={"messages": HELLO}, headers={"X-Request-Id": given}).headers["X-Request-Id"]
        assert backend.headers[-1]["X-Request-Id"] == id
        assert (id == given) == kept


def test_anthropics_sdk_finds_the_request_id(proxy, backend):
    stream = proxy.anthropic.messages.stream(model="any", max_tokens=9, messages=HELLO)
    with stream as opened:
        assert opened.request_id == backend.headers[-1]["X-Request-Id"]


def test_reading_or_deleting_a_response_is_logged_even_when_refused(backend, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    with serving(backend, api_key=["secret"]) as proxy:
        key = {"X-Api-Key": "secret"}
        path = "/v1/responses/" + proxy.http.post("/v1/responses", json={"input": "Hi"}, headers=key).json()["id"]
        replies = [proxy.http.get(path, headers=key), proxy.http.delete(path), proxy.http.delete(path, headers=key)]
    lines = {record.fields["id"]: record.fields for record in caplog.records if record.msg == "request"}
    logged = [(line["api"], line["status"]) for line in (lines[reply.headers["X-Request-Id"]] for reply in replies)]
    assert logged == [("get_response", 200), ("delete_response", 401), ("delete_response", 200)]


@pytest.mark.slow
def test_an_inherited_folder_for_metrics_is_not_used(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "missing"))
    with processes.proxy("--backend-url", backend.url) as server:
        assert "toolcall_proxy_open_streams 0" in httpx.get(f"{server.url}/metrics").text


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"{", "invalid_json"),
        (b'"\xff"', "invalid_json"),
        (b"[" * 129 + b"]" * 129, "too_deep"),
        (b"[" * 100_000, "too_deep"),
    ],
    ids=range(4),
)
def test_a_body_that_is_not_json_within_the_limit_is_a_400(proxy, body, code):
    response = proxy.http.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, code)


def test_a_large_history_is_rendered(proxy, backend):
    assert proxy.choice(messages=HELLO * 3000)["message"]["content"] == "Fine."
    assert backend.prompt.count("Hello") == 3000


def test_the_limits_are_settings(backend):
    flags = {
        "max_body_bytes": 999,
        "max_streams": 1,
        "max_call_characters": 99,
        "backend_timeout": 0.5,
        "client_timeout": 0.3,
    }
    with serving(backend, **flags) as proxy, ThreadPoolExecutor(1) as pool:
        assert proxy.http.post(CHAT, content=iter([b" " * 600] * 2)).status_code == 413

        backend.say(call("x" * 500), pause=0.001)
        assert proxy.choice(tools=TOOLS)["finish_reason"] == "length"

        backend.say("Late", pause=60)
        silent = pool.submit(proxy.error)
        eventually(lambda: len(backend.requests) == 2)
        assert proxy.post().headers["Retry-After"] == "1"
        assert silent.result() == (504, "backend_timeout")

        with socket.create_connection(("127.0.0.1", proxy.http.base_url.port), timeout=10) as slow:
            slow.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
            assert slow.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    ("path", "body", "filler"),
    [
        (CHAT, {}, '"delta": {}'),
        ("/v1/responses", {"input": "Hi"}, "response.in_progress"),
        ("/v1/messages", {}, "ping"),
    ],
)
def test_silence_is_filled_with_real_events(backend, path, body, filler):
    backend.say(["Late"], pause=0.3)
    with serving(backend, keep_alive_interval=0.05) as proxy:
        events = json.dumps(proxy.events(path, **body))
    assert events.count(filler) > 2
    assert "Late" in events


def test_a_client_that_gives_up_on_a_non_streaming_answer_stops_the_backend(proxy, backend):
    script = backend.say(["word"] * 1000, pause=0.02)
    with pytest.raises(httpx.ReadTimeout):
        proxy.http.post(CHAT, json={"messages": HELLO}, timeout=0.3)
    assert script.abandoned.wait(10)
    eventually(lambda: "toolcall_proxy_open_streams 0" in proxy.http.get("/metrics").text)


@pytest.mark.slow
def test_the_proxy_follows_its_backend_through_a_restart_with_another_model():
    port = free_port()
    with serving(backend_url=f"http://127.0.0.1:{port}/v1/", ready=False) as proxy:
        assert (proxy.http.get("/ready").status_code, proxy.post().status_code) == (503, 503)
        for name in ("first", "second"):
            with FakeBackend(port=port, models=[name], template=name + templates.PLAIN) as backend:
                proxy.until_ready()
                assert proxy.post().json()["model"] == name
                assert backend.prompt.startswith(name)
            assert proxy.post().status_code == 503
            proxy.until_ready(503)


def test_several_models_have_their_own_settings_and_fail_apart(backend, tmp_path):
    (tmp_path / "c.yaml").write_text(f"""
        sampling: {{temperature: 0.5, top_k: 5}}
        models:
          - {{served_model_name: up, aliases: other, backend_url: "{backend.url}", sampling: {{top_k: 9, top_p: 0.9}},
              chat_template_kwargs: {{enable_thinking: true}}}}
          - {{served_model_name: down, backend_url: "http://127.0.0.1:{free_port()}"}}
    """)
    with serving(config=str(tmp_path / "c.yaml")) as proxy:
        assert proxy.post(model="other", top_p=0.1).json()["model"] == "up"
        assert {"temperature": 0.5, "top_k": 9, "top_p": 0.1}.items() <= backend.requests[-1].items()
        assert backend.prompt.endswith("<think>\n")
        assert proxy.error(model="down") == (503, "model_not_ready")
        unknown = proxy.post(model="else")
        assert unknown.status_code == 404
        assert "up, other, down" in unknown.text
        assert [model.id for model in proxy.openai.models.list()] == ["up", "other", "down"]


def test_metrics_count_what_happened(backend):
    malformed = call().replace('"Oslo"', "oops")
    with serving(backend) as proxy:
        backend.say(f"{call()}</tool_call>{call()[:-16]}", finish="length")
        proxy.choice(tools=TOOLS)
        backend.say(malformed)
        proxy.choice(tools=TOOLS, interventions=[])
        backend.say("", error="engine died")
        proxy.post()
        eventually(lambda: "backend_errors_total{" in proxy.http.get("/metrics").text)
        metrics = proxy.http.get("/metrics").text
    for line in (
        'requests_total{api="chat",model="fake",outcome="length"} 1',
        *(f'tool_calls_total{{model="fake",outcome="{outcome}"}} 1' for outcome in ("complete", "cut", "malformed")),
        'repairs_total{kind="repeated_closer",model="fake"} 1',
        'backend_errors_total{kind="error",model="fake"} 1',
        "store_evictions_total 0",
        'tokens_total{kind="cached",model="fake"} 6',
        'time_to_first_token_seconds_count{model="fake"} 2',
    ):
        assert f"toolcall_proxy_{line}" in metrics


def test_the_openapi_description_has_the_real_bodies(proxy):
    description = proxy.http.get("/openapi.json").json()
    body = description["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    assert {"messages", "tool_call_delivery", "top_k"} <= description["components"]["schemas"][body.rpartition("/")[2]][
        "properties"
    ].keys()


@pytest.mark.slow
def test_the_backend_timeout_counts_silence_and_not_the_total_time(backend):
    backend.say(["a"] * 30, pause=0.05)
    with serving(backend, backend_timeout=1) as proxy:
        assert proxy.choice()["message"]["content"] == "a" * 30


def test_keep_alive_comments_do_not_end_a_silence(backend):
    backend.say(["Late."], pause=0.02, keep_alives=1000)
    with serving(backend, backend_timeout=0.3) as proxy:
        assert proxy.error() == (504, "backend_timeout")


def test_both_sdks_read_the_list_of_models_under_either_prefix(proxy, backend):
    for prefix in ("/v1", "/agent/v1"):
        (card,) = proxy.http.get(f"{prefix}/models").json()["data"]
        assert openai.types.Model.model_validate(card).id == "fake"
        assert anthropic.types.ModelInfo.model_validate(card).max_input_tokens == backend.context


def test_each_choice_takes_a_stream_and_its_tokens_are_counted(backend):
    backend.say(["a", "b"])
    with serving(backend, max_streams=3) as proxy:
        assert proxy.error(n=4) == (503, "too_many_streams")
        assert proxy.post(n=3).json()["usage"]["completion_tokens"] == 6
        eventually(lambda: 'tokens_total{kind="completion",model="fake"} 6' in proxy.http.get("/metrics").text)


def test_every_route_of_the_apis_needs_the_key(backend):
    with serving(backend, api_key=["secret"]) as proxy:
        paths = proxy.http.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods if "/v1/" in path]
        assert ("get", "/agent/v1/models/{name}") in routes
        assert [route for route in routes if proxy.http.request(*route, json={}).status_code != 401] == []
