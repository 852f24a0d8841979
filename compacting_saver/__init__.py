"""A LangGraph checkpointer that compacts long threads as they are saved, and loses nothing."""

from .compaction import Compaction, Status
from .core.digest import Digest
from .core.strategies import ClearToolResults, Span, Strategy, Trim
from .core.summarize import Summarize
from .saver import CompactingSaver
from .storage.archive import ArchiveError

__all__ = [
    "ArchiveError",
    "ClearToolResults",
    "CompactingSaver",
    "Compaction",
    "Digest",
    "Span",
    "Status",
    "Strategy",
    "Summarize",
    "Trim",
]
