"""The proxy on a loopback socket, in a thread of the test's own process."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from functools import cached_property

import httpx
import uvicorn

from examples.local.processes import free_port
from toolcall_proxy import config
from toolcall_proxy.server.app import build_app
from toolcall_proxy.server.run import UVICORN_OPTIONS
from toolcall_proxy.server.service import Service

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": WEATHER}}]
HELLO = [{"role": "user", "content": "Hello"}]


def call(city="Oslo", name="weather"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'city': city}}, ensure_ascii=False)}\n</tool_call>"


class Clients:
    """An HTTP client and both SDKs, pointed at one proxy, with shortcuts for chat completions."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=300, verify=False, trust_env=False)

    @cached_property
    def openai(self):
        import openai  # The SDKs take seconds to import, which the process that only hands out tests need not spend.

        http = openai.DefaultHttpxClient(verify=False)  # Loading certificates takes longer than most tests.
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, http_client=http)

    @cached_property
    def anthropic(self):
        import anthropic

        http = anthropic.DefaultHttpxClient(verify=False)
        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0, http_client=http)

    def post(self, **body):
        return self.http.post("/v1/chat/completions", json={"messages": HELLO, **body})

    def choice(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]

    def error(self, **body):
        response = self.post(**body)
        return response.status_code, response.json()["error"]["code"]

    def events(self, path="/v1/chat/completions", **body):
        body = {"messages": HELLO} | body if "input" not in body else body
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        return [json.loads(line[5:]) for line in response.text.split("\n") if line.startswith("data: {")]

    def deltas(self, **body):
        return [choice["delta"] for chunk in self.events(**body) for choice in chunk.get("choices", ())]

    def until_ready(self, status=200):
        eventually(lambda: self.http.get("/ready").status_code == status)


def eventually(condition, seconds=20):
    """Poll until the condition returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def log_line(caplog, request_id):
    """The fields of a request's log line, which is written only after the response has ended."""

    def lines():
        return {record.fields["id"]: record.fields for record in caplog.records if record.msg == "request"}

    return eventually(lambda: lines().get(request_id))


class _Server(uvicorn.Server):
    """Stops without uvicorn's pauses of 0.1 s, since the tests stop hundreds of servers."""

    async def main_loop(self):
        await self.on_tick(0)  # This sets the Date and Server headers.
        while not self.should_exit:
            await asyncio.sleep(0.01)

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        for connection in [*self.server_state.connections]:
            connection.shutdown()
        while self.server_state.connections or self.server_state.tasks:
            await asyncio.sleep(0.002)
        await self.lifespan.shutdown()


@contextmanager
def hosting(app, **options):
    """Run an ASGI application under uvicorn with these options, and yield its URL."""
    port = free_port()
    server = _Server(uvicorn.Config(app, port=port, **{"log_config": None} | options))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def serving(backend=None, *, ready=True, **flags):
    """Run a proxy with these settings, and yield its clients. With `ready`, first wait until its model is loaded."""
    flags.setdefault("cache_warming", "off")  # A warming request would take the next script of a shared backend.
    settings = config.load(({"backend_url": backend.url} if backend else {}) | flags)
    with hosting(build_app(Service(settings)), **UVICORN_OPTIONS) as url, (clients := Clients(url)).http:
        if ready:
            clients.until_ready()
        yield clients
