"""What this process remembers of each thread. All of it saves work; none of it is needed to keep a message."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..adapter.channels import Channel, is_per_call
from ..archive.folds import Clue
from ..archive.lineage import Known
from ..archive.records import Outline
from ..plan.messages import Item
from ..plan.meter import Counts, Meter, Reading
from ..plan.standins import Name
from ..plan.tokens import TokenCounter
from .job import Job

MOST_THREADS = 4096
_MOST_JOBS = 16


class Loaded(NamedTuple):
    """What a checkpoint's list was when it was loaded, for a caller whose saves we do not see coming."""

    clue: Clue | None = None
    outline: Outline | None = None
    name: Name | None = None
    unfolded: Sequence[Item] = ()


class Left(NamedTuple):
    """How a run left its list. The next one, if it starts there, need not check or count those messages again."""

    checkpoint_id: str
    length: int
    reading: Reading | None


@dataclass
class Namespace:
    """The root graph of a thread, or one of its subgraphs."""

    channel: Channel | None = None
    """The graph's own, once a graph has loaded the thread."""
    stored_versions: dict[str, Any] = field(default_factory=dict)
    suspected_size: int = 0
    """Of the last request that the model refused without saying that it was too large."""
    left: Left | None = None

    # For `update_state`, and for runs that could not be joined.
    loaded: Loaded = field(default_factory=Loaded)
    resends: int = 0
    """How many runs in a row were sent the archived messages again. From the second on, they load the originals."""
    has_node: bool = False
    last_saved: str = ""
    stops: dict[str, BaseException | None] = field(default_factory=dict)
    """Checkpoints at which a run has stopped, and which are yet to be saved."""

    def leave(self, checkpoint_id: str, items: Sequence[Item], meter: Meter) -> None:
        self.left = Left(checkpoint_id, len(items), meter.reading_of(items))

    def left_at(self, checkpoint_id: str, items: Sequence[Item]) -> Left | None:
        """How the last run left its list, if that is the one which was loaded as `items` from this checkpoint."""
        left = self.left
        return left if left and (left.checkpoint_id, left.length) == (checkpoint_id, len(items)) else None


class Thread:
    def __init__(self, thread_id: str, counter: TokenCounter) -> None:
        self.id, self.known, self.counts = thread_id, Known(thread_id), Counts(counter)
        self.writing = threading.Lock()
        """Held from the last look at the store until a compaction is in it."""
        self.is_deleted = False
        self.runs: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those under way."""
        self.turns = 0
        self._namespaces: dict[str, Namespace] = {}
        self._jobs: dict[str, Job] = {}

    def namespace(self, name: str) -> Namespace:
        return self._namespaces.get(name) or self._namespaces.setdefault(name, Namespace())

    def job(self, origin: str) -> Job:
        """A subgraph's copy of a list has the same origin, and so the same job, and the two pay only once."""
        return self._jobs.get(origin) or self._jobs.setdefault(origin, Job())

    @property
    def has_plans(self) -> bool:
        return bool(self._jobs) and any(job.ready for job in list(self._jobs.values()))

    def end_turn(self, short: Sequence[Item]) -> None:
        """`short` is the list that the next turn will begin with."""
        self.turns += 1
        self.counts.keep_only(short)
        for name in [*filter(is_per_call, list(self._namespaces))]:
            self._namespaces.pop(name, None)
        if self._jobs:
            self.drop_used_plans()
            for origin in [origin for origin, job in list(self._jobs.items()) if not job.is_planning][:-_MOST_JOBS]:
                self._jobs.pop(origin, None)

    def drop_used_plans(self) -> None:
        for job in () if self.runs else list(self._jobs.values()):
            job.drop_if_used()

    def forget_plans(self) -> None:
        self._jobs = {}
        for namespace in list(self._namespaces.values()):
            namespace.loaded = Loaded()


class Threads:
    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._recent: OrderedDict[str, Thread] = OrderedDict()
        # A thread that a job is working on must stay the same object, with the same locks, however long ago it ran.
        self._in_use: weakref.WeakValueDictionary[str, Thread] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, thread_id: str, remember: bool = True) -> Thread:
        with self._lock:
            if thread := self._recent.get(thread_id):
                self._recent.move_to_end(thread_id)
                return thread
            thread = self._in_use.setdefault(thread_id, Thread(thread_id, self._counter))
            if remember:
                self._recent[thread_id] = thread
            if len(self._recent) > MOST_THREADS:
                self._recent.popitem(last=False)
            return thread

    def delete(self, thread_id: str) -> Thread | None:
        """From now on no job writes to the thread. One may still hold its `writing` lock."""
        with self._lock:
            self._recent.pop(thread_id, None)
            thread = self._in_use.pop(thread_id, None)
        if thread:
            thread.is_deleted = True
        return thread
