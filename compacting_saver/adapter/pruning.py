"""`prune` for LangGraph's SQLite and in-memory savers, which have none. All that we know of their insides is here.

Each namespace keeps its latest checkpoint, which is never changed, and whatever a run saves after it. A delta channel
is rebuilt from that checkpoint's ancestors, so those stay too, emptied of all other channels. Their links stay as they
are, since a run may be following them.
"""

import asyncio
import contextlib
import json
import sqlite3
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from .names import DELTA_COUNTERS, is_a
from .serializers import verbatim

_READERS = {InMemorySaver: "get_tuple", SqliteSaver: "get_tuple", AsyncSqliteSaver: "aget_tuple"}
_AFTER_EVERY_ID = "~"
_FEW_PAGES = 256
_DICTS_LOCK = threading.Lock()


def can_prune(saver: BaseCheckpointSaver[Any]) -> bool:
    """Whether this is one of the three savers, or a subclass that reads as they do, and so has the same storage."""
    return any(getattr(type(saver), read, None) is getattr(kind, read) for kind, read in _READERS.items())


def prune(saver: BaseCheckpointSaver[Any], thread_id: str) -> None:
    """Drop a thread's old checkpoints, as `strategy="keep_latest"` does on Postgres."""
    if not can_prune(saver):
        raise NotImplementedError(f"{type(saver).__name__} cannot prune, and we do not know how it stores checkpoints")
    if isinstance(saver, InMemorySaver):
        with _DICTS_LOCK:
            _prune_dicts(verbatim(saver), thread_id)
    elif isinstance(saver, SqliteSaver):
        with saver.cursor():  # which takes the saver's lock
            _prune_file(saver.conn, verbatim(saver).serde, thread_id)
    elif isinstance(saver, AsyncSqliteSaver):
        if asyncio._get_running_loop() is saver.loop:
            raise RuntimeError("prune would block the event loop that AsyncSqliteSaver needs; await aprune")
        asyncio.run_coroutine_threadsafe(_prune_async_file(saver, thread_id), saver.loop).result()


async def _prune_async_file(saver: AsyncSqliteSaver, thread_id: str) -> None:
    connection: Any = saver.conn
    await saver.setup()
    async with saver.lock:  # `_execute` runs a function on the thread that owns the connection
        await connection._execute(_prune_file, connection._conn, verbatim(saver).serde, thread_id)


class _Row(NamedTuple):
    parent: str | None
    metadata: dict[str, Any]


class _Plan:
    """What stays of a thread, given its rows by namespace and id, and a function that loads one row's checkpoint."""

    def __init__(self, thread: dict[str, dict[str, _Row]], load: Callable[[str, str], Any]) -> None:
        self.latest: dict[str, str] = {}
        """For each namespace, the id from which on everything stays."""
        self.channels: dict[tuple[str, str], set[str]] = {}
        """The older checkpoints that stay, each with the channels that it is kept for."""
        self.emptied: dict[tuple[str, str], Any] = {}
        """Those of them that still hold other channels, as they are to be stored."""
        root = max(thread.get("", ()), default="")
        for namespace, rows in thread.items():
            # One call of a subgraph has a task's id after a colon. It is over once the root graph has moved on.
            is_over = ":" in namespace and rows[max(rows)].metadata.get("parents", {}).get("", root) < root
            self.latest[namespace] = _AFTER_EVERY_ID if is_over else max(rows)
            if len(rows) > 1 and not is_over:
                self._keep_ancestors(namespace, rows, partial(load, namespace))

    def drops(self, namespace: str, checkpoint_id: str, channel: str | None = None) -> bool:
        """Whether a checkpoint goes, or its writes to `channel`. A write may be saved before its checkpoint is."""
        kept = self.channels.get((namespace, checkpoint_id))
        return checkpoint_id < self.latest.get(namespace, "") and not (kept and channel in (None, *kept))

    def _keep_ancestors(self, namespace: str, rows: dict[str, _Row], load: Callable[[str], Any]) -> None:
        chain, unvisited = [max(rows)], dict(rows)
        while (parent := unvisited.pop(chain[-1]).parent) in unvisited:
            chain.append(parent)
        delta = {name for row in rows.values() for name in row.metadata.get(DELTA_COUNTERS) or ()}
        for checkpoint_id in chain:  # a snapshot has no counter, and only a run is sure to start one after it
            delta |= {name for name, v in load(checkpoint_id)["channel_values"].items() if is_a(v, "_DeltaSnapshot")}
            if rows[checkpoint_id].metadata.get("source") == "loop":
                break
        checkpoint = load(chain[0])
        for checkpoint_id in chain[1:]:
            delta = (delta & checkpoint["channel_versions"].keys()) - checkpoint["channel_values"].keys()
            if not delta:
                return
            checkpoint = load(checkpoint_id)
            self.channels[namespace, checkpoint_id] = delta
            if checkpoint["channel_versions"].keys() - delta:
                parts = ("channel_values", "channel_versions")
                left = {part: {name: v for name, v in checkpoint[part].items() if name in delta} for part in parts}
                self.emptied[namespace, checkpoint_id] = checkpoint | left | {"versions_seen": {}}


def _prune_file(connection: sqlite3.Connection, serde: Any, thread_id: str) -> None:
    with connection:
        if not connection.in_transaction:
            connection.execute("BEGIN IMMEDIATE")
        _prune_tables(connection, serde, thread_id)
    # SQLite reuses free pages, but only `VACUUM` gives them back. Its log grows to 4 MB unless it is emptied.
    with contextlib.suppress(sqlite3.OperationalError):  # another connection is busy, so the next prune does it
        free, pages = (connection.execute(f"PRAGMA {count}_count").fetchone()[0] for count in ("freelist", "page"))
        if is_mostly_free := free > max(_FEW_PAGES, pages // 2):
            connection.execute("VACUUM")
        connection.execute(f"PRAGMA wal_checkpoint({'TRUNCATE' if is_mostly_free else 'PASSIVE'})").fetchall()


def _prune_tables(connection: sqlite3.Connection, serde: Any, thread_id: str) -> None:
    one = "thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"

    def select(columns: str, table: str) -> sqlite3.Cursor:
        query = f"SELECT checkpoint_ns, checkpoint_id, {columns} FROM {table} WHERE thread_id = ?"
        return connection.execute(query, [thread_id])

    def load(*key: str) -> Any:
        found = connection.execute(f"SELECT type, checkpoint FROM checkpoints WHERE {one}", [thread_id, *key])
        return serde.loads_typed(tuple(found.fetchone()))

    thread: dict[str, dict[str, _Row]] = {}
    for namespace, checkpoint_id, parent, metadata in select("parent_checkpoint_id, metadata", "checkpoints"):
        thread.setdefault(namespace, {})[checkpoint_id] = _Row(parent, json.loads(metadata or "{}"))
    plan = _Plan(thread, load)
    for table, channel in (("checkpoints", "NULL"), ("writes", "channel")):
        dropped = [[rowid] for *key, rowid in select(f"{channel}, rowid", table) if plan.drops(*key)]
        connection.executemany(f"DELETE FROM {table} WHERE rowid = ?", dropped)
    emptied = [(*serde.dumps_typed(checkpoint), thread_id, *key) for key, checkpoint in plan.emptied.items()]
    connection.executemany(f"UPDATE checkpoints SET type = ?, checkpoint = ? WHERE {one}", emptied)


def _prune_dicts(saver: Any, thread_id: str) -> None:
    """Runs take no lock, so each dict is copied before it is read."""

    def load(namespace: str, checkpoint_id: str) -> Any:
        where = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
        return saver.get_tuple({"configurable": where}).checkpoint

    stored = saver.storage.get(thread_id, {})
    thread = {
        namespace: {key: _Row(row[2], saver.serde.loads_typed(row[1])) for key, row in rows.copy().items()}
        for namespace, rows in stored.copy().items()
        if rows
    }
    plan = _Plan(thread, load)
    blobs: dict[str, list[Any]] = {}
    for key in (key for key in saver.blobs.copy() if key[0] == thread_id):
        blobs.setdefault(key[1], []).append(key)
    for namespace in (name for name, rows in thread.items() if [*rows] != [plan.latest[name]]):
        checkpoints = {key: load(namespace, key) for key in thread[namespace]}
        unused = {value for each in checkpoints.values() for value in _values_of(saver, thread_id, namespace, each)}
        # A checkpoint that was stored twice no longer names its first blobs. Newer ones may be a run's.
        versions = checkpoints[max(checkpoints)]["channel_versions"]
        unused.update((key, None) for key in blobs.get(namespace, ()) if key[3] < versions.get(key[2], key[3]))
        rows = stored[namespace]
        for key, checkpoint in checkpoints.items():
            if emptied := plan.emptied.get((namespace, key)):  # its values are stored apart
                rows[key] = (saver.serde.dumps_typed(emptied | {"channel_values": {}}), *rows[key][1:])
            if plan.drops(namespace, key):
                del rows[key]
            else:
                unused -= set(_values_of(saver, thread_id, namespace, emptied or checkpoint))
        for key, number in unused:
            if number is None:
                saver.blobs.pop(key, None)
            else:
                del saver.transcript_entries[key][number]
        if not rows:
            del stored[namespace]
    for key in [key for key in saver.writes.copy() if key[0] == thread_id]:
        writes = saver.writes[key]
        for task in [task for task, write in writes.copy().items() if plan.drops(key[1], key[2], write[1])]:
            del writes[task]
        if plan.drops(key[1], key[2]):
            del saver.writes[key]


def _values_of(saver: Any, thread_id: str, namespace: str, checkpoint: Any) -> Iterator[tuple[Any, int | None]]:
    """The key of each blob that a checkpoint reads, and the key and number of each entry of its transcripts."""
    for name, version in checkpoint["channel_versions"].items():
        yield (thread_id, namespace, name, version), None
        if is_a(pointer := checkpoint["channel_values"].get(name), "_TranscriptRef"):
            transcript, last = pointer.transcript_id, pointer.head
            while transcript:
                key = (thread_id, namespace, transcript)
                transcript, forked_at = saver.transcripts[key] or (None, 0)
                yield from ((key, number) for number in range(forked_at + 1, last + 1))
                last = min(last, forked_at)
