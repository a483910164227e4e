"""A backend stays in service while it answers, and leaves it when it says that it is unwell."""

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


class Moody(FakeBackend):
    """`moods` gives, for a path, what answers in its place. It may return None to let the request through."""

    def reset(self):
        super().reset()
        self.moods, self.queries, self.moody = {}, [], 0

    async def _handle(self, request):
        self.queries.append(request.query_string)
        if mood := self.moods.get(request.path):
            self.moody += 1
            if (response := await mood(request)) is not None:
                return response
        return await super()._handle(request)


def status(code, **headers):
    async def answer(request):
        return web.Response(status=code, text="no", headers=headers)

    return answer


async def hang_up(request):
    request.transport.abort()
    return web.Response()


async def stall(request):
    await asyncio.sleep(60)


@pytest.mark.parametrize("mood", [status(429), status(404), status(503), hang_up, stall], ids=range(5))
def test_a_failed_look_refuses_no_request(mood):
    with Moody() as backend, serving(backend) as proxy:
        backend.moods["/v1/models"] = mood
        eventually(lambda: proxy.choice() and backend.moody)
        for _ in range(20):
            assert proxy.choice() and proxy.http.get("/ready").status_code == 200
        assert proxy.http.get("/v1/models").json()["data"][0]["max_model_len"] == backend.context


def test_a_second_model_in_the_list_changes_nothing():
    with FakeBackend() as backend, serving(backend) as proxy:
        backend.models, backend.paths = ("an-adapter", "fake"), []
        eventually(lambda: "/health" in backend.paths)
        assert proxy.post().json()["model"] == "fake"


def test_ready_follows_the_engines_own_word_unless_it_answers(monkeypatch):
    monkeypatch.setattr(http, "_ANSWER_SECONDS", 1)
    with Moody() as backend, serving(backend) as proxy:
        backend.moods["/health"] = status(503)
        proxy.until_ready(503)
        eventually(lambda: proxy.choice() and proxy.http.get("/ready").status_code == 200)
        proxy.until_ready(503)
        backend.moods.clear()
        proxy.until_ready()


def test_a_request_waits_for_a_workers_first_look():
    released = threading.Event()

    async def slowly(request):
        await asyncio.to_thread(released.wait, 10)

    with Moody() as backend, ThreadPoolExecutor(1) as pool:
        backend.moods["/v1/models"] = slowly
        with serving(backend, ready=False) as proxy:
            asked = pool.submit(proxy.choice)
            eventually(lambda: "open_streams 1" in proxy.http.get("/metrics").text)
            released.set()
            assert asked.result()["message"]["content"] == "Fine."


def test_a_default_that_the_backend_lacks_keeps_the_model_from_being_ready():
    with FakeBackend("llamacpp") as backend, serving(backend, sampling='{"priority": 1}', ready=False) as proxy:
        eventually(lambda: "no option priority" in proxy.http.get("/ready").text)


def test_a_key_in_the_url_is_sent_and_neither_it_nor_the_address_is_shown(caplog):
    with Moody() as backend, serving(backend_url=f"{backend.url}/v1?key=s3cret", api_key=["front"]) as proxy:
        proxy.http.headers["X-Api-Key"] = "front"
        backend.say("", status=500, error="bad key s3cret")
        assert "bad key [key]" in proxy.post().text and set(backend.queries) == {"key=s3cret"}
        backend.moods = {"/v1/models": hang_up, "/v1/completions": hang_up}
        proxy.until_ready(503)
        told = proxy.http.get("/ready").text + proxy.post().text
        assert "cannot be reached" in told and str(backend.port) not in told
        assert "problem" not in proxy.http.get("/ready", headers={"X-Api-Key": ""}).text
    assert str(backend.port) in caplog.text and "s3cret" not in caplog.text


def test_a_scheme_in_capitals_checks_certificates_too():
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with FakeBackend(tls=tls) as backend, serving(backend_url=backend.url.upper(), ready=False) as proxy:
        eventually(lambda: "certificate" in proxy.http.get("/ready").text)
        assert not backend.paths


def test_the_second_try_takes_a_new_connection():
    used = set()

    async def hang_up_if_used(request):
        return await hang_up(request) if request.transport in used else None

    async def note(request):
        used.add(request.transport)

    with Moody() as backend, serving(backend) as proxy:
        backend.moods["/v1/completions"] = note
        backend.say("Fine.", pause=0.1)
        proxy.post(n=8)
        backend.moods["/v1/completions"] = hang_up_if_used
        assert len(used) == 8 and proxy.choice()


def test_the_backends_retry_after_is_passed_on():
    with Moody() as backend, serving(backend) as proxy:
        backend.moods["/v1/completions"] = status(429, **{"Retry-After": "30"})
        assert proxy.post().headers["Retry-After"] == "30"


def test_a_finished_stream_need_not_be_closed():
    async def linger(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"text": "Hi", "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n')
        await asyncio.sleep(60)

    with Moody() as backend, serving(backend) as proxy:
        backend.moods["/v1/completions"] = linger
        assert proxy.http.post("/v1/chat/completions", json={"messages": HELLO}, timeout=10).status_code == 200


def test_running_out_of_files_is_not_blamed_on_the_backend(monkeypatch):
    def no_socket(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    with Moody() as backend, serving(backend) as proxy:
        backend.moods["/v1/completions"] = hang_up  # so that a new connection is needed
        monkeypatch.setattr("aiohappyeyeballs.start_connection", no_socket)
        assert proxy.error() == (503, "too_many_streams")


def test_a_backend_that_stalls_in_rendering_holds_up_no_other_model(backend, tmp_path):
    with Moody(template="") as stalled, ThreadPoolExecutor(50) as pool:
        (tmp_path / "c.yaml").write_text(f"""
            models:
              - {{served_model_name: stalled, backend_url: "{stalled.url}"}}
              - {{served_model_name: well, backend_url: "{backend.url}"}}
        """)
        with serving(config=str(tmp_path / "c.yaml")) as proxy:
            eventually(lambda: proxy.post(model="stalled").status_code == 200)
            stalled.moods["/tokenize"] = stall
            for _ in range(50):
                pool.submit(
                    proxy.http.post, "/v1/chat/completions", json={"model": "stalled", "messages": HELLO}, timeout=4
                )
            eventually(lambda: stalled.moody >= 16)
            large = {"model": "well", "messages": HELLO, "metadata": "x" * 1_100_000}
            assert proxy.http.post("/v1/chat/completions", json=large, timeout=20).status_code == 200
