"""Search of a whole history. The archived messages stay indexed; the list's own are added for one search at a time."""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from ..core.messages import Item, full_text_of, id_of
from ..core.standins import reference_of
from .archive import Archive, Part
from .copies import tidy
from .folds import Sections
from .history import original, summaries
from .index import Index

CACHE_BYTES = 256 * 2**20


class Hit(NamedTuple):
    handle: str
    """The message's id, or its position if it has none."""
    item: Item


def _handle(position: int, item: Item) -> str:
    return id_of(item) or f"#{position}"


class _ThreadIndex:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.size = 0
        self._index = Index()
        self._top: Part | None = None
        """The newest part that is indexed."""
        self._cleared: dict[tuple[str, int], Item] = {}

    def search(self, items: Sequence[Item], archive: Archive, query: str, limit: int, by_handle: bool) -> list[Hit]:
        if self._top:
            archive.remember(self._top)
        sections = Sections.of(tidy(items, archive).items, archive)
        self._catch_up(archive.read(sections.name.key) if sections.name else None, archive)
        known = self._cleared
        self._cleared = {ref: known.get(ref) or original(m, archive) for m in sections.body if (ref := reference_of(m))}
        live = [self._cleared[ref] if (ref := reference_of(m)) else original(m, archive) for m in sections.body]
        try:
            self._add(enumerate(sections.system, -len(sections.system)), archive)
            self._add(enumerate(live, self._top.total if self._top else 0), archive)
            positions = (by_handle and self._index.named(query.strip())) or self._index.ranked(query, limit)
            found = [(position, archive.serde.loads_typed(self._index.value(position))) for position in positions]
            return [Hit(_handle(position, item), item) for position, item in found]
        finally:
            self.size = self._index.size
            self._index.db.rollback()

    def _catch_up(self, top: Part | None, archive: Archive) -> None:
        """Index the parts that are new since the last search. After a fork or a revision, start over."""
        known, revised, reached = self._top, dict[str | None, Item](), None
        with self._index.db:
            for part in archive.chain(top.key if top else None):
                if known and (part.key == known.key or part.revised or part.total - len(part.messages) < known.total):
                    reached = part.key
                    break
                originals = [original(revised.get(id_of(item), item), archive) for item in part.messages]
                self._add(enumerate(originals, part.total - len(originals)), archive)
                revised = {id_of(item): item for item in part.revised} | revised
        if known and reached != known.key:
            self._index, self._top = Index(), None
            self._catch_up(top, archive)
        self._top = top

    def _add(self, items: Iterable[tuple[int, Item]], archive: Archive) -> None:
        self._index.add(
            (at, _handle(at, item), full_text_of(item), archive.serde.dumps_typed(item)) for at, item in items
        )


class Searcher:
    """Keeps the indexes of the threads that were searched last, within `CACHE_BYTES`."""

    def __init__(self) -> None:
        self._indexes: LRUCache[tuple[str, str], _ThreadIndex] = LRUCache(
            CACHE_BYTES, lambda i: min(i.size, CACHE_BYTES)
        )
        self._lock = threading.Lock()

    def search(
        self, items: Sequence[Item], archive: Archive, query: str, limit: int, by_handle: bool = False
    ) -> list[Hit]:
        """With `by_handle`, a query that is a message's handle finds that message alone."""
        key = (archive.thread_id, next((name.origin for name in summaries(items, archive).values()), ""))
        with self._lock:
            index = self._indexes.get(key) or _ThreadIndex()
        with index.lock:
            hits = index.search(items, archive, query, limit, by_handle)
        with self._lock:
            self._indexes[key] = index
        return hits

    def forget(self, thread_id: str) -> None:
        with self._lock:
            for key in [key for key in self._indexes if key[0] == thread_id]:
                del self._indexes[key]
