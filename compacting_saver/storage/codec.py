"""Serializes each message once. The inner saver would encode the whole list at every step, and decode it every run.

The saver is handed the list as ready-made msgpack, so it stores the very bytes that it would have made itself. When
those bytes come back, the message is rebuilt without being validated again.
"""

import copy
import operator
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import ormsgpack
from cachetools import LRUCache
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .internals import with_ext_hook
from .store import plain_serializer

CACHE_BYTES = 64 * 2**20

_SAVERS = {
    "langgraph.checkpoint.memory.InMemorySaver": "changed",
    "langgraph.checkpoint.postgres.PostgresSaver": "changed",
    "langgraph.checkpoint.postgres.aio.AsyncPostgresSaver": "changed",
    "langgraph.checkpoint.sqlite.SqliteSaver": "all",
    "langgraph.checkpoint.sqlite.aio.AsyncSqliteSaver": "all",
}
"""Which channels each stores at a step. These only serialize a list; any other, or a subclass, gets the messages."""
_MESSAGES = frozenset({AIMessage, HumanMessage, SystemMessage, ToolMessage})
_SHORTEST_LIST = 12
_ENTRY_BYTES = 1200
_extras = operator.attrgetter("__pydantic_extra__")


@dataclass(slots=True)
class _Entry:
    kind: type[BaseMessage]
    fields: dict[str, Any]
    """What the bytes say. A message that still equals this has not been edited, in place or otherwise."""
    containers: bytes
    """The fields that no two messages may share."""
    data: bytes
    packed: ormsgpack.Ext
    is_proven: bool = False
    """The serializer itself has decoded `data` to exactly `fields`."""

    def describes(self, item: Any) -> bool:
        return type(item) is self.kind and _equal(self.fields, vars(item)) and not _extras(item)

    def message(self) -> BaseMessage:
        message, fields = object.__new__(self.kind), self.fields | ormsgpack.unpackb(self.containers)
        state: dict[str, Any] = {
            "__pydantic_fields_set__": set(fields),
            "__pydantic_extra__": {},
            "__pydantic_private__": None,
        }
        message.__setstate__({"__dict__": fields, **state})
        return message


class _List(NamedTuple):
    """A graph's list as it was last stored, in columns, so that one comparison checks it all."""

    kinds: list[type]
    fields: list[dict[str, Any]]
    packed: list[Any]
    by_id: dict[str | None, _Entry]
    by_data: dict[bytes, _Entry]
    size: int


_EMPTY = _List([], [], [], {}, {}, 0)


class Codec:
    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._lists: LRUCache[tuple[str, str], _List] = LRUCache(CACHE_BYTES, operator.attrgetter("size"))
        self._lock = threading.Lock()

    def encoded(
        self, saver: BaseCheckpointSaver[Any], key: tuple[str, str], checkpoint: Checkpoint, new: ChannelVersions
    ) -> Checkpoint:
        """`checkpoint`, or a copy of it that `saver` stores faster. `key` is the thread and the graph."""
        items = checkpoint["channel_values"].get(self._channel)
        if type(items) is not list or len(items) < _SHORTEST_LIST or type(items[0]) not in _MESSAGES:
            return checkpoint
        serde, stores = _serializer(saver)
        if not serde or not (stores == "all" or self._channel in new):
            return checkpoint
        known = _updated(self._known(key), items, serde)
        if known.size <= CACHE_BYTES:
            with self._lock:
                self._lists[key] = known
        encoded = checkpoint.copy()
        packed = [ready or item for ready, item in zip(known.packed, items, strict=True)]
        encoded["channel_values"] = {**checkpoint["channel_values"], self._channel: packed}
        return encoded

    def reader(self, saver: BaseCheckpointSaver[Any], key: tuple[str, str]) -> BaseCheckpointSaver[Any]:
        """`saver`, or a copy of it, as `with_allowlist` makes one, that knows the messages which it was last given."""
        known = self._known(key).by_data
        if not (known and (serde := _serializer(saver)[0])):
            return saver

        def decode(code: int, data: bytes, slowly: Callable[[int, bytes], Any]) -> Any:
            entry = known.get(data)
            if entry and entry.is_proven:
                return entry.message()
            value = slowly(code, data)
            if entry:
                entry.is_proven = entry.describes(value)
            return value

        reader, quick = copy.copy(saver), with_ext_hook(serde, decode)
        reader.serde = (
            EncryptedSerializer(saver.serde.cipher, quick) if isinstance(saver.serde, EncryptedSerializer) else quick
        )
        return reader

    def forget(self, thread_id: str) -> None:
        with self._lock:
            for key in [key for key in self._lists if key[0] == thread_id]:
                del self._lists[key]

    def _known(self, key: tuple[str, str]) -> _List:
        with self._lock:
            return self._lists.get(key, _EMPTY)


def _serializer(saver: BaseCheckpointSaver[Any]) -> tuple[JsonPlusSerializer | None, str | None]:
    serde, stores = plain_serializer(saver), _SAVERS.get(f"{type(saver).__module__}.{type(saver).__name__}")
    if stores and "put" not in vars(saver) and type(serde) is JsonPlusSerializer and not serde.pickle_fallback:
        return serde, stores
    return None, None


def _equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except ValueError:  # an array has no single truth
        return False


def _updated(known: _List, items: list[Any], serde: JsonPlusSerializer) -> _List:
    """Usually the list only grew. Otherwise each message is looked up, and those that have left are dropped."""
    old = items[: len(known.packed)]
    grew = [*map(type, old)] == known.kinds and _equal([*map(vars, old)], known.fields) and not any(map(_extras, old))
    base, fresh = (known, items[len(old) :]) if grew else (_EMPTY, items)
    if not fresh:
        return base
    entries = [_entry(item, known, serde) for item in fresh]
    made = [entry for entry in entries if entry]
    return _List(
        base.kinds + [entry.kind if entry else _Entry for entry in entries],
        base.fields + [entry.fields if entry else {} for entry in entries],
        base.packed + [entry and entry.packed for entry in entries],
        base.by_id | {entry.fields["id"]: entry for entry in made},
        base.by_data | {entry.data: entry for entry in made},
        base.size + sum(2 * len(entry.data) for entry in made) + _ENTRY_BYTES * len(entries),
    )


def _entry(item: Any, known: _List, serde: JsonPlusSerializer) -> _Entry | None:
    """None for anything but one of LangChain's own messages that holds plain data. The saver deals with the rest."""
    if type(item) not in _MESSAGES or _extras(item):
        return None
    if (entry := known.by_id.get(item.id)) and entry.describes(item):
        return entry
    try:
        code, data = ormsgpack.unpackb(serde.dumps_typed(item)[1], ext_hook=lambda *ext: ext)
        stored = ormsgpack.unpackb(data)[2]
    except (TypeError, ValueError):
        return None
    # Sharing the message's own keys and strings makes comparing with it a matter of addresses.
    fields = {
        name: value if type(value) is str and value == stored[name] else stored[name]
        for name, value in vars(item).items()
    }
    containers = ormsgpack.packb({name: value for name, value in fields.items() if isinstance(value, dict | list)})
    return _Entry(type(item), fields, containers, data, ormsgpack.Ext(code, data))
