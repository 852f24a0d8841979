"""What a user can ask for, of the thread's head or of the checkpoint that the config names."""

from collections.abc import Collection

from ..adapter.channels import is_finished, is_per_call, pending_lists, written_to
from ..adapter.names import START
from ..archive.folds import Clue, Sections
from ..archive.history import summaries, whole_history
from ..archive.records import Head
from ..archive.upkeep import live_namespaces, overwrite
from ..plan.cut import groups_of, request_in
from ..plan.messages import Item, are_same, id_of
from ..plan.providers import claude_thinking, unbound
from ..reports import Compaction, Status, logger
from .engine import Scope
from .gauge import Gauge
from .rest import Stop, commit, settle, view_of
from .shorten import ATTEMPTS, Occasion, goal_for, shorten, snapshot_of
from .threads import Loaded
from .view import View


def exact_head(scope: Scope, checkpoint_id: str | None) -> Head | None:
    head = scope.head(checkpoint_id)
    if head and not head.is_exact:
        raise RuntimeError(
            f"thread {scope.thread.id!r} is in a DeltaChannel whose reducer is unknown here, and a guess could show "
            "what that reducer removed; load the thread through its graph first, as graph.get_state does"
        )
    return head


def compact(scope: Scope, checkpoint_id: str | None) -> Compaction | None:
    try:
        view = settle(scope, Occasion("manual"), Stop(), checkpoint_id=checkpoint_id)
    except Exception as error:
        scope.report_fault("manual", error)
        raise
    return next(iter(view.reports), None) if view else None


def status(scope: Scope, checkpoint_id: str | None) -> Status | None:
    head = exact_head(scope, checkpoint_id)
    if head is None:
        return None
    view, policy = view_of(scope, head, Loaded()), scope.settings.policy
    gauge, summary = Gauge.of(view), view.summary
    goal = goal_for(view, Occasion("manual", not head.has_ended), gauge)
    assert goal, "a manual compaction always has a goal"
    snapshot, sections = snapshot_of(view, gauge), Sections.of(view.short, view.archive)
    previous, unread = snapshot.planner(scope, goal, sections, view.archive).unread() if sections.places else ("", [])
    return Status(
        messages=len(view.short),
        tokens=view.meter.listed,
        summary=summary.text(policy.prefix) if summary else None,
        over_trigger=gauge.load >= 1,
        tokens_to_summarize=sum(map(view.meter.size_of, unread)) + policy.counter.text(previous),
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
    """Claude signed the thinking of finished turns under another history than this one."""
    turn = request_in(items, running=False).start
    return [unbound(item) if i < turn and claude_thinking(item) else item for i, item in enumerate(items)]


def erase(scope: Scope, ids: Collection[str]) -> list[str]:
    """From the root graph's list and from each subgraph's that a later run may hand back. Each is one write."""
    thread = scope.thread
    if thread.runs:
        raise RuntimeError(f"a run on thread {thread.id!r} would bring the messages back; erase once it has ended")
    heads = live_namespaces(scope.store, thread.id)
    live = [s.config["configurable"]["checkpoint_ns"] for s in heads if not is_finished(s.checkpoint)]
    lasting = [name for s in heads if not is_per_call(name := s.config["configurable"]["checkpoint_ns"])]
    erased: dict[str, None] = {}
    thread.forget_plans()
    for namespace in sorted({"", scope.namespace, *live, *lasting}):
        erased |= dict.fromkeys(_erase_from(scope.within(namespace), {*ids, *erased}))
    scope.engine.forget(thread.id)
    if erased and not scope.store.can("prune"):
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
        view = View(scope, saves_at_once=False)
        staying, leaving = _parted(whole_history(head.items, view.archive, missing=[]), ids)
        if not leaving:
            return erased
        view.follow(_without_stale_thinking(staying))
        clues = [Clue(summary.item) for summary in summaries(head.items, view.archive)]
        view.remember(None, *clues, head.served.outline and head.served.outline.clue)
        shorten(view, Occasion("erase", not head.has_ended), may_go_on=False)
        if commit(scope, head, view, None, erases=True):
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
    name, given = scope.settings.channel, head.saved.checkpoint["channel_values"].get(START)
    pending = [item for items in (written_to(name, given), *pending_lists(head.saved, name)) for item in items]
    if not is_finished(head.saved.checkpoint) and not ids.isdisjoint(map(id_of, pending)):
        raise RuntimeError(
            f"a task that waits in thread {scope.thread.id!r} holds these messages; finish its run first"
        )
