"""One run of one graph, from its first step to its end. This file holds the run's state, and only it sets the view.

How it works

A graph keeps its messages in a channel, and inside a run we leave that channel alone. So routers, streams and the
result see what they would see on the bare saver. What we change is what the tasks read, and what the checkpoints
store: both get the short list. `Run.view` holds the two lists, and the fold that leads from the one to the other.

`loading.load` makes a `Run` when LangGraph loads the checkpoint, and `steps.Steps` hooks it into the run's loop. From
then on it is called at three moments:

1. Before each step. `Steps` follows the channel's list and measures it, and `Run.begin_step` takes that view. If a
   compaction is due, `Run.shorten` begins one on a worker, takes one that is ready, or at the bound waits for it. Then
   each node gets a `Task` around it, which hands it the short list and turns any stand-in that it writes back into the
   originals. It also watches the node's model calls, from which `GraphModels` learns the window, and runs a refused
   step again where that is safe.
2. At each save, which may come many steps late. `Saves` puts in the short list that the nodes had at that step.
3. After the last save. `Steps` tells a parent graph what we did to its list. If the list is still over the trigger, it
   is compacted once more, into a record on the last checkpoint (`between.py`).

A node that changes its short list in place has the change repeated on the channel's. Beyond that, there is one case in
which we change the channel. A run loads the short list, so the channel may hold a summary. If something then writes the
id of a message that this summary stands for, the channel is given the originals, so that the graph's own reducer can
edit or remove the message. The list is folded again at the next step.

Sync and async

Loading, each step, each task's end and the run's end have a half that reads and a half that acts. An async run tries
the reading half on the event loop, where it seldom needs the store. If it does, it raises `WouldBlock` and is begun
again on a worker. That is safe because a `View` cannot be changed: the reading half can only fill caches and return a
new one, and `_use` is the one place that keeps it. The acting half runs once, and on a worker if it can block.

A fault of ours never fails the turn. It is logged, and the run goes on with the view that it had.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint

from ..adapter.channels import find_slot, is_delta, list_channel, live_list
from ..adapter.checkpoints import sends_of, with_list
from ..adapter.loop import Loop
from ..adapter.names import PREVIOUS, TASKS
from ..archive.records import Handover, Outline, Served, as_write, remark
from ..plan.cut import Input
from ..plan.fold import NO_FOLD, Fold
from ..plan.goal import LOWEST_TO_LEARN_FROM, Overflow
from ..plan.limits import WINDOW_SHARE
from ..plan.messages import Item, are_identical, ids_of
from ..recall.auto import Recaller
from ..reports import as_event
from .engine import Engine, Scope
from .models import GraphModels
from .shorten import CompactionRequest, Gauge, Pace, is_due, saved_at_once, shortened, size_of_request
from .view import View, short_sends


class Run:
    def __init__(self, scope: Scope, loop: Loop, loaded: Served | None, view: View) -> None:
        self.scope, self.loop, self.loaded, self.view = scope, loop, loaded, view
        self.channel = list_channel(loop.specs, scope.settings.channel) or ""
        """The one that holds the list, if the graph has one."""
        self.is_joined = True
        self.input = Input()
        self.first_summary = view.summary
        """The one that the list was loaded with."""
        self.models = GraphModels(scope.engine.shared.models, loop, loaded.handover if loaded else Handover())
        self.saves = Saves(scope, loaded.saved.checkpoint["id"] if loaded else "")
        if view.fold.before and not scope.settings.full_state:
            self.saves.use(view.fold, since="")

        # For the tasks of the step under way.
        self.recalled = NO_FOLD
        """Adds the passages of `auto_recall` to the short list."""
        self.reordered = NO_FOLD
        """Maps the list that they were prepared with to the one that the channel was given since."""
        self.trial: View | None = None
        """A shorter view for the node that the model has refused in the last two runs."""
        self._after_unfolding: list[Callable[[], None]] = []
        self._changing = threading.Lock()
        """Held by a task that changes the view, since tasks run side by side."""

        self._parent = run_in(scope.engine, scope.config, any_namespace=True) if scope.namespace else None
        self._pace: Pace | None = None
        """Measured from the run's first compaction on."""
        self._recaller = Recaller(scope.engine.shared.searcher, scope.settings.policy.counter, scope.limits)
        self._rewritten_at = ""
        """The checkpoint after which the channel was last given other messages."""
        self._given_limits = scope.limits

    @property
    def live(self) -> list[Item]:
        """The channel's own list."""
        return live_list(self.loop.channels, self.scope.settings.channel)

    @property
    def is_unsaved(self) -> bool:
        """The view has changed since the list was last saved."""
        has_new_fold = not self.scope.settings.full_state and self.saves.last_fold is not self.view.fold
        return has_new_fold or self._rewritten_at == self.loop.checkpoint_id

    @property
    def has_early_summary(self) -> bool:
        """The run may have begun one below the trigger, and has not used it."""
        return self._pace is not None and self.view.job.has_plan_to_use

    def learn(self) -> None:
        """Set the run's limits by what the graph's nodes have been seen to send, and to which models."""
        settings, config = self.scope.settings, self.scope.config
        self.scope.limits = self.models.within(self._given_limits, settings.states_window_for(config))

    def _use(self, view: View, rewrites_state: bool = False) -> None:
        """Make `view` the run's. With `rewrites_state`, the channel gets its `items` if they are other messages."""
        loop, self.view = self.loop, view
        if rewrites_state and not are_identical(view.items, live := self.live):
            self.reordered = Fold(live, list(view.items), [None] * len(view.items))
            loop.replace(self.channel, list(view.items))
            self._rewritten_at = loop.checkpoint_id
        if view.fold is not self.saves.fold and not self.scope.settings.full_state:
            loop.store_short_list(self.channel, view.short)
            if loop.saves_only_at_exit:
                self.saves.skip_to(loop.checkpoint_id)
            self.saves.use(view.fold, since=loop.checkpoint_id)

    # Before each step, and after the last.

    def enter(self) -> None:
        """Count the run as under way. That waits for its first step, since LangGraph may refuse it without a word."""
        self.is_joined = self.is_joined and self.loop.is_as_expected
        self.scope.thread.runs.add(self)

    def begin_step(self, view: View | None, gauge: Gauge | None) -> float | None:
        """Use what was found. Returns the share of the trigger at which to compact, if `shorten` has work to do."""
        self.reordered, self.trial, self._after_unfolding = NO_FOLD, None, []
        if view is None:
            return None
        self._use(view, rewrites_state=True)
        self.first_summary = self.first_summary if self.input.has_begun else view.summary
        self.input.follow(view.items, is_coming=self.loop.input is not None)
        if gauge is None:
            return None
        threshold = self._pace.load_to_begin_at(gauge.load, view.job.seconds) if self._pace else 1.0
        has_other_work = self.scope.settings.auto_recall or self.models.node_on_trial()
        return threshold if is_due(view, gauge, threshold) or has_other_work else None

    def shorten(self, threshold: float) -> None:
        """Compact if that is due. Then make the view on trial, and recall passages, if either is wanted."""
        scope = self.scope
        with scope.reporting_faults():
            wanted = self._wanted._replace(unanswered=self._unanswered())
            self._keep(shortened(self.view, wanted, may_go_on=True, threshold=threshold))
            if self.models.node_on_trial():
                self.trial = self.shorter_view(None, Overflow(size_of_request(self.view), is_last_try=False))
        # A subgraph may hand its passages up, and only a parent that is joined takes them out again.
        if scope.settings.auto_recall and (not scope.namespace or scope.engine.key in scope.config["configurable"]):
            with scope.logging_faults("was sent no recalled passages"):
                view = self.view
                self.recalled = self._recaller.fold_of(view.items, view.fold, view.short, view.archive)

    @property
    def _wanted(self) -> CompactionRequest:
        return CompactionRequest(running=True, asked=self.input.asked)

    def _unanswered(self) -> int:
        """How many of the last messages have to stay whole at this step. Its nodes may be about to redact them."""
        # A full window overrides that, except in a deep agent, which saves a huge input to a file by itself.
        if self.models.may_be_called_now() and Gauge.of(self.view).fills_window and not self.loop.is_deep_agent:
            return 0
        return self.input.unanswered(self.view.items, may_cut_results=self.models.is_called_now())

    def _keep(self, view: View) -> None:
        """Store the view's new compactions, use it, and tell the root graph's custom stream."""
        loop, notes = self.loop, []
        if view.unsaved and not loop.saves_only_at_exit:  # so that `saver.view` can tell what this step saw
            seen = remark(self.channel, seen=Outline.of(view.fold_of_stored))
            notes.append(as_write(self.scope.at(loop.checkpoint_id), seen))
        # A cancelled run has left, though its worker goes on. The thread may have been erased since.
        if (reports := saved_at_once(view, notes, lambda: self.is_joined)) is None:
            return
        self._pace = self._pace or (Pace() if view.unsaved else None)
        self._use(view.once_saved())
        root = self
        while root._parent:
            root = root._parent
        for report in reports:
            root.loop.announce(as_event(report), loop)

    def end_with(self, view: View, rewrites_state: bool) -> None:
        self._use(view, rewrites_state)
        self.input.follow(view.items, is_coming=False)

    def leave(self) -> None:
        self.is_joined, self._after_unfolding = False, []
        self.scope.thread.runs.discard(self)
        if not self.scope.namespace:
            self.scope.thread.end_turn(self.view.short)

    # While the tasks run.

    def written_by_task(self, written: list[Item]) -> None:
        """On a delta channel's short list, a replay of this write could undo the fold. If so, store the list anew."""
        if is_delta(self.loop.channels[self.channel]) and not self.view.fold.changed_ids.isdisjoint(ids_of(written)):
            self.loop.snapshot(self.channel)

    def unfold_for(self, written: list[Item]) -> None:
        """Give the channel the originals of the archived messages that a task has written."""
        with self._changing:
            self._use(self.view.following(self.live).unfolded_for(written), rewrites_state=True)
            for callback in list(self._after_unfolding):
                callback()

    def after_unfolding(self, callback: Callable[[], None]) -> None:
        """Have `callback` called whenever the channel is given its originals during this step."""
        self._after_unfolding.append(callback)

    def shorter_view(self, trial: View | None, overflow: Overflow) -> View | None:
        """The view for a task whose request was refused. The run keeps it at once if size is certainly why."""
        if not overflow.is_certain and overflow.tokens < 2 * LOWEST_TO_LEARN_FROM:
            return None
        with self._changing:
            view = trial or self.view
            if size_of_request(view) < WINDOW_SHARE * overflow.tokens:
                return view  # a task beside this one was refused first
            wanted = self._wanted._replace(reason="overflow", overflow=overflow)
            shorter = shortened(view, wanted, may_go_on=self.scope.settings.background)
            if size_of_request(shorter) >= size_of_request(view):
                return None
            if overflow.is_certain:
                self._keep(shorter)
            return self.view if overflow.is_certain else shorter

    def keep_trial(self, trial: View) -> None:
        """Use a view with which a task has succeeded, unless another task has changed the run's meanwhile."""
        with self._changing:
            if are_identical(trial.unsaved[0].fold.before, self.view.short):
                self._keep(trial)

    def short_list_for_state(self) -> list[Item] | None:
        """For `saver.node()`: compact now if that is due. None if the state has the short list already."""
        with self._changing, self.scope.reporting_faults():
            self._keep(shortened(self.view, self._wanted, may_go_on=self.scope.settings.background))
        return list(self.view.short) if self.view.fold.before else None


class _InUse(NamedTuple):
    """Apply `fold` to checkpoints newer than `since`."""

    since: str
    fold: Fold


class Saves:
    """Puts the short list into the run's checkpoints. LangGraph saves in the background, any number of steps late."""

    def __init__(self, scope: Scope, loaded_id: str) -> None:
        self._scope, self._in_use = scope, deque([_InUse("", NO_FOLD)])
        self.last_id = loaded_id
        """Of the checkpoint that was saved last."""
        self.last_fold = NO_FOLD
        """What the list was last saved with."""
        self.last_sends: Any = None

    @property
    def fold(self) -> Fold:
        return self._in_use[-1].fold

    def use(self, fold: Fold, since: str) -> None:
        self._in_use.append(_InUse(since, fold))

    def skip_to(self, checkpoint_id: str) -> Fold:
        """The fold for this checkpoint. No earlier one will be saved, so their folds are let go."""
        while len(self._in_use) > 1 and self._in_use[1].since < checkpoint_id:
            self._in_use.popleft()
        return self._in_use[0].fold

    def checkpoint(self, checkpoint: Checkpoint, new_versions: ChannelVersions) -> Checkpoint:
        """What to store for one of the run's checkpoints."""
        self.last_id, self.last_sends = checkpoint["id"], sends_of(checkpoint)
        fold = self.skip_to(checkpoint["id"])
        has_fold = fold.before or self.last_fold.before
        slot = find_slot(checkpoint, self._scope.settings.channel) if has_fold else None
        if not slot or slot.items is None or slot.channel == PREVIOUS:
            return checkpoint
        # A saver that stores only the channels that changed keeps the list as it last stored it.
        fold = fold if slot.channel in new_versions else self.last_fold
        short = slot.items if self._scope.thread.is_deleted else fold.applied(slot.items)
        self.last_fold = NO_FOLD if short is slot.items else fold
        if short is slot.items:
            return checkpoint
        return with_list(checkpoint, slot, short, short_sends(self.last_sends or (), fold, self._scope))

    def writes(self, writes: Sequence[tuple[str, Any]], checkpoint_id: str) -> Sequence[tuple[str, Any]]:
        """What to store for the writes of a task that ran after this checkpoint."""
        if not any(to == TASKS for to, _ in writes):
            return writes
        fold = next((each.fold for each in reversed(self._in_use.copy()) if each.since <= checkpoint_id), NO_FOLD)
        return [(to, short_sends([value], fold, self._scope)[0] if to == TASKS else value) for to, value in writes]


def run_in(engine: Engine, config: RunnableConfig, any_namespace: bool = False) -> Run | None:
    """The joined run that makes a save with this config; or, in `any_namespace`, the one whose task has it."""
    where = config["configurable"]
    run = where.get(engine.key)
    if not (isinstance(run, Run) and run.is_joined and run.scope.engine.shared is engine.shared):
        return None
    is_here = any_namespace or run.scope.namespace == where.get("checkpoint_ns", "")
    return run if is_here and run.scope.thread.id == str(where.get("thread_id")) else None
