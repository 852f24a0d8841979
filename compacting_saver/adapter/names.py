"""The private names of LangGraph and LangChain that this library relies on. If one has gone, the caller steps aside."""

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langgraph.checkpoint.serde import types

# These are part of what savers store, so no release can change them.
START, ROOT, PREVIOUS, TASKS = "__start__", "__root__", "__previous__", "__pregel_tasks"
ERROR, ERROR_SOURCE_NODE, INTERRUPT = "__error__", "__error_source_node__", "__interrupt__"
BRANCH, JOIN, PUSH = "branch:to:", "join:", "__pregel_push"
DELTA_COUNTERS = "counters_since_delta_snapshot"
PRIVATE_KEY = "__pregel_"
"""Config keys that begin so stay out of metadata and traces."""
DEEPAGENTS_EVENT = "_summarization_event"
"""Where deepagents keeps its own summary, with the index of the first message that follows it."""

# The keys of a task's config.
READ, READ_STATE, SEND, CHECKPOINTER = "__pregel_read", "__pregel_read_state", "__pregel_send", "__pregel_checkpointer"
RESUMING, RUNTIME, CALL = "__pregel_resuming", "__pregel_runtime", "__pregel_call"


def find(name: str) -> Any:
    """The class of that name among the serializer's types, or None."""
    return getattr(types, name, None)


def is_a(value: object, name: str) -> bool:
    kind = find(name)
    return kind is not None and isinstance(value, kind)


def feeds_a_stream(handler: BaseCallbackHandler) -> bool:
    """LangGraph's stream modes, `astream_events` and `astream_log` all listen as callback handlers."""
    modules = ("langgraph.", "langchain_core.tracers.event_stream", "langchain_core.tracers.log_stream")
    return type(handler).__module__.startswith(modules)


def has_own_async(model: BaseChatModel) -> bool:
    return getattr(type(model), "_agenerate", None) is not getattr(BaseChatModel, "_agenerate", None)
