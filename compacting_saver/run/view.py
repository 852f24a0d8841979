"""A graph's list, and the short list that its nodes get instead, from the state or in a `Send`.

A `View` never changes. Each method returns a new one, or the same one if there was nothing to do. They may read the
archive, but store nothing, so any of them can be given up half way and begun again.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from langgraph.types import Send

from ..adapter.channels import map_lists
from ..archive.history import (
    Summary,
    marks_of,
    outdated_quotes,
    shown_with,
    stays_tidy,
    summaries,
    summary_of,
    unfolding,
    whole_history,
)
from ..archive.known import KnownFold, Shortening, known_in_archive
from ..archive.parts import Archive, ArchiveError, Part
from ..archive.records import Outline
from ..plan.fold import NO_FOLD, Fold
from ..plan.limits import Size
from ..plan.messages import Item, are_same, begins_with, id_of, ids_of, leading_systems, lost_any
from ..plan.meter import Meter
from ..plan.standins import origin_of
from ..plan.tokens import TokenCounter
from .engine import Scope
from .threads import Job


@dataclass(frozen=True, eq=False)
class View:
    scope: Scope
    archive: Archive
    meter: Meter
    """Remembers the sizes of the short list that it last counted."""

    items: list[Item]
    """The list in the graph's state. It has a summary itself if it was loaded short."""
    fold: Fold
    short: list[Item]
    """`items` with `fold` applied."""
    summary: Summary | None = None
    """That of `short`."""
    summary_in_state: Summary | None = None
    """That of `items`."""
    known: tuple[KnownFold, ...] = ()
    """The folds behind a summary that the list has lost, or that a subgraph wrote of its copy. They may still fit."""
    unsaved: tuple[Shortening, ...] = ()
    """The compactions in `fold` that have yet to be stored and announced."""

    @classmethod
    def empty(cls, scope: Scope) -> View:
        return cls(scope, scope.archive(), Meter(scope.thread.counts, scope.store.will_block), [], NO_FOLD, [])

    @property
    def origin(self) -> str:
        return origin_of(self.short)

    @property
    def job(self) -> Job:
        return self.scope.thread.job(self.origin)

    @property
    def stored(self) -> list[Item]:
        """What the checkpoints hold."""
        return self.items if self.scope.settings.full_state else self.short

    @functools.cached_property
    def outline(self) -> Outline | None:
        """The fold as it is stored beside a state that keeps every message."""
        return Outline.of(self.fold) if self.scope.settings.full_state and self.fold.before else None

    @property
    def staged(self) -> list[Part]:
        """The archive parts that `short` names, and that are not stored yet."""
        return [part for each in self.unsaved if not each.to_save.is_saved for part in each.to_save.parts]

    @property
    def fold_of_stored(self) -> Fold:
        """The fold from the list that the last checkpoint holds to `short`."""
        if self.scope.settings.full_state:
            return self.fold
        return functools.reduce(lambda a, b: a.then(b, a.before), (each.fold for each in self.unsaved))

    @property
    def overhead(self) -> int:
        """The tokens that requests carry beside the list."""
        self.meter.follow(self.short)
        return self.meter.overhead

    def _of(self, items: list[Item], fold: Fold) -> View:
        short = fold.view(items)
        assert short is not None, "the fold was made of these messages"
        in_state = summary_of(items, self.archive)
        summary = in_state if short is items else summary_of(short, self.archive)
        return replace(self, items=items, fold=fold, short=short, summary=summary, summary_in_state=in_state)

    # When the graph's list has changed.

    def following(self, items: list[Item]) -> View:
        """The view of the list as it is now. Its `items` are other messages if the list had to be put right."""
        if begins_with(items, self.items) and leading_systems(self.short) < len(self.short):
            new = items[len(self.items) :]
            if not new:
                return self
            if stays_tidy(self.summary_in_state, new, self.archive):
                return replace(self, items=self.items + new, short=self.short + new)
        return self._changed_to(items)

    def _changed_to(self, items: list[Item]) -> View:
        view, seen = self, {*ids_of(self.items)}
        new = [item for item in items if id_of(item) not in seen] if seen else items
        if not stays_tidy(summary_of(items, self.archive), new, self.archive):
            # An archived message was written again, or a second summary was. Either has landed at the end.
            with contextlib.suppress(ArchiveError):  # `history` names the damage. The thread still has to go on.
                strays = [each.item for each in summaries(items, self.archive) if id_of(each.item) not in seen]
                items = whole_history(items, self.archive)
                view = self.with_earlier_summaries(*strays)
        fold = self.fold if self.fold.view(items) is not None else self.fold.moved_to(items)
        view = view._of(list(items), fold or NO_FOLD)
        if self.summary and not (view.summary and view.summary.name == self.summary.name):
            view = view.with_known_folds(view._folds_behind(self.short))
        return view.up_to_date(self.short) if lost_any(self.short, view.short) else view

    def up_to_date(self, earlier: Sequence[Item] = ()) -> View:
        """This view, or that of the originals if a stand-in may repeat a message that was edited or removed.

        A summary's writer also sees messages that stay in the list. `earlier` is the short list before the change.
        """
        shown = shown_with(self.summary, earlier, self.archive)
        if (not shown or shown <= marks_of(self.short, self.archive)) and not outdated_quotes(self.short):
            return self
        with contextlib.suppress(ArchiveError):
            view = self._of(whole_history(self.items, self.archive), NO_FOLD)
            return view.with_known_folds(view._folds_behind(self.short))
        return self

    def with_summary_from(self, written: list[Item]) -> View:
        """With the edit, if a node wrote the fold's summary back in other words."""
        fold = self.fold.with_summary_from(written)
        return self if fold is self.fold else self._of(self.items, fold)

    # Putting the originals back in `items`. `short` does not change.

    def unfolded(self, like: Sequence[Item] = ()) -> View:
        """With all the originals, or only those that `like` has too: the same list, as it was at another time."""
        with contextlib.suppress(ArchiveError):
            fold = unfolding(self.items, self.archive, like)
            if not are_same(fold.before, self.items):
                later = self.fold.moved_to(fold.after) if self.fold.before else None
                return self._of(fold.before, fold.then(later, fold.before) if later else fold)
        return self

    def unfolded_for(self, written: Sequence[Item]) -> View:
        """With the originals that `written` names by id, so that the graph's reducer finds them."""
        if not (own := self.summary_in_state):
            return self
        theirs, lineage = summary_of(written, self.archive), self.archive.lineage(own.name)
        is_earlier = bool(theirs and theirs.name != own.name and self.archive.descends(own.name, theirs.name))
        if theirs and is_earlier and not lineage.holds_any(theirs.name, written):
            return self.unfolded(like=written)
        return self.unfolded() if lineage.holds_any(own.name, written) else self

    # A subgraph's list, which may be a copy of its parent's.

    def extends(self, theirs: Sequence[Item]) -> bool:
        """Whether the list begins with all of `theirs`."""
        ours, theirs = (each[leading_systems(each) :] for each in (self.items, theirs))
        return 0 < len(theirs) <= len(ours) and all(
            (id_of(a) or a) == (id_of(b) or b) for a, b in zip(ours, theirs, strict=False)
        )

    def with_parents_summary(self, theirs: list[Item]) -> View | None:
        """The list under the summary of `theirs`, if it is only an older copy of that list."""
        archive, own, their = self.archive, self.summary_in_state, summary_of(theirs, self.archive)
        if not (their and self.items) or (own and own.name == their.name):
            return None
        places = [i for i, item in enumerate(theirs) if not archive.name_of(item)]
        if own and archive.descends(their.name, own.name):
            lineage = archive.lineage(their.name)
            ours = [m for m in self.items if not (archive.name_of(m) or lineage.holds_any(their.name, [m]))]
            whole = [theirs[i] for i in places]
        elif self.origin == their.name.origin:  # at the first summary, and after an edit
            ours, whole = (whole_history(each, archive, missing=[]) for each in (self.items, theirs))
        else:
            return None
        ids = ids_of(ours)
        if None in ids or ids != ids_of(whole[: len(ids)]):
            return None
        shared = set(ids)
        end = max([their.at, *(i for i in places if id_of(theirs[i]) in shared)])
        return self._of(theirs[: end + 1], NO_FOLD)

    # Folds.

    def with_fold(self, fold: Fold) -> View:
        return self._of(self.items, fold)

    def with_outline(self, outline: Outline | None) -> View:
        """With the fold that was stored beside a state that keeps every message."""
        if outline is None or self.fold.before:
            return self
        fold = outline.fold_of(self.items) if self.scope.settings.full_state else None
        return self._of(self.items, fold) if fold else self.with_earlier_summaries(outline.summary)

    def with_earlier_summaries(self, *earlier: Item | None) -> View:
        """Knowing the folds behind these summaries, which the list once had."""
        current = self.summary and self.summary.name
        lost = [item for item in earlier if item and self.archive.name_of(item) != current]
        return self.with_known_folds([fold for item in lost for fold in self._folds_behind([item])])

    def with_known_folds(self, folds: Sequence[KnownFold]) -> View:
        return replace(self, known=(*self.known, *folds)) if folds else self

    def _folds_behind(self, short: list[Item]) -> list[KnownFold]:
        return known_in_archive(short, self.archive, self.scope.settings.policy.prefix, self.short)

    def shortened_by(self, shortening: Shortening) -> View:
        """With one more compaction, which was made of `short`."""
        view = replace(self, unsaved=(*self.unsaved, shortening))
        view = replace(view, archive=self.scope.archive(view.staged))
        return view._of(self.items, self.fold.then(shortening.fold, self.items))

    def once_saved(self) -> View:
        """For when its compactions are stored. The known folds have had their chance, unless a summary is owed."""
        known = () if self.summary and not self.summary.name.draft else self.known
        return replace(self, archive=self.scope.archive(), unsaved=(), known=known) if self.unsaved else self


def short_sends(sends: Sequence[Any], fold: Fold, scope: Scope) -> list[Any]:
    """The `Send`s with each copy of the list shortened, except those for a node that has opted out."""

    def short(items: list[Item]) -> list[Item]:
        found = fold_of_payload(items, fold, scope)
        return found.after if found else items

    def is_shortened(send: Any) -> bool:
        return bool(fold.before) and isinstance(send, Send) and send.node not in scope.state.opted_out

    return [map_lists(send, None, short) if is_shortened(send) else send for send in sends]


def fold_of_payload(items: list[Item], fold: Fold, scope: Scope) -> Fold | None:
    """How `fold` shortens a list that a router sent to a node. None if it is to be left as it is.

    The router may have filtered the graph's list, or added to it. Such a list is only shortened if it is over the
    trigger by itself, since a short one may be a batch of old messages that the node is meant to work on.
    """
    part = fold.of_part(items)
    if part is None or (whole := fold.moved_to(items)):
        return part and whole
    trigger = scope.limits.trigger
    tokens = sum(map(TokenCounter().message, items)) if trigger.tightest.tokens else 0
    return part if trigger.load(Size(len(items), tokens)) >= 1 else None
