"""Decides whether a view needs compacting and whether to wait for it, and stores what was done."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from ..adapter.store import Write, running_loop
from ..archive.folds import can_take_effect, in_effect
from ..archive.known import Shortening, ToSave
from ..plan.goal import Goal, Overflow
from ..plan.limits import BOUND, WINDOW_SHARE, Size, Trigger, fills_window
from ..plan.messages import Item, leading_systems, role_of
from ..plan.refusals import refusal_in
from ..recall.auto import room_for_passages, turn_under_way
from ..reports import Compaction, as_dict
from .planning import Planning, known_shortening
from .view import View

ATTEMPTS = 6
"""A plan may go stale while it is made, or leave the list over the trigger if it was begun early."""


class CompactionRequest(NamedTuple):
    """Why a list is to be compacted, and what has to stay."""

    reason: str = "trigger"
    running: bool = False
    """The graph is still working on the newest request."""
    unanswered: int = 0
    """So many of the last messages have to stay as they are."""
    overflow: Overflow | None = None
    asked: frozenset[Hashable] = frozenset()
    """Identifies the user's messages that began the run."""
    takes_early_summary: bool = False
    """The run has ended, and may have begun a summary below the trigger, which would otherwise go with the process."""


class Gauge(NamedTuple):
    """How full a view is."""

    size: Size
    trigger: Trigger
    """The one in force: raised beside a large overhead, and lowered by the window and the `ceiling`."""
    recalls: bool
    """`auto_recall` adds two messages to the list."""
    ceiling: int = 0
    """A limit in tokens that a refusal has taught."""
    overhead: int = 0
    fills_window: bool = False

    @classmethod
    def of(cls, view: View) -> Gauge:
        limits, meter, summary = view.scope.limits, view.meter, view.summary
        trigger, recalls = limits.trigger, bool(summary and view.scope.settings.auto_recall)
        # A limit that was learned under another window says nothing of this one.
        ceiling = summary.name.ceiling if summary and summary.name.window == (limits.stated_window or 0) else 0
        if not (limits.counts_tokens or (ceiling and trigger.clauses)):
            return cls(Size(len(view.short)), trigger, recalls, ceiling)
        meter.follow(view.short)
        if ceiling and _largest_answered(view) > ceiling / WINDOW_SHARE:
            ceiling = 0
        overhead = max(meter.overhead, limits.overhead, room_for_passages(limits) if recalls else 0)
        size = Size(len(view.short), meter.listed + overhead)
        trigger = limits.trigger_beside(overhead, sum(meter.sizes[: leading_systems(view.short)]))
        if ceiling:
            trigger = trigger.lowered(ceiling)
        is_full = fills_window(size.tokens, limits.window)
        if limits.window and is_full:
            trigger = trigger.lowered(int(WINDOW_SHARE * limits.window))
        return cls(size, trigger, recalls, ceiling, overhead, is_full)

    @property
    def load(self) -> float:
        """The view is over the trigger at 1."""
        return self.trigger.load(self.size)

    @property
    def is_at_bound(self) -> bool:
        shown = Size(self.size.messages + (2 if self.recalls else 0), self.size.tokens)
        return self.fills_window or self.trigger.load(shown) > BOUND


def _largest_answered(view: View) -> int:
    reply = next((i for i in reversed(range(len(view.short))) if role_of(view.short[i]) == "assistant"), 0)
    return sum(view.meter.sizes[:reply]) + view.meter.overhead


class Pace:
    """How fast a view fills, so that the next summary can be begun in time to be there at the bound."""

    def __init__(self) -> None:
        self._since, self._lowest = time.monotonic(), float("inf")

    def load_to_begin_at(self, load: float, summary_seconds: float) -> float:
        now = time.monotonic()
        if load < self._lowest:
            self._since, self._lowest = now, load
        rate = (load - self._lowest) / max(now - self._since, 1e-3)
        return min(1.0, max(0.7, BOUND - 1.3 * rate * summary_seconds))


def is_due(view: View, gauge: Gauge, threshold: float = 1.0) -> bool:
    """Whether the view has reached that load, or has a draft that the summarizer can now replace."""
    if gauge.load >= threshold:
        return True
    settings, summary = view.scope.settings, view.summary
    has_draft = summary and summary.name.draft and settings.background and settings.summarizer
    return bool(has_draft and not view.job.failures)


def size_of_request(view: View, items: Sequence[Item] | None = None) -> int:
    """The tokens of a request that holds the view's short list, or these `items` in its place."""
    if items is None:
        return max(view.overhead, view.scope.limits.overhead) + view.meter.listed
    return max(view.meter.overhead, view.scope.limits.overhead) + sum(map(view.meter.size_of, items))


def overflow_in(error: BaseException, tokens: int) -> Overflow | None:
    """For an error that no callback has told us of, such as that of a provider's own SDK."""
    refusal = refusal_in(error)
    return refusal and Overflow(tokens, refusal.room, True, not refusal.in_bytes)


def planning_for(view: View, wanted: CompactionRequest, gauge: Gauge, threshold: float = 1.0) -> Planning | None:
    """None if the view needs nothing."""
    limits, reason = view.scope.limits, wanted.reason
    if gauge.load < threshold and reason in ("trigger", "erase"):
        if not is_due(view, gauge, threshold):
            return None
        reason = "catch-up"
    goal = Goal(
        reason,
        gauge.trigger,
        limits.keep,
        limits.window,
        running=wanted.running,
        unanswered=wanted.unanswered,
        ceiling=gauge.ceiling,
        asked=wanted.asked,
        stated_window=limits.stated_window or 0,
        room_for_results=limits.room_for_results,
    )
    overhead = max(gauge.overhead, view.overhead, limits.overhead)
    goal = goal.after_overflow(wanted.overflow) if wanted.overflow else goal
    return Planning(view, goal, list(view.meter.sizes), overhead)


def shortened(view: View, wanted: CompactionRequest, may_go_on: bool, threshold: float = 1.0) -> View:
    """The view under the trigger. Its `unsaved` compactions must be stored before anything uses it.

    With `may_go_on`, a view that is not at the bound yet is returned as it is, and a worker plans meanwhile.
    """
    if wanted.takes_early_summary and not may_go_on:
        view = _with_early_summary(view, wanted)
    is_trial = bool(wanted.overflow and not wanted.overflow.is_certain)
    for _ in range(ATTEMPTS):
        gauge = Gauge.of(view)
        planning = planning_for(view, wanted, gauge, threshold)
        shortening = planning and _next_shortening(planning, gauge, may_go_on, is_trial)
        if not (shortening and shortening.fold.is_worth_taking):
            break
        report = shortening.to_save.report
        if report and report.reason in ("manual", "overflow"):  # which happen once, whatever the trigger says
            wanted = wanted._replace(reason="trigger", overflow=None)
        view, threshold = applied(view, shortening, wanted.running), 1.0
    return view


def _with_early_summary(view: View, wanted: CompactionRequest) -> View:
    if view.job.needs(running_loop()) or not can_take_effect(view.short):
        return view
    with view.job.planning(view.scope.store.loop):
        planning = planning_for(view, wanted, Gauge.of(view), threshold=0)
        known = planning and known_shortening(view, planning.goal)
    return applied(view, known, wanted.running) if known and known.fold.is_worth_taking else view


def _next_shortening(planning: Planning, gauge: Gauge, may_go_on: bool, is_trial: bool) -> Shortening | None:
    """Reuse a paid summary, begin one in the background, draft one, or wait for one."""
    view, goal = planning.view, planning.goal
    settings, job = view.scope.settings, view.job
    if known := known_shortening(view, goal):
        return known if can_take_effect(view.short) else None

    is_urgent = goal.forced or (gauge.is_at_bound and goal.reason != "catch-up" and can_take_effect(view.short))
    if may_go_on and not is_urgent:
        # A strategy that needs no model is quick, so it can wait for the bound, or for the run to end.
        if settings.summarizer or settings.background:
            view.scope.in_background(job, planning.run)
        return None
    if not can_take_effect(view.short):
        return None

    never_waits = may_go_on and settings.background
    would_deadlock = job.needs(running_loop())  # a sync subgraph in an async node is blocking that loop
    if never_waits or would_deadlock or is_trial:  # a list on trial may be dropped, so no model is paid for it
        is_outrun = settings.summarizer and not goal.forced
        return replace(planning, goal=replace(goal, reason="outrun") if is_outrun else goal).draft()

    with job.planning(view.scope.store.loop):
        return planning.run()


def applied(view: View, shortening: Shortening, running: bool) -> View:
    """The view with a compaction that was planned for its short list, made valid for the next request."""
    archive, to_save = view.scope.archive(view.staged), shortening.to_save
    staged = len(archive.staged)
    fold = in_effect(shortening.fold, archive, running)
    if to_save.is_saved:
        to_save = ToSave()
    turn = turn_under_way(view.short, archive) if running else None
    for part in to_save.parts:
        part.during = turn
    to_save.parts += [*archive.staged.values()][staged:]
    view.scope.thread.counts.compacted(fold.after, view.overhead)
    if to_save.report:
        to_save.report = replace(
            to_save.report,
            time=datetime.now(UTC),
            messages_before=len(fold.before),
            messages_after=len(fold.after),
            tokens_before=view.meter.listed,
            tokens_after=sum(map(view.meter.size_of, fold.after)),
        )
    return view.shortened_by(Shortening(fold, to_save))


def save(view: View, write_records: Callable[[], None] | None = None) -> list[Compaction]:
    """Store the view's `unsaved` compactions, under the thread's `writing` lock. Returns the reports to announce.

    The parts go first, then whatever names them, then the log. So a crash in between leaves the thread as it was.
    """
    unsaved = [each.to_save for each in view.unsaved if not each.to_save.is_saved]
    view.archive.save([part for each in unsaved for part in each.parts])
    if write_records:
        write_records()
    reports = [each.report for each in unsaved if each.report]
    for each in unsaved:
        report, each.report, each.is_saved = each.report, None, True
        if report or each.parts:
            with view.scope.logging_faults("has a compaction that is not in its log"):
                view.archive.log(as_dict(report) if report else {}, each.parts)
    return reports


def saved_at_once(
    view: View, notes: Sequence[Write] = (), is_wanted: Callable[[], bool] = lambda: True
) -> list[Compaction] | None:
    """Store and announce a view's new compactions inside a run. None if the thread or the run is gone."""
    if not view.unsaved:
        return []
    with view.scope.thread.writing:
        if view.scope.thread.is_deleted or not is_wanted():
            return None
        reports = save(view)
        with view.scope.logging_faults("has a step whose short list was not noted"):
            for note in notes:
                view.scope.store.write(*note)
    for report in reports:
        view.scope.reporter.announce(report)
    return reports
