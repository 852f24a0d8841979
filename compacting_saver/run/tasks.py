"""What passes between a run and its tasks: they read the view, and the stand-ins that they write become originals."""

from collections.abc import Sequence
from typing import Any

from ..adapter.channels import is_delta, map_lists, without_stale_event
from ..adapter.loop import Loop
from ..adapter.names import TASKS
from ..plan.fold import NO_FOLD, Fold
from ..plan.messages import Item, id_of
from ..recall.auto import Recaller
from .job import Step
from .view import View


class Tasks:
    def __init__(self, view: View, loop: Loop, channel: str) -> None:
        """`channel` is the one that holds the list."""
        self._view, self._loop, self._channel = view, loop, channel
        self._name = view.scope.settings.channel
        self._recaller: Recaller | None = None
        self._recalled = NO_FOLD
        self._reordered = NO_FOLD
        """From the list with which this step's tasks were prepared to the one that the channel was then given."""
        self._from_subgraphs: list[list[Step]] = []
        self._verbatim: list[Item] | None = None

    def begin_step(self, prepared_with: list[Item] | None) -> None:
        """Once the view has followed the list. `prepared_with` is what the tasks hold, if it had to be put in order."""
        view, self._reordered = self._view, NO_FOLD
        if prepared_with is not None:
            self._reordered = Fold(list(prepared_with), list(view.items), [None] * len(view.items))
        for steps in self._from_subgraphs:
            view.take_over(steps)
        self._from_subgraphs = []

    def recall(self) -> None:
        """Add the passages that match the request to what the tasks read."""
        view, scope = self._view, self._view.scope
        if self._recaller is None:
            self._recaller = Recaller(scope.engine.shared.searcher, scope.settings.policy.counter, scope.limits)
        self._recalled = self._recaller.fold_of(view.items, view.fold, view.short, view.archive)

    def subgraph_compacted(self, steps: list[Step]) -> None:
        """They are undone in what it hands back, and the view takes them over at the next step."""
        self._from_subgraphs.append(steps)

    def for_the_state(self) -> list[Item] | None:
        """The short list, for a node to write with its stand-ins as they are. None if it has none."""
        self._verbatim = list(self._view.short) if self._view.fold.before else None
        return self._verbatim

    @property
    def changes_reads(self) -> bool:
        return bool(self._view.fold.before or self._recalled.before or self._reordered.before)

    def read(self, state: Any, is_subgraph: bool) -> Any:
        """A subgraph recalls for itself, so that no passage gets into its state."""
        fold, recalled = self._view.fold, NO_FOLD if is_subgraph else self._recalled

        def shown(items: list[Item]) -> list[Item]:
            return recalled.applied(fold.applied(self._reordered.view(items) or items))

        short = map_lists(state, self._name, shown)
        return state if short is state else without_stale_event(short, self._name)

    def write(self, writes: Sequence[tuple[str, Any]]) -> Sequence[tuple[str, Any]]:
        if not (self._view.fold.before or self._recalled.before or self._from_subgraphs):
            return writes
        return [(to, self._undone(value) if to in (self._channel, TASKS) else value) for to, value in writes]

    def _undone(self, value: Any) -> Any:
        if id_of(value):  # one message by itself
            undone = self._undone_list([value])
            return value if len(undone) == 1 and undone[0] is value else undone
        return map_lists(value, self._name, self._undone_list)

    def _undone_list(self, written: list[Any]) -> list[Any]:
        """A node that hands its list back hands back the originals."""
        if written is self._verbatim:
            return written
        for step in [step for steps in self._from_subgraphs for step in reversed(steps)]:
            written = step.fold.undone(written)
        written = self._recalled.undone(written)
        self._view.edit_summary(written)
        fold = self._view.fold
        undone = fold.undone(written)
        if is_delta(self._loop.channels[self._channel]):
            evicted = {id_of(fold.before[i]) for i in fold.evicted}
            if not evicted.isdisjoint(map(id_of, undone)):  # which could not be replayed on a snapshot of the view
                self._loop.snapshot(self._channel)
        return undone
