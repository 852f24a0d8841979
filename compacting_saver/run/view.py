"""A graph's list, and the short view of it that the nodes get: keeps the two in step as the list changes."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from ..adapter.channels import merges_by_id
from ..archive.folds import Clue, Sections, can_take_effect, in_effect, refit
from ..archive.history import Summary, go_with, marks_of, shown_with, summaries, summary_of, unfolding, whole_history
from ..archive.parts import ArchiveError, Part
from ..archive.records import Outline
from ..plan.fold import NO_FOLD, Fold
from ..plan.messages import Item, are_same, begins_with, id_of, ids_of, leading_systems
from ..plan.meter import Meter, Reading
from ..plan.standins import origin_of
from ..recall.auto import turn_under_way
from ..reports import Compaction, as_dict
from .engine import Scope
from .job import Job, Step, Unsaved
from .planning import newly_staged

_MOST_EARLIER_FOLDS = 8


class View:
    def __init__(self, scope: Scope, saves_at_once: bool) -> None:
        self.scope = scope
        self.saves_at_once = saves_at_once
        """In a run, a fold's parts are saved as it is taken. At rest they wait until the head has been read again."""
        self.items: list[Item] = []
        """The list in the graph's state."""
        self.short: list[Item] = []
        self.fold = NO_FOLD
        self.lead = 0
        """How many system messages open the short list."""
        self.summary: Summary | None = None
        """The short list's."""
        self.summary_in_state: Summary | None = None
        self.steps: list[Step] = []
        self.inherited: list[Step] = []
        """The compactions that the list had been through when it was unfolded, or loaded whole."""
        self.reports: list[Compaction] = []
        self.meter = Meter(scope.thread.counts, scope.store.will_block)
        self.archive = scope.archive()
        self._earlier: list[Fold] = []
        self._lost: list[Item] = []
        """The last short list that had a summary, once the list has changed too much for its fold."""
        self._clues: list[Clue] = []
        self._outline: tuple[Fold, Outline | None] = NO_FOLD, None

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

    @property
    def outline(self) -> Outline | None:
        """Of the fold, if there is one. It is kept, since to make it takes a look at every message."""
        if self._outline[0] is not self.fold:
            self._outline = self.fold, Outline.of(self.fold) if self.fold.before else None
        return self._outline[1]

    @property
    def staged(self) -> list[Part]:
        return [part for step in self.steps if not step.unsaved.is_saved for part in step.unsaved.parts]

    @property
    def overhead(self) -> int:
        self.meter.follow(self.short)
        return self.meter.overhead

    def begin_with(self, items: list[Item], reading: Reading | None = None) -> None:
        """Take a list as it is, without checking its order. `reading` is what a meter has made of it before."""
        self._set(list(items), NO_FOLD)
        self.meter.resume(reading, self.short)

    def _set(self, items: list[Item], fold: Fold) -> None:
        short = fold.view(items)
        assert short is not None, "the fold was made of these messages"
        in_state = summary_of(items, self.archive)
        self.summary = in_state if short is items else summary_of(short, self.archive)
        self.items, self.fold, self.short = items, fold, short
        self.summary_in_state, self.lead = in_state, leading_systems(short)

    def follow(self, items: list[Item]) -> bool:
        """Take the list as it is now. True if it had to be put in order, so that the state should get `self.items`."""
        known, archive = self.items, self.archive
        if has_grown := begins_with(items, known):
            new = items[len(known) :]
        else:
            ids = {*ids_of(known)}
            new = [item for item in items if id_of(item) not in ids]
        opens_alike = has_grown and self.lead < len(self.short)
        if new and not go_with(self.summary_in_state if opens_alike else summary_of(items, archive), new, archive):
            self.scope.store.will_block()
            with contextlib.suppress(ArchiveError):  # `history` names the damage. The thread still has to go on.
                whole = whole_history(items, archive)
                found = sorted(summaries(items, archive), key=lambda each: each.name.depth)
                self._refold(whole)
                self._clues += [Clue(each.item) for each in found]
                return True
        if opens_alike:
            self.items, self.short = known + new, self.short + new
        elif has_grown:
            self._set(list(items), self.fold)
        else:
            was = self.short
            self._refold(list(items))
            return self.drop_outdated_summary(was)
        return False

    def drop_outdated_summary(self, was: list[Item]) -> bool:
        """Go back to the originals if the summary's writer was shown a message that has changed. True if so."""
        shown = shown_with(self.summary, was, self.archive)
        if not shown or shown <= marks_of(self.short, self.archive):
            return False
        self._set(whole_history(self.items, self.archive), NO_FOLD)
        return True

    def _refold(self, items: list[Item]) -> None:
        """Keep the newest fold that the change has left whole."""
        folds = (fold if fold.view(items) is not None else fold.moved_to(items) for fold in (self.fold, *self._earlier))
        fold = next(filter(None, folds), NO_FOLD)
        if self.summary and not summary_of(fold.view(items) or [], self.archive):
            self._lost = self.short
        if fold is NO_FOLD:
            self._earlier = []
        self._set(items, fold)

    def unfold_for(self, written: Sequence[Item]) -> bool:
        """Bring the originals back into `self.items` if `written` has any of their ids, for the reducer to work on."""
        if not (own := self.summary_in_state):
            return False
        theirs, lineage = summary_of(written, self.archive), self.archive.lineage(own.name)
        is_earlier = bool(theirs and theirs.name != own.name and self.archive.descends(own.name, theirs.name))
        if theirs and is_earlier and not lineage.holds_any(theirs.name, written):
            return self.unfold(like=written)
        return lineage.holds_any(own.name, written) and self.unfold()

    def unfold(self, like: Sequence[Item] = ()) -> bool:
        """The nodes' list stays as it is."""
        with contextlib.suppress(ArchiveError):
            fold = unfolding(self.items, self.archive, like)
            if are_same(fold.before, self.items):
                return False
            later = self.fold.moved_to(self.items) if self.fold.before else None
            self._set(fold.before, fold.then(later, fold.before) if later else fold)
            self.inherited.insert(0, Step.saved(fold))
            return True
        return False

    def become_copy_of(self, theirs: list[Item]) -> bool:
        """Where a subgraph's list is only an older copy of its parent's, take the parent's summary for it."""
        own, their = self.summary_in_state, summary_of(theirs, self.archive)
        if not (their and self.items) or (own and own.name == their.name):
            return False
        lineage = self.archive.lineage(their.name)
        places = [i for i, item in enumerate(theirs) if not self.archive.name_of(item)]
        if own and self.archive.descends(their.name, own.name):
            ours = [m for m in self.items if not (self.archive.name_of(m) or lineage.holds_any(their.name, [m]))]
            whole = [theirs[i] for i in places]
        elif self.origin == their.name.origin:  # at the first summary, and after an edit
            ours, whole = (whole_history(each, self.archive, missing=[]) for each in (self.items, theirs))
        else:
            return False
        ids = [*map(id_of, ours)]
        if None in ids or ids != [*map(id_of, whole[: len(ids)])]:
            return False
        shared = set(ids)
        places = [i for i in places if id_of(theirs[i]) in shared]
        self._set(theirs[: max([their.at, *places]) + 1], NO_FOLD)
        self.inherited = []
        return True

    def remember(self, outline: Outline | None, *clues: Clue | None) -> None:
        """Go on from a fold that was made before this view was."""
        may_fit = self.fold is NO_FOLD and self.scope.settings.full_state
        if outline and may_fit and (fold := outline.fold_of(self.items)):
            self._set(self.items, fold)
            self.inherited, self._outline = [Step.saved(fold)], (fold, outline)
        else:
            self._clues += filter(None, [*clues, outline and outline.clue])

    def edit_summary(self, written: list[Item]) -> None:
        if (fold := self.fold.with_summary_from(written)) is not self.fold:
            self._set(self.items, fold)

    def recover(self, running: bool) -> bool:
        """Fold the list under a summary that is already paid for, if there is one that still fits."""
        if not (self._lost or self._clues) or self.summary:
            return False
        self.scope.store.will_block()
        if lost := summary_of(self._lost, self.archive):
            self._clues.insert(0, Clue(lost.item))
            with contextlib.suppress(ArchiveError):
                step, self._lost = Step.saved(unfolding(self._lost, self.archive)), []
                if self.take(step):
                    return True
        self._lost = []
        while self._clues and self.short:
            clue, archive = self._clues.pop(), self.scope.archive(self.staged)
            by_id = merges_by_id(self.scope.state.channel, self.short[-1])
            if fold := refit(Sections.of(self.short, archive), clue, archive, self.scope.settings.policy.prefix, by_id):
                stored = summary_of([clue.summary], archive)
                lineage = stored and archive.lineage(stored.name)
                parts = [part for part in newly_staged(archive, self.staged) if not (lineage and lineage.has(part.key))]
                if self.take(Step(fold, Unsaved(parts, None)), running):
                    return True
        return False

    def take_over(self, steps: Sequence[Step]) -> None:
        """Apply a subgraph's compactions: on top of this view's own, or in their place if it went another way."""
        own = self.fold
        if not self.take(steps[0]) and own.before and steps[0].fold.moved_to(self.items, exactly=True):
            self._set(self.items, NO_FOLD)
            if not self.take(steps[0]):
                self._set(self.items, own)
        for step in steps[1:]:
            self.take(step)

    def is_copy_of(self, theirs: Sequence[Item]) -> bool:
        """The list begins with all of its parent graph's."""
        ours, theirs = (each[leading_systems(each) :] for each in (self.items, theirs))
        return 0 < len(theirs) <= len(ours) and all(
            (id_of(a) or a) == (id_of(b) or b) for a, b in zip(ours, theirs, strict=False)
        )

    def take(self, step: Step, running: bool | None = None) -> bool:
        """Apply a compaction, if it fits. Without `running`, it has taken effect in another view of the same list."""
        fold = step.fold.moved_to(self.short, exactly=True)
        if fold is None or not _is_worth_taking(fold):
            return False
        if running is not None:
            if not can_take_effect(self.short):
                return False
            self.scope.store.will_block()
            archive = self.scope.archive()
            fold = in_effect(fold, archive, running)
            for part in step.unsaved.parts if running else ():
                part.during = turn_under_way(self.short, archive)
            if archive.staged and step.unsaved.is_saved:
                step = Step(fold, Unsaved([], None))
            step.unsaved.parts += archive.staged.values()
        step, overhead = Step(fold, step.unsaved), self.overhead
        self._fill_in_report(step.unsaved, fold)
        if self.saves_at_once and not step.unsaved.is_saved:
            self.scope.store.will_block()
            with self.scope.thread.writing:
                if self.scope.thread.is_deleted:
                    return False
                self.save([step])
            self.announce([step])
        self.scope.thread.counts.compacted(fold.after, overhead)
        self._earlier = [self.fold, *self._earlier][:_MOST_EARLIER_FOLDS]
        self._set(self.items, self.fold.then(fold, self.items))
        self.steps.append(step)
        self.archive.staged = {part.key: part for part in self.staged}
        return True

    def _fill_in_report(self, unsaved: Unsaved, fold: Fold) -> None:
        if unsaved.report and not unsaved.is_saved:
            unsaved.report = replace(
                unsaved.report,
                time=datetime.now(UTC),
                messages_before=len(fold.before),
                messages_after=len(fold.after),
                tokens_before=self.meter.listed,
                tokens_after=sum(map(self.meter.size_of, fold.after)),
            )

    def save(self, steps: Sequence[Step], then: Callable[[], None] | None = None) -> None:
        """The parts first, then whatever names them, then the log: a crash in between leaves the thread as it was."""
        unsaved = [step.unsaved for step in steps if not step.unsaved.is_saved]
        self.archive.save([part for each in unsaved for part in each.parts])
        if then:
            then()
        for each in unsaved:
            each.is_saved = True
            if each.report or each.parts:
                with self.scope.logging_faults("has a compaction that is not in its log"):
                    self.archive.log(as_dict(each.report) if each.report else {}, each.parts)

    def announce(self, steps: Sequence[Step]) -> None:
        for step in steps:
            report, step.unsaved.report = step.unsaved.report, None
            if report:
                self.reports.append(report)
                self.scope.reporter.announce(report)


def _is_worth_taking(fold: Fold) -> bool:
    """It changes something, and leaves the newest message in view."""
    is_change = len(fold.after) != len(fold.before) or not begins_with(fold.after, fold.before)
    return is_change and len(fold.before) - 1 in fold.sources
