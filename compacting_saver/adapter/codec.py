"""Quick ways to and from the bytes of LangGraph's serializer, for LangChain's own messages that hold plain data.

The serializer takes each message through pydantic at every step, and validates it again at every load. Here a message
is packed from its fields as they are now, so no edit can be missed, and bytes are built into a message unchecked only
if the serializer has already made exactly that message of them.
"""

import copy
import functools
import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import ormsgpack
from cachetools import LRUCache
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .names import find

_SAVERS = {
    "langgraph.checkpoint.memory.InMemorySaver": "changed",
    "langgraph.checkpoint.postgres.PostgresSaver": "changed",
    "langgraph.checkpoint.postgres.aio.AsyncPostgresSaver": "changed",
    "langgraph.checkpoint.sqlite.SqliteSaver": "all",
    "langgraph.checkpoint.sqlite.aio.AsyncSqliteSaver": "all",
}
"""Which channels each stores at a step. These only serialize a list; any other, or a subclass, gets the messages."""
_KINDS = {kind: (kind.__module__, kind.__name__) for kind in (AIMessage, HumanMessage, SystemMessage, ToolMessage)}
_PYDANTIC, _DELTA_SNAPSHOT = 5, 7
_ONLY_PLAIN_DATA = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_set = object.__setattr__
_CACHE_BYTES = 32 * 2**20
_MOST_PROVEN = 200_000
_proven: dict[int, type[BaseMessage]] = {}


class _Packed(NamedTuple):
    kinds: list[type]
    fields: bytes
    ready: list[Any]


class Encoder:
    """Each save of a thread has much the same list as the last, so the lists that were saved last are kept, packed."""

    def __init__(self) -> None:
        self._last: LRUCache[tuple[str, str], _Packed] = LRUCache(_CACHE_BYTES, lambda each: _size(each.fields))
        self._lock = threading.Lock()

    def encoded(self, items: list[Any], key: tuple[str, str]) -> list[Any]:
        """`key` is the thread's id and the namespace."""
        # To pack all their fields in one call shows any edit, at a third of the cost of packing each message.
        kinds = [*map(type, items)]
        fields = _fields_of_all(items) if _KINDS.keys() >= set(kinds) else b""
        with self._lock:
            last = self._last.get(key)
        ready = last.ready if last and kinds[: len(last.kinds)] == last.kinds and fields.startswith(last.fields) else []
        ready = ready + [ormsgpack.Ext(_PYDANTIC, data) if (data := packed(m)) else m for m in items[len(ready) :]]
        if fields and _size(fields) <= _CACHE_BYTES:
            with self._lock:
                self._last[key] = _Packed(kinds, fields, ready)
        return ready

    def forget(self, thread_id: str) -> None:
        with self._lock:
            for key in [key for key in self._last if key[0] == thread_id]:
                del self._last[key]


def _size(fields: bytes) -> int:
    return 1000 + 3 * len(fields)


def takes_packed(saver: BaseCheckpointSaver[Any], has_changed: bool) -> bool:
    """Whether `saver` is about to serialize a channel's list, and would make the same bytes of a packed one."""
    serde, stores = _serializer(saver)
    return bool(serde) and (has_changed or stores == "all")


def _fields_of_all(items: list[Any]) -> bytes:
    """One after another, without msgpack's count in front. Empty unless all hold plain data."""
    if any(map(operator.attrgetter("__pydantic_extra__"), items)):
        return b""
    try:
        data = ormsgpack.packb([*map(vars, items)], option=_ONLY_PLAIN_DATA)
    except ormsgpack.MsgpackEncodeError:
        return b""
    return data[1 if len(items) < 2**4 else 3 if len(items) < 2**16 else 5 :]


def reader(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    """`saver`, or a copy of it, as `with_allowlist` makes one, that loads messages faster."""
    serde = _serializer(saver)[0]
    return _decoding_with(saver, serde, _decoded) if serde else saver


def verbatim(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    """A copy of `saver` that leaves objects as their bytes, for reading what will be stored again unchanged."""
    serde = plain_serializer(saver)
    return _decoding_with(saver, serde, _undecoded) if _is_langgraphs_own(serde) else saver


def strict_serializer() -> JsonPlusSerializer:
    """One that imports no class that a store names."""
    if "allowed_msgpack_modules" not in inspect.signature(JsonPlusSerializer).parameters:
        raise ImportError("the command line needs a newer langgraph-checkpoint; upgrade it where you run the command")
    return JsonPlusSerializer(allowed_msgpack_modules=None)


def keeping_unknown_types(serde: JsonPlusSerializer) -> JsonPlusSerializer:
    """For a process without the application's classes. Their bytes are written back as they were, not as dicts."""
    return _with_hook(serde, _decoded_if_known) if _is_langgraphs_own(serde) else serde


def plain_serializer(saver: BaseCheckpointSaver[Any]) -> SerializerProtocol:
    """The saver's serializer without its cipher. The saver itself encrypts whatever it is given to store."""
    serde = saver.serde
    return serde.serde if type(serde) is EncryptedSerializer else serde


def _decoding_with(saver: BaseCheckpointSaver[Any], serde: Any, hook: Callable[..., Any]) -> BaseCheckpointSaver[Any]:
    clone, hooked = copy.copy(saver), _with_hook(serde, hook)
    is_encrypted = isinstance(saver.serde, EncryptedSerializer)
    clone.serde = EncryptedSerializer(cast(Any, saver.serde).cipher, hooked) if is_encrypted else hooked
    return clone


def _with_hook(serde: JsonPlusSerializer, hook: Callable[..., Any]) -> JsonPlusSerializer:
    hooked = copy.copy(serde)
    hooked._unpack_ext_hook = functools.partial(hook, serde._unpack_ext_hook)
    return hooked


def _is_langgraphs_own(serde: SerializerProtocol) -> bool:
    hook = getattr(serde, "_unpack_ext_hook", None)
    return type(serde) is JsonPlusSerializer and getattr(hook, "__name__", "") in ("ext_hook", "_msgpack_ext_hook")


def _undecoded(slowly: Callable[[int, bytes], Any], code: int, data: bytes) -> Any:
    """Savers treat snapshots and pointers to transcripts in their own ways, and so have to see them."""
    if code == _DELTA_SNAPSHOT and (snapshot := find("_DeltaSnapshot")):
        return snapshot(ormsgpack.unpackb(data, ext_hook=ormsgpack.Ext, option=ormsgpack.OPT_NON_STR_KEYS))
    return slowly(code, data) if code > _DELTA_SNAPSHOT else ormsgpack.Ext(code, data)


def _decoded_if_known(slowly: Callable[[int, bytes], Any], code: int, data: bytes) -> Any:
    value = slowly(code, data)
    is_blocked = value is None or type(value) in (dict, list, str, int, float)
    return ormsgpack.Ext(code, data) if is_blocked else value


def packed(item: Any) -> bytes | None:
    if type(item) not in _KINDS or item.__pydantic_extra__:
        return None
    try:
        return ormsgpack.packb((*_KINDS[type(item)], item.__dict__, "model_validate_json"), option=_ONLY_PLAIN_DATA)
    except ormsgpack.MsgpackEncodeError:
        return None


def _decoded(slowly: Callable[[int, bytes], Any], code: int, data: bytes) -> Any:
    if code == _PYDANTIC and (kind := _proven.get(hash(data))):
        message, fields = object.__new__(kind), ormsgpack.unpackb(data)[2]
        _set(message, "__dict__", fields)  # as unpickling does
        _set(message, "__pydantic_fields_set__", {*fields})
        _set(message, "__pydantic_extra__", {})
        _set(message, "__pydantic_private__", None)
        return message
    value = slowly(code, data)
    if packed(value) == data:
        if len(_proven) > _MOST_PROVEN:
            _proven.clear()
        _proven[hash(data)] = type(value)
    return value


@functools.cache
def _packs_as_langgraph_does() -> bool:
    samples = [
        SystemMessage("a"),
        HumanMessage([{"type": "text", "text": "b"}], id="1"),
        AIMessage("", tool_calls=[{"name": "c", "args": {"d": [1.5, None]}, "id": "2"}]),
        ToolMessage("e", tool_call_id="2", artifact={"f": True}),
    ]
    ours = ormsgpack.packb([ormsgpack.Ext(_PYDANTIC, packed(sample) or b"") for sample in samples])
    return JsonPlusSerializer().dumps_typed(samples) == ("msgpack", ours)


def _serializer(saver: BaseCheckpointSaver[Any]) -> tuple[JsonPlusSerializer | None, str | None]:
    serde: Any = plain_serializer(saver)
    stores = _SAVERS.get(f"{type(saver).__module__}.{type(saver).__name__}")
    is_plain = stores and "put" not in vars(saver) and _is_langgraphs_own(serde)
    if is_plain and not getattr(serde, "pickle_fallback", True) and _packs_as_langgraph_does():
        return serde, stores
    return None, None
