"""Compaction between runs, where the short list goes into a record on the checkpoint at rest."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..adapter.channels import is_at_rest, map_lists
from ..adapter.names import TASKS
from ..archive.folds import can_take_effect
from ..archive.parts import is_private
from ..archive.records import Head, as_write, check_of, check_record, outline_record
from ..plan.messages import are_same
from .engine import Scope
from .gauge import Gauge, is_due
from .job import Step
from .shorten import ATTEMPTS, Occasion, shorten
from .threads import Loaded
from .view import View


class Stop(NamedTuple):
    """What is known of where a run, or an update, has left its list."""

    checkpoint_id: str = ""
    view: View | None = None
    """The run's own, if that checkpoint stands for it."""
    sends: Any = None
    """The checkpoint's pending tasks, as the run had them."""
    loaded: Loaded = Loaded()


def view_of(scope: Scope, head: Head, loaded: Loaded) -> View:
    """The view that a run would begin with."""
    view = View(scope, saves_at_once=False)
    if head.served.overhead is not None:
        scope.thread.counts.compacted(head.items, head.served.overhead)
    view.follow(head.items)
    view.drop_outdated_summary(head.items)
    if scope.settings.full_state and view.summary:
        view.unfold()
    view.remember(head.served.outline or loaded.outline, loaded.clue)
    return view


def settle(
    scope: Scope, occasion: Occasion, stop: Stop, may_go_on: bool = False, checkpoint_id: str | None = None
) -> View | None:
    """Compact the head, or the named checkpoint. What was planned for a head that has moved on is tried on the new."""
    scope.store.will_block()
    steps: Sequence[Step] = ()
    for _ in range(ATTEMPTS):
        head = None if scope.thread.is_deleted else scope.head(checkpoint_id)
        if head is None or not can_rebuild(scope, head):
            return None
        is_where_it_stopped = head.version[0] == stop.checkpoint_id
        if not (occasion.reason == "manual" or is_where_it_stopped or is_at_rest(head.saved)):
            return None  # the run that is under way will see to it
        # A subgraph's parent is still at work.
        running = bool(scope.namespace) or not head.has_ended
        if stop.view and is_where_it_stopped and not head.served.is_replaced:
            view, sends, stop.view.saves_at_once = stop.view, stop.sends, False
        else:
            # Only a graph's own copy of the saver is sure to load the types in a `Send` as they were.
            sends = head.saved.checkpoint["channel_values"].get(TASKS) if is_where_it_stopped else None
            view = view_of(scope, head, stop.loaded)
            for step in steps:
                view.take(step, running)
        shorten(view, occasion._replace(running=running), may_go_on)
        if commit(scope, head, view, checkpoint_id, sends):
            if not (may_go_on or running):
                _warn_if_stuck(view)
            return view
        steps, stop = [step for step in view.steps if not step.unsaved.is_saved], stop._replace(view=None)
    return None


def settle_unasked(scope: Scope, view: View, occasion: Occasion, is_stale: bool, stop: Stop) -> None:
    """When a run has stopped with `view`. `is_stale` says that the stored list is not the view, whatever its size."""
    gauge = Gauge.of(view)
    needs_more = is_due(view, gauge)
    if not scope.settings.background:
        if needs_more or is_stale or occasion.overflow:
            settle(scope, occasion, stop)
        return
    if is_stale or occasion.overflow or (gauge.is_at_bound and can_take_effect(view.short)):
        settled = settle(scope, occasion, stop, may_go_on=True)
        needs_more = settled is not None and is_due(settled, Gauge.of(settled))
    if needs_more or view.job.is_planning:
        later = partial(settle, scope, occasion._replace(reason="trigger", overflow=None), stop._replace(view=None))
        scope.in_background(view.job, later, queue=True)


def can_rebuild(scope: Scope, head: Head) -> bool:
    if not head.is_exact:
        message = (
            "Thread %r is not compacted: its DeltaChannel's reducer is unknown. Load it with graph.get_state first."
        )
        scope.reporter.warn_once("reducer", message, scope.thread.id)
    return head.is_exact


def commit(
    scope: Scope, head: Head, view: View, checkpoint_id: str | None, sends: Any = None, erases: bool = False
) -> bool:
    """Store the view on `head`, and `sends` with their copies of it. False if the head has moved on."""
    settings, store = scope.settings, scope.store
    items, records = view.stored, []
    if not are_same(items, head.items):
        sends = map_lists(sends, settings.channel, view.fold.applied) if sends and not settings.full_state else None
        records.append(head.record(store, settings.channel, items, sends) | {"erases": erases})
    elif head.slot.is_delta and head.slot.items is None and (check := check_of(items)) not in head.served.checks:
        records.append(check_record(head.slot.channel, check))
    if settings.full_state and (view.steps or not head.served.outline) and view.outline:
        records.append(outline_record(head.slot.channel, view.outline))
    if not records:
        return True
    overhead = view.overhead

    def write_records() -> None:
        for record in records:
            store.write(*as_write(head.saved.config, record, overhead))

    with scope.thread.writing:
        latest = None if scope.thread.is_deleted else scope.head(checkpoint_id)
        if latest is None or latest.version != head.version:
            return False
        view.save(view.steps, write_records)
        _undo_if_deleted(scope)
    view.announce(view.steps)
    scope.thread.drop_used_plans()
    return True


def _undo_if_deleted(scope: Scope) -> None:
    """Another process may have deleted the thread since our last look, and our writes must not outlive it.

    A head that is not found proves nothing, as a replica may lag. A listing that shows our writes and no others does.
    """
    if not scope.store.verbatim().get(scope.at()):
        left = scope.store.verbatim().everything_in(scope.thread.id)
        if left and all(map(is_private, left)):
            scope.store.call("delete_thread", scope.thread.id)


def _warn_if_stuck(view: View) -> None:
    if view.scope.engine.shared.honours_namespaces and Gauge.of(view).load >= 1:
        message = (
            "Thread %r stays over the trigger: what must be kept, or what the strategy leaves, is too large. "
            "Raise the trigger, or end the strategy list with Digest()."
        )
        view.scope.reporter.warn_once("over", message, view.scope.thread.id)
