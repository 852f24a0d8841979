"""Records: pending writes that say "from here on, load this list instead".

A record leaves its checkpoint and the thread's head pointer alone, so it cannot cost a turn, and the bare saver ignores
it. The next run starts from the short list and stores it as its own.
"""

import dataclasses
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict, cast

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple
from langgraph.constants import START
from langgraph.types import Send
from pydantic import BaseModel

from ..core.messages import Item, id_of
from .archive import FORMAT
from .codec import verbatim
from .internals import DEEPAGENTS_EVENT, DELTA_COUNTERS, INTERRUPT, PREVIOUS, TASKS, DeltaSnapshot
from .rest import is_finished
from .slots import Slot, delta_counters, with_list
from .store import Store, address

CHANNEL = "__compacting_saver__"
_SNAPSHOT_NOW = [10**9, 10**9]


class Record(TypedDict):
    format: int
    channel: str
    base: Any
    """The version of the channel that this record replaces."""
    values: dict[str, Any]
    versions: dict[str, Any]
    """Newly minted: under the old version, Postgres would read the old blob back."""
    is_delta: bool
    folded: list[int]
    """Hashes of the ids that left the list, where tasks are pending that might write them again."""
    overhead: int


def make_record(
    store: Store,
    saved: CheckpointTuple,
    slot: Slot,
    name: str,
    before: Sequence[Item],
    after: list[Item],
    overhead: int,
) -> Record:
    old, versions = saved.checkpoint["channel_values"], saved.checkpoint["channel_versions"]
    values = {slot.channel: with_list(old[PREVIOUS], name, after) if slot.channel == PREVIOUS else after}
    if old.get(DEEPAGENTS_EVENT):
        values[DEEPAGENTS_EVENT] = None
    gone = set() if is_finished(saved.checkpoint) else {*map(id_of, before)} - {None, *map(id_of, after)}
    return Record(
        format=FORMAT,
        channel=slot.channel,
        base=versions[slot.channel],
        values=values,
        versions={channel: store.next_version(versions[channel]) for channel in values},
        is_delta=slot.is_delta,
        folded=[_hash(identity) for identity in gone],
        overhead=overhead,
    )


def write_record(store: Store, saved: CheckpointTuple, record: Record) -> None:
    """Processes that race for one checkpoint use one task id, so the first record stands."""
    task = uuid.uuid5(uuid.NAMESPACE_URL, f"{CHANNEL}/{saved.checkpoint['id']}/{record['base']}")
    store.write(saved.config, CHANNEL, record, str(task))


def overwrite(store: Store, saved: CheckpointTuple, record: Record) -> None:
    """Store the checkpoint again with `record` built in, so that the bare saver loads it too.

    Its id stays, and with it any pending interrupt. A new head could hide a turn that another process just finished.
    """
    # Without the graph's allowlist, its own types would load as dicts, and be stored so.
    untouched = Store(verbatim(store.saver), store.loop).get(saved.config)
    assert untouched, "it was just read"
    checkpoint = applied(served(untouched)[0], record).checkpoint
    counters = {name: count for name, count in delta_counters(saved.metadata).items() if name != record["channel"]}
    metadata = {key: value for key, value in saved.metadata.items() if key != DELTA_COUNTERS}
    metadata |= {DELTA_COUNTERS: counters} if counters else {}
    here = saved.config["configurable"]
    parent = saved.parent_config or address(here["thread_id"], here["checkpoint_ns"])
    # An earlier record may have minted a version for deepagents' event, which has no blob yet.
    versions = {
        name: v for name, v in checkpoint["channel_versions"].items() if name in (record["channel"], DEEPAGENTS_EVENT)
    }
    store.put(parent, checkpoint, cast(CheckpointMetadata, metadata), versions)


def served(saved: CheckpointTuple) -> tuple[CheckpointTuple, Record | None]:
    """A checkpoint as graphs load it, and the last record that went into it."""
    writes = saved.pending_writes
    records: list[Record] = [value for _, channel, value in writes or () if channel == CHANNEL]
    if not (writes and records):
        return saved, None
    saved, last = saved._replace(pending_writes=[write for write in writes if write[1] != CHANNEL]), None
    # A record that cannot be used is skipped, which is always safe: the checkpoint under it is whole.
    by_base = {record["base"]: record for record in records if isinstance(record, dict) and record["format"] == FORMAT}
    while True:
        versions = saved.checkpoint["channel_versions"]
        record = next((r for r in by_base.values() if versions.get(r["channel"]) == r["base"]), None)
        if record is None or would_be_undone(saved, record):
            return saved, last
        saved, last = applied(saved, record), by_base.pop(record["base"])


def applied(saved: CheckpointTuple, record: Record) -> CheckpointTuple:
    checkpoint, metadata = saved.checkpoint.copy(), saved.metadata
    old, minted = checkpoint["channel_versions"], record["versions"]
    checkpoint["channel_values"] = checkpoint["channel_values"] | record["values"]
    checkpoint["channel_versions"] = old | minted
    # Whoever had seen the old version has seen the new one, or nodes and breakpoints would fire again.
    checkpoint["versions_seen"] = {
        node: seen | {channel: new for channel, new in minted.items() if seen.get(channel) == old[channel]}
        for node, seen in checkpoint["versions_seen"].items()
    }
    if record["is_delta"]:
        # With its counters raised, LangGraph stores a snapshot at the next step, and never replays past it.
        channel = record["channel"]
        checkpoint["channel_values"][channel] = DeltaSnapshot(record["values"][channel])
        counters = delta_counters(metadata) | {channel: _SNAPSHOT_NOW}
        metadata = cast(CheckpointMetadata, {**metadata, DELTA_COUNTERS: counters})
    return saved._replace(checkpoint=checkpoint, metadata=metadata)


def would_be_undone(saved: CheckpointTuple, record: Record) -> bool:
    """A pending write, input or `Send` carries folded messages, which would come back after the tail."""
    if not record["folded"]:
        return False
    values = saved.checkpoint["channel_values"]
    writes = [value for _, channel, value in saved.pending_writes or () if channel != INTERRUPT]
    return not set(record["folded"]).isdisjoint(map(_hash, _ids_in([values.get(START), values.get(TASKS), writes])))


def _hash(identity: object) -> int:
    return zlib.crc32(str(identity).encode(errors="replace"))


def _ids_in(value: Any) -> Iterator[Any]:
    if isinstance(value, BaseMessage):
        yield value.id
    elif isinstance(value, Mapping):
        yield value.get("id")
        yield from _ids_in([*value.values()])
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _ids_in(inner)
    elif isinstance(value, Send):
        yield from _ids_in(value.arg)
    elif isinstance(value, BaseModel):
        yield from _ids_in(vars(value))
    elif dataclasses.is_dataclass(value):
        yield from _ids_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])
