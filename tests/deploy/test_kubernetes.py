import json
from pathlib import Path

import pytest
import yaml

from toolcall_proxy import config
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.settings import PASSED_ROUTES

ROOT = Path(__file__).parents[2]
SIDECAR = ROOT / "deploy/kubernetes/sidecar.yaml"
VALUES = Path(__file__).with_name("everything.yaml")
LEAST = ["--set=config.backend_url=http://vllm:8000"]
EVERYTHING = [f"--values={VALUES}", rf"--set-file=files.mine\.toml={ROOT}/config/my-format.toml"]
SCRAPING = [*LEAST, "--set=serviceMonitor.enabled=true,serviceMonitor.backend.enabled=true,config.pass_routes=all"]
CAPTURING = [*LEAST, "--set=captures.enabled=true,replicas=1"]
ALWAYS = {"ConfigMap", "Deployment", "Secret", "Service"}
OPTIONAL = {"HorizontalPodAutoscaler", "HTTPRoute", "Ingress", "NetworkPolicy", "PodDisruptionBudget", "ServiceMonitor"}
OPTIONAL |= {"PersistentVolumeClaim"}
STOP_FIRST = {"maxSurge": 0, "maxUnavailable": 1}


@pytest.fixture
def helm(run):
    chart = ROOT / "deploy/helm/toolcall-proxy"
    common = "--namespace=restricted", "--set=image.repository=registry.example.com/toolcall-proxy"
    return lambda *flags, command="template", name="test": run("helm", command, name, chart, *common, *flags)


@pytest.fixture
def chart(helm):
    def chart(*flags):
        result = helm(*flags)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return chart


@pytest.fixture
def dry_run(kubectl):
    flags = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    return lambda text: kubectl("apply", *flags, "--filename=-", text=text)


def by_kind(text, valkey=False):
    objects = filter(None, yaml.safe_load_all(text))
    return {one["kind"]: one for one in objects if one["metadata"]["name"].endswith("-valkey") == valkey}


def pod(text):
    return by_kind(text)["Deployment"]["spec"]["template"]["spec"]


def sleep(container):
    return container["lifecycle"]["preStop"]["sleep"]["seconds"]


def claim_at(text, container_name, path):
    """The name of the volume claim that a container has mounted at this path."""
    spec = pod(text)
    (container,) = (one for one in spec["containers"] if one["name"] == container_name)
    (mount,) = (one for one in container["volumeMounts"] if one["mountPath"] == path)
    (volume,) = (one for one in spec["volumes"] if one["name"] == mount["name"])
    return volume["persistentVolumeClaim"]["claimName"]


@pytest.fixture
def settings_of(tmp_path, monkeypatch):
    """The settings that the proxy loads from the chart's files and variables. A Secret's value is its key's name."""

    def settings_of(text):
        for name, content in by_kind(text)["ConfigMap"]["data"].items():
            (tmp_path / name).write_text(content)
        for one in pod(text)["containers"][0]["env"] or ():
            monkeypatch.setenv(one["name"], one.get("value") or one["valueFrom"]["secretKeyRef"]["key"])
        return config.load_to_serve({"config": tmp_path / "config.yaml", "host": "0.0.0.0"})[0]

    return settings_of


@pytest.mark.parametrize(("flags", "kinds"), [(LEAST, ALWAYS), (EVERYTHING, ALWAYS | OPTIONAL)], ids=["off", "on"])
def test_the_api_server_accepts_the_chart(chart, dry_run, flags, kinds):
    text = chart(*flags)
    result = dry_run(text)
    assert (result.returncode, result.stderr) == (0, "")
    assert set(by_kind(text)) == kinds


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("readinessProbe:", "readynessProbe:", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "would violate PodSecurity"),
        ("interval:", "intervall:", "unknown field"),
    ],
)
def test_the_api_server_refuses_a_planted_fault(chart, dry_run, right, wrong, complaint):
    result = dry_run(chart(*EVERYTHING).replace(right, wrong))
    assert result.returncode != 0
    assert complaint in result.stderr


def test_the_sidecars_one_fault_is_that_the_engine_runs_as_root(dry_run):
    manifest = by_kind(SIDECAR.read_text())
    assert 'container "engine" must set securityContext.runAsNonRoot' in dry_run(SIDECAR.read_text()).stderr
    _, engine = manifest["Deployment"]["spec"]["template"]["spec"]["containers"]
    engine["securityContext"]["runAsNonRoot"] = True
    result = dry_run(yaml.safe_dump_all(manifest.values()))
    assert (result.returncode, result.stderr) == (0, "")


def test_the_sidecars_engine_outlasts_draining():
    spec = pod(SIDECAR.read_text())
    proxy, engine = spec["containers"]
    flags, values = proxy["args"][::2], proxy["args"][1::2]
    names = {option.flag: name for name, option in config.OPTIONS.items()}
    settings = config.load({names[flag]: value for flag, value in zip(flags, values, strict=True)})
    assert f"--port={settings.backend_url.rpartition(':')[2]}" in engine["args"]
    assert f"{settings.backend_url}/health" in engine["livenessProbe"]["exec"]["command"][-1]
    assert sleep(proxy) + settings.drain_timeout < sleep(engine) < spec["terminationGracePeriodSeconds"]


def test_the_sidecar_is_upgraded_on_one_gpu_and_keeps_its_model():
    text = SIDECAR.read_text()
    objects, (_, engine) = by_kind(text), pod(text)["containers"]
    deployment = objects["Deployment"]["spec"]
    assert deployment["strategy"]["rollingUpdate"] == STOP_FIRST
    assert claim_at(text, "engine", "/root/.cache/huggingface") == objects["PersistentVolumeClaim"]["metadata"]["name"]
    longest_start = engine["startupProbe"]["failureThreshold"] * engine["startupProbe"].get("periodSeconds", 10)
    assert deployment["progressDeadlineSeconds"] > longest_start


def test_captures_are_written_to_the_charts_claim_or_to_an_existing_one(chart, settings_of):
    text = chart(*CAPTURING)
    settings, claim = settings_of(text), by_kind(text)["PersistentVolumeClaim"]
    assert claim_at(text, "proxy", settings.capture_dir) == claim["metadata"]["name"]
    assert int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi")) << 30 > settings.max_capture_bytes
    assert pod(text)["securityContext"]["fsGroup"] == pod(text)["securityContext"]["runAsGroup"]

    text = chart(*CAPTURING, "--set=captures.existingClaim=mine")
    assert claim_at(text, "proxy", settings.capture_dir) == "mine"
    assert "PersistentVolumeClaim" not in by_kind(text)


def test_the_proxy_loads_the_charts_config(chart, settings_of):
    settings = settings_of(chart(*EVERYTHING))
    coder, small = settings.models
    assert (settings.api_key, coder.backend_api_key) == (("clients",), "vllm")
    assert (settings.workers, settings.max_body_bytes, settings.max_call_characters) == (2, 64 << 20, 20_000_000)
    assert Path(small.chat_template).read_text() == yaml.safe_load(VALUES.read_text())["files"]["small.jinja"]
    assert "my_model" in Catalogue(settings.format_file).find(small.tool_call_parser).names


@pytest.mark.parametrize("flags", [LEAST, EVERYTHING, [*LEAST, "--set=config.drain_timeout=0"]])
def test_the_grace_period_covers_draining(chart, settings_of, flags):
    text = chart(*flags)
    spec = pod(text)
    spare = spec["terminationGracePeriodSeconds"] - sleep(spec["containers"][0]) - settings_of(text).drain_timeout
    assert 5 <= spare < 6


def test_the_proxy_and_only_the_proxy_reaches_its_valkey(chart):
    text = chart(*EVERYTHING)
    proxy, valkey = by_kind(text), by_kind(text, valkey=True)
    ours, its = (one["Deployment"]["spec"]["template"]["metadata"]["labels"] for one in (proxy, valkey))
    service = valkey["Service"]
    url = f"redis://:$(VALKEY_PASSWORD)@{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert {"name": "TOOLCALL_PROXY_STORE", "value": url} in pod(text)["containers"][0]["env"]
    assert service["spec"]["selector"] == its != proxy["Service"]["spec"]["selector"]
    assert {"to": [{"podSelector": {"matchLabels": its}}]} in proxy["NetworkPolicy"]["spec"]["egress"]
    assert [rule["from"] for rule in valkey["NetworkPolicy"]["spec"]["ingress"]] == [
        [{"podSelector": {"matchLabels": ours}}]
    ]


def test_by_default_the_replicas_need_a_key_and_share_a_lasting_store(chart, settings_of):
    text = chart(*LEAST)
    settings, valkey = settings_of(text), by_kind(text, valkey=True)
    assert settings.api_key == ("api-key",)
    assert settings.store.startswith("redis://")
    (volume,) = valkey["Deployment"]["spec"]["template"]["spec"]["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] == valkey["PersistentVolumeClaim"]["metadata"]["name"]
    secrets = [*by_kind(text)["Secret"]["data"].values(), *by_kind(chart(*LEAST))["Secret"]["data"].values()]
    assert len(set(secrets)) == 4


def test_an_upgrade_keeps_the_random_key_and_password(helm, kubectl, home):
    def secret_after(command, *flags):
        result = helm(*LEAST, f"--kubeconfig={home}/kubeconfig", *flags, command=command, name="kept")
        assert result.returncode == 0, result.stderr
        assert "kubectl get secret kept-toolcall-proxy" in result.stdout, result.stderr
        return json.loads(kubectl("get", "secret", "kept-toolcall-proxy", "--output=jsonpath={.data}").stdout)

    installed = secret_after("install")
    assert installed.keys() == {"api-key", "valkey-password"}
    assert secret_after("upgrade", "--set=replicas=3") == installed


def test_an_upgrade_that_adds_captures_can_be_rolled_back(helm, run, kubectl, home):
    cluster = f"--kubeconfig={home}/kubeconfig"

    def state_after(result):
        assert result.returncode == 0, result.stderr
        objects = kubectl("get", "deployment,secret", "rolled-toolcall-proxy", "--output=json")
        deployment, secret = json.loads(objects.stdout)["items"]
        return deployment["spec"], secret["data"]

    installed, secret = state_after(helm(*LEAST, cluster, command="install", name="rolled"))
    assert installed["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    upgraded, _ = state_after(helm(*CAPTURING, cluster, command="upgrade", name="rolled"))
    assert upgraded["strategy"]["rollingUpdate"] == STOP_FIRST
    assert state_after(run("helm", "rollback", "rolled", "--namespace=restricted", cluster)) == (installed, secret)


@pytest.mark.parametrize(
    ("flag", "keys"),
    [
        ("--set=config.allow_anonymous=true", ()),
        ("--set=env.TOOLCALL_PROXY_ALLOW_ANONYMOUS=true", ()),
        ("--set-string=config.allow-anonymous=false", ("api-key",)),
        ('--set-json=secretEnv.TOOLCALL_PROXY_API_KEY={"name":"keys","key":"mine"}', ("mine",)),
    ],
)
def test_the_chart_makes_a_key_unless_told_otherwise(chart, settings_of, flag, keys):
    assert settings_of(chart(*LEAST, flag)).api_key == keys


@pytest.mark.parametrize("store", ["false", "redis://mine"])
def test_another_store_turns_the_charts_valkey_off(chart, store):
    assert not by_kind(chart(*LEAST, f"--set=config.store={store}"), valkey=True)


def test_an_existing_secret_makes_rendering_repeatable(chart):
    text = chart(*LEAST, "--set=existingSecret=mine")
    assert text == chart(*LEAST, "--set=existingSecret=mine")
    assert text.count("secretKeyRef: {name: mine,") == 3


@pytest.mark.parametrize(
    ("flag", "further"),
    [
        ("--set=config.pass_routes=none", []),
        ("--set=config.pass_routes=all", [one for one in PASSED_ROUTES if not one.startswith(("/v1/", "/backend/"))]),
        ("--set=config.pass_routes={/tokenize,/v1/embeddings,/backend/metrics}", ["/tokenize"]),
        (r"--set=env.TOOLCALL_PROXY_PASS_ROUTES=/rerank\, /tokenize", ["/rerank", "/tokenize"]),
    ],
)
def test_the_base_urls_and_the_passed_routes_are_exposed_and_nothing_else(chart, flag, further):
    objects = by_kind(chart(*EVERYTHING, "--set=serviceMonitor.backend.enabled=false", flag))
    routed = [match["path"] for match in objects["HTTPRoute"]["spec"]["rules"][0]["matches"]]
    assert (
        [(one["value"], one["type"].removeprefix("Path")) for one in routed]
        == [(one["path"], one["pathType"]) for one in objects["Ingress"]["spec"]["rules"][0]["http"]["paths"]]
        == [("/v1", "Prefix"), ("/agent", "Prefix"), *((path, "Exact") for path in further)]
    )


def test_prometheus_scrapes_each_engine_with_a_key(chart):
    def scraped(*flags):
        _, *engines = by_kind(chart(*flags))["ServiceMonitor"]["spec"]["endpoints"]
        assert {one["path"] for one in engines} == {"/backend/metrics"}
        assert len({one["relabelings"][0]["replacement"] for one in engines}) == len(engines)
        return [(one.get("params"), one.get("authorization", {}).get("credentials")) for one in engines]

    key = {"name": "keys", "key": "clients"}
    assert scraped(*EVERYTHING) == [({"model": ["coder"]}, key), ({"model": ["small"]}, key)]
    assert scraped(*SCRAPING) == [(None, {"name": "test-toolcall-proxy", "key": "api-key"})]
    assert scraped(*SCRAPING, "--set=config.allow_anonymous=true") == [(None, None)]


def test_a_changed_config_replaces_the_pods(chart):
    before, after = (by_kind(chart(*LEAST, f"--set=config.workers={n}"))["Deployment"] for n in (1, 2))
    assert before["spec"]["template"] != after["spec"]["template"]


def test_a_network_policy_with_no_peers_admits_nobody(chart):
    text = chart(*LEAST, "--set=networkPolicy.enabled=true", "--set-json=networkPolicy.from=[]")
    assert "ingress" not in by_kind(text)["NetworkPolicy"]["spec"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "set config.backend_url"),
        ([*LEAST, "--set=image.repository="], "set image.repository"),
        ([*LEAST, "--set=ingress.enabled=true"], "set ingress.host"),
        ([*LEAST, "--set=httpRoute.enabled=true"], "set httpRoute.parentRefs"),
        ([*LEAST, "--set=valkey.enabled=true", "--set=config.store=off"], "exclude each other"),
        ([*LEAST, "--set=config.store=redis://:plain@valkey"], "store would be readable"),
        (["--set=config.backend_url=http://me:plain@vllm"], "backend_url would be readable"),
        (["--set=config.models[0].backend_url=http://vllm?api-key=plain"], "backend_url would be readable"),
        (["--set=env.TOOLCALL_PROXY_BACKEND_URL=http://me:plain@vllm"], "backend_url would be readable"),
        ([*LEAST, "--set=env.TOOLCALL_PROXY_API_KEY=plain"], "api_key would be readable"),
        ([*LEAST, "--set=config.api_key="], "api_key is empty"),
        ([*LEAST, "--set=valkey.enabled=false"], "a store of its own"),
        ([*LEAST, "--set=config.store=memory"], "a store of its own"),
        ([*CAPTURING, "--set=replicas=2"], "set captures.accessMode to ReadWriteMany"),
        ([*CAPTURING, "--set=autoscaling.enabled=true"], "set captures.accessMode to ReadWriteMany"),
        ([*CAPTURING, "--set=config.capture_dir=/tmp/captures"], "exclude each other"),
        ([*CAPTURING, "--set=captures.storage="], "set captures.storage"),
        ([*SCRAPING, "--set=config.pass_routes=/tokenize"], "needs /backend/metrics"),
        ([*SCRAPING, "--set=config.api_key=${KEY}"], "set serviceMonitor.backend.keySecret"),
        ([*LEAST, "--set=config.api_key.apps={plain}"], "api_key would be readable"),
        ([*LEAST, "--set=config.api_key=plain"], "api_key would be readable"),
        ([*LEAST, "--set=config.models[0].backend-api-key=plain"], "backend-api-key would be readable"),
    ],
)
def test_the_chart_names_a_mistake(helm, flags, complaint):
    result = helm(*flags)
    assert result.returncode != 0
    assert complaint in result.stderr
