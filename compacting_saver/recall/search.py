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
from ..strategies.cues import is_correction
from .index import PASSAGE_LENGTH, Index

CACHE_BYTES = 256 * 2**20
TOOL, QUOTED, NOTHING = "recall", "Quoted from earlier", "Nothing in this conversation matches."
"""The recall tool's name, and how its answers begin."""


class Hit(NamedTuple):
    position: int
    item: Item
    text: str
    """As it was indexed."""
    passages: Sequence[range] = ()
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


class _ThreadIndex:
    """The archived messages, and after them those of the list as it was at the last search."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._start_over()

    def _start_over(self) -> None:
        self.index, self.missing = Index(), list[str]()
        self.messages: list[Hit] = []
        self._corrections: dict[int, set[str]] = {}
        """The places and terms of the user's messages that look like corrections."""
        self._listed: list[Item] = []
        """As the list holds them, where `messages` has their originals."""
        self.counts: dict[str | None, int] = {None: 0}
        """For each part that is indexed, how many messages there are up to its end."""
        self._top: str | None = None

    def follow(self, key: str | None, items: Sequence[Item], archive: Archive) -> None:
        """Hold the parts up to `key`, and then `items`."""
        if key != self._top:
            self._follow_archive(key, archive)
        self._follow_list(items, archive)

    def _follow_archive(self, key: str | None, archive: Archive) -> None:
        parts: list[Part] = []
        missing: list[str] = []
        for part in archive.chain(key, missing):
            parts.append(part)
            if part.previous == self._top and not any(each.revised for each in parts):
                break
        else:
            self._start_over()  # another branch, or the same after an edit
        self._follow_list([], archive)
        revised = {id_of(item): item for part in reversed(parts) for item in part.revised}
        for part in reversed(parts):
            for item in part.messages:
                self._add(original(revised.get(id_of(item), item), archive, missing))
            self.counts[part.key] = len(self.messages)
        self._top, self.missing = key, [*dict.fromkeys([*self.missing, *missing])]
        self.counts[key] = len(self.messages)

    def _follow_list(self, items: Sequence[Item], archive: Archive) -> None:
        same = 0
        while same < min(len(items), len(self._listed)) and is_same(items[same], self._listed[same]):
            same += 1
        while len(self._listed) > same:
            self._listed.pop()
            self.index.pop()
            self._corrections.pop(self.messages.pop().position, None)
        for item in items[same:]:
            self._add(original(item, archive, self.missing))
            self._listed.append(item)

    def _add(self, item: Item) -> None:
        at, text = len(self.messages), _text(item)
        role, name = speaker_of(item)
        if role == "user" and is_correction(text[:PASSAGE_LENGTH]):
            self._corrections[at] = {*weighted_terms(text[:PASSAGE_LENGTH])}
        self.messages.append(Hit(at, item, text))
        # The speaker's name comes last, so that the passages' places are those in `text`.
        self.index.add(f"{text}\n{name}" if name and role != "tool" else text)

    def ranked(self, query: str, limit: int, among: int) -> list[Hit]:
        messages, hits = self.messages, list[Hit]()
        corrections = [(at, terms) for at, terms in self._corrections.items() if at < among][-200:]
        for at, passages in self.index.ranked(query, limit, among).items():
            replies = [i for i in range(at + 1, min(at + 5, among)) if role_of(messages[i].item) == "user"]
            terms = {*weighted_terms(messages[at].text[passages[0].start : passages[0].stop])} if passages else set()
            # A correction follows at once, or repeats a third of its words. The best match gets the next reply anyway.
            later = {i for i in replies if i in self._corrections or (not hits and i == replies[0])}
            later |= {i for i, own in corrections if i > at and 3 * len(terms & own) >= max(1, len(own))}
            hits.append(messages[at]._replace(passages=passages, later=[messages[i] for i in sorted(later)[-3:]]))
        return hits

    def named(self, handle: str) -> list[Hit]:
        return [hit for hit in self.messages if hit.handle == handle or hit.handle.lower() == folded(handle)][-1:]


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
        with self._index_of(archive, origin_of(items)) as index:
            index.follow(summary.name.key if summary else None, listed, archive)
            named = index.named(query) if by_handle and " " not in query else []
            return Found(named or index.ranked(query, limit, len(index.messages)), [*missing, *index.missing])

    def search_among(
        self, name: str, archive: Archive, query: str, limit: int, until: str | None = None, items: Sequence[Item] = ()
    ) -> list[Hit]:
        """Search only the parts up to `until` and the originals of `items`, in the index of this `name`."""
        with self._index_of(archive, name) as index:
            if items or until not in index.counts:  # otherwise it has them, however far the thread has gone on since
                index.follow(until, items, archive)
            return index.ranked(query, limit, index.counts[until] + len(items))

    @contextlib.contextmanager
    def _index_of(self, archive: Archive, name: str) -> Iterator[_ThreadIndex]:
        index = self.cache.get(archive.thread_id, name) or _ThreadIndex()
        with index.lock:
            yield index
        self.cache.put(archive.thread_id, name, index)
