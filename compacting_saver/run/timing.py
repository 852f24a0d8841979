"""When to compact inside a run: not before a model has answered the input, and early enough for no step to wait."""

import time

from ..plan.content import mark_of
from ..plan.limits import BOUND
from ..plan.messages import Item, id_of, role_of


class Input:
    """Which of the last messages came with the run's input, and have had no answer since."""

    def __init__(self) -> None:
        self._before: list[Item] | None = None
        self._end: int | None = None

    def is_coming(self, items: list[Item]) -> None:
        self._before = items

    def has_come(self, items: list[Item]) -> None:
        self._end = len(items) if self._end is None else self._end

    def unanswered(self, items: list[Item], may_cut_results: bool) -> int:
        reply = next((i for i in reversed(range(len(items))) if role_of(items[i]) == "assistant"), -1)
        least = 0 if may_cut_results else max(1, len(items) - 1 - reply)
        if self._before is None or self._end is None or reply >= self._end:
            return least
        known, start = {id_of(item) or mark_of(item) for item in self._before}, min(self._end, len(items))
        while start and (id_of(items[start - 1]) or mark_of(items[start - 1])) not in known:
            start -= 1
        return max(least, len(items) - start)


class Pace:
    """How fast the view fills, so that the next summary can be begun in time to be there at the bound."""

    def __init__(self) -> None:
        self._since, self._lowest = time.monotonic(), float("inf")

    def due(self, load: float, summary_seconds: float) -> float:
        now = time.monotonic()
        if load < self._lowest:
            self._since, self._lowest = now, load
        rate = (load - self._lowest) / max(now - self._since, 1e-3)
        return min(1.0, max(0.7, BOUND - 1.3 * rate * summary_seconds))
