"""Settings that would leave the proxy open stop it from starting. These tests load settings, and listen nowhere."""

import pytest

from toolcall_proxy import config
from toolcall_proxy.core.errors import SetupError


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(file="", variables=None, **flags):
        (tmp_path / "c.yaml").write_text(f"backend_url: http://engine:8000\n{file}")
        for name, value in (variables or {}).items():
            monkeypatch.setenv(name, value)
        return config.load_to_serve({"config": tmp_path / "c.yaml", **flags})

    return start


@pytest.mark.parametrize(
    ("key", "problem"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ("$hunter2", "not expanded"),
        ("${hunter2:-}", "not expanded"),
        ("$(hunter2)", "not expanded"),
        ("sk-${hunter2}", "not expanded"),
        ("%hunter2%", "not expanded"),
        ('"hunter2"', "quotes"),
        ("\ufeffhunter2", "invisible"),
    ],
)
def test_a_mistake_in_the_key_stops_the_start(start, key, problem):
    in_file = key.encode("unicode_escape").decode().replace('"', '\\"')
    for source in (
        {"file": f'api_key: "{in_file}"'},
        {"api_key": ["right", key]},
        {"variables": {"TOOLCALL_PROXY_API_KEY": key}, "allow_anonymous": True},
    ):
        with pytest.raises(SetupError, match=problem) as refusal:
            start(**source)
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        ("api_key:", "empty"),
        ("api-key: []", "empty"),
        ("api_key: [a, null]", "Expected 'str'"),
        ("api_key: a,b", "comma"),
        ("api_keys:", "did you mean 'api_key'"),
        ("models: [{api_key: a}]", "unknown key 'api_key'"),
        ("backend_api_key: $KEY", "not expanded"),
    ],
)
def test_a_mistake_in_the_files_key_stops_the_start(start, file, problem):
    with pytest.raises(SetupError, match=problem):
        start(file)


def test_keys_are_read_as_they_were_meant(start):
    assert start(api_key=["a\r\n", "pa$sword"])[0].api_key == ("a", "pa$sword")
    assert start("api_key: |\n  a\n")[0].api_key == ("a",)
    assert start("api_key: ${KEYS}", {"KEYS": "a, b\r\nc\n"})[0].api_key == ("a", "b", "c")


def test_a_backends_login_may_come_from_a_variable(start):
    settings, _ = start("models: [{backend_url: '${ENGINE}'}]", {"ENGINE": "http://me:secret@engine"})
    assert settings.models[0].backend_url == "http://me:secret@engine"


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *((f"TOOLCALL_PROXY_{word}", "API_KEY") for word in ("API_KEYS", "APIKEY", "KEY", "TOKEN", "API_KEY_FILE")),
        ("toolcall_proxy_api_key", "API_KEY"),
        ("TOOL_CALL_PROXY_API_KEY", "API_KEY"),
        ("TOOLCALL_PROXY_PROT", "PORT"),
        ("TOOLCALL_PROXY_STOR", "STORE"),
        ("TOOLCALL_PROXY_CONFG", "CONFIG"),
    ],
)
def test_a_variable_that_is_near_a_setting_stops_the_start(start, name, meant):
    with pytest.raises(SetupError, match=f"{name} is not a setting; did you mean TOOLCALL_PROXY_{meant}\\?"):
        start(variables={name: "x"})


def test_other_variables_are_warned_of_unless_kubernetes_injected_them(start):
    made = {
        "PORT": "tcp://10.0.0.1:80",
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT_HTTP": "80",
        "PORT_80_TCP_PORT": "80",
    }
    variables = {f"TOOLCALL_PROXY_{service}{name}": value for name, value in made.items() for service in ("", "A_")}
    settings, unknown = start(variables=variables | {"TOOLCALL_PROXY_VERSION": "1"})
    assert (settings.port, unknown) == (8090, ["TOOLCALL_PROXY_VERSION"])


def test_the_variables_of_connect_and_of_the_file_are_not_taken_for_misspellings(start):
    variables = {"TOOLCALL_PROXY_KEY": "a", "TOOLCALL_PROXY_API_KEY_2": "b"}
    settings, unknown = start("api_key: ${TOOLCALL_PROXY_API_KEY_2}", variables)
    assert (settings.api_key, unknown) == (("b",), [])
    assert config.load({}, needs_backend=False).api_key == ()  # The other commands do not mind them.


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "", "192.0.2.1"])
def test_beyond_loopback_needs_a_key_or_the_flag(start, host):
    with pytest.raises(SetupError, match=r"--api-key.*--allow-anonymous"):
        start(host=host)
    assert start(host=host, api_key=["a"])[0].host == start(host=host, allow_anonymous=True)[0].host == host


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_neither(start, host):
    assert start(host=host)[0].host == host
