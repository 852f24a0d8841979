"""A fold: a list, the shorter list that takes its place, and which message of the one became which of the other."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from langchain_core.messages import RemoveMessage

from .content import mark_of
from .messages import Item, are_identical, begins_with, has_unique_ids, id_of, is_same, role_of
from .providers import rebound, unbound
from .standins import name_of, reference_of


@dataclass(frozen=True, eq=False)
class Fold:
    before: list[Item]
    after: list[Item]
    sources: list[int | None]
    """For each message of `after`, its index in `before`; None for a summary or a note that the fold adds."""

    @cached_property
    def evicted(self) -> list[int]:
        return sorted(set(range(len(self.before))).difference(self.sources))

    @cached_property
    def changed_ids(self) -> set[str | None]:
        """Of the messages that it evicts or shortens."""
        kept = {i for item, i in zip(self.after, self.sources, strict=True) if i is not None and item is self.before[i]}
        return {id_of(item) for i, item in enumerate(self.before) if i not in kept} - {None}

    @property
    def is_worth_taking(self) -> bool:
        """It changes something, and leaves the newest message in view."""
        return not are_identical(self.after, self.before) and len(self.before) - 1 in self.sources

    @cached_property
    def summary(self) -> Item | None:
        added = (item for item, source in zip(self.after, self.sources, strict=True) if source is None)
        return next((item for item in added if (name := name_of(item)) and not name.note), None)

    def view(self, items: list[Item]) -> list[Item] | None:
        """`items` with the fold applied, if they begin with the very objects that it was made of."""
        if not self.before:
            return items
        if begins_with(items, self.before):
            return self.after + items[len(self.before) :]
        return None

    def applied(self, items: list[Item]) -> list[Item]:
        """`items` with the fold applied if it can be, and as they are if not."""
        if (short := self.view(items)) is not None:
            return short
        fold = self.moved_to(items)
        return fold.after if fold else items

    def moved_to(self, items: list[Item], exactly: bool = False) -> Fold | None:
        """The same fold of a list that was reloaded, edited or added to. None if what it evicts has changed.

        With `exactly`, also None if a message that it shortens has changed, or the first that it keeps is gone.
        """
        places = self._places_in(items) if len(items) >= len(self.evicted) else None
        if places is None:
            return None
        if not all((at := places[i]) is not None and is_same(self.before[i], items[at]) for i in self.evicted):
            return None
        if exactly and self.evicted and None in places[self.evicted[-1] + 1 :][:1]:
            return None
        known = [at for at in places if at is not None]
        entries: list[tuple[Item, int | None]] = [(items[at], at) for at in range(known[0] if known else 0)]
        for item, source in zip(self.after, self.sources, strict=True):
            if source is None:
                entries.append((item, None))
            elif (at := places[source]) is not None:
                if item is self.before[source]:
                    item = items[at]
                elif not is_same(self.before[source], items[at]):
                    if exactly:
                        return None
                    item = unbound(items[at])
                entries.append((item, at))
        entries += [(items[at], at) for at in range(known[-1] + 1 if known else 0, len(items))]
        return self._of_entries(items, entries, has_gaps=None in places)

    def of_part(self, items: list[Item]) -> Fold | None:
        """The same fold of a list that has only some of the messages, and perhaps others among them.

        None unless the list has both a message that the fold changes, and one that it leaves or that came later.
        """
        known = {id_of(item) or id(item): i for i, item in enumerate(self.before)}
        kept = {source: j for j, source in enumerate(self.sources) if source is not None}
        stand_ins = deque(j for j, source in enumerate(self.sources) if source is None)
        entries: list[tuple[Item, int | None]] = []
        has_change = has_kept = False
        for at, item in enumerate(items):
            i = known.get(id_of(item) or id(item))
            is_ours = i is not None and is_same(self.before[i], item)
            j = kept.get(i) if i is not None and is_ours else None
            if is_ours and j is None:
                has_change = True
                continue
            while stand_ins and (has_change if j is None else stand_ins[0] < j):
                entries.append((self.after[stand_ins.popleft()], None))
            is_shortened = i is not None and j is not None and self.after[j] is not self.before[i]
            entries.append((self.after[j] if j is not None and is_shortened else item, at))
            has_change, has_kept = has_change or is_shortened, has_kept or is_ours or has_change
        entries += [(self.after[j], None) for j in stand_ins]
        return self._of_entries(items, entries, has_gaps=True) if has_change and has_kept else None

    def _of_entries(self, items: list[Item], entries: list[tuple[Item, int | None]], has_gaps: bool) -> Fold:
        entries = [entry for j, entry in enumerate(entries) if not has_gaps or _belongs(entries, j, self.summary)]
        return Fold(list(items), [item for item, _ in entries], [at for _, at in entries])

    def _places_in(self, items: Sequence[Item]) -> list[int | None] | None:
        """Where each message of `before` is now. None if they were reordered, or anything was put among them."""
        if not (has_unique_ids(self.before) and has_unique_ids(items)):
            return [i if i < len(items) else None for i in range(len(self.before))]
        index = {id_of(item): i for i, item in enumerate(items)}
        places = [index.get(id_of(item)) for item in self.before]
        known = [at for at in places if at is not None]
        in_front = items[: known[0]] if known else []
        in_order = all(b == a + 1 for a, b in pairwise(known)) and all(role_of(m) == "system" for m in in_front)
        return places if in_order else None

    def then(self, later: Fold, items: list[Item]) -> Fold:
        """One fold of `items` for two in a row, where `later` folds this one's view of them."""
        sources = [*self.sources, *range(len(self.before), len(items))]
        return Fold(list(items), later.after, [None if i is None else sources[i] for i in later.sources])

    def undone(self, written: list[Any]) -> list[Any]:
        """What a node wrote, having read `after`, as if it had read `before`."""
        if not any(_key(item) in self._changed for item in written):
            return written
        places = [*self._places_of(written)]
        summary = next((j for j, item in enumerate(self.after) if item is self.summary), -1)
        has_summary = any(j == summary and not _removes(item) for j, item in zip(places, written, strict=True))
        owed = deque(self.evicted if has_summary else ())
        last = max(n for n, j in enumerate(places) if j is not None)
        undone: list[Any] = []
        for n, (item, j) in enumerate(zip(written, places, strict=True)):
            source = None if j is None else self.sources[j]
            if j == summary and _removes(item):
                undone += [RemoveMessage(identity) for i in self.evicted if (identity := id_of(self.before[i]))]
            elif j is None or (source is not None and _removes(item)):
                undone.append(item)
            elif source is not None:
                while owed and owed[0] < source:
                    undone.append(self.before[owed.popleft()])
                undone.append(item if self.after[j] is self.before[source] else _restored(item, self.before[source]))
            if n == last:
                undone += [self.before[i] for i in owed]
        return undone

    def with_summary_from(self, written: list[Any]) -> Fold:
        """The fold with the edit, if a node wrote its summary back with other words."""
        summary = self.summary
        edits = [item for item in written if summary is not None and _key(item) == _key(summary) and not _removes(item)]
        if not edits or mark_of(edits[-1]) == mark_of(summary):
            return self
        return Fold(self.before, [edits[-1] if item is summary else item for item in self.after], self.sources)

    def _places_of(self, written: list[Any]) -> Iterator[int | None]:
        """Where each message is in `after`. Those without ids may say the same, and are matched in order."""
        unused: dict[Hashable, deque[int]] = defaultdict(deque)
        for j, item in enumerate(self.after):
            unused[_key(item)].append(j)
        for item in written:
            if places := unused[_key(item)]:
                yield places[0] if id_of(item) else places.popleft()
            else:
                yield None

    @cached_property
    def _changed(self) -> set[Hashable]:
        pairs = zip(self.after, self.sources, strict=True)
        return {_key(item) for item, source in pairs if source is None or item is not self.before[source]}


NO_FOLD = Fold([], [], [])


def _belongs(entries: Sequence[tuple[Item, int | None]], j: int, summary: Item | None) -> bool:
    """Whether a message keeps its place with others gone. An acknowledgement must still lead to a human message, and a
    line to go on must follow a result or the summary."""
    item, source = entries[j]
    if source is not None or item is summary:
        return True
    before, after = entries[j - 1][0], [role_of(entry[0]) for entry in entries[j + 1 : j + 2]]
    if role_of(item) == "user":
        return role_of(before) == "tool" or (before is summary and after != ["user"])
    return role_of(before) != "assistant" and after != ["assistant"]


def _key(item: Any) -> Hashable:
    return id_of(item) or name_of(item) or mark_of(item)


def _removes(item: Any) -> bool:
    return isinstance(item, RemoveMessage)


def _restored(item: Item, original: Item) -> Item:
    """The original of a placeholder or of an unbound reply, unless the node has edited it."""
    if reference_of(item):
        return original
    edited = rebound(item)
    return original if is_same(edited, original) else edited
