"""What a user can ask for: `history`, `compact`, `status`, `restore`, `erase` and `prune`.

A `checkpoint_id` names a past point. Without one, each works on the thread as it is now.
"""

from collections.abc import Collection, Sequence

from ..adapter.channels import delta_counters, is_finished, pending_lists, written_to
from ..adapter.checkpoints import values_of, will_be_loaded
from ..adapter.names import START
from ..archive.history import summaries, whole_history
from ..archive.records import Head, served
from ..archive.upkeep import build_in_erasures, drop_unreferenced_parts, heads_of, overwrite
from ..plan.cut import groups_of, request_in
from ..plan.messages import Item, are_same, id_of
from ..plan.providers import claude_thinking, unbound
from ..plan.standins import Name
from ..reports import Compaction, Status, logger
from .between import Stopped, commit, compact_head, view_of
from .engine import Scope
from .shorten import ATTEMPTS, CompactionRequest, Gauge, planning_for, shortened
from .threads import Loaded
from .view import View

_FEW_PARTS = 16


def exact_head(scope: Scope, checkpoint_id: str | None) -> Head | None:
    head = scope.head(checkpoint_id)
    if head and not head.is_exact:
        raise RuntimeError(
            f"thread {scope.thread.id!r} is in a DeltaChannel whose reducer is unknown here, and a guess could show "
            "what that reducer removed; load the thread through its graph first, as graph.get_state does"
        )
    return head


def list_at(scope: Scope, checkpoint_id: str | None) -> tuple[list[Item], object]:
    """The list, and a value that changes whenever it does. A node gets its run's, which the store may not have yet."""
    if not checkpoint_id and scope.is_in_task and (live := scope.callers_list()):
        return live, object()
    head = exact_head(scope, checkpoint_id)
    return (head.items, head.version) if head else ([], None)


def history(
    scope: Scope, checkpoint_id: str | None, limit: int | None, before: str | None, skip_missing: bool
) -> list[Item]:
    check_limit(0 if limit is None else limit)
    (items, version), missing = list_at(scope, checkpoint_id), list[str]() if skip_missing else None
    if limit is None and before is None:
        return whole_history(items, scope.archive(), missing)
    return scope.engine.shared.pager.page(items, version, scope.archive(), limit, before, missing) if items else []


def check_limit(limit: object) -> None:
    if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
        raise ValueError(f"limit={limit!r} must be a whole number, 0 or more")


def compact(scope: Scope, checkpoint_id: str | None) -> Compaction | None:
    try:
        done = compact_head(scope, CompactionRequest("manual"), Stopped(), checkpoint_id=checkpoint_id)
    except Exception as error:
        scope.report_fault("manual", error)
        raise
    return next(iter(done.reports), None) if done else None


def short_list(scope: Scope, checkpoint_id: str | None) -> list[Item]:
    head = exact_head(scope, checkpoint_id)
    return _view_at(scope, head).short if head else []


def _view_at(scope: Scope, head: Head) -> View:
    """The view that the nodes got at this checkpoint, or will get."""
    found, is_first = head.served, head.has_ended or not scope.settings.full_state
    # A state that keeps every message has a fold noted only where it was made, and where the run began.
    while not (found.seen or is_first) and found.saved.parent_config:
        is_first, parent = found.saved.metadata.get("source") == "input", scope.store.get(found.saved.parent_config)
        if parent is None:
            break
        found = served(parent, scope.settings.channel)
    view = view_of(scope, head, Loaded())
    fold = found.seen and found.seen.fold_of(view.items)
    return view.with_fold(fold) if fold else view


def status(scope: Scope, checkpoint_id: str | None) -> Status | None:
    head = exact_head(scope, checkpoint_id)
    if head is None:
        return None
    view = _view_at(scope, head)
    gauge = Gauge.of(view)
    planning = planning_for(view, CompactionRequest("manual", not head.has_ended), gauge)
    assert planning, "a manual compaction is always planned"
    return Status(
        messages=len(view.short),
        tokens=sum(planning.sizes),
        summary=view.summary.text(scope.settings.policy.prefix) if view.summary else None,
        over_trigger=gauge.load >= 1,
        tokens_to_summarize=planning.tokens_to_summarize(),
    )


def restore(scope: Scope, checkpoint_id: str | None, offline: bool) -> int:
    thread, name = scope.thread, scope.settings.channel
    thread.forget_plans()
    for _ in range(ATTEMPTS):
        head, archive = exact_head(scope, checkpoint_id), scope.archive()
        originals = whole_history(head.items, archive) if head else []
        if head is None or are_same(originals, head.items):
            return len(originals)
        if not archive.orders_by_id() and (checkpoint_id or not offline):
            raise RuntimeError(
                f"{type(scope.store.saver).__name__} takes the last checkpoint put for the latest, so restore could "
                "hide a newer turn; stop the application, name no checkpoint_id, and pass offline=True"
            )
        record = head.record(scope.store, name, _without_stale_thinking(originals))
        with thread.writing:
            latest = scope.head(checkpoint_id)
            if latest and latest.version == head.version:
                overwrite(scope.store, head.saved, name, record)
                return len(originals)
    raise RuntimeError(f"thread {thread.id!r} keeps changing; restore it when no run is under way")


def _without_stale_thinking(items: list[Item]) -> list[Item]:
    """Without the thinking of finished turns, which Claude signed under another history than this one."""
    turn = max(request_in(items, running=False), default=len(items))
    return [unbound(item) if i < turn and claude_thinking(item) else item for i, item in enumerate(items)]


def erase(scope: Scope, ids: Collection[str]) -> list[str]:
    """Erase from the root graph's list, and from each subgraph's that a later run may hand back."""
    thread = scope.thread
    if thread.runs:
        raise RuntimeError(f"a run on thread {thread.id!r} would bring the messages back; erase once it has ended")
    heads = heads_of(scope.store.verbatim().everything_in(thread.id))
    namespaces = sorted({"", scope.namespace, *(name for name, saved in heads.items() if will_be_loaded(saved, heads))})
    for namespace in namespaces:  # so that a refusal leaves all of them as they were
        if head := exact_head(scope.within(namespace), None):
            _refuse_if_pending(scope, head, set(ids))
    erased: dict[str, None] = {}
    thread.forget_plans()
    for namespace in namespaces:
        erased |= dict.fromkeys(_erase_from(scope.within(namespace), {*ids, *erased}))
    scope.engine.forget(thread.id)
    if erased and not scope.store.can_prune:
        message = (
            "%s cannot prune, so erased messages stay in the old checkpoints and archive parts of thread %r until "
            "those expire or delete_thread removes them. No prompt, history or search shows them."
        )
        logger.warning(message, type(scope.store.saver).__name__, thread.id)
    return list(erased)


def _erase_from(scope: Scope, ids: set[str]) -> list[str]:
    erased: list[str] = []
    written: list[Item] | None = None
    for _ in range(ATTEMPTS):
        head = exact_head(scope, None)
        # Of two processes' records the first stands, so ours is read back.
        if head is None or (written is not None and are_same(written, head.items)):
            return erased
        _refuse_if_pending(scope, head, ids)
        archive, outline = scope.archive(), head.served.outline
        staying, leaving = _parted(whole_history(head.items, archive, missing=[]), ids)
        if not leaving:
            return erased
        earlier = [*(summary.item for summary in summaries(head.items, archive)), outline and outline.summary]
        view = View.empty(scope).following(_without_stale_thinking(staying)).with_earlier_summaries(*earlier)
        view = shortened(view, CompactionRequest("erase", not head.has_ended), may_go_on=False)
        if commit(head, view, None, erases=True) is not None:
            erased, written = [identity for identity in map(id_of, leaving) if identity], view.stored
    raise RuntimeError(f"thread {scope.thread.id!r} keeps changing; erase when no run is under way")


def _parted(items: list[Item], ids: set[str]) -> tuple[list[Item], list[Item]]:
    """The messages that stay, and those that go: the ones with these `ids`, each with its tool group."""
    staying: list[Item] = []
    leaving: list[Item] = []
    for places in groups_of(items):
        group = items[places.start : places.stop]
        (staying if ids.isdisjoint(map(id_of, group)) else leaving).extend(group)
    return staying, leaving


def _refuse_if_pending(scope: Scope, head: Head, ids: set[str]) -> None:
    name, given = scope.settings.channel, values_of(head.saved).get(START)
    pending = [item for items in (written_to(name, given), *pending_lists(head.saved, name)) for item in items]
    if not is_finished(head.saved.checkpoint) and not ids.isdisjoint(map(id_of, pending)):
        raise RuntimeError(
            f"a task that waits in thread {scope.thread.id!r} holds these messages; finish its run first"
        )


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


def prune_as_it_goes(view: View, loaded: Name | None, steps: Sequence[int] | None) -> None:
    """Prune for `time_travel=False`, after a run that took these `steps` and began under the summary `loaded`."""
    scope = view.scope
    if scope.settings.time_travel or scope.namespace:
        return
    summary = view.summary
    # Parts lose their use only when the list is cleared, or an archived message is edited.
    sweep = bool(loaded and not (summary and view.archive.descends(summary.name, loaded)))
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
