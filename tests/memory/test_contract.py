"""What every store promises. tests/live runs the same against Valkey."""

import contextlib
import tempfile
import time

import pytest

from toolcall_proxy.memory.memory import open_store
from toolcall_proxy.memory.sqlite import serve_to_workers
from toolcall_proxy.memory.store import NoRoom

SIZE = 16 << 20
TWENTIETH = bytes(SIZE // 20)


def fill(store, owner, count):
    return sum(store.put(owner, f"filler{number}", {f"filler{number}": TWENTIETH}) for number in range(count))


class TestContract:
    @pytest.fixture(params=["memory", "file", "worker"])
    def opened(self, request, tmp_path):
        def open_one(lifetime=60):
            place = str(tmp_path / "store.db") if request.param == "file" else "memory"
            store = stack.enter_context(contextlib.closing(open_store(place, lifetime, SIZE)))
            if request.param != "worker":
                return store
            folder = stack.enter_context(tempfile.TemporaryDirectory())  # A socket's path must be short.
            place = stack.enter_context(serve_to_workers(store, f"{folder}/store"))
            return stack.enter_context(contextlib.closing(open_store(place, lifetime, SIZE)))

        with contextlib.ExitStack() as stack:
            yield open_one

    def test_a_group_is_deleted_together_and_only_by_its_owner(self, opened):
        store = opened()
        for owner, group, key in [("a", "one", "x"), ("a", "one", "y"), ("a", "two", "z"), ("", "one", "x")]:
            store.put(owner, group, {key: f"{owner}{key}".encode()})
        assert not store.delete("", ["y"])
        assert store.delete("a", ["unknown", "y"])
        assert not store.delete("a", ["x"])
        assert store.get("a", ["x", "y", "z", "z"]) + store.get("", ["x", "z"]) == [
            None,
            None,
            b"az",
            b"az",
            b"x",
            None,
        ]

    def test_reading_one_entry_keeps_its_group_from_eviction(self, opened):
        store = opened()
        store.put("a", "read", {"x": b"1", "y": b"2"})
        store.put("a", "idle", {"v": b"3", "w": b"4"})
        for number in range(30):
            store.put("a", str(number), {str(number): TWENTIETH})
            assert store.get("a", ["x"]) == [b"1"]
        assert store.get("a", ["y", "v", "w"]) == [b"2", None, None]

    @pytest.mark.slow
    def test_reading_one_entry_keeps_its_group_from_expiring(self, opened):
        store = opened(lifetime=1)
        store.put("a", "read", {"x": b"1", "y": b"2"})
        store.put("a", "idle", {"v": b"3"})
        for _ in range(12):
            time.sleep(0.1)
            store.get("a", ["x"])
        assert not store.delete("a", ["v"])
        assert store.get("a", ["y", "v"]) == [b"2", None]

    def test_eviction_takes_from_the_owner_that_holds_the_most(self, opened):
        store = opened()
        assert fill(store, "modest", 5) == 0
        assert 15 <= fill(store, "greedy", 30) <= 17
        assert all(store.get("modest", [f"filler{number}" for number in range(5)]))
        assert [bool(value) for value in store.get("greedy", ["filler0", "filler29"])] == [False, True]

    def test_one_large_write_pushes_out_nobody_who_holds_less(self, opened):
        store = opened()
        owners = [*map(str, range(18))]
        assert sum(fill(store, owner, 1) for owner in owners) == 0
        for size in (SIZE // 9, SIZE * 2 // 3):
            with pytest.raises(NoRoom):
                store.put("c", "large", {"large": bytes(size)})
        assert store.get("c", ["large"]) == [None]
        assert all(store.get(owner, ["filler0"])[0] for owner in owners)
