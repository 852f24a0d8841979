"""The three stores, each through its sync or its async interface, behind blocking calls."""

import asyncio
import contextlib
import inspect
import sqlite3
import tempfile
import threading

import psycopg
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from . import postgres

KINDS = ("memory", "sqlite", "postgres")


class Store(contextlib.ExitStack):
    """An empty store. `connect` gives a new saver on it, as a restart would."""

    def __init__(self, kind, is_async=False, postgres_url=None):
        super().__init__()
        self.kind, self.is_async, self._memory = kind, is_async, InMemorySaver()
        if kind == "postgres":
            self.location = self.enter_context(postgres.schema(postgres_url))
        elif kind == "sqlite":
            self.location = self.enter_context(tempfile.TemporaryDirectory()) + "/threads.db"
        if is_async:
            self._loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            self.callback(self._loop.close)
            self.callback(thread.join)
            self.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def connect(self, serde=None):
        if self.kind == "memory":
            saver = self._memory
        elif self.is_async:
            opening = {"sqlite": AsyncSqliteSaver, "postgres": AsyncPostgresSaver}[self.kind].from_conn_string(
                self.location
            )
            saver = self.run(opening.__aenter__())
            self.callback(lambda: self.run(opening.__aexit__(None, None, None)))
            self.run(saver.setup())
        else:
            opening = {"sqlite": SqliteSaver, "postgres": PostgresSaver}[self.kind].from_conn_string(self.location)
            saver = self.enter_context(opening)
            saver.setup()
        saver.serde = serde or saver.serde
        return saver

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def call(self, target, method, *args, **kwargs):
        """Call `method`, or its `a` twin on the event loop. What it iterates over comes back as a list."""
        result = getattr(target, f"a{method}" if self.is_async else method)(*args, **kwargs)
        if inspect.isasyncgen(result):
            return self.run(_collect(result))
        if inspect.iscoroutine(result):
            return self.run(result)
        return list(result) if inspect.isgenerator(result) else result

    def bytes_stored(self):
        """The serialized checkpoints, blobs and writes, without the database's own overhead or compression."""
        if self.kind == "memory":
            saver = self._memory
            spaces = [space for thread in saver.storage.values() for space in thread.values()]
            values = [value for space in spaces for saved in space.values() for value in saved[:2]]
            values += [*saver.blobs.values(), *(w[2] for writes in saver.writes.values() for w in writes.values())]
            return sum(len(value[1]) for value in values)
        if self.kind == "sqlite":
            sizes = {"checkpoints": "length(checkpoint) + length(metadata)", "writes": "length(value)"}
        else:
            sizes = {"checkpoints": "length(checkpoint::text) + length(metadata::text)"}
            sizes |= dict.fromkeys(["checkpoint_blobs", "checkpoint_writes"], "length(blob)")
        return sum(self.sql(f"SELECT coalesce(sum({size}), 0) FROM {table}")[0][0] for table, size in sizes.items())

    def holds(self, text):
        """Whether any row of a database, or anything in memory, has these bytes."""
        if self.kind == "memory":
            return text in str(vars(self._memory))
        tables = ["writes"] if self.kind == "sqlite" else ["checkpoint_blobs", "checkpoint_writes"]
        return any(text in str(row) for table in ["checkpoints", *tables] for row in self.sql(f"SELECT * FROM {table}"))

    def sql(self, statement):
        if self.kind == "sqlite":
            connection = sqlite3.connect(self.location, isolation_level=None)
        else:
            connection = psycopg.connect(self.location, autocommit=True)
        with contextlib.closing(connection):
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []


async def _collect(iterator):
    return [item async for item in iterator]
