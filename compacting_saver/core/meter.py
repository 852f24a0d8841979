"""The size of one thread's list, kept up to date without counting a message twice."""

import operator
import threading
from collections.abc import Sequence

from .limits import Size
from .messages import Item, content_of, field, fields_of, id_of, role_of
from .tokens import TokenCounter

_BINARY = frozenset({"image", "image_url", "audio", "input_audio", "video", "file", "media"})
_content = operator.attrgetter("content")


def _key(item: Item) -> int:
    """Changes whenever the count may, and is far cheaper to find. Media is never read."""
    fields = fields_of(item)
    content, calls = fields.get("content") if fields else str(item), fields.get("tool_calls")
    if type(content) is list:
        content = [(type(block) is dict and block.get("type") in _BINARY) or block for block in content]
    return hash(f"{content}{[call.get('args', call) for call in calls]}" if calls else str(content))


def _length(items: Sequence[Item]) -> int:
    try:
        return sum(map(len, map(_content, items)))
    except AttributeError:
        return sum(len(content_of(item)) for item in items)


class Meter:
    def __init__(self, counter: TokenCounter) -> None:
        self.size: Size | None = None
        """Of the list last followed, overhead included. None while it is unknown."""
        self.overhead = 0
        """The tokens that requests carry beside the list, such as tool schemas, as the last reply's usage shows."""
        self.ids: set[str] = set()
        """The ids in a list that is followed through its writes."""
        self._counter = counter
        self._counts: dict[int, int] = {}
        self._objects: list[int] = []
        self._length = self._listed = 0
        self._has_tokens = False
        self._stale_reply: object = None
        self._lock = threading.Lock()

    def sizes(self, items: Sequence[Item]) -> list[int]:
        counts, count = self._counts, self._counter.message
        return [counts[key] if (key := _key(item)) in counts else counts.setdefault(key, count(item)) for item in items]

    def measure(self, items: Sequence[Item], tokens: bool = True) -> Size:
        if not tokens:
            return Size(len(items))
        sizes = self.sizes(items)
        if (last := _last_reply(items)) is not None:
            self._read_usage(items[last], sum(sizes[:last]))
        return Size(len(items), sum(sizes) + self.overhead)

    def follow(self, items: Sequence[Item], tokens: bool) -> Sequence[Item]:
        """Measure the list at its next checkpoint, and return the messages that are new since the last.

        Most steps only append, which shows in the objects' addresses, and in the total length for an edit in place.
        """
        objects, known = [*map(id, items)], len(self._objects)
        length = _length(items) if tokens else 0
        fresh = items[known:]
        appended = self.size is not None and objects[:known] == self._objects and tokens == self._has_tokens
        if not appended or (tokens and length != self._length + _length(fresh)):
            fresh, self._listed = items, 0
            self._forget_all_but(items)
        self.size = None  # should the counter raise
        self._objects, self._length, self._has_tokens = objects, length, tokens
        self.size = Size(len(items), self._append(fresh) if tokens else 0)
        return fresh

    def reloaded(self, items: Sequence[Item]) -> None:
        """The list last followed has been loaded again, as new objects."""
        self._objects = [*map(id, items)]
        if self.size and self.size.messages != len(items):
            self.size = None

    def start_from(self, items: Sequence[Item], tokens: bool) -> None:
        """Measure a list that checkpoints do not hold, so that `add` can follow it."""
        self._forget_all_but(items)
        with self._lock:
            self._objects, self._listed, self._length, self._has_tokens = [*map(id, items)], 0, _length(items), tokens
            self.size, self.ids = (
                Size(len(items), self._append(items) if tokens else 0),
                {*filter(None, map(id_of, items))},
            )

    def add(self, written: Sequence[Item], tokens: bool) -> bool:
        """Count newly written messages. False if the size is now in doubt, since one may replace another."""
        with self._lock:
            if self.size is None:
                return False
            fresh = [item for item in written if id_of(item) not in self.ids]
            self.ids.update(filter(None, map(id_of, fresh)))
            self.size = Size(self.size.messages + len(fresh), self._append(fresh) if tokens else 0)
            return len(fresh) == len(written)

    def compacted(self, items: Sequence[Item], overhead: int) -> None:
        """The replies that a compaction kept report the usage of the long list. Carry the overhead over instead."""
        last = _last_reply(items)
        self.overhead, self._stale_reply = overhead, None if last is None else _usage(items[last])

    def _append(self, fresh: Sequence[Item]) -> int:
        sizes = self.sizes(fresh)
        if (last := _last_reply(fresh)) is not None:
            self._read_usage(fresh[last], self._listed + sum(sizes[:last]))
        self._listed += sum(sizes)
        return self._listed + self.overhead

    def _forget_all_but(self, items: Sequence[Item]) -> None:
        if len(counts := self._counts) > 2 * len(items) + 64:
            self._counts = {key: counts[key] for key in map(_key, items) if key in counts}

    def _read_usage(self, reply: Item, tokens_before: int) -> None:
        usage = _usage(reply)
        if usage and usage != self._stale_reply:
            self.overhead = max(0, usage[1] - tokens_before)


def _usage(item: Item) -> tuple[str | None, int] | None:
    usage = field(item, "usage_metadata")
    return (id_of(item), usage["input_tokens"]) if usage and usage.get("input_tokens") else None


def _last_reply(items: Sequence[Item]) -> int | None:
    for i in reversed(range(len(items))):
        if role_of(items[i]) == "assistant":
            return i
    return None
