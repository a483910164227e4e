"""Run by `make test-ollama`."""

import json
import os
import subprocess

import pytest

from examples.local import downloads, processes
from tests.live.test_llamacpp import CITY, QUESTION, TOOLS
from tests.support.proxy import Clients


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    program, home, port = (
        downloads.conda_programs("ollama", "ollama ==0.24.0 cpu*", size="80 MB") / "ollama",
        tmp_path_factory.mktemp("ollama"),
        processes.free_port(),
    )
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    (home / "Modelfile").write_text(f"FROM {downloads.smollm2('135M')}\nPARAMETER num_ctx 1024\n")
    with processes.running([program, "serve"], port, "/api/version", env) as ollama:
        subprocess.run([program, "create", "smol", "-f", home / "Modelfile"], env=env, check=True, capture_output=True)
        with processes.proxy("--backend-url", ollama.url, "--chat-template", downloads.hub_id("135M")) as server:
            assert "backend ollama" in server.log
            yield Clients(server.url)


def test_a_stream_ends_with_usage(live):
    *chunks, last = live.events(messages=QUESTION, max_tokens=3, stream_options={"include_usage": True})
    assert (chunks[-1]["choices"][0]["finish_reason"], last["usage"]["completion_tokens"]) == ("length", 3)
    assert last["usage"]["prompt_tokens"] == 37  # the template is applied once


@pytest.mark.parametrize("others", [[], [{"function": {"name": "time", "parameters": CITY}}]])
def test_a_forced_call(live, others):
    (call,) = live.choice(messages=QUESTION, tools=TOOLS + others, tool_choice="required", max_tokens=200)["message"][
        "tool_calls"
    ]
    assert json.loads(call["function"]["arguments"])["city"] in ("Paris", "Oslo")


def test_a_json_answer(live):
    format = {"type": "json_schema", "json_schema": {"schema": CITY}}
    assert json.loads(live.choice(messages=QUESTION, response_format=format)["message"]["content"])["city"] in (
        "Paris",
        "Oslo",
    )


def test_a_long_prompt_is_refused_and_not_cut(live):
    assert live.error(messages=[{"role": "user", "content": "word " * 3000}]) == (400, "context_length_exceeded")
