"""Quick ways to and from the bytes of LangGraph's serializer, for LangChain's own messages that hold plain data.

The serializer takes each message through pydantic at every step, and validates it again at every load. Here a message
is packed from its fields as they are now, so no edit can be missed, and bytes are built into a message unchecked only
if the serializer has already made exactly that message of them.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .internals import with_ext_hook
from .store import plain_serializer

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
_MOST_PROVEN = 200_000
_proven: dict[int, type[BaseMessage]] = {}


def encoded(saver: BaseCheckpointSaver[Any], name: str, checkpoint: Checkpoint, new: ChannelVersions) -> Checkpoint:
    """`checkpoint`, or a copy of it that `saver` stores faster."""
    items, (serde, stores) = checkpoint["channel_values"].get(name), _serializer(saver)
    if type(items) is not list or not serde or not (stores == "all" or name in new):
        return checkpoint
    packed = [ormsgpack.Ext(_PYDANTIC, data) if (data := _packed(item)) else item for item in items]
    return {**checkpoint, "channel_values": {**checkpoint["channel_values"], name: packed}}


def reader(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    """`saver`, or a copy of it, as `with_allowlist` makes one, that loads messages faster."""
    serde = _serializer(saver)[0]
    if not serde:
        return saver
    clone, quick = copy.copy(saver), with_ext_hook(serde, _decoded)
    clone.serde = (
        EncryptedSerializer(saver.serde.cipher, quick) if isinstance(saver.serde, EncryptedSerializer) else quick
    )
    return clone


def _packed(item: Any) -> bytes | None:
    if type(item) not in _KINDS or item.__pydantic_extra__:
        return None
    try:
        return ormsgpack.packb((*_KINDS[type(item)], item.__dict__, "model_validate_json"), option=_ONLY_PLAIN_DATA)
    except ormsgpack.MsgpackEncodeError:
        return None


def _decoded(code: int, data: bytes, slowly: Callable[[int, bytes], Any]) -> Any:
    if code == _PYDANTIC and (kind := _proven.get(hash(data))):
        message, fields = object.__new__(kind), ormsgpack.unpackb(data)[2]
        state = {"__dict__": fields, "__pydantic_fields_set__": set(fields), "__pydantic_extra__": {}}
        message.__setstate__(state | {"__pydantic_private__": None})
        return message
    value = slowly(code, data)
    if _packed(value) == data:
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
    ours = ormsgpack.packb([ormsgpack.Ext(_PYDANTIC, _packed(sample) or b"") for sample in samples])
    return JsonPlusSerializer().dumps_typed(samples) == ("msgpack", ours)


def _serializer(saver: BaseCheckpointSaver[Any]) -> tuple[JsonPlusSerializer | None, str | None]:
    serde, stores = plain_serializer(saver), _SAVERS.get(f"{type(saver).__module__}.{type(saver).__name__}")
    if stores and "put" not in vars(saver) and type(serde) is JsonPlusSerializer and not serde.pickle_fallback:
        return (serde, stores) if _packs_as_langgraph_does() else (None, None)
    return None, None


def verbatim(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    """A copy of `saver` that leaves objects as their bytes, for reading what will be stored again unchanged."""
    serde = plain_serializer(saver)
    if type(serde) is not JsonPlusSerializer:
        return saver

    def keep(code: int, data: bytes, slowly: Callable[[int, bytes], Any]) -> Any:
        return slowly(code, data) if code >= _DELTA_SNAPSHOT else ormsgpack.Ext(code, data)

    clone, raw = copy.copy(saver), with_ext_hook(serde, keep)
    clone.serde = EncryptedSerializer(saver.serde.cipher, raw) if isinstance(saver.serde, EncryptedSerializer) else raw
    return clone
