"""The HTTP client for backends: logins, redaction of secrets, cookies and TLS."""

import base64
import ssl

import pytest
import trustme

from tests.support import templates
from tests.support.backend import FakeBackend
from tests.support.proxy import eventually, serving
from toolcall_proxy.backends import discovery


def test_a_login_in_the_url_is_sent_and_never_shown(backend):
    login = base64.b64encode("me:p@ss wörd".encode()).decode()
    with serving(backend_url=backend.url.replace("//", "//me:p%40ss%20wörd@")) as proxy:
        assert proxy.choice()["message"]["content"] == "Fine."
        assert backend.headers[-1]["Authorization"] == f"Basic {login}"
        backend.say("", status=500, error=f"who is {login}?")
        assert "who is [key]?" in proxy.post().text
        backend.say("", status=500, error="wrong password p@ss wörd")
        assert "wrong password [key]" in proxy.post().text


OVERFLOW = "This model's maximum context length is 4096 tokens."


@pytest.mark.parametrize(("key", "shown"), [("x", OVERFLOW), ("e", OVERFLOW), ("context", "maximum [key] length")])
def test_a_short_key_hides_no_overflow_and_garbles_no_other_word(backend, key, shown):
    with serving(backend, backend_api_key=key) as proxy:
        backend.say("", status=400, error=OVERFLOW)
        error = proxy.post().json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert shown in error["message"]


def test_an_adapter_recognises_an_error_whose_wording_holds_the_key(tmp_path):
    (file := tmp_path / "chat.jinja").write_text(templates.TOOLS)
    with FakeBackend("tgi") as backend, serving(backend, backend_api_key="limit", chat_template=str(file)) as proxy:
        backend.say("", status=413, error="Failed to buffer the request body: length limit exceeded")
        assert "--payload-limit" in proxy.post().text


@pytest.mark.parametrize(
    ("key", "said", "shown"),
    [
        ("x", "Bearer x, next", "Bearer [key], next"),
        ("key", "key=keys", "[key]=keys"),
        ("abc12", r"Bearer%20abc12 a\nabc12 KEY_abc12", r"Bearer%20[key] a\n[key] KEY_[key]"),
        ("sk-12345678", "Bearersk-12345678x", "Bearer[key]x"),
        ('sk/1+2="3', r"sk%2F1%2B2%3D%223 sk/1+2=\"3", "[key] [key]"),
        ("sk-12345678", "." * 995 + "sk-12345678", "." * 995 + "[key]"),
    ],
    ids=["short", "in the replacement", "after an escape", "within a word", "encoded", "at the cut"],
)
def test_a_key_that_the_backend_quotes_is_redacted(backend, key, said, shown):
    with serving(backend, backend_api_key=key) as proxy:
        backend.say("", status=400, error=said)
        assert proxy.post().json()["error"]["message"] == f"The backend refused the request: {shown}"


def test_a_cookie_is_not_sent_back(proxy, backend):
    proxy.choice(), proxy.choice()
    assert ["Cookie" in headers for headers in backend.headers] == [False, False]


def test_https_needs_a_certificate_that_is_trusted(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with FakeBackend(tls=tls) as backend:
        with serving(backend, ready=False) as proxy:
            eventually(lambda: "certificate" in proxy.http.get("/ready").text)
        assert not backend.paths
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        with serving(backend) as proxy:
            backend.say("word " * 500)
            assert "".join(delta.get("content", "") for delta in proxy.deltas()).split() == ["word"] * 500


def test_a_bug_in_the_health_check_is_reported(backend, monkeypatch, caplog):
    monkeypatch.setattr(discovery.Listing, "read", None)
    with serving(backend, ready=False) as proxy:
        eventually(lambda: "its log has the details" in proxy.http.get("/ready").text)
    assert "TypeError" in caplog.text
