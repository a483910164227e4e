"""The request field `interventions`, and the intervention records in an answer."""

import pytest

from tests.apis.reading import APIS, read
from tests.support.backend import Script
from tests.support.proxy import HELLO, eventually, serving
from toolcall_proxy.core.errors import RequestError

BUDGETS = {
    "chat": {"reasoning": {"max_tokens": 50}},
    "responses": {"thinking_token_budget": 50},
    "messages": {"thinking": {"type": "enabled", "budget_tokens": 50}},
}


@pytest.mark.parametrize("api", APIS)
def test_a_request_chooses_its_interventions(api):
    assert read(api, HELLO).interventions is None
    assert read(api, HELLO, interventions=[]).interventions == frozenset()
    assert read(api, HELLO, interventions=["mend", "budget"], **BUDGETS[api]).interventions == {"mend", "budget"}


@pytest.mark.parametrize("api", APIS)
def test_an_unknown_name_or_a_budget_that_is_turned_off_is_refused(api):
    for body, word in (({"interventions": ["mnd"]}, "mnd"), ({"interventions": ["mend"], **BUDGETS[api]}, "budget")):
        with pytest.raises(RequestError, match=f"interventions.*{word}") as raised:
            read(api, HELLO, **body)
        assert raised.value.status == 400


def test_an_unlimited_budget_needs_no_intervention():
    assert read("chat", HELLO, interventions=[], thinking_token_budget=-1).interventions == frozenset()


def break_once(backend):
    backend.scripts = [Script(["One"], finish=None), Script([" two", " three"])]


@pytest.mark.parametrize(
    ("path", "body", "last_event"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, lambda events: events[-1]),
        ("/v1/responses", {"input": "Hi"}, lambda events: events[-1]["response"]),
        ("/v1/messages", {"messages": HELLO}, lambda events: events[-2]),
    ],
    ids=["chat", "responses", "messages"],
)
def test_an_answer_lists_its_interventions_once_and_omits_the_field_without_any(proxy, backend, path, body, last_event):
    assert "toolcall_proxy" not in proxy.http.post(path, json=body).text + str(proxy.events(path, **body))
    break_once(backend)
    field = proxy.http.post(path, json=body).json()["toolcall_proxy"]
    assert [(*one, one["outcome"]) for one in field["interventions"]] == [("cause", "outcome", "tokens", "helped")]
    break_once(backend)
    events = proxy.events(path, **body)
    assert last_event(events)["toolcall_proxy"] == field
    assert str(events).count("toolcall_proxy") == 1


def test_the_log_and_the_metrics_agree_with_the_intervention_record(backend, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    break_once(backend)
    with serving(backend) as proxy:
        response = proxy.post()
        (intervention,) = response.json()["toolcall_proxy"]["interventions"]

        def own_lines():  # A line is logged after its answer, so the previous test's may be here too.
            lines = (record.fields for record in caplog.records if record.msg == "request")
            return [line for line in lines if line["id"] == response.headers["x-request-id"]]

        (line,) = eventually(own_lines)
        metrics = proxy.http.get("/metrics").text
    assert line["interventions"] == "{cause}:{outcome}:{tokens}".format(**intervention)
    labels = f'{{cause="{intervention["cause"]}",model="fake",outcome="helped"}}'
    assert f"interventions_total{labels} 1.0" in metrics
    assert f"intervention_tokens_total{labels} {intervention['tokens']}.0" in metrics
