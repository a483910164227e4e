"""A request's log line, and what errors tell about the backend."""

import json
import re
import uuid

import pytest

from examples.local import processes
from tests.support.backend import FakeBackend, Refused
from tests.support.proxy import HELLO, Clients, eventually, serving
from toolcall_proxy.server.http_io import without_addresses

REQUESTS = {
    "/v1/chat/completions": {"messages": HELLO, "user": "ann"},
    "/agent/v1/responses": {"input": "Hello", "safety_identifier": "ann"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9, "metadata": {"user_id": "ann"}},
}


@pytest.fixture(scope="module")
def server(_backend):
    with processes.proxy("--backend-url", _backend.url, "--api-key", "first-key", "--api-key", "second-key") as server:
        yield server


def logged(server, path, body=None, key="first-key"):
    response = Clients(server.url).http.request("POST" if body else "GET", path, json=body, headers={"X-Api-Key": key})
    id = response.headers["X-Request-Id"]
    return response, eventually(lambda: [line for line in server.log.splitlines() if f" id={id} " in line])[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
def test_the_line_tells_the_route_the_user_and_the_response(server, backend, path, stream):
    response, line = logged(server, path, REQUESTS[path] | {"stream": stream})
    response_id = re.search(r'"id":"([^"]+)"', response.text)[1]
    assert {f"route={path}", "user=ann", f"response_id={response_id}"} <= set(line.split())
    assert uuid.UUID(backend.headers[-1]["X-Request-Id"]).hex == response.headers["X-Request-Id"]


def test_each_key_has_the_label_that_the_start_showed(server):
    labels = re.search(r"API keys: 2 \((\w+), (\w+)\)", server.log).groups()
    for key, label in zip(("first-key", "second-key"), labels, strict=True):
        assert f" key={label} " in logged(server, "/v1/models", key=key)[1]
    assert "key=" not in logged(server, "/v1/models", key="wrong-key")[1]
    assert len(set(labels)) == 2
    assert not re.search("(first|second|wrong)-key", server.log)


def test_a_clients_text_forges_neither_a_field_nor_a_line(server):
    user = 'é" status=200\n2030-01-01 ERROR forged\u2028\x85\x1b[2J'
    response, line = logged(server, "/v1/chat/completions", {"messages": "wrong", "user": user})
    assert response.status_code == 400
    assert line.isprintable()
    assert json.JSONDecoder().raw_decode(line.partition(" user=")[2])[0] == user
    assert 'route="/v1/models/a\\u001bb c"' in logged(server, "/v1/models/a%1Bb%20c")[1]


def test_ready_and_errors_do_not_name_the_engines_behind_a_router():
    class Router(FakeBackend):
        def _admit(self, *_):
            raise Refused("Unhealthy servers: http://10.1.2.3:8000, gpu-1.models.svc:8000", 503)

    with Router() as router, serving(router, ready=False) as proxy:
        eventually(lambda: "Unhealthy" in proxy.http.get("/ready").text)
        for text in (proxy.http.get("/ready").text, proxy.post().text):
            assert "Unhealthy servers: [address], [address]" in text


def test_only_addresses_are_taken_out():
    assert without_addresses("10.0.0.1, [fd00::1]:80 and localhost:81.") == "[address], [address] and [address]."
    assert without_addresses("dial tcp vllm-0:8000, then worker:30000") == "dial tcp [address], then [address]"
    plain = "qwen2.5:14b and gemma3:270m at 12:30, line:12, n_ctx:4096, has 4096 tokens, see /v1/models; version 0.1.17, ids [1:2]"
    assert without_addresses(plain) == plain
