"""What a joined run's checkpoints store: the view that its nodes had. Saves may lag several steps behind the loop."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import ChannelVersions, Checkpoint

from ..adapter.channels import Channel, as_snapshot, find_slot, is_delta, map_lists
from ..adapter.names import PREVIOUS, TASKS
from ..adapter.store import Write
from ..archive.records import as_write, check_of, check_record
from ..plan.fold import NO_FOLD, Fold
from ..plan.messages import Item
from .engine import Scope


class InUse(NamedTuple):
    """A fold, for the checkpoints that come after the one at which the nodes first got it."""

    since: str
    fold: Fold
    compactions: int


class Saves:
    def __init__(self, scope: Scope, channel: str | None, loaded_id: str) -> None:
        self._scope, self._name, self.loaded_id = scope, scope.settings.channel, loaded_id
        self.channel = channel
        """The one that holds the list."""
        self._in_use: deque[InUse] = deque(maxlen=32)
        """Empty until the run has had a fold: only then can a checkpoint differ from the graph's own."""
        self.last_id = loaded_id
        self.last_fold = NO_FOLD
        """What the list was last stored with."""
        self.last_sends: Any = None
        self.checksum: Write | None = None
        """For the run to write when it has ended."""

    @property
    def in_use(self) -> InUse:
        return self._in_use[-1] if self._in_use else InUse("", NO_FOLD, 0)

    def use(self, in_use: InUse) -> None:
        self._in_use.append(in_use)

    def checkpoint(self, checkpoint: Checkpoint, new_versions: ChannelVersions) -> Checkpoint:
        self.last_id, self.last_sends = checkpoint["id"], checkpoint["channel_values"].get(TASKS)
        slot = find_slot(checkpoint, self._name) if self._in_use and not self._scope.settings.full_state else None
        if not slot or slot.items is None or slot.channel == PREVIOUS:
            return checkpoint
        in_use = [each.fold for each in list(self._in_use) if each.since < checkpoint["id"]]
        fold = (in_use[-1] if in_use else NO_FOLD) if slot.channel in new_versions else self.last_fold
        short = slot.items if self._scope.thread.is_deleted else fold.applied(slot.items)
        self.last_fold = NO_FOLD if short is slot.items else fold
        if short is slot.items:
            return checkpoint
        values = {slot.channel: as_snapshot(short) if slot.is_delta else short}
        if self.last_sends:
            values[TASKS] = map_lists(self.last_sends, self._name, fold.applied)
        return {**checkpoint, "channel_values": {**checkpoint["channel_values"], **values}}

    def vouch_for(self, channels: Mapping[str, Channel], items: list[Item]) -> None:
        """Say what the last checkpoint's list is, if it takes the graph's reducer to rebuild it."""
        if self.channel and self.last_id and is_delta(channels[self.channel]):
            self.checksum = as_write(self._scope.at(self.last_id), check_record(self.channel, check_of(items)))

    def writes(self, writes: Sequence[tuple[str, Any]]) -> Sequence[tuple[str, Any]]:
        """A `Send` may carry the whole list."""
        if not self._in_use or self._scope.settings.full_state:
            return writes
        fold = self.in_use.fold
        return [
            (name, map_lists(value, self._name, fold.applied) if name == TASKS else value) for name, value in writes
        ]
