"""Every use of LangGraph's and LangChain's private names, so that an upgrade breaks in one place."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import ormsgpack
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_READ, ERROR_SOURCE_NODE, PREVIOUS
from langgraph.channels import BaseChannel, DeltaChannel
from langgraph.checkpoint.base import DeltaChannelHistory
from langgraph.checkpoint.serde._msgpack import SAFE_MSGPACK_TYPES
from langgraph.checkpoint.serde.jsonplus import EXT_DELTA_SNAPSHOT, JsonPlusSerializer, _create_msgpack_ext_hook
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, TASKS
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _Transcript as Transcript
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

__all__ = [
    "ERROR",
    "ERROR_SOURCE_NODE",
    "INTERRUPT",
    "PREVIOUS",
    "TASKS",
    "DeltaSnapshot",
    "Transcript",
    "TranscriptRef",
    "TranscriptWrite",
]

ROOT = "__root__"
"""The only channel of a graph whose state is a bare list."""
BRANCH, JOIN = "branch:to:", "join:"
DELTA_COUNTERS = "counters_since_delta_snapshot"
DEEPAGENTS_EVENT = "_summarization_event"
"""Where deepagents keeps indexes into the message list."""

_LOADERS = frozenset({"__enter__", "__aenter__", "get_state", "aget_state", "perform_superstep", "aperform_superstep"})


def live_channels(config: RunnableConfig) -> Mapping[str, BaseChannel[Any, Any, Any]]:
    """The channels of the graph whose task has this config. To a subgraph, those are its parent's."""
    read = config.get("configurable", {}).get(CONFIG_KEY_READ)
    channels: Mapping[str, BaseChannel[Any, Any, Any]] = read.args[1] if read else {}
    return channels


def channel_being_loaded(name: str) -> BaseChannel[Any, Any, Any] | None:
    """The channel called `name` in the graph that is calling `get_tuple`, if a graph is.

    A `DeltaChannel` stores only writes, and what they add up to is its reducer's secret: one that redacts would have
    its work undone by a guess. LangGraph does not tell a saver about the graph, so we look at our caller.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(12):
        if frame is None:
            break
        if frame.f_code.co_name in _LOADERS and frame.f_globals.get("__name__", "").startswith("langgraph.pregel"):
            caller = frame.f_locals["self"]
            channel = (getattr(caller, "specs", None) or caller.channels).get(name)
            return channel if isinstance(channel, BaseChannel) else None
        frame = frame.f_back
    return None


def replay(channel: BaseChannel[Any, Any, Any] | None, history: DeltaChannelHistory) -> Any:
    """A delta channel's value. Without the channel, writes are merged by id, as LangGraph's own reducer does."""
    from langgraph.pregel._checkpoint import _replay
    from langgraph.pregel._messages import _messages_delta_reducer

    return _replay(channel or DeltaChannel(cast(Any, _messages_delta_reducer)), history).get()


def feeds_a_stream(handler: BaseCallbackHandler) -> bool:
    """LangGraph's stream modes, `astream_events` and `astream_log` all listen as callback handlers."""
    modules = ("langgraph.", "langchain_core.tracers.event_stream", "langchain_core.tracers.log_stream")
    return type(handler).__module__.startswith(modules)


def has_own_async(model: "BaseChatModel") -> bool:
    from langchain_core.language_models import BaseChatModel

    return type(model)._agenerate is not BaseChatModel._agenerate


def with_ext_hook(serde: JsonPlusSerializer, hook: Callable[..., Any]) -> JsonPlusSerializer:
    """A copy that decodes objects with `hook(code, data, slowly=its own way)`."""
    hooked = copy.copy(serde)
    hooked._unpack_ext_hook = functools.partial(hook, slowly=serde._unpack_ext_hook)
    return hooked


def serializer_that_keeps_unknown_types() -> JsonPlusSerializer:
    """For a process without the application's classes. Their bytes are written back as they were, not as dicts."""
    decode, unknown = _create_msgpack_ext_hook(None), 0

    def hook(code: int, data: bytes) -> Any:
        nonlocal unknown
        before = unknown
        payload = ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)
        if code == EXT_DELTA_SNAPSHOT:
            return DeltaSnapshot(payload)
        if unknown == before and tuple(payload[:2]) in SAFE_MSGPACK_TYPES:
            return decode(code, data)
        unknown += 1
        return ormsgpack.Ext(code, data)

    return JsonPlusSerializer(__unpack_ext_hook__=hook)
