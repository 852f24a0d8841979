"""What the saver tells its users about a thread. None of it holds message text, but for a status's summary."""

import copy
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from .strategies.answers import NoSummary

logger = logging.getLogger("compacting_saver")


@dataclass(frozen=True, kw_only=True)
class Compaction:
    """One compaction, or one attempt that failed. It holds no message text."""

    thread_id: str
    checkpoint_ns: str
    """"" for the root graph."""
    time: datetime
    reason: str
    """"trigger"; "manual"; "overflow"; "erase"; or, with `background=True`, "outrun" and then "catch-up"."""
    strategy: str = ""
    """What did the work, such as "Summarize" or "Preview+Digest"; "" if nothing did."""
    messages_before: int = 0
    messages_after: int = 0
    tokens_before: int = 0
    tokens_after: int = 0
    seconds: float = 0.0
    model: str | None = None
    """The name of the chat model that was asked for the summary."""
    usage: dict[str, int] | None = None
    """Its `input_tokens`, `cached_tokens`, `output_tokens` and `total_tokens`, as far as it reported them."""
    error: str | None = None
    """With a `strategy`, why `Digest` stood in; without, why the thread was left as it was."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """The list that a thread's next run would load."""

    messages: int
    tokens: int
    summary: str | None
    over_trigger: bool
    tokens_to_summarize: int
    """What a summarizer would read if the thread were compacted now."""


def as_dict(compaction: Compaction) -> dict[str, Any]:
    return copy.deepcopy(vars(compaction)) | {"time": compaction.time.isoformat()}


def as_event(compaction: Compaction) -> dict[str, Any]:
    """For the graph's custom stream."""
    return {"type": "compaction", **as_dict(compaction)}


def from_log(entries: Iterable[dict[str, Any]], thread_id: str, namespace: str) -> list[Compaction]:
    names = [field.name for field in fields(Compaction)]
    # A copied thread has its source's entries.
    own: list[dict[str, Any]] = [
        entry | {"time": datetime.fromisoformat(entry["time"]), "thread_id": thread_id}
        for entry in entries
        if "time" in entry and namespace in ("", entry["checkpoint_ns"])
    ]
    return sorted(
        (Compaction(**{name: entry[name] for name in names if name in entry}) for entry in own), key=lambda c: c.time
    )


def describe(error: BaseException) -> str:
    """Another's exception may quote a message, so only its class and status are given."""
    status = getattr(error, "status_code", None)
    detail = f": {error}" if isinstance(error, NoSummary) else f" ({status})" if isinstance(status, int) else ""
    return type(error).__name__ + detail


class Reporter:
    """Tells the log and `on_compaction` what happened."""

    def __init__(self, on_compaction: Callable[[Compaction], object] | None) -> None:
        self._on_compaction = on_compaction
        self._warned: set[str] = set()
        self._faults: set[str] = set()

    def warn_once(self, cause: str, message: str, *args: object) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            logger.warning(message, *args)

    def fault(self, thread_id: str, consequence: str, error: Exception) -> None:
        """Log a traceback, without the exception's text. A fault is logged again once a compaction has worked."""
        if (kind := f"{consequence}{describe(error)}") not in self._faults:
            self._faults.add(kind)
            stand_in = RuntimeError(f"{describe(error)}, whose text is left out").with_traceback(error.__traceback__)
            logger.warning("Thread %r %s (%s).", thread_id, consequence, describe(error), exc_info=stand_in)

    def announce(self, compaction: Compaction) -> None:
        c = compaction
        if c.strategy and c.error:
            logger.warning("Thread %r: the summary failed (%s), so Digest stood in.", c.thread_id, c.error)
        elif c.strategy:
            self._faults.clear()
            sizes = c.messages_before, c.messages_after
            logger.info("Thread %r: %s took %d messages to %d.", c.thread_id, c.strategy, *sizes)
        try:
            if self._on_compaction:
                self._on_compaction(c)
        except Exception as error:
            logger.warning("on_compaction raised %s for thread %r.", type(error).__name__, c.thread_id)
