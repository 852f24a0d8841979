"""What `list` shows of the inner saver's checkpoints: no archive parts, and records applied."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .archive import is_private
from .internals import live_channels
from .records import served


class Listing:
    def __init__(self, config: RunnableConfig | None, limit: int | None) -> None:
        self.replayed: list[tuple[RunnableConfig, CheckpointTuple]] = []
        """In time travel, a subgraph lists to find where to run from. That is held back until the saver is free."""
        self._replaying = config if config and live_channels(config) else None
        self._limit = limit
        self._shown: set[tuple[object, ...]] = set()
        self._rows, self._is_complete = 0, False

    def attempts(self) -> Iterator[AbstractContextManager[int | None]]:
        """Each gives the limit to list with. Hidden parts count towards it, so one attempt may come up short."""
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

    def visible(self, stored: CheckpointTuple) -> Iterator[CheckpointTuple]:
        self._rows += 1
        where = stored.config["configurable"]
        key = (where["thread_id"], where.get("checkpoint_ns"), where["checkpoint_id"])
        if is_private(stored) or key in self._shown or self._is_full:
            return
        self._shown.add(key)
        if self._replaying:
            self.replayed.append((self._replaying, served(stored)[0]))
        else:
            yield served(stored)[0]
