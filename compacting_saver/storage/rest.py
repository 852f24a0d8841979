"""Rest points: the checkpoints from which no run is going on, and the only ones that get a record unasked."""

import asyncio
from collections.abc import Iterable
from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.constants import START

from .internals import BRANCH, ERROR, ERROR_SOURCE_NODE, INTERRUPT, JOIN, TASKS


def is_finished(checkpoint: Checkpoint) -> bool:
    """No task is due. `updated_channels` cannot tell: it is wrong on joins and deferred nodes."""
    for channel, value in checkpoint["channel_values"].items():
        if channel == START or channel.startswith(BRANCH) or (channel == TASKS and value):
            return False
        if channel.startswith(JOIN) and _is_full(channel, value):
            return False
    return True


def _is_full(channel: str, value: Any) -> bool:
    arrived = value[0] if isinstance(value, tuple | list) else value  # a deferred node's join has a flag too
    awaited = channel.removeprefix(JOIN).rpartition(":")[0]
    return len("+".join(arrived)) == len(awaited)


def ends_run(checkpoint: Checkpoint, metadata: CheckpointMetadata) -> bool:
    source = metadata.get("source")
    return source == "update" or (source != "input" and is_finished(checkpoint))


def stops_run(writes: Iterable[tuple[str, Any]]) -> bool:
    """The writes say that a task hit `interrupt()`, or failed with no handler to go on to."""
    written = dict(writes)
    failed = ERROR in written and not isinstance(written[ERROR], asyncio.CancelledError)
    return INTERRUPT in written or (failed and ERROR_SOURCE_NODE not in written)


def is_at_rest(saved: CheckpointTuple) -> bool:
    return ends_run(saved.checkpoint, saved.metadata) or stops_run(write[1:] for write in saved.pending_writes or ())


def is_per_call(namespace: str) -> bool:
    """A subgraph's namespace holds its task's id, unless it was compiled with `checkpointer=True`."""
    return ":" in namespace
