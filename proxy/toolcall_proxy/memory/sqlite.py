"""A store in SQLite, either in memory or in a file that several processes may share.

Workers share the `memory` store through their parent process, which holds it, so users' text never reaches a disk.
"""

import contextlib
import json
import logging
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.memory.store import (
    ENTRY_OVERHEAD,
    GRACE,
    NoRoom,
    Store,
    StoreDown,
    response_group,
    response_keys,
    stored_size,
    turn_group,
    unpack,
)

log = logging.getLogger(__name__)

IN_PROCESS = ":memory:"
_BUSY_MILLISECONDS = 2000
_CHECKPOINT_MILLISECONDS = 250
_SWEEP_SECONDS = 5
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_TEMPORARY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)

# Each request reads its entire conversation, so renewing every group that is read would make writes grow quadratically.
# A group is renewed only after its grace period, or once its owner has since written a sixteenth of the bytes it holds.
_READ = """
    SELECT entries.key, entries.value, groups.id, used < :stale OR written_then < written - owners.bytes / 16
    FROM json_each(:keys) AS wanted
    CROSS JOIN entries ON entries.key = wanted.value
    CROSS JOIN groups ON groups.id = group_id
    CROSS JOIN owners ON owners.name = owner
    WHERE used > :expired
"""
_RENEW = "UPDATE groups SET used = ?, written_then = (SELECT written FROM owners WHERE name = owner) WHERE id = ?"
_NEXT_TO_EVICT = """
    SELECT id FROM groups WHERE owner = (SELECT name FROM owners ORDER BY bytes DESC LIMIT 1) ORDER BY used LIMIT 1
"""
_USED_BYTES = """
    SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DELETE = "DELETE FROM groups WHERE id = (SELECT group_id FROM entries WHERE key = ?) AND used > ?"
_DELETE_EXPIRED = "DELETE FROM groups WHERE owner IN (SELECT name FROM owners) AND used <= ?"

_APPLICATION = int.from_bytes(b"tcpx")
_VERSION = 2
_SCHEMA = (
    # `written` counts all bytes that the owner has ever stored. `written_then` is its value at a group's last renewal.
    "CREATE TABLE owners (name TEXT PRIMARY KEY, bytes INTEGER, written INTEGER)",
    """CREATE TABLE groups (
        id INTEGER PRIMARY KEY, owner TEXT, name TEXT, bytes INTEGER, used REAL, written_then INTEGER,
        UNIQUE (owner, name)
    )""",
    "CREATE TABLE entries (key TEXT PRIMARY KEY, group_id INTEGER, value BLOB)",
    "CREATE TABLE lifetime (seconds REAL)",
    "CREATE INDEX groups_by_age ON groups (owner, used)",
    "CREATE INDEX entries_by_group ON entries (group_id)",
    """CREATE TRIGGER delete_group AFTER DELETE ON groups BEGIN
        DELETE FROM entries WHERE group_id = old.id;
        UPDATE owners SET bytes = bytes - old.bytes WHERE name = old.owner;
    END""",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {_VERSION}",
)
_ADD_TO_OWNER = """
    INSERT INTO owners VALUES (:owner, :size, :size)
    ON CONFLICT (name) DO UPDATE SET bytes = bytes + :size, written = written + :size
"""
_ADD_TO_GROUP = """
    INSERT INTO groups VALUES (NULL, :owner, :group, :size, :used, (SELECT written FROM owners WHERE name = :owner))
    ON CONFLICT (owner, name) DO UPDATE
    SET bytes = bytes + :size, used = max(used, :used), written_then = excluded.written_then
"""
PARENT_SCHEME = "parent://"


class Sqlite:
    """Implements Store. One lock protects the connection, and a background thread erases expired groups."""

    def __init__(self, path: str, lifetime: float, max_bytes: int) -> None:
        self.path, self._lifetime, self._max_bytes = path, lifetime, max_bytes
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._database: sqlite3.Connection | None = None
        try:
            self._database = self._connect()
        except OSError as error:
            raise SetupError(f"store: cannot open {path}: {error.strerror}") from error
        except sqlite3.Error as error:
            if _code(error) not in _TEMPORARY:
                raise SetupError(f"store: {error}; {self._advice(error)}") from error
            log.warning("the store cannot be used yet: %s; %s", error, self._advice(error))
        threading.Thread(target=self._sweep_until_closed, daemon=True).start()

    def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        keys, now = [f"{owner}:{key}" for key in keys], time.time()
        parameters = {
            "keys": json.dumps(keys),
            "stale": now - self._lifetime * GRACE,
            "expired": _cutoff(self._lifetime),
        }
        with self._connection() as database:
            rows = database.execute(_READ, parameters).fetchall()
            if stale := {group for _, _, group, is_stale in rows if is_stale}:
                with contextlib.suppress(sqlite3.OperationalError), database:  # A full disk can still be read.
                    database.executemany(_RENEW, [(now, group) for group in stale])
        found = {key: value for key, value, _, _ in rows}
        return [found.get(key) for key in keys]

    def put(self, owner: str, group: str, entries: Mapping[str, bytes]) -> int:
        size, evicted = stored_size(entries, at_most=self._max_bytes / 2), 0
        with self._connection() as database, database:
            added = _insert(database, owner, group, entries, size, time.time())
            while database.execute(_USED_BYTES).fetchone()[0] > self._max_bytes:
                (oldest,) = database.execute(_NEXT_TO_EVICT).fetchone()
                if oldest == added:
                    raise NoRoom  # This rolls the evictions back too.
                evicted += database.execute("DELETE FROM groups WHERE id = ?", (oldest,)).rowcount
        return evicted

    def delete(self, owner: str, keys: Sequence[str]) -> bool:
        with self._connection() as database:
            with database:
                deleted = database.executemany(_DELETE, [(f"{owner}:{key}", _cutoff(self._lifetime)) for key in keys])
            if deleted.rowcount:
                _empty_journal(database)
            return deleted.rowcount > 0

    def close(self) -> None:
        with self._lock:
            if self._database and not self._closed.is_set():
                _empty_journal(self._database)
                self._database.close()
            self._closed.set()

    def _sweep_until_closed(self) -> None:
        while not self._closed.wait(min(_SWEEP_SECONDS, max(self._lifetime / 4, 0.1))):
            # A failure is ignored here, because requests report a failing store.
            with contextlib.suppress(StoreDown), self._connection() as database:
                with database:
                    database.execute(_DELETE_EXPIRED, (_cutoff(self._lifetime),))
                _empty_journal(database)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Lock and yield the connection, opening it first if necessary. Any failure is raised as StoreDown."""
        try:
            with self._lock:
                self._database = self._database or self._connect()
                yield self._database
        except (sqlite3.Error, OSError, SetupError) as error:
            down = StoreDown(str(error).replace(self.path, "its file"))
            down.add_note(self._advice(error))
            raise down from error

    def _connect(self) -> sqlite3.Connection:
        if self.path != IN_PROCESS and not Path(self.path).exists():
            Path(self.path).touch(0o600)  # The file will contain users' text.
        with contextlib.ExitStack() as on_error:
            database = sqlite3.connect(self.path, timeout=_BUSY_MILLISECONDS / 1000, check_same_thread=False)
            on_error.callback(database.close)
            database.isolation_level = "IMMEDIATE"
            _prepare(database, self.path)
            # Entries that expired under the previous run's lifetime must not come back under a longer one.
            with database:
                last = database.execute("SELECT seconds FROM lifetime").fetchone() or [self._lifetime]
                database.execute(_DELETE_EXPIRED, (_cutoff(min(last[0], self._lifetime)),))
                database.execute("REPLACE INTO lifetime (rowid, seconds) VALUES (1, ?)", (self._lifetime,))
            _empty_journal(database)
            on_error.pop_all()
        return database

    def _advice(self, error: Exception) -> str:
        if _code(error) in _DAMAGED:
            return (
                f"{self.path} is damaged or not an SQLite file; move it away to begin an empty store, or name another"
            )
        return f"check that {self.path} and its folder can be written, and that the disk has room"


def _cutoff(lifetime: float) -> float:
    """Return the time at or before which a group must have been last renewed to count as expired."""
    return time.time() - lifetime * (1 + GRACE)


def _code(error: Exception) -> int:
    """Return SQLite's primary result code for the error, or 0 if it has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _empty_journal(database: sqlite3.Connection) -> None:
    """Truncate the write-ahead log, whose old pages keep erased text.

    If a reader blocks that, the next sweep retries.
    """
    database.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_MILLISECONDS}")
    with contextlib.suppress(sqlite3.OperationalError):
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    database.execute(f"PRAGMA busy_timeout = {_BUSY_MILLISECONDS}")


def _prepare(database: sqlite3.Connection, path: str) -> None:
    """Create or upgrade the tables. A database that is damaged, newer or another program's is rejected unchanged."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != _APPLICATION:
        raise SetupError(f"store: {path} is another program's database; name another file")
    if version > _VERSION:
        raise SetupError(f"store: {path} has version {version}, and this release reads up to version {_VERSION}")
    if database.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
        raise SetupError(f"store: {path} is damaged; move it away to begin an empty store, or name another")
    # With these settings, a commit survives a crash of the process without waiting for the disk, and deleted text is
    # overwritten.
    database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;")
    with database:
        database.execute("BEGIN IMMEDIATE")
        # Read the version again under the write lock, since another process may have just created or upgraded the
        # tables.
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version == 0:
            _create(database)
        elif version == 1:
            _upgrade(database)


def _insert(
    database: sqlite3.Connection, owner: str, group: str, entries: Mapping[str, bytes], size: int, used: float
) -> int:
    """Add the entries to the group, and return the group's id."""
    parameters = {"owner": owner, "group": group, "size": size, "used": used}
    database.execute(_ADD_TO_OWNER, parameters)
    database.execute(_ADD_TO_GROUP, parameters)
    id: int = database.execute("SELECT id FROM groups WHERE owner = :owner AND name = :group", parameters).fetchone()[0]
    rows = [(f"{owner}:{key}", id, value) for key, value in entries.items()]
    database.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)
    return id


def _create(database: sqlite3.Connection) -> None:
    for statement in _SCHEMA:
        database.execute(statement)


def _upgrade(database: sqlite3.Connection) -> None:
    """Upgrade from version 1, which had the same keys and values, but no groups."""
    database.execute("DROP TRIGGER forget")
    database.execute("ALTER TABLE entries RENAME TO old_entries")
    _create(database)
    groups: dict[str, str] = {}
    # In descending order, an owner's `response:` and `link:` keys come before the `item:` keys that they refer to.
    uses = database.execute("SELECT key, at FROM uses JOIN old_entries USING (key) ORDER BY key DESC").fetchall()
    for full_key, used in uses:
        (value,) = database.execute("SELECT value FROM old_entries WHERE key = ?", (full_key,)).fetchone()
        # Deleting each row now lets SQLite reuse its pages.
        database.execute("DELETE FROM old_entries WHERE key = ?", (full_key,))
        owner, key = full_key.split(":", 1)
        kind, id, *_ = key.split(":")
        if kind == "turn":
            groups[key] = turn_group([id])
        elif kind in ("response", "link") and (stored := unpack(value, dict)):
            groups |= dict.fromkeys(response_keys(id, stored["output"]), response_group(id, stored["output"]))
        _insert(database, owner, groups.get(key, key), {key: value}, len(value) + ENTRY_OVERHEAD, used)
    database.execute("DROP TABLE old_entries")
    database.execute("DROP TABLE uses")


@contextlib.contextmanager
def serve_to_workers(store: Store, socket_path: str) -> Iterator[str]:
    """Serve the store on a Unix socket, and yield the `store` setting with which workers reach it.

    The socket's folder must be private.
    """

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve_worker, args=[listener.accept()], daemon=True).start()

    def serve_worker(worker: Connection) -> None:
        with worker, contextlib.suppress(OSError, EOFError):
            while True:
                method, arguments = worker.recv()
                try:
                    worker.send(getattr(store, method)(*arguments))
                except (NoRoom, StoreDown) as error:
                    worker.send(error)

    with Listener(socket_path, backlog=128) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield PARENT_SCHEME + socket_path


class ParentStoreClient:
    """A worker's Store, which forwards each call to the parent process over a pooled connection."""

    def __init__(self, location: str) -> None:
        self._path, self._idle = location.removeprefix(PARENT_SCHEME), list[Connection]()

    def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._call("get", owner, keys))

    def put(self, owner: str, group: str, entries: Mapping[str, bytes]) -> int:
        return int(self._call("put", owner, group, entries))

    def delete(self, owner: str, keys: Sequence[str]) -> bool:
        return bool(self._call("delete", owner, keys))

    def close(self) -> None:
        self._idle.clear()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            try:
                parent = self._idle.pop()
            except IndexError:
                parent = Client(self._path)
            parent.send((method, arguments))
            result = parent.recv()
        except (OSError, EOFError) as error:
            raise StoreDown(type(error).__name__) from error
        self._idle.append(parent)
        if isinstance(result, Exception):
            raise result
        return result
