"""A bounded pool of threads that never holds up the process's exit.

`ThreadPoolExecutor` would finish its whole queue first. Unfinished work here is safe to drop: the next turn redoes it.
"""

import atexit
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_NAME = "compacting_saver"
_EXIT_GRACE_SECONDS = 5.0
exiting = threading.Event()


class Exiting(BaseException):
    """Abandons a job that is waiting for a summary while the process exits."""


def resolve[T](future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


class Workers:
    def __init__(self, limit: int) -> None:
        self._limit, self._running = limit, 0
        self._queue: deque[tuple[contextvars.Context, Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()

    def submit[T](self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._queue.append((contextvars.copy_context(), future, work))
            if self._running < self._limit:
                threading.Thread(target=self._work, name=_NAME, daemon=True).start()
                self._running += 1
        return future

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)

    def _work(self) -> None:
        while True:
            with self._changed:
                if exiting.is_set() or not self._queue:
                    self._running -= 1
                    self._changed.notify_all()
                    return
                context, future, work = self._queue.popleft()
            context.run(resolve, future, work)


@atexit.register
def _let_writes_finish() -> None:
    exiting.set()
    deadline = time.monotonic() + _EXIT_GRACE_SECONDS
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join(max(0.0, deadline - time.monotonic()))
