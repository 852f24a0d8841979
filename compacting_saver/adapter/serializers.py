"""A saver's serializer, and copies of it that load objects in other ways."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import ormsgpack
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .names import find

Hook = Callable[[int, bytes], Any]
"""Makes an object of one of msgpack's extension types, from its code and its bytes."""

PYDANTIC, DELTA_SNAPSHOT = 5, 7


def plain_serializer(saver: BaseCheckpointSaver[Any]) -> SerializerProtocol:
    """The saver's serializer without its cipher. The saver itself encrypts whatever it is given to store."""
    serde = saver.serde
    return serde.serde if type(serde) is EncryptedSerializer else serde


def is_langgraphs_own(serde: SerializerProtocol) -> bool:
    hook = getattr(serde, "_unpack_ext_hook", None)
    return type(serde) is JsonPlusSerializer and getattr(hook, "__name__", "") in ("ext_hook", "_msgpack_ext_hook")


def with_hook(serde: Any, hook: Callable[[Hook, int, bytes], Any]) -> Any:
    """A copy of LangGraph's own serializer, encrypted or not, that loads with `hook`, which is given the usual one."""
    if type(serde) is EncryptedSerializer:
        return changed_copy(serde, serde=with_hook(serde.serde, hook))
    return changed_copy(serde, _unpack_ext_hook=functools.partial(hook, vars(serde)["_unpack_ext_hook"]))


def changed_copy[T](original: T, **attributes: Any) -> T:
    """For LangGraph's own classes, which keep everything in `__dict__`. Each load makes two, so not `copy.copy`."""
    clone = object.__new__(type(original))
    clone.__dict__ = original.__dict__ | attributes
    return clone


def snapshot_in(data: bytes, hook: Hook) -> Any:
    """A delta channel's value. The serializer itself would load what is in it with its usual hook."""
    return find("_DeltaSnapshot")(ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS))


def verbatim(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    """A copy of `saver` that leaves objects as their bytes, for reading what will be stored again unchanged."""
    if not is_langgraphs_own(plain_serializer(saver)):
        return saver
    clone = copy.copy(saver)
    clone.serde = with_hook(saver.serde, _undecoded)
    return clone


def _undecoded(usual: Hook, code: int, data: bytes) -> Any:
    """Savers treat snapshots and pointers to transcripts in their own ways, and so have to see them."""
    if code == DELTA_SNAPSHOT and find("_DeltaSnapshot"):
        return snapshot_in(data, ormsgpack.Ext)
    return usual(code, data) if code > DELTA_SNAPSHOT else ormsgpack.Ext(code, data)


def decoded(value: Any) -> Any:
    """A value of Python's own types, with any part that `verbatim` left as bytes made into its object."""
    serde = JsonPlusSerializer()
    return serde.loads_typed(serde.dumps_typed(value))


def keeping_unknown_types(serde: JsonPlusSerializer) -> JsonPlusSerializer:
    """For a process without the application's classes. Their bytes are written back as they were, not as dicts."""
    return with_hook(serde, _decoded_if_known) if is_langgraphs_own(serde) else serde


def _decoded_if_known(usual: Hook, code: int, data: bytes) -> Any:
    value = usual(code, data)
    is_blocked = value is None or type(value) in (dict, list, str, int, float)
    return ormsgpack.Ext(code, data) if is_blocked else value
