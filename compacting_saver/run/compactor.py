"""Compacts a joined run's list: its nodes get the short view, and its checkpoints store it."""

from collections.abc import Callable
from typing import Any

from langgraph.errors import GraphBubbleUp, ParentCommand

from ..adapter.channels import is_per_call, live_list, written_to
from ..adapter.loop import Loop
from ..adapter.names import DEEPAGENTS_EVENT, ERROR
from ..archive.folds import Clue
from ..archive.records import Served, as_write, outline_record
from ..plan.messages import Item
from ..reports import as_event
from .gauge import Gauge, is_due
from .pruning import prune_as_it_goes
from .rest import Stop, settle_unasked
from .saves import InUse, Saves
from .shorten import Occasion, after_failure, ready_for, shorten
from .subgraphs import handed_up
from .tasks import Tasks
from .threads import Loaded
from .timing import Input, Pace
from .unjoined import warn_of_channel
from .view import View


class Compactor:
    def __init__(
        self, view: View, loop: Loop, loaded: Served | None, saves: Saves, given: Input, parent: "Compactor | None"
    ) -> None:
        self.view, self._loop, self._saves, self._input, self.parent = view, loop, saves, given, parent
        self.scope, self._name = view.scope, view.scope.settings.channel
        self._loaded, self._channel = loaded, saves.channel
        self.tasks, self._pace = Tasks(view, loop, self._channel or self._name), Pace()
        self._replaced_at = ""
        """The checkpoint after which the channel was last given the originals."""
        self._first_summary = view.summary
        self._has_handed_up = False
        self._failed_tokens = 0
        """The size of the list with which a subgraph failed."""
        if view.fold.before:
            saves.use(InUse("", view.fold, 0))

    # Before each step.

    def prepare(self) -> None:
        self._follow()
        self._advance()

    def _follow(self) -> None:
        view, loaded, is_first = self.view, self._loaded, not self.view.items
        live, is_reordered = live_list(self._loop.channels, self._name), False
        may_be_as_left = is_first and loaded and not loaded.is_replaced
        if left := may_be_as_left and self.scope.state.left_at(self._saves.loaded_id, live):
            view.begin_with(live, left.reading)
        elif is_reordered := view.follow(live):
            self._replace_list()
        if is_first and view.items and loaded:
            if loaded.overhead is not None:
                self.scope.thread.counts.compacted(view.items, loaded.overhead)
            view.remember(loaded.outline)
            self._first_summary = view.summary
        self.tasks.begin_step(live if is_reordered else None)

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
            self.tasks.recall()

    def show(self) -> Callable[[Any, bool], Any] | None:
        """Put the view in use. Returns what this step's tasks have to read their state through, if anything."""
        assert self._channel
        loop, view = self._loop, self.view
        if (view.fold, len(view.steps)) != self._saves.in_use[1:]:
            if len(view.steps) != self._saves.in_use.compactions and DEEPAGENTS_EVENT in loop.channels:
                loop.replace(DEEPAGENTS_EVENT, None)
            if not self.scope.settings.full_state:
                loop.snapshot(self._channel)
            self._saves.use(InUse(loop.checkpoint_id, view.fold, len(view.steps)))
        self._announce()
        return self.tasks.read if self.tasks.changes_reads else None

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
        return self.tasks.for_the_state()

    # At the end.

    def settle(self, error: Exception | None, is_cut_short: bool) -> None:
        """After the last save. The list of a step that `is_cut_short` is the one that the step began with."""
        scope, view, loop = self.scope, self.view, self._loop
        is_finished = loop.is_finished or isinstance(error, ParentCommand)
        if self._channel and not (is_cut_short and view.items):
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
            self.parent.tasks.subgraph_compacted(steps)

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
        scope, view, saves, full_state = self.scope, self.view, self._saves, self.scope.settings.full_state
        is_stale = self._replaced_at == self._loop.checkpoint_id or not (full_state or saves.last_fold is view.fold)
        outline, summary = view.outline if full_state else None, view.summary or self._first_summary
        if self._channel and outline and saves.last_id and not scope.thread.is_deleted:
            record = outline_record(self._channel, outline)
            scope.store.write(*as_write(scope.at(saves.last_id), record, view.overhead))
        if not is_stale:
            saves.vouch_for(self._loop.channels, view.stored)
        # A run that saved nothing may have an update in its channel that is still only a pending write.
        own = view if not self._loaded or saves.last_id != saves.loaded_id else None
        stop = Stop(saves.last_id, own, saves.last_sends, Loaded(summary and Clue(summary.item), outline))
        settle_unasked(scope, view, occasion, is_stale, stop)
        if self._loop.is_finished and saves.last_fold is view.fold and not (is_stale or full_state):
            scope.state.leave(saves.last_id, view.short, view.meter)
