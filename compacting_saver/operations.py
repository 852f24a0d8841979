"""What a user can ask for: `history`, `search`, `compact`, `status`, `restore` and `erase`.

A `checkpoint_id` in the config names a past point. Without one, each works on the thread as it is now.
"""

import copy
from collections.abc import Iterable

from .adapter.channels import is_finished, pending_lists, written_to
from .adapter.checkpoints import values_of, will_be_loaded
from .adapter.names import START
from .archive.history import summaries, whole_history
from .archive.records import Head, served
from .archive.upkeep import heads_of, overwrite
from .plan.cut import groups_of, request_in
from .plan.messages import Item, are_same, id_of
from .plan.providers import claude_thinking, unbound
from .reports import Compaction, Status, from_log, logger
from .run.between import commit, compact_head, view_of
from .run.engine import Scope
from .run.shorten import ATTEMPTS, CompactionRequest, Gauge, planning_for, shortened
from .run.view import View


class UnknownReducerError(RuntimeError):
    """A delta channel's list cannot be told for sure without its graph."""


def _exact_head(scope: Scope, checkpoint_id: str | None) -> Head | None:
    head = scope.head(checkpoint_id)
    if head and not head.is_exact:
        raise UnknownReducerError(
            f"thread {scope.thread.id!r} is in a DeltaChannel whose reducer is unknown here, and a guess could show "
            "what that reducer removed; load the thread through its graph first, as graph.get_state does"
        )
    return head


def _list_of(scope: Scope) -> tuple[list[Item], object]:
    """The list, and a value that changes whenever it does. A node gets its run's, which the store may not have yet."""
    if not scope.named_id and scope.is_in_task and (live := scope.callers_list()):
        return live, object()
    head = _exact_head(scope, scope.named_id)
    return (head.items, head.version) if head else ([], None)


def history(scope: Scope, limit: int | None, before: str | None, skip_missing: bool) -> list[Item]:
    _check_limit(0 if limit is None else limit)
    (items, version), missing = _list_of(scope), list[str]() if skip_missing else None
    if limit is None and before is None:
        return whole_history(items, scope.archive(), missing)
    return scope.engine.shared.pager.page(items, version, scope.archive(), limit, before, missing) if items else []


def guessed_history(scope: Scope) -> list[Item]:
    """`history`, taking an unknown reducer to merge by id. It may hold what that reducer removed, so never show it."""
    head = scope.head(scope.named_id)
    return whole_history(head.items, scope.archive()) if head else []


def search(scope: Scope, query: str, limit: int) -> list[Item]:
    _check_limit(limit)
    if not isinstance(query, str):
        raise TypeError(f"query={query!r} must be text")
    found = scope.engine.shared.searcher.search(_list_of(scope)[0], scope.archive(), query, limit)
    if found.missing:
        message = "Thread %r has lost %d of its archive's parts, so search covers only what is left."
        scope.reporter.warn_once(f"missing {scope.thread.id}", message, scope.thread.id, len(found.missing))
    return [copy.deepcopy(hit.item) for hit in found.hits]


def _check_limit(limit: object) -> None:
    if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
        raise ValueError(f"limit={limit!r} must be a whole number, 0 or more")


def compact(scope: Scope) -> Compaction | None:
    try:
        done = compact_head(scope, CompactionRequest("manual"), checkpoint_id=scope.named_id)
    except Exception as error:
        scope.report_fault("manual", error)
        raise
    if not done and (head := scope.head(scope.named_id)) and head.is_exact:
        raise RuntimeError(f"thread {scope.thread.id!r} keeps changing; compact it when no run is under way")
    return next(iter(done.reports), None) if done else None


def compactions(scope: Scope) -> list[Compaction]:
    return from_log(scope.archive().read_log(), scope.thread.id, scope.namespace)


def short_list(scope: Scope) -> list[Item]:
    head = _exact_head(scope, scope.named_id)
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
    view = view_of(scope, head)
    fold = found.seen and found.seen.fold_of(view.items)
    return view.with_fold(fold) if fold else view


def status(scope: Scope) -> Status | None:
    head = _exact_head(scope, scope.named_id)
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


def restore(scope: Scope, offline: bool) -> int:
    thread, name, checkpoint_id = scope.thread, scope.settings.channel, scope.named_id
    thread.forget_plans()
    for _ in range(ATTEMPTS):
        head, archive = _exact_head(scope, checkpoint_id), scope.archive()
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


def erase(scope: Scope, ids: Iterable[str] | str) -> list[str]:
    """Erase from the root graph's list, and from each subgraph's that a later run may hand back."""
    thread, named = scope.thread, list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    if not all(isinstance(each, str) for each in named):
        raise TypeError("ids must be a list of message ids, such as [message.id]")
    if scope.named_id and (head := scope.head()) and head.version[0] != scope.named_id:
        raise ValueError(f"erase works on the thread as it is now; leave checkpoint_id={scope.named_id!r} out")
    if thread.runs:
        raise RuntimeError(f"a run on thread {thread.id!r} would bring the messages back; erase once it has ended")
    heads = heads_of(scope.store.verbatim().everything_in(thread.id))
    namespaces = sorted({"", scope.namespace, *(name for name, saved in heads.items() if will_be_loaded(saved, heads))})
    for namespace in namespaces:  # so that a refusal leaves all of them as they were
        if head := _exact_head(scope.within(namespace), None):
            _refuse_if_pending(scope, head, set(named))
    erased: dict[str, None] = {}
    thread.forget_plans()
    for namespace in namespaces:
        erased |= dict.fromkeys(_erase_from(scope.within(namespace), {*named, *erased}))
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
        head = _exact_head(scope, None)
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
