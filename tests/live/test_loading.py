"""llama.cpp loads a model for almost any question about it. Only a client's request may cause that."""

import os
import time

from examples.local import downloads, processes
from tests.live.servers import THRIFTY
from tests.live.test_llamacpp import QUESTION
from tests.support.proxy import Clients, eventually

TWO_CHECKS_SECONDS = 4.5  # Long enough for at least two health checks.


def test_a_router_with_two_models_needs_only_its_address(tmp_path):
    (tmp_path / "models").mkdir()
    for name, file in {"smol": downloads.smollm2(), "granite": downloads.granite()}.items():
        (tmp_path / f"models/{name}.gguf").symlink_to(file)
    port, env = processes.free_port(), os.environ | {"LLAMA_CACHE": str(tmp_path)}
    command = [downloads.llama_server(), "--models-dir", tmp_path / "models", "--models-max", 1, "--port", port]
    with (
        processes.running([*command, *THRIFTY, "--metrics"], port, "/health", env) as router,
        processes.proxy("--backend-url", router.url, "--pass-routes", "/backend/metrics") as server,
    ):
        proxy, engine = Clients(server.url), Clients(router.url)
        cards = proxy.http.get("/v1/models").json()["data"]
        assert {card["id"]: card["context_window"] for card in cards} == {"granite": 1024, "smol": 1024}
        assert proxy.error(model="other") == (404, "model_not_found")
        assert proxy.http.get("/backend/metrics?model=smol").status_code == 400
        assert "spawning server instance with name" not in router.log
        for name in ("smol", "granite"):
            # Only the model's own template gives as many tokens as the router's chat route counts.
            ours, theirs = (end.post(model=name, messages=QUESTION, max_tokens=2).json() for end in (proxy, engine))
            assert (ours["model"], ours["usage"]["prompt_tokens"]) == (name, theirs["usage"]["prompt_tokens"])
            assert ours["choices"][0]["message"]["content"]
            assert "llamacpp:" in proxy.http.get(f"/backend/metrics?model={name}").text
        time.sleep(TWO_CHECKS_SECONDS)
        assert router.log.count("spawning server instance with name") == 2


def test_two_models_take_turns_on_a_router(tmp_path):
    (tmp_path / "models").mkdir()
    for name in "ab":
        (tmp_path / f"models/{name}.gguf").symlink_to(downloads.smollm2())
    (tmp_path / "c.yaml").write_text("models: [{backend_model: a}, {backend_model: b}]")
    port, env = processes.free_port(), os.environ | {"LLAMA_CACHE": str(tmp_path)}
    command = [downloads.llama_server(), "--models-dir", tmp_path / "models", "--models-max", 1, "--port", port]
    with (
        processes.running([*command, *THRIFTY], port, "/health", env) as router,
        processes.proxy("--config", tmp_path / "c.yaml", "--backend-url", router.url) as server,
    ):
        proxy = Clients(server.url)
        for name in "aba":
            assert proxy.choice(model=name, messages=QUESTION, max_tokens=2)["message"]["content"]
        time.sleep(TWO_CHECKS_SECONDS)
        assert router.log.count("spawning server instance with name") == 3
        assert [model["ready"] for model in proxy.http.get("/ready").json()["models"]] == [True, True]


def test_a_sleeping_server_sleeps_on():
    flags = *THRIFTY, "--sleep-idle-seconds", 3

    def sleeping():
        return Clients(llama.url).http.get("/props").json()["is_sleeping"]

    with processes.llama_cpp(downloads.llama_server(), downloads.smollm2(), *flags) as llama:
        eventually(sleeping)
        with processes.proxy("--backend-url", llama.url) as server:
            assert sleeping()
            assert Clients(server.url).choice(messages=QUESTION, max_tokens=2)["message"]["content"]
            eventually(sleeping)
