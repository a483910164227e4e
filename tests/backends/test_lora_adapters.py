"""LoRA adapters, which come and go while the proxy runs."""

import pytest

from tests.support.backend import FakeBackend
from tests.support.proxy import HELLO, eventually, serving
from toolcall_proxy.cli.main import main

BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
}


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr("toolcall_proxy.models.served._POLL_SECONDS", 0.05)


def listed(proxy):
    return [(card["id"], card.get("parent")) for card in proxy.http.get("/v1/models").json()["data"]]


@pytest.mark.parametrize(("engine", "prefix"), [("vllm", ""), ("sglang", "fake:")])
def test_an_adapter_answers_in_every_api_as_soon_as_it_is_loaded(template_file, monkeypatch, engine, prefix):
    monkeypatch.setattr("toolcall_proxy.models.served._POLL_SECONDS", 60)
    with FakeBackend(engine) as backend, serving(backend, chat_template=template_file) as proxy:
        for step, (path, body) in enumerate(BODIES.items()):
            for index, (field, given) in enumerate([("model", ""), ("model", prefix), ("lora_path", "")]):
                backend.adapters = [name := f"step-{step}-{index}"]
                answer = proxy.http.post(path, json=body | {field: given + name}).json()
                assert (answer["model"], backend.requests[-1]["model"]) == (name, prefix + name)
        assert proxy.post(model="any").json()["model"] == backend.requests[-1]["model"] == "fake"


def test_a_resumed_answer_stays_with_its_adapter():
    with FakeBackend(adapters=["tuned"]) as backend, serving(backend) as proxy:
        backend.say("One", " two").finish = None
        assert proxy.choice(model="tuned")["message"]["content"] == "One two"
        assert [body["model"] for body in backend.requests] == ["tuned", "tuned"]


def test_the_list_follows_the_engines_and_an_unloaded_adapter_is_not_the_base_model(capsys):
    with FakeBackend(adapters=["tuned"]) as backend, serving(backend, served_model_name="mine") as proxy:
        assert listed(proxy) == [("mine", None), ("tuned", "mine")]
        assert main(["connect", "pi", "--url", proxy.url]) == 0
        assert "# mine at" in capsys.readouterr().out
        backend.adapters = []
        eventually(lambda: listed(proxy) == [("mine", None)])
        assert proxy.error(model="tuned") == (404, "model_not_found")
        assert not backend.requests


@pytest.mark.parametrize(
    ("engine", "body", "status"),
    [
        ("sglang", {"model": "fake:other"}, 404),
        ("sglang", {"lora_path": "other"}, 400),
        ("tgi", {"lora_path": "x"}, 400),
    ],
)
def test_an_adapter_that_is_not_there_is_refused(template_file, engine, body, status):
    with FakeBackend(engine) as backend, serving(backend, chat_template=template_file) as proxy:
        response = proxy.post(**body)
        assert (response.status_code, response.json()["error"]["param"], backend.requests) == (status, *body, [])


def test_a_proxy_that_is_pinned_to_an_adapter_serves_no_other():
    with FakeBackend(adapters=["tuned", "other"]) as backend, serving(backend, backend_model=["tuned"]) as proxy:
        assert listed(proxy) == [("tuned", None)]
        for body in ({"model": "other"}, {"model": "fake"}, {"lora_path": "tuned"}):
            assert proxy.post(**body).json()["model"] == backend.requests[-1]["model"] == "tuned"
        assert proxy.post(lora_path="other").status_code == 400


def test_with_several_models_an_adapter_leads_to_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("toolcall_proxy.models.served._POLL_SECONDS", 60)
    with FakeBackend(models=["a"]) as one, FakeBackend(models=["b"]) as two:
        entries = ", ".join(f"{{backend_url: '{end.url}', served_model_name: {end.models[0]}}}" for end in (one, two))
        (tmp_path / "c.yaml").write_text(f"models: [{entries}]")
        with serving(config=str(tmp_path / "c.yaml")) as proxy:
            proxy.choice(model="b")
            two.adapters = ["tuned"]
            proxy.choice(model="tuned")
            assert (one.requests, two.requests[-1]["model"]) == ([], "tuned")
            assert proxy.error(model="other") == (404, "model_not_found")


@pytest.mark.parametrize(("engine", "model"), [("llamacpp", "any"), ("vllm", "fake")])
def test_the_list_is_read_again_only_where_an_adapter_may_be_meant(monkeypatch, engine, model):
    monkeypatch.setattr("toolcall_proxy.models.served._POLL_SECONDS", 60)
    with FakeBackend(engine) as backend, serving(backend) as proxy:
        backend.paths.clear()
        proxy.choice(model=model)
        assert "/v1/models" not in backend.paths
