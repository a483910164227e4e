import json
import logging
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from examples.local.processes import free_port
from tests.support.backend import FakeBackend
from tests.support.proxy import HELLO, TOOLS, call
from toolcall_proxy import __version__
from toolcall_proxy.cli.main import main
from toolcall_proxy.config import OPTIONS


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # `serve` leaves a handler on this test's stderr.

    def run(*arguments):
        status = main([*map(str, arguments)])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


def test_check_walks_up_to_a_real_call(command, backend):
    backend.say(call("Paris", "get_weather"))
    status, printed = command("check", "--backend-url", backend.url, "--json")
    steps = json.JSONDecoder().raw_decode(printed)[0]["steps"]  # The progress follows, from standard error.
    assert status == 0
    assert [step["step"] for step in steps] == ["backend", "template", "format", "call"]
    assert steps[-1]["detail"] == 'get_weather {"city": "Paris"}'


def test_check_fails_and_suggests_a_fix(command, backend):
    backend.say("<act>get_weather(Paris)</act>")
    status, printed = command("check", "--backend-url", backend.url)
    assert status == 1
    assert "<act>" in printed
    assert "--tool-call-parser" in printed
    status, printed = command("check", "--backend-url", f"http://127.0.0.1:{free_port()}")
    assert status == 1
    assert "failed  backend" in printed
    assert "correct --backend-url" in printed


def test_check_gives_up_early_on_a_model_that_rambles(command, backend):
    script = backend.say([f"word{number} " for number in range(2000)], pause=0.001)
    status, printed = command("check", "--backend-url", backend.url)
    assert status == 1
    assert "waiting for the model" in printed
    assert "stopped after 200 tokens" in printed
    assert "thinking" not in printed
    assert script.abandoned.wait(20)


def test_check_lets_a_model_reason_and_blames_reasoning_only_at_the_limit(command, backend):
    thought = ["<think>", *(f"word{number} " for number in range(500))]
    backend.say([*thought, "</think>", call("Paris", "get_weather")])
    assert command("check", "--backend-url", backend.url)[0] == 0
    backend.say(thought, finish="length")
    assert "--thinking off" in command("check", "--backend-url", backend.url)[1]


@pytest.mark.parametrize(
    ("url", "flags", "message"),
    [
        ("http://{}", [], "needs a key, and none was given"),
        ("http://{}", ["--backend-api-key", "wrong"], "refused the proxy's key"),
        ("https://{}", [], "begin --backend-url with http://\n"),
        ("http://{}/v1/chat/completions", [], "leave out the route /chat/completions"),
    ],
)
def test_a_backend_that_is_named_wrongly_gets_the_real_cause(command, url, flags, message):
    with FakeBackend(key="right") as backend:
        assert message in command("check", "--backend-url", url.format(f"127.0.0.1:{backend.port}"), *flags)[1]


def test_the_help_of_serve_has_an_example_and_every_setting_under_a_heading(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    top, _, groups = capsys.readouterr().out.partition("\nbackend:\n")
    assert "  toolcall-proxy serve --backend-url http://" in top
    assert [option.flag for option in OPTIONS.values() if f"\n  {option.flag}" not in f"\n{groups}"] == []
    assert "\n  --api-key" in groups.partition("\nserver and access:")[2].partition("\n\n")[0]


def test_parse_shows_the_parts_and_names_each_repair(command, tmp_path):
    (tmp_path / "raw").write_bytes(b"Hm.\x1b</think><function=weather><parameter=city>a\r\nb</parameter></function>")
    assert command("parse", tmp_path / "raw", "--tool-call-parser", "qwen3-coder", "--in-reasoning", "--keep-crlf") == (
        0,
        'format      qwen3_xml\nreasoning   Hm.\\x1b\ncall        weather {"city": "a\\r\\nb"}\nrepair      bare_call\nfinish      tool_calls\n',
    )


def test_render_prints_what_the_backend_would_get(command, proxy, backend, tmp_path, template_file):
    (tmp_path / "request.json").write_text(json.dumps({"messages": HELLO, "tools": TOOLS}))
    proxy.choice(tools=TOOLS)
    assert command("render", tmp_path / "request.json", "--backend-url", backend.url) == (0, backend.prompt)
    assert command("render", tmp_path / "request.json", "--chat-template", template_file) == (0, backend.prompt)


def test_formats_lists_the_users_own_too(command):
    status, printed = command("formats", "--format-file", "config/my-format.toml")
    assert status == 0
    assert "my_model" in printed
    assert "qwen3_coder" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tool-call-parsr", "x"], "did you mean '--tool-call-parser'"),
        (["--tool-call-parser", "hermez"], "did you mean 'hermes'"),
        (["--chat-template", "missing.jinja"], "missing.jinja: No such file"),
        (["--format-file", "missing.toml"], "missing.toml: No such file"),
        (["--backend-url", "http://me:secret@127.0.0.1:1", "--backend-api-key", "key"], "holds a login"),
        (["--port", "x"], "--port: "),
        (["--port"], "expected one argument"),
    ],
)
def test_a_bad_flag_stops_the_start_with_one_line(command, backend, flags, message):
    status, printed = command("serve", "--backend-url", backend.url, *flags)
    assert (status, printed.count("\n")) == (2, 1)
    assert message in printed


def test_parse_reads_a_file_that_was_saved_on_windows_like_any_other(command, tmp_path):
    raw = "<tool_call>\n<function=f>\n<parameter=text>\na\nb\n</parameter>\n</function>\n</tool_call>\n"
    (tmp_path / "saved").write_text(raw, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "meant").write_bytes(raw.replace("a\nb", "a\r\nb").encode())
    assert '"a\\nb"' in command("parse", tmp_path / "saved", "--tool-call-parser", "qwen3_xml")[1]
    assert '"a\\r\\nb"' in command("parse", tmp_path / "meant", "--tool-call-parser", "qwen3_xml")[1]


def test_parse_prints_in_an_ascii_locale():
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    parse = [Path(sys.executable).with_name("toolcall-proxy"), "parse", "--json", "--tool-call-parser", "hermes"]
    assert json.loads(subprocess.check_output(parse, input="Zoë".encode(), env=locale))["content"] == "Zoë"


def test_the_package_runs_as_a_module_and_knows_its_version():
    def run(argument):
        return subprocess.run([sys.executable, "-m", "toolcall_proxy", argument], capture_output=True, text=True)

    declared = tomllib.loads(Path("pyproject.toml").read_text())["project"]["version"]
    assert run("--version").stdout.strip() == __version__ == declared
    assert run("no-such-command").returncode == 2
