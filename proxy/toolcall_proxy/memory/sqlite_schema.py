"""The tables of an SQLite store: checking them, making them, and upgrading those of version 1."""

import sqlite3
from collections.abc import Mapping

from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.memory.store import ENTRY_OVERHEAD, response_group, response_keys, turn_group, unpack

_APPLICATION = int.from_bytes(b"tcpx")
_VERSION = 2
_SCHEMA = (
    # `written` counts all that the owner has ever stored, and `written_then` is its value at a group's last renewal.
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


def prepare(database: sqlite3.Connection, path: str) -> None:
    """Bring the database to this version. One that is not ours, or is damaged, is left as it is."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != _APPLICATION:
        raise SetupError(f"store: {path} is another program's database; name another file")
    if version > _VERSION:
        raise SetupError(f"store: {path} has version {version}, and this release reads up to version {_VERSION}")
    if database.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
        raise SetupError(f"store: {path} is damaged; move it away to begin an empty store, or name another")
    # A commit then survives the death of the process without waiting for the disk, and deleted text is overwritten.
    database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;")
    with database:
        database.execute("BEGIN IMMEDIATE")
        (version,) = database.execute("PRAGMA user_version").fetchone()  # Another process may have been quicker.
        if version == 0:
            _create(database)
        elif version == 1:
            _upgrade(database)


def insert(
    database: sqlite3.Connection, owner: str, group: str, entries: Mapping[str, bytes], size: int, used: float
) -> int:
    """Add the entries to the group, and give its id."""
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
    """Version 1 had the same keys and values, but no groups."""
    database.execute("DROP TRIGGER forget")
    database.execute("ALTER TABLE entries RENAME TO old_entries")
    _create(database)
    groups: dict[str, str] = {}
    # In descending order, an owner's `response:` and `link:` come before the `item:` keys that they name.
    uses = database.execute("SELECT key, at FROM uses JOIN old_entries USING (key) ORDER BY key DESC").fetchall()
    for whole_key, used in uses:
        (value,) = database.execute("SELECT value FROM old_entries WHERE key = ?", (whole_key,)).fetchone()
        database.execute("DELETE FROM old_entries WHERE key = ?", (whole_key,))  # so that its pages are used again
        owner, key = whole_key.split(":", 1)
        kind, id, *_ = key.split(":")
        if kind == "turn":
            groups[key] = turn_group([id])
        elif kind in ("response", "link") and (stored := unpack(value, dict)):
            groups |= dict.fromkeys(response_keys(id, stored["output"]), response_group(id, stored["output"]))
        insert(database, owner, groups.get(key, key), {key: value}, len(value) + ENTRY_OVERHEAD, used)
    database.execute("DROP TABLE old_entries")
    database.execute("DROP TABLE uses")
