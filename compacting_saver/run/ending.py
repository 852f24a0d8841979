"""What a joined run has left to do after its last save. It reads the run's state, and changes none of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from langgraph.errors import GraphBubbleUp, ParentCommand

from ..adapter.channels import is_delta, is_per_call, written_to
from ..adapter.loop import Loop
from ..archive.history import Summary, summary_of, unfolding
from ..archive.known import known_in_archive
from ..archive.records import Outline, Served, as_write, check_of, check_record, handover_record, outline_record
from ..plan.cut import Input
from ..plan.fold import Fold
from ..plan.standins import origin_of
from .between import Stopped, compact_after_stop
from .models import GraphModels
from .requests import prune_as_it_goes
from .saves import Saves
from .shorten import CompactionRequest, Gauge, is_due
from .tasks import Task
from .threads import Loaded
from .view import View


@dataclass(frozen=True)
class Ending:
    """A run as it stands when its loop has ended. `Run` explains the fields that it has too."""

    view: View
    gauge: Gauge | None
    recalled: Fold
    loop: Loop
    channel: str
    loaded: Served | None
    first_summary: Summary | None
    saves: Saves
    models: GraphModels
    tasks: Sequence[Task]
    caller: Task | None
    error: BaseException | None
    input: Input
    is_unsaved: bool
    """The view has changed since the list was last saved."""
    has_early_summary: bool

    @property
    def has_work(self) -> bool:
        """False after most turns, which leave a list under the trigger that is stored as it is."""
        settings = self.view.scope.settings
        is_usual = self._is_finished and not (self.error or self.caller) and settings.time_travel
        has_more_to_store = self.is_unsaved or self.has_early_summary or settings.full_state or self._is_delta
        return not is_usual or has_more_to_store or self.gauge is None or is_due(self.view, self.gauge)

    def wrap_up(self) -> None:
        view, scope, caller = self.view, self.view.scope, self.caller
        with scope.harmless():
            if caller:
                self._report_to(caller)
            if self._is_finished and is_per_call(scope.namespace):
                return  # nothing will load its list again
            self._write_records()
            # A subgraph that goes on from a copy of its parent's list takes the parent's summary at its next call.
            if view.items and not (self._is_finished and caller and view.extends(caller.view.short)):
                compact_after_stop(view, self._wanted(), self.is_unsaved, self._stopped())
            steps = range(self.loop.steps.start - 1, self.loop.step)  # from that of the checkpoint that it loaded
            prune_as_it_goes(view, self.first_summary and self.first_summary.name, steps)

    @property
    def _is_finished(self) -> bool:
        return self.loop.is_finished or isinstance(self.error, ParentCommand)

    @property
    def _is_delta(self) -> bool:
        return is_delta(self.loop.specs.get(self.channel))

    @property
    def _refused(self) -> Task | None:
        """The task that ended the run, if a model refused its request and a shorter list may cure that."""
        has_failed = self.error and not isinstance(self.error, GraphBubbleUp)
        return next((task for task in self.tasks if task.overflow), None) if has_failed else None

    def _report_to(self, caller: Task) -> None:
        """Tell the task that called this subgraph what was done to its list, and learned of the models."""
        view, settings = self.view, self.view.scope.settings
        given = written_to(settings.channel, self.loop.given)
        is_copy = view.origin == caller.view.origin
        if is_copy:
            caller.habits.inside = self.models.seen()
        if not self._is_finished:
            caller.subgraph_failed(self._refused.overflow if self._refused and is_copy else None)
            return
        folds, known = [view.fold, self.recalled], []
        if given and origin_of(given) == view.origin:
            theirs, in_state = summary_of(given, view.archive), view.summary_in_state
            if in_state and in_state.name != (theirs and theirs.name):  # it was resumed, or has `saver.node()`
                # The parent may have a later summary by now. A state without one takes only the originals back.
                folds.insert(0, unfolding(view.items, view.archive, like=given if caller.view.summary_in_state else ()))
            known = known_in_archive(view.short, view.archive, settings.policy.prefix, like=given)
        caller.subgraph_ended(folds, known)

    def _write_records(self) -> None:
        """Store what a reader of the last checkpoint cannot work out without this run."""
        view, scope, refused, records = self.view, self.view.scope, self._refused, []
        if outline := self._outline():
            records.append(outline_record(self.channel, outline))
        if self._is_delta and not self.is_unsaved:
            records.append(check_record(self.channel, check_of(view.stored)))
        # After a trial that failed too, or a refusal that is dealt with now, the count starts again.
        is_unexplained = refused and refused.overflow and not (refused.overflow.is_certain or refused.trial)
        handover = self.models.handover(refused.node.name if refused and is_unexplained else "")
        if self.channel and handover and not self._is_finished:
            records.append(handover_record(self.channel, handover))
        for record in records if self.saves.last_id and not scope.thread.is_deleted else ():
            overhead = view.overhead if "outline" in record else 0
            scope.store.write(*as_write(scope.at(self.saves.last_id), record, overhead))

    def _outline(self) -> Outline | None:
        """To make one takes a look at every message, so the one that was loaded is used if it is of the same fold."""
        fold, loaded = self.view.fold, self.loaded.outline if self.loaded else None
        if not (self.view.scope.settings.full_state and fold.before):
            return None
        return loaded if loaded and loaded.sources is fold.sources else Outline.of(fold)

    def _wanted(self) -> CompactionRequest:
        if self._is_finished:
            return CompactionRequest(asked=self.input.asked)
        overflow, asked = self._refused and self._refused.overflow, self.input.asked
        if overflow and overflow.is_certain:
            return CompactionRequest("overflow", overflow=overflow, asked=asked)
        return CompactionRequest(unanswered=self.input.unanswered(self.view.items, may_cut_results=False), asked=asked)

    def _stopped(self) -> Stopped:
        saves, summary = self.saves, self.view.summary or self.first_summary
        # A run that saved nothing may have an update in its channel that is still only a pending write.
        own = None if self.loaded and saves.last_id == self.loaded.saved.checkpoint["id"] else self.view
        loaded = Loaded(summary and summary.item, self._outline())
        return Stopped(saves.last_id, own, saves.last_sends, loaded, self.view.known, self.has_early_summary)
