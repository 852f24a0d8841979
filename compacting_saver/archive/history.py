"""Puts the originals back in the place of a list's stand-ins."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..plan.content import mark_of, text_of
from ..plan.fold import Fold
from ..plan.messages import Item, has_unique_ids, id_of, ids_of, role_of
from ..plan.providers import rebound
from ..plan.standins import (
    GO_ON,
    ID_PREFIX,
    Name,
    checksum,
    follows_request,
    go_on_with,
    name_of,
    place_of_summary,
    reference_of,
    without_name,
)
from .parts import Archive, ArchiveError, Part

type Entry = tuple[int | None, Item]
"""A message, with its index if it is in the list, and None if it is archived."""


class Summary(NamedTuple):
    at: int
    name: Name
    item: Item

    def text(self, prefix: str) -> str:
        return without_name(text_of(self.item)).removeprefix(prefix).strip()


def summary_of(items: Sequence[Item], archive: Archive) -> Summary | None:
    """The list's summary, if it is in its proper place."""
    at = place_of_summary(items)
    name = archive.name_of(items[at]) if at < len(items) else None
    return Summary(at, name, items[at]) if name and not name.note else None


def summaries(items: Sequence[Item], archive: Archive) -> list[Summary]:
    """Wherever they are. Of those named in their text only the first counts; the rest are quotes."""
    found: list[Summary] = []
    for i, identity in enumerate(ids_of(items)):
        may_be_one = identity.startswith(ID_PREFIX) if identity else not found
        if may_be_one and (name := archive.name_of(items[i])) and not name.note:
            found.append(Summary(i, name, items[i]))
    return found


def is_note(item: Item, archive: Archive) -> bool:
    name = archive.name_of(item)
    return bool(name and name.note)


def is_tidy(items: Sequence[Item], archive: Archive) -> bool:
    """The list has no summary out of place, and no message that its summary stands for."""
    return stays_tidy(summary_of(items, archive), items, archive)


def stays_tidy(summary: Summary | None, items: Sequence[Item], archive: Archive) -> bool:
    """Whether a list under `summary` is still tidy with `items` in it.

    Reducers merge by id, so a message that is written again after it was archived lands at the end.
    """
    for found in summaries(items, archive):
        if not summary or (found.item is not summary.item and id_of(found.item)):
            return False
    return not (summary and archive.lineage(summary.name).holds_any(summary.name, items))


def original(item: Item, archive: Archive, missing: list[str] | None = None) -> Item:
    """The message as it was before a placeholder took its place, or it was unbound from its provider."""
    reference = reference_of(item)
    if reference and archive.has(reference[0], reference[0][:4]):
        item = next((part.messages[reference[1]] for part in archive.chain(reference[0], missing)), item)
    return rebound(item)


def backwards(
    items: Sequence[Item], archive: Archive, until: str | None = None, missing: list[str] | None = None
) -> Iterator[Entry]:
    """The list with its first summary unfolded, newest first, reading the archive no further than it is consumed.

    Placeholders stay, and notes go. With `until`, the part of that key and all before it are left out.
    """
    summary = next(iter(summaries(items, archive)), None)
    entries: list[Entry] = [(i, item) for i, item in enumerate(items) if not is_note(item, archive)]
    at = summary.at if summary else -1
    lead, later = [e for e in entries if (e[0] or 0) < at], [e for e in entries if (e[0] or 0) > at]
    if summary and lead and follows_request(summary.item, lead[-1][1]):  # the parts have its hole after the summary
        later.insert(0, lead.pop())
    revised: dict[str | None, Item] = {}
    for part in archive.chain(summary.name.key if summary and summary.name.key != until else None, missing):
        older = _filled(part, lead, later, revised)
        revised = {id_of(item): item for item in part.revised} | revised
        yield from reversed(later)
        later = older
        if part.previous == until:
            break
    yield from reversed(later)
    yield from reversed(lead)


def _filled(part: Part, lead: list[Entry], later: list[Entry], revised: dict[str | None, Item]) -> list[Entry]:
    """A part's span, with the messages that stayed in the list moved back into it, out of `lead` and `later`."""
    span: list[Entry] = [(None, revised.get(id_of(item), item) if revised else item) for item in part.messages]
    removed, moved = 0, sum(len(hole) > 2 for hole in part.holes)
    for position, identity, *is_in_front in part.holes:
        among = lead if is_in_front else later
        start = max(0, len(lead) - moved) if is_in_front and identity is None else 0
        moved -= bool(is_in_front)
        at = next((i for i in range(start, len(among)) if identity in (None, id_of(among[i][1]))), None)
        if at is None:
            removed += 1
        else:
            span.insert(position - removed, among.pop(at))
    return span


def whole_history(items: Sequence[Item], archive: Archive, missing: list[str] | None = None) -> list[Item]:
    """Every original. A message that was written again by id, after it was archived, is in its first place."""
    found, merges = summaries(items, archive), has_unique_ids(items)
    history = list(items)
    for at in [*(summary.at for summary in found[:0:-1]), 0]:
        history[at:] = [item for _, item in backwards(history[at:], archive, None, missing)][::-1]
    history = [original(item, archive, missing) for item in history]
    if found and merges and all(next(archive.chain(each.name.key, []), Part("", [])).by_id for each in found):
        return [*{id_of(item): item for item in history}.values()]
    return history


def unfolding(items: list[Item], archive: Archive, like: Sequence[Item] = ()) -> Fold:
    """The fold that gives a tidy list from its originals.

    `like` is the same list at another time. The fold then starts from that list's stand-ins, if they still hold.
    """
    until = shared_part(items, like, archive)
    fold = _unfolding(items, archive, until)
    earlier = _unfolding(list(like), archive, until).moved_to(fold.before) if like else None
    if earlier is None:
        return _unfolding(items, archive, None) if until else fold
    places = {source: i for i, source in enumerate(earlier.sources) if source is not None}
    if not places.keys() >= {*fold.sources} - {None}:  # `like` is the shorter one
        return Fold(earlier.after, earlier.after, [*range(len(earlier.after))])
    return Fold(earlier.after, fold.after, [None if source is None else places[source] for source in fold.sources])


def shared_part(items: Sequence[Item], like: Sequence[Item], archive: Archive) -> str | None:
    """The key of `like`'s summary, if that of `items` goes on from it."""
    later, earlier = summary_of(items, archive), summary_of(like, archive)
    return earlier.name.key if later and earlier and archive.descends(later.name, earlier.name) else None


def _unfolding(items: list[Item], archive: Archive, until: str | None) -> Fold:
    before: list[Item] = []
    sources: list[int | None] = [None] * len(items)
    for at, item in [*backwards(items, archive, until)][::-1]:
        if at is not None:
            sources[at] = len(before)
        before.append(original(item, archive))
    return Fold(before, list(items), sources)


def marks_of(items: Iterable[Item], archive: Archive) -> Counter[int]:
    """The marks of the originals of these messages."""
    return Counter(mark_of(original(item, archive, missing=[])) for item in items)


def shown_to_writer(part: Part, kept: Iterable[Item], archive: Archive) -> Counter[int]:
    """The marks of those of the `kept` messages that the summary which ends with `part` may repeat."""
    if part.shown is not None:
        return Counter(part.shown)
    return marks_of((item for item in kept if checksum(id_of(item) or mark_of(item)) == part.during), archive)


def shown_with(summary: Summary | None, kept: Iterable[Item], archive: Archive) -> Counter[int]:
    """The same for a list's summary. Nothing is known of one whose part is lost."""
    with contextlib.suppress(ArchiveError):
        return shown_to_writer(archive.newest(summary.name.key), kept, archive) if summary else Counter()
    return Counter()


def outdated_quotes(items: Sequence[Item]) -> list[Item]:
    """Our notes that quote a request which is not among `items`."""
    notes = [item for item in items if name_of(item) and text_of(item).startswith(f"{GO_ON}\n")]
    quotes = {go_on_with(item) for item in items if role_of(item) == "user"} if notes else set()
    return [note for note in notes if without_name(text_of(note)) not in quotes]
