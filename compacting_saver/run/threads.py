"""What this process remembers of each thread. All of it saves work; none of it is needed to keep a message."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from ..adapter.channels import Channel, is_per_call
from ..archive.history import Summary
from ..archive.known import KnownFold
from ..archive.lineage import ArchiveNotes
from ..archive.records import Outline
from ..plan.messages import Item
from ..plan.meter import Counts
from ..plan.tokens import TokenCounter

MOST_THREADS = 4096
_MOST_JOBS = 16
_MOST_KNOWN_FOLDS = 8


class Job:
    """The planning of one list's compactions, of which only one is under way at a time."""

    def __init__(self) -> None:
        self.known: list[KnownFold] = []
        """The last few plans. They are paid for, and any view that they fit may take them."""
        self.seconds = 0.0
        """How long the summarizer last took."""
        self.failures = 0
        """How often in a row the summarizer has failed."""
        self._failed_in_turn: int | None = None
        self._changed = threading.Condition()
        self._owner: object = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._queued: dict[str, Callable[[], None]] = {}

    @property
    def is_planning(self) -> bool:
        return self._owner is not None

    @property
    def has_plan_to_use(self) -> bool:
        """One is under way, or ready and not stored."""
        return self.is_planning or any(each.ready and not each.ready.to_save.is_saved for each in self.known)

    def needs(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        """Whether the work in hand may be waiting for this event loop."""
        return self.is_planning and loop is not None and loop is self._loop

    def start(
        self,
        submit: Callable[[Callable[[], None]], object],
        work: Callable[[], object],
        loop: asyncio.AbstractEventLoop | None,
        queue: str | None,
    ) -> None:
        """Have a worker do `work`. If the job is busy, it is dropped, or replaces what waits under `queue`."""

        def on_worker() -> None:
            with self._owned():
                work()

        with self._changed:
            if self.is_planning:
                if queue is not None:
                    self._queued[queue] = lambda: self.start(submit, work, loop, queue)
                return
            self._owner, self._loop = "a worker, when one is free", loop
        try:
            submit(on_worker)
        except RuntimeError:  # no thread could be started, and nobody may wait for one
            with self._owned():
                raise

    @contextlib.contextmanager
    def planning(self, loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
        """Wait for the work in hand, and then plan on this thread."""
        if self._owner is threading.current_thread():
            yield
            return
        with self._changed:
            self._changed.wait_for(lambda: not self.is_planning)
            self._owner, self._loop = threading.current_thread(), loop
        with self._owned():
            yield

    @contextlib.contextmanager
    def _owned(self) -> Iterator[None]:
        self._owner = threading.current_thread()
        try:
            yield
        finally:
            with self._changed:
                self._owner, self._loop, following, self._queued = None, None, self._queued, {}
                self._changed.notify_all()
            for start in following.values():
                start()

    def remember(self, folds: Sequence[KnownFold]) -> None:
        with self._changed:
            self.known = [*self.known, *folds][-_MOST_KNOWN_FOLDS:]

    def drop_used_plans(self) -> None:
        """Between runs, keep two summaries, and no messages except those of a plan that is still to be used."""
        with self._changed:
            self.known = [
                replace(each, ready=None) if each.ready and each.ready.to_save.is_saved else each
                for each in self.known[-2:]
            ]

    def take_summarizer_turn(self, turn: int) -> bool:
        """Whether to call the summarizer now. One that keeps failing misses one compaction, if that comes soon."""
        failed, self._failed_in_turn = self._failed_in_turn, None
        return self.failures < 2 or failed is None or turn - failed > 1

    def summarizer_answered(self, seconds: float) -> None:
        self.failures, self.seconds = 0, seconds

    def summarizer_failed(self, turn: int) -> None:
        self.failures, self._failed_in_turn = self.failures + 1, turn


class Loaded(NamedTuple):
    """What a list had when it was loaded. The list that is saved next may have lost it."""

    summary: Summary | None = None
    outline: Outline | None = None
    unfolded: Sequence[Item] = ()
    """The originals, if they were loaded for a caller that keeps sending them."""


@dataclass
class Namespace:
    """The root graph of a thread, or one of its subgraphs."""

    channel: Channel | None = None
    """The graph's own, once a graph has loaded the thread."""
    stored_versions: dict[str, Any] = field(default_factory=dict)
    """The channels' versions in the checkpoint that was last read from the store, or written to it."""
    opted_out: Collection[str] = ()
    """The nodes that get the state's own list."""

    # For `update_state`, and for runs that could not be joined.
    loaded: Loaded = field(default_factory=Loaded)
    resends: int = 0
    """How many runs in a row were sent the archived messages again. From the second on, they load the originals."""
    has_node: bool = False
    last_saved: str = ""
    stops: dict[str, BaseException | None] = field(default_factory=dict)
    """Checkpoints at which a run has stopped, and which are yet to be saved."""


class Thread:
    def __init__(self, thread_id: str, counter: TokenCounter) -> None:
        self.id, self.notes, self.counts = thread_id, ArchiveNotes(thread_id), Counts(counter)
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
        """The job of the list with this origin. A subgraph's copy has the same, so that the two pay only once."""
        return self._jobs.get(origin) or self._jobs.setdefault(origin, Job())

    def end_turn(self, short: Sequence[Item]) -> None:
        """Let go of what only that turn needed. `short` is the list that the next will begin with."""
        self.turns += 1
        self.counts.keep_only(short)
        for name in [*filter(is_per_call, list(self._namespaces))]:
            self._namespaces.pop(name, None)
        self.drop_used_plans()
        for origin in [origin for origin, job in list(self._jobs.items()) if not job.is_planning][:-_MOST_JOBS]:
            self._jobs.pop(origin, None)

    def drop_used_plans(self) -> None:
        for job in () if self.runs else list(self._jobs.values()):
            job.drop_used_plans()

    def forget_plans(self) -> None:
        self._jobs = {}
        for namespace in list(self._namespaces.values()):
            namespace.loaded = Loaded()


class Threads:
    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._recent: LRUCache[str, Thread] = LRUCache(MOST_THREADS)
        # A thread that a job is working on must stay the same object, with the same locks, however long ago it ran.
        self._in_use: weakref.WeakValueDictionary[str, Thread] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, thread_id: str, remember: bool = True) -> Thread:
        with self._lock:
            thread = self._recent.get(thread_id) or self._in_use.setdefault(thread_id, Thread(thread_id, self._counter))
            if remember:
                self._recent[thread_id] = thread
            return thread

    def delete(self, thread_id: str) -> Thread | None:
        """From now on no job writes to the thread. One may still hold its `writing` lock."""
        with self._lock:
            self._recent.pop(thread_id, None)
            thread = self._in_use.pop(thread_id, None)
        if thread:
            thread.is_deleted = True
        return thread
