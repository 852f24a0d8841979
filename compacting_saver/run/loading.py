"""What a graph gets when it loads a checkpoint, and the joining of a run that does."""

from typing import NamedTuple

from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.base import CheckpointTuple

from ..adapter.channels import find_slot, is_per_call, pending_lists, written_to
from ..adapter.checkpoints import replaced
from ..adapter.loop import Caller
from ..archive.records import Head, Served, served
from ..plan.messages import Item, are_identical, id_of
from ..plan.standins import origin_of
from .engine import Scope
from .run import Run
from .steps import Steps
from .tasks import task_in
from .threads import Loaded
from .view import View


class Found(NamedTuple):
    """A checkpoint as its caller will get it."""

    served: Served | None
    view: View | None = None
    """Of its list, if that had to be looked at."""


def find(scope: Scope, caller: Caller, stored: CheckpointTuple | None) -> Found:
    """Usually the short list. The originals, where the state keeps them or a write is about to name one.

    This only reads.
    """
    found = Found(served(stored, scope.settings.channel) if stored else None)
    with scope.reporting_faults():
        if found.served and (head := _head_if_needed(scope, caller, found.served)):
            view = _view_for(scope, caller, head)
            if are_identical(view.items, head.items):
                return Found(head.served, view)
            record = head.record(scope.store, scope.settings.channel, list(view.items))
            return Found(head.served._replace(saved=replaced(head.saved, record)), view)
    return found


def load(scope: Scope, caller: Caller, stored: CheckpointTuple | None, found: Found) -> CheckpointTuple | None:
    """Note what was loaded, and join the caller if it is a run."""
    state, view = scope.state, found.view or View.empty(scope)
    state.channel = caller.channel or state.channel
    state.stored_versions = dict(stored.checkpoint["channel_versions"]) if stored else {}
    if caller.loop:
        Steps(Run(scope, caller.loop, found.served, view)).join()
    elif caller.may_save_unjoined:
        outline, unfolded = found.served and found.served.outline, view.items if state.resends > 1 else ()
        state.loaded = Loaded(view.summary, outline, unfolded)
    if not found.served:
        return None
    # A saver that buffers may return the config of the last save, whose run would take the new run's place.
    where = {key: value for key, value in found.served.saved.config["configurable"].items() if key != scope.engine.key}
    return found.served.saved._replace(config={**found.served.saved.config, "configurable": where})


def _wants_all(scope: Scope, caller: Caller) -> bool:
    keeps_all = scope.settings.full_state and not is_per_call(scope.namespace)
    return keeps_all or (caller.may_save_unjoined and scope.state.resends > 1)


def _head_if_needed(scope: Scope, caller: Caller, found: Served) -> Head | None:
    """The checkpoint with its list. None for most runs, which first look at the list before their first step."""
    name, wants_all = scope.settings.channel, _wants_all(scope, caller)
    is_needed = wants_all or _given_again(scope, caller) or any(map(id_of, _incoming(scope, caller)))
    is_needed = is_needed or _pending_edits(found.saved, name)
    slot = find_slot(found.saved.checkpoint, name) if is_needed or caller.may_save_unjoined else None
    # To read a delta channel costs a replay, and a state that has kept the originals so far has nothing to unfold.
    if slot is None or (slot.items is None and (not is_needed or (wants_all and found.outline))):
        return None
    head = Head.of(scope.store, found, name, caller.channel or scope.state.channel)
    return head if head and head.is_exact else None


def _view_for(scope: Scope, caller: Caller, head: Head) -> View:
    view = View.empty(scope).following(head.items)
    if _wants_all(scope, caller):
        return view if head.served.outline else view.unfolded()
    # The node that called this subgraph gets the list that it passed, and all that was added to it.
    given = _given_again(scope, caller)
    if given and (is_per_call(scope.namespace) or origin_of(given) == view.origin):
        view = view.unfolded(like=given)
    ids = {*map(id_of, head.items)}
    pending = [
        item
        for write in _pending_edits(head.saved, scope.settings.channel)
        if any(isinstance(m, RemoveMessage) or id_of(m) in ids for m in write)
        for item in write
    ]
    parents = scope.callers_list() if caller.may_save_unjoined and scope.namespace else []
    return view.with_parents_summary(parents) or view.unfolded_for([*_incoming(scope, caller), *pending])


def _incoming(scope: Scope, caller: Caller) -> list[Item]:
    """The messages that the caller will write before any step."""
    return [item for update in caller.incoming or () for item in written_to(scope.settings.channel, update)]


def _given_again(scope: Scope, caller: Caller) -> list[Item]:
    """The list that a node's own code passes to a subgraph which had paused."""
    if not (caller.loop and scope.namespace and caller.loop.is_resuming):
        return []
    task = task_in(scope.engine, scope.config)
    return [] if task and task.node.is_subgraph else written_to(scope.settings.channel, caller.loop.given)


def _pending_edits(saved: CheckpointTuple, name: str) -> list[list[Item]]:
    """The writes and `Send`s that wait at a checkpoint, and may name a message that has been archived since."""
    # Some savers return writes that were applied long ago. One or two messages are a step's new ones, not a list.
    lists = pending_lists(saved, name)
    return [items for items in lists if len(items) > 2 or any(isinstance(m, RemoveMessage) for m in items)]
