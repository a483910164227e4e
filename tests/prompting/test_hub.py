"""A failure of the Hugging Face Hub is never mistaken for a missing file. The Hub here is a mock on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tests.support import templates
from tests.support.backend import FakeBackend
from toolcall_proxy.cli.main import main
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.templates import sources

MODEL = "maker/model"
FILES = {
    "tokenizer_config.json": {"chat_template": templates.TOOLS, "eos_token": "<over>"},
    "tokenizer.json": {"added_tokens": [{"content": "<secret>", "special": True}]},
}
HANG_UP = 0


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.partition("/resolve/main/")[2]
        status = self.server.failures.get(name, self.server.failures.get("*", 200 if name in FILES else 404))
        if status == HANG_UP:
            return
        body = json.dumps(FILES.get(name)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 200 or (status == 404 and not self.server.is_mirror):
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header(
                *(("ETag", hashlib.sha1(body).hexdigest()) if status == 200 else ("X-Error-Code", "EntryNotFound"))
            )
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.failures, server.is_mirror = {}, False
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The Hub's client sleeps between its retries.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_file_that_the_model_lacks_is_no_error(hub, is_mirror):
    hub.is_mirror = is_mirror
    assert sources.load(MODEL).special == {"<secret>"}
    assert sources.sampling_defaults(MODEL) is None


@pytest.mark.parametrize("name", [*FILES, "chat_template.jinja"])
@pytest.mark.parametrize(("status", "hint"), [(503, "try again"), (HANG_UP, "try again"), (403, "HF_TOKEN")])
def test_a_failure_names_the_file_and_the_remedy(hub, name, status, hint):
    hub.failures[name] = status
    with pytest.raises(SetupError, match=f"{name} could not be fetched.*{status or ''}.*{hint}"):
        sources.load(MODEL)


@pytest.mark.parametrize("status", [401, HANG_UP])
def test_a_mistyped_path_that_looks_like_an_id_is_called_a_missing_file(hub, status):
    hub.failures["*"] = status
    with pytest.raises(SetupError, match=r"^templates/qwen: no such file"):
        sources.load("templates/qwen")


def test_a_model_that_was_fetched_once_loads_while_the_hub_is_down(hub):
    fetched = sources.load(MODEL)
    hub.failures["*"] = 503
    assert sources.load(MODEL) == fetched


def test_offline_mode_uses_only_the_local_cache(hub, monkeypatch):
    hub.is_mirror = True
    fetched = sources.load(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert sources.load(MODEL) == fetched
    with pytest.raises(SetupError, match="no such model on the Hugging Face Hub or in its local cache"):
        sources.load("maker/other")


def rendered(capsys, tmp_path, *flags):
    request = tmp_path / "request.json"
    request.write_text(json.dumps({"messages": [{"role": "user", "content": "<secret>"}]}))
    with FakeBackend(template="", models=[MODEL]) as backend:
        main(["render", str(request), "--backend-url", backend.url, *flags])
    return capsys.readouterr()


def test_the_backends_model_is_not_served_without_its_special_tokens(hub, capsys, tmp_path):
    hub.failures["tokenizer.json"] = 503
    assert "tokenizer.json could not be fetched" in rendered(capsys, tmp_path).err
    hub.failures.clear()
    assert "<\u2060secret>" in rendered(capsys, tmp_path).out


def test_a_lone_template_gets_its_eos_token_from_the_models_files(hub, capsys, tmp_path):
    (tmp_path / "own.jinja").write_text(templates.PLAIN.replace("<|im_end|>", "{{ eos_token }}"))
    assert "secret><over>" in rendered(capsys, tmp_path, "--chat-template", str(tmp_path / "own.jinja")).out
