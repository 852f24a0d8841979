"""What a user can ask for, on the thread's head or on the checkpoint that the config names."""

from ..compaction import Compaction, Status
from ..core.memo import Memo
from ..storage.folds import Sections
from ..storage.pages import whole_history
from ..storage.records import make_record, overwrite
from .commits import ATTEMPTS, Outcome, commit
from .reports import read_reports
from .task import Task
from .threads import Occasion

_MANUAL = Occasion("manual")


def compact_now(task: Task, checkpoint_id: str | None) -> Compaction | None:
    with task.desk.planning, task.reporting_failure(_MANUAL):
        for _ in range(ATTEMPTS):
            head = task.head(checkpoint_id)
            if head is None or not (task.can_rebuild(head) and task.can_archive()):
                break
            goal = task.goal(task.tidied(head.items).items, _MANUAL, head.is_running)
            prepared = task.prepare(head.items, goal, wait=True)
            if prepared is None:
                break
            task.desk.prepared = prepared
            outcome, _items, report = commit(task, prepared, on_request=True, checkpoint_id=checkpoint_id)
            if outcome is not Outcome.STALE:
                return report
    return None


def restore(offline: bool, task: Task, checkpoint_id: str | None) -> int:
    thread = task.thread
    with task.desk.planning:
        task.desk.prepared, task.desk.memo, task.conversation.for_resent_list = None, Memo(), None
        for _ in range(ATTEMPTS):
            head = task.head(checkpoint_id)
            originals = whole_history(head.items, task.archive()) if head else []
            if head is None or originals == head.items:
                return len(originals)
            if not head.is_exact(task.store):
                raise RuntimeError(
                    f"thread {thread.id!r} has an unknown DeltaChannel reducer; call graph.get_state first"
                )
            if not task.archive().orders_by_id() and (checkpoint_id or not offline):
                raise RuntimeError(
                    f"{type(task.store.saver).__name__} takes the last checkpoint put for the latest, so restore could "
                    "hide a newer turn; stop the application, name no checkpoint_id, and pass offline=True"
                )
            record = make_record(task.store, head.saved, head.slot, task.settings.channel, [], originals, 0)
            with thread.writing:
                latest = task.head(checkpoint_id)
                if latest and latest.saved.checkpoint["id"] == head.saved.checkpoint["id"]:
                    overwrite(task.store, latest.saved, record)
                    task.conversation.head = ""
                    return len(originals)
    raise RuntimeError(f"thread {thread.id!r} keeps changing; restore it when no run is under way")


def compactions(task: Task, _checkpoint_id: str | None) -> list[Compaction]:
    return read_reports(task.archive(), task.conversation.namespace)


def status(task: Task, checkpoint_id: str | None) -> Status | None:
    head, archive = task.head(checkpoint_id), task.archive()
    if head is None:
        return None
    items = task.tidied(head.items, archive).items
    goal, sections = task.goal(items, _MANUAL, head.is_running), Sections.of(items, archive)
    assert goal, "a manual compaction always has a goal"
    size = task.meter.measure(head.items)
    previous, unread = task.planner(sections, archive, goal).unread()
    return Status(
        messages=size.messages,
        tokens=size.tokens - task.meter.overhead,
        summary=task.summary(sections) or None,
        over_trigger=goal.trigger.load(size) >= 1,
        tokens_to_summarize=sum(task.meter.sizes(unread)) + task.settings.policy.counter.text(previous),
    )
