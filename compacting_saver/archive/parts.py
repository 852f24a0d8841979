"""The originals, kept as checkpoints in private namespaces of their own thread.

Each part has a namespace to itself, because `prune` keeps the latest checkpoint of each. The parts of a summary form a
chain from the newest back to the first, and never change.
"""

import contextlib
import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cachetools import LRUCache
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ..adapter.checkpoints import namespace_of, put_values, values_of
from ..adapter.codec import packed
from ..adapter.serializers import plain_serializer
from ..adapter.store import Store, address
from ..plan.messages import Item
from ..plan.standins import Name, checksum, name_of
from .lineage import ArchiveNotes, Lineage, Link

FORMAT = 3
READABLE_FORMATS = (1, 2, 3)
PREFIX = "__compacting_saver__."
LOG = "log"
PART_BYTES = 128_000
"""Well under the 400 KB at which the strictest stores refuse an item."""
_VALUE = "archive"
_CANONICAL = JsonPlusSerializer(pickle_fallback=True)


class ArchiveError(RuntimeError):
    """A part of a thread's archive is missing or cannot be read."""


def key_of(saved: CheckpointTuple) -> str | None:
    """What follows our prefix in a checkpoint's namespace. None for a graph's own checkpoint."""
    namespace = namespace_of(saved)
    return namespace.removeprefix(PREFIX) if namespace.startswith(PREFIX) else None


def is_private(saved: CheckpointTuple) -> bool:
    return key_of(saved) is not None


def value_of(saved: CheckpointTuple | None) -> dict[str, Any] | None:
    """None also where the part has been dropped."""
    return values_of(saved).get(_VALUE) if saved else None


def serialized(value: object) -> bytes:
    """The same for equal values, which a user's serializer need not be: it may encrypt, or add a timestamp."""
    return _CANONICAL.dumps_typed(value)[1]


def fingerprint(value: object) -> str:
    return hashlib.sha256(serialized(value)).hexdigest()


@dataclass
class Part:
    key: str
    messages: list[Item]
    previous: str | None = None
    holes: list[list[Any]] = field(default_factory=list)
    """`[position, id]` of each message that stayed in the list, and then "system" if it moved to the front."""
    revised: list[Item] = field(default_factory=list)
    """Newer versions of messages in earlier parts. Only format 1 has any."""
    total: int = 0
    """How many messages the chain holds, up to and including this part."""
    by_id: bool = True
    """The graph merges messages by id, so one that is seen again is the same message."""
    before: str | None = None
    """The summary of the chain before this part, to go on from after a draft or an edit."""
    during: str | None = None
    """The request that a model was working on when the part was made."""
    shown: list[int] | None = None
    """The marks of the messages that stayed in the list, but that a writer of this part's summary had been shown.

    None in formats 1 and 2, where only `during` tells of one.
    """
    summary: str | None = None
    """Format 1's counterpart of `before`: the summary of the chain up to and including this part."""

    @property
    def is_in_chain(self) -> bool:
        """The others hold the originals of placeholders."""
        return "-" in self.key

    @property
    def link(self) -> Link:
        return Link.of(self.key, self.previous, self.messages if self.by_id else [])


class Archive:
    """One operation's view of a thread's archive. New parts are staged, and can be read before they are saved."""

    def __init__(self, store: Store, thread_id: str, notes: ArchiveNotes, staged: Iterable[Part] = ()) -> None:
        self.store, self.thread_id, self._notes = store, thread_id, notes
        self.staged = {part.key: part for part in staged}
        self._recent: LRUCache[str, Part] | None = None

    @property
    def seal(self) -> str:
        return self._notes.seal

    def has(self, key: str, seal: str) -> bool:
        """Whether a stand-in names a part of this thread's. One from another does only if its part was copied along."""
        if seal == self.seal or key in self._notes.copied:
            return True
        if found := value_of(self.get(key)) is not None:
            self._notes.copied.add(key)
        return found

    def name_of(self, item: Item) -> Name | None:
        """The name of one of this thread's summaries or notes."""
        name = name_of(item)
        return name if name and self.has(name.key, name.seal) else None

    def newest(self, key: str) -> Part:
        """The part that a summary names, perhaps without its messages.

        The one that was saved last is remembered, since a read would queue behind the saves of a run that waits.
        """
        return self.staged.get(key) or self._notes.last_saved.get(key) or self.read(key)

    def read(self, key: str) -> Part:
        recent = self._recent = LRUCache(8) if self._recent is None else self._recent
        if part := self.staged.get(key) or recent.get(key):
            return part
        where = f"archive part {PREFIX + key!r} of thread {self.thread_id!r}"
        try:
            saved = self.get(key)
            part = self._decode(key, saved) if saved and value_of(saved) else None
        except Exception as error:
            cause = error if isinstance(error, ArchiveError) else type(error).__name__
            raise ArchiveError(f"{where} cannot be read: {cause}") from error
        if not part:
            raise ArchiveError(f"{where} is missing; restore it from a backup, or pass skip_missing=True for the rest")
        recent[key] = part
        return part

    def chain(self, key: str | None, missing: list[str] | None = None) -> Iterator[Part]:
        """Given a `missing` list, parts that cannot be read are noted there and passed over."""
        links: dict[str, Link] = {}
        while key:
            try:
                part = self.read(key)
            except ArchiveError:
                if missing is None:
                    raise
                missing.append(key)
                links = links or self._logged_links()
                key = links[key].previous if key in links else None
            else:
                yield part
                key = part.previous

    def lineage(self, name: Name) -> Lineage:
        """Which parts and ids a summary stands for. It costs a read of the log once, and then one for each new part."""
        lineage = self._notes.lineage(name.origin)
        if lineage.has(name.key):
            return lineage
        logged = {} if lineage.keys else self._logged_links()
        links: list[Link] = []
        key: str | None = name.key
        while key and not lineage.ends_with(key):
            if links and not logged and Name(key).depth <= len(lineage.keys):  # a fork
                logged = self._logged_links()
            links.append(logged.get(key) or self._link_of(key))
            key = links[-1].previous
        if unlogged := [link for link in links if not (lineage.keys or link.key in logged or link.key in self.staged)]:
            self._notes.unlogged = unlogged
        return self._notes.extend(name.origin, lineage if key else Lineage(), links[::-1])

    def descends(self, name: Name, ancestor: Name) -> bool:
        """Whether a summary stands for all that another does, as a later one of the same list would."""
        return self.lineage(name).has(ancestor.key) and ancestor.depth <= name.depth

    def _link_of(self, key: str) -> Link:
        with contextlib.suppress(ArchiveError):
            return self.read(key).link
        return Link(key, None, b"")

    def batches(self, items: Sequence[Item]) -> Iterator[range]:
        """Runs of `items` that each fill a part at most, or hold one larger message."""
        start = size = 0
        for i, item in enumerate(items):
            length = len(packed(item) or serialized(item))
            if size and size + length > PART_BYTES:
                yield range(start, i)
                start, size = i, 0
            size += length
        if items:
            yield range(start, len(items))

    def save(self, parts: Sequence[Part]) -> None:
        serde = plain_serializer(self.store.saver)
        for part in parts:
            value = {**vars(part), "format": FORMAT, "count": len(part.messages)}
            del value["summary"], value["revised"]
            if len(part.messages) == 1 and len((whole := serde.dumps_typed([part.messages, []]))[1]) > 2 * PART_BYTES:
                starts = range(0, len(whole[1]), PART_BYTES)
                for i, start in enumerate(starts):
                    self.replace(f"{part.key}.{i}", {"bytes": whole[1][start : start + PART_BYTES]})
                value |= {"messages": [], "pieces": [whole[0], len(starts)]}
            self.replace(part.key, value)
            if part.is_in_chain:
                self._notes.last_saved = {part.key: replace(part, messages=[], before=None)}
            if part.is_in_chain and (lineage := self._notes.lineage(Name(part.key).origin)).ends_with(part.previous):
                self._notes.extend(Name(part.key).origin, lineage, [part.link])

    def replace(self, key: str, value: dict[str, Any] | None) -> None:
        """Put a later checkpoint in the key's namespace, so that `prune` removes any earlier one with its bytes."""
        earlier = self.get(key)
        self._put(key, value, int(earlier.checkpoint["id"][9:13], 16) + 1 if earlier else 0)

    def log(self, entry: dict[str, Any], parts: Sequence[Part]) -> None:
        """Entries are writes on one checkpoint: adding one costs the same at any age, and `prune` keeps them all."""
        links, self._notes.unlogged = [*self._notes.unlogged, *(part.link for part in parts if part.is_in_chain)], []
        entry = {"format": FORMAT, **entry, "parts": [*map(list, links)]}
        self.store.write(self._put(LOG, None, 0), [(_VALUE, entry)], str(uuid.uuid4()))

    def read_log(self) -> list[dict[str, Any]]:
        saved = self.get(LOG)
        return [entry for _, _, entry in (saved and saved.pending_writes) or ()]

    def _logged_links(self) -> dict[str, Link]:
        return {link[0]: Link(*link) for entry in self.read_log() for link in entry.get("parts", ())}

    def honours_namespaces(self) -> bool:
        return self.get("unused") is None

    def orders_by_id(self) -> bool:
        """Whether the latest checkpoint is the one with the highest id. On some savers it is the last one put."""
        highest = self._put("order", None, 1)
        self._put("order", None, 0)
        latest = self.get("order")
        return latest is not None and latest.checkpoint["id"] == highest["configurable"]["checkpoint_id"]

    def _decode(self, key: str, saved: CheckpointTuple) -> Part:
        value = dict(values_of(saved)[_VALUE])
        if value.pop("format") not in READABLE_FORMATS:
            raise ArchiveError("it was written by a newer compacting_saver")
        if pieces := value.pop("pieces", None):
            stored = [value_of(self.get(f"{key}.{i}")) for i in range(pieces[1])]
            if None in stored:
                raise ArchiveError(f"its piece {stored.index(None)} is missing")
            data = b"".join(piece["bytes"] for piece in stored if piece)
            serde = plain_serializer(self.store.saver)
            value["messages"], value["revised"] = serde.loads_typed((pieces[0], data))
        if value.pop("count") != len(value["messages"]) or value["key"] != key:
            raise ArchiveError("it is damaged")
        value.pop("first", None)
        return Part(**value, summary=next((note["summary"] for _, _, note in saved.pending_writes or ()), None))

    def get(self, key: str) -> CheckpointTuple | None:
        return self.store.get(address(self.thread_id, PREFIX + key))

    def _put(self, key: str, value: dict[str, Any] | None, generation: int) -> RunnableConfig:
        # The id sorts before any real one, so that the bare saver's `list(limit=1)` never returns a part.
        checkpoint_id = f"00000000-{generation:04x}-6000-8000-{checksum(key, length=12)}"
        put_values(self.store, address(self.thread_id, PREFIX + key), checkpoint_id, {_VALUE: value} if value else {})
        return address(self.thread_id, PREFIX + key, checkpoint_id)
