"""With no key, the proxy serves local programs but not web pages."""

import asyncio

import httpx
import pytest
from starlette.responses import Response

from tests.support.proxy import HELLO, serving
from toolcall_proxy.server.access import BrowserRules
from toolcall_proxy.settings import Settings

PAGE = {"Host": "pages.example", "Origin": "https://pages.example"}


def status(proxy, **headers):
    return proxy.http.post("/v1/chat/completions", json={"messages": HELLO}, headers=headers).status_code


@pytest.mark.parametrize(
    "headers",
    [
        PAGE,
        *({"Host": host} for host in ("localhost.example", "127.0.0.1.example:80", "notlocalhost", "internal", "[")),
        *({"Origin": origin} for origin in ("null", "https://pages.example", "HTTP://localhost:1", "http://127.0.0.1")),
    ],
    ids=str,
)
def test_a_request_that_a_page_could_have_sent_is_refused(proxy, backend, headers):
    assert status(proxy, **headers) == 403
    assert not backend.requests
    assert {proxy.http.get(path, headers=headers).status_code for path in ("/v1/models", "/metrics")} == {403}


@pytest.mark.parametrize(
    "headers",
    [
        *(
            {"Host": host}
            for host in ("LocalHost.:80", "a.localhost", "host.docker.internal:1", "[::1]:80", "10.0.0.1")
        ),
        {"Origin": "vscode-webview://1a2b"},
        {"Host": "localhost:8090", "Origin": "http://localhost:8090"},
    ],
    ids=str,
)
def test_local_programs_and_our_own_pages_are_served(proxy, backend, headers):
    assert status(proxy, **headers) == 200


def test_the_refusal_names_the_remedy_in_the_apis_own_shape(proxy):
    error = proxy.http.post("/v1/messages", headers=PAGE).json()["error"]
    assert error["type"] == "permission_error"
    assert "--allow-anonymous" in error["message"]


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        (PAGE, "The host name 'pages.example' is not local; start the proxy with --api-key or --allow-anonymous"),
        (
            {"Host": "a" * 500},
            f"The host name '{'a' * 100}' is not local; start the proxy with --api-key or --allow-anonymous",
        ),
        ({"Origin": "null"}, "A page with the origin 'null' needs a key; start the proxy with --api-key"),
        (
            {"Origin": "https://Pages.example"},
            "Pages from 'https://pages.example' may not call this proxy; name the origin in --allowed-origins",
        ),
    ],
)
def test_the_client_and_the_log_are_told_the_cause_and_its_remedy(proxy, caplog, headers, message):
    assert proxy.http.get("/v1/models", headers=headers).json()["error"]["message"] == message
    assert caplog.messages == [f"refused a request that needs a key: {message}"]


@pytest.mark.parametrize(
    ("server", "is_served"),
    [
        *(((address, 80), True) for address in ("127.0.0.2", "::1", "::ffff:127.0.0.1")),
        *(((address, 80), False) for address in ("192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1")),
        (("/run/proxy.sock", None), True),
        (None, True),
    ],
    ids=str,
)
def test_in_a_host_application_only_connections_to_loopback_are_served(server, is_served):
    rules = BrowserRules(Response("Served."), Settings)

    async def app(scope, receive, send):
        await rules(scope | {"server": server}, receive, send)

    response = asyncio.run(httpx.AsyncClient(transport=httpx.ASGITransport(app)).get("http://localhost/"))
    refusal = '"With no key, only loopback is served; start the proxy with --api-key or --allow-anonymous"'
    assert ("Served." if is_served else refusal) in response.text


@pytest.mark.parametrize("allowed", ["https://App.test/", "*"])
def test_an_allowed_origin_is_served_but_only_under_a_local_name(backend, allowed):
    with serving(backend, allowed_origins=[allowed]) as proxy:
        assert status(proxy, Origin="https://app.test") == 200
        assert status(proxy, Origin="https://app.test", Host="app.test") == 403


def test_a_key_lifts_both_checks(backend):
    with serving(backend, api_key=["secret"]) as proxy:
        assert status(proxy, Host="proxy.example", Origin="null", Authorization="bearer secret") == 200


def test_allow_anonymous_admits_any_host_name_but_no_foreign_page(backend):
    with serving(backend, allow_anonymous=True, allowed_origins=["https://app.test"]) as proxy:
        assert status(proxy, Host="proxy.example") == status(proxy, Origin="https://app.test") == 200
        assert status(proxy, Host="localhost:8090", Origin="http://localhost:8090") == 200  # /docs
        assert status(proxy, Origin="https://pages.example") == status(proxy, Origin="null") == 403
        assert len(backend.requests) == 3


@pytest.mark.parametrize("site", ["pages.example", "pages.example:8090", "localhost.example", "intranet:8090"])
def test_allow_anonymous_refuses_a_page_under_a_rebound_name_unless_its_origin_is_allowed(backend, site):
    page = {"Host": site, "Origin": f"http://{site}"}
    with serving(backend, allow_anonymous=True) as proxy:
        assert status(proxy, **page) == proxy.http.delete("/v1/responses/a", headers=page).status_code == 403
        assert not backend.requests
    with serving(backend, allow_anonymous=True, allowed_origins=[page["Origin"]]) as proxy:
        assert status(proxy, **page) == 200


def test_an_allowed_page_may_send_its_key_and_another_page_is_forbidden(backend):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with serving(backend, allowed_origins=["https://app.test"]) as proxy:
        response = proxy.http.options("/v1/chat/completions", headers={"Origin": "https://app.test", **preflight})
        assert (response.status_code, response.headers["Access-Control-Allow-Headers"]) == (200, "authorization")
        assert proxy.http.get("/v1/models", headers=PAGE).json()["error"]["code"] == "forbidden"
