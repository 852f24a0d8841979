"""What passes between a run and one of its tasks. It reads the short list, and the stand-ins that it writes back become
the originals again, so that the graph's reducer, routers and result never see them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from langchain_core.messages import RemoveMessage

from ..adapter.channels import map_lists, without_stale_event, written_to
from ..adapter.names import TASKS
from ..adapter.tasks import Node, handed_to_parent
from ..archive.known import KnownFold
from ..plan.fold import NO_FOLD, Fold
from ..plan.messages import Item, are_identical, begins_with, id_of, ids_of, is_message
from ..plan.standins import name_of
from .engine import Scope
from .saves import fold_of_payload
from .view import View

T = TypeVar("T")
Writes = Sequence[tuple[str, Any]]


class Host(Protocol):
    """What a task needs of its run."""

    scope: Scope
    view: View
    channel: str
    recalled: Fold
    reordered: Fold

    @property
    def live(self) -> list[Item]: ...

    def written_by_task(self, written: list[Item]) -> None: ...

    def unfold_for(self, written: list[Item]) -> None: ...


def _harmless(method: Callable[["Task", T], T]) -> Callable[["Task", T], T]:
    """After a fault of ours, what was read or written passes through as it is."""

    @functools.wraps(method)
    def guarded(task: "Task", value: T) -> T:
        with task.scope.logging_faults(f"met a bug in compacting_saver, so a task's {method.__name__} was left alone"):
            return method(task, value)
        return value

    return guarded


class Task:
    def __init__(self, run: Host, node: Node) -> None:
        self.scope, self.node, self._run, self._name = run.scope, node, run, run.scope.settings.channel
        self._folds: list[Fold] = []
        """What has been done to the lists that the task holds, in order. Its writes are undone in reverse."""
        self._lent: list[tuple[list[Item], list[Item]]] = []
        """Each short list that the task holds in the place of the state's own, and what was in it."""
        self._written: list[Item] = []
        self._stand_ins: list[Item] = []
        """Those that it wrote back, perhaps edited."""
        self._withheld: dict[int, list[Item]] = {}
        """The writes that remove an archived message, by the `id` of what went to the router in their place."""
        self._known: list[KnownFold] = []
        self._verbatim: list[Item] | None = None

    # Reading.

    @_harmless
    def read(self, state: Any) -> Any:
        """`state` with the short list in it. A `Send` may have the list under any key."""
        run = self._run
        if not (run.view.fold.before or run.recalled.before or run.reordered.before or self.node.blocks_user_input):
            return state
        short = map_lists(state, None if self.node.was_sent else self._name, self._shown)
        return state if short is state else without_stale_event(short, self._name)

    def _shown(self, given: list[Item]) -> list[Item]:
        run = self._run
        items = run.reordered.view(given) or given
        if not self.node.opts_out:
            # A subgraph recalls for itself, so that no passage gets into its state.
            for fold in (run.view.fold, NO_FOLD if self.node.has_subgraph else run.recalled):
                items = self._folded(items, fold)
        if self.node.blocks_user_input:  # and would take what a tool said, quoted in our summary, for the user's words
            return [item for item in items if not name_of(item)]
        if items is not given and (given is run.live or given is run.reordered.before):
            self._lent.append((items, list(items)))
        return items

    def _folded(self, items: list[Item], fold: Fold) -> list[Item]:
        if (short := fold.view(items)) is None:
            found = fold_of_payload(items, fold, self.scope) if self.node.was_sent else fold.moved_to(items)
            short, fold = (found.after, found) if found else (items, NO_FOLD)
        self._folds += [fold] if fold.before else []
        return short

    # Writing.

    @_harmless
    def write(self, writes: Writes) -> Writes:
        """The writes as they would have been on the bare saver. The task's router reads them next."""
        self._repeat_changes_in_place()
        if not (self._folds or self._run.view.summary or self._run.view.fold.before):
            return writes
        return [(to, self._written_value(to, value)) for to, value in writes]

    def _written_value(self, to: str, value: Any) -> Any:
        if to not in (self._run.channel, TASKS):
            return value
        value = self._undone_value(value)
        if to == TASKS:
            return value
        written = written_to(self._name, value)
        self._written += written
        self._run.written_by_task(written)
        return self._without_old_removals(value, written)

    def _undone_value(self, value: Any) -> Any:
        if is_message(value) and id_of(value):  # one message by itself
            undone = self._undone([value])
            return value if are_identical(undone, [value]) else undone
        return map_lists(value, self._name, self._undone)

    def _undone(self, written: list[Item]) -> list[Item]:
        if written is self._verbatim:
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
        """The reducer would fail to find an archived message. `finish` gets the originals, and writes the removal."""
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

    # When the node has returned, or raised `error`.

    def has_work_left(self, error: Exception | None) -> bool:
        """Whether `finish` has anything to do. This only reads."""
        with self.scope.harmless():
            view = self._run.view
            return bool(self._withheld) or view.unfolded_for(self._all_written(error)) is not view
        return False

    def finish(self, error: Exception | None) -> None:
        """Give the state the originals of any archived messages that the task has written or removed."""
        with self.scope.harmless():
            self._run.unfold_for(self._all_written(error))

    def _all_written(self, error: Exception | None) -> list[Item]:
        """A subgraph's `Command.PARENT` arrives as an error, and LangGraph writes its update afterwards."""
        handed = written_to(self._name, handed_to_parent(error))
        return [*self._written, *self._undone(handed)] if handed else self._written

    def rewrite(self) -> None:
        """Redo the writes so far, now that the state has its originals."""
        self.node.map_writes(self._run.channel, lambda v: self._undone_value(self._withheld.pop(id(v), v)))

    # What the run learns from the task.

    def subgraph_ended(self, folds: Sequence[Fold], known: Sequence[KnownFold]) -> None:
        """A subgraph shortened its copy with `folds`, and what it hands back may have their stand-ins."""
        self._folds += [fold for fold in folds if fold.before]
        self._known += known

    def update(self, view: View) -> View:
        """The view with any edit that the task made to the summary, and with the summaries of its subgraphs."""
        view = view.with_summary_from(self._stand_ins) if self._stand_ins else view
        return view.knowing(self._known)
