"""Clients that use HTTP in unusual or abusive ways."""

import contextlib
import gc
import gzip
import json
import socket
import urllib.error
import urllib.request

import pytest

from tests.support.proxy import HELLO, eventually, serving
from toolcall_proxy.server.connection import Connection
from toolcall_proxy.server.middleware import RequestRecord

CHAT = "/v1/chat/completions"
BODY = json.dumps({"messages": HELLO, "stream": True}).encode()


def post(version="1.1", headers=b""):
    return b"POST %b HTTP/%b\r\n%bContent-Length: %d\r\n\r\n" % (CHAT.encode(), version.encode(), headers, len(BODY))


def exchange(proxy, *writes):
    """Send the bytes, and return all that comes back until the proxy hangs up."""
    received = b""
    with socket.create_connection(("127.0.0.1", proxy.http.base_url.port), timeout=10) as client:
        with contextlib.suppress(ConnectionError):
            for data in writes:
                client.sendall(data)
        with contextlib.suppress(ConnectionError):
            while chunk := client.recv(1 << 16):
                received += chunk
    return received


def test_an_offer_to_upgrade_is_ignored(proxy, backend):
    offer = post(headers=b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n")
    assert (
        exchange(proxy, offer + BODY + offer, BODY, post(headers=b"Connection: close\r\n") + BODY).count(b"[DONE]") == 3
    )


@pytest.mark.parametrize("sent", [b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"\x16\x03\x01 the start of TLS"])
def test_what_is_no_request_for_a_path_gets_a_400(proxy, sent):
    received = exchange(proxy, sent)
    assert received.startswith(b"HTTP/1.1 400")
    assert received.endswith(b"\r\n\r\nInvalid HTTP request received.")


def test_http_1_0_gets_no_chunks(proxy, backend):
    head, _, body = exchange(proxy, post("1.0") + BODY).partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert body.startswith(b"data: {")
    assert body.endswith(b"data: [DONE]\n\n")
    assert exchange(proxy, b"GET /health HTTP/1.0\r\n\r\n").endswith(b'\r\n\r\n{"status":"ok"}')


@pytest.mark.parametrize("filler", [b"a: b\r\n", b"a"], ids=["many", "one"])
@pytest.mark.parametrize(
    "start",
    [b"GET /health HTTP/1.1\r\n", b"POST /v1/messages HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n"],
    ids=["headers", "trailers"],
)
def test_endless_headers_end_the_connection(proxy, start, filler):
    assert exchange(proxy, start + b"x: ", filler * 1_000_000)[:12] in (b"HTTP/1.1 431", b"")


@pytest.mark.parametrize(("excess", "status"), [(0, b"200"), (1, b"431")])
def test_the_limit_on_headers_holds_when_they_come_in_one_piece(proxy, excess, status):
    counted = b"/health" + b"Connection: close\r\nx: \r\n"
    filler = b"a" * (65_536 - len(counted) + excess)
    head = b"GET /health HTTP/1.1\r\nConnection: close\r\nx: %b\r\n\r\n" % filler
    assert exchange(proxy, head).startswith(b"HTTP/1.1 " + status)


@pytest.mark.parametrize(
    ("path", "headers", "status"), [(CHAT, {}, 413), ("/v1/none", {}, 404), (CHAT, {"Origin": "null"}, 403)]
)
def test_a_client_that_sends_its_whole_body_first_still_gets_an_early_refusal(proxy, path, headers, status):
    with pytest.raises(urllib.error.HTTPError) as raised:
        urllib.request.urlopen(urllib.request.Request(proxy.url + path, b" " * (33 << 20), headers), timeout=20)
    assert raised.value.code == status
    assert json.load(raised.value)["error"]["message"]


@pytest.fixture
def impatient(proxy, monkeypatch):
    monkeypatch.setattr(Connection, "client_timeout", 0.1)
    return proxy


@pytest.mark.parametrize("sent", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nx: y\r\n"])
def test_a_client_that_does_not_finish_its_headers_is_hung_up_on(impatient, sent):
    assert exchange(impatient, sent) == b""


def test_half_of_a_later_request_times_out(impatient):
    with socket.create_connection(("127.0.0.1", impatient.http.base_url.port), 3) as client:
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        while not client.recv(1000).endswith(b"}"):
            pass
        client.sendall(b"GET /hea")
        with contextlib.suppress(ConnectionError):
            assert client.recv(1000) == b""


def test_a_slow_answer_is_not_the_clients_fault(impatient, backend):
    backend.say(["Late"], pause=0.25)
    assert b"[DONE]" in exchange(impatient, post(headers=b"Connection: close\r\n") + BODY)


def test_a_client_that_stops_reading_is_hung_up_on_and_its_generation_is_stopped(impatient, backend):
    script = backend.say(["word " * 10_000] * 2000)
    with socket.create_connection(("127.0.0.1", impatient.http.base_url.port), 10) as client:
        client.sendall(post() + BODY)
        assert script.abandoned.wait(10)


def test_the_limit_on_headers_is_for_each_request_and_leaves_out_its_body(proxy):
    padded = b"GET /health HTTP/1.1\r\nx: %b\r\n\r\n" % (b"a" * 40_000)
    with_body = b"GET /health HTTP/1.1\r\nContent-Length: 500000\r\n\r\n" + b" " * 500_000
    last = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    assert exchange(proxy, padded, padded, with_body, padded, last).count(b"HTTP/1.1 200") == 5


def test_an_idle_connection_does_not_keep_its_last_request_in_memory(proxy, backend):
    request_id = proxy.post().headers["X-Request-Id"]

    def is_freed():
        gc.collect()
        return not any(type(value) is RequestRecord and value.id == request_id for value in gc.get_objects())

    eventually(is_freed, seconds=4)  # The client keeps an idle connection for 5 s.


def test_a_gzipped_body_is_read_within_the_limit_and_another_encoding_is_named(proxy, backend):
    def send(content, encoding="gzip"):
        return proxy.http.post(CHAT, content=content, headers={"Content-Encoding": encoding})

    assert "[DONE]" in send(gzip.compress(BODY)).text
    assert send(gzip.compress(b" " * (33 << 20), 1)).status_code == 413
    assert "not valid gzip" in send(gzip.compress(BODY)[:-12]).text
    assert (send(BODY, "zstd").status_code, "zstd" in send(BODY, "zstd").text) == (415, True)


def test_half_an_emoji_is_served_as_a_replacement_character(proxy, backend):
    body = json.dumps({"messages": [{"role": "user", "content": "cut \ud83d, \udc00, whole 😀, typed \\ud83d"}]})
    assert proxy.http.post(CHAT, content=body).status_code == 200
    assert "cut \ufffd, \ufffd, whole 😀, typed \\ud83d" in backend.prompt


def test_only_pages_of_an_allowed_origin_may_call(proxy, backend):
    def allowed(proxy, origin):
        asks = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        return proxy.http.options(CHAT, headers=asks).headers.get("Access-Control-Allow-Origin")

    assert allowed(proxy, "https://app.test") is None
    with serving(backend, allowed_origins=["https://App.test/"], api_key=["key"]) as open_:
        assert [allowed(open_, origin) for origin in ("https://app.test", "https://other.test")] == [
            "https://app.test",
            None,
        ]
        streamed = open_.http.post(CHAT, content=BODY, headers={"Origin": "https://app.test", "X-Api-Key": "key"})
        assert streamed.headers["Access-Control-Allow-Origin"] == "https://app.test"
        assert streamed.headers["Access-Control-Expose-Headers"] == "X-Request-Id, Request-Id, Retry-After"
        assert "[DONE]" in streamed.text
