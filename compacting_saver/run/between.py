"""What is done between runs: compaction into a record on the thread's latest checkpoint, and pruning."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..adapter.channels import delta_counters, is_at_rest
from ..adapter.checkpoints import sends_of
from ..archive.folds import can_take_effect
from ..archive.history import Summary
from ..archive.parts import is_private
from ..archive.records import Head, Record, as_write, check_of, remark
from ..archive.upkeep import build_in_erasures, drop_unreferenced_parts
from ..plan.messages import are_same
from ..reports import Compaction
from .engine import Scope
from .shorten import ATTEMPTS, CompactionRequest, Gauge, is_due, save, shortened
from .view import View, short_sends

_FEW_PARTS = 16


class Stopped(NamedTuple):
    """Where a run, or an update, has stopped."""

    view: View
    checkpoint_id: str
    is_current: bool = False
    """The run saved that checkpoint, so its view can be used without reading the list again."""
    sends: Any = None
    """The checkpoint's `Send`s, as the run had them."""


class Compacted(NamedTuple):
    view: View
    reports: list[Compaction]


def view_of(scope: Scope, head: Head, earlier: View | None = None) -> View:
    """The view that a run would begin with. It knows the folds of an `earlier` one."""
    if head.served.overhead is not None:
        scope.thread.counts.compacted(head.items, head.served.overhead)
    view = View.empty(scope).following(head.items).up_to_date()
    view = view.unfolded() if scope.settings.full_state else view
    if earlier is None:
        return view.with_outline(head.served.outline)
    view = view.with_outline(head.served.outline or earlier.outline).with_known_folds(earlier.known)
    return view.with_earlier_summaries(earlier.summary and earlier.summary.item)


def compact_after_stop(stopped: Stopped, wanted: CompactionRequest, must_replace: bool) -> None:
    """Compact, now or in the background, if there is anything left to do.

    `must_replace` says that the view has changed since its list was saved, so it is stored whatever its size.
    """
    view, scope, gauge = stopped.view, stopped.view.scope, Gauge.of(stopped.view)
    needs_more = is_due(view, gauge)
    if not scope.settings.background:
        if needs_more or must_replace or wanted.overflow or wanted.takes_early_summary:
            compact_head(scope, wanted, stopped)
        return
    if must_replace or wanted.overflow or (gauge.is_at_bound and can_take_effect(view.short)):
        done = compact_head(scope, wanted, stopped, may_go_on=True)
        needs_more = done is not None and is_due(done.view, Gauge.of(done.view))
    if needs_more or view.job.is_planning or wanted.takes_early_summary:
        later = wanted._replace(reason="trigger", overflow=None), stopped._replace(is_current=False)
        scope.in_background(view.job, partial(compact_head, scope, *later), may_queue=True)


def compact_head(
    scope: Scope,
    wanted: CompactionRequest,
    stopped: Stopped | None = None,
    may_go_on: bool = False,
    checkpoint_id: str | None = None,
) -> Compacted | None:
    """Compact the latest checkpoint, or the named one. If the thread moves on meanwhile, try again there."""
    for attempt in range(ATTEMPTS):
        head = None if scope.thread.is_deleted else scope.head(checkpoint_id)
        if head is None or not _can_rebuild(scope, head):
            return None
        here = stopped if stopped and head.version[0] == stopped.checkpoint_id else None
        if stopped and not (here or is_at_rest(head.saved)):
            return None  # the run that is under way will see to it
        if here and here.is_current and not (attempt or head.served.is_replaced):
            view, sends = here.view, here.sends
        else:
            # Only a graph's own copy of the saver is sure to load the types in a `Send` as they were.
            sends = sends_of(head.saved.checkpoint) if here else None
            view = view_of(scope, head, stopped.view if stopped else None)
        running = bool(scope.namespace) or not head.has_ended  # a subgraph's parent is still at work
        view = shortened(view, wanted._replace(running=running), may_go_on)
        if (reports := commit(head, view, checkpoint_id, sends)) is not None:
            if not (may_go_on or running):
                _warn_if_stuck(view)
            return Compacted(view, reports)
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
        records.append(remark(head.slot.channel, check=check))
    if (view.unsaved or not head.served.outline) and view.outline:
        records.append(remark(head.slot.channel, outline=view.outline))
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


def prune(scope: Scope, sweep: bool = True) -> None:
    """Keep the thread's latest checkpoints. With `sweep`, which reads the archive, drop the unused parts too."""
    store, thread = scope.store, scope.thread
    if not _is_safe_to_prune(scope):
        return
    with thread.writing:
        store.prune(thread.id)
        if not sweep:
            return
        left = store.verbatim().everything_in(thread.id)
        if build_in_erasures(store, left):
            store.prune(thread.id)
            left = store.verbatim().everything_in(thread.id)
        has_other_runs = any(run.scope is not scope for run in list(thread.runs))
        if not has_other_runs and drop_unreferenced_parts(scope.archive(), left):
            store.prune(thread.id)
            scope.engine.forget(thread.id)


def _is_safe_to_prune(scope: Scope) -> bool:
    head = None if scope.store.prunes_delta_channels else scope.store.verbatim().get(scope.at())
    if head and delta_counters(head.metadata):
        message = "prune skips threads with a DeltaChannel, which %s might lose; call inner.prune if it cannot."
        scope.reporter.warn_once("prune", message, type(scope.store.saver).__name__)
        return False
    return True


def prune_as_it_goes(view: View, loaded: Summary | None, steps: Sequence[int] | None) -> None:
    """Prune for `time_travel=False`, after a run that took these `steps` and began under the summary `loaded`."""
    scope = view.scope
    if scope.settings.time_travel or scope.namespace:
        return
    summary = view.summary
    # Parts lose their use only when the list is cleared, or an archived message is edited.
    sweep = bool(loaded and not (summary and view.archive.descends(summary.name, loaded.name)))
    # A prune visits every part, so an old thread is pruned that much less often, and a turn's share stays the same.
    # The period is a power of two, since one that grew with each part could keep missing the step's number.
    parts = summary.name.depth if summary else 0
    period = 2 ** (parts.bit_length() - 1) if parts > _FEW_PARTS else 1
    if steps and not sweep and not any(step % period == 0 for step in steps):
        return

    def work() -> None:
        with scope.logging_faults("was not pruned this time"):
            prune(scope, sweep)

    if scope.settings.background:
        scope.in_background(scope.thread.job("prune"), work, may_queue=True)
    else:
        work()
