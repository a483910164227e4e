"""A store that has failed is left alone for a while, so that requests do not each wait for it."""

import asyncio
import contextlib
import os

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
