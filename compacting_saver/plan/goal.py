"""What a compaction is asked to do."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from .limits import WINDOW_SHARE, Size, Trigger

USUAL_SUMMARY = 4000
"""The most tokens, or a quarter of the trigger where that is more, up to three times as many."""
LOWEST_TO_LEARN_FROM = 256


class Overflow(NamedTuple):
    """A request that the model refused, and that a shorter list may cure."""

    tokens: int
    room: int | None = None
    """What the error gave as the model's limit."""
    is_certain: bool = False
    """The error says that the request is too large. If not, a shorter list is only on trial."""
    is_about_tokens: bool = False
    is_last_try: bool = True
    """The request will not be sent again if it is still too long."""

    @property
    def window(self) -> int | None:
        """The limit that the refusal has shown, if any."""
        # A list far below the window that the error stated was not its cause, and says nothing of how long one may be.
        is_cause = self.is_about_tokens and self.tokens >= max(LOWEST_TO_LEARN_FROM, (self.room or 0) // 2)
        return min(self.room or self.tokens, self.tokens) if is_cause else None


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
    asked: frozenset[Hashable] = frozenset()
    """The request that the run began with."""
    stated_window: int = 0
    """The window that the user stated, for the summary to carry beside the `ceiling`."""
    room_for_results: int = 0
    """The tokens that a request may have for the sake of results that no model has read, if more than the trigger."""
    summary_tokens: int = 0
    """A limit on the summary that is lower than the usual one."""

    @property
    def forced(self) -> bool:
        return self.reason in ("manual", "overflow")

    @property
    def longest_summary(self) -> int:
        return self.summary_tokens or min(max(USUAL_SUMMARY, self.trigger.tightest.tokens // 4), 3 * USUAL_SUMMARY)

    def after_overflow(self, overflow: Overflow) -> Goal:
        """Aim well below the size that failed. At the last try with no window to go by, keep next to nothing."""
        failed = overflow.tokens
        window = min(filter(None, [overflow.room, self.window, failed]), default=1)
        lower = max(1, int(WINDOW_SHARE * window))
        ceiling, trigger = lower if overflow.window else self.ceiling, self.trigger.lowered(lower)
        goal = replace(self, trigger=trigger, keep=None, unanswered=0, ceiling=ceiling, room_for_results=0)
        if window < failed or (overflow.room and overflow.window) or not overflow.is_last_try:
            return goal
        return replace(goal, keep=Size(messages=1), summary_tokens=min(max(100, failed // 50), USUAL_SUMMARY))
