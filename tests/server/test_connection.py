import json
import socket

import httpx

from tests.support.proxy import HELLO


def ask(connection="keep-alive"):
    body = json.dumps({"messages": HELLO, "stream": True}).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: here\r\nConnection: {connection}\r\nContent-Length: {len(body)}"
    )
    return f"{head}\r\n\r\n".encode() + body


def test_gathered_writes_keep_their_order_and_are_sent_before_a_close(proxy, backend):
    backend.say(["first"], ["second"])
    with socket.create_connection(("127.0.0.1", httpx.URL(proxy.url).port), timeout=10) as client:
        client.sendall(ask() + ask("close"))
        _, first, second = client.makefile("rb").read().split(b"HTTP/1.1 200 OK")
    assert b"first" in first and b"second" in second
    assert first.endswith(b"[DONE]\n\n\r\n0\r\n\r\n") and second.endswith(b"[DONE]\n\n\r\n0\r\n\r\n")
