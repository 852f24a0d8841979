"""Carries out a plan: stages the originals in the archive, and puts stand-ins in their place."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ..plan.content import mark_of, text_of
from ..plan.cut import Cut, acknowledged, groups_of, is_waiting
from ..plan.fold import Fold
from ..plan.messages import Item, has_unique_ids, id_of, leading_systems, role_of
from ..plan.providers import can_unbind, claude_thinking, rebound, unbound
from ..plan.standins import (
    ACKNOWLEDGEMENT,
    GO_ON,
    Name,
    Rewrite,
    checksum,
    name_of,
    origin_of,
    placeholder,
    reference_of,
    stand_in,
    without_name,
)
from .history import Summary, is_note, original, summary_of
from .parts import Archive, ArchiveError, Part, fingerprint


@dataclass(frozen=True)
class Sections:
    """A tidy list: the system prompt, at most one summary, and the rest."""

    items: list[Item]
    lead: int
    summary: Summary | None
    places: list[int]
    """Of the rest, without our notes."""

    @classmethod
    def of(cls, items: list[Item], archive: Archive) -> "Sections":
        lead, summary = leading_systems(items), summary_of(items, archive)
        start = lead + 1 if summary else lead
        return cls(items, lead, summary, [i for i in range(start, len(items)) if not is_note(items[i], archive)])

    @property
    def body(self) -> list[Item]:
        return [self.items[i] for i in self.places]

    @property
    def noted(self) -> frozenset[int]:
        gaps = (i for i, (a, b) in enumerate(pairwise(self.places), 1) if b > a + 1)
        return frozenset(i for i in gaps if role_of(self.items[self.places[i] - 1]) == "assistant")


class NewSummary(NamedTuple):
    cut: Cut
    text: str
    name: Name
    """Without its key, which the archived span decides."""
    before: str | None = None
    """The summary that it replaces, to be kept with the span."""
    shown: Counter[int] = Counter()  # noqa: RUF012
    """The marks of the messages that stay in the list, and that it may repeat."""


def carry_out(
    sections: Sections, rewrites: dict[int, Rewrite], new: NewSummary | None, archive: Archive, by_id: bool
) -> Fold:
    places, lead = sections.places, sections.lead
    items = _with_placeholders(sections.items, {places[i]: rewrite for i, rewrite in rewrites.items()}, archive)
    if new is None:
        return Fold(sections.items, items, [*range(len(items))])
    body, cut = sections.body, new.cut
    name = new.name._replace(key=_archive_span(body, new, sections, archive, by_id), seal=archive.seal)
    roles, held = [*map(role_of, body)], sorted(cut.held)
    acknowledge = {places[i] for i in acknowledged(roles, cut, sections.noted)}
    in_front = [*range(lead), *(places[i] for i in held if roles[i] == "system")]
    tail = range(places[cut.end], len(items)) if cut.end < len(places) else ()
    after, sources = [*(items[i] for i in in_front), stand_in(items, new.text, name)], [*in_front, None]
    for i in [*(places[i] for i in held if roles[i] != "system"), *tail]:
        if i in acknowledge and role_of(after[-1]) != "assistant":
            after.append(stand_in(items, ACKNOWLEDGEMENT, Name(name.key, name.seal, note=str(i)), "assistant"))
            sources.append(None)
        after.append(items[i])
        sources.append(i)
    return Fold(sections.items, after, sources)


def can_take_effect(items: Sequence[Item]) -> bool:
    """A fold ends a turn that holds Claude's thinking, and that cannot be done between a call and its result."""
    return not (is_waiting(items) and _has_thought(items))


def in_effect(fold: Fold, archive: Archive, running: bool) -> Fold:
    """The fold with every kept reply unbound from the history that it changes.

    Newer Claude models reject thinking whose prefix has changed, and older ones demand that the turn under way keeps
    its own. So all thinking goes, and a human line opens a new turn.
    """
    bare = {j: Rewrite(text_of(item)) for j, item in enumerate(fold.after) if not can_unbind(item)}
    after, sources = [*map(unbound, _with_placeholders(fold.after, bare, archive))], list(fold.sources)
    if running and role_of(after[-1]) == "tool" and _has_thought(fold.before):
        key = next(named[0] for item in after if (named := name_of(item) or reference_of(item)))
        note = checksum(id_of(after[-1]) or len(after))
        after.append(stand_in(after, GO_ON, Name(key, archive.seal, note=note)))
        sources.append(None)
    return Fold(fold.before, after, sources)


def _has_thought(items: Sequence[Item]) -> bool:
    """In the turn under way."""
    for item in reversed(items):
        if role_of(item) == "user" or claude_thinking(item):
            return role_of(item) != "user"
    return False


class Clue(NamedTuple):
    """A summary that was written for this thread, and may still fit its list of originals."""

    summary: Item
    marks: Counter[int] | None = None
    """Of the messages that it stands for, where those are known without the archive."""


def refit(sections: Sections, clue: Clue, archive: Archive, prefix: str, by_id: bool) -> Fold | None:
    """Fold a list of originals under a summary that is already paid for, or after an edit under the last that holds."""
    marks, groups = [*map(mark_of, sections.body)], groups_of(sections.body)
    present, name = Counter(marks), name_of(clue.summary)
    assert name, "a clue is a summary"
    with contextlib.suppress(ArchiveError):
        if not all(Counter(part.shown) <= present for part in archive.chain(name.key)):
            return None
        for wanted, text, draft in _summaries_so_far(clue, name, archive, prefix):
            if wanted and wanted <= present and (cut := _cut_for(wanted.copy(), marks, groups)):
                return carry_out(sections, {}, NewSummary(cut, text, name._replace(draft=draft)), archive, by_id)
    return None


def _summaries_so_far(
    clue: Clue, name: Name, archive: Archive, prefix: str
) -> Iterator[tuple[Counter[int], str, bool]]:
    """Each with the marks of what it stands for, newest first."""
    text = without_name(text_of(clue.summary))
    if clue.marks:
        yield clue.marks, text, name.draft
    parts = [
        (part.before, Counter(mark_of(original(m, archive)) for m in part.messages)) for part in archive.chain(name.key)
    ]
    wanted = Counter[int]()
    for _, marks in parts:
        wanted.update(marks)
    yield wanted, text, name.draft
    for before, marks in parts:
        wanted -= marks
        if before:
            yield wanted, f"{prefix}\n\n{before}".strip(), False


def _cut_for(wanted: Counter[int], marks: Sequence[int], groups: Sequence[range]) -> Cut | None:
    evicted = set()
    for i, mark in enumerate(marks):
        if wanted[mark]:
            wanted[mark] -= 1
            evicted.add(i)
    end = max(evicted) + 1
    is_whole = all(evicted.issuperset(group) or evicted.isdisjoint(group) for group in groups)
    return Cut(end, frozenset(range(end)) - evicted) if is_whole and end < len(marks) else None


def _with_placeholders(items: list[Item], rewrites: dict[int, Rewrite], archive: Archive) -> list[Item]:
    items, indexes = list(items), sorted(rewrites)
    originals = [rebound(items[i]) for i in indexes]
    for batch in archive.batches(originals):
        messages = originals[batch.start : batch.stop]
        key = archive.seal + fingerprint(messages)[:12]
        archive.staged[key] = Part(key, messages)
        for position, i in enumerate(indexes[batch.start : batch.stop]):
            items[i] = placeholder(items[i], rewrites[i], key, position)
    return items


def _archive_span(items: list[Item], new: NewSummary, sections: Sections, archive: Archive, by_id: bool) -> str:
    """Each part is a fold of its own, so a message that stays after the summary is a hole in every later part too."""
    cut, before, key = new.cut, new.before, sections.summary.name.key if sections.summary else None
    origin = origin_of(sections.items)
    by_id, total = by_id and has_unique_ids(items), 0
    if key:
        with contextlib.suppress(ArchiveError):
            previous = archive.newest(key)
            total, by_id = previous.total, by_id and previous.by_id
    held: list[int] = []
    # A summary that evicts nothing still needs a part, if its writer was shown anything.
    batches = [*archive.batches(items[: cut.end])] or [range(0)] * bool(new.shown)
    for batch in batches:
        span = [*held, *batch]
        holes = [[position, i] for position, i in enumerate(span) if i in cut.held]
        held = [i for _, i in holes if role_of(items[i]) != "system"]
        named = [[position, id_of(items[i]), *([] if i in held else ["system"])] for position, i in holes]
        messages = [items[i] for i in span if i not in cut.held]
        shown = sorted(new.shown.elements()) if batch is batches[-1] else []
        total += len(messages)
        own_key = f"{origin}-{Name(key).depth + 1 if key else 1}-{fingerprint([key, messages, named, shown])[:16]}"
        archive.staged[own_key] = Part(own_key, messages, key, named, [], total, by_id, before, shown=shown)
        key, before = own_key, None
    assert key, "a cut evicts messages or follows a summary"
    return key
