"""Lists a saver's checkpoints without those that are hidden, though they count towards its limit."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from langgraph.checkpoint.base import CheckpointTuple


class Listing:
    def __init__(self, limit: int | None, is_hidden: Callable[[CheckpointTuple], bool]) -> None:
        self._limit, self._is_hidden = limit, is_hidden
        self._shown: set[tuple[object, ...]] = set()
        self._rows, self._is_complete = 0, False

    def attempts(self) -> Iterator[AbstractContextManager[int | None]]:
        """Each gives the limit to list with, since one attempt may come up short."""
        rows = self._limit
        while not self._is_complete:
            yield self._attempt(rows)
            rows = rows and rows * 4

    @contextlib.contextmanager
    def _attempt(self, rows: int | None) -> Iterator[int | None]:
        self._rows = 0
        try:
            yield rows
        except RuntimeError as error:
            # InMemorySaver walks its live dicts, to which a background job may just have added a part.
            if "changed size during iteration" not in str(error):
                raise
        else:
            self._is_complete = rows is None or self._rows != rows or self._is_full

    @property
    def _is_full(self) -> bool:
        return self._limit is not None and len(self._shown) >= self._limit >= 0

    def shows(self, stored: CheckpointTuple) -> bool:
        self._rows += 1
        where = stored.config["configurable"]
        key = (where["thread_id"], where.get("checkpoint_ns"), where["checkpoint_id"])
        if self._is_hidden(stored) or key in self._shown or self._is_full:
            return False
        self._shown.add(key)
        return True


def rows_of(list_all: Callable[[], list[CheckpointTuple]]) -> list[CheckpointTuple]:
    rows: list[CheckpointTuple] = []
    for attempt in Listing(None, lambda _: False).attempts():
        with attempt:
            rows = list_all()
    return rows
