"""What a graph gets when it loads a checkpoint, and the joining of a run that does."""

from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.base import CheckpointTuple

from ..adapter.channels import find_slot, is_per_call, pending_lists, written_to
from ..adapter.loop import Caller
from ..archive.folds import Clue
from ..archive.records import Head, Served, applied, served
from ..plan.messages import Item, id_of
from .engine import Scope
from .run import Run
from .threads import Loaded
from .view import View


def load(scope: Scope, caller: Caller, stored: CheckpointTuple | None) -> CheckpointTuple | None:
    state, found, view = scope.state, served(stored, scope.settings.channel) if stored else None, None
    state.channel = caller.channel or state.channel
    state.stored_versions = dict(stored.checkpoint["channel_versions"]) if stored else {}
    is_unjoined = not caller.loop and (caller.goes_on or caller.channel is None)
    if found:
        try:
            found, view = _as_needed(scope, caller, found, is_unjoined)
        except Exception as error:
            scope.survive(error)
    elif is_unjoined:
        state.loaded = Loaded()
    if caller.loop:
        Run(scope, caller.loop, found, view).join()
    return found.saved if found else None


def _as_needed(scope: Scope, caller: Caller, found: Served, is_unjoined: bool) -> tuple[Served, View | None]:
    """Usually the short list. The originals, where the state keeps them or a write is about to name one."""
    name, state = scope.settings.channel, scope.state
    written = [item for update in caller.incoming for item in written_to(name, update)] if caller.incoming else []
    suspect = _suspect_writes(found.saved, name)
    wants_all = (scope.settings.full_state and not is_per_call(scope.namespace)) or (is_unjoined and state.resends > 1)
    given = written_to(name, caller.loop.resumed_with) if caller.loop and is_per_call(scope.namespace) else []
    is_needed = wants_all or given or suspect or any(map(id_of, written))
    slot = find_slot(found.saved.checkpoint, name) if is_needed or is_unjoined else None
    if slot is None:
        return found, None
    # To read a delta channel costs a replay, and a state that has kept the originals so far has nothing to unfold.
    is_cheap = slot.items is not None or (is_needed and not (wants_all and found.outline))
    head = Head.of(scope.store, found, name, state.channel) if is_cheap else None
    if head is None or not head.is_exact:
        state.loaded = Loaded(outline=found.outline) if is_unjoined else state.loaded
        return found, None
    view = View(scope, saves_at_once=True)
    is_changed, summary = view.follow(head.items), view.summary
    if wants_all:
        is_changed |= bool(summary) and view.unfold()
    elif given:
        is_changed |= view.unfold(like=given)
    else:
        theirs = scope.callers_list() if is_unjoined and scope.namespace else []
        is_changed |= view.become_copy_of(theirs) or view.unfold_for([*written, *_naming_old_ones(suspect, head.items)])
    if is_unjoined:
        outline = view.outline or found.outline
        unfolded = view.items if state.resends > 1 else ()
        state.loaded = Loaded(summary and Clue(summary.item), outline, summary and summary.name, unfolded)
    if not is_changed:
        return found, None
    return found._replace(saved=applied(found.saved, head.record(scope.store, name, list(view.items)))), view


def _suspect_writes(saved: CheckpointTuple, name: str) -> list[list[Item]]:
    """The writes and `Send`s that wait at a checkpoint, and may name a message that has been archived since."""
    # Some savers return writes that were applied long ago, and those are of new messages only.
    lists = pending_lists(saved, name)
    return [items for items in lists if len(items) > 2 or any(isinstance(m, RemoveMessage) for m in items)]


def _naming_old_ones(writes: list[list[Item]], items: list[Item]) -> list[Item]:
    """The pending writes that remove a message, or hand the list back."""
    ids = {*map(id_of, items)}
    return [
        item
        for write in writes
        if any(isinstance(m, RemoveMessage) or id_of(m) in ids for m in write)
        for item in write
    ]
