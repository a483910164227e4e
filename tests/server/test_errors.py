"""The server's own errors, in full: clients act on the status, the code and the headers, and people on the message."""

import json
import socket
from http.client import HTTPResponse

import pytest

from tests.support.proxy import HELLO, log_line, serving
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.generation.request import RequestRunner
from toolcall_proxy.server.http_io import ErrorResponse

PATH = "/v1/chat/completions"
LIMIT = 1000
BUG = "The proxy failed; its log has the details (500 server error; try again)"


@pytest.fixture(scope="module")
def strict(_backend):
    with serving(_backend, api_key=["secret"], max_body_bytes=LIMIT, client_timeout=0.2) as proxy:
        proxy.http.headers["X-Api-Key"] = "secret"
        yield proxy


def error_of(response):
    error = response.json()["error"]
    assert response.headers["Content-Type"] == "application/json"
    return response.status_code, error["code"], error["message"]


def answer_to_head(proxy, length):
    """Announce a body of this length and send none of it. Return the response's status, headers and error."""
    with socket.create_connection(("127.0.0.1", proxy.http.base_url.port), timeout=10) as client:
        client.sendall(f"POST {PATH} HTTP/1.1\r\nX-Api-Key: secret\r\nContent-Length: {length}\r\n\r\n".encode())
        with HTTPResponse(client) as response:
            response.begin()
            return response.status, response.headers, json.load(response)["error"]


def test_a_wrong_key(strict):
    response = strict.http.post(PATH, json={"messages": HELLO}, headers={"X-Api-Key": "wrong"})
    assert error_of(response) == (401, "invalid_api_key", "The API key is missing or wrong")


@pytest.mark.parametrize(("sent", "named"), [("BR", "br"), ("x" * 300, "x" * 40)])
def test_an_unsupported_encoding(strict, sent, named):
    response = strict.http.post(PATH, content=b"{}", headers={"Content-Encoding": sent})
    message = f"Content-Encoding: {named} is not supported; send gzip, or the body as it is"
    assert error_of(response) == (415, "unsupported_content", message)


def test_a_body_that_never_comes(strict):
    status, headers, error = answer_to_head(strict, 10)
    assert (status, error["code"], error["message"]) == (408, "request_timeout", "The request body stopped coming")
    assert (headers["Connection"], headers["Retry-After"]) == ("close", "1")


def test_a_body_that_is_announced_as_too_large_is_refused_before_it_comes(strict):
    status, headers, error = answer_to_head(strict, LIMIT + 1)
    assert (status, headers["Connection"]) == (413, "close")
    assert str(LIMIT) in error["message"].replace(",", "")


@pytest.mark.parametrize("frame", [bytes, lambda body: iter([body[:10], body[10:]])], ids=["length", "chunks"])
def test_a_body_may_reach_the_limit_exactly(strict, backend, frame):
    body = json.dumps({"messages": HELLO}).encode()
    assert strict.http.post(PATH, content=frame(body.ljust(LIMIT))).status_code == 200
    status, _, message = error_of(strict.http.post(PATH, content=frame(body.ljust(LIMIT + 1))))
    assert status == 413
    assert str(LIMIT) in message.replace(",", "")


def test_an_unknown_route_or_method_points_to_the_list_of_routes(strict):
    assert error_of(strict.http.get("/v1/none")) == (404, None, "Not Found: GET /v1/none; /docs lists the routes")
    response = strict.http.get(PATH)
    assert error_of(response) == (405, None, f"Method Not Allowed: GET {PATH}; /docs lists the routes")
    assert response.headers["Allow"] == "POST"
    assert strict.http.get("/v1/messages/none").json()["type"] == "error"  # This is Anthropic's shape.


def test_a_stored_response_cannot_be_fetched_as_a_stream(strict, backend):
    path = "/v1/responses/" + strict.http.post("/v1/responses", json={"input": "Hi"}).json()["id"]
    assert strict.http.get(path, params={"stream": "False"}).status_code == 200
    error = strict.http.get(path, params={"stream": "true"}).json()["error"]
    assert error["param"] == "stream"
    assert error["message"].endswith(" a stored response cannot be fetched as a stream")


@pytest.mark.parametrize("stream", [False, True])
def test_a_bug_is_a_500_whose_details_go_only_to_the_log(strict, backend, monkeypatch, caplog, stream):
    monkeypatch.setattr(RequestRunner, "run", lambda _: {}["a detail"])
    response = strict.post(stream=stream)
    assert error_of(response) == (500, "internal_error", BUG)
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert record.message == f"request {response.headers['X-Request-Id']} failed on a bug in the proxy"
    assert record.exc_info[0] is KeyError


def test_a_stream_that_fails_midway_ends_in_the_error_and_is_logged_with_its_status(strict, backend, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    backend.say("So far", error="the engine at 10.1.2.3:8000 died", pause=0.01)
    error = strict.events(interventions=[])[-1]["error"]
    assert "the engine at [address] died" in error["message"]
    line = log_line(caplog, backend.headers[0]["X-Request-Id"])
    assert (line["status"], line["outcome"]) == (502, error["code"])
    assert sum(getattr(record, "fields", {}).get("id") == line["id"] for record in caplog.records) == 1


def test_an_address_in_the_clients_own_mistake_is_not_hidden(strict):
    assert "10.1.2.3" in error_of(strict.post(tool_choice={"type": "function", "function": {"name": "10.1.2.3"}}))[2]


@pytest.mark.parametrize(
    ("status", "code", "headers"),
    [
        *((status, None, {}) for status in (400, 401, 404, 409, 500)),
        *((status, None, {"retry-after": "7"}) for status in (429, 502, 503, 504)),
        (502, "backend_unauthorized", {}),
        (408, None, {"retry-after": "7", "connection": "close"}),
        (413, None, {"connection": "close"}),
        (503, "shutting_down", {"retry-after": "7", "connection": "close"}),
    ],
)
def test_the_headers_say_whether_to_retry_and_whether_to_reconnect(status, code, headers):
    response = ErrorResponse(CHAT, RequestError("No.", status=status, code=code, retry_after=7))
    assert {name: value for name, value in response.headers.items() if not name.startswith("content-")} == headers
