"""Work on a thread as a whole: storing a checkpoint again, copying the thread, and dropping what nothing refers to."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, cast

from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple

from ..adapter.channels import delta_counters, is_finished
from ..adapter.names import DELTA_COUNTERS, is_a
from ..adapter.store import Store, address
from ..plan.standins import keys_in
from .parts import LOG, Archive, is_private, key_of, serialized, value_of
from .records import CHANNEL, Record, applied, served


def overwrite(store: Store, saved: CheckpointTuple, name: str, record: Record) -> None:
    """Store the checkpoint again with `record` built in, so that the bare saver loads it too.

    Its id stays, and with it any pending interrupt. A new head could hide a turn that another process just finished.
    """
    # Without the graph's allowlist, its own types would load as dicts, and be stored so.
    stored = store.verbatim().get(saved.config)
    assert stored, "it was just read"
    _put_changed(store, stored, applied(served(stored, name).saved, record), stored.parent_config)


def build_in_erasures(store: Store, checkpoints: Iterable[CheckpointTuple]) -> bool:
    """Follow each finished checkpoint that has an erasure's record with one that holds the list itself.

    The old one can then be pruned. The new id is the very next, so that any turn taken meanwhile stays the head.
    """
    wrote = False
    for stored in _heads(checkpoints):
        channels = {write[2]["channel"] for write in stored.pending_writes or () if write[1] == CHANNEL}
        saved, erases = stored, False
        for name in channels:
            found = served(saved, name)
            saved, erases = found.saved, erases or found.has_erasure
        if erases and is_finished(saved.checkpoint):
            following = str(uuid.UUID(int=uuid.UUID(saved.checkpoint["id"]).int + 1))
            checkpoint = {**saved.checkpoint, "id": following, "ts": datetime.now(UTC).isoformat()}
            _put_changed(store, stored, saved._replace(checkpoint=cast(Any, checkpoint)), stored.config)
            wrote = True
    return wrote


def _heads(checkpoints: Iterable[CheckpointTuple]) -> list[CheckpointTuple]:
    """The latest checkpoint of each of the graphs' namespaces."""
    in_order = sorted((saved for saved in checkpoints if not is_private(saved)), key=lambda s: s.checkpoint["id"])
    return [*{saved.config["configurable"]["checkpoint_ns"]: saved for saved in in_order}.values()]


def _by_key(checkpoints: Iterable[CheckpointTuple]) -> dict[str, CheckpointTuple]:
    """The latest checkpoint of each of our own namespaces."""
    return {key: saved for saved in sorted(checkpoints, key=lambda s: s.checkpoint["id"]) if (key := key_of(saved))}


def live_namespaces(store: Store, thread_id: str) -> list[CheckpointTuple]:
    return _heads(store.verbatim().everything_in(thread_id))


def _put_changed(store: Store, stored: CheckpointTuple, changed: CheckpointTuple, parent: Any) -> None:
    old, here = stored.checkpoint["channel_versions"], stored.config["configurable"]
    versions = {name: v for name, v in changed.checkpoint["channel_versions"].items() if v != old.get(name)}
    counters = {name: count for name, count in delta_counters(stored.metadata).items() if name not in versions}
    metadata = {key: value for key, value in stored.metadata.items() if key != DELTA_COUNTERS}
    metadata |= {DELTA_COUNTERS: counters} if counters else {}
    config = parent or address(here["thread_id"], here["checkpoint_ns"])
    store.put(config, changed.checkpoint, cast(CheckpointMetadata, metadata), versions)


def drop_unreferenced_parts(archive: Archive, checkpoints: list[CheckpointTuple]) -> bool:
    """Empty the parts that none of the thread's checkpoints leads to. `prune` then removes their bytes."""
    parts = _by_key(checkpoints)
    parts.pop(LOG, None)  # which names every part that there ever was
    heads = [saved for saved in _heads(checkpoints) if not saved.config["configurable"]["checkpoint_ns"]]
    if not heads:
        return False
    # A part is saved before whatever names it, so one that is newer than the head may belong to a run under way.
    own = [saved for saved in checkpoints if not is_private(saved)]
    own += [saved for saved in parts.values() if saved.checkpoint["ts"] > heads[0].checkpoint["ts"]]
    kept = {key_of(saved) for saved in (*own, *_reachable(own, parts.get))}
    dropped = [key for key, saved in parts.items() if key not in kept and value_of(saved)]
    for key in dropped:
        archive.replace(key, None)
    return bool(dropped)


def _reachable(
    checkpoints: Iterable[CheckpointTuple], get: Callable[[str], CheckpointTuple | None]
) -> Iterator[CheckpointTuple]:
    """The parts that these checkpoints name, in any channel or write, and those that the parts name in turn."""
    texts = [serialized([saved.checkpoint["channel_values"], saved.pending_writes]) for saved in checkpoints]
    seen: set[str] = set()
    while texts:
        for key in keys_in(texts.pop()) - seen:
            seen.add(key)
            if (saved := get(key)) and (value := value_of(saved)):
                pieces = [*filter(None, (get(f"{key}.{i}") for i in range(value.get("pieces", [None, 0])[1])))]
                texts.append(serialized(value))
                yield from (saved, *pieces)


def copy_thread(archive: Archive, target: str) -> None:
    """Through `list` and `put`, for a saver that cannot copy. The archive goes first, and the head last."""
    store = archive.store
    listed = store.everything_in(archive.thread_id)
    own = sorted((saved for saved in listed if not is_private(saved)), key=lambda saved: saved.checkpoint["id"])
    known = _by_key(listed)

    def get(key: str) -> CheckpointTuple | None:
        return known.get(key) or archive.get(key)  # some savers list one namespace only

    copied: set[tuple[str, str, Any]] = set()
    for saved in [*_reachable(own, get), *filter(None, [get(LOG)]), *own]:
        namespace, checkpoint = saved.config["configurable"].get("checkpoint_ns", ""), saved.checkpoint.copy()
        checkpoint["channel_values"] = {
            name: store.transcript(saved.config, value) if is_a(value, "_TranscriptRef") else value
            for name, value in checkpoint["channel_values"].items()
        }
        versions = {name: v for name, v in checkpoint["channel_versions"].items() if (namespace, name, v) not in copied}
        copied.update((namespace, name, version) for name, version in versions.items())
        parent = saved.parent_config["configurable"].get("checkpoint_id") if saved.parent_config else None
        metadata = {**saved.metadata, "thread_id": target} if "thread_id" in saved.metadata else saved.metadata
        store.put(address(target, namespace, parent), checkpoint, cast(CheckpointMetadata, metadata), versions)
        by_task: dict[str, list[tuple[str, Any]]] = {}
        for task_id, channel, value in saved.pending_writes or ():
            by_task.setdefault(task_id, []).append((channel, value))
        # A saver does not return the paths by which it ordered the writes, and a delta channel replays in that order.
        for position, (task_id, values) in enumerate(by_task.items()):
            store.write(address(target, namespace, checkpoint["id"]), values, task_id, f"{position:08}")
