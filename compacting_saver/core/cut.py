"""Where a list can be cut so that what remains is a request that providers accept."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from .limits import Size
from .messages import Item, calls_of, role_of
from .providers import can_unbind, claude_thinking


class Cut(NamedTuple):
    """The messages before `end` leave the list, except those that are `held`."""

    end: int
    held: frozenset[int]


def turn_start(items: Sequence[Item], running: bool = False) -> int:
    """The index of the request being worked on: -1 if it is not in the list, `len(items)` if it has its answer."""
    if not running and items and role_of(items[-1]) == "assistant" and not calls_of(items[-1]):
        return len(items)
    return next((i for i in reversed(range(len(items))) if role_of(items[i]) == "user"), -1)


class Layout:
    """The messages after the system prompt and the summary, as groups that stay or go together."""

    def __init__(self, items: Sequence[Item], sizes: list[int], pinned: Sequence[bool], running: bool) -> None:
        self.items, self.sizes = items, sizes
        self.roles = [role_of(item) for item in items]
        # A result belongs to the call before it. Real logs reuse call ids, so they are not consulted.
        starts = [i for i, role in enumerate(self.roles) if role != "tool" or i == 0]
        self.groups = [range(a, b) for a, b in pairwise([*starts, len(items)])]
        self.pinned = frozenset(i for group in self.groups if any(pinned[j] for j in group) for i in group)
        self.turn = turn_start(items, running)
        self.request = frozenset({self.turn} if 0 <= self.turn < len(items) else ())
        replies = [group for group in self.groups if self.roles[group.start] == "assistant"]
        waiting = [group for group in replies[-1:] if len(calls_of(items[group.start])) >= len(group)]
        self.is_waiting = bool(waiting)
        """A tool call has no result yet."""
        self.newest = (waiting or self.groups[-1:] or [range(0)])[0].start
        """Where the shortest tail begins."""

    def cut_at(self, end: int) -> Cut:
        held = {i for i in self.pinned | self.request if i < end}
        held.update(self._opening_thought(end))
        # Gemini takes a call only after a user turn or a result, so two replies never close up.
        for a, b in pairwise([*sorted(held), end]):
            if b < len(self.items) and self.roles[a] == self.roles[b] == "assistant":
                held.update([i for i in range(a, b) if self.roles[i] == "user"][-1:])
        return Cut(end, frozenset(held))

    def _opening_thought(self, end: int) -> range:
        """Claude wants the turn under way to open with thinking, and may only have thought at its start."""
        first = next((group for group in self.groups if self.turn < group.start < end), None)
        if first and claude_thinking(self.items[first.start]) and not any(map(claude_thinking, self.items[end:][:1])):
            return first
        return range(0)

    def remaining(self, cut: Cut) -> Size:
        kept = [*cut.held, *range(cut.end, len(self.items))]
        return Size(len(kept), sum(self.sizes[i] for i in kept))

    def evicted(self, cut: Cut) -> list[int]:
        return [i for i in range(cut.end) if i not in cut.held]

    def keeping(self, keep: Size) -> int:
        """Where the tail that `keep` asks for begins. A count reaches back to a group's call; tokens never do."""
        total = len(self.items)
        ends = [group.start for group in self.groups if group.start <= self.newest]
        tail_tokens = [*accumulate(reversed(self.sizes), initial=0)]
        by_count = max((end for end in ends if total - end >= keep.messages), default=0) if keep.messages else 0
        by_tokens = next((e for e in ends if tail_tokens[total - e] <= keep.tokens), self.newest) if keep.tokens else 0
        return max(by_count, by_tokens)

    def choose(self, keep: Size, fits: Callable[[Cut], bool]) -> Cut | None:
        """The cut that keeps the most, up to `keep`, and fits. None if even the shortest tail is too much."""
        if not fits(self.cut_at(self.newest)):
            return None
        bound = [i + 1 for i in range(min(self.turn, self.newest)) if not can_unbind(self.items[i])]
        earliest = max([self.keeping(keep), *bound])
        ends = [group.start for group in self.groups if earliest <= group.start <= self.newest]
        first = bisect_left(ends, True, key=lambda end: fits(self.cut_at(end)))
        return self.cut_at(ends[first] if first < len(ends) else self.newest)

    def from_human(self, cut: Cut) -> Cut:
        """The same cut or a later one, whose tail opens with a human message if it holds one."""
        end = next((i for i in range(cut.end, self.newest + 1) if self.roles[i] == "user"), cut.end)
        return self.cut_at(end)
