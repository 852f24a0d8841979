"""Records: pending writes that say something of the checkpoint's list, above all "load this list instead".

A record leaves its checkpoint and the thread's head pointer alone, so it cannot cost a turn, and the bare saver ignores
it. The next run starts from the short list and stores it as its own.
"""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from ..adapter.channels import Channel, Slot, ends_run, find_slot, read_list
from ..adapter.checkpoints import replaced, replacement, version_of
from ..adapter.names import PREVIOUS, ROOT
from ..adapter.store import Store, Write
from ..plan.content import mark_of
from ..plan.fold import Fold
from ..plan.messages import Item, as_message, role_of
from ..plan.standins import name_of
from .parts import FORMAT, READABLE_FORMATS, fingerprint

CHANNEL = "__compacting_saver__"
Record = dict[str, Any]
_CHECKED = ("name", "content", "tool_calls", "invalid_tool_calls", "artifact", "additional_kwargs", "response_metadata")


class Outline(NamedTuple):
    """A fold without the messages that it is made of, for a state that keeps them all."""

    marks: list[int]
    sources: list[int | None]
    changed: list[list[Any]]
    """`[index, message]` of each stand-in, and of each reply that is unbound."""

    @classmethod
    def of(cls, fold: Fold) -> Outline:
        pairs = enumerate(zip(fold.after, fold.sources, strict=True))
        changed = [[j, item] for j, (item, source) in pairs if source is None or item is not fold.before[source]]
        return cls([*map(mark_of, fold.before)], fold.sources, changed)

    def fold_of(self, items: list[Item]) -> Fold | None:
        before, changed = items[: len(self.marks)], dict(self.changed)
        if [*map(mark_of, before)] != self.marks:
            return None
        after = [changed[j] if j in changed else before[source or 0] for j, source in enumerate(self.sources)]
        return Fold(before, after, self.sources)

    @property
    def summary(self) -> Item | None:
        return next((item for _, item in self.changed if (name := name_of(item)) and not name.note), None)


class Handover(NamedTuple):
    """What a run that paused or failed has seen, for the next one, which may be in another process."""

    model_nodes: Sequence[str] = ()
    refused_node: str = ""
    refusals: int = 0
    """How many runs in a row the model has refused that node's request, without saying why."""


class Served(NamedTuple):
    """A checkpoint as graphs load it, and what else its records said."""

    saved: CheckpointTuple
    overhead: int | None = None
    """The tokens that requests carried beside the list, if a record changed it."""
    outline: Outline | None = None
    checks: Sequence[str] = ()
    is_replaced: bool = False
    has_erasure: bool = False
    handover: Handover = Handover()
    seen: Outline | None = None
    """The newest fold of the list that was made here, for the next step or the next run. Only `view` reads it."""


def served(saved: CheckpointTuple, name: str) -> Served:
    """A checkpoint with its records applied. One that cannot be used is skipped: the checkpoint under it is whole."""
    writes = saved.pending_writes or []
    if not any(write[1] == CHANNEL for write in writes):
        return Served(saved)
    # Another channel's records are for the saver that wraps this one.
    others = [
        w
        for w in writes
        if w[1] != CHANNEL or (isinstance(w[2], dict) and w[2]["channel"] not in (name, PREVIOUS, ROOT))
    ]
    own = [w[2] for w in writes if not any(w is other for other in others) and isinstance(w[2], dict)]
    here = saved.checkpoint["id"]  # some savers also return the writes of earlier checkpoints
    own = [record for record in own if record["format"] in READABLE_FORMATS and record.get("checkpoint", here) == here]
    saved, applied_ones = saved._replace(pending_writes=others), []
    by_base = {record["base"]: record for record in reversed(own) if "values" in record}
    while True:
        record = next((each for each in by_base.values() if version_of(saved, each["channel"]) == each["base"]), None)
        if record is None:
            break
        saved = replaced(saved, record)
        applied_ones.append(by_base.pop(record["base"]))
    timed = sorted((record for record in own if "time" in record), key=lambda record: record["time"])
    outlines = [record for record in timed if "outline" in record]
    return Served(
        saved,
        next((record["overhead"] for record in reversed([*applied_ones, *outlines])), None),
        Outline(*outlines[-1]["outline"]) if outlines else None,
        [record["check"] for record in own if "check" in record],
        bool(applied_ones),
        any(record.get("erases") for record in applied_ones),
        next((Handover(*record["handover"]) for record in reversed(timed) if "handover" in record), Handover()),
        next(
            (Outline(*seen) for record in reversed(timed) if (seen := record.get("seen") or record.get("outline"))),
            None,
        ),
    )


@dataclass(frozen=True)
class Head:
    """A checkpoint together with the list that a run would load from it."""

    served: Served
    slot: Slot
    items: list[Item]
    is_exact: bool
    """False for a delta channel's list that was rebuilt without its reducer, and matches no run's checksum."""

    @classmethod
    def of(cls, store: Store, found: Served, name: str, channel: Channel | None) -> Head | None:
        """None if the checkpoint has no message list."""
        slot = find_slot(found.saved.checkpoint, name)
        if slot is None:
            return None
        items = read_list(store, found.saved, slot, channel)
        is_guess = slot.is_delta and slot.items is None and channel is None
        return cls(found, slot, items, not is_guess or check_of(items) in found.checks)

    @property
    def saved(self) -> CheckpointTuple:
        return self.served.saved

    @property
    def version(self) -> tuple[str, Any]:
        """Changes whenever the list does."""
        return self.saved.checkpoint["id"], version_of(self.saved, self.slot.channel)

    @property
    def has_ended(self) -> bool:
        """The run that saved it has no step left."""
        return ends_run(self.saved.checkpoint, self.saved.metadata)

    def record(self, store: Store, name: str, items: list[Item], sends: Any = None) -> Record:
        """What makes this checkpoint load with `items`, and with `sends` as its pending tasks if they are given."""
        return replacement(store, self.saved, self.slot, name, items, sends)


def check_of(items: Sequence[Item]) -> str:
    """A checksum by which a reader without the graph's reducer can tell whether merging by id gives the same list.

    Ids are left out, since a message that was written without one gets another at each replay.
    """
    return fingerprint([[role_of(m), *map(vars(m).get, _CHECKED)] for m in map(as_message, items)])[:16]


def remark(
    channel: str,
    *,
    check: str | None = None,
    outline: Outline | None = None,
    seen: Outline | None = None,
    handover: Handover | None = None,
) -> Record:
    """A record that leaves the list as it is, and says these things of it. Empty if there is nothing to say."""
    given = {"check": check, "outline": outline, "seen": seen, "handover": handover}
    said = {key: list(value) if isinstance(value, tuple) else value for key, value in given.items() if value}
    return {"channel": channel, "time": time.time(), **said} if said else {}


def as_write(config: RunnableConfig, record: Record, overhead: int = 0) -> Write:
    """A record as a write. Processes that race to replace one version of a list use one task id, so the first wins."""
    checkpoint_id = config["configurable"]["checkpoint_id"]
    race = f"{CHANNEL}/{checkpoint_id}/{record['channel']}/{record.get('base', uuid.uuid4())}"
    record = {"format": FORMAT, "checkpoint": checkpoint_id, "overhead": overhead, **record}
    return Write(config, [(CHANNEL, record)], str(uuid.uuid5(uuid.NAMESPACE_URL, race)))
