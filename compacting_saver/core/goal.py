"""What a compaction is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from langchain_core.messages import BaseMessage

from .limits import WINDOW_SHARE, Size, Trigger
from .strategies import Strategy
from .summarize import Summarize
from .tokens import TokenCounter

LONGEST_SUMMARY = 4000
_LOWEST_TO_LEARN_FROM = 256


@dataclass(frozen=True)
class Policy:
    """How a saver compacts, whatever the occasion."""

    strategies: tuple[Strategy | Summarize, ...]
    counter: TokenCounter
    prefix: str
    window: int | None
    pin: Callable[[BaseMessage], bool] | None


@dataclass(frozen=True)
class Goal:
    """What one compaction has to achieve."""

    reason: str
    trigger: Trigger
    keep: Size | None
    running: bool = False
    """The graph is still working on the newest request."""
    early: bool = False
    """The run goes on meanwhile, and will add a reply at least."""
    longest_summary: int = LONGEST_SUMMARY
    ceiling: int = 0
    """A token limit that an overflow has taught, for the new summary to carry."""

    @property
    def forced(self) -> bool:
        return self.reason in ("manual", "overflow")

    def after_overflow(self, failed: int, stated: int | None, configured: int | None) -> "Goal":
        """Aim well below the size that `failed`, and remember it. With no window to go by, keep next to nothing."""
        window = min(filter(None, [stated, configured, failed]), default=1)
        ceiling = max(1, int(WINDOW_SHARE * window))
        # A list far below the window that the error stated was not its cause, and says nothing of how long one may be.
        is_cause = failed >= max(_LOWEST_TO_LEARN_FROM, (stated or 0) // 2)
        trigger = Trigger((*self.trigger.clauses, Size(tokens=ceiling)))
        goal = replace(self, trigger=trigger, keep=None, ceiling=ceiling if is_cause else self.ceiling)
        if window < failed:
            return goal
        return replace(goal, keep=Size(messages=1), longest_summary=min(max(100, failed // 50), LONGEST_SUMMARY))
