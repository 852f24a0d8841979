"""One run of one graph, from its first step to its end. This file holds the run's state, and nothing else changes it.

How it works

A graph keeps its messages in a channel, and inside a run we leave that channel alone. So routers, streams and the
result see what they would see on the bare saver. What we change is what the tasks read, and what the checkpoints
store: both get the short list. `Run.view` holds the two lists, and the fold that leads from the one to the other.

`loading.load` makes a `Run` when LangGraph loads the checkpoint. The run's loop then calls us at three moments:

1. Before each step. `_look` follows the channel's list and measures it. If a compaction is due, `_shorten` begins one
   on a worker, takes one that is ready, or at the bound waits for it. `_start_tasks` then puts a `Task` around each
   node, which hands it the short list and turns any stand-in that it writes back into the originals.
2. At each save, which may come many steps late. `Saves` puts in the short list that the nodes had at that step.
3. After the last save. `_wrap_up` tells a parent graph what we did to its list. If the list is still over the trigger,
   it is compacted once more, into a record on the last checkpoint (`between.py`).

There is one case in which the channel is changed. A run loads the short list, so the channel may hold a summary. If
something then writes the id of a message that this summary stands for, the channel is given the originals, so that the
graph's own reducer can edit or remove the message. The list is folded again at the next step.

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
from langgraph.errors import GraphBubbleUp, ParentCommand

from ..adapter.calls import CallWatcher
from ..adapter.channels import is_delta, is_per_call, list_channel, live_list, written_to
from ..adapter.loop import Loop
from ..adapter.names import PREVIOUS
from ..adapter.tasks import Hooks, Node, opts_out
from ..archive.history import summary_of, unfolding
from ..archive.known import known_in_archive
from ..archive.records import (
    Handover,
    Outline,
    Served,
    as_write,
    check_of,
    check_record,
    handover_record,
    outline_record,
)
from ..plan.cut import Input
from ..plan.fold import NO_FOLD, Fold
from ..plan.goal import LOWEST_TO_LEARN_FROM, Overflow
from ..plan.limits import BOUND
from ..plan.messages import Item, are_identical, ids_of
from ..plan.standins import origin_of
from ..recall.auto import Recaller
from ..reports import as_event
from .between import Stopped, compact_after_stop
from .engine import Engine, Scope
from .requests import prune_as_it_goes
from .saves import Saves
from .shorten import Gauge, Occasion, Pace, is_due, saved_at_once, shortened, size_of_request
from .tasks import Task
from .threads import Loaded
from .unjoined import warn_of_channel, warn_of_unjoined
from .view import View

_DEEP_AGENTS_SHARE = 0.7
"""deepagents summarizes by itself at 85% of the window, by a count that runs up to a quarter over ours."""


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
        self._loaded_id = loaded.saved.checkpoint["id"] if loaded else ""
        self._first_step = loaded.saved.metadata.get("step", -2) if loaded else -2
        self.saves = Saves(scope, self._loaded_id)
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
        self._rewritten_at = ""
        """The checkpoint after which the channel was last given other messages."""
        self._own_limits = scope.limits
        """Before anything is known of the graph's models."""
        self._handover = loaded.handover if loaded else Handover()
        self._trial: View | None = None
        """For the node that the last two runs failed in."""

    def join(self) -> None:
        step, end = (self._astep, self._aend) if self._loop.is_async else (self._sync_step, self._sync_end)
        self.scope.state.opted_out = [name for name, spec in self._loop.node_specs.items() if opts_out(spec)]
        self.learn()
        self._loop.join(self.scope.engine.key, self, step, end)

    @property
    def live(self) -> list[Item]:
        """The channel's own list."""
        return live_list(self._loop.channels, self._name)

    def learn(self) -> None:
        """Set the run's limits by what the graph's nodes have been seen to send, and to which models."""
        scope, models = self.scope, self.scope.engine.shared.models
        nodes = models.seen_in(self._loop.node_specs.values())
        window = models.window_of(nodes, with_profiles=not scope.settings.states_window_for(scope.config))
        if self._loop.is_deep_agent and (known := min(filter(None, [window, self._own_limits.window]), default=0)):
            window = int(_DEEP_AGENTS_SHARE * known)
        overhead = max((node.overhead for node in nodes), default=0) if scope.settings.policy.counter.local else 0
        scope.limits = self._own_limits.within(window, overhead)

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
        if self._begins_step() and (at_load := self._act_on(self._look())):
            self._shorten(at_load)
        self._start_tasks()

    async def _astep(self) -> None:
        engine = self.scope.engine
        if self._begins_step() and (at_load := self._act_on(await engine.read(self._look))):
            await engine.off_loop(partial(self._shorten, at_load), may_wait=True)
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
                return _Look((self._parent and view.as_copy_of(written)) or view.unfolded_for(written))
            look = _Look(view)  # which is still of use if a counter of the user's fails
            return _Look(view, Gauge.of(view))
        return look

    def _act_on(self, look: _Look) -> float:
        """Use what was found. Returns the load at which to compact if `_shorten` has work to do, and 0 if not."""
        view, gauge = look
        if any(task.node.name == self._handover.refused_node for task in self._tasks.values()):
            self._handover = Handover(self._handover.model_nodes)  # it has succeeded
        self._tasks, self.reordered, self._trial = {}, NO_FOLD, None
        with self.scope.logging_faults("met a bug in compacting_saver, and was not compacted at this step"):
            if view is None:
                return 0
            self._use(view, rewrites_state=True)
            self._first_summary = self._first_summary if self._input.has_begun else view.summary
            self._input.follow(view.items, is_coming=self._loop.input is not None)
            if gauge is None:
                return 0
            at_load = self._pace.load_to_begin_at(gauge.load, view.job.seconds) if self._pace else 1.0
            return (
                at_load if is_due(view, gauge, at_load) or self.scope.settings.auto_recall or self._is_on_trial else 0
            )
        return 0

    def _shorten(self, at_load: float) -> None:
        with self.scope.harmless():
            occasion = Occasion(running=True, unanswered=self._unanswered())
            self._keep(shortened(self.view, occasion, may_go_on=True, at_load=at_load))
            if self._is_on_trial:
                self._trial = self.shorter_view(self.view, Overflow(size_of_request(self.view), is_last_try=False))
        if self.scope.settings.auto_recall:
            with self.scope.logging_faults("was sent no recalled passages"):
                view = self.view
                self.recalled = self._recaller.fold_of(view.items, view.fold, view.short, view.archive)

    def _unanswered(self) -> int:
        """How many of the last messages have to stay whole at this step. Its nodes may be about to redact them."""
        nodes, names = [node for _, node in self._loop.nodes()], self._model_nodes()
        is_for_model = any(node.is_langchains_model or node.name in names for node in nodes)
        # While no node is known to call a model, any may. deepagents saves a huge input to a file before it does.
        may_be_for_model = is_for_model or not (names or any(node.is_known_to_pass_on for node in nodes))
        if may_be_for_model and Gauge.of(self.view).fills_window and not self._loop.is_deep_agent:
            return 0
        return self._input.unanswered(self.view.items, may_cut_results=is_for_model)

    def _model_nodes(self) -> list[str]:
        specs, models = self._loop.node_specs, self.scope.engine.shared.models
        seen = [name for name, spec in specs.items() if models.habits_of(spec).calls_model]
        return sorted({*seen, *self._handover.model_nodes})

    @property
    def _is_on_trial(self) -> bool:
        """Whether this step's node was refused in the last two runs. A shorter list may be what it needs."""
        handover = self._handover
        return handover.refusals >= 2 and any(node.name == handover.refused_node for _, node in self._loop.nodes())

    def _keep(self, view: View) -> None:
        """Store the compactions that `view` has taken, use it, and tell the root graph's custom stream."""
        if (reports := saved_at_once(view)) is not None:
            self._pace = self._pace or (Pace() if view.taken else None)
            self._use(view.once_saved())
            root = self
            while root._parent:
                root = root._parent
            for report in reports:
                root._loop.announce(as_event(report), self._loop)

    def _start_tasks(self) -> None:
        with self.scope.logging_faults("met a bug in compacting_saver, so its nodes got the whole list"):
            for task_id, node in self._loop.nodes() if self.is_joined else ():
                if task_id not in self._tasks and (task := Task(self, node)) is self._tasks.setdefault(task_id, task):
                    self._start(task, node)

    def _start(self, task: Task, node: Node) -> None:
        key = self.scope.engine.key
        task.trial = self._trial if node.name == self._handover.refused_node else None
        if self.view.fold.before and node.has_unknown_reader:
            warn_of_unjoined(self.scope)
        node.watch(CallWatcher(key, task.on_call))
        hooks = Hooks(task.read, task.write, partial(self._finish, task), partial(self._afinish, task))
        node.intercept(hooks, {key: self, f"{key}.task": task})

    # While the tasks run.

    def _finish(self, task: Task, error: Exception | None) -> None:
        if task.has_work_left(error):
            task.finish(error)

    async def _afinish(self, task: Task, error: Exception | None) -> None:
        if await self.scope.engine.read(partial(task.has_work_left, error)):
            await self.scope.engine.off_loop(partial(task.finish, error), may_wait=True)

    def written_by_task(self, written: list[Item]) -> None:
        """A write of an evicted message cannot be replayed on a delta channel's short list, so store the list anew."""
        if is_delta(self._loop.channels[self.channel]) and not self.view.fold.evicted_ids.isdisjoint(ids_of(written)):
            self._loop.snapshot(self.channel)

    def unfold_for(self, written: list[Item]) -> None:
        """Give the channel the originals of the archived messages that a task has written."""
        with self._changing:
            self._use(self.view.following(self.live).unfolded_for(written), rewrites_state=True)
            for task in list(self._tasks.values()):
                task.rewrite()

    def shorter_view(self, view: View, overflow: Overflow) -> View | None:
        """The view for a task whose request was refused. The run keeps it at once if size is certainly why."""
        if not overflow.is_certain and overflow.tokens < 2 * LOWEST_TO_LEARN_FROM:
            return None
        with self._changing:
            occasion = Occasion("overflow", running=True, overflow=overflow)
            shorter = shortened(view, occasion, may_go_on=self.scope.settings.background)
            if size_of_request(shorter) >= size_of_request(view):
                return None
            if overflow.is_certain:
                self._keep(shorter)
            return self.view if overflow.is_certain else shorter

    def keep_trial(self, view: View) -> None:
        with self._changing:
            if are_identical(view.items, self.view.items):
                self._keep(view)

    def short_list_for_state(self) -> list[Item] | None:
        """For `saver.node()`: compact now if that is due. None if the state has the short list already."""
        with self._changing, self.scope.harmless():
            self._keep(shortened(self.view, Occasion(running=True), may_go_on=self.scope.settings.background))
        return list(self.view.short) if self.view.fold.before else None

    # After the last save.

    def _sync_end(self, error: BaseException | None) -> None:
        try:
            if self._may_wrap_up(error) and self._has_work_left(self._look_at_end(), error):
                self._wrap_up(error)
        finally:
            self._leave()

    async def _aend(self, error: BaseException | None) -> None:
        engine = self.scope.engine
        try:
            if self._may_wrap_up(error) and self._has_work_left(await engine.read(self._look_at_end), error):
                await engine.off_loop(partial(self._wrap_up, error), may_wait=True)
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

    def _has_work_left(self, look: _Look, error: BaseException | None) -> bool:
        """Use what was found. False after most turns, which leave a short list that is stored as it is."""
        scope, settings, (view, gauge) = self.scope, self.scope.settings, look
        with scope.logging_faults("met a bug in compacting_saver, and was not compacted at the end of a run"):
            if view is None:
                return False
            if not self._was_cut_short:
                self._use(view, rewrites_state=True)
            if not view.items:
                warn_of_channel(scope, self._loop.values)
            has_more_to_store = self._is_unsaved or settings.full_state or is_delta(self._loop.specs.get(self.channel))
            if gauge and gauge.load > BOUND and self._step is None and self._loop.step > self._first_step + 2:
                warn_of_unjoined(scope)  # it took steps, and never called us
            is_usual_end = self._loop.is_finished and not (error or self._parent) and settings.time_travel
            return not is_usual_end or has_more_to_store or gauge is None or is_due(view, gauge)
        return False

    @property
    def _is_unsaved(self) -> bool:
        """Whether the view has changed since the list was last saved."""
        has_new_fold = not self.scope.settings.full_state and self.saves.last_fold is not self.view.fold
        return has_new_fold or self._rewritten_at == self._loop.checkpoint_id

    def _wrap_up(self, error: BaseException | None) -> None:
        scope, view, parent = self.scope, self.view, self._parent
        is_finished = self._loop.is_finished or isinstance(error, ParentCommand)
        with scope.harmless():
            failed = next((task for task in self._tasks.values() if task.overflow), None) if error else None
            overflow = failed.overflow if failed and not isinstance(error, GraphBubbleUp) else None
            if self._caller and is_finished:
                self._hand_back(self._caller)
            elif self._caller and parent:
                self._caller.subgraph_failed(overflow if view.origin == parent.view.origin else None)
            if is_finished and is_per_call(scope.namespace):
                return  # nothing will load its list again
            self._write_notes(None if is_finished else self._next_handover(failed))
            # A subgraph that goes on from a copy of its parent's list takes the parent's summary at its next call.
            if view.items and not (is_finished and parent and view.is_copy_of(parent.view.short)):
                compact_after_stop(view, self._occasion(overflow, is_finished), self._is_unsaved, self._stopped())
            prune_as_it_goes(
                view, self._first_summary and self._first_summary.name, range(max(0, self._first_step), self._loop.step)
            )

    def _hand_back(self, caller: Task) -> None:
        """Tell the task that called this subgraph how its list was shortened here."""
        view, given = self.view, written_to(self._name, self._loop.given)
        folds, known = [view.fold, self.recalled], []
        if given and origin_of(given) == view.origin:
            theirs, in_state = summary_of(given, view.archive), view.summary_in_state
            if in_state and in_state.name != (theirs and theirs.name):  # it was resumed, or has `saver.node()`
                folds.insert(0, unfolding(view.items, view.archive, like=given))
            known = known_in_archive(view.short, view.archive, self.scope.settings.policy.prefix, like=given)
            caller.scope.last_call = self.scope.last_call or caller.scope.last_call
        caller.subgraph_ended(folds, known)

    def _next_handover(self, failed: Task | None) -> Handover:
        """After two refusals in a row, a node gets a shorter list on trial. If that fails too, count anew."""
        if not (failed and failed.overflow) or failed.overflow.is_certain or failed.trial:
            return Handover(self._model_nodes())
        earlier = self._handover.refusals if self._handover.refused_node == failed.node.name else 0
        return Handover(self._model_nodes(), failed.node.name, earlier + 1)

    def _write_notes(self, handover: Handover | None) -> None:
        """Store what a reader of the last checkpoint cannot work out without this run."""
        scope, view, records = self.scope, self.view, []
        if scope.settings.full_state and view.fold.before:
            records.append(outline_record(self.channel, self._outline()))
        if is_delta(self._loop.specs.get(self.channel)) and not self._is_unsaved:
            records.append(check_record(self.channel, check_of(view.stored)))
        if handover and (any(handover) or any(self._handover)) and self.channel:
            records.append(handover_record(self.channel, handover))
        for record in records if self.saves.last_id and not scope.thread.is_deleted else ():
            overhead = view.overhead if "outline" in record else 0
            scope.store.write(*as_write(scope.at(self.saves.last_id), record, overhead))

    def _outline(self) -> Outline:
        """To make one takes a look at every message, so the one that was loaded is used if it is of the same fold."""
        loaded = self._loaded.outline if self._loaded else None
        return loaded if loaded and loaded.sources is self.view.fold.sources else Outline.of(self.view.fold)

    def _stopped(self) -> Stopped:
        view, saves, summary = self.view, self.saves, self.view.summary or self._first_summary
        outline = self._outline() if self.scope.settings.full_state and view.fold.before else None
        # A run that saved nothing may have an update in its channel that is still only a pending write.
        own = view if not self._loaded or saves.last_id != self._loaded_id else None
        return Stopped(saves.last_id, own, saves.last_sends, Loaded(summary and summary.item, outline))

    def _occasion(self, overflow: Overflow | None, is_finished: bool) -> Occasion:
        if overflow and overflow.is_certain:
            return Occasion("overflow", overflow=overflow)
        if is_finished:
            return Occasion()
        self._input.follow(self.view.items, is_coming=False)
        return Occasion(unanswered=self._input.unanswered(self.view.items, may_cut_results=False))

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
