"""A store in SQLite: in a file, which several workers may share, or in this process."""

import asyncio
import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from proxy.core.errors import SetupError
from proxy.memory.store import EntryTooLarge, StoreDown

T = TypeVar("T")

IN_PROCESS = ":memory:"
_APPLICATION = int.from_bytes(b"tcpx")
_VERSION = 1
_BUSY_SECONDS = 2
_SWEEP_SECONDS = 60
_ROW_BYTES = 200
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB NOT NULL);
    -- Apart, since renewing an entry would otherwise write its whole value again.
    CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS by_age ON uses (at);
    CREATE TRIGGER IF NOT EXISTS forget AFTER DELETE ON uses BEGIN DELETE FROM entries WHERE key = old.key; END;
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {_VERSION};
    COMMIT;
"""
_USED_BYTES = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)


class Sqlite:
    """Past `max_bytes`, what was used longest ago goes."""

    def __init__(self, path: str, lifetime: float, max_bytes: int) -> None:
        self._path, self._lifetime, self._max_bytes = path, lifetime, max_bytes
        self._thread = ThreadPoolExecutor(1, "store")
        self._unswept, self._swept_at = 0, 0.0
        self._database: sqlite3.Connection | None = None

    def check(self) -> None:
        """Refuse a file that is not a store of this release. A damaged one costs only what it held."""
        try:
            os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))  # it holds users' text
            self._connect().close()
        except OSError as error:
            raise SetupError(f"store: cannot open {self._path}: {error.strerror}") from error
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise SetupError(f"store: {self._path} is not an SQLite file; name another") from error

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        def read(database: sqlite3.Connection) -> list[bytes | None]:
            now, query = time.time(), "SELECT value FROM entries JOIN uses USING (key) WHERE key = ? AND at > ?"
            found = [(database.execute(query, (key, now - self._lifetime)).fetchone() or [None])[0] for key in keys]
            with contextlib.suppress(sqlite3.OperationalError), database:  # on a full disk they can still be read
                used = [(now, key) for key, value in zip(keys, found, strict=True) if value is not None]
                database.executemany("UPDATE uses SET at = ? WHERE key = ?", used)
            return found

        return await self._run(read)

    async def put(self, entries: Mapping[str, bytes]) -> None:
        size = sum(map(len, entries.values()))
        if size > self._max_bytes / 2:
            raise EntryTooLarge

        def write(database: sqlite3.Connection) -> None:
            now, self._unswept = time.time(), self._unswept + size + _ROW_BYTES * len(entries)
            with database:
                database.executemany("REPLACE INTO entries VALUES (?, ?)", entries.items())
                database.executemany("REPLACE INTO uses VALUES (?, ?)", [(key, now) for key in entries])
                if self._unswept > self._max_bytes / 100 or now > self._swept_at + _SWEEP_SECONDS:
                    self._sweep(database, now)

        await self._run(write)

    def _sweep(self, database: sqlite3.Connection, now: float) -> None:
        self._unswept, self._swept_at = 0, now
        database.execute("DELETE FROM uses WHERE at <= ?", (now - self._lifetime,))
        while database.execute(_USED_BYTES).fetchone()[0] > self._max_bytes * 0.99:
            if not database.execute(
                "DELETE FROM uses WHERE at = (SELECT min(at) FROM uses) AND at < ?", (now,)
            ).rowcount:
                break

    async def delete(self, keys: Sequence[str]) -> None:
        def remove(database: sqlite3.Connection) -> None:
            with database:
                database.executemany("DELETE FROM uses WHERE key = ?", zip(keys))

        await self._run(remove)

    async def close(self) -> None:
        if self._database:
            await self._run(sqlite3.Connection.close)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def connected() -> T:
            self._database = self._database or self._connect()
            return work(self._database)

        try:
            if self._path == IN_PROCESS:  # it waits for nothing, and a handover costs more than it does
                return connected()
            return await asyncio.get_running_loop().run_in_executor(self._thread, connected)
        except (sqlite3.Error, SetupError) as error:
            raise StoreDown(str(error).replace(self._path, "its file")) from error

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level="IMMEDIATE")
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION:
            raise SetupError(f"store: {self._path} is another program's database; name another file")
        if version > _VERSION:
            raise SetupError(f"store: {self._path} has version {version}, and this release reads version {_VERSION}")
        # A commit then survives the death of the process without waiting for the disk.
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;")
        if not tables:
            database.executescript(_SCHEMA)
        return database
