"""Behaviour that needs a process of its own: signals, workers, the log and captures."""

import json
import re
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.local import processes
from tests.support.backend import Script
from tests.support.proxy import HELLO, TOOLS, Clients, call, eventually
from toolcall_proxy import __version__
from toolcall_proxy.cli.main import main


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_lets_streams_finish_and_ends_the_rest_with_an_error(backend, number):
    backend.scripts = [Script(["word"] * 10, pause=0.05), Script(["word"] * 1000, pause=0.05)]
    with processes.proxy("--backend-url", backend.url, "--drain-timeout", 2) as server, ThreadPoolExecutor(2) as pool:
        proxy = Clients(server.url)
        short = pool.submit(proxy.events)
        eventually(lambda: backend.requests)
        long = pool.submit(proxy.events)
        eventually(lambda: len(backend.requests) == 2)
        server.process.send_signal(number)
        proxy.until_ready(503)
        assert proxy.error() == (503, "shutting_down")
        assert short.result()[-1]["choices"][0]["finish_reason"] == "stop"
        assert long.result()[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(10) == 0
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_the_start_logs_the_version_the_model_and_base_urls_that_work(backend):
    with processes.proxy("--backend-url", backend.url) as server:
        assert f"toolcall-proxy {__version__} is listening" in server.log
        assert "fake is ready" in server.log
        for client, route in (("OpenAI", "/models"), ("Anthropic", "/v1/models")):
            urls = re.search(rf"base URL for {client} clients: (\S+) \(for coding agents: (\S+)\)", server.log).groups()
            assert [Clients(url).http.get(route).status_code for url in urls] == [200, 200]


@pytest.mark.slow
def test_metrics_add_up_over_workers(backend):
    with processes.proxy("--backend-url", backend.url, "--workers", 2) as server:
        eventually(lambda: server.log.count("is ready") == 2, seconds=120)
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda _: Clients(server.url).choice(), range(24)))
        for _ in range(4):
            eventually(lambda: 'outcome="stop"} 24.0' in Clients(server.url).http.get("/metrics").text)
        assert Clients(server.url).http.get("/metrics").text.count("toolcall_proxy_build_info{") == 1


@pytest.mark.slow
def test_a_client_that_stops_reading_is_hung_up_on(backend):
    script = backend.say(["x" * 50_000] * 5000)
    body = json.dumps({"messages": HELLO, "stream": True}).encode()
    with (
        processes.proxy("--backend-url", backend.url, "--client-timeout", 0.5) as server,
        socket.create_connection(("127.0.0.1", server.port)) as client,
    ):
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        assert script.abandoned.wait(20)
        assert script.sent < 1000


@pytest.mark.slow
def test_a_request_logs_one_line_with_no_text_and_its_capture_replays(backend, tmp_path, capsys):
    backend.say("Private thought</think>" + call("Private city").removesuffix("</tool_call>"))
    with processes.proxy("--backend-url", backend.url, "--log-format", "json", "--capture-dir", tmp_path) as server:
        response = Clients(server.url).post(
            messages=[{"role": "user", "content": "Private"}], tools=TOOLS, reasoning_effort="low"
        )
        (capture,) = eventually(lambda: [*tmp_path.glob("*.json")])
        (line,) = [line for line in map(json.loads, server.log.splitlines()) if line["message"] == "request"]
        assert "Private" not in server.log
    assert (line["id"], line["outcome"], line["repairs"]) == (
        response.headers["X-Request-Id"],
        "tool_calls",
        "missing_call_closer",
    )
    assert capture.stat().st_mode & 0o777 == 0o600
    assert json.loads(capture.read_text())["prompt"] == backend.prompt
    assert main(["parse", str(capture), "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert (replayed["reasoning"], replayed["tool_calls"]) == (
        "Private thought",
        [response.json()["choices"][0]["message"]["tool_calls"][0]["function"]],
    )


@pytest.mark.slow
def test_a_client_that_does_not_read_leaves_no_error_at_the_exit(backend):
    backend.say(["x" * 50_000] * 5000)
    body = json.dumps({"messages": HELLO, "stream": True}).encode()
    with (
        processes.proxy("--backend-url", backend.url, "--drain-timeout", 2) as server,
        socket.create_connection(("127.0.0.1", server.port)) as client,
    ):
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        eventually(lambda: backend.requests)
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "ERROR" not in server.log


@pytest.mark.slow
def test_the_oldest_captures_are_deleted_and_a_failed_one_leaves_nothing(backend, tmp_path):
    (tmp_path / "mine-abcdef.json").write_text("{}")
    with processes.proxy(
        "--backend-url", backend.url, "--capture-dir", tmp_path, "--max-capture-bytes", 50_000
    ) as server:
        proxy = Clients(server.url)
        for number in range(4):
            proxy.http.headers["X-Request-Id"] = f"id{number}"
            proxy.choice(messages=[{"role": "user", "content": "x" * 10_000}])
            eventually(lambda number=number: [*tmp_path.glob(f"id{number}*.json")])
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))  # as a full disk does
        proxy.choice(messages=[{"role": "user", "content": "x" * 30_000}])
        eventually(lambda: "cannot save the capture" in server.log)
    assert sorted(file.name.partition("-")[0] for file in tmp_path.iterdir()) == ["id2", "id3", "mine"]
