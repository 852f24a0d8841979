"""Pages of a history, newest first. The page before the last one served costs no more than the first did."""

import threading
from collections.abc import Iterator
from itertools import islice

from cachetools import LRUCache

from ..plan.messages import Item, id_of
from .history import backwards, is_tidy, original, whole_history
from .parts import Archive

_MOST_CURSORS = 32


class Pager:
    def __init__(self) -> None:
        self._cursors: LRUCache[tuple[object, ...], tuple[Archive, Iterator[Item]]] = LRUCache(_MOST_CURSORS)
        self._lock = threading.Lock()

    def page(
        self,
        items: list[Item],
        version: object,
        archive: Archive,
        limit: int | None,
        before: str | None,
        missing: list[str] | None,
    ) -> list[Item]:
        """`version` changes whenever the list does."""
        place = (archive.thread_id, version, missing is None)
        with self._lock:
            cursor = self._cursors.pop((*place, before), None)
        if cursor:
            cursor[0].store = archive.store  # this caller's, which may be on another event loop
            archive, older = cursor
        else:
            older = _newest_first(items, archive, missing)
            if before is not None and before not in map(id_of, older):
                raise ValueError(f"before={before!r} is not the id of a message in thread {archive.thread_id!r}")
        page = [original(item, archive, missing) for item in islice(older, limit)][::-1]
        if len(page) == limit and page and id_of(page[0]):
            with self._lock:
                self._cursors[(*place, id_of(page[0]))] = (archive, older)
        return page

    def forget(self, thread_id: str) -> None:
        with self._lock:
            for key in [key for key in self._cursors if key[0] == thread_id]:
                del self._cursors[key]


def _newest_first(items: list[Item], archive: Archive, missing: list[str] | None) -> Iterator[Item]:
    if is_tidy(items, archive):
        return (item for _, item in backwards(items, archive, None, missing))
    return reversed(whole_history(items, archive, missing))
