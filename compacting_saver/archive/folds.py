"""Carries out a plan: stages the originals in the archive, and puts stand-ins in their place."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ..plan.content import text_of
from ..plan.cut import Cut, acknowledged, is_waiting, prompts_in, request_in
from ..plan.fold import Fold
from ..plan.messages import Item, has_unique_ids, id_of, is_from_harness, leading_systems, role_of
from ..plan.providers import (
    can_unbind,
    claude_thinking,
    container_in,
    has_open_server_call,
    unbound,
    with_container,
)
from ..plan.standins import (
    ACKNOWLEDGEMENT,
    Name,
    Rewrite,
    checksum,
    go_on_with,
    name_of,
    origin_of,
    placeholder,
    reference_of,
    stand_in,
)
from .history import Summary, marks_of, original, outdated_quotes, summary_of
from .parts import Archive, ArchiveError, Part, fingerprint


@dataclass(frozen=True)
class Sections:
    """A tidy list: the system prompt, at most one summary, and the rest."""

    items: list[Item]
    lead: int
    summary: Summary | None
    places: list[int]
    """The indexes of the rest, without our notes."""

    @classmethod
    def of(cls, items: list[Item], archive: Archive) -> Sections:
        lead, summary = leading_systems(items), summary_of(items, archive)
        ours = [i for i, item in enumerate(items) if (name := archive.name_of(item)) and name.note]
        places = sorted(set(range(lead, len(items))) - {*ours, summary and summary.at})
        return cls(items, lead, summary, places)

    @cached_property
    def body(self) -> list[Item]:
        return [self.items[i] for i in self.places]

    @property
    def opens_thread(self) -> bool:
        """Nothing but the system prompt came before the first message of the body."""
        return self.places[:1] == [self.lead]

    @property
    def noted(self) -> frozenset[int]:
        """The messages of the body that follow an acknowledgement of ours."""
        gaps = (i for i, (a, b) in enumerate(pairwise(self.places), 1) if b > a + 1)
        return frozenset(i for i in gaps if role_of(self.items[self.places[i] - 1]) == "assistant")


class NewSummary(NamedTuple):
    cut: Cut
    text: str
    name: Name
    """Without its key, which the archived span decides."""
    before: str | None
    """The summary that it replaces, to be kept with the span."""
    shown: Counter[int]
    """The marks of the messages that stay in the list, and that it may repeat."""
    asked: frozenset[Hashable]
    """What the run began with, as `Input.asked` gives it."""


def carry_out(
    sections: Sections, rewrites: dict[int, Rewrite], new: NewSummary | None, archive: Archive, by_id: bool
) -> Fold:
    """The fold that puts in these placeholders, and the `new` summary if there is one. Its parts are staged."""
    places, body = sections.places, sections.body
    items = _with_placeholders(sections.items, {places[i]: rewrite for i, rewrite in rewrites.items()}, archive)
    if new is None:
        return Fold(sections.items, items, [*range(len(items))])
    if sections.opens_thread and new.cut.end == 0:
        new = new._replace(cut=Cut(1, frozenset({0})))
    # Graphs read `messages[0]` for the request that began the thread, so while it is worked on it stays there.
    stays_first = sections.opens_thread and 0 in new.cut.held and 0 in request_in(body, True, new.asked)
    if stays_first:
        new = new._replace(shown=new.shown | marks_of(body[:1], archive))
    prompts = new.cut.held & prompts_in(body, bool(sections.summary), new.cut.prompt_end)
    name = new.name._replace(key=_archive_span(sections, new, prompts, archive, by_id), seal=archive.seal)
    entries = _arranged(items, sections, new, name, prompts, stays_first)
    stale = [*map(id, outdated_quotes([item for item, _ in entries]))]
    entries = [entry for entry in entries if id(entry[0]) not in stale]
    return Fold(sections.items, [item for item, _ in entries], [source for _, source in entries])


def _arranged(
    items: list[Item], sections: Sections, new: NewSummary, name: Name, prompts: frozenset[int], stays_first: bool
) -> list[tuple[Item, int | None]]:
    """The short list, with roles that alternate. Each message is paired with its index in `items`, if it has one.

    The `prompts` move to the front. Other system messages keep their order, each after a human message or a result.
    """
    places, cut, roles = sections.places, new.cut, [*map(role_of, sections.body)]
    in_front = [*range(sections.lead), *(places[i] for i in sorted(prompts))]
    rest = [places[i] for i in sorted(cut.held - prompts)]
    rest += range(places[cut.end], len(items)) if cut.end < len(places) else ()
    in_front += [rest.pop(0)] if stays_first else []
    entries: list[tuple[Item, int | None]] = [(items[i], i) for i in in_front]
    entries.append((stand_in(items, new.text, name, "assistant" if stays_first else "user"), None))
    if stays_first and not (rest and role_of(items[rest[0]]) == "user"):
        entries.append((stand_in(items, go_on_with(items[places[0]]), Name(name.key, name.seal, note="goon")), None))
    acknowledge = {places[i] for i in acknowledged(roles, cut, sections.noted)}
    for i in rest:
        if i in acknowledge and role_of(entries[-1][0]) != "assistant":
            note = stand_in(items, ACKNOWLEDGEMENT, Name(name.key, name.seal, note=str(i)), "assistant")
            entries.append((note, None))
        entries.append((items[i], i))
    return entries


def can_take_effect(items: Sequence[Item]) -> bool:
    """Whether a list may be folded now. To take out Claude's thinking ends its turn, which an open call forbids."""
    turn = _turn_with_thought(items)
    return not (turn and (is_waiting(turn) or has_open_server_call(turn)))


def in_effect(fold: Fold, archive: Archive, running: bool) -> Fold:
    """The fold with every kept reply unbound from the history that it changes.

    Newer Claude models reject thinking whose prefix has changed, and older ones demand that the turn under way keeps
    its own. So all thinking goes, and a human line opens a new turn.
    """
    bare = {j: Rewrite(text_of(item)) for j, item in enumerate(fold.after) if not can_unbind(item)}
    after, sources = [*map(unbound, _with_placeholders(fold.after, bare, archive))], list(fold.sources)
    if (container := container_in(fold.before)) != container_in(after):
        after = [with_container(item, container) for item in after]
    if running and role_of(after[-1]) == "tool" and _turn_with_thought(fold.before):
        key = next(named[0] for item in after if (named := name_of(item) or reference_of(item)))
        note = checksum(id_of(after[-1]) or len(after))
        spoken = [item for item in after if not name_of(item)]
        request = next((spoken[i] for i in request_in(spoken, running=True) if not is_from_harness(spoken[i])), None)
        after.append(stand_in(after, go_on_with(request), Name(key, archive.seal, note=note)))
        sources.append(None)
    return Fold(fold.before, after, sources)


def _turn_with_thought(items: Sequence[Item]) -> Sequence[Item]:
    """The messages since the last human one, if they have any of Claude's thinking."""
    start = next((i + 1 for i in reversed(range(len(items))) if role_of(items[i]) == "user"), 0)
    return items[start:] if any(map(claude_thinking, items[start:])) else []


def _with_placeholders(items: list[Item], rewrites: dict[int, Rewrite], archive: Archive) -> list[Item]:
    items, indexes = list(items), sorted(rewrites)
    originals = [original(items[i], archive, missing=[]) for i in indexes]
    for batch in archive.batches(originals):
        messages = originals[batch.start : batch.stop]
        key = archive.seal + fingerprint(messages)[:12]
        archive.staged[key] = Part(key, messages)
        for position, i in enumerate(indexes[batch.start : batch.stop]):
            items[i] = placeholder(items[i], rewrites[i], key, position)
    return items


def _archive_span(sections: Sections, new: NewSummary, prompts: frozenset[int], archive: Archive, by_id: bool) -> str:
    """Stage the evicted messages as parts, and return the key of the last.

    Each part is read back as a fold of its own, so a message that stays is a hole in every later part too.
    """
    cut, before, key = new.cut, new.before, sections.summary.name.key if sections.summary else None
    items, origin = sections.body, origin_of(sections.items)
    by_id, total = by_id and has_unique_ids(items), 0
    if key:
        with contextlib.suppress(ArchiveError):
            previous = archive.newest(key)
            total, by_id = previous.total, by_id and previous.by_id
            # What stayed at the last cut is a hole in this one too, even if it is in the tail.
            end = max(cut.end, min(len(items), sum(len(hole) == 2 for hole in previous.holes)))
            cut = Cut(end, cut.held | {*range(cut.end, end)})
    held: list[int] = []
    # A summary that evicts nothing still needs a part, if its writer was shown anything.
    batches = ([*archive.batches(items[: cut.end])] or [range(0)]) if new.cut.end or new.shown else []
    for batch in batches:
        span = [*held, *batch]
        holes = [[position, i] for position, i in enumerate(span) if i in cut.held]
        held = [i for _, i in holes if i not in prompts]
        named = [[position, id_of(items[i]), *([] if i in held else ["system"])] for position, i in holes]
        messages = [items[i] for i in span if i not in cut.held]
        shown = sorted(new.shown.elements()) if batch is batches[-1] else []
        total += len(messages)
        own_key = f"{origin}-{Name(key).depth + 1 if key else 1}-{fingerprint([key, messages, named, shown])[:16]}"
        archive.staged[own_key] = Part(own_key, messages, key, named, [], total, by_id, before, shown=shown)
        key, before = own_key, None
    assert key, "a cut evicts messages or follows a summary"
    return key
