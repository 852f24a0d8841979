"""Makes and changes checkpoints, which takes knowing how LangGraph uses their versions, counters and ids."""

import uuid
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata, CheckpointTuple

from ..plan.messages import Item
from .channels import SNAPSHOT_NOW, Slot, as_snapshot, delta_counters, is_finished, is_per_call, map_lists
from .names import DEEPAGENTS_EVENT, DELTA_COUNTERS, PREVIOUS, ROOT, TASKS, is_a
from .store import Store, address


def namespace_of(saved: CheckpointTuple) -> str:
    return str(saved.config["configurable"].get("checkpoint_ns") or "")


def version_of(saved: CheckpointTuple, channel: str) -> Any:
    return saved.checkpoint["channel_versions"].get(channel)


def values_of(saved: CheckpointTuple) -> dict[str, Any]:
    return saved.checkpoint["channel_values"]


def sends_of(checkpoint: Checkpoint) -> Any:
    """The `Send`s that will be the next step's tasks."""
    return checkpoint["channel_values"].get(TASKS)


def latest_of_each(checkpoints: Iterable[CheckpointTuple]) -> dict[str, CheckpointTuple]:
    """The latest checkpoint of each namespace."""
    return {namespace_of(saved): saved for saved in sorted(checkpoints, key=lambda saved: saved.checkpoint["id"])}


def will_be_loaded(saved: CheckpointTuple, heads: Mapping[str, CheckpointTuple]) -> bool:
    """Whether a later run may go on from the latest checkpoint of a namespace, given the `heads` of all.

    A subgraph that belongs to one task is only resumed while each graph above it is where it was at the call.
    """
    if not is_per_call(namespace_of(saved)):
        return True
    parents = saved.metadata.get("parents", {}).items()
    is_awaited = all(heads[name].checkpoint["id"] == called_at for name, called_at in parents if name in heads)
    return is_awaited and not is_finished(saved.checkpoint)


# Another list in a checkpoint's place.


def with_list(checkpoint: Checkpoint, slot: Slot, items: list[Item], sends: Any) -> Checkpoint:
    """A checkpoint that is about to be stored, with `items` as its list and these `sends`."""
    values = {slot.channel: as_snapshot(items) if slot.is_delta else items} | ({TASKS: sends} if sends else {})
    return {**checkpoint, "channel_values": checkpoint["channel_values"] | values}


def replacement(
    store: Store, saved: CheckpointTuple, slot: Slot, name: str, items: list[Item], sends: Any
) -> dict[str, Any]:
    """What `replaced` needs to give a stored checkpoint `items` as its list, and these `sends` if there are any."""
    old, channel = values_of(saved), slot.channel
    values = {channel: map_lists(old[PREVIOUS], name, lambda _: items) if channel == PREVIOUS else items}
    if old.get(DEEPAGENTS_EVENT):
        values[DEEPAGENTS_EVENT] = None
    if sends:
        values[TASKS] = sends
    # Under its old version, Postgres would read a channel's old value back.
    versions = {each: store.next_version(version_of(saved, each)) for each in values}
    base = version_of(saved, channel)
    return {"channel": channel, "base": base, "values": values, "versions": versions, "is_delta": slot.is_delta}


def replaced(saved: CheckpointTuple, change: Mapping[str, Any]) -> CheckpointTuple:
    """The checkpoint with a `replacement` applied, in memory only."""
    checkpoint, metadata = saved.checkpoint.copy(), saved.metadata
    old, new = checkpoint["channel_versions"], change["versions"]
    checkpoint["channel_values"] = checkpoint["channel_values"] | change["values"]
    checkpoint["channel_versions"] = old | new
    # Whoever had seen the old version has seen the new one, or nodes and breakpoints would fire again.
    checkpoint["versions_seen"] = {
        node: seen | {channel: version for channel, version in new.items() if seen.get(channel) == old[channel]}
        for node, seen in checkpoint["versions_seen"].items()
    }
    if change["is_delta"]:
        # With its counters raised, LangGraph stores a snapshot at the next step, and never replays past it.
        channel = change["channel"]
        checkpoint["channel_values"][channel] = as_snapshot(change["values"][channel])
        counters = delta_counters(metadata) | {channel: SNAPSHOT_NOW}
        metadata = cast(CheckpointMetadata, {**metadata, DELTA_COUNTERS: counters})
    return saved._replace(checkpoint=checkpoint, metadata=metadata)


def versions_to_store(
    checkpoint: Checkpoint, new: ChannelVersions, stored: Mapping[str, Any], name: str
) -> ChannelVersions:
    """The `new` versions of a save, and those that `replaced` gave a channel at loading.

    LangGraph takes whatever it loaded for saved. So save each of our channels whose version is not known as `stored`.
    """
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    ours = values.keys() & versions.keys() & {name, PREVIOUS, ROOT, TASKS, DEEPAGENTS_EVENT}
    unsaved = [
        each for each in ours if stored.get(each) != versions[each] and not is_a(values[each], "_TranscriptWrite")
    ]
    return {**new, **{each: versions[each] for each in unsaved}}


# Storing.


def put_again(store: Store, stored: CheckpointTuple, changed: CheckpointTuple) -> None:
    """Store `changed` in the place of `stored`, under the same id."""
    _put_changes(store, stored, changed.checkpoint, stored.parent_config)


def put_after(store: Store, stored: CheckpointTuple, changed: CheckpointTuple) -> None:
    """Store `changed` as the child of `stored`. Its id is the very next, so any turn taken meanwhile stays the head."""
    following = str(uuid.UUID(int=uuid.UUID(stored.checkpoint["id"]).int + 1))
    checkpoint: Checkpoint = {**changed.checkpoint, "id": following, "ts": datetime.now(UTC).isoformat()}
    _put_changes(store, stored, checkpoint, stored.config)


def _put_changes(store: Store, stored: CheckpointTuple, checkpoint: Checkpoint, parent: RunnableConfig | None) -> None:
    versions = {name: v for name, v in checkpoint["channel_versions"].items() if v != version_of(stored, name)}
    counters = {name: count for name, count in delta_counters(stored.metadata).items() if name not in versions}
    metadata = {key: value for key, value in stored.metadata.items() if key != DELTA_COUNTERS}
    metadata |= {DELTA_COUNTERS: counters} if counters else {}
    config = parent or address(stored.config["configurable"]["thread_id"], namespace_of(stored))
    store.put(config, checkpoint, cast(CheckpointMetadata, metadata), versions)


def put_values(store: Store, config: RunnableConfig, checkpoint_id: str, values: dict[str, Any]) -> None:
    """Store a checkpoint that belongs to no graph, and only holds `values`."""
    versions = {name: store.next_version() for name in values}
    checkpoint = Checkpoint(
        v=4,
        id=checkpoint_id,
        ts=datetime.now(UTC).isoformat(),
        channel_values=values,
        channel_versions=versions,
        versions_seen={},
        updated_channels=None,
    )
    store.put(config, checkpoint, cast(CheckpointMetadata, {"source": "archive", "step": -1, "parents": {}}), versions)


def put_copies(store: Store, checkpoints: Iterable[CheckpointTuple], thread_id: str) -> None:
    """Store these checkpoints in another thread, in this order, each with its writes."""
    copied: set[tuple[str, str, Any]] = set()
    for saved in checkpoints:
        namespace, checkpoint = namespace_of(saved), saved.checkpoint.copy()
        checkpoint["channel_values"] = {
            name: store.transcript(saved.config, value) if is_a(value, "_TranscriptRef") else value
            for name, value in checkpoint["channel_values"].items()
        }
        versions = {name: v for name, v in checkpoint["channel_versions"].items() if (namespace, name, v) not in copied}
        copied.update((namespace, name, version) for name, version in versions.items())
        parent = saved.parent_config["configurable"].get("checkpoint_id") if saved.parent_config else None
        metadata = {**saved.metadata, "thread_id": thread_id} if "thread_id" in saved.metadata else saved.metadata
        store.put(address(thread_id, namespace, parent), checkpoint, cast(CheckpointMetadata, metadata), versions)
        by_task: dict[str, list[tuple[str, Any]]] = {}
        for task_id, channel, value in saved.pending_writes or ():
            by_task.setdefault(task_id, []).append((channel, value))
        # A saver does not return the paths by which it ordered the writes, and a delta channel replays in that order.
        for position, (task_id, values) in enumerate(by_task.items()):
            store.write(address(thread_id, namespace, checkpoint["id"]), values, task_id, f"{position:08}")
