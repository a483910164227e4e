"""A backend stays in service while it answers, and leaves service when its health checks fail."""

import asyncio
import errno
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from aiohttp import web

from tests.support.backend import FakeBackend
from tests.support.proxy import HELLO, eventually, serving
from toolcall_proxy.backends import http


class FaultyBackend(FakeBackend):
    """`faults` maps a path to a handler that answers instead. A handler that returns None lets the request through."""

    def reset(self):
        super().reset()
        self.faults, self.queries, self.fault_count = {}, [], 0

    async def _handle(self, request):
        self.queries.append(request.query_string)
        if fault := self.faults.get(request.path):
            self.fault_count += 1
            if (response := await fault(request)) is not None:
                return response
        return await super()._handle(request)


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr("toolcall_proxy.models.served._POLL_SECONDS", 0.05)


def status(code, **headers):
    async def answer(request):
        return web.Response(status=code, text="no", headers=headers)

    return answer


async def hang_up(request):
    request.transport.abort()
    return web.Response()


async def stall(request):
    await asyncio.sleep(60)


@pytest.mark.parametrize("fault", [status(429), status(404), status(503), hang_up, stall], ids=range(5))
@pytest.mark.slow
def test_a_failed_health_check_refuses_no_request(fault):
    with FaultyBackend() as backend, serving(backend) as proxy:
        backend.faults["/v1/models"] = fault
        eventually(lambda: proxy.choice() and backend.fault_count)
        for _ in range(20):
            assert proxy.choice()
            assert proxy.http.get("/ready").status_code == 200
        assert proxy.http.get("/v1/models").json()["data"][0]["max_model_len"] == backend.context


def test_a_second_model_in_the_list_changes_nothing():
    with FakeBackend() as backend, serving(backend) as proxy:
        backend.models, backend.paths = ("an-adapter", "fake"), []
        eventually(lambda: "/health" in backend.paths)
        assert proxy.post().json()["model"] == "fake"


@pytest.mark.slow
def test_ready_follows_the_health_route_unless_the_engine_still_generates(monkeypatch):
    monkeypatch.setattr(http, "_ANSWER_SECONDS", 1)
    with FaultyBackend() as backend, serving(backend) as proxy:
        backend.faults["/health"] = status(503)
        proxy.until_ready(503)
        eventually(lambda: proxy.choice() and proxy.http.get("/ready").status_code == 200)
        proxy.until_ready(503)
        backend.faults.clear()
        proxy.until_ready()


def test_a_request_waits_for_a_workers_first_health_check():
    released = threading.Event()

    async def slowly(request):
        await asyncio.to_thread(released.wait, 10)

    with FaultyBackend() as backend, ThreadPoolExecutor(1) as pool:
        backend.faults["/v1/models"] = slowly
        with serving(backend, ready=False) as proxy:
            asked = pool.submit(proxy.choice)
            eventually(lambda: "open_streams 1" in proxy.http.get("/metrics").text)
            released.set()
            assert asked.result()["message"]["content"] == "Fine."


def test_a_default_that_the_backend_lacks_keeps_the_model_from_being_ready():
    with FakeBackend("llamacpp") as backend, serving(backend, sampling='{"priority": 1}', ready=False) as proxy:
        eventually(lambda: "no option priority" in proxy.http.get("/ready").text)


def test_a_key_in_the_url_is_sent_and_neither_it_nor_the_address_is_shown(caplog):
    with FaultyBackend() as backend, serving(backend_url=f"{backend.url}/v1?key=s3cret", api_key=["front"]) as proxy:
        proxy.http.headers["X-Api-Key"] = "front"
        backend.say("", status=500, error="bad key s3cret")
        assert "bad key [key]" in proxy.post().text
        assert set(backend.queries) == {"key=s3cret"}
        backend.faults = {"/v1/models": hang_up, "/v1/completions": hang_up}
        proxy.until_ready(503)
        told = proxy.http.get("/ready").text + proxy.post().text
        assert "cannot be reached" in told
        assert str(backend.port) not in told
        assert "problem" not in proxy.http.get("/ready", headers={"X-Api-Key": ""}).text
    assert str(backend.port) in caplog.text
    assert "s3cret" not in caplog.text


def test_a_scheme_in_capitals_checks_certificates_too():
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with FakeBackend(tls=tls) as backend, serving(backend_url=backend.url.upper(), ready=False) as proxy:
        eventually(lambda: "certificate" in proxy.http.get("/ready").text)
        assert not backend.paths


def test_a_retried_request_takes_a_new_connection():
    used = set()

    async def hang_up_if_used(request):
        return await hang_up(request) if request.transport in used else None

    async def note(request):
        used.add(request.transport)

    with FaultyBackend() as backend, serving(backend) as proxy:
        backend.faults["/v1/completions"] = note
        backend.say("Fine.", pause=0.1)
        proxy.post(n=8)
        backend.faults["/v1/completions"] = hang_up_if_used
        assert len(used) == 8
        assert proxy.choice()


def test_the_backends_retry_after_is_passed_on():
    with FaultyBackend() as backend, serving(backend) as proxy:
        backend.faults["/v1/completions"] = status(429, **{"Retry-After": "30"})
        assert proxy.post().headers["Retry-After"] == "30"


def test_a_finished_stream_need_not_be_closed():
    async def linger(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"text": "Hi", "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n')
        await asyncio.sleep(60)

    with FaultyBackend() as backend, serving(backend) as proxy:
        backend.faults["/v1/completions"] = linger
        assert proxy.http.post("/v1/chat/completions", json={"messages": HELLO}, timeout=10).status_code == 200


def test_running_out_of_files_is_not_blamed_on_the_backend(monkeypatch):
    def no_socket(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    with FaultyBackend() as backend, serving(backend) as proxy:
        backend.faults["/v1/completions"] = hang_up  # This makes the proxy open a new connection.
        monkeypatch.setattr("aiohappyeyeballs.start_connection", no_socket)
        assert proxy.error() == (503, "too_many_streams")


@pytest.mark.slow
def test_a_backend_that_stalls_in_rendering_blocks_no_other_model(backend, tmp_path):
    with FaultyBackend(template="") as stalled, ThreadPoolExecutor(50) as pool:
        (tmp_path / "c.yaml").write_text(f"""
            models:
              - {{served_model_name: stalled, backend_url: "{stalled.url}"}}
              - {{served_model_name: well, backend_url: "{backend.url}"}}
        """)
        with serving(config=str(tmp_path / "c.yaml")) as proxy:
            eventually(lambda: proxy.post(model="stalled").status_code == 200)
            stalled.faults["/tokenize"] = stall
            for _ in range(50):
                pool.submit(
                    proxy.http.post, "/v1/chat/completions", json={"model": "stalled", "messages": HELLO}, timeout=4
                )
            eventually(lambda: stalled.fault_count >= 16)
            large = {"model": "well", "messages": HELLO, "metadata": "x" * 1_100_000}
            assert proxy.http.post("/v1/chat/completions", json=large, timeout=20).status_code == 200
