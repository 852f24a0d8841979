"""The protocol that strategies follow, and the two that need neither a model nor judgement."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from langchain_core.messages import BaseMessage

from ..plan.content import text_of
from ..plan.messages import speakers


@dataclass(frozen=True)
class Span:
    """The older messages, which a strategy may shorten. What must be kept is not among them."""

    messages: Sequence[BaseMessage]
    """As the list holds them, so some may be placeholders."""
    summary: str
    """The summary of everything before them, or ""."""
    max_tokens: int
    """The room for a new summary. A longer one is clipped."""
    count: Callable[[str], int]
    """Counts the tokens of a text."""
    originals: Callable[[], Sequence[BaseMessage]]
    """`messages`, with each placeholder's original read back from the archive."""


@runtime_checkable
class Strategy(Protocol):
    """Any function of a `Span` is a strategy. It never runs on an event loop, so it may block."""

    def __call__(self, span: Span, /) -> str | Mapping[int, str] | None:
        """Return a summary that replaces the span, new text for some messages by index, or None to pass.

        The saver archives whatever is replaced.
        """


@dataclass(frozen=True)
class Trim:
    """Keep the system prompt and the last messages, from a human one on, behind a one-line notice."""

    def __call__(self, span: Span, /) -> str:
        return "[Earlier messages were removed to save space.]"


@dataclass(frozen=True, kw_only=True)
class ClearToolResults:
    """Replace old tool results with short placeholders. Their calls stay."""

    min_tokens: int = 0
    """Only results of at least this size."""
    tools: Collection[str] | None = None
    """Only results of the tools with these names."""

    def __post_init__(self) -> None:
        if not isinstance(self.min_tokens, int) or self.min_tokens < 0:
            raise ValueError(f"min_tokens={self.min_tokens!r} must be a whole number, 0 or more")
        if self.tools is not None:
            tools = [self.tools] if isinstance(self.tools, str) else self.tools
            object.__setattr__(self, "tools", frozenset(getattr(tool, "name", tool) for tool in tools))

    def __call__(self, span: Span, /) -> dict[int, str]:
        return {
            i: "[Tool result cleared to save space.]"
            for i, (role, tool) in enumerate(speakers(span.messages))
            if role == "tool"
            and (self.tools is None or tool in self.tools)
            and (not self.min_tokens or span.count(text_of(span.messages[i])) >= self.min_tokens)
        }
