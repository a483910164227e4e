"""The routes that are passed through to the engine."""

import asyncio
import gzip
import json
import threading

import httpx
import pytest
from aiohttp import web

from tests.support.backend import FakeBackend
from tests.support.proxy import eventually, serving
from toolcall_proxy.settings import PASSED_ROUTES

ODD = b'{ "z":1.50,  "text" : "<tool_call>\\u00e9" }\n'  # No JSON encoder would write these bytes.
POSTED = [route for route in PASSED_ROUTES if route != "/backend/metrics"]


class Engine(FakeBackend):
    """The field `act` of a request says how this backend answers it."""

    def reset(self):
        super().reset()
        self.passed, self.left = [], threading.Event()

    async def _handle(self, request):
        if request.path == "/metrics":
            return web.Response(text=f"engine_up{{model='{self.models[0]}'}} 1\n")
        if "X-Request-Id" not in request.headers:  # the proxy's own lookups
            return await super()._handle(request)
        body = await request.json()
        self.passed.append((request.path_qs, body, request.headers))
        if isinstance(act := body["act"], int):
            headers = {"Retry-After": "7", "Set-Cookie": "a=b"}
            return web.Response(body=ODD, status=act, content_type="application/json", headers=headers)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            if act != "silence":
                await response.prepare(request)
                await response.write(b"data: 1\r\n\r\n")
            if act == "break":
                await asyncio.sleep(0.1)
                request.transport.abort()
            await asyncio.sleep(30)
        finally:
            self.left.set()


@pytest.fixture(scope="module")
def _backend():
    with Engine(adapters=("birds",)) as backend:
        yield backend


@pytest.fixture(scope="module")
def proxy(_backend):
    flags = {"served_model_name": "ours", "aliases": ["other"], "max_body_bytes": 2000, "max_streams": 1}
    with serving(_backend, pass_routes=["all"], **flags) as proxy:
        yield proxy


def post(proxy, path="/v1/embeddings", **body):
    return proxy.http.post(path, json={"act": 200} | body)


@pytest.mark.parametrize("path", [*POSTED, "/agent/v1/embeddings"])
def test_a_route_reaches_the_engine_with_its_body_but_not_its_query(proxy, backend, path):
    body = {"prompt": "<|im_end|> é", "unheard_of": [10**30, {"a": None}]}
    response = post(proxy, f"{path}?a=b", **body)
    assert (response.status_code, response.content, response.headers["Content-Type"]) == (200, ODD, "application/json")
    assert backend.passed[0][:2] == (path.removeprefix("/agent"), body | {"act": 200, "model": "fake"})


def test_only_the_named_routes_are_open(backend):
    with serving(backend, pass_routes=["/tokenize,/rerank"]) as proxy:
        assert [path for path in POSTED if post(proxy, path).status_code != 404] == ["/rerank", "/tokenize"]
        assert "--pass-routes" in post(proxy).text
        assert "--pass-routes" in proxy.http.get("/backend/metrics").text


@pytest.mark.parametrize("path", ["/v1/completions/render", "/backend/sleep", "/tokenize%2f..%2fsleep", "/sleep"])
def test_no_other_path_is_passed(proxy, backend, path):
    assert post(proxy, path).status_code == 404
    assert not backend.passed


@pytest.mark.parametrize("status", [400, 404, 429, 500])
def test_an_error_keeps_its_status_and_body(proxy, backend, status):
    response = post(proxy, act=status)
    assert (response.status_code, response.content, response.headers["Retry-After"]) == (status, ODD, "7")
    assert "Set-Cookie" not in response.headers


def test_the_engines_401_is_not_taken_for_the_clients(proxy, backend):
    response = post(proxy, act=401)
    assert (response.status_code, response.json()["error"]["code"]) == (502, "backend_unauthorized")


@pytest.mark.parametrize(("name", "sent"), [("ours", "fake"), ("other", "fake"), ("birds", "birds")])
def test_the_model_becomes_the_engines_name_for_it(proxy, backend, name, sent):
    assert post(proxy, model=name, Model="unserved").status_code == 200
    assert [*backend.passed[0][1].items()][-1] == ("model", sent)


@pytest.mark.parametrize(("name", "status"), [("unserved", 404), (["ours"], 400)])
def test_another_model_is_refused(proxy, backend, name, status):
    assert post(proxy, model=name).status_code == status
    assert not backend.passed


def test_several_models_go_by_name_behind_the_key(backend, tmp_path):
    with Engine(models=("second",)) as second:
        models = [{"served_model_name": name, "backend_url": one.url} for name, one in (("a", backend), ("b", second))]
        (tmp_path / "c.yaml").write_text(json.dumps({"models": models, "pass_routes": "all", "api_key": "secret"}))
        with serving(config=tmp_path / "c.yaml") as proxy:
            assert post(proxy, model="b").status_code == proxy.http.get("/backend/metrics?model=b").status_code == 401
            proxy.http.headers["Authorization"] = "Bearer secret"
            assert (post(proxy, model="b").status_code, post(proxy).status_code) == (200, 404)
            assert "second" in proxy.http.get("/backend/metrics?model=b").text
        ((_, body, headers),) = second.passed
        assert body["model"] == "second"
        assert "Authorization" not in headers
        assert not backend.passed


def parts(**part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    "body",
    [
        parts(type="image_url", image_url={"url": "http://images.invalid/a.png", "detail": "low"}),
        parts(video_url="file:///a.mp4"),
        parts(input_audio={"data": "https://sounds.invalid/a.wav"}),
        {"input": [{"text": "A cat", "image": "/srv/cat.png"}]},
        {"image_data": [["data:image/png;base64,AAAA", "http://images.invalid/a.png"]]},
        {"documents": {"content": [{"audio_url": {"url": "http://sounds.invalid/a.wav"}}]}},
        {"kv_transfer_params": {"remote_host": "peer.invalid"}},
    ],
    ids=str,
)
def test_what_the_engine_would_fetch_is_refused(proxy, backend, body):
    response = post(proxy, **body)
    assert (response.status_code, response.json()["error"]["code"], backend.passed) == (400, "unsupported_content", [])


@pytest.mark.parametrize(
    "body",
    [
        parts(type="image_url", image_url={"url": "data:image/png;base64,AAAA", "detail": "low"}),
        parts(input_audio={"data": "/9j/AAAA", "format": "wav"}),
        {"input": ["See http://pages.invalid and ![](http://images.invalid/a.png)"]},
        {"documents": [{"text": "A page", "url": "http://pages.invalid"}]},
        {"response_format": {"schema": {"properties": {"image": {"description": "Its name"}}}}},
    ],
    ids=str,
)
def test_inline_media_and_addresses_in_text_pass(proxy, backend, body):
    assert post(proxy, **body).status_code == 200


def test_tgi_gets_no_markdown_image_to_fetch(template_file):
    with Engine("tgi") as backend, serving(backend, pass_routes=["all"], chat_template=template_file) as proxy:
        assert post(proxy, "/tokenize", inputs="![](http://images.invalid/a.png)").status_code == 400
        assert post(proxy, "/tokenize", inputs="![](data:image/png;base64,AAAA)").status_code == 200


def test_the_limits_on_bodies_hold(proxy, backend):
    def packed(**body):
        content = gzip.compress(json.dumps({"act": 200} | body).encode())
        return proxy.http.post("/tokenize", content=content, headers={"Content-Encoding": "gzip"}).status_code

    assert post(proxy, input="x" * 2000).status_code == packed(input="x" * 2000) == 413
    assert proxy.http.post("/tokenize", json=["act"]).status_code == 400
    assert not backend.passed
    assert packed(input="x") == 200


def test_a_stream_flows_counts_as_load_and_ends_with_its_client(proxy, backend):
    with proxy.http.stream("POST", "/v1/completions", json={"act": "stream"}) as response:
        chunks = response.iter_raw()
        assert next(chunks) == b"data: 1\r\n\r\n"
        assert post(proxy).json()["error"]["code"] == "too_many_streams"
    assert backend.left.wait(10)
    eventually(lambda: post(proxy).status_code == 200)
    assert 'api="passed",model="ours",outcome="client_gone"} 1.0' in proxy.http.get("/metrics").text


def test_a_silent_engine_times_out_and_a_broken_answer_never_looks_complete(backend):
    with serving(backend, pass_routes=["all"], backend_timeout=0.5) as proxy:
        assert post(proxy, act="silence").status_code == 504
        for act in ("stream", "break"):
            with pytest.raises(httpx.RemoteProtocolError):
                post(proxy, act=act)
