"""Search of a whole history. A thread's index is built at its first search, and then follows the thread."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..archive.history import is_note, is_tidy, original, summary_of, whole_history
from ..archive.parts import Archive, Part
from ..caches import ThreadCache
from ..plan.content import readable, speaker_of, text_of
from ..plan.messages import Item, calls_of, id_of, is_same, parse_arguments, role_of, to_json
from ..plan.standins import origin_of
from ..plan.words import folded, weighted_terms
from ..strategies.cues import CORRECTION
from .index import PASSAGE_LENGTH, Index

CACHE_BYTES = 256 * 2**20
TOOL, QUOTED, NOTHING = "recall", "Quoted from earlier", "Nothing in this conversation matches."
"""The recall tool's name, and how its answers begin."""


class Hit(NamedTuple):
    position: int
    item: Item
    text: str
    """As it was indexed."""
    passages: list[range]
    later: Sequence[Hit] = ()
    """What the user said afterwards that may correct it."""

    @property
    def handle(self) -> str:
        """The message's id, or its position if it has none."""
        return id_of(self.item) or f"#{self.position}"


class Found(NamedTuple):
    hits: list[Hit]
    missing: list[str]
    """The archive's parts that could not be read."""


def _text(item: Item) -> str:
    """Return the text to index. Our tool's calls and answers have none, or they would match their own queries."""
    text, calls = readable(text_of(item, named=True)), [(tool, parse_arguments(args)) for tool, args in calls_of(item)]
    if role_of(item) == "tool" and text.startswith((QUOTED, NOTHING)):
        return ""
    calls = [(tool, args) for tool, args in calls if tool != TOOL or {*args} - {"page"} != {"query"}]
    return "\n".join(filter(None, [text, *(f"{tool}({readable(to_json(args))})" for tool, args in calls)]))


def _with_name(text: str, item: Item) -> str:
    """Add the speaker's name. It comes last, so that the passages' places are those in `text`."""
    role, name = speaker_of(item)
    return f"{text}\n{name}" if name and role != "tool" else text


class _ThreadIndex:
    """The archived messages, and after them those of the list as it was at the last search."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._start_over()

    def _start_over(self) -> None:
        self.index, self.missing = Index(), list[str]()
        self.items: list[Item] = []
        self._texts: list[str] = []
        self._corrections: dict[int, set[str]] = {}
        """The places and terms of the user's messages that look like corrections."""
        self._listed: list[Item] = []
        """As the list holds them, where `items` has their originals."""
        self.counts: dict[str | None, int] = {None: 0}
        """For each part that is indexed, how many messages there are up to its end."""
        self._top: str | None = None

    def follow_archive(self, key: str | None, archive: Archive) -> None:
        if key == self._top:
            return
        parts: list[Part] = []
        missing: list[str] = []
        for part in archive.chain(key, missing):
            parts.append(part)
            if part.previous == self._top and not any(each.revised for each in parts):
                break
        else:
            self._start_over()  # another branch, or the same after an edit
        self.follow_list([], archive)
        revised = {id_of(item): item for part in reversed(parts) for item in part.revised}
        for part in reversed(parts):
            for item in part.messages:
                self._add(original(revised.get(id_of(item), item), archive, missing))
            self.counts[part.key] = len(self.items)
        self._top, self.missing = key, [*dict.fromkeys([*self.missing, *missing])]
        self.counts[key] = len(self.items)

    def follow_list(self, items: Sequence[Item], archive: Archive) -> None:
        same = 0
        while same < min(len(items), len(self._listed)) and is_same(items[same], self._listed[same]):
            same += 1
        while len(self._listed) > same:
            self._listed.pop()
            self.index.pop(_with_name(self._texts.pop(), self.items.pop()))
            self._corrections.pop(len(self.items), None)
        for item in items[same:]:
            self._add(original(item, archive, self.missing))
            self._listed.append(item)

    def _add(self, item: Item) -> None:
        text = _text(item)
        if speaker_of(item)[0] == "user" and CORRECTION.search(text[:PASSAGE_LENGTH]):
            self._corrections[len(self.items)] = {*weighted_terms(text[:PASSAGE_LENGTH])}
        self.items.append(item)
        self._texts.append(text)
        self.index.add(_with_name(text, item))

    def _hit(self, at: int, passages: Sequence[range] = (), later: Sequence[int] = ()) -> Hit:
        return Hit(at, self.items[at], self._texts[at], [*passages], [*map(self._hit, later)])

    def ranked(self, query: str, limit: int, among: int | None = None) -> list[Hit]:
        end, hits = len(self.items) if among is None else among, list[Hit]()
        corrections = [(at, terms) for at, terms in self._corrections.items() if at < end][-200:]
        for at, passages in self.index.ranked(query, limit, end):
            replies = [i for i in range(at + 1, min(at + 5, end)) if role_of(self.items[i]) == "user"]
            terms = {*weighted_terms(self._texts[at][passages[0].start : passages[0].stop])} if passages else set()
            # A correction follows at once, or repeats a third of its words. The best match gets the next reply anyway.
            later = [i for i in replies if i in self._corrections or (not hits and i == replies[0])]
            later += [i for i, own in corrections if i > at and 3 * len(terms & own) >= max(1, len(own))]
            hits.append(self._hit(at, passages, sorted({*later})[-3:]))
        return hits

    def named(self, handle: str) -> list[Hit]:
        hits = map(self._hit, range(len(self.items)))
        return [hit for hit in hits if hit.handle == handle or hit.handle.lower() == folded(handle)][-1:]


class Searcher:
    """Keeps the indexes of the threads that were searched last, within `CACHE_BYTES`."""

    def __init__(self) -> None:
        self.cache = ThreadCache[_ThreadIndex](CACHE_BYTES, lambda each: min(each.index.size, CACHE_BYTES))

    def search(self, items: Sequence[Item], archive: Archive, query: str, limit: int, by_handle: bool = False) -> Found:
        """With `by_handle`, a query that is a message's handle finds that message alone."""
        missing: list[str] = []
        if not is_tidy(items, archive):
            items = whole_history(items, archive, missing)
        summary = summary_of(items, archive)
        listed = [item for item in items if not (summary and item is summary.item) and not is_note(item, archive)]
        with self._index_of(items, archive) as index:
            index.follow_archive(summary.name.key if summary else None, archive)
            index.follow_list(listed, archive)
            hits = (by_handle and " " not in query and index.named(query)) or index.ranked(query, limit)
            return Found(hits, [*missing, *index.missing])

    def search_archived(
        self, items: Sequence[Item], archive: Archive, until: str | None, query: str, limit: int
    ) -> list[Hit]:
        """Among the parts up to `until`, however far the thread has gone on since."""
        with self._index_of(items, archive) as index:
            if until not in index.counts:
                index.follow_archive(until, archive)
            return index.ranked(query, limit, index.counts[until])

    def search_among(self, items: Sequence[Item], archive: Archive, query: str, limit: int, key: str = "") -> list[Hit]:
        """Search the originals of `items` alone. With a `key`, they have an index apart from the history's."""
        with self._index_of(items, archive, key) as index:
            index.follow_archive(None, archive)
            index.follow_list(items, archive)
            return index.ranked(query, limit)

    @contextlib.contextmanager
    def _index_of(self, items: Sequence[Item], archive: Archive, key: str = "") -> Iterator[_ThreadIndex]:
        origin = key or origin_of(items)
        index = self.cache.get(archive.thread_id, origin) or _ThreadIndex()
        with index.lock:
            yield index
        self.cache.put(archive.thread_id, origin, index)
