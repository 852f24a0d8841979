"""Remembers what the summarizer has read, so that a summary which never reached the list is not paid for again."""

from collections import Counter
from collections.abc import Sequence

from langchain_core.messages import BaseMessage

from ..plan.content import mark_of


def _marks(messages: Sequence[BaseMessage]) -> list[int]:
    return [*map(mark_of, messages)]


class Memo:
    """A summary goes stale when a draft takes its place, or when the cut has moved by the time that it is ready."""

    def __init__(self) -> None:
        self._notes: list[tuple[str, str, Counter[int]]] = []
        """A summary, a newer one, and what was read in between."""

    def resume(
        self, previous: str, unread: Sequence[BaseMessage], kept: Sequence[BaseMessage]
    ) -> tuple[str, list[BaseMessage], Counter[int]]:
        """The newest summary to go on from, what it has yet to read, and what it has read of the `kept` messages."""
        for start, summary, read in self._notes:
            if start != previous or not read:
                continue
            ahead, rest = read.copy(), []
            for message, mark in zip(unread, _marks(unread), strict=True):
                if ahead[mark]:
                    ahead[mark] -= 1
                else:
                    rest.append(message)
            # If it has read anything that this list does not hold, it is of another branch, or from before an edit.
            if ahead <= Counter(_marks(kept)):
                return summary, rest, +ahead
        return previous, list(unread), Counter()

    def note(self, previous: str, read: Sequence[BaseMessage], ahead: Counter[int], summary: str) -> None:
        """The list may go on from `previous` or from `summary`, depending on whether this one lands."""
        self._notes = [(previous, summary, Counter(_marks(read)) + ahead), (summary, summary, ahead)]
