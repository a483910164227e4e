"""The dashboard and the alert rules name only what the proxy exposes."""

import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.monitoring import ALERTS, QUERIES, make_traffic
from tests.support.proxy import serving

EXPRESSIONS = [*QUERIES, *(rule["expr"] for rule in ALERTS)]
TARGET_LABELS = {"job", "instance"}  # Prometheus adds these


@pytest.fixture(scope="module")
def exposed(_backend):
    """The labels of each metric."""
    with serving(_backend, cache_warming="auto") as proxy:
        make_traffic(_backend, proxy)
        families = text_string_to_metric_families(proxy.http.get("/metrics").text)
    return {sample.name: {*sample.labels} | TARGET_LABELS for family in families for sample in family.samples}


def test_every_metric_and_label_exists(exposed):
    for expression in EXPRESSIONS:
        selectors = re.findall(r"(toolcall_proxy_\w+)(\{[^}]*\})?", expression)
        assert selectors, expression
        grouped = {*re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", expression)))}
        for name, matchers in selectors:
            assert name in exposed, expression
            assert {*re.findall(r"(\w+)(?:=|!=|=~|!~)\"", matchers)} <= exposed[name], expression
        assert grouped <= set().union(*(exposed[name] for name, _ in selectors)), expression


def test_every_label_value_is_a_word_of_the_source():
    source = "".join(file.read_text(encoding="utf-8") for file in Path("proxy").rglob("*.py"))
    patterns = re.findall(r'(?:outcome|cause|kind)[=!~]+"(.*?)"', "".join(EXPRESSIONS))
    values = {
        prefix + ending
        for prefix, endings in re.findall(r"(\w+)(?:\((.*?)\))?", " ".join(patterns))
        for ending in endings.split("|")
    }
    assert "backend_timeout" in values
    assert [value for value in values if f'"{value}"' not in source] == []


def test_every_alert_is_documented():
    docs = Path("docs/monitoring.md").read_text(encoding="utf-8")
    assert [rule["alert"] for rule in ALERTS if f"`{rule['alert']}`" not in docs] == []
