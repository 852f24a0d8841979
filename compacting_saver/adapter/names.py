"""Every private name of LangGraph and LangChain that this library imports, looked up when first needed.

A release that lacks one lacks the feature behind it too, or has moved it. Either way the caller steps aside.
"""

import functools
import importlib
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel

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

_MODULES = {
    "DeltaChannel": "langgraph.channels",
    "Overwrite": "langgraph.types",
    "_DeltaSnapshot": "langgraph.checkpoint.serde.types",
    "_TranscriptRef": "langgraph.checkpoint.serde.types",
    "_TranscriptWrite": "langgraph.checkpoint.serde.types",
}


@functools.cache
def find(name: str) -> Any:
    """The class of that name, or None."""
    try:
        return getattr(importlib.import_module(_MODULES[name]), name, None)
    except ImportError:
        return None


def is_a(value: object, name: str) -> bool:
    kind = find(name)
    return kind is not None and isinstance(value, kind)


def feeds_a_stream(handler: BaseCallbackHandler) -> bool:
    """LangGraph's stream modes, `astream_events` and `astream_log` all listen as callback handlers."""
    modules = ("langgraph.", "langchain_core.tracers.event_stream", "langchain_core.tracers.log_stream")
    return type(handler).__module__.startswith(modules)


def has_own_async(model: BaseChatModel) -> bool:
    return getattr(type(model), "_agenerate", None) is not getattr(BaseChatModel, "_agenerate", None)
