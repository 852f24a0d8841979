"""Works out one compaction of a view: from a known fold if one fits, or else by running the strategies.

Nothing here stores anything, so a worker can plan on a view while the run goes on.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..adapter.calls import name_of_model
from ..adapter.channels import merges_by_id
from ..archive.folds import NewSummary, Sections, carry_out
from ..archive.history import marks_of, original, shown_with, summary_of
from ..archive.known import KnownFold, Shortening, ToSave, Wording, best_fit
from ..archive.parts import Archive, ArchiveError
from ..plan.content import mark_of
from ..plan.cut import cut_out, request_in
from ..plan.fold import Fold
from ..plan.goal import Goal
from ..plan.limits import Size, fills_window
from ..plan.messages import Item
from ..plan.standins import Name, go_on_with, with_prefix
from ..reports import Compaction
from ..strategies.answers import NoSummary
from ..strategies.planner import Plan, Planner, Sizes
from ..strategies.sharing import SharedRequest
from ..strategies.writer import SummaryWriter
from .view import View


def known_shortening(view: View, goal: Goal) -> Shortening | None:
    """A compaction of the view under a summary that is already paid for, if one fits."""
    known, previous = [*view.job.known, *view.known], Wording.of(view.summary)
    if not any(each.previous == previous for each in known):
        return None
    archive = view.scope.archive(view.staged)
    sections = Sections.of(view.short, archive)
    marks = [mark_of(original(item, archive, missing=[])) for item in sections.body]
    chain = best_fit(known, previous, Counter(marks))
    for ready in [each.ready for each in reversed(chain) if each.ready]:
        if (fold := ready.fold.moved_to(view.short, exactly=True)) and fold.is_worth_taking:
            return Shortening(fold, ready.to_save)
    if not chain or chain[-1].summary == previous:
        return None
    # The list differs from the one that was summarized, though not in what was said. Archive it as it is now.
    last, span = chain[-1], Counter(mark for each in chain for mark in each.span.elements())
    cut = cut_out(span, marks, sections.body)
    if cut is None:
        return None
    shortening = _carried_out(
        view, goal, sections, archive, Plan(cut=cut, text=last.summary.text), last.name, last.shown
    )
    shortening.to_save.report = last.ready.to_save.report if last.ready else None  # if it was never announced
    return shortening


def _carried_out(
    view: View, goal: Goal, sections: Sections, archive: Archive, plan: Plan, name: Name, shown: Counter[int]
) -> Shortening:
    new, old, settings = None, sections.summary, view.scope.settings
    if plan.cut:
        before = old.text(settings.policy.prefix) if old and settings.summarizer and not old.name.draft else None
        # The new summary goes on from the old one, and so may repeat whatever that one's writer saw.
        earlier = shown_with(old, sections.body, archive)
        earlier -= marks_of([sections.body[i] for i in plan.cut.evicted] if earlier else [], archive)
        new = NewSummary(plan.cut, plan.text, name, before, shown | earlier, goal.asked)
    fold = carry_out(sections, plan.rewrites, new, archive, merges_by_id(view.scope.state.channel, sections.body[-1]))
    staged = {part.key for part in view.staged}
    return Shortening(fold, ToSave([part for key, part in archive.staged.items() if key not in staged]))


@dataclass(frozen=True)
class Planning:
    """A view with its sizes as they were counted. The view's meter goes on with the run."""

    view: View
    goal: Goal
    sizes: list[int]
    overhead: int

    def tokens_to_summarize(self) -> int:
        view, sections = self.view, Sections.of(self.view.short, self.view.archive)
        past = _Past(view, sections, view.archive)
        previous, unread = self._planner(sections, past).unread() if sections.places else ("", [])
        return sum(map(view.meter.size_of, unread)) + view.scope.settings.policy.counter.text(previous)

    def draft(self) -> Shortening | None:
        """Plan without waiting for the summarizer. `Digest` stands in for it."""
        return self._plan(with_summarizer=False)

    def run(self) -> Shortening | None:
        """Plan in full, and leave the result with the job, for whichever view it fits by then."""
        # The job's last plan may have come in since the caller looked.
        return known_shortening(self.view, self.goal) or self._plan(with_summarizer=True)

    def _plan(self, with_summarizer: bool) -> Shortening | None:
        view, scope, goal, started = self.view, self.view.scope, self.goal, time.monotonic()
        archive = scope.archive(view.staged)
        sections = Sections.of(view.short, archive)
        if not (sections.places and scope.can_archive()):
            return None
        past, writer = _Past(view, sections, archive), self._writer() if with_summarizer else None
        plan = self._planner(sections, past).run(writer)
        if plan is None:
            return None
        if with_summarizer and plan.draft and not writer:
            plan.error = NoSummary("the summarizer keeps failing, and was left out this time")
        report = self._report(plan, writer, time.monotonic() - started)
        if goal.reason == "catch-up" and plan.draft:
            scope.reporter.announce(report)
            return None  # the draft that is there already stays
        name = Name("", "", plan.draft, goal.ceiling, goal.stated_window)
        shown = marks_of(plan.shown, archive) | past.shown
        if plan.cut and writer and writer.shared and writer.has_shared:
            evicted = marks_of([sections.body[i] for i in plan.cut.evicted], archive)
            shown |= marks_of(writer.shared.shown, archive) - evicted
        shortening = _carried_out(view, goal, sections, archive, plan, name, shown)
        shortening.to_save.report = report
        if with_summarizer:
            view.job.remember(past.known_folds(shortening))
        return shortening

    def _planner(self, sections: Sections, past: _Past) -> Planner:
        policy, lead, body = self.view.scope.settings.policy, sections.lead, sections.body
        stays_first = sections.opens_thread and 0 in request_in(body, self.goal.running, self.goal.asked)
        quote = policy.counter.text(go_on_with(body[0])) if stays_first else 0
        sizes = Sizes(
            [self.sizes[i] for i in sections.places],
            Size(lead, sum(self.sizes[:lead]) + self.overhead + quote),
            Size(len(sections.items), sum(self.sizes) + self.overhead),
            sections.noted,
        )
        return Planner(policy, self.goal, body, sizes, past)

    def _writer(self) -> SummaryWriter | None:
        scope, summarizer = self.view.scope, self.view.scope.settings.summarizer
        if not (summarizer and (self.goal.forced or self.view.job.take_summarizer_turn(scope.thread.turns))):
            return None
        # A job in the background may outlive the event loop that began it.
        loop = scope.store.loop if summarizer.only_async or not scope.settings.background else None
        # The agent's last request is only worth sending again if the window has room for it and for a summary.
        fits = not fills_window(sum(self.sizes) + self.overhead, self.goal.window) and self.goal.reason != "overflow"
        last = scope.engine.shared.last_calls.get(scope.thread.id, self.view.origin) if fits else None
        shared = SharedRequest.of(*last, self.view.short) if last else None
        return SummaryWriter(summarizer, scope.config, loop, shared)

    def _report(self, plan: Plan, writer: SummaryWriter | None, seconds: float) -> Compaction:
        """Say what the plan did, and note how the summarizer fared."""
        scope, job, summarizer = self.view.scope, self.view.job, self.view.scope.settings.summarizer
        if plan.fault:
            scope.reporter.fault(scope.thread.id, "met a bug in compacting_saver, so Digest stood in", plan.fault)
        if writer and plan.draft:
            job.summarizer_failed(scope.thread.turns)
        elif writer and summarizer and "Summarize" in plan.strategies:
            summarizer.request_tokens = min(summarizer.request_tokens, writer.request_tokens)
            job.summarizer_answered(seconds)
        usage = dict(writer.usage) if writer and writer.usage else None
        report = scope.report(self.goal.reason, plan.error)
        was_called = summarizer and writer and ("Summarize" in plan.strategies or plan.draft)
        model = name_of_model(summarizer.chat) if summarizer and was_called else None
        return replace(report, strategy="+".join(plan.strategies), seconds=seconds, model=model, usage=usage)


class _Past:
    """Tells the planner what the list's stand-ins stand for. A damaged archive must not stop a compaction."""

    def __init__(self, view: View, sections: Sections, archive: Archive) -> None:
        self._view, self._old, self._archive = view, sections.summary, archive
        self._prefix = view.scope.settings.policy.prefix
        self.summary = self._old.text(self._prefix) if self._old else ""
        self.shown = Counter[int]()
        """What the writers of the known folds that were gone on from had seen, beyond what is now summarized."""
        self._written, self._owed = Wording.of(self._old), Counter[int]()

    def originals(self, items: Sequence[Item]) -> list[Item]:
        return [original(item, self._archive, missing=[]) for item in items]

    def unread(self, evicted: Sequence[Item], kept: Sequence[Item]) -> tuple[str, list[Item]]:
        """The newest summary that a model wrote, and the messages that it has yet to read, up to the `evicted`."""
        self._written, backlog = self._behind_draft()
        owed = self.originals([*backlog, *evicted])
        marks = [*map(mark_of, owed)]
        self._owed = Counter(marks)
        known = [each for each in (*self._view.known, *self._view.job.known) if not each.name.draft]
        chain = best_fit(known, self._written, self._owed + marks_of(kept if known else [], self._archive))
        read = Counter(mark for each in chain for mark in each.span.elements())
        self.shown = read + chain[-1].shown - self._owed if chain else Counter()
        unread = []
        for item, mark in zip(owed, marks, strict=True):
            read[mark] -= 1
            if read[mark] < 0:
                unread.append(item)
        return (chain[-1].summary if chain else self._written).text.removeprefix(self._prefix).strip(), unread

    def _behind_draft(self) -> tuple[Wording, list[Item]]:
        """The last summary that is no draft, and the messages that were archived under drafts since."""
        backlog: list[Item] = []
        with contextlib.suppress(ArchiveError):
            if self._old and self._old.name.draft:
                for part in self._archive.chain(self._old.name.key):
                    if part.summary is not None:
                        return Wording(part.key, with_prefix(self._prefix, part.summary)), backlog[::-1]
                    backlog += reversed(part.messages)
                    if part.before is not None:
                        return Wording(part.previous or "", with_prefix(self._prefix, part.before)), backlog[::-1]
                return Wording(), backlog[::-1]
        return Wording.of(self._old), []

    def known_folds(self, shortening: Shortening) -> list[KnownFold]:
        """A plan as a known fold. Over a draft it is two: from that draft, and from the summary before the drafts."""
        fold: Fold = shortening.fold
        previous, new = Wording.of(self._old), summary_of(fold.after, self._archive) if fold.summary else None
        if new is None:
            return [KnownFold(previous, previous, Counter(), Counter(), Name(""), shortening)]
        evicted = [item for i in fold.evicted if not self._archive.name_of(item := fold.before[i])]
        shown = shown_with(new, (), self._archive)
        known = KnownFold(previous, Wording.of(new), marks_of(evicted, self._archive), shown, new.name, shortening)
        if self._written == previous or new.name.draft:
            return [known]
        return [replace(known, previous=self._written, span=self._owed, ready=None), known]
