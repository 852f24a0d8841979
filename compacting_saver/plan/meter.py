"""What a request weighs: each message's share, and the overhead beside them, as the replies' usage shows."""

from collections.abc import Callable, Sequence
from typing import Any

from .messages import Item, begins_with, blocks_of, field, fields_of, id_of, unwrapped
from .standins import name_of, reference_of
from .tokens import TokenCounter

type Usage = tuple[str | None, int]
"""A reply's id, and the input tokens that it reports."""

_BINARY = frozenset({"image", "image_url", "audio", "input_audio", "video", "file", "media"})
_CLIENT_CALLS = frozenset({"tool_use", "tool_call", "function_call", "custom_tool_call", "computer_call"})
_MOST_COUNTS = 20_000
_LIKELY_EDITED = 4
"""So many of the newest messages are checked at each step for an edit in place. Older ones are, at each run."""


class Counts:
    """What is known of a thread's sizes, from one run to the next."""

    def __init__(self, counter: TokenCounter) -> None:
        self.counter = counter
        self.sizes: dict[int, int] = {}
        self.overheads: dict[Usage, int] = {}

    def compacted(self, items: Sequence[Item], overhead: int) -> None:
        """The replies that a compaction kept report the usage of the long list. Carry the overhead over instead."""
        if usage := next(filter(None, map(usage_of, reversed(items))), None):
            self.overheads = dict([*self.overheads.items(), (usage, overhead)][-8:])

    def keep_only(self, items: Sequence[Item]) -> None:
        if len(self.sizes) > min(_MOST_COUNTS, 2 * len(items) + 64):
            self.sizes = {key: size for key in map(_key, items) if (size := self.sizes.get(key)) is not None}


class Meter:
    """Follows one list as it grows, counting only what is new."""

    def __init__(self, counts: Counts, before_counting: Callable[[], None]) -> None:
        self._counts, self._before_counting = counts, before_counting
        self._start_over()

    def _start_over(self) -> None:
        self.sizes: list[int] = []
        self.listed = 0
        self._items: list[Item] = []
        self._opaque: list[int] = []
        """The messages since the last reply whose cost only the provider knows, such as a PDF."""
        self._excess = 0
        """What the last reply's usage showed beyond the list."""
        self._newest: list[int] = []

    @property
    def overhead(self) -> int:
        """The tokens that requests carry beside the list, such as tool schemas."""
        return max(0, self._excess)

    def follow(self, items: Sequence[Item]) -> None:
        if not begins_with(items, self._items) or self._newest != self._keys_of_newest():
            self._start_over()
        for item in items[len(self._items) :]:
            size, fields = self.size_of(item), fields_of(item)
            if fields.get("usage_metadata") and (usage := usage_of(item)):
                self._read(usage)
            if type(fields.get("content")) is list and any(block.get("type") != "text" for block in blocks_of(item)):
                self._opaque.append(len(self._items))
            self._items.append(item)
            self.sizes.append(size)
            self.listed += size
        self._newest = self._keys_of_newest()

    def _keys_of_newest(self) -> list[int]:
        return [_key(item) for item in self._items[-_LIKELY_EDITED:]]

    def size_of(self, item: Item) -> int:
        key, counts = _key(item), self._counts
        if (size := counts.sizes.get(key)) is None:
            if not counts.counter.local:
                self._before_counting()
            size = counts.sizes[key] = counts.counter.message(item)
        return size

    def _read(self, usage: Usage) -> None:
        """What a request weighed beyond the one before, and beyond our count, came with the messages in between."""
        excess, opaque = usage[1] - self.listed, self._opaque
        if opaque and excess > self._excess and not self._was_shortened(opaque[0]):
            share = (excess - self._excess) // len(opaque)
            for i in opaque:
                self.sizes[i] += share
                self._counts.sizes[_key(self._items[i])] = self.sizes[i]
            self.listed += share * len(opaque)
            excess -= share * len(opaque)
        self._excess, self._opaque = self._counts.overheads.get(usage, excess), []

    def _was_shortened(self, start: int) -> bool:
        """A stand-in has come since the reply before `start`, so the two requests differed by more than we can see."""
        replied = next((i for i in reversed(range(start + 1)) if usage_of(self._items[i])), 0)
        return any(name_of(item) or reference_of(item) for item in self._items[replied:])


def usage_of(item: Item) -> Usage | None:
    """None also for a reply that ran tools on the provider's side, whose usage is the sum of several passes."""
    usage = field(item, "usage_metadata")
    if not (usage and usage.get("input_tokens")):
        return None
    kinds = {str(block.get("type")) for block in blocks_of(item)} - _CLIENT_CALLS
    metadata = field(item, "response_metadata") or {}
    reported: Any = metadata.get("usage") if isinstance(metadata.get("usage"), dict) else {}
    ran_tools = any((reported.get("server_tool_use") or {}).values()) or metadata.get("grounding_metadata")
    if ran_tools or any(kind.endswith(("_use", "_call", "_result")) for kind in kinds):
        return None
    return id_of(item), usage["input_tokens"]


def _key(item: Item) -> int:
    """Changes whenever the count may, and is far cheaper to find. Media is never read."""
    fields = fields_of(item)
    content = fields.get("content") if fields else str(item)
    if type(content) is not str:
        blocks = map(unwrapped, content) if isinstance(content, list) else [content]
        said = [None if isinstance(block, dict) and block.get("type") in _BINARY else block for block in blocks]
        content = f"{fields.get('id')}{said}"
    rest = [fields.get("tool_calls"), fields.get("invalid_tool_calls"), fields.get("additional_kwargs")]
    return hash((content, str(rest) if any(rest) else None))
