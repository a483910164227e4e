import json
import shlex
import subprocess
import tomllib

import pytest

from examples.local.processes import free_port
from tests.support.backend import FakeBackend
from tests.support.proxy import serving
from toolcall_proxy.agents.setups import AGENTS, Target
from toolcall_proxy.cli.main import main

NAME = 'it\'s "$(odd)" \\ ø😀'


@pytest.fixture
def connect(capsys):
    def run(*arguments):
        status = main(["connect", *arguments])
        captured = capsys.readouterr()
        return status, captured.out if status == 0 else captured.err

    return run


@pytest.mark.parametrize("agent", AGENTS)
def test_it_prints_the_url_the_model_and_the_context_and_writes_nothing(proxy, connect, agent, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    status, text = connect(agent, "--url", f"{proxy.url}/v1/")
    setup = json.loads(connect(agent, "--url", proxy.url, "--json")[1])
    configuration = "".join([*setup["files"].values(), *setup["environment"].values()])
    assert all(value in configuration for value in (f"{proxy.url}/agent", "fake", "100000"))
    assert status == 0
    assert all(file in text for file in setup["files"].values())
    assert "no images" in text
    assert not [*tmp_path.iterdir()]


def test_names_and_keys_stay_text(backend, connect):
    with serving(backend, served_model_name=NAME, api_key=["!k $ey"]) as proxy:
        options = "--url", proxy.url, "--key", "!k $ey"
        files = json.loads(connect("codex", *options, "--json")[1])["files"]
        script = connect("claude-code", *options)[1].rpartition("claude")[0]
        assert "needs a key" in connect("pi", "--url", proxy.url)[1]
        assert "refused the key" in connect("pi", "--url", proxy.url, "--key", "other")[1]
    assert tomllib.loads(files["~/.codex/config.toml"])["model"] == NAME
    assert "$ey" not in str(files)
    shown = subprocess.check_output(
        ["sh", "-c", script + shlex.join(["printenv", "ANTHROPIC_MODEL", "ANTHROPIC_AUTH_TOKEN"])], env={}
    )
    assert shown.decode() == f"{NAME}\n!k $ey\n"


@pytest.mark.parametrize("agent", ["codex", "opencode", "qwen", "pi"])
def test_an_agent_is_told_whether_the_model_supports_images(agent):
    for images in (False, True):
        text = "".join(AGENTS[agent](Target("http://proxy/agent", "m", 1000, images, None)).files.values())
        assert ('"image"' in text and '"image": false' not in text) == images


def test_a_context_that_is_unknown_or_too_small_is_pointed_out(connect, template_file):
    with FakeBackend("openai") as backend, serving(backend, chat_template=template_file) as proxy:
        assert all("does not tell its context size" in connect(agent, "--url", proxy.url)[1] for agent in AGENTS)
    with FakeBackend(context=32768) as backend, serving(backend) as proxy:
        assert "keeps compacting" in connect("claude", "--url", proxy.url)[1]


def test_each_mistake_is_named(proxy, backend, connect):
    nowhere = f"http://127.0.0.1:{free_port()}"
    with serving(backend_url=nowhere, ready=False) as waiting:
        for arguments, problem in [
            (["codx"], "unknown agent 'codx'; did you mean 'codex'? Known: codex, claude, opencode, qwen, pi"),
            (["pi", "--url", nowhere], f"cannot reach a proxy at {nowhere}"),
            (["pi", "--url", "nonsense"], "cannot reach a proxy at nonsense"),
            (["pi", "--url", backend.url], "does not answer as toolcall-proxy does"),
            (["pi", "--url", waiting.url], "not ready yet"),
            (["pi", "--url", proxy.url, "--model", "other"], "serves no model 'other'; give --model one of 'fake'"),
            (["pi", "--url", proxy.url, "--key", "a\nb"], "--key: only printable ASCII"),
        ]:
            status, text = connect(*arguments)
            assert status == 2
            assert problem in text
