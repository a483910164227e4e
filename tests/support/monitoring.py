"""The dashboard's queries, the alert rules, and requests that give every metric a value."""

import json
from pathlib import Path

import yaml

from tests.support.proxy import HELLO, TOOLS, call

FOLDER = Path(__file__).parents[2] / "deploy/monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
ALERTS = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]


def make_traffic(backend, proxy):
    """One answer with a repair and an intervention, and one that the backend fails."""
    backend.reset()
    backend.say(call().replace('"}}', '",}}') + call(7), 'Oslo"}}')
    assert (
        "toolcall_proxy"
        in proxy.http.post("/agent/v1/chat/completions", json={"messages": HELLO, "tools": TOOLS}).json()
    )
    backend.say("", status=500)
    assert proxy.post().status_code == 502
