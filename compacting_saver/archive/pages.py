"""Pages of a history, newest first. The page before the last one served costs no more than the first did."""

from collections.abc import Iterator
from itertools import islice

from ..caches import ThreadCache
from ..plan.messages import Item, id_of
from .history import backwards, is_tidy, original, whole_history
from .parts import Archive

_MOST_CURSORS = 32


class Pager:
    def __init__(self) -> None:
        self.cache = ThreadCache[tuple[Archive, Iterator[Item]]](_MOST_CURSORS)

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
        place = (version, missing is None)
        if cursor := self.cache.take(archive.thread_id, (*place, before)):
            cursor[0].store = archive.store  # this caller's, which may be on another event loop
            archive, older = cursor
        else:
            older = _newest_first(items, archive, missing)
            if before is not None and before not in map(id_of, older):
                raise ValueError(f"before={before!r} is not the id of a message in thread {archive.thread_id!r}")
        page = [original(item, archive, missing) for item in islice(older, limit)][::-1]
        if len(page) == limit and page and id_of(page[0]):
            self.cache.put(archive.thread_id, (*place, id_of(page[0])), (archive, older))
        return page


def _newest_first(items: list[Item], archive: Archive, missing: list[str] | None) -> Iterator[Item]:
    if is_tidy(items, archive):
        return (item for _, item in backwards(items, archive, None, missing))
    return reversed(whole_history(items, archive, missing))
