"""Pages of a history, newest first. The page before the last one served costs no more than the first did."""

import threading
from collections.abc import Iterator
from itertools import islice

from cachetools import LRUCache

from ..core.messages import Item, id_of
from .archive import Archive
from .copies import tidy
from .folds import has_unique_ids
from .heads import Head
from .history import backwards, original, summaries

_MOST_CURSORS = 32


class Pager:
    def __init__(self) -> None:
        self._cursors: LRUCache[tuple[object, ...], tuple[Archive, Iterator[Item]]] = LRUCache(_MOST_CURSORS)
        self._lock = threading.Lock()

    def page(self, head: Head, archive: Archive, limit: int | None, before: str | None) -> list[Item]:
        checkpoint = head.saved.checkpoint
        place = (archive.thread_id, checkpoint["id"], checkpoint["channel_versions"][head.slot.channel])
        with self._lock:
            cursor = self._cursors.pop((*place, before), None)
        if cursor:
            cursor[0].store = archive.store  # this caller's, which may be on another event loop
            archive, older = cursor
        else:
            older = backwards(tidy(head.items, archive).items, archive)
            if before is not None and before not in map(id_of, older):
                raise ValueError(f"before={before!r} is not the id of a message in thread {archive.thread_id!r}")
        page = [original(item, archive) for item in islice(older, limit)][::-1]
        if len(page) == limit and page and id_of(page[0]):
            with self._lock:
                self._cursors[(*place, id_of(page[0]))] = (archive, older)
        return page

    def forget(self, thread_id: str) -> None:
        with self._lock:
            for key in [key for key in self._cursors if key[0] == thread_id]:
                del self._cursors[key]


def whole_history(items: list[Item], archive: Archive) -> list[Item]:
    """Every original. A message that was written again by id, long after it was archived, is in its first place."""
    tidied = tidy(items, archive).items
    history = [original(item, archive) for item in backwards(tidied, archive)][::-1]
    name = next(iter(summaries(tidied, archive).values()), None)
    if name and archive.read(name.key).by_id and has_unique_ids(tidied):
        return [*{id_of(item): item for item in history}.values()]
    return history
