import json
from pathlib import Path

import pytest

from toolcall_proxy import config

ROOT = Path(__file__).parents[2]
ENGINES = "llamacpp", "vllm", "tgi"


@pytest.fixture
def compose(run):
    def compose(*names, **variables):
        files = (f"--file={ROOT}/deploy/compose/{name}.yaml" for name in names)
        return run("docker-compose", *files, "config", "--format=json", **variables)

    return compose


@pytest.mark.parametrize("keys", [(), ("one", "two")])
@pytest.mark.parametrize("name", ENGINES)
def test_the_proxy_is_set_up_for_its_engine(compose, name, keys, monkeypatch):
    result = compose(name, MODEL="some/model", **({"TOOLCALL_PROXY_API_KEY": ",".join(keys)} if keys else {}))
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    proxy, engine = services["proxy"], services["engine"]
    for variable, value in proxy["environment"].items():
        if value is not None:  # Compose leaves out a variable that the shell does not have.
            monkeypatch.setenv(variable, value)
    settings, _ = config.load_to_serve({"host": "0.0.0.0"})  # the image's host
    port = engine["command"][engine["command"].index("--port") + 1]
    assert settings.backend_url == f"http://engine:{port}"
    assert settings.api_key == keys
    assert int(proxy["stop_grace_period"].removesuffix("s")) > settings.drain_timeout
    assert [(one["host_ip"], one["target"]) for one in proxy["ports"]] == [("127.0.0.1", settings.port)]
    assert Path(proxy["build"]["context"]).samefile(ROOT)
    assert "some/model" in engine["command"]
    assert "ports" not in engine


@pytest.mark.parametrize("name", ENGINES)
def test_a_missing_model_is_named(compose, name):
    result = compose(name)
    assert result.returncode != 0
    assert "MODEL" in result.stderr


@pytest.mark.parametrize("name", [*ENGINES, "vllm-router"])
def test_valkey_joins_any_of_them(compose, name):
    services = json.loads(compose(name, "valkey", MODEL="some/model").stdout)["services"]
    assert services["proxy"]["environment"].keys() >= {"TOOLCALL_PROXY_BACKEND_URL", "TOOLCALL_PROXY_STORE"}
    assert services["proxy"]["environment"]["TOOLCALL_PROXY_STORE"] == "redis://valkey:6379"
    assert len(services["proxy"]["depends_on"]) == 2
    assert "ports" not in services["valkey"]


def test_the_router_stands_before_an_engine_on_each_gpu(compose):
    result = compose("vllm-router", MODEL="some/model")
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    proxy, router = services.pop("proxy"), services.pop("router")["command"]
    assert proxy["environment"]["TOOLCALL_PROXY_BACKEND_URL"] == f"http://router:{router[router.index('--port') + 1]}"
    assert router[router.index("--worker-urls") + 1 :] == [f"http://{name}:8000" for name in services]
    devices = [engine["deploy"]["resources"]["reservations"]["devices"] for engine in services.values()]
    assert [[device["device_ids"] for device in own] for own in devices] == [[["0"]], [["1"]]]
