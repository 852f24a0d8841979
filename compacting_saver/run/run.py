"""One run of one graph, joined: its nodes get the short view, and its checkpoints store it."""

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand

from ..adapter.channels import (
    is_delta,
    is_per_call,
    list_channel,
    live_list,
    written_to,
)
from ..adapter.loop import Loop
from ..adapter.names import DEEPAGENTS_EVENT, ERROR, PREVIOUS
from ..adapter.store import Write
from ..archive.folds import Clue
from ..archive.records import Served, as_write, check_of, check_record, outline_record
from ..plan.messages import Item
from ..reports import as_event
from .engine import Engine, Scope
from .gauge import Gauge, is_due
from .pruning import prune_as_it_goes
from .rest import Stop, settle_unasked
from .saves import InUse, Saves
from .shorten import Occasion, after_failure, ready_for, shorten
from .subgraphs import handed_up
from .tasks import Tasks
from .threads import Left, Loaded
from .timing import Input, Pace
from .unjoined import warn_of_channel
from .view import View


class Run:
    def __init__(self, scope: Scope, loop: Loop, loaded: Served | None, view: View | None) -> None:
        self.scope, self._loop, self._name = scope, loop, scope.settings.channel
        self.view = view or View(scope, saves_at_once=True)
        self.parent = run_in(scope.engine, scope.config, any_namespace=True) if scope.namespace else None
        self._loaded, self._loaded_id = loaded, loaded.saved.checkpoint["id"] if loaded else ""
        self._channel = list_channel(loop.specs, self._name)
        """The one that holds the list."""
        self._tasks = Tasks(self.view, loop, self._channel or self._name)
        self.saves = Saves(scope, self.view.fold, self._loaded_id)
        self._input, self._pace = Input(), Pace()
        self._step: tuple[int, str] | None = None
        """The number and the checkpoint of the last step that was prepared."""
        self._replaced_at = ""
        """The checkpoint after which the channel was last given the originals."""
        self._first_summary = self.view.summary
        self._has_handed_up = False
        self._failed_tokens = 0
        """The size of the list with which a subgraph failed."""
        self._check: Write | None = None
        """A delta channel's checksum. Every turn writes one, so an async run does that last, and needs no worker."""
        self.is_joined = True

    def join(self) -> None:
        step, end = (self._astep, self._aend) if self._loop.is_async else (self._sync_step, self._sync_end)
        self.scope.thread.runs.add(self)
        self._loop.join(self.scope.engine.key, self, step, end)

    # Before each step.

    def _sync_step(self) -> None:
        self._prepare()
        self._show()

    async def _astep(self) -> None:
        await self.scope.engine.attempt(self._prepare, may_wait=True)
        self._show()

    def _prepare(self) -> None:
        loop = self._loop
        if self._step is None and not loop.is_as_expected:
            self.is_joined = False
        if not self.is_joined or (self._step and self._step[0] == loop.step):
            return
        if self._channel and self._channel != PREVIOUS:  # an entrypoint is one step, and is compacted when it ends
            with self.scope.harmless():
                self._follow()
                self._advance()
        self._step = loop.step, loop.checkpoint_id

    def _follow(self) -> None:
        view, loaded, is_first = self.view, self._loaded, not self.view.items
        live, is_reordered = live_list(self._loop.channels, self._name), False
        left = self.scope.state.left if is_first and loaded and not loaded.is_replaced else None
        if left and (left.checkpoint_id, left.length) == (self._loaded_id, len(live)):
            view.begin_with(live, left.reading)
        elif is_reordered := view.follow(live):
            self._replace_list()
        if is_first and view.items and loaded:
            if loaded.overhead is not None:
                self.scope.thread.counts.compacted(view.items, loaded.overhead)
            view.remember(loaded.outline)
            self._first_summary = view.summary
        self._tasks.begin_step(live if is_reordered else None)

    def _replace_list(self) -> None:
        assert self._channel
        self._loop.replace(self._channel, list(self.view.items))
        self._replaced_at = self._loop.checkpoint_id

    def _advance(self) -> None:
        view, loop = self.view, self._loop
        if (given := loop.input) is not None:
            written = written_to(self._name, given) if self.parent or view.summary_in_state else []
            if (self.parent and view.become_copy_of(written)) or view.unfold_for(written):
                self._replace_list()
            self._input.is_coming(view.items)
            return
        self._input.has_come(view.items)
        gauge = Gauge.of(view)
        due = self._pace.due(gauge.load, view.job.seconds) if view.steps else 1.0
        if is_due(view, gauge, due) or ready_for(view):
            # What no model has answered stays as it is, since a node may yet redact it, until the window has no room.
            is_forced = gauge.fills_window and not loop.may_redact
            unanswered = 0 if is_forced else self._input.unanswered(view.items, loop.calls_model)
            shorten(view, Occasion(running=True, unanswered=unanswered), may_go_on=True, due=due)
        if self.scope.settings.auto_recall:
            self._tasks.recall()

    def _show(self) -> None:
        if not (self.is_joined and self._channel):
            return
        loop, view = self._loop, self.view
        if (view.fold, len(view.steps)) != self.saves.in_use[1:]:
            if len(view.steps) != self.saves.in_use.compactions and DEEPAGENTS_EVENT in loop.channels:
                loop.replace(DEEPAGENTS_EVENT, None)
            if not self.scope.settings.full_state:
                loop.snapshot(self._channel)
            self.saves.use(InUse(loop.checkpoint_id, view.fold, len(view.steps)))
        tasks = self._tasks
        loop.intercept(self.scope.engine.key, self, tasks.read if tasks.changes_reads else None, tasks.write)
        if view.reports:
            self._announce()

    def _announce(self) -> None:
        root = self
        while root.parent:
            root = root.parent
        while self.view.reports:
            root._loop.announce(as_event(self.view.reports.pop(0)), self._loop)

    def shorten_state(self) -> list[Item] | None:
        """For a node that wants the summary in the state: the list to write, or None."""
        settings = self.scope.settings
        if settings.full_state or not self._channel:
            return None
        with self.scope.harmless():
            shorten(self.view, Occasion(running=True), may_go_on=settings.background)
        self._announce()
        return self._tasks.for_the_state()

    # At the end.

    def _sync_end(self, error: BaseException | None) -> None:
        self._end(error)
        if self._check and not self.scope.thread.is_deleted:
            with self.scope.logging_faults("has no checksum of its list"):
                self.scope.store.saver.put_writes(*self._check)

    async def _aend(self, error: BaseException | None) -> None:
        await self.scope.engine.attempt(lambda: self._end(error), may_wait=True)
        if self._check and not self.scope.thread.is_deleted:
            with self.scope.logging_faults("has no checksum of its list"):
                await self.scope.store.saver.aput_writes(*self._check)

    def _end(self, error: BaseException | None) -> None:
        scope = self.scope
        # A run that is cancelled, or whose stream is dropped, waits for nothing. Its checkpoints are short already.
        if self.is_joined and (error is None or isinstance(error, Exception)):
            with scope.harmless():
                self._settle(error)
        scope.thread.runs.discard(self)
        if not scope.namespace:
            scope.thread.end_turn(self.view.short)
        self.is_joined = False

    def _settle(self, error: Exception | None) -> None:
        scope, view, loop = self.scope, self.view, self._loop
        is_finished = loop.is_finished or isinstance(error, ParentCommand)
        # Where a step was cut short, the channels may hold writes that its checkpoint does not.
        if self._channel and (not self._step or self._step[1] != loop.checkpoint_id or not view.items):
            self._follow()
        self._hand_up(is_finished)
        # A subgraph that will go on from a copy of its parent's list takes the parent's summary then.
        if is_finished and (is_per_call(scope.namespace) or (self.parent and view.is_copy_of(self.parent.view.short))):
            return
        if not view.items:
            warn_of_channel(scope, {name: c.get() for name, c in loop.channels.items() if c.is_available()})
        else:
            self._store_view(self._occasion(error, is_finished))
        first, first_step = self._first_summary, self._loaded.saved.metadata.get("step", 0) if self._loaded else 0
        prune_as_it_goes(scope, view, first and first.name, range(first_step, loop.step))

    def _hand_up(self, is_finished: bool) -> None:
        """Tell the parent how this graph's list was shortened, so that it can undo that in what it is handed."""
        if self.parent is None or self._has_handed_up:
            return
        steps, handed = handed_up(self.view, self.parent.view, is_finished)
        if handed:
            with self.scope.thread.writing:  # subgraphs may finish at the same time
                if self.parent.view.unfold_for(handed):
                    self.parent._replace_list()
        self._has_handed_up = True
        if steps:
            self.parent._tasks.subgraph_compacted(steps)

    def _occasion(self, error: Exception | None, is_finished: bool) -> Occasion:
        view = self.view
        if error and not isinstance(error, GraphBubbleUp):
            self.scope.store.will_block()
            view.meter.follow(view.short)
            tokens = max(view.meter.tokens, self._failed_tokens)
            failed_before = bool(self._loaded and any(w[1] == ERROR for w in self._loaded.saved.pending_writes or ()))
            if self.parent:
                self.parent._failed_tokens = tokens
            if occasion := after_failure(self.scope, error, tokens, failed_before):
                return occasion
        if is_finished or Gauge.of(view).load < 1:
            return Occasion()
        self._input.has_come(view.items)
        return Occasion(unanswered=self._input.unanswered(view.items, may_cut_results=True))

    def _store_view(self, occasion: Occasion) -> None:
        scope, view, saves, full_state = self.scope, self.view, self.saves, self.scope.settings.full_state
        is_stale = self._replaced_at == self._loop.checkpoint_id or not (full_state or saves.last_fold is view.fold)
        outline, summary = view.outline if full_state else None, view.summary or self._first_summary
        if (channel := self._channel) and saves.last_id and not scope.thread.is_deleted:
            at = scope.at(saves.last_id)
            if outline:
                scope.store.write(*as_write(at, outline_record(channel, outline), view.overhead))
            if is_delta(self._loop.channels[channel]) and not is_stale:
                self._check = as_write(at, check_record(channel, check_of(view.stored)))
        # A run that saved nothing may have an update in its channel that is still only a pending write.
        own = view if not self._loaded or saves.last_id != self._loaded_id else None
        stop = Stop(saves.last_id, own, saves.last_sends, Loaded(summary and Clue(summary.item), outline))
        settle_unasked(scope, view, occasion, is_stale, stop)
        if self._loop.is_finished and saves.last_fold is view.fold and not (is_stale or full_state):
            scope.state.left = Left(saves.last_id, len(view.short), view.meter.reading_of(view.short))


def run_in(engine: Engine, config: RunnableConfig, any_namespace: bool = False) -> Run | None:
    """The joined run that makes a save with this config; or, in `any_namespace`, the one whose task has it."""
    where = config["configurable"]
    run = where.get(engine.key)
    if not (isinstance(run, Run) and run.is_joined and run.scope.engine.shared is engine.shared):
        return None
    is_here = any_namespace or run.scope.namespace == where.get("checkpoint_ns", "")
    return run if is_here and run.scope.thread.id == str(where.get("thread_id")) else None
