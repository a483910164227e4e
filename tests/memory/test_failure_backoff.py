"""A store that has failed is left alone for a while, so that requests do not each wait for it."""

import asyncio

import pytest

from toolcall_proxy.memory.memory import Memory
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
