"""The dashboard's queries, the alert rules, and requests that give every metric a value."""

import json
from pathlib import Path

import yaml

from tests.support.proxy import HELLO, TOOLS, call, eventually

FOLDER = Path(__file__).parents[2] / "deploy/monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
ALERTS = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]


def make_traffic(backend, proxy):
    """One answer with a repair and an intervention, one that is read ahead, and one that the backend fails.

    The second request has the first one's session but no tools, so it loses its prefix. Cache warming must be on.
    """
    backend.reset()
    backend.say(call().replace('"}}', '",}}') + call(7), 'Oslo"}}')
    assert (
        "toolcall_proxy"
        in proxy.http.post("/agent/v1/chat/completions", json={"messages": HELLO, "tools": TOOLS}).json()
    )
    backend.say(["<think>Hm.</think>", "Fine. " * 400])
    proxy.choice()
    eventually(lambda: backend.requests[-1]["max_tokens"] == 1)
    eventually(lambda: "warming_requests_total{" in proxy.http.get("/metrics").text)
    backend.say("", status=500)
    assert proxy.post().status_code == 502
