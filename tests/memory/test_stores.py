"""The SQLite store through the real command, and the faults of a store. tests/live has Valkey."""

import contextlib
import os
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

from examples.local import processes
from tests.support.proxy import TOOLS, Clients, call, eventually, serving
from toolcall_proxy.cli.main import main
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.memory.memory import open_store
from toolcall_proxy.server import workers


def respond(proxy, input="Hi", previous=None):
    return proxy.http.post("/v1/responses", json={"input": input, "previous_response_id": previous}).json()


def is_stored(proxy, response):
    return proxy.http.get(f"/v1/responses/{response['id']}").status_code == 200


def on_disk(folder, text):
    return any(text.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.mark.slow
def test_a_stored_response_survives_a_kill_and_a_full_disk_stops_nothing(backend, tmp_path):
    flags = "--backend-url", backend.url, "--store", tmp_path / "store.db"
    with processes.proxy(*flags) as server:
        first = Clients(server.url).events("/v1/responses", input="Heron")[-1]["response"]
        server.process.kill()
    with processes.proxy(*flags) as server:
        proxy = Clients(server.url)
        assert respond(proxy, previous=first["id"])["store"]
        assert "Heron" in backend.prompt
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
        unstored = respond(proxy, "x" * 60_000, previous=first["id"])
        assert (unstored["status"], unstored["store"], is_stored(proxy, first)) == ("completed", False, True)
        backend.say(call())
        assert proxy.choice(tools=TOOLS)["finish_reason"] == "tool_calls"
        assert "store_failures_total 0" not in proxy.http.get("/metrics").text
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_workers_share_the_default_store_which_leaves_nothing_behind(backend, tmp_path, number):
    (left := tmp_path / "toolcall-proxy-killed.run").mkdir()
    (left / "counter_1.db").touch()
    port = processes.free_port()
    command = [Path(sys.executable).with_name("toolcall-proxy"), "serve", "--backend-url", backend.url, "--port", port]
    with processes.running(
        [*command, "--workers", 2], port, "/ready", os.environ | {"TMPDIR": str(tmp_path)}
    ) as server:
        eventually(lambda: server.log.count("is ready") >= 2, seconds=120)
        first = respond(Clients(server.url), "Heron")
        assert all(is_stored(Clients(server.url), first) for _ in range(20))
        assert not on_disk(tmp_path, "Heron")
        assert [folder != left for folder in tmp_path.iterdir()] == [True]
        server.process.send_signal(number)
        server.process.wait(30)
        eventually(lambda: not is_listening(port) and not any(tmp_path.iterdir()))
        assert "the store is memory; API keys: 0" in server.log
        assert "Traceback" not in server.log


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_folder_of_a_running_proxy_is_not_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with workers.shared_folder() as running:
        Path(running, "counter_1.db").touch()
        with workers.shared_folder():
            assert os.listdir(running)


@pytest.mark.slow
def test_the_startup_log_names_the_store_without_its_password(backend):
    address = f"127.0.0.1:{processes.free_port()}/2"
    flags = "--store", f"redis://me:s3cret@{address}?password=a@s3cret", "--api-key", "s3cret"
    with processes.proxy("--backend-url", backend.url, *flags) as server:
        assert f"the store is redis://{address}; API keys: 1" in server.log
        assert "s3cret" not in server.log


def test_deleting_a_response_erases_it_and_its_turn_from_disk(backend, tmp_path):
    with serving(backend, store=str(tmp_path / "store.db")) as proxy:
        backend.say("<think>Heron</think>" + call("Oslo") + call("Rome"))
        tools = [{"type": "function", "name": "weather", "parameters": {}}]
        first = proxy.http.post("/v1/responses", json={"input": "Hi", "tools": tools}).json()
        again = {"input": [{"role": "user", "content": "Hi"}, *first["output"][1:]], "tools": tools, "store": False}
        backend.say("Fine.")
        assert proxy.http.post("/v1/responses", json=again).is_success
        assert "Heron" in backend.prompt
        assert on_disk(tmp_path, "Heron")
        assert proxy.http.delete(f"/v1/responses/{first['id']}").is_success
        assert not on_disk(tmp_path, "Heron")
        assert proxy.http.post("/v1/responses", json=again).is_success
        assert "Heron" not in backend.prompt


def test_expired_entries_are_erased_from_disk_while_idle_and_at_a_restart(tmp_path):
    with contextlib.closing(open_store(path := str(tmp_path / "store.db"), 0.2, 1 << 20)) as store:
        store.put("a", "first", {"first": b"Heron"})
        eventually(lambda: not on_disk(tmp_path, "Heron"))
        store.put("a", "second", {"second": b"Egret"})
    assert on_disk(tmp_path, "Egret")
    time.sleep(0.25)
    with contextlib.closing(open_store(path, 60, 1 << 20)) as store:
        assert store.get("a", ["second"]) == [None]
        assert not on_disk(tmp_path, "Egret")


def test_the_journal_shrinks_after_a_backup(tmp_path):
    with contextlib.closing(open_store(path := str(tmp_path / "store.db"), 1, 1 << 20)) as store:
        with contextlib.closing(sqlite3.connect(path)) as backup:
            backup.executescript("BEGIN; SELECT * FROM entries;")
            for number in range(20):
                store.put("a", str(number), {str(number): bytes(200_000)})
            assert os.path.getsize(f"{path}-wal") > 4_000_000
        eventually(lambda: os.path.getsize(f"{path}-wal") == 0)


def test_reading_a_growing_chain_writes_linearly(tmp_path):
    store = open_store(path := str(tmp_path / "store.db"), 86_400, 1 << 26)
    with contextlib.closing(store), contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(
            "CREATE TABLE renewals (id); CREATE TRIGGER count AFTER UPDATE ON groups BEGIN INSERT INTO renewals VALUES (1); END"
        )
        keys = [*map(str, range(400))]
        for at, key in enumerate(keys):
            assert all(store.get("a", keys[:at]))
            store.put("a", key, {key: bytes(1000)})
        # Renewing on every read would give 400 * 200.
        assert 400 < database.execute("SELECT count(*) FROM renewals").fetchone()[0] < 400 * 17


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-20_000] + b"x" * 20_000])
def test_a_damaged_file_is_named_and_kept(tmp_path, damage):
    with contextlib.closing(open_store(str(file := tmp_path / "store.db"), 60, 1 << 20)) as store:
        store.put("a", "group", {str(number): bytes(3000) for number in range(30)})
    file.write_bytes(damaged := damage(file.read_bytes()))
    with pytest.raises(SetupError, match=r"store\.db is damaged.*move it away"):
        open_store(str(file), 60, 1 << 20)
    assert file.read_bytes() == damaged


@pytest.mark.slow
def test_a_file_in_a_read_only_folder_is_named(backend, tmp_path):
    open_store(path := str(tmp_path / "store.db"), 60, 1 << 20).close()
    tmp_path.chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    command = [Path(sys.executable).with_name("toolcall-proxy"), "serve", "--backend-url", backend.url, "--store", path]
    result = subprocess.run(
        [*as_a_user, *command, f"--port={processes.free_port()}"], capture_output=True, text=True, timeout=60
    )
    tmp_path.chmod(0o700)
    assert result.returncode == 2
    assert f"{path} and its folder can be written" in result.stderr


def test_a_damaged_entry_counts_as_missing(backend, tmp_path):
    with serving(backend, store=str(tmp_path / "store.db")) as proxy:
        first = respond(proxy, "Heron")
        with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as database, database:
            for key, value in database.execute("SELECT key, value FROM entries").fetchall():
                database.execute("UPDATE entries SET value = ? WHERE key = ?", (value.replace(b"Heron", b"Egret"), key))
        assert respond(proxy, previous=first["id"])["error"]["code"] == "previous_response_not_found"
        assert respond(proxy)["store"]


def test_a_chain_grows_linearly_and_the_least_recently_used_response_is_evicted(backend):
    with serving(backend, store_bytes=1 << 20) as proxy:
        idle, chain = respond(proxy), {"id": None}
        for _ in range(40):  # If each link held the entire history, these would take 1.6 MB.
            chain = respond(proxy, "x" * 2000, chain["id"])
        assert is_stored(proxy, idle)
        for _ in range(15):
            respond(proxy, "y" * 90_000)
            chain = respond(proxy, previous=chain["id"])
        assert chain["store"]
        assert not is_stored(proxy, idle)
        assert float(proxy.http.get("/metrics").text.split("\ntoolcall_proxy_store_evictions_total ")[1].split()[0]) > 0


def test_a_response_that_is_only_read_can_be_continued(backend):
    with serving(backend, store_bytes=1 << 20) as proxy:
        idle, read = respond(proxy), respond(proxy, previous=respond(proxy, "Heron")["id"])
        for _ in range(15):
            respond(proxy, "y" * 90_000)
            assert is_stored(proxy, read)
        assert not is_stored(proxy, idle)
        assert respond(proxy, previous=read["id"])["store"]
        assert "Heron" in backend.prompt


def test_an_entry_expires(backend):
    with serving(backend, store_lifetime=0.001) as proxy:
        first = respond(proxy)
        eventually(lambda: not is_stored(proxy, first))


def test_a_dead_valkey_fails_only_what_needs_it(backend, caplog):
    with serving(backend, store=f"redis://:s3cret@127.0.0.1:{processes.free_port()}") as proxy:
        backend.say(call())
        message = proxy.choice(tools=TOOLS)["message"]
        assert proxy.choice(messages=[message, {"role": "tool", "content": "ok"}])
        assert respond(proxy)["store"] is False
        assert respond(proxy, previous="resp_1")["error"]["code"] == "store_unavailable"
    assert "the store failed" in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("name", "script", "problem"),
    [
        ("no/folder.db", None, "No such file"),
        ("notes.txt", "", "not an SQLite file"),
        ("other.db", "CREATE TABLE theirs (a);", "another program's"),
        ("later.db", "PRAGMA user_version = 3;", "has version 3"),
    ],
)
def test_a_file_that_is_no_store_of_ours_is_left_alone(backend, tmp_path, capsys, monkeypatch, name, script, problem):
    monkeypatch.setattr("logging.root.handlers", [])
    if script:
        sqlite3.connect(tmp_path / name).executescript(script).connection.close()
    elif script == "":
        (tmp_path / name).write_text("My notes, which are long enough to be taken for a header. " * 9)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert main(["serve", "--backend-url", backend.url, "--store", str(tmp_path / name)]) == 2
    assert problem in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
