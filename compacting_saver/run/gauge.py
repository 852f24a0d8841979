"""How full a view is, and whether that calls for a compaction."""

from typing import NamedTuple

from ..plan.limits import BOUND, WINDOW_SHARE, Size, Trigger, fills_window
from ..plan.messages import role_of
from ..recall.auto import room_for_passages
from .view import View


class Gauge(NamedTuple):
    size: Size
    trigger: Trigger
    """The one in force: raised beside a large overhead, and lowered by the window and the `ceiling`."""
    load: float
    """The view is over the trigger at 1."""
    recalls: bool
    """`auto_recall` adds two messages to it."""
    ceiling: int = 0
    overhead: int = 0
    fills_window: bool = False

    @classmethod
    def of(cls, view: View) -> "Gauge":
        limits, meter, summary = view.scope.limits, view.meter, view.summary
        trigger, recalls = limits.trigger, bool(summary and view.scope.settings.auto_recall)
        # A limit that was learned under another window says nothing of this one.
        ceiling = summary.name.ceiling if summary and summary.name.window == (limits.window or 0) else 0
        if not (limits.counts_tokens or (ceiling and trigger.clauses)):
            size = Size(len(view.short))
            return cls(size, trigger, trigger.load(size), recalls, ceiling)
        meter.follow(view.short)
        if ceiling and _largest_answered(view) > ceiling / WINDOW_SHARE:
            ceiling = 0
        overhead = max(meter.overhead, room_for_passages(limits) if recalls else 0)
        size = Size(len(view.short), meter.listed + overhead)
        trigger = limits.trigger_beside(overhead, sum(meter.sizes[: view.lead]))
        if ceiling:
            trigger = trigger.lowered(ceiling)
        is_full = fills_window(size.tokens, limits.window)
        if limits.window and is_full:
            trigger = trigger.lowered(int(WINDOW_SHARE * limits.window))
        return cls(size, trigger, trigger.load(size), recalls, ceiling, overhead, is_full)

    @property
    def is_at_bound(self) -> bool:
        shown = Size(self.size.messages + (2 if self.recalls else 0), self.size.tokens)
        return self.fills_window or self.trigger.load(shown) > BOUND


def _largest_answered(view: View) -> int:
    reply = next((i for i in reversed(range(len(view.short))) if role_of(view.short[i]) == "assistant"), 0)
    return sum(view.meter.sizes[:reply]) + view.meter.overhead


def is_due(view: View, gauge: Gauge, share: float = 1.0) -> bool:
    """The view has reached that `share` of the trigger, or has a draft that the summarizer can now replace."""
    if gauge.load >= share:
        return True
    settings, summary = view.scope.settings, view.summary
    has_draft = summary and summary.name.draft and settings.background and settings.summarizer
    return bool(has_draft and not view.job.failures)
