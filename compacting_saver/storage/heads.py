"""A thread's checkpoint together with the list that a run would load from it."""

from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel
from langgraph.checkpoint.base import CheckpointTuple

from ..core.messages import Item
from .records import Record, served
from .rest import ends_run
from .slots import Slot, can_guess, find_slot, read_list
from .store import Store


class Head(NamedTuple):
    saved: CheckpointTuple
    slot: Slot
    items: list[Item]
    record: Record | None
    is_guess: bool
    """The list is a delta channel's, rebuilt without its reducer."""

    @property
    def is_running(self) -> bool:
        """The graph has not finished with the newest request."""
        return not ends_run(self.saved.checkpoint, self.saved.metadata)

    def is_exact(self, store: Store) -> bool:
        return not self.is_guess or can_guess(store, self.saved, self.slot)


def load_head(
    store: Store, config: RunnableConfig, name: str, channel: BaseChannel[Any, Any, Any] | None
) -> Head | None:
    """None if there is no such checkpoint, or no message list in it."""
    stored = store.get(config)
    if stored is None:
        return None
    saved, record = served(stored)
    slot = find_slot(saved.checkpoint, name)
    if slot is None:
        return None
    is_guess = slot.is_delta and slot.items is None and channel is None
    return Head(saved, slot, read_list(store, saved, slot, channel), record, is_guess)
