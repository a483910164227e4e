import base64
import ssl

import trustme

from proxy.backends import discovery
from tests.support.backend import FakeBackend
from tests.support.proxy import eventually, serving


def test_a_login_in_the_url_is_sent_and_never_shown(backend):
    login = base64.b64encode("me:p@ss wörd".encode()).decode()
    with serving(backend_url=backend.url.replace("//", "//me:p%40ss%20wörd@")) as proxy:
        assert proxy.choice()["message"]["content"] == "Fine."
        assert backend.headers[-1]["Authorization"] == f"Basic {login}"
        backend.say("", status=500, error=f"who is {login}?")
        assert "who is [key]?" in proxy.post().text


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


def test_a_bug_in_the_health_check_is_told(backend, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "find_model", None)
    with serving(backend, ready=False) as proxy:
        eventually(lambda: "its log has the details" in proxy.http.get("/ready").text)
    assert "TypeError" in caplog.text
