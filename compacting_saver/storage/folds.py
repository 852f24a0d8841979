"""Carries out a plan: stages the originals in the archive, and puts stand-ins in their place."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..core.cut import Cut, turn_start
from ..core.messages import Item, id_of, leading_systems, role_of
from ..core.planner import Plan
from ..core.providers import rebind, unbind
from ..core.standins import Name, origin_of, placeholder, summary_message
from .archive import Archive, ArchiveError, Part
from .history import summaries


@dataclass(frozen=True)
class Sections:
    """A tidy list: the system prompt, at most one summary, and the rest."""

    system: list[Item]
    summary: list[Item]
    name: Name | None
    body: list[Item]

    @classmethod
    def of(cls, items: Sequence[Item], archive: Archive) -> "Sections":
        lead = leading_systems(items)
        name = summaries(items[lead : lead + 1], archive).get(0)
        start = lead + bool(name)
        return cls(list(items[:lead]), list(items[lead:start]), name, list(items[start:]))


@dataclass
class Edit:
    """The first `count` messages, with this fingerprint, become `replacement`, in any list that begins so."""

    count: int
    fingerprint: str
    replacement: list[Item]
    parts: list[Part]
    """Emptied once they are saved."""
    keys: list[str]
    summaries: dict[str, str] = field(default_factory=dict)
    """Summaries to keep beside their parts, because a draft is taking their place."""

    @classmethod
    def between(cls, before: Sequence[Item], after: Sequence[Item], archive: Archive) -> "Edit":
        same = 0
        while same < min(len(before), len(after)) and before[-1 - same] is after[-1 - same]:
            same += 1
        count, parts = len(before) - same, [*archive.staged.values()]
        keys = [name.key for name in summaries(after, archive).values()] + [p.key for p in parts if not p.total]
        return cls(count, archive.fingerprint(list(before[:count])), list(after[: len(after) - same]), parts, keys)

    def applied(self, items: Sequence[Item], archive: Archive) -> list[Item] | None:
        tail = items[self.count :]
        if len(items) < self.count or archive.fingerprint(list(items[: self.count])) != self.fingerprint:
            return None
        if any(id_of(tail[i]) for i in summaries(tail, archive)):
            return None  # a subgraph has handed back a summary of its own, so the list needs tidying first
        after = [*self.replacement, *tail]
        if tail and role_of(tail[0]) == "tool" and role_of(after[-len(tail) - 1]) not in ("assistant", "tool"):
            return None
        return unbind(after, turn_start(after))

    def save(self, archive: Archive) -> bool:
        """False if the parts were saved before, and have since gone with their thread."""
        if not self.parts and not all(map(archive.has, self.keys)):
            return False
        archive.save(self.parts)
        for key, summary in self.summaries.items():
            archive.save_summary(key, summary)
        self.parts, self.summaries = [], {}
        return True


def carry_out(plan: Plan, sections: Sections, archive: Archive, ceiling: int) -> list[Item]:
    body = _with_placeholders(sections.body, plan.rewrites, archive)
    if plan.cut is None:
        return [*sections.system, *sections.summary, *body]
    key = _archive_span(body, plan.cut, sections, archive)
    name = Name(key, archive.seal, plan.draft, ceiling)
    summary = summary_message([*sections.summary, *sections.body], plan.text, name)
    return [*sections.system, summary, *(body[i] for i in sorted(plan.cut.held)), *body[plan.cut.end :]]


def _with_placeholders(items: list[Item], rewrites: dict[int, str], archive: Archive) -> list[Item]:
    items, indexes = list(items), sorted(rewrites)
    originals = [rebind(items[i]) for i in indexes]
    for batch in archive.batches(originals):
        messages = originals[batch.start : batch.stop]
        key = archive.seal + archive.fingerprint(messages)[:12]
        archive.staged[key] = Part(key, messages)
        for position, i in enumerate(indexes[batch.start : batch.stop]):
            items[i] = placeholder(items[i], rewrites[i], key, position)
    return items


def _archive_span(items: list[Item], cut: Cut, sections: Sections, archive: Archive) -> str:
    """Each part is a fold of its own, so a message that stays in the list is a hole in every part from its own on."""
    key = sections.name.key if sections.name else None
    origin = origin_of([*sections.summary, *items][0])
    by_id = has_unique_ids(items)
    held: list[int] = []
    for batch in archive.batches(items[: cut.end]):
        span = [*held, *batch]
        held = [i for i in span if i in cut.held]
        holes = [[position, id_of(items[i])] for position, i in enumerate(span) if i in cut.held]
        part = Part("", [items[i] for i in span if i not in cut.held], key, holes, by_id=by_id)
        key = extend_chain(archive, origin, part)
    assert key, "a cut evicts messages or follows a summary"
    return key


def extend_chain(archive: Archive, origin: str, part: Part) -> str:
    """Stage `part` after its `previous`, under a key that its content decides."""
    part.total, part.first = len(part.messages), id_of(part.messages[0]) if part.messages else None
    if part.previous:
        try:
            before = archive.read(part.previous)
            part.total += before.total
            part.first, part.by_id = before.first or part.first, before.by_id and part.by_id
        except ArchiveError:
            part.by_id = False
    depth = Name(part.previous).depth + 1 if part.previous else 1
    part.key = f"{origin}-{depth}-{archive.fingerprint([part.previous, part.messages, part.holes, part.revised])[:16]}"
    archive.staged[part.key] = part
    return part.key


def has_unique_ids(items: Sequence[Item]) -> bool:
    """As under `add_messages`. Any other reducer may repeat an id and mean a new message."""
    return len({*map(id_of, items)} - {None}) == len(items)
