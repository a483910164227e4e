import argparse
import re
from pathlib import Path

import pytest
from msgspec import inspect

from toolcall_proxy import config
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.models.registry import ServedModels

URL = "backend_url: http://engine:8000\n"


def load(tmp_path, content, **flags):
    (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return config.load({"config": str(tmp_path / "c.yaml"), **flags})


@pytest.mark.parametrize("file", sorted(Path("config").glob("*.yaml")), ids=str)
def test_the_examples_load(file, monkeypatch):
    monkeypatch.setenv("CLIENT_KEY", "client\n")
    monkeypatch.setenv("VLLM_KEY", "engine")
    settings = config.load({"config": str(file)})
    assert ServedModels(settings).names
    assert settings.api_key in ((), ("client",))


def test_flags_beat_the_environment_which_beats_the_file_and_a_models_entry_beats_all(tmp_path, monkeypatch):
    for name, value in {"PORT": "2", "WORKERS": "2", "API_KEY": "a, b", "TOOL_CALL_PARSER": "glm45"}.items():
        monkeypatch.setenv(f"TOOLCALL_PROXY_{name}", value)
    models = "models: [{served_model_name: a}, {served_model_name: b, tool_call_parser: hermes}]"
    settings = load(tmp_path, f"{URL}port: 1\nworkers: 1\nhost: h\n{models}", port="3")
    assert (settings.port, settings.workers, settings.host, settings.api_key) == (3, 2, "h", ("a", "b"))
    assert [model.tool_call_parser for model in settings.models] == ["glm45", "hermes"]


def test_what_kubernetes_injects_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLCALL_PROXY_PORT", "tcp://10.0.0.1:8090")
    monkeypatch.setenv("TOOLCALL_PROXY_SERVICE_HOST", "10.0.0.1")
    assert load(tmp_path, URL).port == 8090


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfbackend_url: http://engine:8000\r\nport: 9\r\n",
        f"{URL}port: 9\n".encode("utf-16"),
        "---\nbackend-url: 'http://engine:8000'  # here\nport: '9'\nworkers:\n",
    ],
    ids=["windows", "utf-16", "loose"],
)
def test_a_file_loads_the_same_however_it_was_saved(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, f"{URL}port: 9\n")


def from_flags(*arguments):
    parser = argparse.ArgumentParser()
    config.add_flags(parser, tuple(config.OPTIONS))
    return config.load(vars(parser.parse_args(["--backend-url", "http://engine:8000", *arguments])))


def test_allow_anonymous_is_a_switch(monkeypatch):
    assert not from_flags().allow_anonymous
    assert from_flags("--allow-anonymous").allow_anonymous
    monkeypatch.setenv("TOOLCALL_PROXY_ALLOW_ANONYMOUS", "true")
    assert from_flags().allow_anonymous
    assert not from_flags("--no-allow-anonymous").allow_anonymous


@pytest.mark.parametrize(("text", "names"), [("mend, loop", ("mend", "loop")), ("none", ("none",))])
def test_interventions_take_commas_everywhere(tmp_path, monkeypatch, text, names):
    assert from_flags("--interventions", text).models[0].interventions == names
    assert load(tmp_path, f"{URL}interventions: {text}").models[0].interventions == names
    assert load(tmp_path, f"{URL}models: [{{interventions: [{text}]}}]").models[0].interventions == names
    monkeypatch.setenv("TOOLCALL_PROXY_INTERVENTIONS", text)
    assert from_flags().models[0].interventions == names


@pytest.mark.parametrize(
    ("word", "store"),
    [*((word, "off") for word in ("none", "OFF", "Off", "false", "no", "off ")), ("Memory", "memory")],
)
def test_a_word_for_off_is_never_a_files_name(tmp_path, monkeypatch, word, store):
    monkeypatch.chdir(tmp_path)
    (tmp_path / word).touch()
    assert from_flags("--store", word).store == load(tmp_path, f"{URL}store: {word}").store == store
    assert from_flags("--capture-dir", word).capture_dir == (None if store == "off" else word)


@pytest.mark.parametrize(
    "word", ["memroy", "of", '"off"', "$STORE.db", "valkey:6379", "cache.local:6379/0", "redis:/a.b", "mysql://a.b", ""]
)
def test_a_store_that_is_not_clearly_a_path_is_refused(word):
    with pytest.raises(SetupError, match="--store: expected memory, off, a file's path"):
        from_flags("--store", word)


def test_a_store_file_may_have_a_bare_name_if_it_exists(tmp_path):
    (tmp_path / "turns").touch()
    for name in ("turns", "./new", "new.db"):
        assert load(tmp_path, f"{URL}store: {name}").store == str(tmp_path / name)


def test_paths_start_at_the_file(tmp_path):
    (tmp_path / "t.jinja").touch()
    assert load(tmp_path, f"{URL}chat_template: t.jinja").models[0].chat_template == str(tmp_path / "t.jinja")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{URL}prot: 1", "c.yaml: unknown key 'prot'; did you mean 'port'"),
        (f"{URL}models: [{{}}, {{alias: x}}]", r"c.yaml: models\[1\]: unknown key 'alias'; did you mean 'aliases'"),
        (f"{URL}sampling: {{temprature: 1}}", "sampling: unknown key 'temprature'; did you mean 'temperature'"),
        (f"{URL}port: eighty", "c.yaml: port: Expected 'int', got 'str'"),
        (f"{URL}backend: llama.cpp", "backend: .*'llama.cpp'; did you mean 'llamacpp'"),
        (f"{URL}{URL}", "line 2: 'backend_url' is given twice"),
        (f"{URL}models:\n\t- a", "line 3: .*indent with spaces"),
        (f'{URL}api_key: "hunter2', "line 2"),
        (f"{URL}api_key: ${{UNSET_KEY}}", "UNSET_KEY is not set"),
        (f"{URL}interventions: none,mend", "either none or names"),
        (f"{URL}interventions: mend,lop", "did you mean 'loop'"),
        (f"{URL}api_key:\xa0hunter2\nport: 1", "no-break space"),
        (f"{URL}version: 2", "version 2 is unknown"),
        (f"{URL}models: [{{served_model_name: a}}, {{}}]", r"models\[1\]: .*served_model_name"),
        (f"{URL}models: [{{served_model_name: a}}, {{served_model_name: a}}]", "two models are named 'a'"),
        ("backend_url: engine:8000", "expected an address such as"),
        ("", "give --backend-url"),
    ],
)
def test_a_mistake_names_its_place_and_never_a_key(tmp_path, content, message):
    with pytest.raises(SetupError, match=message) as mistake:
        load(tmp_path, content)
    assert "hunter2" not in str(mistake.value)


def test_the_page_of_settings_has_each_with_its_default_and_its_choices():
    rows = re.findall(r"^\| `(--[\w-]+)` \|(.*?)\|(.*)", Path("docs/settings.md").read_text(encoding="utf-8"), re.M)
    assert [flag for flag, _, _ in rows] == [option.flag for option in config.OPTIONS.values()]
    for (flag, default, meaning), option in zip(rows, config.OPTIONS.values(), strict=True):
        is_plain = isinstance(option.default, str | int | float)
        assert re.findall("^ `(.*?)`", default) == [str(option.default).lower()] * is_plain, flag
        kind = option.type.item_type if option.repeats else option.type
        choices = kind.values if isinstance(kind, inspect.LiteralType) else ()
        assert [word for word in choices if f"`{word}`" not in default + meaning] == [], flag


def test_keys_may_be_written_under_labels(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEYS", "old, new")
    settings = load(tmp_path, URL + "api_key:\n  shop: ${SHOP_KEYS}\n  ci-jobs: [third]")
    assert settings.api_key == ("old", "new", "third")
    assert settings.key_labels == {"old": "shop", "new": "shop", "third": "ci-jobs"}


@pytest.mark.parametrize("table", ["{s3cret: }", "{a: s3cret, b: s3cret}", "{a: {b: s3cret}}", "{s3cret: 12}", "{}"])
def test_a_wrong_table_of_keys_is_refused_and_not_quoted(tmp_path, table):
    with pytest.raises(SetupError, match="api_key") as error:
        load(tmp_path, f"{URL}api_key: {table}")
    assert "s3cret" not in str(error.value).replace(str(tmp_path), "")


def test_passed_routes_are_named_by_their_full_path(tmp_path):
    assert load(tmp_path, URL + "pass_routes: /tokenize, /rerank").pass_routes == ("/tokenize", "/rerank")
    assert load(tmp_path, URL + "pass_routes: off").pass_routes == ("none",)
    for text, complaint in (("/embeddings", "did you mean '/v1/embeddings'"), ("[all, none]", "not both")):
        with pytest.raises(SetupError, match=complaint):
            load(tmp_path, f"{URL}pass_routes: {text}")
