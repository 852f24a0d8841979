"""Decides whether a view needs compacting, and whether to wait for it."""

from dataclasses import replace
from typing import NamedTuple

from ..archive.folds import can_take_effect
from ..plan.goal import LOWEST_TO_LEARN_FROM, Goal, Overflow
from ..plan.refusals import refusal_in
from .engine import Scope
from .gauge import Gauge, is_due
from .job import Step
from .planning import Snapshot, plan
from .view import View

ATTEMPTS = 4
"""A plan may go stale while it is made, or leave the list over the trigger if it was begun early."""


class Occasion(NamedTuple):
    """Why a list is looked at."""

    reason: str = "trigger"
    running: bool = False
    unanswered: int = 0
    overflow: Overflow | None = None


def after_failure(scope: Scope, error: BaseException, tokens: int, failed_before: bool) -> Occasion | None:
    """None unless the model refused a request of these `tokens` for its size.

    A refusal in words that we do not know is taken for one on trial, and for good if it recurs at that size.
    """
    refusal, state = refusal_in(error), scope.state
    if refusal is None:
        return None
    if refusal.kind == "size":
        return Occasion("overflow", overflow=Overflow(tokens, refusal.room, True))
    recurs = 0.7 * state.suspected_size <= tokens <= 1.4 * state.suspected_size and not failed_before
    if tokens < 2 * LOWEST_TO_LEARN_FROM or not (refusal.kind == "request" or failed_before or recurs):
        return None
    state.suspected_size = tokens
    return Occasion("overflow", overflow=Overflow(tokens, None, recurs))


def goal_for(view: View, occasion: Occasion, gauge: Gauge, due: float = 1.0) -> Goal | None:
    """None if the view needs nothing. It is `due` at that share of the trigger."""
    limits, reason = view.scope.limits, occasion.reason
    if gauge.load < due and reason in ("trigger", "erase"):
        if not is_due(view, gauge, due):
            return None
        reason = "catch-up"
    goal = Goal(reason, gauge.trigger, limits.keep, limits.window, occasion.running, occasion.unanswered, gauge.ceiling)
    return goal.after_overflow(occasion.overflow) if occasion.overflow else goal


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
    scope, settings, job = view.scope, view.scope.settings, view.job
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


def ready_for(view: View) -> Step | None:
    """A plan that is paid for, and that this view has not taken yet."""
    step = view.job.ready if view.scope.thread.has_plans else None
    return None if step is None or any(step.unsaved is taken.unsaved for taken in view.steps) else step


def _take_ready(view: View, occasion: Occasion) -> bool:
    step = ready_for(view)
    return step is not None and view.take(step, occasion.running)
