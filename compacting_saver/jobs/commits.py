"""The writes of a compaction. Each looks at the store again first, since the thread may have moved on or gone."""

import enum
from typing import NamedTuple

from ..compaction import Compaction
from ..core.messages import Item
from ..storage.archive import is_private
from ..storage.folds import Sections
from ..storage.history import summary_text
from ..storage.records import make_record, would_be_undone, write_record
from ..storage.rest import is_at_rest
from ..storage.store import address
from .task import Task
from .threads import Prepared

ATTEMPTS = 4
"""A compaction may go stale while it is written, or leave the list over the trigger if it was begun early."""


class Outcome(enum.Enum):
    STORED = enum.auto()
    NOT_YET = enum.auto()
    """The head cannot take a record now. The next rest point may."""
    STALE = enum.auto()
    """The list no longer begins as it did."""


class Committed(NamedTuple):
    outcome: Outcome
    items: list[Item]
    report: Compaction | None = None


def commit(task: Task, prepared: Prepared, on_request: bool = False, checkpoint_id: str | None = None) -> Committed:
    """The archive first, then the record: a crash in between leaves the thread as it was."""
    archive = task.archive()
    with task.thread.writing:
        head = None if task.thread.is_deleted else task.head(checkpoint_id)
        after = head and prepared.edit.applied(head.items, archive)
        if not (head and after):
            return Committed(Outcome.STALE, [])
        task.meter.measure(head.items)  # for the overhead that the latest reply shows
        overhead = task.meter.overhead
        record = make_record(task.store, head.saved, head.slot, task.settings.channel, head.items, after, overhead)
        if not (on_request or is_at_rest(head.saved)) or would_be_undone(head.saved, record):
            return Committed(Outcome.NOT_YET, head.items)
        if not prepared.edit.save(archive):
            task.desk.prepared = None
            return Committed(Outcome.STALE, [])
        write_record(task.store, head.saved, record)
        report = task.file_report(prepared, head.items, after)
        _undo_if_deleted(task)
    task.meter.compacted(after, overhead)
    task.learn_edge(after, archive)
    task.conversation.load_when_due = None
    if report:
        task.reporter.announce(report)
    return Committed(Outcome.STORED, after, report)


def keep_late_summary(task: Task, prepared: Prepared) -> None:
    """A catch-up that a newer draft has overtaken is stored beside its part, so that the backlog still shrinks."""
    archive = task.archive()
    sections = Sections.of(prepared.edit.replacement, archive)
    with task.thread.writing:
        if sections.name and not (sections.name.draft or task.thread.is_deleted) and archive.has(sections.name.key):
            archive.save_summary(sections.name.key, summary_text(sections.summary[0], task.settings.policy.prefix))
            _undo_if_deleted(task)


def _undo_if_deleted(task: Task) -> None:
    """Another process may have deleted the thread since our last look, and our writes must not outlive it.

    A head that is not found proves nothing, as a replica may lag. A listing that shows our writes and no others does.
    """
    if not task.store.get(address(task.thread.id, task.conversation.namespace)):
        left = task.store.list(task.thread.id)
        if left and all(map(is_private, left)):
            task.store.delete_thread(task.thread.id)
