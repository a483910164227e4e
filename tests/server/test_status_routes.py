"""The routes that describe the service: its probes, its list of models and its OpenAPI description."""

import pytest
from prometheus_client import CONTENT_TYPE_LATEST

from examples.local.processes import free_port
from tests.support.backend import FakeBackend
from tests.support.proxy import Clients, hosting, serving
from toolcall_proxy import __version__, config
from toolcall_proxy.server.app import build_app
from toolcall_proxy.server.service import Service

CONVERSATIONS = {
    "/chat/completions": "OpenAI chat completions",
    "/responses": "OpenAI responses",
    "/messages": "Anthropic messages",
}


def card(name, context, **more):
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "toolcall-proxy",
        "input_modalities": ["text"],
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_model_len": context,
        "context_window": context,
        "max_input_tokens": context,
    } | more


def test_the_list_of_models_has_each_alias_and_adapter_with_its_base():
    with FakeBackend(adapters=["tuned"], context=5000) as backend, serving(backend, aliases=["org/alias"]) as proxy:
        cards = [card("fake", 5000), card("org/alias", 5000, root="fake"), card("tuned", 5000, parent="fake")]
        paging = {"has_more": False, "first_id": "fake", "last_id": "tuned"}
        assert proxy.http.get("/v1/models").json() == {"object": "list", "data": cards} | paging
        assert [proxy.http.get(f"/v1/models/{card['id']}").json() for card in cards] == cards


def test_ready_follows_the_service_from_its_start_to_its_draining(backend):
    service, starts = Service(config.load({"backend_url": backend.url})), []
    with hosting(build_app(service, lambda: starts.append(1))) as url, (proxy := Clients(url)).http:
        proxy.until_ready()
        assert starts == [1]
        models = [{"name": "fake", "ready": True}]
        assert proxy.http.get("/ready").json() == {"status": "ready", "models": models}
        service.draining = True
        response = proxy.http.get("/ready")
        assert (response.status_code, response.json()) == (503, {"status": "draining", "models": models})
        assert proxy.http.get("/health").json() == {"status": "ok"}


def test_ready_tells_the_problem_only_to_a_holder_of_the_key():
    dead = f"http://127.0.0.1:{free_port()}"
    with serving(backend_url=dead, served_model_name="absent", api_key=["secret"], ready=False) as proxy:
        response = proxy.http.get("/ready")
        assert response.status_code == 503
        assert response.json() == {"status": "waiting", "models": [{"name": "absent", "ready": False}]}
        assert proxy.http.get("/ready", headers={"X-Api-Key": "secret"}).json()["models"][0]["problem"]


def test_the_probes_and_metrics_are_not_requests_of_an_api(proxy, caplog):
    caplog.set_level("INFO", "toolcall_proxy")
    responses = [proxy.http.get(path) for path in ("/metrics", "/health", "/ready")]
    assert responses[0].headers["Content-Type"] == CONTENT_TYPE_LATEST
    assert not any("X-Request-Id" in response.headers for response in responses)
    assert "request" not in caplog.messages


def test_a_deleted_response_is_confirmed_in_openais_shape(proxy, backend):
    id = proxy.http.post("/v1/responses", json={"input": "Hi"}).json()["id"]
    assert proxy.http.delete(f"/v1/responses/{id}").json() == {"id": id, "object": "response", "deleted": True}


@pytest.fixture(scope="module")
def description(proxy):
    return proxy.http.get("/openapi.json").json()


@pytest.mark.parametrize("prefix", ["/v1", "/agent/v1"])
@pytest.mark.parametrize("path", [*CONVERSATIONS, "/responses/input_tokens", "/messages/count_tokens"])
def test_the_description_has_the_body_and_the_responses_of_each_route(description, prefix, path):
    operation = description["paths"][prefix + path]["post"]
    body, responses = operation["requestBody"], operation["responses"]
    _, _, schema = body["content"]["application/json"]["schema"]["$ref"].partition("#/components/schemas/")
    assert body["required"] is True
    assert "tools" in description["components"]["schemas"][schema]["properties"]
    assert responses["4XX"] == {"description": "The request is at fault"}
    assert responses["5XX"] == {"description": "The backend or the model failed"}
    assert ("text/event-stream" in responses["200"]["content"]) == (path in CONVERSATIONS)
    if path in CONVERSATIONS:
        assert operation["summary"].lower() == CONVERSATIONS[path].lower()


def test_the_description_names_the_release_and_all_its_references_resolve(description):
    def references(node):
        if isinstance(node, dict):
            yield from [node["$ref"]] if isinstance(node.get("$ref"), str) else []
            node = [*node.values()]
        for child in node if isinstance(node, list) else ():
            yield from references(child)

    assert description["info"] == {"title": "toolcall-proxy", "version": __version__}
    defined = {f"#/components/schemas/{name}" for name in description["components"]["schemas"]}
    assert set() < {*references(description)} <= defined
