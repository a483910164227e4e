"""The store in a real Valkey."""

import signal
from types import SimpleNamespace

import openai
import pytest
import redis

from examples.local.processes import free_port
from tests.memory import test_contract, test_upgrade
from tests.support.prompting import say
from tests.support.proxy import WEATHER, call, eventually, serving
from tests.support.valkey import valkey
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.memory.memory import open_store
from toolcall_proxy.memory.store import NoRoom


class TestContract(test_contract.TestContract):
    @pytest.fixture
    def opened(self):
        with valkey("--maxmemory", test_contract.SIZE * 3 // 2, "--maxmemory-policy", "allkeys-lru") as server:
            yield lambda lifetime=60: open_store(server.url, lifetime, 0)


def test_replicas_share_valkey_and_outlive_its_stall_and_its_death(backend):
    with valkey() as store, serving(backend, store=store.url) as one, serving(backend, store=store.url.upper()) as two:
        backend.say("<think>A plan.</think>" + call(), "Fine.")
        tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
        first = one.openai.responses.create(model="any", input="Heron", tools=tools)
        two.openai.responses.create(model="any", input=[say("user", "Heron"), first.output[-1]], tools=tools)
        assert "A plan." in backend.prompt
        second = two.openai.responses.create(model="any", input="More", previous_response_id=first.id)
        assert "Heron" in backend.prompt
        assert one.openai.responses.retrieve(second.id) == second
        with redis.Redis(port=store.port, host="127.0.0.1") as keys:
            assert all(0 < keys.ttl(key) <= 86_400 * 1.01 for key in keys.scan_iter())
        one.openai.responses.delete(second.id)
        with pytest.raises(openai.NotFoundError):
            two.openai.responses.retrieve(second.id)

        for number in (signal.SIGSTOP, signal.SIGKILL):
            store.process.send_signal(number)
            assert one.openai.responses.create(model="any", input="Hi").store is False
            assert one.http.get(f"/v1/responses/{first.id}").json()["error"]["code"] == "store_unavailable"
        store.process.wait()
        with valkey(port=store.port):
            eventually(lambda: one.openai.responses.create(model="any", input="Hi").store)


def test_the_entries_of_an_earlier_release_are_read(backend, tmp_path):
    with valkey() as store, redis.Redis(port=store.port, host="127.0.0.1") as client:
        for key, value in test_upgrade.old_store(tmp_path / "old.db"):
            client.set(f"toolcall-proxy:{key}", value, ex=60)
        with test_upgrade.serving_old_key(backend, store.url) as proxy:
            test_upgrade.assert_all_entries_load(proxy, backend)
            assert proxy.http.delete(f"/v1/responses/{test_upgrade.FIRST}").status_code == 200
        assert not [*client.scan_iter(f"*{test_upgrade.FIRST}")]
        assert not [*client.scan_iter("*:item:fc_*")]


def test_a_cluster_is_refused(tmp_path):
    with (
        valkey("--cluster-enabled", "yes", "--cluster-port", free_port(), "--dir", tmp_path) as server,
        pytest.raises(SetupError, match=r"^store: it is a cluster"),
    ):
        open_store(server.url, 60, 0)


def test_a_password_and_a_database_are_used_and_a_wrong_password_is_logged(caplog):
    with valkey("--requirepass", "s3cret") as server:
        url = server.url.replace("//", "//:s3cret@")
        open_store(f"{url}/3", 60, 0).put("a", "group", {"key": b"value"})
        assert [open_store(f"{url}/{db}", 60, 0).get("a", ["key"]) for db in (0, 3)] == [[None], [b"value"]]
        open_store(url.replace("s3cret", "wr0ng"), 60, 0)
    assert caplog.messages == ["the store cannot be used yet: AuthenticationError"]


def test_an_entry_lives_for_the_lifetime_and_its_grace():
    with valkey() as server, redis.Redis(port=server.port, host="127.0.0.1") as client:
        open_store(server.url, 10_000, 0).put("a", "group", {"key": b"value"})
        assert 10_095 < client.ttl("toolcall-proxy:a:key") <= 10_100


def test_the_largest_write_follows_the_servers_maxmemory_which_is_read_once_a_minute(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("toolcall_proxy.memory.valkey.time", clock)
    with valkey() as server, redis.Redis(port=server.port, host="127.0.0.1") as client:
        store = open_store(server.url, 60, 0)
        client.config_set("maxmemory", 48_000_000)
        clock.monotonic = lambda: 59
        store.put("a", "before", {"before": bytes(4_100_000)})
        clock.monotonic = lambda: 61
        store.put("a", "fits", {"fits": bytes(3_900_000)})
        with pytest.raises(NoRoom):
            store.put("a", "after", {"after": bytes(4_100_000)})


def test_a_user_who_may_not_run_info_can_use_the_store(caplog):
    with valkey() as server, redis.Redis(port=server.port, host="127.0.0.1") as client:
        client.execute_command("ACL", "SETUSER", "default", "-info")
        (store := open_store(server.url, 60, 0)).put("a", "group", {"key": b"value"})
        assert store.get("a", ["key"]) == [b"value"]
    assert not caplog.messages


def test_a_connection_that_the_server_has_closed_is_replaced_without_a_failure():
    with valkey() as server, redis.Redis(port=server.port, host="127.0.0.1") as client:
        (store := open_store(server.url, 60, 0)).put("a", "group", {"key": b"value"})
        assert client.client_kill_filter(_type="normal", skipme=True) == 1
        assert store.get("a", ["key"]) == [b"value"]


def test_a_server_that_is_full_can_still_be_read():
    with valkey() as server, redis.Redis(port=server.port, host="127.0.0.1") as client:
        (store := open_store(server.url, 60, 0)).put("a", "group", {"key": b"value"})
        client.config_set("maxmemory", 1)
        assert store.get("a", ["key"]) == [b"value"]
        assert store.delete("a", ["key"])
