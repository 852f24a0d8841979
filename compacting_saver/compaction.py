"""What the saver tells its users about a thread."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class Compaction:
    """One compaction, or one attempt that failed. It holds no message text."""

    thread_id: str
    checkpoint_ns: str
    """"" for the root graph."""
    time: datetime
    reason: str
    """"trigger"; "manual"; "overflow"; or, with `background=True`, "outrun" and then "catch-up"."""
    strategy: str
    """What did the work, such as "Summarize" or "Preview+Digest"; "" if nothing did."""
    messages_before: int
    messages_after: int
    tokens_before: int
    tokens_after: int
    seconds: float
    usage: dict[str, int] | None = None
    """The summarizer's `input_tokens`, `output_tokens` and `total_tokens`, if it reported them."""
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
