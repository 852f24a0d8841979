"""`InMemorySaver` finds a thread's latest checkpoint by comparing every id, so each turn costs more than the last."""

from itertools import takewhile
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver

from .store import address

_FEW = 300


class Latest:
    """Compares only the ids that were added to one namespace since it last looked."""

    def __init__(self) -> None:
        self._last_added_and_latest = ("", "")

    def named(self, saver: BaseCheckpointSaver[Any], config: RunnableConfig) -> RunnableConfig:
        """`config`, or the address of the very checkpoint that `saver` would find for it."""
        where = config["configurable"]
        if type(saver) is not InMemorySaver or where.get("checkpoint_id"):
            return config
        thread_id, namespace = where["thread_id"], where.get("checkpoint_ns", "")
        ids = saver.storage.get(thread_id, {}).get(namespace, {})
        last_added, latest = self._last_added_and_latest
        if len(ids) <= _FEW:
            return config
        try:
            added = [*takewhile(last_added.__ne__, reversed(ids))]
            latest = max([latest, *added] if latest in ids else ids)
        except RuntimeError:  # another run is adding one
            return config
        self._last_added_and_latest = (added[0] if added else last_added, latest)
        return address(thread_id, namespace, latest)
