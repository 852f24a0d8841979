"""Where a list can be cut so that what remains is a request that providers accept."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from .content import mark_of
from .limits import Size
from .messages import Item, calls_of, content_of, field, id_of, is_from_harness, leading_systems, role_of
from .providers import ids_answered, ids_given
from .standins import place_of_summary
from .switches import is_notice, staying


class Cut(NamedTuple):
    """The messages before `end` leave the list, except those that are `held`."""

    end: int
    held: frozenset[int]
    prompt_end: int = 0
    """Where the last system message that the user pinned ends."""

    def kept(self, length: int) -> list[int]:
        return [*sorted(self.held), *range(self.end, length)]

    @property
    def evicted(self) -> list[int]:
        return [i for i in range(self.end) if i not in self.held]


def groups_of(items: Sequence[Item]) -> list[range]:
    """The runs of messages that stay or go together: a call and its results, and blocks that answer one another."""
    starts: list[int] = []
    given: dict[str, int] = {}
    for i, item in enumerate(items):
        # A result belongs to the call before it. Real logs reuse call ids, so the ids of results are not consulted.
        if role_of(item) != "tool" or i == 0:
            starts.append(i)
        if not isinstance(content_of(item), list):
            continue
        given |= dict.fromkeys(ids_given(item), i)
        earliest = min((given.get(identity, i) for identity in ids_answered(item)), default=i)
        while starts[-1] > earliest:
            starts.pop()
    return [range(a, b) for a, b in pairwise([*starts, len(items)])]


def cut_out(wanted: Counter[int], marks: Sequence[int], items: Sequence[Item]) -> Cut | None:
    """The cut that evicts the first messages with the `wanted` marks. None if it would split a group, or leave none."""
    left, evicted = wanted.copy(), set()
    for i, mark in enumerate(marks):
        if left[mark]:
            left[mark] -= 1
            evicted.add(i)
    end = max(evicted, default=-1) + 1
    is_whole = all(evicted.issuperset(group) or evicted.isdisjoint(group) for group in groups_of(items))
    return Cut(end, frozenset(range(end)) - evicted) if is_whole and end < len(marks) else None


def request_in(items: Sequence[Item], running: bool, asked: Collection[Hashable] = ()) -> list[int]:
    """The request being worked on: the user's newest messages that came together, and the newest human message.

    Not every human message is the user's. A harness marks its own with `lc_source`, and workers report under their
    names. The user is whoever `asked` the run; failing that, whoever has no name, or spoke first. What the run was
    asked stays part of the request, since a node may write in the user's place. Once it has its answer, there is none.
    """
    if not running and items and role_of(items[-1]) == "assistant" and not calls_of(items[-1]):
        return []
    human = [group.start for group in groups_of(items) if role_of(items[group.start]) == "user"]
    names = {i: field(items[i], "name") or "" for i in human if not is_from_harness(items[i])}
    first = {key: i for i in human if (key := identity_of(items[i])) in asked} if asked else {}
    speakers = [names[i] for i in first.values() if i in names] or [*names.values()]
    user = "" if "" in speakers else next(iter(speakers), "")
    request: list[int] = []
    for i in reversed(range(len(items))):
        if names.get(i) == user:
            request.append(i)
        elif request and role_of(items[i]) != "system" and not is_from_harness(items[i]):
            break
    return sorted({*request, *human[-1:], *first.values()})


def identity_of(item: Item) -> Hashable:
    """A message's id, or its mark if it has none."""
    return id_of(item) or mark_of(item)


def prompts_in(items: Sequence[Item], has_summary: bool, end: int = 0) -> set[int]:
    """The system messages that belong in front: those before `end`, or before the user is first answered."""
    roles = [] if has_summary else [*map(role_of, items)]
    asked = roles.index("user") if "user" in roles else len(roles)
    answered = next((i for i in range(asked, len(roles)) if roles[i] == "assistant"), len(roles))
    return {i for i in range(max(end, answered)) if is_notice(items[i])}


def is_reply(item: Item) -> bool:
    """Whether a message is the assistant's, or a worker's report."""
    return role_of(item) == "assistant" or (role_of(item) == "user" and bool(field(item, "name")))


class Input:
    """Follows a run's list, to tell which of its last messages no model has answered. A node may yet redact those."""

    def __init__(self) -> None:
        self._before: list[Item] | None = None
        """The list before the run's input was written to it. None for a run that resumes."""
        self._after: list[Item] | None = None
        """The list just after."""

    @property
    def has_begun(self) -> bool:
        return self._before is not None or self._after is not None

    def follow(self, items: list[Item], is_coming: bool) -> None:
        """Note the list before a step. `is_coming` says that this step writes the input."""
        if is_coming:
            self._before = items
        elif self._after is None:
            self._after = items

    @cached_property
    def asked(self) -> frozenset[Hashable]:
        """The identities of the request that the run began with. If it resumes, only one that stays first is known."""
        items = self._after or []
        if self._before is None:
            lead = leading_systems(items)
            return frozenset([identity_of(items[lead])] if place_of_summary(items) > lead else [])
        given = items[self._start_of_input(items) :]
        return frozenset(identity_of(given[i]) for i in request_in(given, running=True))

    def _start_of_input(self, items: list[Item]) -> int:
        known, start = {*map(identity_of, self._before or ())}, min(len(self._after or ()), len(items))
        while start and identity_of(items[start - 1]) not in known:
            start -= 1
        return start

    def unanswered(self, items: list[Item], may_cut_results: bool) -> int:
        """How many of the last messages are the input that has no reply yet, or the results that have none."""
        reply = next((i for i in reversed(range(len(items))) if is_reply(items[i])), -1)
        results = 0 if may_cut_results else max(1, len(items) - 1 - reply)
        if self._before is None or self._after is None or reply >= len(self._after):
            return results
        return max(results, len(items) - self._start_of_input(items))


def is_waiting(items: Sequence[Item]) -> bool:
    """The newest reply has a tool call without a result."""
    reply = next((i for i in reversed(range(len(items))) if role_of(items[i]) != "tool"), None)
    return reply is not None and len(calls_of(items[reply])) >= len(items) - reply


def acknowledged(roles: Sequence[str], cut: Cut, noted: Collection[int]) -> list[int]:
    """The human messages that would lose the reply before them. Those that are `noted` follow one of ours."""
    first = next(([i] for i in range(cut.end, len(roles)) if roles[i] != "system"), [])
    spoken = [*(i for i in sorted(cut.held) if roles[i] != "system"), *first]
    gaps = [(a, b) for a, b in pairwise([-1, *spoken]) if a < 0 or b in noted or "assistant" in roles[a + 1 : b]]
    return [b for a, b in gaps if roles[b] == "user" and (a < 0 or roles[a] != "assistant")]


class Layout:
    """The messages after the system prompt and the summary, as groups that stay or go together."""

    def __init__(
        self,
        items: Sequence[Item],
        sizes: list[int],
        noted: Collection[int],
        pinned: set[int],
        request: Sequence[int],
        untouched: int,
        room: Size,
    ) -> None:
        """The last `untouched` messages stay, whatever else does. Those that turn something on share `room`."""
        self.items, self.sizes, self._noted, self.request = items, sizes, noted, frozenset(request)
        self.roles = [role_of(item) for item in items]
        self.groups = groups_of(items)
        self._prompt_end = max((i + 1 for i in pinned if self.roles[i] == "system"), default=0)
        pinned = pinned | staying(items, self.groups, sizes, room)
        self.pinned = frozenset(i for group in self.groups if not pinned.isdisjoint(group) for i in group)
        self._held = self.pinned.union(*(group for group in self.groups if group.start in self.request))
        replies = [group for group in self.groups if self.roles[group.start] == "assistant"]
        waiting = [group.start for group in replies[-1:] if is_waiting(items[group.start : group.stop])]
        last = len(items) - max(1, untouched)
        self.newest = min([*waiting, max((group.start for group in self.groups if group.start <= last), default=0)])
        """Where the shortest tail begins."""
        self._ends = [group.start for group in self.groups if group.start <= self.newest]
        """Where any tail may begin."""

    def cut_at(self, end: int) -> Cut:
        held = {i for i in self._held if i < end}
        # Gemini takes a call only after a user turn or a result, and Claude the same of a system message.
        for a, b in pairwise([*sorted(i for i in held if self.roles[i] != "system" or i >= self._prompt_end), end]):
            if b < len(self.items) and self.roles[a] == "assistant" and self.roles[b] in ("assistant", "system"):
                asked = [group for group in self.groups if a < group.start < b and self.roles[group.start] == "user"]
                held.update(*asked[-1:])
        return Cut(end, frozenset(held), self._prompt_end)

    def remaining(self, cut: Cut, note_tokens: int) -> Size:
        kept = cut.kept(len(self.items))
        notes = len(acknowledged(self.roles, cut, self._noted))
        return Size(len(kept) + notes, sum(self.sizes[i] for i in kept) + notes * note_tokens)

    def keeping(self, keep: Size) -> int:
        """Where the tail that `keep` asks for begins. A count reaches back to a group's call; tokens never do."""
        total, ends = len(self.items), self._ends
        tail_tokens = [*accumulate(reversed(self.sizes), initial=0)]
        by_count = max((end for end in ends if total - end >= keep.messages), default=0) if keep.messages else 0
        by_tokens = next((e for e in ends if tail_tokens[total - e] <= keep.tokens), self.newest) if keep.tokens else 0
        return max(by_count, by_tokens)

    def choose(self, keep: Size, fits: Callable[[Cut], bool]) -> Cut | None:
        """The cut that keeps the most, up to `keep`, and fits. None if even the shortest tail is too much."""
        if not fits(self.cut_at(self.newest)):
            return None
        earliest = self.keeping(keep)
        ends = [end for end in self._ends if end >= earliest]
        return self.cut_at(ends[bisect_left(ends, True, key=lambda end: fits(self.cut_at(end)))])

    def from_human(self, cut: Cut) -> Cut:
        """The same cut or a later one, whose tail opens with a human message if it holds one."""
        return self.cut_at(next((i for i in self._ends if i >= cut.end and self.roles[i] == "user"), cut.end))
