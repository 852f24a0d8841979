"""Work on a thread as a whole: storing a checkpoint again, copying the thread, and dropping what nothing refers to."""

from collections.abc import Callable, Iterable, Iterator

from langgraph.checkpoint.base import CheckpointTuple

from ..adapter.channels import is_finished
from ..adapter.checkpoints import latest_of_each, put_after, put_again, put_copies, replaced, values_of
from ..adapter.store import Store
from ..plan.standins import keys_in
from .parts import LOG, Archive, is_private, key_of, serialized, value_of
from .records import CHANNEL, Record, served


def overwrite(store: Store, saved: CheckpointTuple, name: str, record: Record) -> None:
    """Store the checkpoint again with `record` built in, so that the bare saver loads it too.

    Its id stays, and with it any pending interrupt. A new head could hide a turn that another process just finished.
    """
    # Without the graph's allowlist, its own types would load as dicts, and be stored so.
    stored = store.verbatim().get(saved.config)
    assert stored, "it was just read"
    put_again(store, stored, replaced(served(stored, name).saved, record))


def build_in_erasures(store: Store, checkpoints: Iterable[CheckpointTuple]) -> bool:
    """Follow each finished checkpoint that has an erasure's record with one that holds the list itself.

    The old one can then be pruned. Returns whether there was any.
    """
    wrote = False
    for stored in heads_of(checkpoints).values():
        channels = {write[2]["channel"] for write in stored.pending_writes or () if write[1] == CHANNEL}
        saved, erases = stored, False
        for name in channels:
            found = served(saved, name)
            saved, erases = found.saved, erases or found.has_erasure
        if erases and is_finished(saved.checkpoint):
            put_after(store, stored, saved)
            wrote = True
    return wrote


def heads_of(checkpoints: Iterable[CheckpointTuple]) -> dict[str, CheckpointTuple]:
    """The latest checkpoint of the root graph and of each subgraph, by namespace."""
    return latest_of_each(saved for saved in checkpoints if not is_private(saved))


def _parts_in(checkpoints: Iterable[CheckpointTuple]) -> dict[str, CheckpointTuple]:
    """The latest checkpoint of each of our own namespaces, by key."""
    return {key: saved for saved in latest_of_each(checkpoints).values() if (key := key_of(saved))}


def drop_unreferenced_parts(archive: Archive, checkpoints: list[CheckpointTuple]) -> bool:
    """Empty the parts that none of the thread's checkpoints leads to. `prune` then removes their bytes."""
    parts, head = _parts_in(checkpoints), heads_of(checkpoints).get("")
    parts.pop(LOG, None)  # which names every part that there ever was
    if head is None:
        return False
    # A part is saved before whatever names it, so one that is newer than the head may belong to a run under way.
    own = [saved for saved in checkpoints if not is_private(saved)]
    own += [saved for saved in parts.values() if saved.checkpoint["ts"] > head.checkpoint["ts"]]
    kept = {key_of(saved) for saved in (*own, *_reachable(own, parts.get))}
    dropped = [key for key, saved in parts.items() if key not in kept and value_of(saved)]
    for key in dropped:
        archive.replace(key, None)
    return bool(dropped)


def _reachable(
    checkpoints: Iterable[CheckpointTuple], get: Callable[[str], CheckpointTuple | None]
) -> Iterator[CheckpointTuple]:
    """The parts that these checkpoints name, in any channel or write, and those that the parts name in turn."""
    texts = [serialized([values_of(saved), saved.pending_writes]) for saved in checkpoints]
    seen: set[str] = set()
    while texts:
        for key in keys_in(texts.pop()) - seen:
            seen.add(key)
            if (saved := get(key)) and (value := value_of(saved)):
                pieces = [*filter(None, (get(f"{key}.{i}") for i in range(value.get("pieces", [None, 0])[1])))]
                texts.append(serialized(value))
                yield from (saved, *pieces)


def copy_thread(archive: Archive, target: str) -> None:
    """Copy through `list` and `put`, for a saver that cannot copy. The archive goes first, and the head last."""
    listed = archive.store.everything_in(archive.thread_id)
    own = sorted((saved for saved in listed if not is_private(saved)), key=lambda saved: saved.checkpoint["id"])
    known = _parts_in(listed)

    def get(key: str) -> CheckpointTuple | None:
        return known.get(key) or archive.get(key)  # some savers list one namespace only

    put_copies(archive.store, [*_reachable(own, get), *filter(None, [get(LOG)]), *own], target)
