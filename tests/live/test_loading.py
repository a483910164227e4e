"""llama.cpp loads a model for almost any question about it. Only a client's request may cause that."""

import os
import time

from examples.local import downloads, processes
from tests.live.servers import THRIFTY
from tests.live.test_llamacpp import QUESTION
from tests.support.proxy import Clients, eventually

TWO_CHECKS_SECONDS = 4.5  # Long enough for at least two health checks.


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
