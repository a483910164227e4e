"""The SQLite store's lifetimes, its file, and its faults. The clock is set by the tests."""

import asyncio
import contextlib
import sqlite3
import stat
import threading
import zlib
from types import SimpleNamespace

import pytest

from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.memory import sqlite
from toolcall_proxy.memory.memory import Memory, open_store
from toolcall_proxy.memory.store import NoRoom, StoreDown, pack, unpack

SIZE = 1 << 20
LIFETIME = 1000


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1_000_000, time=lambda: clock.now)
    monkeypatch.setattr(sqlite, "time", clock)
    return clock


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def opened(path, lifetime=LIFETIME):
    return contextlib.closing(open_store(str(path), lifetime, SIZE))


@contextlib.contextmanager
def locked(path):
    """Another program holds the file's write lock."""
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sqlite, "_BUSY_MILLISECONDS", 10)
    monkeypatch.setattr(sqlite, "_CHECKPOINT_MILLISECONDS", 10)


@pytest.mark.parametrize("read_after", [5, 11, 500])
def test_an_entry_lives_for_the_lifetime_after_its_last_read_and_at_most_a_hundredth_longer(clock, read_after):
    with opened("memory") as store:
        store.put("a", "large", {"large": bytes(100_000)})  # Beside it, the later writes are too small to renew.
        for key in ("kept", "expired"):
            store.put("a", key, {key: b"value"})
        clock.now += read_after
        assert store.get("a", ["kept", "expired"]) == [b"value"] * 2
        clock.now += LIFETIME
        assert store.get("a", ["kept"]) == [b"value"]
        clock.now += 11
        assert store.get("a", ["expired"]) == [None]
        assert not store.delete("a", ["expired"])


@pytest.mark.parametrize(("first", "second", "is_kept"), [(10, 100, False), (100, 10, False), (100, 100, True)])
def test_after_a_restart_the_shorter_lifetime_decides_what_has_expired(clock, path, first, second, is_kept):
    with opened(path, first) as store:
        store.put("a", "group", {"key": b"Heron"})
    clock.now += 50
    with opened(path, second) as store:
        assert store.get("a", ["key"]) == [b"Heron" if is_kept else None]
    assert (b"Heron" in path.read_bytes()) == is_kept


def test_one_write_may_take_half_of_the_store():
    with opened("memory") as store:
        assert store.put("a", "group", {"x": bytes(SIZE // 4 - 300), "y": bytes(SIZE // 4 - 300)}) == 0
    with opened("memory") as store, pytest.raises(NoRoom):
        store.put("a", "group", {"x": bytes(SIZE // 4 - 300), "y": bytes(SIZE // 4 - 299)})


def test_only_the_proxys_user_can_read_a_new_file_and_closing_leaves_nothing_beside_it(path):
    async def use():
        memory = Memory(open_store(str(path), LIFETIME, SIZE))
        assert await memory.write("a", "group", {"key": "Heron"})
        await memory.close()
        await memory.close()

    asyncio.run(use())
    assert [*path.parent.iterdir()] == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_memory_store_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opened("memory") as store:
        store.put("a", "group", {"key": b"Heron"})
        assert not [*tmp_path.iterdir()]


def test_a_file_that_is_locked_at_the_start_is_used_once_it_is_free(path, impatient, caplog):
    with opened(path):
        pass
    with contextlib.ExitStack() as stack:
        with locked(path):
            store = stack.enter_context(opened(path))
            assert not asyncio.run(Memory(store).write("a", "group", {"key": 1}))
        store.put("a", "group", {"key": b"value"})
    advice = f"check that {path} and its folder can be written, and that the disk has room"
    assert caplog.messages == [
        f"the store cannot be used yet: database is locked; {advice}",
        f"the store failed at a write: database is locked; {advice}",
    ]


def test_a_file_that_cannot_be_written_can_still_be_read(path, impatient, clock):
    with opened(path) as store:
        store.put("a", "group", {"key": b"value"})
        clock.now += 500  # The read now tries to renew the group.
        with locked(path):
            assert store.get("a", ["key"]) == [b"value"]


def test_a_client_is_not_told_the_files_path(path, impatient):
    with opened(path):
        pass
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with opened(path) as store:
            other.execute("PRAGMA user_version = 3")
            other.commit()
            with pytest.raises(StoreDown) as down:
                store.get("a", ["key"])
    assert str(down.value) == "store: its file has version 3, and this release reads up to version 2"


def test_a_file_that_is_no_database_is_refused_with_the_remedy(path):
    path.write_text("My notes. " * 100)
    with pytest.raises(SetupError) as refusal:
        opened(path)
    assert str(refusal.value) == (
        f"store: file is not a database; {path} is damaged or not an SQLite file; "
        "move it away to begin an empty store, or name another"
    )


def test_an_entry_is_a_version_byte_a_checksum_and_json():
    assert pack({"a": 1}) == b"\x01" + zlib.crc32(b'{"a":1}').to_bytes(4, "big") + b'{"a":1}'


@pytest.mark.parametrize("entry", [b"\x02" + pack({})[1:], pack({}) + b" ", pack([]), "text", b""])
def test_an_entry_that_cannot_be_read_is_missing_and_logged(entry, caplog):
    assert unpack(entry, dict) is None
    assert caplog.messages == ["an entry of the store is damaged, or of a later release, and is taken as missing"]


@pytest.mark.parametrize("in_file", [False, True])
def test_only_a_store_that_may_wait_for_the_disk_is_used_from_a_thread(path, in_file):
    with opened(path if in_file else "memory") as store:
        store.get = lambda owner, keys: [pack(threading.get_ident())]
        assert (asyncio.run(Memory(store).read("a", ["key"], int)) != [threading.get_ident()]) == in_file
