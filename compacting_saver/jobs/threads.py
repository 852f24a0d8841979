"""What this process remembers of each thread. All of it saves work; none of it is needed to keep a message."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel

from ..compaction import Compaction
from ..core.memo import Memo
from ..core.meter import Meter
from ..core.tokens import TokenCounter
from ..storage.folds import Edit
from ..storage.latest import Latest
from ..storage.rest import is_per_call

MOST_THREADS = 4096


class Occasion(NamedTuple):
    """Why a list is looked at."""

    reason: str = "trigger"
    stated_window: int | None = None
    """What an overflow error gave as the model's limit."""


@dataclass
class Prepared:
    """A compaction that is paid for, and waits for a list to apply to."""

    edit: Edit
    report: Compaction | None
    """None once it has been reported."""


class Edge(NamedTuple):
    """The summary at the front of a list, and the folded ids that are the first to come back if any do."""

    summary_id: str | None = None
    ids: frozenset[str | None] = frozenset()
    ceiling: int = 0


@dataclass(eq=False)
class Desk:
    """The compaction in progress. A subgraph's copy of the root's list uses the root's desk, so both pay only once."""

    planning: threading.RLock = field(default_factory=threading.RLock)
    prepared: Prepared | None = None
    memo: Memo = field(default_factory=Memo)
    has_job: bool = False
    next_job: Callable[[], None] | None = None
    is_shared: bool = False
    failures: int = 0
    """How often in a row the summarizer has failed."""
    failed_in_run: int = 0


@dataclass(eq=False)
class Conversation:
    """One message list: the root graph's, or a subgraph's."""

    thread: Thread
    namespace: str
    meter: Meter

    # What the store holds.
    head: str = ""
    """The checkpoint that the meter describes."""
    last_saved: str = ""
    latest: Latest = field(default_factory=Latest)
    stored_versions: dict[str, Any] = field(default_factory=dict)
    channel: BaseChannel[Any, Any, Any] | None = None
    """The graph's own, if it is a delta channel."""
    follows_writes: bool = False
    """The checkpoints do not hold the list, so the meter adds up its writes."""
    edge: Edge = field(default_factory=Edge)
    in_doubt: bool = False
    """The meter may be wrong, or folded messages may have come back. The next rest point looks."""

    # The run under way.
    run: int = 0
    is_running: bool = False
    stops: dict[str, Occasion] = field(default_factory=dict)
    """Checkpoints at which it has stopped, and which are yet to be saved."""
    has_overflowed: bool = False
    first_load: float | None = None
    started_early: bool = False
    is_resent: bool = False
    resends: int = 0
    """How many runs in a row have brought the folded messages back."""
    counted_resend: str = ""
    has_companion: bool = False
    has_diverged: bool = False
    """A subgraph's list that has grown apart from its parent's."""

    desk: Desk = field(default_factory=Desk)
    for_resent_list: Prepared | None = None
    """What the in-run node made of a list without a summary, which its caller may well send again."""
    load_when_due: float | None = None

    @property
    def graph(self) -> tuple[str, str]:
        """The same for each call of a subgraph."""
        return self.thread.id, self.namespace.partition(":")[0]


class Thread:
    def __init__(self, thread_id: str, counter: TokenCounter) -> None:
        self.id, self._counter = thread_id, counter
        self.writing = threading.Lock()
        """Held from the last look at the store until a compaction is in it."""
        self.is_deleted = False
        self.origin = ""
        """Of the root's list, as last seen by a subgraph."""
        self.overflowed_at = 0
        """The size of a subgraph's list that was too long for its model."""
        self._conversations: dict[str, Conversation] = {}

    def conversation(self, namespace: str) -> Conversation:
        found = self._conversations.get(namespace)
        return found or self._conversations.setdefault(namespace, Conversation(self, namespace, Meter(self._counter)))

    def end_run(self) -> None:
        self.overflowed_at = 0
        for namespace in [*filter(is_per_call, list(self._conversations))]:
            self._conversations.pop(namespace, None)


class Threads:
    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._recent: OrderedDict[str, Thread] = OrderedDict()
        # A thread that a job is working on must stay the same object, with the same locks, however long ago it ran.
        self._in_use: weakref.WeakValueDictionary[str, Thread] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def of(self, config: RunnableConfig, remember: bool = True) -> Conversation:
        configurable = config["configurable"]
        thread_id = str(configurable["thread_id"])
        with self._lock:
            if thread := self._recent.get(thread_id):
                self._recent.move_to_end(thread_id)
            else:
                thread = self._in_use.setdefault(thread_id, Thread(thread_id, self._counter))
                if remember:
                    self._recent[thread_id] = thread
                if len(self._recent) > MOST_THREADS:
                    self._recent.popitem(last=False)
        return thread.conversation(configurable.get("checkpoint_ns") or "")

    def delete(self, thread_id: str) -> Thread | None:
        """From now on no job writes to the thread. One may still hold its `writing` lock."""
        with self._lock:
            self._recent.pop(thread_id, None)
            thread = self._in_use.pop(thread_id, None)
        if thread:
            thread.is_deleted = True
        return thread
