"""The alert rules under promtool, and the dashboard's queries on a real Prometheus that scrapes the proxy."""

import json
import math
import shutil
import subprocess
from functools import partial
from pathlib import Path
from string import Template

import httpx
import pytest

from examples.local.downloads import CACHE
from examples.local.processes import free_port, running
from tests.support.monitoring import ALERTS, FOLDER, QUERIES, make_traffic
from tests.support.proxy import eventually, serving

FIRST_TOKEN = "time_to_first_token_seconds"
# For each alert, the counters' growth per minute: in one case that fires it, then in those that must not.
CASES = {
    "ServiceErrors": [
        {'requests_total{outcome="stop"}': good, f'requests_total{{outcome="{code}"}}': bad}
        for code, good, bad in [
            ("backend_timeout", 90, 10),
            ("backend_timeout", 99, 1),
            ("backend_timeout", 0, 0.2),
            ("backend_rejected_request", 90, 10),
        ]
    ],
    "ModelErrors": [
        {'requests_total{outcome="stop"}': good, 'requests_total{outcome="malformed_tool_call"}': bad}
        for good, bad in [(97, 3), (99, 1), (0, 0.1)]
    ],
    "SlowFirstToken": [
        {f'{FIRST_TOKEN}_bucket{{le="30.0"}}': quick}
        | dict.fromkeys(
            [f'{FIRST_TOKEN}_bucket{{le="60.0"}}', f'{FIRST_TOKEN}_bucket{{le="+Inf"}}', f"{FIRST_TOKEN}_count"], total
        )
        for quick, total in [(90, 100), (99, 100), (0, 1)]
    ],
    "InterventionsFail": [
        {
            f'interventions_total{{cause="no_call",outcome="{outcome}"}}': count
            for outcome, count in zip(("helped", "failed"), counts, strict=True)
        }
        for counts in [(1, 2), (2, 1), (0, 0.1)]
    ],
    "InterventionsCostly": [
        {f'intervention_tokens_total{{cause="{cause}"}}': cost, 'tokens_total{kind="completion"}': total}
        for cause, cost, total in [
            ("no_call", 300, 1000),
            ("no_call", 100, 1000),
            ("no_call", 3, 10),
            ("resume", 300, 1000),
        ]
    ],
    "StoreFailing": [{"store_failures_total": 1}, {"store_failures_total": 0}],
}


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """The folder of prometheus and promtool. conda-forge has no promtool, so Debian's is unpacked, without root."""
    if installed := shutil.which("promtool"):
        return Path(installed).parent
    if not (unpacked := CACHE / "prometheus").exists():
        folder = tmp_path_factory.mktemp("apt")
        run = partial(subprocess.run, cwd=folder, check=True)
        apt = "apt-get", "-qq", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"
        run([*apt, "update"])
        run([*apt, "download", "~n^prometheus$ | ~n^promtool$"])  # later releases of Debian have two packages
        for package in folder.glob("*.deb"):
            run(["dpkg-deb", "--extract", package, folder / "root"])
        shutil.copytree(folder / "root/usr/bin", unpacked)
    return unpacked


def promtool(prometheus, *arguments):
    result = subprocess.run([prometheus / "promtool", *arguments], capture_output=True, encoding="utf-8", env={})
    assert result.returncode == 0, result.stdout + result.stderr


def scenario(series, firing):
    """A test for promtool: after 90 minutes of these series, exactly these alerts fire."""
    samples = [{"labels": f'{{alertname="ToolcallProxy{name}"}}', "value": 1} for name in firing]
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "90m", "exp_samples": samples}
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_the_rules_are_valid(prometheus):
    promtool(prometheus, "check", "rules", FOLDER / "alerts.yaml")


def test_each_alert_fires_on_its_fault_and_only_then(prometheus, tmp_path):
    assert {rule["alert"].removeprefix("ToolcallProxy") for rule in ALERTS} == {*CASES, "Down"}
    tests = [
        scenario({f"toolcall_proxy_{name}": f"0+{growth}x90" for name, growth in case.items()}, [] if at else [alert])
        for alert, cases in CASES.items()
        for at, case in enumerate(cases)
    ]
    for down, firing in (("proxy", ["Down"]), ("another", [])):
        series = {'toolcall_proxy_open_streams{job="proxy"}': "0x10", f'up{{job="{down}"}}': "1x10 0x80"}
        tests.append(scenario(series, firing))
    (tmp_path / "tests.json").write_text(json.dumps({"rule_files": [str(FOLDER / "alerts.yaml")], "tests": tests}))
    promtool(prometheus, "test", "rules", tmp_path / "tests.json")


@pytest.fixture
def proxy(backend):
    with serving(backend, cache_warming="auto") as proxy:
        yield proxy


def test_every_query_of_the_dashboard_gives_numbers(prometheus, backend, proxy, tmp_path):
    scrape = {
        "job_name": "any",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [proxy.url.removeprefix("http://")]}],
    }
    (tmp_path / "config.json").write_text(json.dumps({"scrape_configs": [scrape]}))
    port = free_port()
    flags = f"--config.file={tmp_path}/config.json", f"--storage.tsdb.path={tmp_path}/data"
    variables = {"job": ".*", "model": ".*", "__range": "5m", "__rate_interval": "5m"}

    def has_numbers(query):
        answer = client.get("/api/v1/query", params={"query": Template(query).substitute(variables)}).json()
        assert answer["status"] == "success", (query, answer)
        return any(math.isfinite(float(one["value"][1])) for one in answer["data"]["result"])

    def counters_have_grown():
        make_traffic(backend, proxy)
        return has_numbers("increase(toolcall_proxy_backend_errors_total[5m]) > 0")

    with (
        running(
            [prometheus / "prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], port, "/-/ready", env={}
        ),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        eventually(counters_have_grown, 60)
        assert [query for query in QUERIES if not has_numbers(query)] == []
