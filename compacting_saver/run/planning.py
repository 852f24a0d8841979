"""Plans one compaction of a list as it was at one moment. It changes no view and stores nothing."""

import time
from dataclasses import dataclass, replace

from ..adapter.channels import merges_by_id
from ..archive.folds import NewSummary, Sections, carry_out
from ..archive.history import ArchivedPast, marks_of, shown_with
from ..archive.parts import Archive, Part
from ..plan.goal import Goal
from ..plan.limits import Size
from ..plan.messages import Item
from ..plan.standins import Name
from ..strategies.answers import NoSummary
from ..strategies.planner import Planner, Sizes
from ..strategies.writer import SummaryWriter
from .engine import Scope
from .job import Job, Step, Unsaved


@dataclass(frozen=True)
class Snapshot:
    """A tidy list and its sizes, which a worker can plan on while the run goes on."""

    items: list[Item]
    sizes: list[int]
    overhead: int
    staged: list[Part]
    """The parts that it names, and which are not saved yet."""

    def planner(self, scope: Scope, goal: Goal, sections: Sections, archive: Archive) -> Planner:
        policy, lead = scope.settings.policy, sections.lead
        sizes = Sizes(
            [self.sizes[i] for i in sections.places],
            Size(lead, sum(self.sizes[:lead]) + self.overhead),
            Size(len(self.items), sum(self.sizes) + self.overhead),
            sections.noted,
        )
        return Planner(policy, goal, sections.body, sizes, ArchivedPast(archive, sections.summary, policy.prefix))


def plan(scope: Scope, job: Job, snapshot: Snapshot, goal: Goal, may_wait: bool) -> Step | None:
    """Without `may_wait`, no summarizer is called, and `Digest` drafts the summary."""
    if not scope.can_archive():
        return None
    archive, settings, started = scope.archive(snapshot.staged), scope.settings, time.monotonic()
    sections, summarizer = Sections.of(snapshot.items, archive), settings.summarizer if may_wait else None
    is_left_out = bool(summarizer and not goal.forced and not job.may_call_summarizer(scope.thread.turns))
    # A job in the background may outlive the event loop that began it.
    loop = scope.store.loop if summarizer and (summarizer.only_async or not settings.background) else None
    writer = SummaryWriter(summarizer, job.memo, scope.config, loop) if summarizer and not is_left_out else None
    made = snapshot.planner(scope, goal, sections, archive).run(writer) if sections.places else None
    if made is None:
        return None
    if is_left_out and made.draft:
        made.error = NoSummary("the summarizer keeps failing, and was left out this time")
    elif writer and made.draft:
        job.summarizer_failed(scope.thread.turns)
    elif writer and summarizer and "Summarize" in made.strategies:
        summarizer.request_tokens = min(summarizer.request_tokens, writer.request_tokens)
        job.summarizer_answered(time.monotonic() - started)
    report = replace(
        scope.report(goal.reason, made.error),
        strategy="+".join(made.strategies),
        seconds=time.monotonic() - started,
        usage=dict(writer.usage) if writer and writer.usage else None,
    )
    if goal.reason == "catch-up" and made.draft:
        scope.reporter.announce(report)
        return None  # the draft that is there already stays
    new, old = None, sections.summary
    if made.cut:
        before = old.text(settings.policy.prefix) if old and settings.summarizer and not old.name.draft else None
        evicted = marks_of([sections.body[i] for i in made.cut.evicted], archive)
        shown = marks_of(made.shown, archive) | (shown_with(old, sections.body, archive) - evicted)
        new = NewSummary(made.cut, made.text, Name("", "", made.draft, goal.ceiling, goal.window or 0), before, shown)
    by_id = merges_by_id(scope.state.channel, sections.body[-1])
    fold = carry_out(sections, made.rewrites, new, archive, by_id)
    return Step(fold, Unsaved(newly_staged(archive, snapshot.staged), report))


def newly_staged(archive: Archive, staged: list[Part]) -> list[Part]:
    known = {part.key for part in staged}
    return [part for key, part in archive.staged.items() if key not in known]
