"""Where a checkpoint keeps its message list, for each kind of channel."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from langgraph.channels import BaseChannel
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple

from ..core.messages import Item, full_text_of, id_of, is_message_list
from ..core.standins import name_of, reference_of
from .internals import DELTA_COUNTERS, PREVIOUS, ROOT, DeltaSnapshot, TranscriptRef, TranscriptWrite, replay
from .store import Store

_MOST_ANCESTORS = 1000


class Slot(NamedTuple):
    channel: str
    items: list[Item] | None
    """None where the checkpoint only points at the list."""
    is_delta: bool = False


def list_in(value: Any, name: str) -> Any:
    """`value` if it is a list, else what it holds under `name`."""
    if isinstance(value, list):
        return value
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def with_list(value: Any, name: str, items: list[Item]) -> Any:
    if isinstance(value, list):
        return items
    if isinstance(value, Mapping):
        return {**value, name: items}
    value = copy.copy(value)
    object.__setattr__(value, name, items)  # it may be frozen
    return value


def find_slot(checkpoint: Checkpoint, name: str) -> Slot | None:
    values = checkpoint["channel_values"]
    for channel in (name,) if name in checkpoint["channel_versions"] else (PREVIOUS, ROOT):
        value = values.get(channel)
        if isinstance(value, DeltaSnapshot):
            return Slot(channel, value.value, True) if value.value == [] or is_message_list(value.value) else None
        if isinstance(value, TranscriptRef | TranscriptWrite):
            return Slot(channel, None)
        if channel == name and channel not in values:
            return Slot(channel, None, True)
        items = list_in(value, name) if channel == PREVIOUS else value
        if items == [] or is_message_list(items):
            return Slot(channel, items)
    return None


def delta_counters(metadata: CheckpointMetadata) -> dict[str, Any]:
    return cast(dict[str, Any], metadata.get(DELTA_COUNTERS) or {})


def message_channels(checkpoint: Checkpoint, metadata: CheckpointMetadata) -> list[str]:
    """The names that a user could have meant."""
    values = dict(checkpoint["channel_values"])
    previous = values.get(PREVIOUS)
    values.update(previous if isinstance(previous, Mapping) else {})
    found = {name for name, value in values.items() if is_message_list(value) or isinstance(value, TranscriptWrite)}
    return sorted(name for name in {*found, *delta_counters(metadata)} if not str(name).startswith("__"))


def read_list(
    store: Store, saved: CheckpointTuple, slot: Slot, channel: BaseChannel[Any, Any, Any] | None
) -> list[Item]:
    """`channel` is the graph's own. Without it, the list of a delta channel is a guess: see `can_guess`."""
    if slot.items is not None:
        return slot.items
    if not slot.is_delta:
        return store.transcript(saved.config, saved.checkpoint["channel_values"][slot.channel])
    history = store.delta_history(saved.config, slot.channel)
    if isinstance(seed := history.get("seed"), TranscriptRef):
        history = {**history, "seed": store.transcript(saved.config, seed)}
    items = replay(channel, history)
    return items if is_message_list(items) else []


def can_guess(store: Store, saved: CheckpointTuple, slot: Slot) -> bool:
    """Whether merging a delta channel's writes by id gives what its reducer gave at the last snapshot."""
    ancestor: CheckpointTuple | None = saved
    for _ in range(_MOST_ANCESTORS):
        ancestor = store.get(ancestor.parent_config) if ancestor and ancestor.parent_config else None
        if ancestor is None:
            break
        if real := (find_slot(ancestor.checkpoint, slot.channel) or slot).items:
            guess = {id_of(item): full_text_of(item) for item in read_list(store, ancestor, slot, None)}
            # Under `durability="exit"` a snapshot also holds its own run's messages, which no write shows.
            both = [item for item in real if id_of(item) in guess and not reference_of(item)]
            complete = guess.keys() <= {*map(id_of, real)} or any(map(name_of, real))
            return bool(both) and complete and all(guess[id_of(item)] == full_text_of(item) for item in both)
    return False
