"""What the server reports about itself in its log and its refusals."""

import socket

import httpx
import pytest

from tests.support.proxy import HELLO, TOOLS, call, log_line, serving


def logged(caplog, response):
    return log_line(caplog, response.headers["X-Request-Id"])


def test_the_log_line_has_the_answers_usage_and_interventions(proxy, backend, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    backend.say("<think>Hm.", " ", call())
    response = proxy.post(tools=TOOLS, tool_call_delivery="verified")
    line, answer = logged(caplog, response), response.json()
    interventions = answer["toolcall_proxy"]["interventions"]
    assert line["again"] == "unfinished_thought,empty_answer"
    assert line["interventions"].split(",") == [
        f"{entry['cause']}:{entry['outcome']}:{entry['tokens']}" for entry in interventions
    ]
    for name in ("prompt_tokens", "completion_tokens"):
        assert line[name] == answer["usage"][name] > 0


def test_the_log_line_has_each_field_that_has_a_value(proxy, backend, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    backend.say(call().replace('"Oslo"', '"Oslo",'))
    response = proxy.post(tools=TOOLS, user="ada")
    line, answer = logged(caplog, response), response.json()
    usage = answer["usage"]
    assert 0 <= line.pop("first_token_ms") <= line.pop("ms") <= response.elapsed.total_seconds() * 1000 + 1000
    assert line == {
        "id": response.headers["X-Request-Id"],
        "route": "/v1/chat/completions",
        "api": "chat",
        "model": "fake",
        "user": "ada",
        "response_id": answer["id"],
        "status": 200,
        "outcome": "tool_calls",
        "prompt_tokens": usage["prompt_tokens"],
        "cached": round(usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"], 3),
        "completion_tokens": usage["completion_tokens"],
        "calls": 1,
        "repairs": "trailing_comma",
    }


def test_a_lookups_log_line_names_its_route_and_outcome(proxy, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    line = logged(caplog, proxy.http.get("/v1/models"))
    assert (line["api"], line["status"], line["outcome"]) == ("list_models", 200, "ok")
    id = proxy.http.post("/v1/responses", json={"input": "Hi"}).json()["id"]
    line = logged(caplog, proxy.http.get(f"/v1/responses/{id}/input_items?order=sideways"))
    assert (line["status"], line["outcome"]) == (400, "invalid_request")


def test_the_log_lines_times_are_in_milliseconds(proxy, backend, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    backend.say(["a", "b"], pause=0.05)
    line = logged(caplog, response := proxy.post())
    assert 50 <= line["first_token_ms"] <= line["ms"] - 40
    assert line["first_token_ms"] <= response.elapsed.total_seconds() * 1000


@pytest.mark.parametrize(
    ("body", "user"),
    [
        ({"user": 7}, "7"),
        ({"user": "x" * 1000}, "x" * 256),
        ({"user": "ada", "safety_identifier": "bob"}, "ada"),
        ({"safety_identifier": "bob", "metadata": {"user_id": "eve"}}, "bob"),
        ({"metadata": {"user_id": "eve"}}, "eve"),
        ({"user": {"name": "ada"}}, None),
        ({"metadata": "eve"}, None),
    ],
)
def test_the_log_line_names_the_user_even_if_the_request_is_refused(proxy, caplog, body, user):
    caplog.set_level("INFO", "toolcall_proxy")
    line = logged(caplog, proxy.post(messages="wrong", **body))
    assert (line.get("user"), line["status"], line.get("first_token_ms")) == (user, 400, None)


def test_the_log_line_has_the_keys_label_or_the_start_of_its_hash(backend, caplog, tmp_path):
    caplog.set_level("INFO", "toolcall_proxy")
    (tmp_path / "c.yaml").write_text("api_key: {team: first-key}")
    labels = []
    for flags in ({"config": str(tmp_path / "c.yaml")}, {"api_key": ["first-key"]}):
        with serving(backend, **flags) as proxy:
            labels.append(logged(caplog, proxy.http.get("/v1/models", headers={"X-Api-Key": "first-key"}))["key"])
    assert labels[0] == "team"
    assert len(bytes.fromhex(labels[1])) == 3


def test_a_count_of_tokens_is_logged_as_counted_and_a_lookup_stays_out_of_the_metrics(proxy, backend, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    line = logged(caplog, proxy.http.post("/v1/messages/count_tokens", json={"messages": HELLO}))
    assert (line["api"], line["model"], line["outcome"]) == ("messages", "fake", "counted")
    assert "prompt_tokens" not in logged(caplog, proxy.http.get("/v1/models"))
    assert 'api="list_models"' not in proxy.http.get("/metrics").text


def test_a_client_that_leaves_is_logged_with_nginxs_status_for_that(proxy, backend, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    backend.say(["word"] * 1000, pause=0.02)
    with pytest.raises(httpx.ReadTimeout):
        proxy.http.post("/v1/chat/completions", json={"messages": HELLO}, headers={"X-Request-Id": "gone"}, timeout=0.1)
    line = log_line(caplog, "gone")
    assert (line["status"], line["outcome"]) == (499, "client_gone")


def test_a_listed_model_is_active_for_anthropics_sdk(proxy):
    assert [(model.id, model.lifecycle) for model in proxy.anthropic.models.list()] == [("fake", "active")]


def test_a_request_with_no_host_header_is_served(proxy):
    with socket.create_connection(("127.0.0.1", proxy.http.base_url.port), timeout=30) as client:
        client.sendall(b"GET /v1/models HTTP/1.0\r\n\r\n")
        assert client.makefile("rb").readline().split()[1] == b"200"


def test_a_refusal_names_the_key_or_the_flag_that_caused_it(backend):
    body = {"input": "Hi", "previous_response_id": "resp_1"}
    with serving(backend, api_key=["secret"], store="off") as proxy:
        assert "API key is missing" in proxy.http.post("/v1/responses", json=body).json()["error"]["message"]
        error = proxy.http.post("/v1/responses", json=body, headers={"X-Api-Key": "secret"}).json()["error"]
    assert error["message"] == (
        "Previous response with id 'resp_1' not found. The proxy stores none, since --store is off."
    )
