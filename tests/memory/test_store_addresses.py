"""What the setting `store` accepts as a Valkey URL, and what it says about a mistake."""

import pytest

from examples.local.processes import free_port
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.memory.memory import open_store


def refusal_of(url):
    with pytest.raises(SetupError) as refusal:
        open_store(url, 60, 0)
    return str(refusal.value)


def unused(scheme="redis"):
    return f"{scheme}://:s3cret@127.0.0.1:{free_port()}"


@pytest.mark.parametrize(
    "url", ["{}/db3", "{}/0/1", "{}x", "{}#s3cret", "{}?db=x", "{}?protocol=9", "redis://:s3cret@"]
)
def test_a_malformed_url_is_refused_with_an_example_and_without_its_password(url):
    assert refusal_of(url.format(unused())) == (
        "store: expected an address such as redis://:password@valkey:6379/0, with a number for the database, "
        "valid options, and a percent-encoded password"
    )


@pytest.mark.parametrize("option", ["ssl=true", "decode_responses=1", "ssl_cert_reqs=none", "ssl", "ssl="])
def test_an_unknown_option_is_refused_with_the_known_ones(option):
    assert refusal_of(f"{unused()}?{option}") == (
        "store: the URL's options may be client_name, db, health_check_interval, password, protocol, "
        "socket_connect_timeout, socket_keepalive, socket_timeout, username; for TLS, write rediss://"
    )


@pytest.mark.parametrize(
    ("scheme", "end"),
    [("redis", ""), ("redis", "/"), ("redis", "/12/"), ("redis", "?db=1"), ("rediss", "/0?ssl_cert_reqs=none&db=0")],
)
def test_a_valid_url_whose_server_is_down_does_not_stop_the_start(caplog, scheme, end):
    open_store(unused(scheme) + end, 60, 0).close()
    assert caplog.messages == ["the store cannot be used yet: ConnectionError"]
