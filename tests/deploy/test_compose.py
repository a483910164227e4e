import json
from pathlib import Path

import pytest

from proxy.cli import config

ROOT = Path(__file__).parents[2]
ENGINES = "llamacpp", "vllm", "tgi"


@pytest.fixture
def compose(run):
    def compose(engine, **variables):
        file = ROOT / f"deploy/compose/{engine}.yaml"
        return run("docker-compose", "--file", file, "config", "--format=json", **variables)

    return compose


@pytest.mark.parametrize("name", ENGINES)
def test_the_proxy_is_set_up_for_its_engine(compose, name, monkeypatch):
    result = compose(name, MODEL="some/model", TOOLCALL_PROXY_API_KEY="one,two")
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    proxy, engine = services["proxy"], services["engine"]
    for variable, value in proxy["environment"].items():
        monkeypatch.setenv(variable, value or "")
    settings = config.load({})
    port = engine["command"][engine["command"].index("--port") + 1]
    assert settings.backend_url == f"http://engine:{port}"
    assert settings.api_key == ("one", "two")
    assert int(proxy["stop_grace_period"].removesuffix("s")) > settings.drain_timeout
    assert [published["target"] for published in proxy["ports"]] == [settings.port]
    assert Path(proxy["build"]["context"]).samefile(ROOT)
    assert "some/model" in engine["command"]
    assert "ports" not in engine


@pytest.mark.parametrize("name", ENGINES)
def test_a_missing_model_is_named(compose, name):
    result = compose(name)
    assert result.returncode != 0
    assert "MODEL" in result.stderr
