"""Where LangGraph keeps a message list: in each kind of channel, in a checkpoint, and in what tasks read and write."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.channels import BaseChannel, DeltaChannel, LastValue
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.types import Overwrite, Send
from pydantic import BaseModel

from ..plan.messages import Item, ids_of, is_message, is_message_list
from .names import (
    BRANCH,
    DEEPAGENTS_EVENT,
    DELTA_COUNTERS,
    ERROR,
    ERROR_SOURCE_NODE,
    INTERRUPT,
    JOIN,
    PREVIOUS,
    ROOT,
    START,
    TASKS,
    find,
    is_a,
)
from .serializers import decoded
from .store import Store

type Channel = BaseChannel[Any, Any, Any]

SNAPSHOT_NOW = [10**9, 10**9]
"""Counters at which LangGraph stores a delta channel's value at its next step."""


def is_delta(channel: Channel | None) -> bool:
    return isinstance(channel, DeltaChannel)


def list_channel(channels: Mapping[str, Channel], name: str) -> str | None:
    """The channel that holds a graph's list. A state that is a bare list has one channel, and so has an entrypoint."""
    return next(filter(channels.__contains__, (name, ROOT, PREVIOUS)), None)


def live_list(channels: Mapping[str, Channel], name: str) -> list[Item]:
    key = list_channel(channels, name)
    value = channels[key].get() if key and channels[key].is_available() else None
    items: Any = _list_in(value, name) if key == PREVIOUS else value
    return items if is_message_list(items) else []


def merges_by_id(channel: Channel | None, item: Item) -> bool:
    """Whether a message that is written again takes its old place, as under `add_messages`, or is a new one."""
    if channel is not None:
        with contextlib.suppress(Exception):
            trial = channel.from_checkpoint([item])
            trial.update([[item]])
            return len(trial.get()) <= 1
    return True


def overwriting(channel: Channel, items: list[Item]) -> Any:
    """The write that replaces a channel's list, whatever its reducer, and stays out of the `messages` stream."""
    return items if isinstance(channel, LastValue) else Overwrite(items)


def replaces_list(channel: Channel, write: Any) -> bool:
    """Whether a write takes the place of all that the channel holds."""
    first = write[0] if isinstance(write, list) and write else None
    removes_all = isinstance(first, RemoveMessage) and first.id == REMOVE_ALL_MESSAGES
    return removes_all or isinstance(write, Overwrite) or isinstance(channel, LastValue)


def map_lists(value: Any, name: str | None, change: Callable[[list[Any]], list[Any]], depth: int = 3) -> Any:
    """`value` with `change` applied to its list of messages: itself, or one in a state, a `Send` or an `Overwrite`.

    `name` is the list's key. With None, lists under any key are changed.
    """
    if isinstance(value, list):
        if value and isinstance(value[0], Send):
            return [map_lists(send, name, change, depth) for send in value]
        return change(value) if is_message_list(value) else value
    inner = _fields_to_search(value, name) if depth else {}
    changes = {k: new for k, old in inner.items() if (new := map_lists(old, name, change, depth - 1)) is not old}
    return with_fields(value, changes) if changes else value


def _fields_to_search(value: Any, name: str | None) -> Mapping[str, Any]:
    if isinstance(value, Send):
        return {"arg": value.arg}
    if isinstance(value, Overwrite):
        return {"value": value.value}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, BaseModel) and not isinstance(value, BaseMessage):
        value = vars(value)
    if not isinstance(value, dict):
        return {}
    # `create_react_agent` sends a tool the state inside another dict.
    return {k: v for k, v in value.items() if name is None or k in (name, "__overwrite__", "state")}


def with_fields(state: Any, changes: Mapping[str, Any]) -> Any:
    if isinstance(state, Mapping):
        return {**state, **changes}
    state = copy.copy(state)
    for key, value in changes.items():
        object.__setattr__(state, key, value)  # it may be frozen
    return state


def is_stale_event(event: Any, items: list[Item]) -> bool:
    """Whether deepagents has a summary of its own that was made of another list than `items`."""
    return bool(event) and ids_of(items[event["cutoff_index"] :][:1]) != [event.get("cutoff_message_id", "")]


def without_stale_event(state: Any, name: str) -> Any:
    is_stale = isinstance(state, dict) and is_stale_event(state.get(DEEPAGENTS_EVENT), state.get(name, []))
    return {**state, DEEPAGENTS_EVENT: None} if is_stale else state


def written_to(name: str, update: Any) -> list[Item]:
    """The messages, and removals, that an input or a write has for the list."""
    pairs = update if isinstance(update, list | tuple) else ()
    if all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs) and any(pair[0] == name for pair in pairs):
        update = dict(pairs)
    if not (isinstance(update, list | Overwrite) or is_message(update)):
        update = _list_in(update, name)
    update = update.value if isinstance(update, Overwrite) else update
    return update if isinstance(update, list) else [update] if isinstance(update, BaseMessage | dict) else []


def _list_in(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return value
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


class Slot(NamedTuple):
    """Where a checkpoint keeps the list."""

    channel: str
    items: list[Item] | None
    """None where the checkpoint only points at the list."""
    is_delta: bool = False


def find_slot(checkpoint: Checkpoint, name: str) -> Slot | None:
    values = checkpoint["channel_values"]
    for channel in (name,) if name in checkpoint["channel_versions"] else (PREVIOUS, ROOT):
        value: Any = values.get(channel)
        if is_a(value, "_DeltaSnapshot"):
            return Slot(channel, value.value, True) if value.value == [] or is_message_list(value.value) else None
        if is_a(value, "_TranscriptRef") or is_a(value, "_TranscriptWrite"):
            return Slot(channel, None)
        if channel == name and channel not in values:
            return Slot(channel, None, True) if find("_DeltaSnapshot") else None
        items = _list_in(value, name) if channel == PREVIOUS else value
        if items == [] or is_message_list(items):
            return Slot(channel, items)
    return None


def pending_lists(saved: CheckpointTuple, name: str) -> list[list[Item]]:
    """The messages in each write to the list, and in each `Send`, that waits at a checkpoint."""
    writes, sends = saved.pending_writes or (), saved.checkpoint["channel_values"].get(TASKS) or ()
    if not (slot := find_slot(saved.checkpoint, name) if writes or sends else None):
        return []
    carried = [*(write[2] for write in writes if write[1] == slot.channel), *(getattr(s, "arg", None) for s in sends)]
    return [written_to(name, each) for each in carried]


def as_snapshot(items: list[Item]) -> Any:
    return find("_DeltaSnapshot")(items)


def delta_counters(metadata: CheckpointMetadata) -> dict[str, Any]:
    return cast(dict[str, Any], metadata.get(DELTA_COUNTERS) or {})


def message_channels(values: Mapping[str, Any]) -> list[str]:
    """The names that a user could have meant."""
    previous = values.get(PREVIOUS)
    values = {**values, **(previous if isinstance(previous, Mapping) else {})}
    return sorted(str(k) for k, value in values.items() if is_message_list(value) and not str(k).startswith("__"))


def read_list(store: Store, saved: CheckpointTuple, slot: Slot, channel: Channel | None) -> list[Item]:
    """`channel` is the graph's own. Without it, a delta channel's writes are merged by id, which is only a guess."""
    if slot.items is not None:
        return slot.items
    if not slot.is_delta:
        return store.transcript(saved.config, saved.checkpoint["channel_values"][slot.channel])
    history = store.delta_history(saved.config, slot.channel)
    seed = history.get("seed", [])
    seed = store.transcript(saved.config, seed) if is_a(seed, "_TranscriptRef") else seed
    replayed: Any = (channel or DeltaChannel(_merged_by_id)).from_checkpoint(seed)
    if channel is None:
        try:
            replayed.replay_writes(history["writes"])
        except Exception:
            return []  # the guess was wrong, and the error quotes a write that the real reducer may have redacted
    elif is_delta(channel):
        replayed.replay_writes(history["writes"])
    else:
        for _, _, write in history["writes"]:
            replayed.update([write])
    items = replayed.get()
    return items if is_message_list(items) else []


def _merged_by_id(items: Any, writes: Sequence[Any]) -> Any:
    for write in writes:
        items = add_messages(items, write or [])
    return items


def is_finished(checkpoint: Checkpoint) -> bool:
    """No task is due. `updated_channels` cannot tell: it is wrong on joins and deferred nodes."""
    for channel, value in checkpoint["channel_values"].items():
        if channel == START or channel.startswith(BRANCH) or (channel == TASKS and value):
            return False
        if channel.startswith(JOIN) and _is_full(channel, value):
            return False
    return True


def _is_full(channel: str, value: Any) -> bool:
    value = decoded(value)  # the checkpoint may have been read verbatim
    arrived = value[0] if isinstance(value, tuple | list) else value  # a deferred node's join has a flag too
    awaited = channel.removeprefix(JOIN).rpartition(":")[0]
    return len("+".join(arrived)) == len(awaited)


def ends_run(checkpoint: Checkpoint, metadata: CheckpointMetadata) -> bool:
    source = metadata.get("source")
    return source == "update" or (source != "input" and is_finished(checkpoint))


def stops_run(writes: Mapping[str, Any]) -> bool:
    """The writes say that a task hit `interrupt()`, or failed with no handler to go on to."""
    return INTERRUPT in writes or (isinstance(writes.get(ERROR), Exception | str) and ERROR_SOURCE_NODE not in writes)


def is_at_rest(saved: CheckpointTuple) -> bool:
    writes = {channel: value for _, channel, value in saved.pending_writes or ()}
    return ends_run(saved.checkpoint, saved.metadata) or stops_run(writes)


def is_per_call(namespace: str) -> bool:
    """A subgraph's namespace holds its task's id, unless it was compiled with `checkpointer=True`."""
    return ":" in namespace
