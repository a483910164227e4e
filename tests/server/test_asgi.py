"""The public ASGI application, under a server and inside an application that are not the proxy's own."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from fastapi import FastAPI

from examples.local import processes
from tests.support.backend import Script
from tests.support.proxy import HELLO, TOOLS, Clients, call, eventually, hosting
from toolcall_proxy import SetupError, config
from toolcall_proxy.asgi import create_app


def mounted(proxy, **options):
    host = FastAPI(**options)
    host.mount("/llm", proxy)
    return host


def streamed_calls(clients):
    with clients.openai.chat.completions.stream(model="any", messages=HELLO, tools=TOOLS) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        choice = stream.get_final_completion().choices[0]
    assert len(pieces) > 1
    assert choice.finish_reason == "tool_calls"
    return [(made.function.name, json.loads(made.function.arguments)) for made in choice.message.tool_calls]


def in_process(app, base_url="http://localhost"):
    """A client that opens no socket, and that gives the application `base_url` as the server's address."""
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base_url)


async def status_of_a_chat(app, base_url="http://localhost", **headers):
    async with in_process(app, base_url) as client:
        return (await client.post("/v1/chat/completions", json={"messages": HELLO}, headers=headers)).status_code


@contextmanager
def nothing_left_running(caplog):
    threads, files = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    yield
    eventually(lambda: set(threading.enumerate()) <= threads and len(os.listdir("/dev/fd")) <= files)
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


@contextmanager
def under_uvicorn(backend, *flags):
    port = processes.free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", "toolcall_proxy.asgi:create_app", "--port", port, *flags]
    with processes.running(command, port, "/ready", os.environ | {"TOOLCALL_PROXY_BACKEND_URL": backend.url}) as server:
        yield server


def test_the_mounted_app_streams_a_tool_call_to_the_openai_sdk(backend):
    backend.say(call("Tromsø"), pause=0.02)  # Tokens that arrive together are sent as one piece.
    with hosting(mounted(create_app(backend_url=backend.url))) as url:
        assert streamed_calls(Clients(f"{url}/llm")) == [("weather", {"city": "Tromsø"})]


def test_the_other_routes_work_under_a_prefix_and_behind_the_hosts_middleware(backend):
    host = mounted(create_app(backend_url=backend.url, pass_routes="/v1/completions"))

    @host.middleware("http")
    async def keep_state(request, call_next):
        request.state.record = "the host's"
        response = await call_next(request)
        assert request.state.record == "the host's"
        return response

    with hosting(host) as url:
        proxy = Clients(f"{url}/llm")
        stored = proxy.openai.responses.create(model="any", input="Hello")
        assert proxy.openai.responses.retrieve(stored.id).output_text == "Fine."
        assert proxy.events("/agent/v1/messages", model="any", max_tokens=9)[-1]["type"] == "message_stop"
        assert proxy.http.post("/v1/completions", json={"prompt": "Hello", "stream": True}).status_code == 200
        assert "/llm/openapi.json" in proxy.http.get("/docs").text
        assert "/llm/docs lists" in proxy.http.get("/v1/nothing").json()["error"]["message"]
        metrics = proxy.http.get("/metrics").text
        assert "toolcall_proxy_requests_total{" in metrics
        assert "_created" not in metrics


@pytest.mark.parametrize(
    "host_of",
    [lambda proxy: proxy, mounted, lambda proxy: mounted(proxy, lifespan=proxy.lifespan)],
    ids=["alone", "mounted", "mounted with its lifespan"],
)
def test_nothing_is_left_running_after_the_host_stops(backend, tmp_path, caplog, host_of):
    proxy = create_app(backend_url=backend.url, store=tmp_path / "store.db")
    host = host_of(proxy)
    backend.say(call())
    with hosting(FastAPI()):  # uvloop opens a few files for the whole process when it first runs.
        pass
    with nothing_left_running(caplog), hosting(host) as url:
        clients = Clients(url if host is proxy else f"{url}/llm")
        with clients.http:
            assert clients.events(tools=TOOLS)[-1]["choices"][0]["finish_reason"] == "tool_calls"
    assert [file.name for file in tmp_path.iterdir()] == ["store.db"]  # SQLite removes its journal when it is closed.


def test_the_lifespan_leaves_no_task_in_a_loop_that_goes_on_and_can_begin_again(backend):
    proxy = create_app(backend_url=backend.url)

    async def run():
        for _ in range(2):
            async with proxy.lifespan():
                assert await status_of_a_chat(proxy) == 200
            assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())


def test_simultaneous_first_requests_start_one_proxy_in_each_event_loop(backend, caplog):
    async def run():
        assert await asyncio.gather(*(status_of_a_chat(proxy) for _ in range(3))) == [200] * 3
        assert [task.get_name() for task in asyncio.all_tasks()].count("toolcall-proxy") == 1

    with nothing_left_running(caplog):
        proxy = create_app(backend_url=backend.url)
        asyncio.run(run())
        asyncio.run(run())


def test_a_host_that_stops_while_the_proxy_starts_leaves_nothing_running(backend, caplog):
    async def run():
        request = asyncio.create_task(status_of_a_chat(proxy))
        while "toolcall-proxy" not in [task.get_name() for task in asyncio.all_tasks()]:
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        request.cancel()

    with nothing_left_running(caplog):
        proxy = create_app(backend_url=backend.url)
        asyncio.run(run())


def test_a_failed_start_is_raised_to_the_host_and_tried_again(backend, template_file):
    proxy = create_app(backend_url=backend.url, chat_template=template_file)

    async def run():
        os.rename(template_file, template_file + ".away")
        with pytest.raises(SetupError, match="tokenizer_config"):
            await status_of_a_chat(proxy)
        os.rename(template_file + ".away", template_file)
        assert await status_of_a_chat(proxy) == 200

    asyncio.run(run())


@pytest.mark.slow
def test_uvicorn_runs_the_factory_and_its_shutdown_lets_a_stream_finish(backend):
    with under_uvicorn(backend) as server, ThreadPoolExecutor() as pool:
        backend.say(call(), pause=0.02)
        assert streamed_calls(Clients(server.url)) == [("weather", {"city": "Oslo"})]
        backend.scripts = [script := Script(["word"] * 20, pause=0.05)]
        events = pool.submit(Clients(server.url).events)
        eventually(lambda: script.sent)
        server.process.terminate()
        assert events.result()[-1]["choices"][0]["finish_reason"] == "stop"
        server.process.wait(10)
        assert "Application shutdown complete" in server.log
        assert "ERROR" not in server.log


@pytest.mark.slow
def test_a_stream_that_the_hosts_shutdown_cuts_does_not_look_complete(backend):
    script = backend.say(["word"] * 1000, pause=0.05)
    with under_uvicorn(backend, "--timeout-graceful-shutdown", 1) as server, ThreadPoolExecutor() as pool:
        events = pool.submit(Clients(server.url).events)
        eventually(lambda: script.sent > 2)
        server.process.terminate()
        with pytest.raises(httpx.RemoteProtocolError):
            events.result()
        assert script.abandoned.wait(10)


_COMPARE_PROCESS_STATE = """
import asyncio, gc, logging, os, resource, signal, sys
import httpx, prometheus_client
from sse_starlette.sse import AppStatus

def state():
    registry = prometheus_client.CollectorRegistry()
    prometheus_client.Counter("the_hosts", "", registry=registry)
    loggers = logging.getLogger(), logging.getLogger("toolcall_proxy")
    return (
        [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)],
        [(logger.level, logger.propagate, [*logger.handlers]) for logger in loggers],
        (AppStatus.enable_automatic_graceful_drain, AppStatus.should_exit),
        (sys.getswitchinterval(), gc.get_freeze_count(), resource.getrlimit(resource.RLIMIT_NOFILE), {**os.environ}),
        b"_created" in prometheus_client.generate_latest(registry),
        [metric.name for metric in prometheus_client.REGISTRY.collect()],
    )

async def main():
    before = state()
    from toolcall_proxy.asgi import create_app
    proxy = create_app(backend_url=sys.argv[1])
    async with proxy.lifespan(), httpx.AsyncClient(transport=httpx.ASGITransport(proxy)) as client:
        body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
        assert "[DONE]" in (await client.post("http://localhost/v1/chat/completions", json=body)).text
        assert state() == before, (state(), before)

asyncio.run(main())
"""


@pytest.mark.slow
def test_the_state_of_the_process_is_left_to_the_host(backend):
    subprocess.run([sys.executable, "-c", _COMPARE_PROCESS_STATE, backend.url], check=True)


@pytest.mark.parametrize(
    ("settings", "server", "headers", "status"),
    [
        ({}, "http://127.0.0.1", {"Origin": "https://pages.example"}, 403),
        ({}, "http://127.0.0.1", {"Host": "pages.example"}, 403),
        ({"allowed_origins": "https://app.test"}, "http://127.0.0.1", {"Origin": "https://app.test"}, 200),
        ({}, "http://[::ffff:127.0.0.1]", {}, 200),
        ({}, "http://192.0.2.1", {"Host": "localhost"}, 403),
        ({"allow_anonymous": True}, "http://192.0.2.1", {}, 200),
        ({"allow_anonymous": True}, "http://192.0.2.1", {"Origin": "https://pages.example"}, 403),
        ({"api_key": "secret"}, "http://192.0.2.1", {}, 401),
        ({"api_key": "secret"}, "http://192.0.2.1", {"Authorization": "Bearer secret"}, 200),
    ],
    ids=str,
)
def test_with_no_key_it_serves_only_loopback_and_no_web_page(backend, settings, server, headers, status):
    assert asyncio.run(status_of_a_chat(create_app(backend_url=backend.url, **settings), server, **headers)) == status


def test_keywords_are_a_config_files_keys_and_beat_the_environment_and_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "proxy.yaml").write_text("max_streams: 1\nmax_nesting: 10\nstore_lifetime: 1")
    monkeypatch.setenv("TOOLCALL_PROXY_MAX_STREAMS", "2")
    monkeypatch.setenv("TOOLCALL_PROXY_MAX_NESTING", "20")
    monkeypatch.setenv("TOOLCALL_PROXY_TEAM", "secret")
    keywords = {
        "config": file,
        "max_streams": 3,
        "max_nesting": None,
        "api_key": {"team": "${TOOLCALL_PROXY_TEAM}"},
        "sampling": {"temperature": 0.5},
        "backend_url": "http://127.0.0.1:1",
        "models": ({"served_model_name": "a", "aliases": ("b", "c")}, {"served_model_name": "d", "aliases": "e"}),
    }
    settings, unknown_variables = config.load_for_host(keywords)
    assert (settings.max_streams, settings.max_nesting, settings.store_lifetime) == (3, 20, 1)
    assert (settings.key_labels, unknown_variables) == ({"secret": "team"}, [])
    assert [(model.aliases, model.sampling.temperature) for model in settings.models] == [
        (("b", "c"), 0.5),
        (("e",), 0.5),
    ]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"backend_url": None}, "no backend is set"),
        ({"api_keys": "secret"}, "create_app: unknown key 'api_keys'; did you mean 'api_key'"),
        ({"api_key": None}, "create_app: api_key: the key is empty"),
        ({"max_streams": "many"}, "create_app: max_streams"),
        ({"tool_call_parser": "hermez"}, "hermes"),
        ({"store": "./no/such/folder.db"}, "store: cannot open"),
    ],
    ids=str,
)
def test_a_mistake_in_the_settings_is_raised_at_once(backend, settings, problem):
    with pytest.raises(SetupError, match=problem):
        create_app(**{"backend_url": backend.url} | settings)


def test_a_setting_that_only_the_command_applies_gets_a_warning(backend, caplog):
    create_app(backend_url=backend.url, host="0.0.0.0", log_level="error")
    assert [message.split()[2] for message in caplog.messages] == ["host", "log_level"]
