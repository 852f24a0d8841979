"""Which ids a summary stands for, known without reading its messages: an edit of an old message is met by its id."""

import struct
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from ..plan.messages import Item, ids_of
from ..plan.standins import Name, checksum

_MOST_LINEAGES = 4


def _hashes(items: Iterable[Item]) -> list[int]:
    return [xxhash.xxh3_64_intdigest(identity.encode(errors="replace")) for identity in ids_of(items) if identity]


class Link(NamedTuple):
    """What the log says of one part."""

    key: str
    previous: str | None
    ids: bytes
    """Eight bytes of hash for each."""

    @classmethod
    def of(cls, key: str, previous: str | None, messages: Sequence[Item]) -> Link:
        hashes = _hashes(messages)
        return cls(key, previous, struct.pack(f"<{len(hashes)}Q", *hashes))


class Lineage:
    """One chain of parts. It answers for each summary along the chain."""

    def __init__(self) -> None:
        self.keys: dict[str, int] = {}
        self._last: str | None = None
        self._depths: dict[int, int] = {}

    def has(self, key: str) -> bool:
        return key in self.keys

    def ends_with(self, key: str | None) -> bool:
        return key == self._last

    def add(self, link: Link) -> None:
        depth = Name(link.key).depth
        for (hashed,) in struct.iter_unpack("<Q", link.ids):
            self._depths.setdefault(hashed, depth)
        self.keys[link.key], self._last = depth, link.key

    def holds_any(self, name: Name, items: Iterable[Item]) -> bool:
        return any(self._depths[hashed] <= name.depth for hashed in self._depths.keys() & _hashes(items))


class ArchiveNotes:
    """What a process remembers of one thread's archive. Parts never change, so none of it goes out of date."""

    def __init__(self, thread_id: str) -> None:
        self.seal = checksum(thread_id, length=4)
        self.copied: set[str] = set()
        """The keys of parts that came with a copy of another thread."""
        self.unlogged: list[Link] = []
        """Parts that the log lacks, such as format 1's. They go in with its next entry."""
        self.last_saved: dict[str, Any] = {}
        """The part that was saved last, under its key and without any text."""
        self._lineages: dict[str, Lineage] = {}
        self._lock = threading.Lock()

    def lineage(self, origin: str) -> Lineage:
        return self._lineages.get(origin) or Lineage()

    def extend(self, origin: str, lineage: Lineage, links: Sequence[Link]) -> Lineage:
        with self._lock:
            new = [link for link in links if not lineage.has(link.key)]
            if new and lineage.keys and not lineage.ends_with(new[0].previous):  # another branch got here first
                lineage = Lineage()
            for link in new:
                lineage.add(link)
            self._lineages.pop(origin, None)
            self._lineages = dict([*self._lineages.items(), (origin, lineage)][-_MOST_LINEAGES:])
        return lineage
