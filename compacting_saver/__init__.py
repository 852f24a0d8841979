"""A LangGraph checkpointer that compacts long threads as they are saved, and loses nothing."""

from .archive.parts import ArchiveError
from .in_graph import ahistory, history, recall_tool
from .reports import Compaction, Status
from .saver import CompactingSaver
from .strategies.digest import Digest
from .strategies.simple import ClearToolResults, Span, Strategy, Trim
from .strategies.summarize import Summarize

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
    "ahistory",
    "history",
    "recall_tool",
]
