"""A summary is a fold, and history unfolds it."""

import contextlib
from collections.abc import Iterator, Sequence

from ..core.messages import Item, id_of, text_of
from ..core.providers import rebind
from ..core.standins import Name, name_of, reference_of, without_name
from .archive import Archive, ArchiveError, Part


def summaries(items: Sequence[Item], archive: Archive) -> dict[int, Name]:
    """The summaries in a list, by index. Of those named in their text only the first counts; the rest are quotes."""
    found: dict[int, Name] = {}
    for i, item in enumerate(items):
        if (name := name_of(item)) and (id_of(item) or not found) and archive.vouches_for(name.key, name.seal):
            found[i] = name
    return found


def original(item: Item, archive: Archive) -> Item:
    """The message as it was before a placeholder took its place, or a compaction cut it loose from its provider."""
    reference = reference_of(item)
    if reference and archive.vouches_for(reference[0], reference[0][:4]):
        item = archive.read(reference[0]).messages[reference[1]]
    return rebind(item)


def backwards(items: Sequence[Item], archive: Archive, until: str | None = None) -> Iterator[Item]:
    """The list with its first summary unfolded, newest first, reading the archive no further than it is consumed.

    Placeholders stay. With `until`, the part of that key and all before it stay folded, and are left out.
    """
    at, name = next(iter(summaries(items, archive).items()), (0, None))
    front = list(items[at + 1 :] if name else items)
    revised: dict[str | None, Item] = {}
    for part in archive.chain(name.key if name else None):
        if part.key == until:
            break
        older = _filled(part, front, revised)
        revised = {id_of(item): item for item in part.revised} | revised
        yield from reversed(front)
        front = older
    yield from reversed(front)
    yield from reversed(items[:at])


def _filled(part: Part, later: list[Item], revised: dict[str | None, Item]) -> list[Item]:
    """A part's span, with the messages that stayed in the list moved back into it, out of `later`."""
    span = [revised.get(id_of(item), item) for item in part.messages] if revised else list(part.messages)
    removed = 0
    for position, identity in part.holes:
        at = next((i for i, item in enumerate(later) if identity in (None, id_of(item))), None)
        if at is None:
            removed += 1
        else:
            span.insert(position - removed, later.pop(at))
    return span


def unfolded(items: Sequence[Item], archive: Archive) -> list[Item]:
    return [*backwards(items, archive)][::-1]


def summary_text(item: Item, prefix: str) -> str:
    return without_name(text_of(item)).removeprefix(prefix).strip()


class ArchivedPast:
    """What the planner asks of the archive. A damaged archive must not stop a thread from being compacted."""

    def __init__(self, archive: Archive, name: Name | None, summary: str) -> None:
        self.archive, self.name, self.summary = archive, name, summary

    def originals(self, items: Sequence[Item]) -> list[Item]:
        found = list(items)
        for i, item in enumerate(items):
            with contextlib.suppress(ArchiveError):
                found[i] = original(item, self.archive)
        return found

    def backlog(self) -> tuple[str, list[Item]]:
        if not (self.name and self.name.draft):
            return self.summary, []
        summary, unread = "", list[Item]()
        try:
            for part in self.archive.chain(self.name.key):
                if part.summary is not None:
                    summary = part.summary
                    break
                unread += reversed(part.messages)
        except ArchiveError:
            return self.summary, []
        return summary, self.originals(unread[::-1])
