"""What happens when a joined run's loop calls us: before each step, and after the last save."""

from functools import partial
from typing import NamedTuple

from langgraph.errors import GraphBubbleUp, ParentCommand

from ..adapter.channels import is_delta, is_per_call, written_to
from ..adapter.names import PREVIOUS
from ..adapter.tasks import opts_out
from ..archive.history import summary_of, unfolding
from ..archive.known import known_in_archive
from ..archive.records import Outline, as_write, check_of, remark
from ..plan.limits import BOUND
from ..plan.standins import origin_of
from .between import Stopped, compact_after_stop, prune_as_it_goes
from .run import Run
from .shorten import CompactionRequest, Gauge, is_due
from .tasks import Task, task_in
from .unjoined import warn_of_channel, warn_of_unjoined
from .view import View


class _Look(NamedTuple):
    """What the reading half has found. Each is None if a fault kept it from being found."""

    view: View | None = None
    gauge: Gauge | None = None


class Steps:
    def __init__(self, run: Run) -> None:
        self._run, self._scope, self._loop = run, run.scope, run.loop
        self._parent_task = task_in(run.scope.engine, run.scope.config) if run.scope.namespace else None
        """The parent's task that runs this subgraph."""
        self._tasks: dict[str, Task] = {}
        """Those of the step under way."""
        self._step: tuple[int, str] | None = None
        """The number of that step, and the id of the checkpoint before it."""
        self._error: BaseException | None = None
        """What ended the run."""

    def join(self) -> None:
        step, end = (self._astep, self._aend) if self._loop.is_async else (self._sync_step, self._sync_end)
        self._scope.state.opted_out = [name for name, spec in self._loop.node_specs.items() if opts_out(spec)]
        self._loop.join(self._scope.engine.key, self._run, step, end)

    # Before each step. The loop also calls us when a task starts another in the middle of a step.

    def _sync_step(self) -> None:
        if self._begins_step() and (threshold := self._act_on(self._look())):
            self._run.shorten(threshold)
        self._start_tasks()

    async def _astep(self) -> None:
        engine = self._scope.engine
        if self._begins_step() and (threshold := self._act_on(await engine.read(self._look))):
            await engine.off_loop(partial(self._run.shorten, threshold), may_wait=True)
        self._start_tasks()

    def _begins_step(self) -> bool:
        """Whether this is a new step, of a graph whose list can be shortened inside a run."""
        run, loop = self._run, self._loop
        if self._step is None:
            run.enter()
        if not run.is_joined or (self._step and self._step[0] == loop.step):
            return False
        self._step = loop.step, loop.checkpoint_id
        run.learn()
        return run.channel not in ("", PREVIOUS)  # an entrypoint is one step, and is compacted when it ends

    def _look(self, is_at_end: bool = False) -> _Look:
        """The view of the channel's list as it is now, and how full that is. This only reads."""
        run, view, look = self._run, self._run.view, _Look()
        with self._scope.reporting_faults():
            for task in self._tasks.values():
                view = task.update(view)
            view = view.following(run.live)
            if run.loaded and not run.input.has_begun:
                view = view.with_outline(run.loaded.outline)
                if run.loaded.overhead is not None:
                    self._scope.thread.counts.compacted(view.items, run.loaded.overhead)
            if (given := None if is_at_end else self._loop.input) is not None:
                written = written_to(self._scope.settings.channel, given)
                return _Look((self._parent_task and view.with_parents_summary(written)) or view.unfolded_for(written))
            look = _Look(view)  # which is still of use if a counter of the user's fails
            return _Look(view, Gauge.of(view))
        return look

    def _act_on(self, look: _Look) -> float | None:
        self._run.models.have_succeeded([task.node for task in self._tasks.values()])
        self._tasks = {}
        with self._scope.logging_faults("met a bug in compacting_saver, and was not compacted at this step"):
            return self._run.begin_step(*look)
        return None

    def _start_tasks(self) -> None:
        with self._scope.logging_faults("met a bug in compacting_saver, so its nodes got the whole list"):
            for task_id, node in self._loop.nodes() if self._run.is_joined else ():
                if task_id not in self._tasks:
                    self._start(task_id, Task(self._run, node))

    def _start(self, task_id: str, task: Task) -> None:
        if self._tasks.setdefault(task_id, task) is task:  # two threads may get here, and the first wins
            task.start()
            if self._run.view.fold.before and task.node.has_unknown_reader:
                warn_of_unjoined(self._scope)  # its tools may be reading the whole list

    # After the last save.

    def _sync_end(self, error: BaseException | None) -> None:
        try:
            if self._may_wrap_up(error) and self._has_work_left(self._look_at_end()):
                self._wrap_up()
        finally:
            self._run.leave()

    async def _aend(self, error: BaseException | None) -> None:
        engine = self._scope.engine
        try:
            if self._may_wrap_up(error) and self._has_work_left(await engine.read(self._look_at_end)):
                await engine.off_loop(self._wrap_up, may_wait=True)
        finally:
            self._run.leave()

    def _may_wrap_up(self, error: BaseException | None) -> bool:
        """A run that is cancelled, or whose stream is dropped, waits for nothing. Its checkpoints are short already."""
        self._error = error
        self._run.learn()
        return self._run.is_joined and (error is None or isinstance(error, Exception))

    @property
    def _was_cut_short(self) -> bool:
        """The last step did not finish, so the channel may hold writes that its checkpoint does not."""
        return bool(self._step and self._step[1] == self._loop.checkpoint_id and self._run.view.items)

    @property
    def _is_finished(self) -> bool:
        return self._loop.is_finished or isinstance(self._error, ParentCommand)

    @property
    def _is_delta(self) -> bool:
        return is_delta(self._loop.specs.get(self._run.channel))

    @property
    def _refused(self) -> Task | None:
        """The task that ended the run, if a model refused its request and a shorter list may cure that."""
        has_failed = self._error and not isinstance(self._error, GraphBubbleUp)
        return next((task for task in self._tasks.values() if task.overflow), None) if has_failed else None

    def _look_at_end(self) -> _Look:
        return _Look(self._run.view) if self._was_cut_short else self._look(is_at_end=True)

    def _has_work_left(self, look: _Look) -> bool:
        """Use what was found. False after most turns, which leave a list under the trigger that is stored as it is."""
        run, scope, (view, gauge) = self._run, self._scope, look
        with scope.logging_faults("met a bug in compacting_saver, and was not compacted at the end of a run"):
            if view is None:
                return False
            run.end_with(view, rewrites_state=not self._was_cut_short)
            if not view.items:
                warn_of_channel(scope, self._loop.values)
            if self._step is None and len(self._loop.steps) > 1 and gauge and gauge.load > BOUND:
                warn_of_unjoined(scope)  # the loop took steps, and never called us
            is_usual = self._is_finished and not (self._error or self._parent_task) and scope.settings.time_travel
            has_more_to_store = run.is_unsaved or run.has_early_summary or scope.settings.full_state or self._is_delta
            return not is_usual or has_more_to_store or gauge is None or is_due(view, gauge)
        return False

    def _wrap_up(self) -> None:
        run, view, parent = self._run, self._run.view, self._parent_task
        with self._scope.reporting_faults():
            if parent:
                self._report_to(parent)
            if self._is_finished and is_per_call(self._scope.namespace):
                return  # nothing will load its list again
            self._write_remark()
            # A subgraph that goes on from a copy of its parent's list takes the parent's summary at its next call.
            if view.items and not (self._is_finished and parent and view.extends(parent.view.short)):
                # A run that saved nothing may have an update in its channel that is still only a pending write.
                has_saved = not (run.loaded and run.saves.last_id == run.loaded.saved.checkpoint["id"])
                stopped = Stopped(view, run.saves.last_id, has_saved, run.saves.last_sends)
                compact_after_stop(stopped, self._wanted(), run.is_unsaved)
            steps = range(self._loop.steps.start - 1, self._loop.step)  # with the step of the loaded checkpoint
            prune_as_it_goes(view, run.first_summary, steps)

    def _report_to(self, parent: Task) -> None:
        """Tell the task that called this subgraph what was done to its list, and learned of the models."""
        view, settings = self._run.view, self._scope.settings
        given = written_to(settings.channel, self._loop.given)
        is_copy = view.origin == parent.view.origin
        if is_copy:
            parent.habits.inside = self._run.models.seen()
        if not self._is_finished:
            parent.subgraph_failed(self._refused.overflow if self._refused and is_copy else None)
            return
        folds, known = [view.fold, self._run.recalled], []
        if given and origin_of(given) == view.origin:
            theirs, in_state = summary_of(given, view.archive), view.summary_in_state
            if in_state and in_state.name != (theirs and theirs.name):  # it was resumed, or has `saver.node()`
                # The parent may have a later summary by now. A state without one takes only the originals back.
                folds.insert(0, unfolding(view.items, view.archive, like=given if parent.view.summary_in_state else ()))
            known = known_in_archive(view.short, view.archive, settings.policy.prefix, like=given)
        parent.subgraph_ended(folds, known)

    def _write_remark(self) -> None:
        """Store what a reader of the last checkpoint cannot work out without this run."""
        run, view, scope, refused = self._run, self._run.view, self._scope, self._refused
        # After a trial that failed too, or a refusal that is dealt with now, the count starts again.
        is_unexplained = refused and refused.overflow and not (refused.overflow.is_certain or refused.trial)
        handover = run.models.handover(refused.node.name if refused and is_unexplained else "")
        record = remark(
            run.channel,
            outline=self._outline(),
            check=check_of(view.stored) if self._is_delta and not run.is_unsaved else None,
            handover=handover if run.channel and not self._is_finished else None,
        )
        if record and run.saves.last_id and not scope.thread.is_deleted:
            overhead = view.overhead if "outline" in record else 0
            scope.store.write(*as_write(scope.at(run.saves.last_id), record, overhead))

    def _outline(self) -> Outline | None:
        """To make one takes a look at every message, so the one that was loaded is used if it is of the same fold."""
        view, loaded = self._run.view, self._run.loaded.outline if self._run.loaded else None
        return loaded if loaded and loaded.sources is view.fold.sources else view.outline

    def _wanted(self) -> CompactionRequest:
        run, overflow = self._run, self._refused and self._refused.overflow
        wanted = CompactionRequest(asked=run.input.asked, takes_early_summary=run.has_early_summary)
        if self._is_finished:
            return wanted
        if overflow and overflow.is_certain:
            return wanted._replace(reason="overflow", overflow=overflow)
        return wanted._replace(unanswered=run.input.unanswered(run.view.items, may_cut_results=False))
