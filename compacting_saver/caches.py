"""Copies of threads' text that are kept for speed, and have to go when the text does."""

import threading
from collections.abc import Callable, Hashable

from cachetools import LRUCache


class ThreadCache[V]:
    """Keeps the values that were used last, within `capacity`. It is safe on any OS thread."""

    def __init__(self, capacity: int, size_of: Callable[[V], int] | None = None) -> None:
        self._values: LRUCache[tuple[str, Hashable], V] = LRUCache(capacity, size_of)
        self._lock = threading.Lock()

    def get(self, thread_id: str, key: Hashable) -> V | None:
        with self._lock:
            return self._values.get((thread_id, key))

    def take(self, thread_id: str, key: Hashable) -> V | None:
        with self._lock:
            return self._values.pop((thread_id, key), None)

    def put(self, thread_id: str, key: Hashable, value: V) -> None:
        if self._values.getsizeof(value) <= self._values.maxsize:
            with self._lock:
                self._values[thread_id, key] = value

    def forget(self, thread_id: str) -> None:
        with self._lock:
            for key in [key for key in self._values if key[0] == thread_id]:
                del self._values[key]
