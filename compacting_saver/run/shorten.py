"""Decides whether a view needs compacting, and whether to wait for it."""

from dataclasses import replace
from typing import NamedTuple

from ..archive.folds import can_take_effect
from ..plan.goal import LOWEST_TO_LEARN_FROM, Goal
from ..plan.limits import BOUND, WINDOW_SHARE, Size, Trigger
from ..plan.messages import leading_systems, role_of
from ..plan.refusals import refusal_in
from ..recall.auto import room_for_passages
from .engine import Scope
from .planning import Snapshot, plan
from .view import View

ATTEMPTS = 4
"""A plan may go stale while it is made, or leave the list over the trigger if it was begun early."""


class Overflow(NamedTuple):
    tokens: int
    room: int | None
    """What the error gave as the model's limit."""
    is_certain: bool
    """Only then does it set a limit for the thread."""


class Occasion(NamedTuple):
    """Why a list is looked at."""

    reason: str = "trigger"
    running: bool = False
    unanswered: int = 0
    overflow: Overflow | None = None


def overflow_in(scope: Scope, error: BaseException, tokens: int, failed_before: bool) -> Overflow | None:
    """A refusal in words that we do not know is taken for one of size on trial, and for good if it recurs there."""
    refusal, state = refusal_in(error), scope.state
    if refusal is None:
        return None
    if refusal.kind == "size":
        return Overflow(tokens, refusal.room, True)
    recurs = 0.7 * state.suspected_size <= tokens <= 1.4 * state.suspected_size and not failed_before
    if tokens < 2 * LOWEST_TO_LEARN_FROM or not (refusal.kind == "request" or failed_before or recurs):
        return None
    state.suspected_size = tokens
    return Overflow(tokens, None, recurs)


class Gauge(NamedTuple):
    """How full a view is."""

    size: Size
    trigger: Trigger
    ceiling: int
    overhead: int
    fills_window: bool
    extra_messages: int

    @classmethod
    def of(cls, view: View) -> "Gauge":
        limits, meter, summary = view.scope.limits, view.meter, view.summary
        trigger, recalls = limits.trigger, bool(summary and view.scope.settings.auto_recall)
        # A limit that was learned under another window says nothing of this one.
        ceiling = summary.name.ceiling if summary and summary.name.window == (limits.window or 0) else 0
        if not (trigger.clauses and (trigger.counts_tokens or limits.window or ceiling)):
            return cls(Size(len(view.short)), trigger, ceiling, 0, False, 2 * recalls)
        meter.follow(view.short)
        if ceiling and _largest_answered(view) > ceiling / WINDOW_SHARE:
            ceiling = 0
        overhead = max(meter.overhead, room_for_passages(limits) if recalls else 0)
        tokens, system = meter.listed + overhead, sum(meter.sizes[: leading_systems(view.short)])
        trigger, fills_window = limits.trigger_beside(overhead, system).lowered(ceiling), limits.fills_window(tokens)
        if limits.window and fills_window:
            trigger = trigger.lowered(int(WINDOW_SHARE * limits.window))
        return cls(Size(len(view.short), tokens), trigger, ceiling, overhead, fills_window, 2 * recalls)

    @property
    def load(self) -> float:
        return self.trigger.load(self.size)

    @property
    def is_at_bound(self) -> bool:
        shown = Size(self.size.messages + self.extra_messages, self.size.tokens)
        return self.fills_window or self.trigger.load(shown) > BOUND


def _largest_answered(view: View) -> int:
    reply = next((i for i in reversed(range(len(view.short))) if role_of(view.short[i]) == "assistant"), 0)
    return sum(view.meter.sizes[:reply]) + view.meter.overhead


def goal_for(view: View, occasion: Occasion, gauge: Gauge, due: float = 1.0) -> Goal | None:
    """None if the view needs nothing. It is `due` at that share of the trigger."""
    limits, reason = view.scope.limits, occasion.reason
    if gauge.load < due and reason in ("trigger", "erase"):
        if not owes_summary(view):
            return None
        reason = "catch-up"
    goal = Goal(reason, gauge.trigger, limits.keep, limits.window, occasion.running, occasion.unanswered, gauge.ceiling)
    return goal.after_overflow(*occasion.overflow) if occasion.overflow else goal


def owes_summary(view: View) -> bool:
    """A draft was made in a hurry, and the summarizer is in working order."""
    settings = view.scope.settings
    summary = view.summary if settings.background and settings.summarizer else None
    return bool(summary and summary.name.draft and not view.scope.thread.job(view.origin).failures)


def snapshot_of(view: View, gauge: Gauge) -> Snapshot:
    view.meter.follow(view.short)
    return Snapshot(view.short, list(view.meter.sizes), max(gauge.overhead, view.meter.overhead), view.staged)


def shorten(view: View, occasion: Occasion, may_go_on: bool, due: float = 1.0) -> None:
    """Get the view under the trigger. With `may_go_on`, a plan is made meanwhile, unless the view is at the bound."""
    for _ in range(ATTEMPTS):
        _take_ready(view, occasion)
        gauge = Gauge.of(view)
        goal = goal_for(view, occasion, gauge, due)
        if goal is None:
            return
        if view.recover(occasion.running):
            continue
        if not _compact(view, goal, gauge, occasion, may_go_on):
            return
        if goal.forced:
            occasion = occasion._replace(reason="trigger", overflow=None)
        due = 1.0


def _compact(view: View, goal: Goal, gauge: Gauge, occasion: Occasion, may_go_on: bool) -> bool:
    scope, settings = view.scope, view.scope.settings
    job = scope.thread.job(view.origin)
    is_urgent = goal.forced or (gauge.is_at_bound and goal.reason != "catch-up" and can_take_effect(view.short))
    if may_go_on and not is_urgent:
        # A strategy that needs no model is quick, so it can wait for the bound, or for the run to end.
        is_slow = settings.summarizer or settings.background
        if is_slow and not job.is_planning and not (job.ready and job.ready.fold.moved_to(view.short, exactly=True)):
            snapshot = snapshot_of(view, gauge)
            scope.in_background(job, lambda: job.planned(plan(scope, job, snapshot, goal, True)), queue=False)
        return False
    if not can_take_effect(view.short):
        return False
    scope.store.will_block()
    if may_go_on and settings.background:
        hurried = replace(goal, reason="outrun") if settings.summarizer and not goal.forced else goal
        step = plan(scope, job, snapshot_of(view, gauge), hurried, may_wait=False)
    else:
        with job.planning():
            if _take_ready(view, occasion) and not goal.forced:
                return True
            job.planned(step := plan(scope, job, snapshot_of(view, gauge), goal, may_wait=True))
    return step is not None and view.take(step, occasion.running)


def _take_ready(view: View, occasion: Occasion) -> bool:
    thread = view.scope.thread
    step = thread.job(view.origin).ready if thread.has_plans else None
    if step is None or any(step.unsaved is taken.unsaved for taken in view.steps):
        return False
    return view.take(step, occasion.running)
