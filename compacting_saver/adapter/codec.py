"""Quick ways to and from the bytes of LangGraph's serializer, for LangChain's own messages that hold plain data.

The serializer takes each message through pydantic at every step, and validates it again at every load. Here a message
is packed from its fields as they are now, so no edit can be missed, and bytes are built into a message unchecked only
if the serializer has already made exactly that message of them.
"""

import functools
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .names import find
from .serializers import (
    DELTA_SNAPSHOT,
    PYDANTIC,
    Hook,
    changed_copy,
    is_langgraphs_own,
    plain_serializer,
    snapshot_in,
    with_hook,
)

_SAVERS = {
    ("langgraph.checkpoint.memory", "InMemorySaver"): "changed",
    ("langgraph.checkpoint.postgres", "PostgresSaver"): "changed",
    ("langgraph.checkpoint.postgres.aio", "AsyncPostgresSaver"): "changed",
    ("langgraph.checkpoint.sqlite", "SqliteSaver"): "all",
    ("langgraph.checkpoint.sqlite.aio", "AsyncSqliteSaver"): "all",
}
"""Which channels each stores at a step. These only serialize a list; any other, or a subclass, gets the messages."""
_KINDS = {kind: (kind.__module__, kind.__name__) for kind in (AIMessage, HumanMessage, SystemMessage, ToolMessage)}
_ONLY_PLAIN_DATA = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_set = object.__setattr__
_MOST_PROVEN = 200_000
_proven: dict[int, type[BaseMessage]] = {}


def _stores(saver: BaseCheckpointSaver[Any]) -> str | None:
    """As in `_SAVERS`, if `saver` and its serializer are known to make the same bytes of a packed list."""
    stores, serde = _SAVERS.get((type(saver).__module__, type(saver).__name__)), plain_serializer(saver)
    is_plain = stores and "put" not in vars(saver) and is_langgraphs_own(serde)
    return stores if is_plain and not getattr(serde, "pickle_fallback", True) and _packs_as_langgraph_does() else None


@functools.cache
def _packs_as_langgraph_does() -> bool:
    samples = [
        SystemMessage("a"),
        HumanMessage([{"type": "text", "text": "b"}], id="1"),
        AIMessage("", tool_calls=[{"name": "c", "args": {"d": [1.5, None]}, "id": "2"}]),
        ToolMessage("e", tool_call_id="2", artifact={"f": True}),
    ]
    dumps = JsonPlusSerializer().dumps_typed
    return dumps(samples) == dumps(packed_list(samples))


# Saving.


def is_worth_packing(value: Any, saver: BaseCheckpointSaver[Any], has_changed: bool) -> bool:
    """Whether a channel's value is a list of message objects that `saver` is about to serialize."""
    stores = _stores(saver) if type(value) is list and value and type(value[0]) in _KINDS else None
    return stores == "all" or (stores == "changed" and has_changed)


def packed(item: Any) -> bytes | None:
    if type(item) not in _KINDS or item.__pydantic_extra__:
        return None
    try:
        return ormsgpack.packb((*_KINDS[type(item)], item.__dict__, "model_validate_json"), option=_ONLY_PLAIN_DATA)
    except ormsgpack.MsgpackEncodeError:
        return None


def packed_list(items: list[Any]) -> list[Any]:
    """What cannot be packed is left to the serializer."""
    return [ormsgpack.Ext(PYDANTIC, data) if (data := packed(item)) else item for item in items]


# Loading.


def reader(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    """`saver`, or a copy of it, as `with_allowlist` makes one, that loads messages faster."""
    is_ready = getattr(saver, "is_setup", True)  # or each copy of a SQLite saver would set itself up again
    return changed_copy(saver, serde=with_hook(saver.serde, _decoded)) if is_ready and _stores(saver) else saver


def _decoded(usual: Hook, code: int, data: bytes) -> Any:
    if code == PYDANTIC and (kind := _proven.get(hash(data))):
        message, fields = object.__new__(kind), ormsgpack.unpackb(data)[2]
        _set(message, "__dict__", fields)  # as unpickling does
        _set(message, "__pydantic_fields_set__", {*fields})
        _set(message, "__pydantic_extra__", {})
        _set(message, "__pydantic_private__", None)
        return message
    if code == DELTA_SNAPSHOT and find("_DeltaSnapshot"):
        return snapshot_in(data, functools.partial(_decoded, usual))
    value = usual(code, data)
    if packed(value) == data:
        if len(_proven) > _MOST_PROVEN:
            _proven.clear()
        _proven[hash(data)] = type(value)
    return value
