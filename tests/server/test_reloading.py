"""Reloading the settings of a running process with SIGHUP."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from examples.local import processes
from tests.support.backend import FakeBackend, Script
from tests.support.proxy import HELLO, Clients, eventually


@contextmanager
def reloading(folder, **settings):
    """Yield the server, and a function that changes its config file, reloads it and waits for the result in the log."""
    file, workers = folder / "config.yaml", settings.get("workers", 1)
    file.write_text(json.dumps(settings))
    with processes.proxy("--config", file) as server:
        eventually(lambda: server.log.count("is ready") >= workers, seconds=120)

        def reload(text=None, expect="are reloaded", **changes):
            before = server.log.count(expect)
            file.write_text(json.dumps(settings | changes) if text is None else text)
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: server.log.count(expect) == before + (workers if expect == "are reloaded" else 1))

        yield server, reload


def client(server, key):
    proxy = Clients(server.url)
    proxy.http.headers["Authorization"] = f"Bearer {key}"
    return proxy


def statuses(server, key, times=1):
    with ThreadPoolExecutor(4) as pool:
        return set(pool.map(lambda _: client(server, key).post().status_code, range(times)))


def workers_of(server):
    pid = server.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in children if "spawn_main" in Path(f"/proc/{child}/cmdline").read_text()]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_key_is_rotated_and_the_backend_replaced_under_an_open_stream(backend, tmp_path, workers):
    backend.scripts = [Script(["word"] * 60, pause=0.05)]
    settings = {"backend_url": backend.url, "api_key": "old-key", "workers": workers}
    with FakeBackend() as second, reloading(tmp_path, **settings) as (server, reload), ThreadPoolExecutor(1) as pool:
        stream = pool.submit(client(server, "old-key").deltas)
        eventually(lambda: backend.requests)
        reload(api_key={"team": "new-key"}, backend_url=second.url)
        assert (statuses(server, "old-key", 12), statuses(server, "new-key", 12)) == ({401}, {200})
        assert "".join(delta.get("content") or "" for delta in stream.result()) == "word" * 60
        assert (len(backend.requests), len(second.requests)) == (1, 12)
        assert "key=team" in server.log
        assert "-key" not in server.log.replace("api-key", "")
        if workers > 1:  # The workers that replace killed ones must not go back to the first settings.
            for worker in workers_of(server):
                os.kill(worker, signal.SIGKILL)
            eventually(lambda: server.log.count("is ready") == 6, seconds=120)
            assert (statuses(server, "old-key", 4), statuses(server, "new-key", 4)) == ({401}, {200})


@pytest.mark.slow
def test_a_mistake_changes_nothing_and_other_settings_follow(backend, tmp_path):
    with reloading(tmp_path, backend_url=backend.url, api_key="old-key") as (server, reload):
        reload("api_key: [new-key", expect="not reloaded")
        reload(f"backend_url: {backend.url}", expect="no API key would be left")
        reload(api_key="new-key", tool_call_parser="unheard_of", expect="not reloaded")
        assert (statuses(server, "old-key"), statuses(server, "new-key")) == ({200}, {401})

        proxy = client(server, "old-key")
        stored = proxy.http.post("/v1/responses", json={"input": "Hello"}).json()["id"]
        reload(store="off", allowed_origins="https://app.test", pass_routes="/tokenize", log_format="json")
        assert "the new store needs a restart" in server.log
        assert server.log.count("is ready") == 1
        assert proxy.http.get(f"/v1/responses/{stored}").status_code == 200
        response = proxy.http.post("/tokenize", json={"messages": HELLO}, headers={"Origin": "https://app.test"})
        assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, "https://app.test")
        eventually(lambda: '"route": "/tokenize"' in server.log)
