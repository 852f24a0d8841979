"""What passes between a run and one of its tasks. It reads the short list, and the stand-ins that it writes back become
the originals again, so that the graph's reducer, routers and result never see them.
"""

import functools
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from ..adapter.calls import CallWatcher, ModelCall, key_of
from ..adapter.channels import map_lists, replaces_list, without_stale_event, written_to
from ..adapter.names import TASKS
from ..adapter.tasks import Hooks, Node, Writes, handed_to_parent
from ..archive.known import KnownFold
from ..plan.fold import NO_FOLD, Fold
from ..plan.goal import Overflow
from ..plan.messages import Item, are_identical, begins_with, id_of, ids_of, is_message, role_of
from ..plan.standins import name_of, with_names_from
from .engine import Engine
from .models import Calls, share_sent
from .run import Run, run_in
from .shorten import overflow_in, size_of_request
from .view import View, fold_of_payload

_MOST_RETRIES, _MOST_TRIALS = 4, 2
_TOO_LONG = "Thread %r: node %r sent a model more than 1.25 times the trigger, from outside the short list. %s"
_CURE = (
    "If that is another list of messages in the state, wrap the saver in a second CompactingSaver with its channel=. "
    "Anything else, such as a nested list or a graph with checkpointer=False, the node has to shorten itself."
)
_CURE_FOR_OPTING_OUT = 'It has metadata={"compaction": False}; take that out, or shorten the list in the node.'


class Task:
    def __init__(self, run: Run, node: Node) -> None:
        self.scope, self.node, self._run = run.scope, node, run
        self._state_key = run.scope.settings.channel
        """The run's `channel` has another name where the state is a bare list, or an entrypoint's."""
        self._folds: list[Fold] = []
        """What has been done to the lists that the task holds, in order. Its writes are undone in reverse."""
        self._given: list[Item] = []
        """The last list that it was handed."""
        self._lent: list[tuple[list[Item], list[Item]]] = []
        """Each short list that the task holds in the place of the state's own, and what was in it."""
        self._written: list[Item] = []
        self._stand_ins: list[Item] = []
        """Those that it wrote back, perhaps edited."""
        self._withheld: dict[int, list[Item]] = {}
        """The writes that remove an archived message, by the `id` of what went to the router in their place."""
        self._known: list[KnownFold] = []
        self._verbatim: list[Item] | None = None
        self.habits = run.models.habits_of(node)
        self._calls = Calls(self.habits, node.namespace, node.lists)
        self.trial = run.trial if run.trial and node.name == run.models.node_on_trial() else None
        """A shorter view that only this task gets. The run keeps it if the task succeeds."""
        self.overflow: Overflow | None = None
        """Why the task has failed, if a shorter list may cure that."""
        self._has_failed_subgraph = False
        self._retries = 0

    @property
    def view(self) -> View:
        """The one whose short list the task gets."""
        return self.trial or self._run.view

    def start(self) -> None:
        """Put the task around its node."""
        key, hooks = self.scope.engine.key, Hooks(self.read, self.write, self.finish, self.afinish)
        self._run.after_unfolding(self._rewrite)
        self.node.watch(CallWatcher(key, self.on_call))
        self.node.intercept(hooks, {key: self._run, f"{key}.task": self})

    # Reading.

    def read(self, state: Any) -> Any:
        """`state` with the short list in it. A `Send` may have the list under any key."""
        with self.scope.logging_faults("met a bug in compacting_saver, so a task's read was left alone"):
            short = map_lists(state, None if self.node.was_sent else self._state_key, self._shown)
            return state if short is state else without_stale_event(short, self._state_key)
        return state

    def _shown(self, given: list[Item]) -> list[Item]:
        run = self._run
        items = run.reordered.view(given) or given
        if not self.node.opts_out:
            # A subgraph recalls for itself, so that no passage gets into its state.
            recalled = NO_FOLD if self.node.has_subgraph or self.trial else run.recalled
            items = self._folded(self._folded(items, self.view.fold), recalled)
            self._note_given(items)
        self._given = items
        if self.node.blocks_user_input:  # and would take what a tool said, quoted in our summary, for the user's words
            return [item for item in items if not name_of(item)]
        if items is not given and (given is run.live or given is run.reordered.before):
            self._lent.append((items, list(items)))
        return items

    def _note_given(self, items: list[Item]) -> None:
        """A `Send` may hold lists of other messages too, which no model's window is a limit for."""
        is_ours = not self.node.was_sent or share_sent(items[-8:], self._run.view.short) > 0
        if is_ours and len(items) >= len(self._calls.given):
            self._calls.given = items
            self.node.lists.append(items)

    def _folded(self, items: list[Item], fold: Fold) -> list[Item]:
        if (short := fold.view(items)) is None:
            found = fold_of_payload(items, fold, self.scope) if self.node.was_sent else fold.moved_to(items)
            short, fold = (found.after, found) if found else (items, NO_FOLD)
        self._folds += [fold] if fold.before else []
        return short

    # Writing.

    def write(self, writes: Writes) -> Writes:
        """The writes as they would have been on the bare saver. The task's router reads them next."""
        with self.scope.logging_faults("met a bug in compacting_saver, so a task's write was left alone"):
            self._repeat_changes_in_place()
            return [(to, self._written_value(to, value)) for to, value in writes]
        return writes

    def _written_value(self, to: str, value: Any) -> Any:
        if to == TASKS:
            return self._undone_value(value)
        if to != self._run.channel:
            return value
        if replaces_list(self._run.loop.channels[to], value):
            value = map_lists(value, self._state_key, functools.partial(with_names_from, self._given))
        value = self._undone_value(value)
        written = written_to(self._state_key, value)
        self._written += written
        if not (self.habits.calls_model or self.node.has_subgraph) and self._has_new_reply(written):
            self.habits.calls_model = True  # through a provider's own SDK, which tells no callback
        self._run.written_by_task(written)
        return self._without_old_removals(value, written)

    def _has_new_reply(self, written: list[Item]) -> bool:
        last = written[-1] if written else None
        if not (last and is_message(last) and role_of(last) == "assistant") or isinstance(last, RemoveMessage):
            return False
        return not any(last is item or (id_of(last) and id_of(last) == id_of(item)) for item in self._run.live)

    def _undone_value(self, value: Any) -> Any:
        if is_message(value) and id_of(value):  # one message by itself
            undone = self._undone([value])
            return value if are_identical(undone, [value]) else undone
        return map_lists(value, self._state_key, self._undone)

    def _undone(self, written: list[Item]) -> list[Item]:
        if written is self._verbatim or not (self._folds or self._run.view.fold.before):
            return written
        current = self._run.view.fold  # another, if the state has been given its originals since the task began
        for fold in [*reversed(self._folds), *([] if current in self._folds else [current])]:
            self._stand_ins += filter(name_of, written) if fold is current else ()
            written = fold.undone(written)
        return written

    def _repeat_changes_in_place(self) -> None:
        """On the bare saver, a node that appends to the list that it was given changes the state's own."""
        for lent, was in self._lent:
            if begins_with(lent, was):
                self._run.live.extend(lent[len(was) :])
            else:
                self._run.live[:] = self._undone(lent)
            was[:] = lent

    def _without_old_removals(self, value: Any, written: list[Item]) -> Any:
        """The reducer would fail to find an archived message. It is removed once the node has returned."""
        if not (self._run.view.summary_in_state and any(isinstance(item, RemoveMessage) for item in written)):
            return value
        there = {*ids_of(self._run.live), *ids_of(item for item in written if not isinstance(item, RemoveMessage))}
        safe = [item for item in written if id_of(item) in there or not self.node.is_removal_by_id(item)]
        if len(safe) == len(written):
            return value
        self._withheld[id(safe)] = written
        return safe

    def keep_stand_ins(self, short: list[Item]) -> None:
        """Let the task write this very list with its stand-ins as they are."""
        self._verbatim = short

    # Model calls.

    def on_call(self, call: ModelCall) -> None:
        scope = self.scope
        with scope.logging_faults("met a bug in compacting_saver while it watched a model call"):
            holds_list, summarizer = self._calls.note(call, scope.settings.policy.counter), scope.settings.summarizer
            if holds_list and call.reply and summarizer and key_of(summarizer.chat) == self.habits.model_key:
                scope.engine.shared.last_calls.put(scope.thread.id, self.view.origin, (call, self._calls.given))
            if self._calls.is_over_bound(call, scope.limits.trigger):
                cure = _CURE_FOR_OPTING_OUT if self.node.opts_out else _CURE
                scope.reporter.warn_once(f"sent {self.node.name}", _TOO_LONG, scope.thread.id, self.node.name, cure)

    def _overflow_in(self, error: Exception) -> Overflow | None:
        if call := self._calls.failed_with(error):
            return self._learn_from(call)
        if self._has_failed_subgraph:
            return self.overflow
        return overflow_in(error, size_of_request(self.view, self._calls.given)) if self._calls.given else None

    def _learn_from(self, failed: ModelCall) -> Overflow | None:
        """Note the window that a failed call has shown, if any."""
        # The list that this task had is measured, since one beside it may have shortened the view meanwhile.
        overflow = self._calls.overflow(failed, size_of_request(self.view, self._calls.given))
        if overflow and overflow.window:
            self.scope.engine.shared.models.refused(failed, overflow.window)
        return overflow

    def _after_error(self, error: Exception) -> None:
        """Run the node again with a shorter list, if the model may have refused this one for its size."""
        self.overflow = overflow = self._overflow_in(error)
        self._run.learn()
        most = _MOST_RETRIES if overflow and overflow.is_certain else _MOST_TRIALS
        if overflow and self.node.may_run_again and self._retries < most:
            gentle = overflow._replace(is_last_try=self._retries > 0)
            if shorter := self._run.shorter_view(self.trial, gentle):
                self.trial, self._retries = shorter if shorter.unsaved else None, self._retries + 1
                self._folds, self._lent, self._calls.given, self._calls.failed = [], [], [], []
                self.node.lists.clear()
                self.node.run_again(self.read)

    # When the node has returned, or raised `error`.

    def finish(self, error: Exception | None) -> None:
        self.overflow = self.overflow if error else None
        if self._has_work_left(error):
            self._do_what_is_left(error)

    async def afinish(self, error: Exception | None) -> None:
        self.overflow = self.overflow if error else None
        if await self.scope.engine.read(functools.partial(self._has_work_left, error)):
            await self.scope.engine.off_loop(functools.partial(self._do_what_is_left, error), may_wait=True)

    def _has_work_left(self, error: Exception | None) -> bool:
        """This only reads."""
        if self.trial or self._calls.failed or (error and not isinstance(error, GraphBubbleUp)):
            return True
        with self.scope.reporting_faults():
            view = self._run.view
            return bool(self._withheld) or view.unfolded_for(self._all_written(error)) is not view
        return False

    def _do_what_is_left(self, error: Exception | None) -> None:
        with self.scope.reporting_faults():
            for failed in self._calls.failed:  # even if the node caught the error, or every turn would meet it
                self._learn_from(failed)
            if error and not isinstance(error, GraphBubbleUp):
                self._after_error(error)
                return
            if self.trial and not (self._calls.has_failed_last or isinstance(error, GraphInterrupt)):  # it has worked
                self._run.keep_trial(self.trial)
            self._run.unfold_for(self._all_written(error))

    def _all_written(self, error: Exception | None) -> list[Item]:
        """A subgraph's `Command.PARENT` arrives as an error, and LangGraph writes its update afterwards."""
        handed = written_to(self._state_key, handed_to_parent(error))
        return [*self._written, *self._undone(handed)] if handed else self._written

    def _rewrite(self) -> None:
        """Redo the writes so far, now that the state has its originals."""
        self.node.map_writes(self._run.channel, lambda v: self._undone_value(self._withheld.pop(id(v), v)))

    # What the run learns from the task.

    def subgraph_ended(self, folds: Sequence[Fold], known: Sequence[KnownFold]) -> None:
        """A subgraph shortened its copy with `folds`, and what it hands back may have their stand-ins."""
        self._folds += [fold for fold in folds if fold.before]
        self._known += known

    def subgraph_failed(self, overflow: Overflow | None) -> None:
        """`overflow` is given if the subgraph's list is a copy of this graph's, and was too long."""
        self._has_failed_subgraph, self.overflow = True, overflow

    def update(self, view: View) -> View:
        """The view with any edit that the task made to the summary, and with the summaries of its subgraphs."""
        view = view.with_summary_from(self._stand_ins) if self._stand_ins else view
        return view.with_known_folds(self._known)


def task_in(engine: Engine, config: RunnableConfig) -> Task | None:
    """The task of a joined run that has this config."""
    task: Task | None = config["configurable"].get(f"{engine.key}.task")
    return task if run_in(engine, config, any_namespace=True) else None
