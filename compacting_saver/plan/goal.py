"""What a compaction is asked to do."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .limits import WINDOW_SHARE, Size, Trigger

USUAL_SUMMARY = 4000
"""The most tokens, or a quarter of the trigger where that is more, up to three times as many."""
LOWEST_TO_LEARN_FROM = 256


class Overflow(NamedTuple):
    """A request that the model refused for its size."""

    tokens: int
    room: int | None
    """What the error gave as the model's limit."""
    is_certain: bool
    """Only then does it set a limit for the thread."""


@dataclass(frozen=True)
class Goal:
    reason: str
    trigger: Trigger
    keep: Size | None
    window: int | None
    running: bool = False
    """The graph is still working on the newest request."""
    unanswered: int = 0
    """How many of the last messages no model has answered, and a node may yet redact. They stay as they are."""
    ceiling: int = 0
    """A token limit that a refusal has taught, for the new summary to carry."""
    stated_window: int = 0
    """The window that the user stated, for the summary to carry beside the `ceiling`."""
    summary_tokens: int = 0
    """A limit on the summary that is lower than the usual one."""

    @property
    def forced(self) -> bool:
        return self.reason in ("manual", "overflow")

    @property
    def longest_summary(self) -> int:
        return self.summary_tokens or min(max(USUAL_SUMMARY, self.trigger.tightest.tokens // 4), 3 * USUAL_SUMMARY)

    def after_overflow(self, overflow: Overflow) -> "Goal":
        """Aim well below the size that failed. With no window to go by, keep next to nothing."""
        failed, stated = overflow.tokens, overflow.room
        window = min(filter(None, [stated, self.window, failed]), default=1)
        ceiling = max(1, int(WINDOW_SHARE * window))
        # A list far below the window that the error stated was not its cause, and says nothing of how long one may be.
        is_cause = overflow.is_certain and failed >= max(LOWEST_TO_LEARN_FROM, (stated or 0) // 2)
        trigger = self.trigger.lowered(ceiling)
        goal = replace(self, trigger=trigger, keep=None, unanswered=0, ceiling=ceiling if is_cause else self.ceiling)
        if window < failed:
            return goal
        return replace(goal, keep=Size(messages=1), summary_tokens=min(max(100, failed // 50), USUAL_SUMMARY))
