"""Compaction between runs, where the short list goes into a record on the thread's latest checkpoint."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..adapter.channels import is_at_rest
from ..adapter.checkpoints import sends_of
from ..archive.folds import can_take_effect
from ..archive.known import KnownFold
from ..archive.parts import is_private
from ..archive.records import Head, Outline, Record, as_write, check_of, check_record, outline_record
from ..plan.messages import are_same
from ..reports import Compaction
from .engine import Scope
from .saves import short_sends
from .shorten import ATTEMPTS, CompactionRequest, Gauge, is_due, save, shortened, with_early_summary
from .threads import Loaded
from .view import View


class Stopped(NamedTuple):
    """What is known of the checkpoint at which a run, or an update, has stopped."""

    checkpoint_id: str = ""
    view: View | None = None
    """The run's own, if it is the view of that checkpoint."""
    sends: Any = None
    """The checkpoint's `Send`s, as the run had them."""
    loaded: Loaded = Loaded()
    known: Sequence[KnownFold] = ()
    """Those that the run's view had not used yet, such as a subgraph's."""
    has_early_summary: bool = False
    """The run may have begun one below the trigger, and has not used it."""


class Compacted(NamedTuple):
    view: View
    reports: list[Compaction]


def view_of(scope: Scope, head: Head, loaded: Loaded) -> View:
    """The view that a run would begin with."""
    if head.served.overhead is not None:
        scope.thread.counts.compacted(head.items, head.served.overhead)
    view = View.empty(scope).following(head.items).up_to_date()
    view = view.unfolded() if scope.settings.full_state else view
    return view.with_outline(head.served.outline or loaded.outline).with_earlier_summaries(loaded.summary)


def compact_after_stop(view: View, wanted: CompactionRequest, is_unsaved: bool, stopped: Stopped) -> None:
    """Compact, now or in the background, if a run that stopped with `view` has left anything to do.

    `is_unsaved` says that the stored list is not the view's, and has to be replaced whatever its size.
    """
    scope, gauge = view.scope, Gauge.of(view)
    needs_more = is_due(view, gauge)
    if not scope.settings.background:
        if needs_more or is_unsaved or wanted.overflow or stopped.has_early_summary:
            compact_head(scope, wanted, stopped)
        return
    if is_unsaved or wanted.overflow or (gauge.is_at_bound and can_take_effect(view.short)):
        done = compact_head(scope, wanted, stopped, may_go_on=True)
        needs_more = done is not None and is_due(done.view, Gauge.of(done.view))
    if needs_more or view.job.is_planning or stopped.has_early_summary:
        later = wanted._replace(reason="trigger", overflow=None), stopped._replace(view=None)
        scope.in_background(view.job, partial(compact_head, scope, *later), may_queue=True)


def compact_head(
    scope: Scope, wanted: CompactionRequest, stopped: Stopped, may_go_on: bool = False, checkpoint_id: str | None = None
) -> Compacted | None:
    """Compact the latest checkpoint, or the named one. If the thread moves on meanwhile, try again there."""
    for _ in range(ATTEMPTS):
        head = None if scope.thread.is_deleted else scope.head(checkpoint_id)
        if head is None or not _can_rebuild(scope, head):
            return None
        is_where_it_stopped = head.version[0] == stopped.checkpoint_id
        if not (wanted.reason == "manual" or is_where_it_stopped or is_at_rest(head.saved)):
            return None  # the run that is under way will see to it
        if stopped.view and is_where_it_stopped and not head.served.is_replaced:
            view, sends = stopped.view, stopped.sends
        else:
            # Only a graph's own copy of the saver is sure to load the types in a `Send` as they were.
            sends = sends_of(head.saved.checkpoint) if is_where_it_stopped else None
            view = view_of(scope, head, stopped.loaded).with_known_folds(stopped.known)
        running = bool(scope.namespace) or not head.has_ended  # a subgraph's parent is still at work
        if stopped.has_early_summary and not may_go_on:
            view = with_early_summary(view, wanted._replace(running=running))
        view = shortened(view, wanted._replace(running=running), may_go_on)
        if (reports := commit(head, view, checkpoint_id, sends)) is not None:
            if not (may_go_on or running):
                _warn_if_stuck(view)
            return Compacted(view, reports)
        stopped = stopped._replace(view=None)
    return None


def _can_rebuild(scope: Scope, head: Head) -> bool:
    if not head.is_exact:
        message = (
            "Thread %r is not compacted: its DeltaChannel's reducer is unknown. Load it with graph.get_state first."
        )
        scope.reporter.warn_once("reducer", message, scope.thread.id)
    return head.is_exact


def commit(
    head: Head, view: View, checkpoint_id: str | None, sends: Any = None, erases: bool = False
) -> list[Compaction] | None:
    """Store the view on `head`, and announce its compactions. None if the thread has moved on."""
    scope, records = view.scope, _records_for(head, view, sends, erases)
    if not records:
        return []
    overhead = view.overhead

    def write_records() -> None:
        for record in records:
            scope.store.write(*as_write(head.saved.config, record, overhead))

    with scope.thread.writing:
        latest = None if scope.thread.is_deleted else scope.head(checkpoint_id)
        if latest is None or latest.version != head.version:
            return None
        reports = save(view, write_records)
        _undo_if_deleted(scope)
    for report in reports:
        scope.reporter.announce(report)
    scope.thread.drop_used_plans()
    return reports


def _records_for(head: Head, view: View, sends: Any, erases: bool) -> list[Record]:
    scope, settings, items, records = view.scope, view.scope.settings, view.stored, []
    if not are_same(items, head.items):
        sends = short_sends(sends, view.fold, scope) if sends and not settings.full_state else None
        records.append(head.record(scope.store, settings.channel, items, sends) | {"erases": erases})
    elif head.slot.is_delta and head.slot.items is None and (check := check_of(items)) not in head.served.checks:
        records.append(check_record(head.slot.channel, check))
    if settings.full_state and view.fold.before and (view.unsaved or not head.served.outline):
        records.append(outline_record(head.slot.channel, Outline.of(view.fold)))
    return records


def _undo_if_deleted(scope: Scope) -> None:
    """Delete our writes if another process has deleted the thread since our last look.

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
