"""Compaction after `update_state`, and after a run that could not be joined: all that we see of them is saves."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata

from ..adapter.channels import ends_run, find_slot, is_per_call, message_channels, stops_run
from ..adapter.names import ERROR, INTERRUPT
from ..archive.history import summaries
from ..plan.limits import BOUND
from ..plan.messages import Item, are_identical
from .between import Stopped, compact_after_stop, prune_as_it_goes
from .engine import Scope
from .shorten import CompactionRequest, Gauge, overflow_in, size_of_request
from .threads import Loaded
from .view import View

_CURE = "add saver.middleware() to create_agent's middleware, or saver.node() before the model's node"


def saved(scope: Scope, checkpoint: Checkpoint, metadata: CheckpointMetadata) -> None:
    """Called after each checkpoint that no joined run has saved."""
    state, slot = scope.state, find_slot(checkpoint, scope.settings.channel)
    state.last_saved, is_at_end = checkpoint["id"], ends_run(checkpoint, metadata)
    with scope.reporting_faults():
        if checkpoint["id"] in state.stops:
            _stopped(scope, checkpoint["id"])
        elif slot is None:
            if is_at_end and not is_per_call(scope.namespace):
                warn_of_channel(scope, checkpoint["channel_values"])
        elif is_at_end:
            if not is_per_call(scope.namespace):
                _at_rest(scope, slot.items, None, is_run=metadata.get("source") == "loop")
        elif slot.items and metadata.get("source") == "loop":
            _warn_if_outgrown(scope, slot.items)


def may_stop(writes: Sequence[tuple[str, Any]]) -> bool:
    return any(channel in (ERROR, INTERRUPT) for channel, _ in writes) and stops_run(dict(writes))


def stopped(scope: Scope, checkpoint_id: str, writes: Sequence[tuple[str, Any]]) -> None:
    """Called after the writes of a task that failed or paused, and so ended its run."""
    state, error = scope.state, dict(writes).get(ERROR)
    state.stops[checkpoint_id] = error if isinstance(error, BaseException) else state.stops.get(checkpoint_id)
    with scope.reporting_faults():
        # Writes may overtake their checkpoint, and then `saved` takes it from here.
        if state.last_saved >= checkpoint_id or scope.store.get(scope.at(checkpoint_id)):
            _stopped(scope, checkpoint_id)


def _stopped(scope: Scope, checkpoint_id: str) -> None:
    claimed = scope.state.stops.pop(checkpoint_id, False)
    if claimed is not False:
        _at_rest(scope, None, claimed if isinstance(claimed, BaseException) else None, True, checkpoint_id)


def _at_rest(
    scope: Scope, items: list[Item] | None, error: BaseException | None, is_run: bool, stopped_at: str = ""
) -> None:
    """Compact a list that has come to rest. `items` is None if the checkpoint does not hold the list itself."""
    state, loaded, must_replace = scope.state, scope.state.loaded, False
    if items is None:
        head = scope.head()
        if head is None:
            return
        items, must_replace = head.items, head.slot.is_delta
    view = View.empty(scope).following(items)
    if scope.namespace and not error and view.extends(scope.callers_list()):
        return  # it takes its parent's summary when it is next loaded
    was_resent = len(items) > len(view.items) and len(summaries(items, view.archive)) == 1
    if is_run and was_resent:
        state.resends += 1
    elif is_run and all(map(operator.is_, loaded.unfolded, items, strict=False)):
        state.resends = 0
    view = view.up_to_date().with_outline(loaded.outline).with_earlier_summaries(loaded.summary and loaded.summary.item)
    overflow = overflow_in(error, size_of_request(view)) if error else None
    wanted = CompactionRequest("overflow", overflow=overflow) if overflow else CompactionRequest()
    must_replace = must_replace or bool(view.fold.before) or not are_identical(view.items, items)
    compact_after_stop(Stopped(view, stopped_at), wanted, must_replace)
    prune_as_it_goes(view, loaded.summary, None)
    state.loaded = Loaded()
    if not (scope.namespace or scope.thread.runs):
        scope.thread.end_turn(view.short)


def _warn_if_outgrown(scope: Scope, items: list[Item]) -> None:
    if not scope.state.has_node and Gauge.of(View.empty(scope).following(items)).load > BOUND:
        warn_of_unjoined(scope)


def warn_of_unjoined(scope: Scope) -> None:
    message = (
        "Thread %r is only compacted between runs, which is no longer enough: the saver could not join the run, as "
        "this LangGraph release is unknown or get_tuple was called from another thread. To compact inside it, %s."
    )
    scope.reporter.warn_once("unjoined", message, scope.thread.id, _CURE)


def warn_of_channel(scope: Scope, values: Mapping[str, Any]) -> None:
    name = scope.settings.channel
    if isinstance(value := values.get(name), list | tuple) and value:
        message = "Thread %r is not compacted: channel %r is not a list of messages, dicts or (role, text) pairs."
        scope.reporter.warn_once("shape", message, scope.thread.id, name)
    elif value is None and (others := message_channels(values)):
        message = "Thread %r is not compacted: it has no message list in channel %r. Pass channel= one of: %s."
        scope.reporter.warn_once("channel", message, scope.thread.id, name, ", ".join(map(repr, others)))
