"""Tells the user what happened: the log, the thread's own records, and `on_compaction`. Never message text."""

import logging
from collections.abc import Callable
from dataclasses import asdict, fields
from datetime import datetime
from typing import Any

from ..compaction import Compaction
from ..storage.archive import Archive
from .threads import Conversation

logger = logging.getLogger("compacting_saver")

IN_RUN = "add saver.middleware() to create_agent's middleware, or saver.node() before the model's node"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:500]


def as_dict(compaction: Compaction) -> dict[str, object]:
    return asdict(compaction) | {"time": compaction.time.isoformat()}


def read_reports(archive: Archive, namespace: str) -> list[Compaction]:
    names = [field.name for field in fields(Compaction)]
    entries = [entry for entry in archive.read_log() if namespace in ("", entry["checkpoint_ns"])]
    # A copied thread has its source's entries.
    own: list[dict[str, Any]] = [
        entry | {"time": datetime.fromisoformat(entry["time"]), "thread_id": archive.thread_id} for entry in entries
    ]
    return sorted((Compaction(**{name: entry[name] for name in names}) for entry in own), key=lambda c: c.time)


class Reporter:
    def __init__(self, on_compaction: Callable[[Compaction], object] | None) -> None:
        self._on_compaction = on_compaction
        self._warned: set[str] = set()

    def warn_once(self, cause: str, message: str, *args: object) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            logger.warning(message, *args)

    def warn_of_resending(self, conversation: Conversation) -> None:
        if not conversation.has_companion:
            message = "Thread %r is not compacted: its caller resends the whole list. Send only new messages, or %s."
            self.warn_once("resent", message, conversation.thread.id, IN_RUN)

    def warn_of_measuring(self, conversation: Conversation, error: Exception) -> None:
        message = "Thread %r is not compacted: measuring its list raised %s. Check token_counter and the messages."
        self.warn_once("measuring", message, conversation.thread.id, type(error).__name__)

    def store(self, compaction: Compaction, archive: Archive) -> None:
        try:
            archive.log(as_dict(compaction))
        except Exception as error:
            logger.warning(
                "Thread %r: a compaction's record was not stored (%s).", archive.thread_id, type(error).__name__
            )

    def announce(self, compaction: Compaction) -> None:
        c = compaction
        # An error's text may quote the request, so only its class is logged.
        kind = c.error and c.error.partition(":")[0]
        if not c.strategy:
            logger.warning("Thread %r was not compacted (%s), and is as it was.", c.thread_id, kind)
        elif c.error:
            logger.warning("Thread %r: the summary failed (%s), so Digest stood in.", c.thread_id, kind)
        else:
            logger.info(
                "Thread %r: %s took %d messages to %d.", c.thread_id, c.strategy, c.messages_before, c.messages_after
            )
        try:
            if self._on_compaction:
                self._on_compaction(c)
        except Exception as error:
            logger.warning("on_compaction raised %s for thread %r.", type(error).__name__, c.thread_id)
