"""Opens an operator's store. It never creates a file or a table, and finds threads without loading a checkpoint."""

import contextlib
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver

from ..adapter.serializers import keeping_unknown_types
from ..extras import require
from .terminal import UserError

KEY_VARIABLE = "LANGGRAPH_AES_KEY"
_URL = re.compile(r"([a-z]+)(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)


class Database:
    def __init__(self, connection: Any, saver: BaseCheckpointSaver[Any], placeholder: str) -> None:
        self._connection, self.saver, self._placeholder = connection, saver, placeholder

    def value(self, query: str, *parameters: str) -> Any:
        found = self._connection.execute(query.replace("?", self._placeholder), parameters or ()).fetchall()
        return found[0][0] if found else None

    def has_thread(self, thread_id: str) -> bool:
        return bool(self.value("SELECT 1 FROM checkpoints WHERE thread_id = ? LIMIT 1", thread_id))

    def threads(self) -> Iterator[str]:
        """One step through the primary key for each thread, however many checkpoints it has."""
        thread_id = self.value("SELECT min(thread_id) FROM checkpoints")
        while thread_id is not None:
            yield thread_id
            thread_id = self.value("SELECT min(thread_id) FROM checkpoints WHERE thread_id > ?", thread_id)


@contextlib.contextmanager
def opened(store: str, writable: bool) -> Iterator[Database]:
    url = _URL.fullmatch(store.strip())
    scheme = url and url[1].lower()
    if url and scheme in ("postgres", "postgresql"):
        opening, typed_table = _postgres(f"postgresql://{url[2]}", writable), "checkpoint_blobs"
    elif scheme in (None, "sqlite"):
        path = Path(url[2].removeprefix("/") if url else store).expanduser()
        opening, typed_table = _sqlite(path, writable), "checkpoints"
    else:
        raise UserError(
            f"{scheme}:// is not a kind of store that this command opens; give a SQLite path or a postgresql:// URL"
        )
    with opening as database:
        # The application's own classes are not here, and a store is no place to import code from.
        serde = JsonPlusSerializer(allowed_msgpack_modules=None)
        serde = keeping_unknown_types(serde) if writable else serde
        database.saver.serde = serde
        # A key that happens to be set must not encrypt what an application without one will read.
        if os.environ.get(KEY_VARIABLE) and database.value(
            f"SELECT 1 FROM {typed_table} WHERE type = 'msgpack+aes' LIMIT 1"
        ):
            require("Crypto", "encryption", "an encrypted store")
            database.saver.serde = EncryptedSerializer.from_pycryptodome_aes(serde)
        yield database


@contextlib.contextmanager
def _sqlite(path: Path, writable: bool) -> Iterator[Database]:
    if not path.is_file():
        raise UserError(f"{path} is a folder, not a SQLite file" if path.is_dir() else f"there is no file at {path}")
    connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True, timeout=30, check_same_thread=False)
    with contextlib.closing(connection):
        database = Database(connection, saver := SqliteSaver(connection), "?")
        try:
            tables = database.value("SELECT count(*) FROM sqlite_master WHERE name IN ('checkpoints', 'writes')")
        except sqlite3.DatabaseError as error:
            raise UserError(f"{path} cannot be read as SQLite: {error}") from error
        if tables != 2:
            raise UserError(f"{path} has no checkpoint tables")
        if not writable:
            # `setup` would change the journal mode, or add a column that an older store lacks.
            saver.is_setup = bool(database.value("SELECT 1 FROM pragma_table_info('writes') WHERE name = 'task_path'"))
            connection.execute("PRAGMA query_only = ON")
        yield database


@contextlib.contextmanager
def _postgres(url: str, writable: bool) -> Iterator[Database]:
    savers = require("langgraph.checkpoint.postgres", "postgres", "a postgresql:// store")
    import psycopg

    try:
        options: dict[str, Any] = {"connect_timeout": 10, **psycopg.conninfo.conninfo_to_dict(url)}
        connection = psycopg.connect(**options, autocommit=True, prepare_threshold=None)
    except psycopg.Error as error:
        raise UserError(f"cannot connect to Postgres: {str(error).splitlines()[0]}") from error
    with contextlib.closing(connection):
        database = Database(connection, savers.PostgresSaver(connection), "%s")
        if not database.value(
            "SELECT to_regclass('checkpoints') IS NOT NULL AND to_regclass('checkpoint_blobs') IS NOT NULL"
        ):
            raise UserError(f"database {connection.info.dbname} has no checkpoint tables")
        yield database
