"""The planning of one list's next compaction: idle, planning, or with a plan ready. Only its own methods change it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..archive.parts import Part
from ..plan.fold import Fold
from ..reports import Compaction
from ..strategies.memo import Memo


@dataclass(eq=False)
class Unsaved:
    """What has to be stored before a fold may be used. Every view that takes the fold shares it."""

    parts: list[Part]
    report: Compaction | None
    is_saved: bool = False


@dataclass(frozen=True, eq=False)
class Step:
    """One compaction of one view."""

    fold: Fold
    unsaved: Unsaved

    @classmethod
    def saved(cls, fold: Fold) -> "Step":
        return cls(fold, Unsaved([], None, is_saved=True))


class Job:
    def __init__(self) -> None:
        self.ready: Step | None = None
        """Paid for, and waiting for a view that it fits."""
        self.memo = Memo()
        self.seconds = 0.0
        """How long the summarizer last took."""
        self.failures = 0
        """How often in a row the summarizer has failed."""
        self._failed_in_turn: int | None = None
        self._changed = threading.Condition()
        self._owner: object = None
        self._queued: dict[str, Callable[[], None]] = {}

    @property
    def is_planning(self) -> bool:
        return self._owner is not None

    def start(
        self, submit: Callable[[Callable[[], None]], object], work: Callable[[], object], queue: str | None
    ) -> None:
        """Have a worker do `work`. If the job is busy, it is dropped, or replaces what waits under `queue`."""

        def on_worker() -> None:
            with self._owned():
                work()

        with self._changed:
            if self.is_planning:
                if queue is not None:
                    self._queued[queue] = lambda: self.start(submit, work, queue)
                return
            self._owner = "a worker, when one is free"
        submit(on_worker)

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """Wait for the work in hand, and then plan on this thread."""
        if self._owner is threading.current_thread():
            yield
            return
        with self._changed:
            self._changed.wait_for(lambda: not self.is_planning)
            self._owner = threading.current_thread()
        with self._owned():
            yield

    @contextlib.contextmanager
    def _owned(self) -> Iterator[None]:
        self._owner = threading.current_thread()
        try:
            yield
        finally:
            with self._changed:
                self._owner, following, self._queued = None, self._queued, {}
                self._changed.notify_all()
            for start in following.values():
                start()

    def planned(self, step: Step | None) -> None:
        self.ready = step or self.ready

    def drop_if_used(self) -> None:
        if (step := self.ready) and step.unsaved.is_saved:
            self.ready = None

    def may_call_summarizer(self, turn: int) -> bool:
        """One that keeps failing is left out of the next compaction, if that comes soon."""
        failed, self._failed_in_turn = self._failed_in_turn, None
        return self.failures < 2 or failed is None or turn - failed > 1

    def summarizer_answered(self, seconds: float) -> None:
        self.failures, self.seconds = 0, seconds

    def summarizer_failed(self, turn: int) -> None:
        self.failures, self._failed_in_turn = self.failures + 1, turn
