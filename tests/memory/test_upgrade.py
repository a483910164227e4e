"""A store file that release eb57a3b wrote opens with all its entries."""

import contextlib
import sqlite3
from pathlib import Path

from tests.support.proxy import HELLO, TOOLS, serving

FIRST, SECOND = "resp_70dbd5025b55956e5d7cd28a", "resp_4011f6f52986bd016cc570f3"
RESPONSES_CALL, CHAT_CALL = "call_ec9329fc7e72fe1faed4dda0", "call_e380ec9479db8afb614b3b4a"


def old_store(file):
    """Write the store as if it had just been used, and return its entries."""
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.executescript(Path(__file__).with_name("store-version-1.sql").read_text())
        database.executescript("UPDATE uses SET at = strftime('%s')")
        return database.execute("SELECT * FROM entries").fetchall()


@contextlib.contextmanager
def serving_old_key(backend, store):
    with serving(backend, store=str(store), api_key=["old-key"]) as proxy:
        proxy.http.headers["Authorization"] = "Bearer old-key"
        yield proxy


def prompt_after(proxy, backend, id, city):
    call = {"id": id, "type": "function", "function": {"name": "weather", "arguments": f'{{"city":"{city}"}}'}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": id, "content": "Cold"}]
    proxy.choice(messages=[*HELLO, *turn], tools=TOOLS)
    return backend.prompt


def assert_all_entries_load(proxy, backend):
    first, second = (proxy.http.get(f"/v1/responses/{id}").json() for id in (FIRST, SECOND))
    assert (first["output"][-1]["call_id"], second["previous_response_id"]) == (RESPONSES_CALL, FIRST)
    body = {"input": [{"id": second["output"][0]["id"]}, *HELLO], "previous_response_id": SECOND}
    assert proxy.http.post("/v1/responses", json=body).json()["store"]
    assert [backend.prompt.count(text) for text in ("Weather?", "Oslo", "3 °C", "Cold.")] == [1, 1, 1, 2]
    assert "A heron's plan." in prompt_after(proxy, backend, RESPONSES_CALL, "Oslo")
    assert "An egret's plan." in prompt_after(proxy, backend, CHAT_CALL, "Rome")


def test_an_old_file_keeps_all_entries_and_its_responses_are_deleted_with_their_turns(backend, tmp_path):
    old_store(file := tmp_path / "store.db")
    with serving_old_key(backend, file) as proxy:
        assert_all_entries_load(proxy, backend)
    with serving_old_key(backend, file) as proxy:
        assert_all_entries_load(proxy, backend)
        assert proxy.http.delete(f"/v1/responses/{FIRST}").status_code == 200
        assert "heron" not in prompt_after(proxy, backend, RESPONSES_CALL, "Oslo")
    assert b"heron" not in file.read_bytes()
    assert b"egret" in file.read_bytes()


def test_each_old_response_is_deleted_with_its_items(backend, tmp_path):
    old_store(file := tmp_path / "store.db")
    with serving_old_key(backend, file) as proxy:
        for id in (SECOND, FIRST):
            items = [item["id"] for item in proxy.http.get(f"/v1/responses/{id}").json()["output"]]
            assert proxy.http.delete(f"/v1/responses/{id}").status_code == 200
            for item in items:
                assert proxy.http.post("/v1/responses", json={"input": [{"id": item}, *HELLO]}).is_client_error
