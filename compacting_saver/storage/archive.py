"""The originals, kept as checkpoints in private namespaces of their own thread.

Each part has a namespace to itself, because `prune` keeps the latest checkpoint of each. The parts of a summary form a
chain from the newest back to the first, and never change.
"""

import hashlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, cast

from cachetools import LRUCache
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple, empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ..core.messages import Item
from ..core.standins import checksum
from .store import Store, address, plain_serializer

FORMAT = 1
PREFIX = "__compacting_saver__."
PART_BYTES = 128_000
"""Well under the 400 KB at which the strictest stores refuse an item."""
_VALUE = "archive"
_LOG = "log"
_CANONICAL = JsonPlusSerializer(pickle_fallback=True)


class ArchiveError(RuntimeError):
    """A part of a thread's archive is missing or cannot be read."""


def is_private(saved: CheckpointTuple) -> bool:
    return str(saved.config["configurable"].get("checkpoint_ns")).startswith(PREFIX)


@dataclass
class Part:
    key: str
    messages: list[Item]
    previous: str | None = None
    holes: list[list[Any]] = field(default_factory=list)
    """`[position, id]` of each message of the span that stayed in the list."""
    revised: list[Item] = field(default_factory=list)
    """Newer versions of messages in earlier parts."""
    total: int = 0
    """How many messages the chain holds, up to and including this part."""
    first: str | None = None
    """The id of the chain's first message."""
    by_id: bool = True
    """Every message so far had an id of its own, so one that is seen again is the same message."""
    summary: str | None = None
    """A model's summary of the chain up to here, kept while the list only holds a draft."""


class Archive:
    """One operation's view of a thread's archive. New parts are staged, and can be read before they are saved."""

    def __init__(self, store: Store, thread_id: str) -> None:
        self.store, self.thread_id = store, thread_id
        self.staged: dict[str, Part] = {}
        self._recent: LRUCache[str, Part] = LRUCache(8)
        self.serde = plain_serializer(store.saver)

    def fingerprint(self, value: object) -> str:
        """The same for equal values, which a user's serializer need not be: it may encrypt, or add a timestamp."""
        return hashlib.sha256(_CANONICAL.dumps_typed(value)[1]).hexdigest()

    def batches(self, items: Sequence[Item]) -> Iterator[range]:
        """Runs of `items` that each fill a part at most, or hold one larger message."""
        start = size = 0
        for i, item in enumerate(items):
            length = len(self.serde.dumps_typed(item)[1])
            if size and size + length > PART_BYTES:
                yield range(start, i)
                start, size = i, 0
            size += length
        if items:
            yield range(start, len(items))

    @property
    def seal(self) -> str:
        return checksum(self.thread_id, length=4)

    def vouches_for(self, key: str, seal: str) -> bool:
        """A stand-in from another thread stands for nothing here, unless its archive was copied along."""
        return seal == self.seal or self.has(key)

    def has(self, key: str) -> bool:
        return key in self.staged or self._get(key) is not None

    def honours_namespaces(self) -> bool:
        return self._get("unused") is None

    def orders_by_id(self) -> bool:
        """Whether the latest checkpoint is the one with the highest id. On some savers it is the last one put."""
        config, versions = address(self.thread_id, PREFIX + "order"), {_VALUE: self.store.next_version()}
        ids = [f"00000000-0000-6000-8000-{n:012}" for n in (2, 1)]
        for checkpoint_id in ids:
            checkpoint = {**empty_checkpoint(), "v": 4, "id": checkpoint_id, "channel_versions": versions}
            self.store.put(config, cast(Checkpoint, checkpoint), {"step": -1}, {})
        latest = self.store.get(config)
        return latest is not None and latest.checkpoint["id"] == ids[0]

    def read(self, key: str) -> Part:
        if part := self.staged.get(key) or self._recent.get(key):
            return part
        where = f"archive part {PREFIX + key!r} of thread {self.thread_id!r}"
        try:
            saved = self._get(key)
            part = saved and self._decode(key, saved)
        except Exception as error:
            cause = error if isinstance(error, ArchiveError) else type(error).__name__
            raise ArchiveError(f"{where} cannot be read: {cause}") from error
        if not part:
            raise ArchiveError(f"{where} is missing; restore that checkpoint namespace from a backup")
        self._recent[key] = part
        return part

    def remember(self, part: Part) -> None:
        self._recent[part.key] = part

    def chain(self, key: str | None) -> Iterator[Part]:
        while key:
            part = self.read(key)
            yield part
            key = part.previous

    def save(self, parts: Sequence[Part]) -> None:
        for part in parts:
            value = {**vars(part), "format": FORMAT, "count": len(part.messages)}
            del value["summary"]
            kind, data = self.serde.dumps_typed([part.messages, part.revised])
            if len(data) > 2 * PART_BYTES:
                starts = range(0, len(data), PART_BYTES)
                for i, start in enumerate(starts):
                    self._put(f"{part.key}.{i}", {"bytes": data[start : start + PART_BYTES]})
                value |= {"messages": [], "revised": [], "pieces": [kind, len(starts)]}
            self._put(part.key, value)
            self.remember(part)

    def save_summary(self, key: str, summary: str) -> None:
        self.store.write(self._address(key), _VALUE, {"summary": summary}, str(uuid.uuid5(uuid.NAMESPACE_URL, key)))

    def log(self, entry: dict[str, Any]) -> None:
        """Entries are writes on one checkpoint: adding one costs the same at any age, and `prune` keeps them all."""
        self._put(_LOG, None)
        self.store.write(self._address(_LOG), _VALUE, {"format": FORMAT, **entry}, str(uuid.uuid4()))

    def read_log(self) -> list[dict[str, Any]]:
        saved = self._get(_LOG)
        return [entry for _, _, entry in (saved and saved.pending_writes) or ()]

    def _decode(self, key: str, saved: CheckpointTuple) -> Part:
        value = dict(saved.checkpoint["channel_values"][_VALUE])
        if value.pop("format") != FORMAT:
            raise ArchiveError("it was written by a newer compacting_saver")
        if pieces := value.pop("pieces", None):
            stored = [self._get(f"{key}.{i}") for i in range(pieces[1])]
            if None in stored:
                raise ArchiveError(f"its piece {stored.index(None)} is missing")
            data = b"".join(piece.checkpoint["channel_values"][_VALUE]["bytes"] for piece in stored if piece)
            value["messages"], value["revised"] = self.serde.loads_typed((pieces[0], data))
        if value.pop("count") != len(value["messages"]) or value["key"] != key:
            raise ArchiveError("it is damaged")
        return Part(**value, summary=next((note["summary"] for _, _, note in saved.pending_writes or ()), None))

    def _address(self, key: str) -> RunnableConfig:
        # The id sorts before any real one, so that the bare saver's `list(limit=1)` never returns a part.
        return address(self.thread_id, PREFIX + key, f"00000000-0000-6000-8000-{checksum(key, length=12)}")

    def _get(self, key: str) -> CheckpointTuple | None:
        return self.store.get(address(self.thread_id, PREFIX + key))

    def _put(self, key: str, value: dict[str, Any] | None) -> None:
        versions = {_VALUE: self.store.next_version()} if value else {}
        checkpoint = Checkpoint(
            v=4,
            id=self._address(key)["configurable"]["checkpoint_id"],
            ts=datetime.now(UTC).isoformat(),
            channel_values={_VALUE: value} if value else {},
            channel_versions=versions,
            versions_seen={},
            updated_channels=None,
        )
        metadata = cast(CheckpointMetadata, {"source": "archive", "step": -1, "parents": {}})
        self.store.put(address(self.thread_id, PREFIX + key), checkpoint, metadata, versions)
