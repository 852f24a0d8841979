"""Compaction from inside a run, where the new list goes into the graph's state and needs no record."""

import contextlib

from ..compaction import Compaction
from ..core.messages import Item
from ..storage.folds import Edit
from ..storage.history import summaries
from .compactor import Compactor
from .task import Task
from .threads import Occasion, Prepared

_SLACK = 1.2
"""With `background=True`, how far over the trigger a run goes on while its summary is being written."""


class InRun:
    def __init__(self, compactor: Compactor, items: list[Item], task: Task) -> None:
        """Shorten `items`. Whatever goes wrong, they stay a list that the run can go on with."""
        self.items = items
        self.reports: list[Compaction] = []
        self._compactor, self._task = compactor, task
        wait = not task.settings.background
        lock = task.desk.planning if wait else contextlib.nullcontext()
        with contextlib.suppress(Exception), task.reporting_failure(Occasion()), lock:
            self._shorten(wait)
            archive = task.archive()
            task.learn_edge(self.items, archive)
            if self.items is not items and not summaries(items, archive):
                task.conversation.for_resent_list = Prepared(Edit.between(items, self.items, archive), None)

    def _shorten(self, wait: bool) -> None:
        task, latest = self._task, self._task.desk.prepared
        for paid_for in (task.conversation.for_resent_list, latest):
            self._apply(paid_for if self._load() >= 1 else None)
        self._apply(task.prepare(self.items, None, wait, spare_lone=True))
        outrun = not wait and task.settings.summarizer is not None and self._load() >= _SLACK
        goal = task.goal(self.items, Occasion("outrun" if outrun else "trigger"), running=True)
        if not (goal and task.can_archive()):
            return
        if wait or outrun or not task.settings.summarizer:
            self._apply(task.prepare(self.items, goal, wait, spare_lone=True))
        else:
            self._compactor.start_on(task, self.items, goal, latest)

    def _load(self) -> float:
        trigger = self._task.trigger
        return trigger.load(self._task.meter.measure(self.items, trigger.counts_tokens))

    def _apply(self, prepared: Prepared | None) -> None:
        task, archive = self._task, self._task.archive()
        after = prepared and prepared.edit.applied(self.items, archive)
        if not (prepared and after):
            return
        task.desk.prepared = prepared
        with task.thread.writing:
            if task.thread.is_deleted or not prepared.edit.save(archive):
                return
            report = task.file_report(prepared, self.items, after)
        task.meter.compacted(after, task.meter.overhead)
        self.items = after
        if report:
            self.reports.append(report)
            task.reporter.announce(report)
