"""A store that has failed is left alone for a while, so that requests do not each wait for it."""

import asyncio
import contextlib
import os
import threading
from types import SimpleNamespace

import pytest

from toolcall_proxy.memory.memory import Memory, open_store
from toolcall_proxy.memory.sqlite import PARENT_SCHEME
from toolcall_proxy.memory.store import StoreDown


class DeadStore:
    asked = 0

    def get(self, owner, keys):
        self.asked += 1
        raise StoreDown("it is away")


def test_a_failed_store_is_not_asked_again_at_once():
    memory = Memory(store := DeadStore())
    for _ in range(2):
        with pytest.raises(StoreDown, match="it is away"):
            asyncio.run(memory.read("owner", ["key"], dict))
    assert store.asked == 1


def test_a_store_is_tried_again_after_the_pause_and_each_outage_is_logged_once(monkeypatch, caplog):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("toolcall_proxy.memory.memory.time", clock)
    memory = Memory(store := DeadStore())

    def is_read_at(seconds):
        clock.monotonic = lambda: seconds
        with contextlib.suppress(StoreDown):
            return asyncio.run(memory.read("owner", ["key"], dict)) == [None]

    assert not any(map(is_read_at, (0, 1.9, 2)))
    assert store.asked == 2
    store.get = lambda owner, keys: [None]
    assert (is_read_at(3.9), is_read_at(4)) == (None, True)
    del store.get
    assert not is_read_at(5)
    assert caplog.messages == ["the store failed at a read: it is away"] * 2


def test_a_store_that_hangs_fails_after_the_timeout(monkeypatch):
    monkeypatch.setattr("toolcall_proxy.memory.memory._TIMEOUT_SECONDS", 0.01)
    released = threading.Event()
    with pytest.raises(StoreDown, match=r"^it is too slow$"):
        asyncio.run(Memory(SimpleNamespace(get=lambda *_: released.wait(5))).read("owner", ["key"], dict))
    released.set()


def test_a_store_that_is_off_holds_nothing():
    async def use(memory):
        written = await memory.write("owner", "group", {"key": 1})
        return written, await memory.read("owner", ["key"], int), await memory.delete("owner", ["key"])

    assert asyncio.run(use(Memory(open_store("off", 60, 0)))) == (False, [None], False)


def test_the_log_names_the_operation_and_the_cause_once_when_a_workers_parent_is_gone(caplog):
    failures = []
    memory = Memory(open_store(f"{PARENT_SCHEME}/nowhere/store", 60, 1 << 20), lambda: failures.append(1))

    async def use():
        for _ in range(2):
            assert not await memory.write("owner", "group", {"key": {}})
            for operation in (memory.read("owner", ["key"], dict), memory.delete("owner", ["key"])):
                with pytest.raises(StoreDown, match="FileNotFoundError"):
                    await operation
        await memory.close()

    asyncio.run(use())
    assert caplog.messages == [
        f"the store failed at a {name}: FileNotFoundError" for name in ("write", "read", "delete")
    ]
    assert len(failures) == 3


def test_a_value_that_cannot_fit_is_logged_and_does_not_pause_the_store(caplog):
    failures = []
    with contextlib.closing(open_store("memory", 60, 1 << 20)) as store:
        memory = Memory(store, lambda: failures.append(1))
        assert not asyncio.run(memory.write("owner", "large", {"large": os.urandom(2 << 20).hex()}))
        assert asyncio.run(memory.write("owner", "small", {"small": "text"}))
    (message,) = caplog.messages
    assert int(message.removeprefix("the store has no room for ").removesuffix(" bytes")) > 2 << 20
    assert len(failures) == 1
