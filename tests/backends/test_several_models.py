"""A backend that lists several models, and whose list changes while the proxy runs."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.local.processes import free_port
from tests.support import templates
from tests.support.backend import FakeBackend, Refused
from tests.support.proxy import HELLO, call, eventually, serving
from tests.support.swapping import Ollama, Router, Swap
from toolcall_proxy.cli.main import main

NOT_FOUND = 404, "model_not_found"


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr("toolcall_proxy.models.served._POLL_SECONDS", 0.05)


@pytest.fixture
def _no_polls(monkeypatch):
    monkeypatch.setattr("toolcall_proxy.models.served._POLL_SECONDS", 60)


def listed(proxy):
    return {card["id"]: card.get("context_window") for card in proxy.http.get("/v1/models").json()["data"]}


def reached(proxy, backend, name):
    """Return the model that a request for this name reaches, and the name in the template that it gets."""
    response = proxy.post(model=name)
    assert response.status_code == 200, response.text
    return backend.requests[-1]["model"], backend.prompt[1:].partition("]")[0]


def wait_for_health_checks(backend):
    backend.paths.clear()
    eventually(lambda: backend.paths.count("/v1/models") > 2)


@pytest.mark.parametrize("kind", [Router, Swap])
def test_each_model_is_listed_unloaded_and_only_its_requests_load_it(kind, capsys):
    with kind("a", "b") as backend, serving(backend) as proxy:
        assert listed(proxy) == {"a": 4096, "b": 4096}
        assert main(["connect", "pi", "--url", proxy.url, "--model", "b"]) == 0
        assert "4,096 tokens of context" in capsys.readouterr().out
        assert proxy.error(model="c") == proxy.error() == NOT_FOUND
        assert backend.started == []
        for name in "aba":
            assert reached(proxy, backend, name) == (name, name)
            wait_for_health_checks(backend)
            listed(proxy)
        assert backend.started == ["a", "b", "a"]


def test_llama_swap_does_not_start_its_only_model_for_a_health_check():
    with Swap("a") as backend, serving(backend) as proxy:
        assert reached(proxy, backend, "any") == ("a", "a")
        backend.running = None  # Its time to live has passed.
        wait_for_health_checks(backend)
        assert backend.started == ["a"]


def test_a_model_that_cannot_be_served_fails_alone():
    with Router("a", "broken", "huge") as backend, serving(backend) as proxy:
        assert proxy.error(model="broken") == (400, "model_unusable")
        assert "failed to load" in proxy.post(model="huge").text
        wait_for_health_checks(backend)
        assert reached(proxy, backend, "a") == ("a", "a")
        ready = proxy.http.get("/ready")
        assert ready.status_code == 200
        assert "failed to load" in ready.json()["models"][2]["problem"]


@pytest.mark.usefixtures("_no_polls")
def test_a_new_model_is_reached_at_once_and_unknown_names_stay_with_the_first():
    with Router("a") as backend, serving(backend, served_model_name="ours") as proxy:
        backend.models = "b", "a"
        assert [reached(proxy, backend, name)[1] for name in ("b", "any", "ours", "a")] == ["b", "a", "a", "a"]
        assert [*listed(proxy)] == ["ours", "b"]


def test_a_removed_models_name_does_not_reach_the_one_that_is_left():
    with Router("a", "b") as backend, serving(backend) as proxy:
        backend.models = ("b",)
        eventually(lambda: [*listed(proxy)] == ["b"])
        assert proxy.error(model="a") == NOT_FOUND
        assert reached(proxy, backend, "any") == ("b", "b")


def test_a_model_that_replaces_the_only_one_is_served_with_its_own_template():
    with Router("a") as backend, serving(backend) as proxy:
        assert reached(proxy, backend, "a") == ("a", "a")
        backend.models = ("b",)
        eventually(lambda: [*listed(proxy)] == ["b"])
        assert reached(proxy, backend, "a") == ("b", "b")


@pytest.mark.parametrize(("chosen", "other"), [(["a"], 200), (["a", "b"], 404)])
def test_backend_model_chooses_among_the_listed(chosen, other):
    with Router("a", "b", "c") as backend, serving(backend, backend_model=chosen) as proxy:
        assert [*listed(proxy)] == chosen
        assert [reached(proxy, backend, name)[1] for name in chosen] == chosen
        assert (proxy.error(model="c"), proxy.post(model="unlisted").status_code) == (NOT_FOUND, other)


def test_a_named_template_is_never_used_for_another_model(template_file):
    with Router("a") as backend, serving(backend, chat_template=template_file) as proxy:
        backend.models = "a", "b"
        wait_for_health_checks(backend)
        assert ([*listed(proxy)], proxy.error(model="b")) == (["a"], NOT_FOUND)
        backend.models = ("b",)
        proxy.until_ready(503)
        assert "no model 'a'" in proxy.post(model="a").text
        assert not backend.requests


@pytest.mark.parametrize("flags", [{"tool_call_parser": "hermes"}, {"served_model_name": "ours"}])
def test_a_setting_for_one_model_needs_that_model_chosen(flags):
    with Router("a", "b") as backend, serving(backend, ready=False, **flags) as proxy:
        assert "lists a, b; choose with --backend-model" in proxy.post(model="a").text


def test_a_request_that_waited_for_the_backend_gets_the_model_that_it_named():
    port = free_port()
    with serving(backend_url=f"http://127.0.0.1:{port}", ready=False) as proxy, ThreadPoolExecutor(1) as pool:
        asked = pool.submit(proxy.http.post, "/agent/v1/chat/completions", json={"model": "b", "messages": HELLO})
        eventually(lambda: "open_streams 1" in proxy.http.get("/metrics").text)
        with Router("a", "b", port=port) as backend:
            assert (asked.result().json()["model"], backend.started) == ("b", ["b"])


def test_a_routers_metrics_are_asked_by_model_and_load_nothing():
    with Router("a", "b") as backend, serving(backend, pass_routes=["all"]) as proxy:
        proxy.http.get("/backend/metrics?model=b")
        assert "/metrics?model=b&autoload=false" in backend.queries
        assert backend.started == []


def test_check_and_render_take_each_model(tmp_path, capsys):
    (tmp_path / "request.json").write_text(json.dumps({"model": "b", "messages": HELLO}))
    with Router("a", "broken", "b") as backend:
        assert main(["render", str(tmp_path / "request.json"), "--backend-url", backend.url]) == 0
        assert capsys.readouterr().out.startswith("[b]")
        backend.say(call(name="get_weather"))
        assert main(["check", "--json", "--backend-url", backend.url]) == 1
        steps = json.loads(capsys.readouterr().out)["steps"]
        assert [step["detail"].partition(":")[0] for step in steps if step["status"] == "failed"] == ["broken"]
        assert [request["model"] for request in backend.requests] == ["a", "b"]


def test_two_names_of_one_vllm_model_are_one_model(template_file, capsys):
    with FakeBackend(models=["a", "b"], root="/m") as backend, serving(backend, chat_template=template_file) as proxy:
        assert [*listed(proxy)] == ["a", "b"]
        assert [proxy.post(model=name).json()["model"] for name in ("b", "any")] == ["a", "a"]
        assert main(["connect", "pi", "--url", proxy.url]) == 0


def test_an_adapter_that_vllm_finds_on_first_use_answers_that_request():
    class Resolving(FakeBackend):
        def _admit(self, request, body, routes):
            if body.get("model") == "on-disk":
                self.adapters = ["on-disk"]
            elif body.get("model") == "damaged":
                raise Refused("LoRA adapter 'damaged' was found but failed to load")
            elif body.get("model", "fake") != "fake":
                raise Refused("The model does not exist.", 404)

    with Resolving() as backend, serving(backend) as proxy:
        assert [proxy.post(model=name).json()["model"] for name in ("on-disk", "any")] == ["on-disk", "fake"]
        assert "failed to load" in proxy.post(model="damaged").text


@pytest.mark.slow
def test_ollamas_templates_come_from_its_files_and_follow_a_replaced_model(tmp_path, capsys):
    with Ollama(tmp_path, a=f"[a]{templates.TOOLS}", embedder="") as backend, serving(backend) as proxy:
        assert listed(proxy) == {"a:latest": 4096, "embedder:latest": 4096}
        assert reached(proxy, backend, "a") == ("a:latest", "a")
        assert main(["connect", "pi", "--url", proxy.url, "--model", "a"]) == 0
        assert "# a:latest at " in capsys.readouterr().out
        assert "holds no chat template" in proxy.post(model="embedder").text
        backend.create("a", f"[new]{templates.TOOLS}")
        wait_for_health_checks(backend)
        assert reached(proxy, backend, "a:latest") == ("a:latest", "new")


def test_a_remote_ollamas_path_is_not_opened_and_the_suggested_commands_work(tmp_path, monkeypatch):
    monkeypatch.setattr("toolcall_proxy.backends.http._is_loopback", lambda host: False)
    monkeypatch.chdir(tmp_path)
    with Ollama(tmp_path, a=f"[a]{templates.TOOLS}") as backend:
        with serving(backend, ready=False) as proxy:
            copy, flags = re.findall("`(.*?)`", proxy.post().json()["error"]["message"])
        subprocess.run(copy, shell=True, check=True)
        assert flags == "--backend-model a:latest --chat-template header.gguf"
        with serving(backend, backend_model=["a:latest"], chat_template="header.gguf") as proxy:
            assert reached(proxy, backend, "a") == ("a:latest", "a")
