"""One run of one graph, from its first step to its end. This file holds the run's state, and only it changes that.

How it works

A graph keeps its messages in a channel, and inside a run we leave that channel alone. So routers, streams and the
result see what they would see on the bare saver. What we change is what the tasks read, and what the checkpoints
store: both get the short list. `Run.view` holds the two lists, and the fold that leads from the one to the other.

`loading.load` makes a `Run` when LangGraph loads the checkpoint. The run's loop then calls us at three moments:

1. Before each step. `_look` follows the channel's list and measures it. If a compaction is due, `_shorten` begins one
   on a worker, takes one that is ready, or at the bound waits for it. `_start_tasks` then puts a `Task` around each
   node, which hands it the short list and turns any stand-in that it writes back into the originals. It also watches
   the node's model calls, from which `GraphModels` learns the window, and runs a refused step again where that is safe.
2. At each save, which may come many steps late. `Saves` puts in the short list that the nodes had at that step.
3. After the last save. An `Ending` tells a parent graph what we did to its list. If the list is still over the trigger,
   it is compacted once more, into a record on the last checkpoint (`between.py`).

A node that changes its short list in place has the change repeated on the channel's. Beyond that, there is one case in
which we change the channel. A run loads the short list, so the channel may hold a summary. If something then writes the
id of a message that this summary stands for, the channel is given the originals, so that the graph's own reducer can
edit or remove the message. The list is folded again at the next step.

Sync and async

Each moment has a half that only reads and a half that acts. An async run tries the reading half on the event loop,
where it seldom needs the store. If it does, it raises `WouldBlock` and is begun again on a worker. That is safe because
a `View` cannot be changed: the reading half can only return a new one, and `_use` is the one place that keeps it. The
acting half runs once, and on a worker if it can block.

A fault of ours never fails the turn. It is logged, and the run goes on with the view that it had.
"""

import threading
from functools import partial
from typing import NamedTuple

from langchain_core.runnables import RunnableConfig

from ..adapter.calls import CallWatcher
from ..adapter.channels import is_delta, list_channel, live_list, written_to
from ..adapter.loop import Loop
from ..adapter.names import PREVIOUS
from ..adapter.tasks import Hooks, Node, opts_out
from ..archive.records import (
    Handover,
    Served,
    as_write,
    seen_record,
)
from ..plan.cut import Input
from ..plan.fold import NO_FOLD, Fold
from ..plan.goal import LOWEST_TO_LEARN_FROM, Overflow
from ..plan.limits import BOUND, WINDOW_SHARE
from ..plan.messages import Item, are_identical, ids_of
from ..recall.auto import Recaller
from ..reports import as_event
from .ending import Ending
from .engine import Engine, Scope
from .models import GraphModels
from .saves import Saves
from .shorten import CompactionRequest, Gauge, Pace, is_due, saved_at_once, shortened, size_of_request
from .tasks import Task
from .unjoined import warn_of_channel, warn_of_unjoined
from .view import View


class _Look(NamedTuple):
    """What the reading half has found. Each is None if a fault kept it from being found."""

    view: View | None = None
    gauge: Gauge | None = None


class Run:
    def __init__(self, scope: Scope, loop: Loop, loaded: Served | None, view: View) -> None:
        self.scope, self._loop, self._loaded, self._name = scope, loop, loaded, scope.settings.channel
        self.channel = list_channel(loop.specs, self._name) or ""
        """The one that holds the list, if the graph has one."""
        self.is_joined = True
        self.view = view
        self.recalled = NO_FOLD
        """Adds the passages of `auto_recall` to the short list."""
        self.reordered = NO_FOLD
        """Maps the list that this step's tasks were prepared with to the one that the channel was given since."""
        self.saves = Saves(scope, loaded.saved.checkpoint["id"] if loaded else "")
        if view.fold.before and not scope.settings.full_state:
            self.saves.use(view.fold, since="")

        self._parent = run_in(scope.engine, scope.config, any_namespace=True) if scope.namespace else None
        self._caller = task_in(scope.engine, scope.config) if self._parent else None
        """The parent's task that runs this subgraph."""
        self._tasks: dict[str, Task] = {}
        """Those of the step under way."""
        self._step: tuple[int, str] | None = None
        """The number of that step, and the id of the checkpoint before it."""
        self._changing = threading.Lock()
        """Held by a task that changes the view, since tasks run side by side."""
        self._input = Input()
        self._pace: Pace | None = None
        """Measured from the run's first compaction on."""
        self._recaller = Recaller(scope.engine.shared.searcher, scope.settings.policy.counter, scope.limits)
        self._first_summary = view.summary
        """The one that the list was loaded with."""
        self._rewritten_at = ""
        """The checkpoint after which the channel was last given other messages."""
        self._given_limits = scope.limits
        self._trial: View | None = None
        """A shorter view for the node that the model has refused in the last two runs."""
        self._models = GraphModels(scope.engine.shared.models, loop, loaded.handover if loaded else Handover())

    def join(self) -> None:
        step, end = (self._astep, self._aend) if self._loop.is_async else (self._sync_step, self._sync_end)
        self.scope.state.opted_out = [name for name, spec in self._loop.node_specs.items() if opts_out(spec)]
        self._loop.join(self.scope.engine.key, self, step, end)

    @property
    def live(self) -> list[Item]:
        """The channel's own list."""
        return live_list(self._loop.channels, self._name)

    def learn(self) -> None:
        """Set the run's limits by what the graph's nodes have been seen to send, and to which models."""
        settings, config = self.scope.settings, self.scope.config
        self.scope.limits = self._models.within(self._given_limits, settings.states_window_for(config))

    def _use(self, view: View, rewrites_state: bool = False) -> None:
        """Make `view` the run's. With `rewrites_state`, the channel gets its `items` if they are other messages."""
        loop, self.view = self._loop, view
        if rewrites_state and not are_identical(view.items, live := self.live):
            self.reordered = Fold(live, list(view.items), [None] * len(view.items))
            loop.replace(self.channel, list(view.items))
            self._rewritten_at = loop.checkpoint_id
        if view.fold is not self.saves.fold and not self.scope.settings.full_state:
            loop.store_short_list(self.channel, view.short)
            if loop.saves_only_at_exit:
                self.saves.skip_to(loop.checkpoint_id)
            self.saves.use(view.fold, since=loop.checkpoint_id)

    # Before each step. The loop also calls us when a task starts another in the middle of a step.

    def _sync_step(self) -> None:
        if self._begins_step() and (threshold := self._act_on(self._look())):
            self._shorten(threshold)
        self._start_tasks()

    async def _astep(self) -> None:
        engine = self.scope.engine
        if self._begins_step() and (threshold := self._act_on(await engine.read(self._look))):
            await engine.off_loop(partial(self._shorten, threshold), may_wait=True)
        self._start_tasks()

    def _begins_step(self) -> bool:
        """Whether this is a new step, of a graph whose list can be shortened inside a run."""
        loop = self._loop
        if self._step is None:
            self.is_joined = self.is_joined and loop.is_as_expected
            self.scope.thread.runs.add(self)  # not at loading, since LangGraph may yet refuse the run without a word
        if not self.is_joined or (self._step and self._step[0] == loop.step):
            return False
        self._step = loop.step, loop.checkpoint_id
        self.learn()
        return self.channel not in ("", PREVIOUS)  # an entrypoint is one step, and is compacted when it ends

    def _look(self, is_at_end: bool = False) -> _Look:
        """The view of the channel's list as it is now, and how full that is. This only reads."""
        look = _Look()
        with self.scope.harmless():
            view, loaded = self.view, self._loaded
            for task in self._tasks.values():
                view = task.update(view)
            view = view.following(self.live)
            if loaded and not self._input.has_begun:
                view = view.with_outline(loaded.outline)
                if loaded.overhead is not None:
                    self.scope.thread.counts.compacted(view.items, loaded.overhead)
            if (given := None if is_at_end else self._loop.input) is not None:
                written = written_to(self._name, given)
                return _Look((self._parent and view.with_parents_summary(written)) or view.unfolded_for(written))
            look = _Look(view)  # which is still of use if a counter of the user's fails
            return _Look(view, Gauge.of(view))
        return look

    def _act_on(self, look: _Look) -> float | None:
        """Use what was found. Returns the share of the trigger at which to compact, if `_shorten` has work to do."""
        view, gauge = look
        self._models.have_succeeded([task.node for task in self._tasks.values()])
        self._tasks, self.reordered, self._trial = {}, NO_FOLD, None
        with self.scope.logging_faults("met a bug in compacting_saver, and was not compacted at this step"):
            if view is None:
                return None
            self._use(view, rewrites_state=True)
            self._first_summary = self._first_summary if self._input.has_begun else view.summary
            self._input.follow(view.items, is_coming=self._loop.input is not None)
            if gauge is None:
                return None
            threshold = self._pace.load_to_begin_at(gauge.load, view.job.seconds) if self._pace else 1.0
            has_other_work = self.scope.settings.auto_recall or self._models.node_on_trial()
            return threshold if is_due(view, gauge, threshold) or has_other_work else None
        return None

    def _shorten(self, threshold: float) -> None:
        with self.scope.harmless():
            wanted = self._wanted._replace(unanswered=self._unanswered())
            self._keep(shortened(self.view, wanted, may_go_on=True, threshold=threshold))
            if self._models.node_on_trial():
                self._trial = self.shorter_view(None, Overflow(size_of_request(self.view), is_last_try=False))
        if self.scope.settings.auto_recall:
            with self.scope.logging_faults("was sent no recalled passages"):
                view = self.view
                self.recalled = self._recaller.fold_of(view.items, view.fold, view.short, view.archive)

    @property
    def _wanted(self) -> CompactionRequest:
        return CompactionRequest(running=True, asked=self._input.asked)

    def _unanswered(self) -> int:
        """How many of the last messages have to stay whole at this step. Its nodes may be about to redact them."""
        # A full window overrides that, except in a deep agent, which saves a huge input to a file by itself.
        if self._models.may_be_called_now() and Gauge.of(self.view).fills_window and not self._loop.is_deep_agent:
            return 0
        return self._input.unanswered(self.view.items, may_cut_results=self._models.is_called_now())

    def _keep(self, view: View) -> None:
        """Store the view's new compactions, use it, and tell the root graph's custom stream."""
        loop, notes = self._loop, []
        if view.unsaved and not loop.saves_only_at_exit:  # so that `saver.view` can tell what this step saw
            notes.append(as_write(self.scope.at(loop.checkpoint_id), seen_record(self.channel, view.fold_of_stored)))
        # A cancelled run has left, though its worker goes on. The thread may have been erased since.
        if (reports := saved_at_once(view, notes, lambda: self.is_joined)) is None:
            return
        self._pace = self._pace or (Pace() if view.unsaved else None)
        self._use(view.once_saved())
        root = self
        while root._parent:
            root = root._parent
        for report in reports:
            root._loop.announce(as_event(report), loop)

    def _start_tasks(self) -> None:
        with self.scope.logging_faults("met a bug in compacting_saver, so its nodes got the whole list"):
            for task_id, node in self._loop.nodes() if self.is_joined else ():
                if task_id not in self._tasks:
                    task = Task(self, node, self._models.habits_of(node))
                    if self._tasks.setdefault(task_id, task) is task:  # two threads may get here, and the first wins
                        self._start(task, node)

    def _start(self, task: Task, node: Node) -> None:
        key = self.scope.engine.key
        task.trial = self._trial if self._trial and node.name == self._models.node_on_trial() else None
        if self.view.fold.before and node.has_unknown_reader:
            warn_of_unjoined(self.scope)  # its tools may be reading the whole list
        node.watch(CallWatcher(key, task.on_call))
        hooks = Hooks(task.read, task.write, task.finish, task.afinish)
        node.intercept(hooks, {key: self, f"{key}.task": task})

    # While the tasks run.

    def written_by_task(self, written: list[Item]) -> None:
        """On a delta channel's short list, a replay of this write could undo the fold. If so, store the list anew."""
        if is_delta(self._loop.channels[self.channel]) and not self.view.fold.changed_ids.isdisjoint(ids_of(written)):
            self._loop.snapshot(self.channel)

    def unfold_for(self, written: list[Item]) -> None:
        """Give the channel the originals of the archived messages that a task has written."""
        with self._changing:
            self._use(self.view.following(self.live).unfolded_for(written), rewrites_state=True)
            for task in list(self._tasks.values()):
                task.rewrite()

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
        with self._changing, self.scope.harmless():
            self._keep(shortened(self.view, self._wanted, may_go_on=self.scope.settings.background))
        return list(self.view.short) if self.view.fold.before else None

    # After the last save.

    def _sync_end(self, error: BaseException | None) -> None:
        try:
            if self._may_wrap_up(error) and (ending := self._ending(self._look_at_end(), error)):
                ending.wrap_up()
        finally:
            self._leave()

    async def _aend(self, error: BaseException | None) -> None:
        engine = self.scope.engine
        try:
            if self._may_wrap_up(error) and (ending := self._ending(await engine.read(self._look_at_end), error)):
                await engine.off_loop(ending.wrap_up, may_wait=True)
        finally:
            self._leave()

    def _may_wrap_up(self, error: BaseException | None) -> bool:
        """A run that is cancelled, or whose stream is dropped, waits for nothing. Its checkpoints are short already."""
        self.learn()
        return self.is_joined and (error is None or isinstance(error, Exception))

    @property
    def _was_cut_short(self) -> bool:
        """The last step did not finish, so the channel may hold writes that its checkpoint does not."""
        return bool(self._step and self._step[1] == self._loop.checkpoint_id and self.view.items)

    def _look_at_end(self) -> _Look:
        return _Look(self.view) if self._was_cut_short else self._look(is_at_end=True)

    def _ending(self, look: _Look, error: BaseException | None) -> Ending | None:
        """Use what was found. Returns what is left to do, if anything."""
        scope, loop, (view, gauge) = self.scope, self._loop, look
        with scope.logging_faults("met a bug in compacting_saver, and was not compacted at the end of a run"):
            if view is None:
                return None
            self._use(view, rewrites_state=not self._was_cut_short)
            self._input.follow(view.items, is_coming=False)
            if not view.items:
                warn_of_channel(scope, loop.values)
            if self._step is None and len(loop.steps) > 1 and gauge and gauge.load > BOUND:
                warn_of_unjoined(scope)  # the loop took steps, and never called us
            has_new_fold = not scope.settings.full_state and self.saves.last_fold is not view.fold
            ending = Ending(
                view=view,
                gauge=gauge,
                recalled=self.recalled,
                loop=loop,
                channel=self.channel,
                loaded=self._loaded,
                first_summary=self._first_summary,
                saves=self.saves,
                models=self._models,
                tasks=list(self._tasks.values()),
                caller=self._caller,
                error=error,
                input=self._input,
                is_unsaved=has_new_fold or self._rewritten_at == loop.checkpoint_id,
                has_early_summary=self._pace is not None and view.job.has_plan_to_use,
            )
            return ending if ending.has_work else None
        return None

    def _leave(self) -> None:
        thread, self.is_joined, self._tasks = self.scope.thread, False, {}
        thread.runs.discard(self)
        if not self.scope.namespace:
            thread.end_turn(self.view.short)


def run_in(engine: Engine, config: RunnableConfig, any_namespace: bool = False) -> Run | None:
    """The joined run that makes a save with this config; or, in `any_namespace`, the one whose task has it."""
    where = config["configurable"]
    run = where.get(engine.key)
    if not (isinstance(run, Run) and run.is_joined and run.scope.engine.shared is engine.shared):
        return None
    is_here = any_namespace or run.scope.namespace == where.get("checkpoint_ns", "")
    return run if is_here and run.scope.thread.id == str(where.get("thread_id")) else None


def task_in(engine: Engine, config: RunnableConfig) -> Task | None:
    """The task of a joined run that has this config."""
    task: Task | None = config["configurable"].get(f"{engine.key}.task")
    return task if run_in(engine, config, any_namespace=True) else None
